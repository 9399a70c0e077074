"""Learning from the model's own completions. GRPO, PPO and distillation differ only in their advantages."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
import torch

from trimtab.algorithms import kl
from trimtab.algorithms.losses import PolicyLoss, token_weights
from trimtab.algorithms.updates import Stepping, collected, learned, summary, with_scores, with_values
from trimtab.core.protocols import Learner, Learners
from trimtab.core.records import Batch, Episode, Floats, Metrics, Report, Sample
from trimtab.recipe.algorithm_keys import Algorithm
from trimtab.rewards.overlong import default_buffer, penalty


@dataclass
class Trajectory:
    """An episode on its way through a step."""

    group: int
    member: int
    episode: Episode
    sample: Sample
    advantage: float | None = None
    """For the record. Where tokens differ, their mean."""


class OnPolicy(Stepping):
    needs_reward = True

    def __init__(self, settings: Algorithm, max_new_tokens: int) -> None:
        super().__init__()
        self.settings, self._max_new_tokens = settings, max_new_tokens
        if settings.kl_in_reward:
            self.state["kl_coef"] = settings.kl_in_reward.coef

    def assign_advantages(self, trajectories: Sequence[Trajectory], learners: Learners) -> Metrics:
        """Give each its `advantage`, and its sample the value `advantages`."""
        raise NotImplementedError

    def update(self, batch: Batch, learners: Learners) -> Report:
        trajectories = [
            Trajectory(number, member, episode, sample)
            for number, group in enumerate(batch.groups)
            for member, (episode, sample) in enumerate(zip(group.episodes, group.samples, strict=True))
            if episode.reward is not None or not self.needs_reward
        ]
        if self.settings.kl_in_reward:
            self._score(trajectories, learners.policy, "old", "reference")
        metrics = self.assign_advantages(trajectories, learners)
        metrics |= self.learn(self._mini_batches(trajectories, len(batch.groups)), learners)
        metrics |= self._adapt_kl(trajectories)
        advantages: list[list[float | None]] = [[None] * len(group.episodes) for group in batch.groups]
        for each in trajectories:
            advantages[each.group][each.member] = each.advantage
        return Report(metrics, advantages)

    def learn(self, mini_batches: Sequence[Sequence[Trajectory]], learners: Learners) -> Metrics:
        settings = self.settings
        tokens = max(1, settings.passes * sum(int(t.sample.loss_mask.sum()) for part in mini_batches for t in part))
        # A pass that would add nothing to the gradient is skipped. Its tokens have been counted in the weights.
        has_terms = settings.kl_coef or settings.entropy_coef
        parts = [[t for t in part if has_terms or t.sample.values["advantages"].any()] for part in mini_batches]
        # With one update a step, the learner's own forward pass is the old policy.
        wanted = ["old"] * (settings.updates_per_step * settings.passes > 1) + ["reference"] * (settings.kl_coef > 0)
        self._score([t for part in parts for t in part], learners.policy, *wanted)
        loss = PolicyLoss(settings)
        updates = [self.step(learners.policy, [t.sample for t in part], loss) for part in parts * settings.passes]
        gaps = collected(updates, "gap")
        return summary(updates) | {
            "logprob_gap": float(gaps.max()) if len(gaps) else None,
            "kl": float(collected(updates, "kl").sum()) / tokens if settings.kl_coef else None,
            "clipped_share": float(collected(updates, "clipped").sum()) / tokens,
        }

    def shaped_reward(self, trajectory: Trajectory) -> float:
        """The reward with the length penalty, which no reported score includes."""
        length, limit = len(trajectory.episode.completion.ids), self._max_new_tokens
        overlong = (self.settings.overlong_penalty or 0) * penalty(length, limit, default_buffer(limit))
        return (trajectory.episode.reward or 0) + overlong

    def kl_penalties(self, sample: Sample) -> Floats:
        """What comes off the reward, for each learned token."""
        if not self.settings.kl_in_reward:
            return np.zeros(sample.loss_mask.sum(), dtype=np.float32)
        return self.state["kl_coef"] * self._kl(sample)

    def _mini_batches(self, trajectories: Sequence[Trajectory], groups: int) -> list[list[Trajectory]]:
        settings = self.settings
        kept = [
            t for t in trajectories if not (settings.mask_truncated and t.episode.completion.finish_reason == "length")
        ]
        parts = [[t for t in kept if t.group in numbers] for numbers in _shares(groups, settings.updates_per_step)]
        for part in parts:
            lengths = [int(t.sample.loss_mask.sum()) for t in part]
            for each, weight in zip(
                part, token_weights(lengths, settings.loss_average, self._max_new_tokens), strict=True
            ):
                each.sample = with_values(each.sample, weights=weight)
        return parts

    def _score(self, trajectories: Sequence[Trajectory], learner: Learner, *names: str) -> None:
        for name in names:
            if lacking := [t for t in trajectories if name not in t.sample.values]:
                samples = [t.sample for t in lacking]
                scored = with_scores(samples, name, learner.score(samples, reference=name == "reference"))
                for each, sample in zip(lacking, scored, strict=True):
                    each.sample = sample

    def _kl(self, sample: Sample) -> Floats:
        old, reference = (torch.from_numpy(learned(sample, name)) for name in ("old", "reference"))
        return kl.estimate(old, reference, self.settings.kl_estimator).numpy()

    def _adapt_kl(self, trajectories: Sequence[Trajectory]) -> Metrics:
        if not self.settings.kl_in_reward:
            return {}
        controller = kl.Controller(self.settings.kl_in_reward, used := self.state["kl_coef"])
        mean = fmean(float(self._kl(t.sample).mean()) for t in trajectories) if trajectories else None
        if mean is not None:
            controller.observe(mean, len(trajectories))
        self.state["kl_coef"] = controller.coef
        return {"kl_in_reward_coef": used} | ({} if self.settings.kl_coef else {"kl": mean})


def _shares(total: int, parts: int) -> list[set[int]]:
    return [set(share.tolist()) for share in np.array_split(np.arange(total), parts)]
