"""Losses of token log-probabilities. Every tensor is [tokens]."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from trimtab.recipe import schema

_LARGEST_LOG_RATIO = 20.0


def clipped_surrogate(log_ratio: Tensor, advantages: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    """−min(r·A, clip(r)·A) of PPO (Schulman et al., 2017), and where the clip took effect."""
    ratio = log_ratio.clamp(max=_LARGEST_LOG_RATIO).exp()
    free, clipped = -ratio * advantages, -ratio.clamp(1 - low, 1 + high) * advantages
    return torch.where(clipped > free, clipped, free), clipped > free


def importance_weights(old: Tensor, sampled: Tensor, cap: float) -> Tensor:
    """Truncated importance sampling (Ionides, 2008): the tokens came from the sampler, not quite from the learner."""
    return (old - sampled).exp().clamp(max=cap)


def kl_k3(logprobs: Tensor, reference: Tensor) -> Tensor:
    """q/p − log(q/p) − 1, an unbiased estimate of KL(p‖q) that is never negative (Schulman, 2020)."""
    log_ratio = (reference - logprobs).clamp(max=_LARGEST_LOG_RATIO)
    return log_ratio.expm1() - log_ratio


@dataclass(frozen=True)
class PolicyLoss:
    settings: schema.Algorithm
    tokens: int
    """Of the whole update, including those whose pass is skipped."""

    def __call__(self, logprobs: Tensor, values: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        settings = self.settings
        old = values.get("old", logprobs.detach())
        loss, clipped = clipped_surrogate(logprobs - old, values["advantages"], settings.clip_low, settings.clip_high)
        loss = loss * importance_weights(old, values["sampled"], settings.importance_cap)
        statistics = {"clipped": clipped, "gap": (old - values["sampled"]).abs()}
        if settings.kl_coef:
            statistics["kl"] = kl_k3(logprobs, values["reference"])
            loss = loss + settings.kl_coef * statistics["kl"]
        return loss.sum() / self.tokens, statistics
