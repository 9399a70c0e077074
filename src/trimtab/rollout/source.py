"""Batches for reinforcement learning."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import numpy as np

from trimtab.core.records import Batch, Decoding, Episode, Group, Metrics, Sample, Task
from trimtab.data.index import Tasks
from trimtab.data.order import shuffled
from trimtab.recipe import schema
from trimtab.rollout.episodes import Rollouts


class RolloutSource:
    def __init__(self, rollouts: Rollouts, tasks: Tasks, settings: schema.Algorithm, decoding: Decoding) -> None:
        self._rollouts, self._tasks, self._settings, self._decoding = rollouts, tasks, settings, decoding

    def next_batch(self, step: int) -> Batch:
        rows = self._settings.rows_per_step
        tasks = {slot: self._task((step - 1) * rows + slot) for slot in range(rows)}
        groups, metrics = self._rollouts.play(
            tasks, self._settings.group_size, self._decoding, stream=step, steps_done=step - 1
        )
        episodes = [episode for group in groups for episode in group]
        return Batch([Group(group, list(map(to_sample, group))) for group in groups], _describe(episodes) | metrics)

    def save(self, folder: Path) -> None:
        """The step's number is the whole cursor, and the checkpoint has it."""

    def load(self, folder: Path) -> None:
        """See `save`."""

    def _task(self, cursor: int) -> Task:
        """Each epoch is its own shuffle, and a step may span two, so no row is ever left over."""
        epoch, place = divmod(cursor, len(self._tasks))
        return self._tasks[shuffled(place, len(self._tasks), f"{self._rollouts.seed}/{epoch}")]


def to_sample(episode: Episode) -> Sample:
    """The very ids that were sampled. Their text is never encoded again."""
    ids = np.concatenate([episode.prompt_ids, episode.completion.ids])
    sampled = np.pad(episode.completion.logprobs, (len(episode.prompt_ids), 0))
    return Sample(ids, np.arange(len(ids)) >= len(episode.prompt_ids), {"sampled": sampled})


def _describe(episodes: Sequence[Episode]) -> Metrics:
    rewards = [episode.reward for episode in episodes if episode.reward is not None]
    parts = defaultdict(list)
    for episode in episodes:
        for name, value in episode.rewards.items():
            if isinstance(value, float):
                parts[f"reward/{name}"].append(value)
    entropies = np.concatenate([episode.completion.entropies for episode in episodes])
    return {
        "reward": fmean(rewards) if rewards else None,
        **{name: fmean(values) for name, values in parts.items()},
        "unscored": len(episodes) - len(rewards),
        "completion_tokens": len(entropies),
        "entropy": float(entropies.mean()),
        "truncated_share": fmean(episode.completion.finish_reason == "length" for episode in episodes),
    }
