"""Is there anything to learn from? Only a group whose rewards differ gives a gradient."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from trimtab.algorithms.advantages import has_signal
from trimtab.core.records import Batch
from trimtab.core.text import plural

_FEW = 0.4
_ENOUGH_GROUPS = 8
_RECENT_STEPS = 240


@dataclass
class SignalWatch:
    groups: int = 0
    with_signal: int = 0
    solved: int = 0
    """Groups that all got the best reward so far, in a run that has seen worse."""
    episodes: int = 0
    unscored: int = 0
    cut_off: int = 0
    lowest: float | None = None
    highest: float | None = None
    recent_rewards: list[float | None] = field(default_factory=list)

    def observe(self, batch: Batch) -> dict[str, float]:
        """Count the batch in, and give its own shares."""
        episodes = [episode for group in batch.groups for episode in group.episodes]
        seen = [r for r in (self.lowest, self.highest, *(episode.reward for episode in episodes)) if r is not None]
        highest_before = self.highest
        self.lowest, self.highest = min(seen, default=None), max(seen, default=None)
        if self.highest != highest_before:
            self.solved = 0
        rewards = [[episode.reward for episode in group.episodes] for group in batch.groups]
        with_signal, solved = sum(map(has_signal, rewards)), sum(map(self._is_solved, rewards))
        self.groups += len(rewards)
        self.with_signal += with_signal
        self.solved += solved
        self.episodes += len(episodes)
        self.unscored += sum(episode.reward is None for episode in episodes)
        self.cut_off += sum(episode.completion.finish_reason == "length" for episode in episodes)
        self.recent_rewards = [*self.recent_rewards, batch.metrics["reward"]][-_RECENT_STEPS:]
        return {"signal_share": with_signal / len(rewards), "solved_share": solved / len(rewards)}

    def concerns(self) -> dict[str, str]:
        """What a user should hear about the groups so far, by kind."""
        found = {}
        if self.with_signal == 0 and self.unscored < self.episodes:
            found["none"] = (
                f"Nothing is being learned: in each of {plural(self.groups, 'group')}, every completion got the same "
                "reward, so there is no signal. Check the reward, give partial credit, or change the rows' difficulty."
            )
        elif self.with_signal and self.with_signal < _FEW * (self.groups - self.solved):
            found["few"] = (
                f"Few groups carry signal: rewards differed in only {self.with_signal} of {self.groups}, so little "
                "is being learned. Try a stronger model, easier rows, partial credit or a larger algorithm.group_size."
            )
        if self.unscored > self.episodes / 2:
            found["unscored"] = (
                f"{'Nothing' if self.with_signal == 0 else 'Little'} is being learned: {self.unscored} of "
                f"{self.episodes} completions got no reward, and were left out. Check the reward and the rows' answers."
            )
        if self.cut_off > self.episodes / 2:
            found["cut off"] = (
                f"{self.cut_off} of {self.episodes} completions were cut off. "
                "If they need more room, raise sampling.max_new_tokens."
            )
        return found

    def has_seen_enough(self, step: int) -> bool:
        return step >= 3 or self.groups >= _ENOUGH_GROUPS

    def save(self, folder: Path) -> None:
        (folder / "signal.json").write_text(json.dumps(asdict(self)))

    def load(self, folder: Path) -> None:
        vars(self).update(json.loads((folder / "signal.json").read_bytes()))

    def _is_solved(self, rewards: Sequence[float | None]) -> bool:
        return self.lowest != self.highest and set(rewards) == {self.highest}
