"""One call of a reward function, in whichever process, and what it returned in one shape."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from trimtab.core.errors import ServiceError
from trimtab.recipe.user_code import user_traceback

LARGEST_REWARD = 1e100
"""Sums of the squares of such numbers still fit in float64, as advantages and confidence intervals need."""


class RewardError(Exception):
    """A built-in reward's failure that the completion may have caused. Its message says more than a traceback would."""


@dataclass(frozen=True)
class RewardResult:
    """What one reward gave one completion."""

    score: float | None = None
    details: Mapping[str, float | str] = field(default_factory=dict)
    error: str | None = None
    timed_out: bool = False
    service_failed: bool = False
    """Whether the error is that of a judge or server, which the completion cannot have caused."""


@dataclass(frozen=True)
class RewardCall:
    """The arguments of one call, and how to read its result."""

    arguments: dict[str, Any]
    group_size: int | None
    """Set if the function scores a whole group and returns a list."""
    nan_is_none: bool = False
    """Whether NaN means that the reward does not apply, as it does in TRL."""

    def failed(self, error: str, *, timed_out: bool = False, service_failed: bool = False) -> list[RewardResult]:
        return [RewardResult(error=error, timed_out=timed_out, service_failed=service_failed)] * (self.group_size or 1)

    async def run(self, function: Callable[..., Any]) -> list[RewardResult]:
        logged: dict[str, Any] = {}
        try:
            result = self._invoke(function, logged)
            return self._verdicts(await result if inspect.isawaitable(result) else result, logged)
        except (Exception, SystemExit) as error:
            return self._raised(error)

    def run_plain(self, function: Callable[..., Any]) -> list[RewardResult]:
        """For use outside an event loop, where the function is free to start its own."""
        logged: dict[str, Any] = {}
        try:
            return self._verdicts(self._invoke(function, logged), logged)
        except (Exception, SystemExit) as error:
            return self._raised(error)

    def _raised(self, error: BaseException) -> list[RewardResult]:
        if isinstance(error, RewardError | ServiceError):
            return self.failed(str(error).strip() or repr(error), service_failed=isinstance(error, ServiceError))
        return self.failed(user_traceback(error))

    def _invoke(self, function: Callable[..., Any], logged: dict[str, Any]) -> Any:
        hooks = ("log_metric", "log_extra") if self.group_size else ()
        return function(**self.arguments | {name: logged.__setitem__ for name in hooks if name in self.arguments})

    def _verdicts(self, result: Any, logged: Mapping[str, Any]) -> list[RewardResult]:
        if self.group_size is None:
            return [self._verdict(result, {})]
        if isinstance(result, Mapping) and "rewards" in result:  # OpenRLHF's form.
            result, logged = result["rewards"], {**logged, **(result.get("extra_logs") or {})}
        if self.group_size == 1 and _is_number(result):
            result = [result]
        if not self._has_one_each(result):
            raise TypeError(f"a reward that takes a group must return {self.group_size} scores, not {result!r:.80}")
        return [
            self._verdict(item, {name: v[i] if self._has_one_each(v) else v for name, v in logged.items()})
            for i, item in enumerate(result)
        ]

    def _has_one_each(self, value: Any) -> bool:
        is_sequence = hasattr(value, "__len__") and not isinstance(value, str | Mapping)
        return is_sequence and getattr(value, "ndim", 1) > 0 and len(value) == self.group_size

    def _verdict(self, result: Any, logged: Mapping[str, Any]) -> RewardResult:
        details = dict(logged)
        if isinstance(result, Mapping):
            if "score" not in result:
                raise TypeError(
                    f'a reward that returns a dict must put its number under "score" (found: {list(result)})'
                )
            details |= result
            result = details.pop("score")
        if result is not None and not _is_number(result):
            raise TypeError(f"a reward must return a number, a dict or None, not {result!r:.80}")
        score = None if result is None else _to_float(result)
        if score is not None and not math.isfinite(score):
            if not (self.nan_is_none and math.isnan(score)):
                return RewardResult(
                    error=f"It returned {score}. Return a finite number, or None where it does not apply."
                )
            score = None
        values = {str(name): _to_float(v) if _is_number(v) else str(v) for name, v in details.items() if v is not None}
        return RewardResult(
            score, {name: v for name, v in values.items() if isinstance(v, str) or abs(v) <= LARGEST_REWARD}
        )


def _is_number(value: Any) -> bool:
    return hasattr(value, "__float__") and math.prod(getattr(value, "shape", ())) == 1 and not isinstance(value, str)


def _to_float(value: Any) -> float:
    try:
        return float(value.item() if hasattr(value, "item") else value)
    except OverflowError:
        return math.inf if value > 0 else -math.inf
