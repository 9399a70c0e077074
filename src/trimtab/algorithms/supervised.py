"""SFT and DPO, which learn from the dataset's rows without rollouts. Each row is one group of the batch."""

from trimtab.algorithms.base import BaseAlgorithm, concat_statistic, summarize_updates, with_masked_values, with_scores
from trimtab.algorithms.losses import DpoLoss, loss_normalization_weights, sft_loss
from trimtab.core.protocols import Learners
from trimtab.core.records import Batch, Sample, StepReport


class Sft(BaseAlgorithm):
    """Supervised fine-tuning, with one update per step."""

    def update(self, batch: Batch, learners: Learners) -> StepReport:
        samples = _with_loss_weights(batch, self.settings.loss_average)
        return StepReport(summarize_updates([self.step(learners.policy, samples, sft_loss)]))


class Dpo(BaseAlgorithm):
    """Direct preference optimization (Rafailov et al., 2023), with one update per step."""

    def update(self, batch: Batch, learners: Learners) -> StepReport:
        samples = _with_loss_weights(batch, "sequence")  # Each pair counts the same, spread evenly over its tokens.
        samples = with_scores(samples, "reference_logprobs", learners.policy.score(samples, reference=True))
        updates = [self.step(learners.policy, samples, DpoLoss(self.settings.beta))]
        means = {name: float(concat_statistic(updates, name).sum()) for name in ("accuracy", "margin")}
        return StepReport(summarize_updates(updates) | means)


def _with_loss_weights(batch: Batch, average: str) -> list[Sample]:
    """Return the samples with the weights that normalize the loss. A row of several samples counts as one sequence."""
    lengths = [sum(int(sample.loss_mask.sum()) for sample in group.samples) for group in batch.groups]
    groups = zip(batch.groups, loss_normalization_weights(lengths, average), strict=True)
    return [with_masked_values(sample, "loss_weights", weight) for group, weight in groups for sample in group.samples]
