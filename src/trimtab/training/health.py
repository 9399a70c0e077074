"""The warnings of a run. Each is logged when it first holds, and is in the summary for as long as it does."""

import json
import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean

from trimtab.algorithms.advantages import has_signal
from trimtab.core.records import Batch, EvalResult, Metrics
from trimtab.core.text import plural
from trimtab.evaluation.comparison import best_step, compare_scores
from trimtab.recipe.algorithm_specs import AlgorithmSpec, RowFormat
from trimtab.runs.summary import FailureCounts
from trimtab.training.step_format import StepFormat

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
        found = self.current_warnings() if is_time else {}
        for kind, text in found.items():
            if kind not in self._warned:
                self._warned.add(kind)
                log.warning("%s", text)
        return list(found.values())

    def current_warnings(self) -> dict[str, str]:
        signal, found = self.signal, {"cut off": self.trends.cut_off(), "overfitting": self._overfitting}
        found["reward failures"] = self.trends.reward_failures()
        found["divergence"] = self.trends.divergence()
        if signal and signal.lowest is not None and signal.highest is not None:
            found["collapse"] = self.trends.collapse(signal.lowest, signal.highest)
        return (signal.warnings() if signal else {}) | {kind: text for kind, text in found.items() if text}


_FEW = 0.4
_ENOUGH = 8


@dataclass
class RewardSignal:
    across_batch: bool = False
    """A critic lets PPO compare any completion with any other, so its whole batch counts as one group."""
    groups: int = 0
    with_signal: int = 0
    solved: int = 0
    """Groups that all got the best reward so far, in a run that has seen worse."""
    episodes: int = 0
    unscored: int = 0
    lowest: float | None = None
    highest: float | None = None

    def observe(self, batch: Batch) -> dict[str, float]:
        """Count the batch in, and give its own shares."""
        groups = [[episode.reward for episode in group.episodes] for group in batch.groups]
        rewards = [reward for group in groups for reward in group]
        seen = [reward for reward in (self.lowest, self.highest, *rewards) if reward is not None]
        highest_before = self.highest
        self.lowest, self.highest = min(seen, default=None), max(seen, default=None)
        if self.highest != highest_before:
            self.solved = 0
        compared = groups
        if self.across_batch:  # A batch of one can only be compared with those before it.
            compared = [rewards if len(rewards) > 1 else [self.lowest, self.highest]]
        with_signal = sum(map(has_signal, compared))
        self.groups += len(compared)
        self.with_signal += with_signal
        self.solved += sum(map(self._is_solved, compared))
        self.episodes += len(rewards)
        self.unscored += rewards.count(None)
        solved = sum(map(self._is_solved, groups))
        return {"signal_share": with_signal / len(compared), "solved_share": solved / len(groups)}

    def warnings(self) -> dict[str, str]:
        """What a user should hear about the rewards so far, by kind."""
        found = {}
        unit, size = ("step", "rows_per_step") if self.across_batch else ("group", "group_size")
        if self.with_signal == 0 and self.unscored < self.episodes:
            where = "" if self.across_batch and self.groups == 1 else f"in each of {plural(self.groups, unit)}, "
            found["none"] = (
                f"Nothing is being learned: {where}every completion got the same reward, so there is no signal. "
                "Check the reward, give partial credit, or change the rows' difficulty."
            )
        elif self.with_signal and self.with_signal < _FEW * (self.groups - self.solved):
            found["few"] = (
                f"Few {unit}s carry signal: rewards differed in only {self.with_signal} of {self.groups}, so little "
                f"is being learned. Try a stronger model, easier rows, partial credit or a larger algorithm.{size}."
            )
        if self.unscored > self.episodes / 2:
            found["unscored"] = (
                f"{'Nothing' if self.with_signal == 0 else 'Little'} is being learned: {self.unscored} of "
                f"{self.episodes} completions got no reward, and were left out. Check the reward and the rows' answers."
            )
        return found

    def has_seen_enough(self, step: int) -> bool:
        return self.groups >= _ENOUGH or (step >= 3 and self.episodes >= _ENOUGH)

    def save(self, folder: Path) -> None:
        (folder / "signal.json").write_text(json.dumps(asdict(self)))

    def load(self, folder: Path) -> None:
        vars(self).update(json.loads((folder / "signal.json").read_bytes()))

    def _is_solved(self, rewards: Sequence[float | None]) -> bool:
        return self.lowest != self.highest and set(rewards) == {self.highest}


_WINDOW = 5
_COLLAPSED_NATS, _COLLAPSED_SHARE = 0.1, 0.25
_NEARLY_SOLVED, _STILL_RISING = 0.2, 0.05
"""Shares of the range of the rewards seen."""


class Trends:
    """It needs no checkpoint: a resumed run shows it the lines of `metrics.jsonl` again."""

    def __init__(self, spec: AlgorithmSpec) -> None:
        self._spec, self._step = spec, 0
        self._curves: dict[str, dict[int, float]] = defaultdict(dict)
        self.failures: FailureCounts = {"reward_errors": 0, "unscored": 0} if spec.rows == RowFormat.PROMPTS else {}
        """Totals over the run's training steps, by their names in the metrics and the summary."""
        self._skipped_in_last_step = 0

    def observe(self, metrics: Metrics) -> None:
        self._step = metrics["step"]
        self._skipped_in_last_step = metrics.get("skipped_updates") or 0
        if self.failures:
            self.failures["reward_errors"] += metrics.get("reward_errors") or 0
            self.failures["unscored"] += metrics.get("unscored") or 0
        for key in (self._spec.main_metric, "entropy", "truncated_share", "turns"):
            if metrics.get(key) is not None and math.isfinite(metrics[key]):
                self._curves[key][self._step] = metrics[key]

    def recent(self, steps: int) -> list[float]:
        """Of what training should improve."""
        return self._between(self._spec.main_metric, self._step - steps, self._step)

    def reward_failures(self) -> str | None:
        if not (errors := self.failures.get("reward_errors")):
            return None
        unscored = self.failures["unscored"] if self._spec.learns_from_rewards else 0
        left_out = f", and {plural(unscored, 'completion')} went unscored" if unscored else ""
        return (
            f"Rewards have failed {plural(errors, 'time')} in training{left_out}. The log has the first failure of "
            "each kind. Unless the completions are at fault, mend the reward or raise its timeout_seconds."
        )

    def divergence(self) -> str | None:
        if not self._skipped_in_last_step:
            return None
        return (
            f"The gradient was not finite in the latest step, {self._step}, so the model may have diverged. "
            "Do not use it without checking its answers. In a new run, lower optimizer.lr."
        )

    def cut_off(self) -> str | None:
        shares = self._between("truncated_share", self._step - _WINDOW, self._step)
        if not shares or fmean(shares) <= 0.5:
            return None
        also = " or env.max_tokens" * bool(self._between("turns", self._step - 1, self._step))
        return (
            f"Most completions are cut off: {fmean(shares):.0%} of the latest. "
            f"If they need more room, raise sampling.max_new_tokens{also}."
        )

    def collapse(self, lowest: float, highest: float) -> str | None:
        """Between those rewards. A model that is sure of itself is fine if it is right, or is getting there."""
        ends = ("entropy", _WINDOW), ("entropy", self._step), ("reward", self._step - _WINDOW), ("reward", self._step)
        first, now, earlier_reward, reward = (self._mean(key, end) for key, end in ends)
        if first is None or now is None or earlier_reward is None or reward is None:
            return None
        span = highest - lowest
        is_stuck = highest - reward > _NEARLY_SOLVED * span and reward - earlier_reward <= _STILL_RISING * span
        if not is_stuck or now >= min(_COLLAPSED_NATS, _COLLAPSED_SHARE * first):
            return None
        return (
            f"Entropy has collapsed, from {first:.2f} to {now:.2f} nats a token, with the reward stuck at "
            f"{reward:.3f}: the model has stopped trying other answers. In a new run, lower optimizer.lr, or set "
            "algorithm.entropy_coef or algorithm.kl_coef."
        )

    def overfitting(self, scores: dict[int, EvalResult]) -> str | None:
        """The latest score is worse than the best beyond chance, though training has improved since."""
        last, best = max(scores, default=0), best_step(scores, scores)
        if best is None or best == last or compare_scores(scores[best], scores[last]).verdict != "worse":
            return None
        goal, width = self._spec.main_metric, max(1, min(2 * _WINDOW, (last - best) // 2))
        then, now = self._mean(goal, max(best, width), width), self._mean(goal, last, width)
        if then is None or now is None or (now <= then if goal == "reward" else now >= then):
            return None
        cause = "exploiting the reward, or memorizing its rows" if goal == "reward" else "memorizing its rows"
        label = StepFormat(self._spec).main_metric_label
        return (
            f"The training {label} {'rose' if now > then else 'fell'} from {then:.3f} to {now:.3f} "
            f"while the held-out {scores[last].metric} got worse, from {scores[best].mean:.3f} at step {best} to "
            f"{scores[last].mean:.3f} at step {last}. The model may be {cause}. "
            "Try more rows, fewer steps or a lower optimizer.lr; run.keep_best keeps the best step."
        )

    def _mean(self, key: str, end: int, width: int = _WINDOW) -> float | None:
        values = self._between(key, end - width, end)
        return fmean(values) if values else None

    def _between(self, key: str, after: int, end: int) -> list[float]:
        curve = self._curves[key]
        return [curve[step] for step in range(after + 1, end + 1) if step in curve]
