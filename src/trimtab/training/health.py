"""The warnings of a run. Each is logged when it first holds, and is in the summary for as long as it does."""

import logging

from trimtab.core.records import EvalResult
from trimtab.recipe.algorithm_specs import AlgorithmSpec
from trimtab.training.reward_signal import RewardSignal
from trimtab.training.trends import Trends

log = logging.getLogger(__name__)

_EARLY_STEPS = 3


class HealthMonitor:
    def __init__(self, spec: AlgorithmSpec) -> None:
        self.trends = Trends(spec)
        self.signal = RewardSignal(across_batch=not spec.compares_within_groups) if spec.learns_from_rewards else None
        self._overfitting: str | None = None
        self._warned: set[str] = set()

    def compare(self, scores: dict[int, EvalResult]) -> None:
        self._overfitting = self.trends.overfitting(scores)

    def warn(self, step: int) -> list[str]:
        """Gives all that hold, once there are steps enough to tell."""
        is_time = self.signal.has_seen_enough(step) if self.signal else step >= _EARLY_STEPS
        found = self.by_kind() if is_time else {}
        for kind, text in found.items():
            if kind not in self._warned:
                self._warned.add(kind)
                log.warning("%s", text)
        return list(found.values())

    def by_kind(self) -> dict[str, str]:
        signal, found = self.signal, {"cut off": self.trends.cut_off(), "overfitting": self._overfitting}
        found["reward failures"] = self.trends.reward_failures()
        found["divergence"] = self.trends.divergence()
        if signal and signal.lowest is not None and signal.highest is not None:
            found["collapse"] = self.trends.collapse(signal.lowest, signal.highest)
        return (signal.concerns() if signal else {}) | {kind: text for kind, text in found.items() if text}
