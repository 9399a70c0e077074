"""Losses of what a model gives for each learned token. Every tensor is [tokens].

Each token comes with its share of the update's loss, `loss_weights`, so micro-batches only have to be added up.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from trimtab.algorithms import kl
from trimtab.core.protocols import LossInputs
from trimtab.recipe.algorithm import AlgorithmConfig

Statistics = dict[str, Tensor]


def loss_normalization_weights(lengths: Sequence[int], average: str, longest: int | None = None) -> list[float]:
    """The share of one token of each sequence of an update. `constant` is that of Dr. GRPO (Liu et al., 2025)."""
    if average == "token":
        return [1 / sum(lengths)] * len(lengths) if lengths else []
    return [1 / (len(lengths) * (longest if average == "constant" and longest else length)) for length in lengths]


def sum_within(values: Tensor, groups: Tensor) -> Tensor:
    """For each token, the sum over the tokens with the same number in `groups`."""
    return torch.zeros_like(values).index_add(0, groups, values).index_select(0, groups)


def sequence_log_ratio(log_ratio: Tensor, sequences: Tensor) -> Tensor:
    """The mean over each sequence, as in GSPO (Zheng et al., 2025)."""
    return sum_within(log_ratio, sequences) / sum_within(torch.ones_like(log_ratio), sequences)


def clipped_surrogate(log_ratio: Tensor, advantages: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    """−min(r·A, clip(r)·A) of PPO (Schulman et al., 2017), and where the clip took effect."""
    ratio = log_ratio.clamp(max=kl.LARGEST_LOG_RATIO).exp()
    free, clipped = -ratio * advantages, -ratio.clamp(1 - low, 1 + high) * advantages
    return torch.where(clipped > free, clipped, free), clipped > free


def importance_weights(old: Tensor, sampled: Tensor, cap: float) -> Tensor:
    """Truncated importance sampling (Ionides, 2008): the tokens came from the sampler, not quite from the learner."""
    return (old - sampled).exp().clamp(max=cap)


@dataclass(frozen=True)
class PolicyLoss:
    settings: AlgorithmConfig

    def __call__(self, outputs: Tensor, inputs: LossInputs) -> tuple[Tensor, Statistics]:
        assert inputs.rollout_logprobs is not None and inputs.advantages is not None and inputs.loss_weights is not None
        settings = self.settings
        old = outputs.detach() if inputs.old_logprobs is None else inputs.old_logprobs
        log_ratio = (
            sequence_log_ratio(outputs - old, inputs.sequence_ids) if settings.ratio == "sequence" else outputs - old
        )
        loss, clipped = clipped_surrogate(log_ratio, inputs.advantages, settings.clip_low, settings.clip_high)
        loss = loss * importance_weights(old, inputs.rollout_logprobs, settings.importance_cap)
        statistics = {"clipped": clipped, "gap": (old - inputs.rollout_logprobs).abs()}
        if settings.kl_coef:
            assert inputs.reference_logprobs is not None
            statistics["kl"] = kl.loss_term(outputs, inputs.reference_logprobs, settings.kl_estimator)
            loss = loss + settings.kl_coef * statistics["kl"]
        if settings.entropy_coef:
            assert inputs.entropy is not None
            loss = loss - settings.entropy_coef * inputs.entropy
        return (loss * inputs.loss_weights).sum(), statistics


@dataclass(frozen=True)
class ValueLoss:
    """Half the squared error, of the value or of the clipped value, whichever is worse (Schulman et al., 2017)."""

    clip: float

    def __call__(self, outputs: Tensor, inputs: LossInputs) -> tuple[Tensor, Statistics]:
        assert inputs.old_values is not None and inputs.returns is not None and inputs.loss_weights is not None
        near = outputs.clamp(inputs.old_values - self.clip, inputs.old_values + self.clip)
        free, clipped = (outputs - inputs.returns).square(), (near - inputs.returns).square()
        loss = torch.where(clipped > free, clipped, free) / 2
        return (loss * inputs.loss_weights).sum(), {"clipped": clipped > free}


def sft_loss(outputs: Tensor, inputs: LossInputs) -> tuple[Tensor, Statistics]:
    assert inputs.loss_weights is not None
    return -(outputs * inputs.loss_weights).sum(), {}


def dpo_loss(margins: Tensor) -> Tensor:
    """DPO (Rafailov et al., 2023). A margin is β · (log π/π_ref of the chosen − that of the rejected)."""
    return -logsigmoid(margins)


@dataclass(frozen=True)
class DpoLoss:
    """Samples come in pairs: chosen, then rejected."""

    beta: float

    def __call__(self, outputs: Tensor, inputs: LossInputs) -> tuple[Tensor, Statistics]:
        assert inputs.reference_logprobs is not None and inputs.loss_weights is not None
        signs = 1 - 2 * (inputs.sequence_ids % 2)
        margins = self.beta * sum_within(signs * (outputs - inputs.reference_logprobs), inputs.sequence_ids // 2)
        weights = inputs.loss_weights
        statistics = {"margin": margins * weights, "accuracy": (margins > 0) * weights}
        return (dpo_loss(margins) * weights).sum(), statistics
