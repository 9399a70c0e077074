"""The trainer's handle on `env.agent`: it checks the agent against the rows, and runs it once per episode."""

import base64
import json
import logging
import math
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from inspect import Parameter
from itertools import count
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import cloudpickle

from trimtab.core.errors import InputError, TrimtabError
from trimtab.core.records import Task
from trimtab.envs.agent_process import AgentCommand, AgentStart, agent_variables, read_reward
from trimtab.envs.server_process import guarded, missing_program_remedy
from trimtab.recipe.env import AgentConfig
from trimtab.recipe.fingerprints import local_modules
from trimtab.recipe.variables import expand_variables
from trimtab.rewards.worker_pool import pickle_function
from trimtab.runs.log import FILE_ONLY

log = logging.getLogger(__name__)

_KEY = "env.agent"
_SUPPLIED = ("base_url", "api_key", "row")
_LOAD_SECONDS = 300
_CLOSE_SECONDS = 5
_LOGGED_OUTPUTS = 8
_MAX_COLUMN_SETS = 1000
_ERROR_CHARACTERS = 4000
_SHOWN_LINES = 15
_SERVICE_FAILED_STATUS = 75
"""EX_TEMPFAIL, which is a command's way to raise `ServiceError`."""
_SHORTEST_REAL_KEY = 16
_REWARD_OBJECT = re.compile(r"""^[ \t\ufeff]*\{\s*["']?reward\b.*|^\{.*"reward"\s*:.*""", re.MULTILINE)


@dataclass(frozen=True, kw_only=True)
class AgentOutcome:
    """How an episode's agent ended."""

    reward: float | None = None
    details: Mapping[str, float] = field(default_factory=dict)
    """The other numbers in a dict that held the reward."""
    answer: str | None = None
    """The text that a function returned, which the recipe's rewards get as the completion."""
    error: str | None = None
    service_failed: bool = False
    """Whether the agent has said that the model is not the cause of its error."""
    last_line: str | None = None
    """For a command, the last line of its standard output."""
    output: str = ""
    """The end of what it printed. For a command, that is its standard error."""


class AgentPool:
    """Runs the agent in a process per episode. Call `register_task` for every row, then `start`, then `launch`."""

    def __init__(self, settings: AgentConfig) -> None:
        self._is_command = settings.command is not None
        self._keys_without_reward: set[str] = set()
        self._settings = settings
        self._tasks_by_columns: dict[tuple[str, ...], Task] = {}
        self._names: list[str] = []
        self._takes_row = False
        self._launcher: subprocess.Popen[bytes] | None = None
        self._running: dict[int, Future[AgentOutcome]] = {}
        self._numbers, self._outputs = count(), count()

    def register_task(self, task: Task, *, needs_reward: bool) -> None:
        if needs_reward:
            self._keys_without_reward.add(task.reward_key)
        if len(self._tasks_by_columns) < _MAX_COLUMN_SETS:
            self._tasks_by_columns.setdefault((*task.row, *task.roles), task)

    def must_reward(self, task: Task) -> bool:
        """Whether the recipe has no reward for a task, so that only the agent can give one."""
        return task.reward_key in self._keys_without_reward

    def start(self) -> None:
        """Start the launcher, which loads a function. The trainer never does, since it has the user's real API key."""
        if not hasattr(os, "fork"):
            raise InputError("this system cannot fork a process.", key=_KEY, remedy="Use Linux, macOS or WSL.")
        setup = self._setup()
        ours, theirs = socket.socketpair()
        self._connection = Connection(ours.detach())
        with theirs, tempfile.TemporaryFile() as output:
            self._launcher = subprocess.Popen(
                guarded([sys.executable, "-P", "-m", "trimtab.envs.agent_launcher"]),
                stdin=theirs.fileno(),
                stdout=output,
                stderr=output,
                env=agent_variables({}),
                start_new_session=True,
            )
            theirs.close()
            try:
                self._connection.send(setup)
                is_ready = self._connection.poll(_LOAD_SECONDS)
                reply = self._connection.recv() if is_ready else f"it did not load within {_LOAD_SECONDS} seconds."
            except (EOFError, ConnectionError):
                self.close()
                output.seek(0)
                reply = f"its process died as it loaded:\n{output.read()[-_ERROR_CHARACTERS:].decode(errors='replace')}"
        if isinstance(reply, str):
            raise InputError(reply.strip(), key=_KEY)
        self._check_parameters(reply)
        self._reader = threading.Thread(target=self._read_outcomes, name="agents", daemon=True)
        self._reader.start()

    def launch(self, task: Task, *, base_url: str, api_key: str, seed: int) -> tuple[int, Future[AgentOutcome]]:
        """Start an episode's agent, and return its number for `kill`. The future is done when its process has ended."""
        if self._is_command:
            inputs = json.dumps(_to_json(task.row)).encode() + b"\n"
        else:
            supplied = {"base_url": base_url, "api_key": api_key}
            columns = {name: column for name, column in task.row.items() if name not in supplied}
            named = _named_values(task) | supplied
            declared = {name: named[key] for name in self._names for key in (name.lower(), name) if key in named}
            inputs = cloudpickle.dumps((columns if self._takes_row else {}) | declared)
        number, outcome = next(self._numbers), Future[AgentOutcome]()
        outcome.set_running_or_notify_cancel()
        self._running[number] = outcome
        try:
            self._connection.send((number, AgentStart(base_url=base_url, api_key=api_key, seed=seed, inputs=inputs)))
        except OSError:
            raise _launcher_died() from None
        return number, outcome

    def kill(self, number: int) -> None:
        """Kill an episode's agent and all that it started, unless it has ended."""
        if number in self._running:
            with suppress(OSError):
                self._connection.send((number, None))

    def close(self) -> None:
        if launcher := self._launcher:
            self._launcher = None
            # If the launcher has died, the connection is closed already.
            with suppress(OSError), socket.socket(fileno=os.dup(self._connection.fileno())) as connection:
                connection.shutdown(socket.SHUT_RDWR)
            with suppress(subprocess.TimeoutExpired):
                launcher.wait(1)
            launcher.terminate()  # It may still be loading the agent.
            with suppress(subprocess.TimeoutExpired):
                launcher.wait(_CLOSE_SECONDS)

    def _setup(self) -> tuple[Any, ...]:
        use = self._settings.use
        if use is None:
            return sys.path, self._command(), {}
        if isinstance(use, str):
            return sys.path, use, {}
        remedy = "Create its client inside the function, or name it as file.py:function."
        pickled, own_key = pickle_function(use, _KEY, remedy), os.environ.get("OPENAI_API_KEY", "")
        if len(own_key) >= _SHORTEST_REAL_KEY and os.fsencode(own_key) in pickled:
            raise InputError(
                "it holds the value of your OPENAI_API_KEY, so its calls would not reach the model in training.",
                key=_KEY,
                remedy="Read the variables inside the function, as OpenAI() does. Read a judge's key there too, "
                "from a variable whose name does not start with OPENAI_.",
            )
        return sys.path, pickled, local_modules(use)

    def _command(self) -> AgentCommand:
        written = (self._settings.command or "", *self._settings.args)
        words, cwd, variables = expand_variables((written, self._settings.cwd, self._settings.env), _KEY)
        if cwd and not Path(cwd).is_dir():
            raise InputError(
                f"the folder {self._settings.cwd} does not exist.", key=f"{_KEY}.cwd", remedy="Correct it."
            )
        if remedy := missing_program_remedy(words[0], cwd, variables):
            raise InputError(f"the program {written[0]!r} is not found.", key=f"{_KEY}.command", remedy=remedy)
        log.info("Agent    Each episode runs %s with your rights, without a shell.", shlex.join(written))
        return AgentCommand(words, cwd, variables)

    def _check_parameters(self, parameters: list[tuple[str, Any, bool]]) -> None:
        for name, kind, is_required in parameters:
            if kind == Parameter.POSITIONAL_ONLY:
                raise InputError("an agent is called by keyword.", key=_KEY, remedy="Remove the / from its parameters.")
            self._takes_row |= kind == Parameter.VAR_KEYWORD
            if kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
                continue
            self._names.append(name)
            for task in self._tasks_by_columns.values() if is_required and name not in _SUPPLIED else ():
                if _named_values(task).keys().isdisjoint((name, name.lower())):
                    others = ", ".join([*task.roles, *_SUPPLIED])
                    raise InputError(
                        f'its parameter "{name}" is not a column of task {task.id} (found: {", ".join(task.row)}).',
                        key=_KEY,
                        remedy=f"Rename it, or give it a default. An agent may also take {others}.",
                    )

    def _read_outcomes(self) -> None:
        with self._connection, suppress(EOFError, OSError):
            while True:
                number, (status, result, output) = self._connection.recv()
                if output.strip() and next(self._outputs) < _LOGGED_OUTPUTS:
                    log.info("%s printed: %s", _KEY, output.rstrip(), extra=FILE_ONLY)
                output = _last_lines(output)
                outcome = replace(self._outcome(status, result, output), output=output)
                self._running.pop(number).set_result(outcome)
        while self._running:
            self._running.popitem()[1].set_exception(_launcher_died())

    def _outcome(self, status: int, result: str, output: str) -> AgentOutcome:
        if status or not (result or self._is_command):
            cause = f"was killed ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
            printed = output or _last_lines(result)
            service_failed = status == _SERVICE_FAILED_STATUS
            return AgentOutcome(error=f"The agent {cause}.\n{printed}".strip(), service_failed=service_failed)
        return _read_printed_reward(result) if self._is_command else _read_function_result(result)


def _last_lines(text: str) -> str:
    return "\n".join(text[-_ERROR_CHARACTERS:].strip().split("\n")[-_SHOWN_LINES:])


def _read_function_result(result: str) -> AgentOutcome:
    try:
        outcome = AgentOutcome(**json.loads(result))
    except ValueError:  # Only its end was kept.
        return AgentOutcome(error="The agent's result or error is longer than 1 MiB.")
    if outcome.error:
        return replace(outcome, error=f"The agent failed:\n{outcome.error[-_ERROR_CHARACTERS:]}")
    return replace(outcome, answer=outcome.answer and outcome.answer.encode(errors="replace").decode())


def _read_printed_reward(stdout: str) -> AgentOutcome:
    """Read the JSON object that ends the output. One that comes earlier could be the model's text, and is an error."""
    stdout = stdout.rstrip().lstrip("\ufeff")
    line = stdout.rpartition("\n")[2].strip().lstrip("\ufeff")
    text = stdout[stdout.rfind("\n{") + 1 :] if line == "}" else line  # Indented JSON, as jq prints it.
    try:
        printed = json.loads(text)
    except (ValueError, RecursionError):
        printed = None
    if isinstance(printed, dict) and "reward" in printed:
        try:
            return AgentOutcome(**read_reward(printed), last_line=line)
        except (TypeError, OverflowError):
            return AgentOutcome(error=f"The agent's reward is {printed['reward']!r:.80}, and must be a number.")
    if printed is None and _REWARD_OBJECT.match(text):
        return AgentOutcome(error=f"The agent's last line is not JSON: {' '.join(text.split()):.80}")
    if _REWARD_OBJECT.search(stdout.removesuffix(text)):
        remedy = "Print the reward last, or send the rest to standard error."
        return AgentOutcome(error=f"The agent printed a reward, and after it {line!r:.80}. {remedy}")
    return AgentOutcome(last_line=line)


def _named_values(task: Task) -> dict[str, Any]:
    """Return what a function's parameters can name. As for a reward, a role comes before a column of that name."""
    loosely_named = {name.strip().lower(): value for name, value in task.row.items()}
    return {"row": dict(task.row), **loosely_named, **task.row, **task.roles}


def _to_json(value: Any) -> Any:
    """Return a cell in the types that any language's JSON parser reads. Bytes become base64, and NaN becomes null."""
    if isinstance(value, Mapping):
        return {str(name): _to_json(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_to_json, value))
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if hasattr(value, "tolist"):
        return _to_json(value.tolist())
    return value if value is None or isinstance(value, str | int) else str(value)


def _launcher_died() -> TrimtabError:
    problem = "The process that starts the agents has died, perhaps for lack of memory or of processes."
    return TrimtabError(problem, remedy="Lower resources.parallel_episodes.", resumable=True)
