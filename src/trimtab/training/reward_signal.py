"""Is there anything to learn from? Only rewards that differ give a gradient."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from trimtab.algorithms.advantages import has_signal
from trimtab.core.records import Batch
from trimtab.core.text import plural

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

    def concerns(self) -> dict[str, str]:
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
