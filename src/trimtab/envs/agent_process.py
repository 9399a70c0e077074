"""What runs in an episode's own process: the user's agent, with the episode's endpoint in its environment.

`agent_launcher.py` forks that process. It imports this module once, so everything here must stay light.
"""

import asyncio
import inspect
import json
import math
import os
import pickle
import random
import re
import sys
import tempfile
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NoReturn

from trimtab.core.errors import InputError, ServiceError
from trimtab.core.installed_code import is_installed_file
from trimtab.envs.tools import to_reward
from trimtab.recipe.env import ENDPOINT_VARIABLES
from trimtab.recipe.user_code import load_function, loaded_files, pin_files

_ACCOUNT_VARIABLE = re.compile(r"OPENAI_\w*(KEY|TOKEN|SECRET|HEADERS|PROXY|ORG|PROJECT)\w*")
_LOOPBACK = "127.0.0.1,localhost"
_NO_ENDPOINT = "http://127.0.0.1:0/v1"
"""The endpoint outside an episode. Nothing can listen on this port."""
_DEFAULT_VARIABLES = {
    "PYTHONHASHSEED": "0",  # The order of a set may reach a prompt, which must be the same when a run resumes.
    "OPENAI_AGENTS_DISABLE_TRACING": "1",  # OpenAI's Agents SDK would upload every episode, with the episode's key.
}


@dataclass(frozen=True, kw_only=True)
class AgentStart:
    """What one episode's agent is given."""

    base_url: str
    api_key: str
    seed: int
    inputs: bytes
    """A function's pickled keyword arguments, or a command's standard input."""


@dataclass(frozen=True)
class AgentCommand:
    """An agent that is a program."""

    words: tuple[str, ...]
    cwd: str | None = None
    variables: Mapping[str, str] = field(default_factory=dict)

    def run(self, start: AgentStart, result_fd: int) -> NoReturn:
        """Become the program. Its standard output is the result."""
        with tempfile.TemporaryFile() as row:  # A pipe would block if the program did not read it.
            row.write(start.inputs)
            row.seek(0)
            os.dup2(row.fileno(), 0)
        os.dup2(result_fd, 1)
        os.chdir(self.cwd or ".")
        variables = agent_variables(self.variables) | _endpoint_variables(start.base_url, start.api_key)
        os.execvpe(self.words[0], self.words, variables)


class AgentFunction:
    """An agent that is a Python function. It is loaded once, and each episode's process inherits it.

    If the user's modules read the endpoint's variables as they load, as `client = OpenAI()` does, each episode's
    process loads them again. Installed packages stay imported.
    """

    def __init__(self, source: str | bytes) -> None:
        self._source = source
        os.environ.__class__ = _AgentEnviron
        before = set(sys.modules)
        self._function = self._load()
        pin_files(loaded_files())
        self._to_reload = list(filter(_is_users, sys.modules.keys() - before)) if _AgentEnviron.was_read else None

    def parameters(self) -> list[tuple[str, Any, bool]]:
        """Return the name and the kind of each parameter, and whether it is required."""
        return [(p.name, p.kind, p.default is p.empty) for p in inspect.signature(self._function).parameters.values()]

    def may_use_openai(self) -> bool:
        """Whether the `openai` package has been imported, or the agent's code names it."""
        code = self._source if isinstance(self._source, bytes) else repr(loaded_files()).encode()
        return "openai" in sys.modules or b"openai" in code

    def run(self, start: AgentStart, result_fd: int) -> NoReturn:
        """Call the function, and write its result as JSON with the fields of an `AgentOutcome`."""
        try:
            result = _describe_result(self._call(start))
        except InputError as error:
            result = {"error": error.problem}
        except BaseException as error:
            traceback.print_exc()  # The run's log gets all of the frames.
            result = {"error": _own_traceback(error), "service_failed": isinstance(error, ServiceError)}
        with os.fdopen(result_fd, "w") as stream:
            json.dump(result, stream)
        sys.stderr.flush()
        os._exit(0)

    def _call(self, start: AgentStart) -> Any:
        for name, value in _endpoint_variables(start.base_url, start.api_key).items():
            os._Environ.__setitem__(os.environ, name, value)
        random.seed(start.seed)
        if numpy := sys.modules.get("numpy"):  # Every fork would otherwise draw the same numbers.
            numpy.random.seed(start.seed % 2**32)
        if self._to_reload is not None:
            for name in self._to_reload:
                sys.modules.pop(name, None)
            self._function = self._load()
        result = self._function(**pickle.loads(start.inputs))
        return asyncio.new_event_loop().run_until_complete(result) if inspect.isawaitable(result) else result

    def _load(self) -> Callable[..., Any]:
        source = self._source
        return load_function(source, "env.agent") if isinstance(source, str) else pickle.loads(source)


class _AgentEnviron(os._Environ):  # type: ignore[type-arg]
    """`os.environ`, in which the endpoint's variables cannot be changed, as by `load_dotenv(override=True)`."""

    was_read = False

    def __getitem__(self, name: str) -> Any:
        _AgentEnviron.was_read |= name in ENDPOINT_VARIABLES
        return super().__getitem__(name)

    def __setitem__(self, name: str, value: str) -> None:
        if name not in ENDPOINT_VARIABLES:
            super().__setitem__(name, value)

    def __delitem__(self, name: str) -> None:
        if name not in ENDPOINT_VARIABLES:
            super().__delitem__(name)

    def clear(self) -> None:
        for name in list(self):  # The inherited method would wait for the mapping to be empty.
            del self[name]


def agent_variables(own: Mapping[str, str]) -> dict[str, str]:
    """Return an agent's environment: the user's without their OpenAI account, its `own`, and no proxy for loopback."""
    variables = {name: value for name, value in os.environ.items() if not _ACCOUNT_VARIABLE.fullmatch(name)}
    variables |= own
    direct = own.get("NO_PROXY") or variables.get("no_proxy") or variables.get("NO_PROXY") or _LOOPBACK
    if direct != "*" and not direct.endswith(_LOOPBACK):
        direct += f",{_LOOPBACK}"
    endpoint = _endpoint_variables(_NO_ENDPOINT, "outside-an-episode")
    return _DEFAULT_VARIABLES | variables | {"no_proxy": direct, "NO_PROXY": direct} | endpoint


def _endpoint_variables(base_url: str, api_key: str) -> dict[str, str]:
    return dict(zip(ENDPOINT_VARIABLES, (api_key, base_url, base_url), strict=True))


def _is_users(module: str) -> bool:
    file = getattr(sys.modules[module], "__dict__", {}).get("__file__")
    return isinstance(file, str) and file.endswith(".py") and os.path.isabs(file) and not is_installed_file(file)  # noqa: PTH117


def _own_traceback(error: BaseException) -> str:
    """Format an error with only the user's frames. A failed call has dozens in the client's packages."""
    report = traceback.TracebackException.from_exception(error)
    last_frames = report.stack[-3:]
    _keep_own_frames(report)
    report.stack[:] = report.stack or last_frames
    return "".join(report.format()).rstrip()


def _keep_own_frames(report: traceback.TracebackException) -> bool:
    """Drop the installed frames, and the earlier errors that have no other. Return whether any frame is left."""
    report.stack[:] = [frame for frame in report.stack if not is_installed_file(frame.filename)]
    for link in ("__cause__", "__context__"):
        if (earlier := getattr(report, link)) and not _keep_own_frames(earlier):
            setattr(report, link, None)
    for member in report.exceptions or ():
        _keep_own_frames(member)
    return bool(report.stack)


def read_reward(result: Any) -> dict[str, Any]:
    """Return the `reward` and the `details` in a number or a dict. Raises TypeError if the reward is no number."""
    if not (isinstance(result, Mapping) and (key := next((k for k in ("reward", "score") if k in result), None))):
        return {"reward": to_reward(result)}
    details = {}
    for name, value in result.items():
        with suppress(TypeError, ValueError, OverflowError):
            if name != key and (number := to_reward(value)) is not None and math.isfinite(number):
                details[str(name)] = number
    return {"reward": to_reward(result[key]), "details": details}


def _describe_result(result: Any) -> dict[str, Any]:
    if isinstance(result, str):
        return {"answer": result}
    try:
        return read_reward(result)
    except (TypeError, ValueError, OverflowError):
        remedy = 'Return a reward as a number or in a dict under "reward", its answer as text, or None.'
        return {"error": f"It returned {result!r:.80}. {remedy}"}
