"""One call of a tool that is a Python function, in whichever process."""

import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from trimtab.envs.tool_result import Outcome, failure, outcome_of
from trimtab.recipe.user_code import load_function, user_traceback


@dataclass(frozen=True)
class FunctionCall:
    name: str
    arguments: dict[str, Any]

    def failed(self, error: str) -> Outcome:
        return failure(f"{self.name} crashed.", error)

    async def run(self, function: Callable[..., Any]) -> Outcome:
        try:
            return outcome_of(await function(**self.arguments))
        except (Exception, SystemExit) as error:
            return _raised(error)

    def run_plain(self, functions: Mapping[str, Callable[..., Any]]) -> Outcome:
        try:
            return outcome_of(functions[self.name](**self.arguments))
        except (Exception, SystemExit) as error:
            return _raised(error)


class Toolbox(dict[str, Callable[..., Any]]):
    """The plain functions, on their way to a worker process. Each is `file.py:function`, or pickled."""

    def __init__(self, sources: Mapping[str, str | bytes]) -> None:
        super().__init__()
        self._sources = sources

    def warm_up(self) -> None:
        for name, source in self._sources.items():
            self[name] = load_function(source, "env.tools") if isinstance(source, str) else pickle.loads(source)


def _raised(error: BaseException) -> Outcome:
    return failure(f"{type(error).__name__}: {error}", user_traceback(error))
