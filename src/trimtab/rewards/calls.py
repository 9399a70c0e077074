"""Makes one call of a reward function, here or in a worker process, and normalizes what it returns."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from trimtab.core.errors import ServiceError
from trimtab.recipe.user_code import user_traceback

MAX_REWARD = 1e100
"""Advantages and confidence intervals sum the squares of rewards, and those sums must fit in float64."""


class RewardError(Exception):
    """A built-in reward failed, perhaps because of the completion. The message is shown without a traceback."""


@dataclass(frozen=True)
class RewardResult:
    """The score that one reward gave one completion, or the reason why it gave none."""

    score: float | None = None
    details: Mapping[str, float | str] = field(default_factory=dict)
    error: str | None = None
    timed_out: bool = False
    service_failed: bool = False
    """Whether a judge or a server failed, so that the completion cannot be the cause of the error."""


@dataclass(frozen=True)
class RewardCall:
    """The arguments of one call of a reward function, and the rules for reading its return value."""

    arguments: dict[str, Any]
    group_size: int | None
    """Set if the function scores a whole group and returns a list."""
    nan_is_none: bool = False
    """Whether NaN means that the reward does not apply, as it does in TRL."""

    def failed(self, error: str, *, timed_out: bool = False, service_failed: bool = False) -> list[RewardResult]:
        return [RewardResult(error=error, timed_out=timed_out, service_failed=service_failed)] * (self.group_size or 1)

    async def run_async(self, function: Callable[..., Any]) -> list[RewardResult]:
        logged: dict[str, Any] = {}
        try:
            value = self._invoke(function, logged)
            return self._parse(await value if inspect.isawaitable(value) else value, logged)
        except (Exception, SystemExit) as error:
            return self._from_exception(error)

    def run_sync(self, function: Callable[..., Any]) -> list[RewardResult]:
        """Make the call outside any event loop, so that the function is free to start its own."""
        logged: dict[str, Any] = {}
        try:
            return self._parse(self._invoke(function, logged), logged)
        except (Exception, SystemExit) as error:
            return self._from_exception(error)

    def _from_exception(self, error: BaseException) -> list[RewardResult]:
        if isinstance(error, RewardError | ServiceError):
            return self.failed(str(error).strip() or repr(error), service_failed=isinstance(error, ServiceError))
        return self.failed(user_traceback(error))

    def _invoke(self, function: Callable[..., Any], logged: dict[str, Any]) -> Any:
        """Call the function. What it passes to TRL's logging hooks is collected in `logged`."""
        hooks = ("log_metric", "log_extra") if self.group_size else ()
        return function(**self.arguments | {name: logged.__setitem__ for name in hooks if name in self.arguments})

    def _parse(self, value: Any, logged: Mapping[str, Any]) -> list[RewardResult]:
        if self.group_size is None:
            return [self._parse_one(value, {})]
        if isinstance(value, Mapping) and "rewards" in value:  # This is OpenRLHF's form.
            value, logged = value["rewards"], {**logged, **(value.get("extra_logs") or {})}
        if self.group_size == 1 and _is_scalar(value):
            value = [value]
        if not self._is_per_completion(value):
            raise TypeError(f"a reward that takes a group must return {self.group_size} scores, not {value!r:.80}")
        return [
            self._parse_one(item, {name: v[i] if self._is_per_completion(v) else v for name, v in logged.items()})
            for i, item in enumerate(value)
        ]

    def _is_per_completion(self, value: Any) -> bool:
        is_sequence = hasattr(value, "__len__") and not isinstance(value, str | Mapping)
        return is_sequence and getattr(value, "ndim", 1) > 0 and len(value) == self.group_size

    def _parse_one(self, value: Any, logged: Mapping[str, Any]) -> RewardResult:
        extras = dict(logged)
        if isinstance(value, Mapping):
            if (key := "score" if "score" in value else "reward") not in value:
                raise TypeError(f'a reward\'s dict must have its number under "score" or "reward" (found: {[*value]})')
            extras |= value
            value = extras.pop(key)
        if value is not None and not _is_scalar(value):
            raise TypeError(f"a reward must return a number, a dict or None, not {value!r:.80}")
        score = None if value is None else _to_float(value)
        if score is not None and self.nan_is_none and math.isnan(score):
            score = None
        if score is not None and not math.isfinite(score):
            return RewardResult(error=f"It returned {score}. Return a finite number, or None where it does not apply.")
        details = {str(name): _to_float(v) if _is_scalar(v) else str(v) for name, v in extras.items() if v is not None}
        return RewardResult(score, {n: v for n, v in details.items() if isinstance(v, str) or abs(v) <= MAX_REWARD})


def _is_scalar(value: Any) -> bool:
    """Whether the value is a number, or an array or tensor that holds exactly one."""
    return hasattr(value, "__float__") and math.prod(getattr(value, "shape", ())) == 1 and not isinstance(value, str)


def _to_float(value: Any) -> float:
    try:
        return float(value.item() if hasattr(value, "item") else value)
    except OverflowError:
        return math.inf if value > 0 else -math.inf
