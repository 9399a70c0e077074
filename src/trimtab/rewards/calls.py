"""One call of a reward function, in whichever process, and what it returned in one shape."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from trimtab.recipe.user_code import user_traceback


class RewardError(Exception):
    """A built-in reward's failure, whose message says more than a traceback would."""


@dataclass(frozen=True)
class Verdict:
    """One reward's word on one completion."""

    score: float | None = None
    details: Mapping[str, float | str] = field(default_factory=dict)
    error: str | None = None
    timed_out: bool = False


@dataclass(frozen=True)
class Call:
    arguments: dict[str, Any]
    group_size: int | None
    """Set if the function scores a whole group and returns a list."""

    def failed(self, error: str, *, timed_out: bool = False) -> list[Verdict]:
        return [Verdict(error=error, timed_out=timed_out)] * (self.group_size or 1)

    async def run(self, function: Callable[..., Any]) -> list[Verdict]:
        logged: dict[str, Any] = {}
        try:
            result = self._invoke(function, logged)
            return self._verdicts(await result if inspect.isawaitable(result) else result, logged)
        except RewardError as error:
            return self.failed(str(error).strip())
        except (Exception, SystemExit) as error:
            return self.failed(user_traceback(error))

    def run_plain(self, function: Callable[..., Any]) -> list[Verdict]:
        """For use outside an event loop, where the function is free to start its own."""
        logged: dict[str, Any] = {}
        try:
            return self._verdicts(self._invoke(function, logged), logged)
        except (Exception, SystemExit) as error:
            return self.failed(user_traceback(error))

    def _invoke(self, function: Callable[..., Any], logged: dict[str, Any]) -> Any:
        hooks = ("log_metric", "log_extra") if self.group_size else ()
        return function(**self.arguments | {name: logged.__setitem__ for name in hooks if name in self.arguments})

    def _verdicts(self, result: Any, logged: Mapping[str, Any]) -> list[Verdict]:
        if self.group_size is None:
            return [_verdict(result, {})]
        if not hasattr(result, "__len__") or len(result) != self.group_size:
            raise TypeError(f"a reward that takes a group must return {self.group_size} scores, not {result!r:.80}")
        return [
            _verdict(item, {name: v[i] if isinstance(v, list | tuple) else v for name, v in logged.items()})
            for i, item in enumerate(result)
        ]


def _verdict(result: Any, logged: Mapping[str, Any]) -> Verdict:
    details = dict(logged)
    if isinstance(result, Mapping):
        if "score" not in result:
            raise TypeError(f'a reward that returns a dict must put its number under "score" (found: {list(result)})')
        details |= result
        result = details.pop("score")
    if result is not None and not _is_number(result):
        raise TypeError(f"a reward must return a number, a dict or None, not {result!r:.80}")
    kept = {str(name): _finite(v) if _is_number(v) else str(v) for name, v in details.items() if v is not None}
    return Verdict(_finite(result), {name: value for name, value in kept.items() if value is not None})


def _is_number(value: Any) -> bool:
    return hasattr(value, "__float__") and math.prod(getattr(value, "shape", ())) == 1 and not isinstance(value, str)


def _finite(value: Any) -> float | None:
    return float(value) if value is not None and math.isfinite(value) else None
