"""Calls each callback on a made-up step before any weight loads, so that a mistake in it does not wait for training.

A callback may keep state, write files or send messages, and the made-up numbers must reach none of those. So the trial
runs in a forked process that cannot use the open files, and that ends just before the callback's first side effect.
"""

import json
import math
import os
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from trimtab.core.episode_dict import MadeUpNumbers, made_up_episode
from trimtab.core.errors import InputError
from trimtab.core.records import EvalResult, Task
from trimtab.job.defaults import evaluation_interval
from trimtab.recipe.schema import Recipe
from trimtab.recipe.user_function import UserFunction, UserFunctionError
from trimtab.runs.eval_log import eval_line
from trimtab.runs.files import to_json
from trimtab.training.callbacks import numbers_to_log

_TIME_LIMIT_SECONDS = 5
_SIDE_EFFECTS = ("os.", "shutil.", "socket.", "sqlite3.", "subprocess.", "syslog.", "tempfile.", "webbrowser.")
"""The prefixes of Python's audit events at which a trial ends, besides opening a file for writing."""
_ONLY_READ = ("os.listdir", "os.scandir", "os.walk", "os.putenv", "os.unsetenv")
_COMMON_METRICS = {"step": 1, "loss": 0.5, "grad_norm": 0.5, "lr": 1e-5, "seconds": 0.5}


def try_callbacks(functions: Sequence[UserFunction], recipe: Recipe) -> None:
    """Raise `InputError` for a callback that is sure to fail. Only on Linux is a fork safe enough to try them."""
    for function in functions if sys.platform == "linux" else ():
        for evaluation in _evaluations(recipe):
            if report := _try_in_child(function, evaluation):
                problem, remedy = json.loads(report)
                raise InputError(problem, key=function.key, remedy=remedy)


def _evaluations(recipe: Recipe) -> Iterator[dict[str, Any] | None]:
    """Yield a made-up `evaluation` of each kind that the run will pass."""
    if recipe.data.eval is None or (evaluation_interval(recipe) != 1 and recipe.run.steps != 1):
        yield None
    if recipe.data.eval is not None:
        score = EvalResult(0.5, (0.25, 0.75), count=2, values=[0.25, 0.75])
        yield json.loads(to_json(eval_line(1, score, score)))


def _try_in_child(function: UserFunction, evaluation: dict[str, Any] | None) -> bytes:
    """Return the problem and its remedy as JSON, or nothing if the trial found none."""
    read_end, write_end = os.pipe()
    with warnings.catch_warnings(action="ignore"):  # Python warns that a child of threads may hang. It has a limit.
        child = os.fork()
    if not child:
        try:
            _prevent_side_effects(keep=write_end)
            if error := _find_mistake(function, evaluation):
                os.write(write_end, json.dumps([error.problem, error.remedy]).encode())
        finally:
            os._exit(0)
    os.close(write_end)
    with os.fdopen(read_end, "rb") as pipe:
        report = pipe.read()
    os.waitpid(child, 0)
    return report


def _prevent_side_effects(keep: int) -> None:
    def exit_at_side_effect(event: str, arguments: tuple[Any, ...]) -> None:
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR | os.O_CREAT)
        if writes or (event.startswith(_SIDE_EFFECTS) and event not in _ONLY_READ):
            os._exit(0)

    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in {int(path.name) for path in Path("/dev/fd").iterdir()} - {keep, null}:
        os.dup2(null, descriptor)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_TIME_LIMIT_SECONDS)
    sys.dont_write_bytecode = True
    sys.addaudithook(exit_at_side_effect)


def _find_mistake(function: UserFunction, evaluation: dict[str, Any] | None) -> UserFunctionError | None:
    """Only what the made-up values cannot have caused counts. A missing key or file may be there in the real run."""
    reads_episodes = "episodes" in function.parameters
    mistakes = (NameError, ImportError) if reads_episodes else (NameError, ImportError, TypeError, AttributeError)
    offered = {"step": 1, "metrics": MadeUpNumbers(_COMMON_METRICS, 0.5), "evaluation": evaluation}
    try:
        numbers = numbers_to_log(function, function(offered | {"episodes": _episodes()}), list(_COMMON_METRICS))
    except UserFunctionError as error:
        if error.__cause__ is None:
            return error
        if evaluation is None and "evaluation" in function.parameters and "NoneType" in str(error.__cause__):
            error.remedy = "evaluation is None at a step that has none."
        return error if isinstance(error.__cause__, mistakes) else None
    for name, value in numbers.items():
        if value is not None and math.isnan(value) and not reads_episodes:
            return function.error(f"returned NaN under {name}.", "Where there is no value, give None.")
    return None


def _episodes() -> list[dict[str, Any]]:
    task = Task("1", [{"role": "user", "content": "What is 2 + 2?"}], {}, {})
    return [made_up_episode(task, reward, tokens=1) | {"group": 0, "advantage": reward - 0.5} for reward in (1.0, 0.0)]
