"""Batches for reinforcement learning."""

import json
import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import numpy as np

from trimtab.algorithms.advantages import has_signal
from trimtab.core.records import Batch, Decoding, Episode, Group, Metrics, Sample
from trimtab.data.index import Tasks
from trimtab.data.order import row_at
from trimtab.recipe.algorithm import Algorithm
from trimtab.rewards.worst import ScoreRanges
from trimtab.rollout.runner import Rollouts

log = logging.getLogger(__name__)

_LARGEST_UNSCALED_REWARD = 1e12


class RolloutSource:
    def __init__(self, rollouts: Rollouts, tasks: Tasks, settings: Algorithm, decoding: Decoding) -> None:
        self._rollouts, self._tasks, self._settings, self._decoding = rollouts, tasks, settings, decoding
        # By step, so that a checkpoint is right even if the next batch had been sampled before it was saved.
        self._cursors = {1: 0}
        self._has_warned = False

    def next_batch(self, step: int) -> Batch:
        """The metrics cover every group that was sampled, those that were replaced too."""
        rows, resample, cursor = self._settings.rows_per_step, self._settings.resample, self._cursors[step]
        groups: list[list[Episode]] = []
        totals: Counter[str] = Counter()
        while not groups or (resample and len(groups) < rows * resample.max_rounds and self._lack_signal(groups)):
            places = {slot: cursor + slot for slot in range(len(groups), len(groups) + rows)}
            tasks = {
                slot: self._tasks[row_at(at, len(self._tasks), self._rollouts.seed)] for slot, at in places.items()
            }
            played, metrics = self._rollouts.play(
                tasks, self._settings.group_size, self._decoding, stream=step, steps_done=step - 1
            )
            groups += played
            totals.update(metrics)
            if len(groups) > len(played) and any(e.failed_rewards for group in groups for e in group):
                ranges = ScoreRanges()  # A failure counts at the worst of the whole step, not of its own round.
                ranges.observe(episode for group in groups for episode in group)
                groups = [self._rollouts.scorer.with_worst(group, ranges) for group in groups]
        self._check_sizes(groups)
        self._cursors = {step: cursor, step + 1: cursor + len(groups)}
        metrics = _describe([episode for group in groups for episode in group]) | dict(totals)
        if resample:
            self._warn_unless_measured(groups, resample.metric)
            metrics["resample_rounds"] = len(groups) // rows
            groups = sorted(groups, key=self._has_signal, reverse=True)[:rows]
        return Batch([Group(group, samples_in(group)) for group in groups], metrics)

    def save(self, folder: Path) -> None:
        (folder / "source.json").write_text(json.dumps(self._cursors))

    def load(self, folder: Path) -> None:
        self._cursors = {
            int(step): cursor for step, cursor in json.loads((folder / "source.json").read_bytes()).items()
        }

    def _check_sizes(self, groups: Sequence[Sequence[Episode]]) -> None:
        """Advantages that are not standardized, and a critic's targets, are as large as the rewards, in float32."""
        kind = self._settings.kind
        if kind == "ppo" or (kind == "grpo" and self._settings.advantage != "standardized"):
            for episode in (episode for group in groups for episode in group):
                if abs(episode.reward or 0) > _LARGEST_UNSCALED_REWARD:
                    remedy = "Clip or rescale it, or use GRPO with algorithm.advantage=standardized."
                    self._rollouts.scorer.check_size(episode, _LARGEST_UNSCALED_REWARD, remedy)

    def _warn_unless_measured(self, groups: Sequence[Sequence[Episode]], metric: str) -> None:
        """A reward's keys are known only once it has run, and it need not return each of them every time."""
        if not self._has_warned and all(measure(episode, metric) is None for group in groups for episode in group):
            self._has_warned = True
            log.warning(
                "algorithm.resample.metric: no completion of this step has a number for %s, so every round was "
                "sampled in vain. Check its spelling.",
                metric,
            )

    def _lack_signal(self, groups: Sequence[Sequence[Episode]]) -> bool:
        return sum(map(self._has_signal, groups)) < self._settings.rows_per_step

    def _has_signal(self, group: Sequence[Episode]) -> bool:
        assert self._settings.resample
        return has_signal([measure(episode, self._settings.resample.metric) for episode in group])


def measure(episode: Episode, metric: str) -> float | None:
    """`reward`, or what one reward gave, as `NAME` or `NAME/KEY`."""
    value = episode.reward if metric == "reward" else episode.rewards.get(metric.removeprefix("reward/"))
    return value if isinstance(value, float) else None


def samples_in(episodes: Sequence[Episode]) -> list[Sample]:
    return [sample for e in episodes for sample in ([to_sample(e)] if e.sequences is None else e.sequences)]


def to_sample(episode: Episode) -> Sample:
    """The very ids that were sampled. Their text is never encoded again."""
    ids = np.concatenate([episode.prompt_ids, episode.completion.ids])
    sampled = np.pad(episode.completion.logprobs, (len(episode.prompt_ids), 0))
    return Sample(ids, np.arange(len(ids)) >= len(episode.prompt_ids), {"sampled": sampled}, episode.images)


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
        "entropy": float(entropies.mean()) if len(entropies) else None,
        "truncated_share": fmean(episode.completion.finish_reason == "length" for episode in episodes),
    } | (_describe_acting(episodes) if episodes[0].sequences is not None else {})


def _describe_acting(episodes: Sequence[Episode]) -> Metrics:
    return {
        "turns": fmean(len(episode.turns) for episode in episodes),
        "tool_calls": sum(len(episode.tool_calls) for episode in episodes),
        "tool_errors": sum(episode.tool_errors for episode in episodes),
        "out_of_turns_share": fmean(episode.out_of_turns for episode in episodes),
        "failed_episodes": sum(episode.error is not None for episode in episodes),
    }
