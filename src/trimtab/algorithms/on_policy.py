"""Learning from the model's own completions. GRPO, PPO and distillation differ only in their advantages."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from statistics import fmean

import numpy as np
import torch

from trimtab.algorithms import kl
from trimtab.algorithms.base import BaseAlgorithm, collected, summary, with_scores, with_values
from trimtab.algorithms.losses import PolicyLoss, loss_normalization_weights
from trimtab.core.protocols import Learner, Learners
from trimtab.core.records import Batch, Episode, Floats, Metrics, Sample, StepReport, TokenValueName
from trimtab.recipe.algorithm import AlgorithmConfig
from trimtab.rewards.builtin import default_overlong_buffer, overlong_penalty


@dataclass
class Trajectory:
    """An episode on its way through a step."""

    group: int
    member: int
    episode: Episode
    samples: list[Sample]
    advantage: float | None = None
    """For the record. Where tokens differ, their mean."""

    @property
    def tokens(self) -> int:
        return sum(int(sample.loss_mask.sum()) for sample in self.samples)

    def masked_values(self, name: TokenValueName) -> Floats:
        """A value of each token that the model chose, in the order in which it chose them."""
        return np.concatenate([sample.values.require(name)[sample.loss_mask] for sample in self.samples])

    def set_token_values(self, name: TokenValueName, value: Floats | float) -> None:
        """One number for all those tokens, or one for each."""
        ends = np.cumsum([sample.loss_mask.sum() for sample in self.samples])
        parts = np.split(np.broadcast_to(value, ends[-1]), ends[:-1])
        self.samples = [with_values(s, name, part) for s, part in zip(self.samples, parts, strict=True)]


def samples_of(trajectories: Sequence[Trajectory]) -> list[Sample]:
    return [sample for each in trajectories for sample in each.samples]


def keep_scores(trajectories: Sequence[Trajectory], name: TokenValueName, scores: Sequence[Floats]) -> None:
    """`scores` are those of `samples_of(trajectories)`."""
    scored = iter(with_scores(samples_of(trajectories), name, scores))
    for each in trajectories:
        each.samples = list(islice(scored, len(each.samples)))


class OnPolicyAlgorithm(BaseAlgorithm):
    needs_reward = True

    def __init__(self, settings: AlgorithmConfig, max_new_tokens: int) -> None:
        super().__init__()
        self.settings, self._max_new_tokens = settings, max_new_tokens
        if settings.kl_in_reward:
            self.state["kl_coef"] = settings.kl_in_reward.coef

    def assign_advantages(self, trajectories: Sequence[Trajectory], learners: Learners) -> Metrics:
        """Give each its `advantage`, and its samples the value `advantages`."""
        raise NotImplementedError

    def update(self, batch: Batch, learners: Learners) -> StepReport:
        trajectories = [t for t in _trajectories(batch) if t.episode.reward is not None or not self.needs_reward]
        if self.settings.kl_in_reward:
            self._score(trajectories, learners.policy, "old_logprobs", "reference_logprobs")
        metrics = self.assign_advantages(trajectories, learners)
        metrics |= self.learn(self._mini_batches(trajectories, len(batch.groups)), learners)
        metrics |= self._adapt_kl(trajectories)
        advantages: list[list[float | None]] = [[None] * len(group.episodes) for group in batch.groups]
        for each in trajectories:
            advantages[each.group][each.member] = each.advantage
        return StepReport(metrics, advantages)

    def learn(self, mini_batches: Sequence[Sequence[Trajectory]], learners: Learners) -> Metrics:
        settings = self.settings
        tokens = max(1, settings.passes * sum(t.tokens for part in mini_batches for t in part))
        # A pass that would add nothing to the gradient is skipped. Its tokens have been counted in the weights.
        has_terms = settings.kl_coef or settings.entropy_coef
        parts = [[t for t in part if has_terms or t.masked_values("advantages").any()] for part in mini_batches]
        trained = [t for part in parts for t in part]
        # With one update a step, the learner's own forward pass is the old policy.
        if settings.updates_per_step * settings.passes > 1:
            self._score(trained, learners.policy, "old_logprobs")
        if settings.kl_coef > 0:
            self._score(trained, learners.policy, "reference_logprobs")
        loss = PolicyLoss(settings)
        updates = [self.step(learners.policy, samples_of(part), loss) for part in parts * settings.passes]
        gaps = collected(updates, "gap")
        return summary(updates) | {
            "logprob_gap": float(gaps.max()) if len(gaps) else None,
            "kl": float(collected(updates, "kl").sum()) / tokens if settings.kl_coef else None,
            "clipped_share": float(collected(updates, "clipped").sum()) / tokens,
        }

    def shaped_reward(self, trajectory: Trajectory) -> float:
        """The reward with the length penalty, which no reported score includes."""
        length, limit = max(trajectory.episode.turn_tokens), self._max_new_tokens
        overlong = (self.settings.overlong_penalty or 0) * overlong_penalty(
            length, limit, default_overlong_buffer(limit)
        )
        return (trajectory.episode.reward or 0) + overlong

    def kl_penalties(self, trajectory: Trajectory) -> Floats:
        """What comes off the reward, for each learned token."""
        if not self.settings.kl_in_reward:
            return np.zeros(trajectory.tokens, dtype=np.float32)
        return self.state["kl_coef"] * self._kl(trajectory)

    def _mini_batches(self, trajectories: Sequence[Trajectory], groups: int) -> list[list[Trajectory]]:
        settings = self.settings
        kept = [
            t for t in trajectories if not (settings.mask_truncated and t.episode.completion.finish_reason == "length")
        ]
        parts = [[t for t in kept if t.group in numbers] for numbers in _shares(groups, settings.updates_per_step)]
        for part in parts:
            weights = loss_normalization_weights([t.tokens for t in part], settings.loss_average, self._max_new_tokens)
            for each, weight in zip(part, weights, strict=True):
                each.set_token_values("loss_weights", weight)
        return parts

    def _score(self, trajectories: Sequence[Trajectory], learner: Learner, *names: TokenValueName) -> None:
        for name in names:
            if lacking := [t for t in trajectories if getattr(t.samples[0].values, name) is None]:
                keep_scores(lacking, name, learner.score(samples_of(lacking), reference=name == "reference_logprobs"))

    def _kl(self, trajectory: Trajectory) -> Floats:
        old = torch.from_numpy(trajectory.masked_values("old_logprobs"))
        reference = torch.from_numpy(trajectory.masked_values("reference_logprobs"))
        return kl.estimate(old, reference, self.settings.kl_estimator).numpy()

    def _adapt_kl(self, trajectories: Sequence[Trajectory]) -> Metrics:
        if not self.settings.kl_in_reward:
            return {}
        controller = kl.KlController(self.settings.kl_in_reward, used := self.state["kl_coef"])
        mean = fmean(float(self._kl(t).mean()) for t in trajectories) if trajectories else None
        if mean is not None:
            controller.observe(mean, len(trajectories))
        self.state["kl_coef"] = controller.coef
        return {"kl_in_reward_coef": used} | ({} if self.settings.kl_coef else {"kl": mean})


def _trajectories(batch: Batch) -> Iterator[Trajectory]:
    for number, group in enumerate(batch.groups):
        samples = iter(group.samples)
        for member, episode in enumerate(group.episodes):
            if own := list(islice(samples, 1 if episode.sequences is None else len(episode.sequences))):
                yield Trajectory(number, member, episode, own)


def _shares(total: int, parts: int) -> list[set[int]]:
    return [set(share.tolist()) for share in np.array_split(np.arange(total), parts)]
