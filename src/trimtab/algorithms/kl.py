"""The KL divergence from the starting policy: its estimators, and the weight of its penalty in the reward."""

from dataclasses import dataclass

from torch import Tensor

from trimtab.recipe.algorithm import KlInRewardConfig

LARGEST_LOG_RATIO = 20.0
_HORIZON = 10_000


def estimate(logprobs: Tensor, reference: Tensor, estimator: str) -> Tensor:
    """KL(p‖q) from tokens drawn from p, with d = log p − log q (Schulman, 2020). All are [tokens].

    k1 = d, abs = |d|, k2 = d² / 2, and k3 = exp(−d) + d − 1, which is unbiased and never negative.
    """
    difference = logprobs - reference
    if estimator == "k3":
        difference = difference.clamp(min=-LARGEST_LOG_RATIO)
        return (-difference).expm1() + difference
    return {"k1": difference, "abs": difference.abs(), "k2": difference.square() / 2}[estimator]


def loss_term(logprobs: Tensor, reference: Tensor, estimator: str) -> Tensor:
    """The estimate as a term of the loss, whose gradient pulls the policy towards the reference. All are [tokens].

    The gradient of k1 itself is ∇log p, whose expectation is 0 wherever the reference is. So k1 keeps its value and
    takes the KL's score-function gradient, d · ∇log p, which is also that of k2.
    """
    if estimator != "k1":
        return estimate(logprobs, reference, estimator)
    difference = (logprobs - reference).detach()
    return difference + difference * (logprobs - logprobs.detach())


@dataclass
class KlController:
    """Fixed without a target, and otherwise adaptive (Ziegler et al., 2019)."""

    settings: KlInRewardConfig
    coef: float

    def observe(self, kl: float, completions: int) -> None:
        if target := self.settings.target:
            error = min(0.2, max(-0.2, kl / target - 1))
            # A batch beyond the horizon would overshoot, and in the end turn the weight negative.
            self.coef *= 1 + error * min(1, completions / (self.settings.horizon or _HORIZON))
