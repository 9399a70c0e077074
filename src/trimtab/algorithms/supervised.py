"""Learning from rows as they are: SFT and DPO."""

from trimtab.algorithms.base import BaseAlgorithm, collected, summary, with_scores, with_values
from trimtab.algorithms.losses import DpoLoss, loss_normalization_weights, sft_loss
from trimtab.core.protocols import Learners
from trimtab.core.records import Batch, Sample, StepReport
from trimtab.recipe.algorithm import AlgorithmConfig


def _weighted_samples(batch: Batch, weights: list[float]) -> list[Sample]:
    groups = zip(batch.groups, weights, strict=True)
    return [with_values(sample, "loss_weights", weight) for group, weight in groups for sample in group.samples]


class _FromRows(BaseAlgorithm):
    def __init__(self, settings: AlgorithmConfig) -> None:
        super().__init__()
        self.settings = settings


class Sft(_FromRows):
    def update(self, batch: Batch, learners: Learners) -> StepReport:
        """A conversation that takes several sequences is still one, where sequences are averaged."""
        lengths = [sum(int(sample.loss_mask.sum()) for sample in group.samples) for group in batch.groups]
        weights = loss_normalization_weights(lengths, self.settings.loss_average)
        samples = _weighted_samples(batch, weights)
        return StepReport(summary([self.step(learners.policy, samples, sft_loss)]))


class Dpo(_FromRows):
    def update(self, batch: Batch, learners: Learners) -> StepReport:
        lengths = [sum(int(sample.loss_mask.sum()) for sample in pair.samples) for pair in batch.groups]
        weights = loss_normalization_weights(lengths, "sequence")  # A pair's loss is spread evenly over its tokens.
        samples = _weighted_samples(batch, weights)
        samples = with_scores(samples, "reference_logprobs", learners.policy.score(samples, reference=True))
        update = self.step(learners.policy, samples, DpoLoss(self.settings.beta))
        return StepReport(
            summary([update]) | {name: float(collected([update], name).sum()) for name in ("accuracy", "margin")}
        )
