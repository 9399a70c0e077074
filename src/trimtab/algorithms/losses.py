"""The losses, and how they are normalized. Every tensor is [tokens], and holds only tokens under the loss mask.

The loss is normalized once per mini-batch, before that is split. `loss_normalization_weights` gives each token a
weight, and each loss here returns Σ weight · per-token loss. Micro-batches and ranks are then only added up, so neither
gradient accumulation nor the parallel layout can change the gradient.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from trimtab.algorithms import kl
from trimtab.core.protocols import LossInputs
from trimtab.recipe.algorithm import AlgorithmConfig

LossOutput = tuple[Tensor, dict[str, Tensor]]
"""A micro-batch's share of the loss, and per-token statistics by name."""


def loss_normalization_weights(lengths: Sequence[int], average: str, max_new_tokens: int | None = None) -> list[float]:
    """Return one weight for each of a mini-batch's N sequences. The loss of each of its tokens is multiplied by it.

    token: 1 / Σ lengths, as in DAPO (Yu et al., 2025).
    sequence: 1 / (N · length), as in GRPO (Shao et al., 2024).
    constant: 1 / (N · max_new_tokens), as in Dr. GRPO (Liu et al., 2025).
    """
    if average == "token":
        total = sum(lengths)
        return [1 / total for _ in lengths]
    if average == "constant" and max_new_tokens:
        return [1 / (len(lengths) * max_new_tokens) for _ in lengths]
    return [1 / (len(lengths) * length) for length in lengths]


def segment_sum(values: Tensor, segment_ids: Tensor) -> Tensor:
    """Give each token the sum of `values` over all tokens with its segment id."""
    return torch.zeros_like(values).index_add(0, segment_ids, values).index_select(0, segment_ids)


def sequence_log_ratio(log_ratio: Tensor, sequence_ids: Tensor) -> Tensor:
    """Give each token the mean log-ratio of its sequence, as in GSPO (Zheng et al., 2025)."""
    return segment_sum(log_ratio, sequence_ids) / segment_sum(torch.ones_like(log_ratio), sequence_ids)


def clipped_surrogate(log_ratio: Tensor, advantages: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    """Return −min(r·A, clip(r, 1 − low, 1 + high)·A) of PPO (Schulman et al., 2017), and where the clip took effect."""
    ratio = log_ratio.clamp(max=kl.MAX_LOG_RATIO).exp()
    unclipped = -ratio * advantages
    clipped = -ratio.clamp(1 - low, 1 + high) * advantages
    is_clipped = clipped > unclipped
    return torch.where(is_clipped, clipped, unclipped), is_clipped


def importance_weights(old_logprobs: Tensor, rollout_logprobs: Tensor, cap: float) -> Tensor:
    """Return min(π_old / π_rollout, cap), which is truncated importance sampling (Ionides, 2008).

    It corrects for the mismatch between the sampler, which drew the tokens, and the learner.
    """
    return (old_logprobs - rollout_logprobs).exp().clamp(max=cap)


@dataclass(frozen=True)
class PolicyLoss:
    """The policy-gradient loss: importance weight · clipped surrogate + kl_coef · KL − entropy_coef · entropy."""

    settings: AlgorithmConfig

    def __call__(self, outputs: Tensor, inputs: LossInputs) -> LossOutput:
        settings, logprobs = self.settings, outputs
        old_logprobs = logprobs.detach() if inputs.old_logprobs is None else inputs.old_logprobs
        rollout_logprobs = inputs.require("rollout_logprobs")
        log_ratio = logprobs - old_logprobs
        if settings.ratio == "sequence":
            log_ratio = sequence_log_ratio(log_ratio, inputs.sequence_ids)
        advantages = inputs.require("advantages")
        loss, clipped = clipped_surrogate(log_ratio, advantages, settings.clip_low, settings.clip_high)
        loss = loss * importance_weights(old_logprobs, rollout_logprobs, settings.importance_cap)
        statistics = {"clipped": clipped, "gap": (old_logprobs - rollout_logprobs).abs()}
        if settings.kl_coef:
            statistics["kl"] = kl.loss_term(logprobs, inputs.require("reference_logprobs"), settings.kl_estimator)
            loss = loss + settings.kl_coef * statistics["kl"]
        if settings.entropy_coef:
            assert inputs.entropy is not None
            loss = loss - settings.entropy_coef * inputs.entropy
        return (loss * inputs.require("loss_weights")).sum(), statistics


@dataclass(frozen=True)
class ValueLoss:
    """PPO's loss for the critic: ½ max((V − R)², (clip(V, V_old ± clip) − R)²) (Schulman et al., 2017)."""

    clip: float

    def __call__(self, outputs: Tensor, inputs: LossInputs) -> LossOutput:
        values, old_values, returns = outputs, inputs.require("old_values"), inputs.require("returns")
        clipped_values = values.clamp(old_values - self.clip, old_values + self.clip)
        unclipped = (values - returns).square()
        clipped = (clipped_values - returns).square()
        is_clipped = clipped > unclipped
        loss = torch.where(is_clipped, clipped, unclipped) / 2
        return (loss * inputs.require("loss_weights")).sum(), {"clipped": is_clipped}


def sft_loss(outputs: Tensor, inputs: LossInputs) -> LossOutput:
    """Return the cross-entropy, −log p."""
    return -(outputs * inputs.require("loss_weights")).sum(), {}


def dpo_loss(margins: Tensor) -> Tensor:
    """Return DPO's loss (Rafailov et al., 2023). A margin is β · (log π/π_ref of chosen − that of rejected)."""
    return -logsigmoid(margins)


@dataclass(frozen=True)
class DpoLoss:
    """DPO's loss over samples that alternate: chosen, then rejected. Each token carries the loss of its pair."""

    beta: float

    def __call__(self, outputs: Tensor, inputs: LossInputs) -> LossOutput:
        signs = 1 - 2 * (inputs.sequence_ids % 2)
        log_ratio = outputs - inputs.require("reference_logprobs")
        margins = self.beta * segment_sum(signs * log_ratio, inputs.sequence_ids // 2)
        weights = inputs.require("loss_weights")
        statistics = {"margin": margins * weights, "accuracy": (margins > 0) * weights}
        return (dpo_loss(margins) * weights).sum(), statistics
