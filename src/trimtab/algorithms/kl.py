"""The KL divergence from the reference policy: its estimators, and the coefficient of its penalty in the reward."""

from torch import Tensor

from trimtab.recipe.algorithm import KlInRewardConfig

MAX_LOG_RATIO = 20.0
_DEFAULT_HORIZON = 10_000


def estimate(logprobs: Tensor, reference: Tensor, estimator: str) -> Tensor:
    """Estimate KL(p‖q) from tokens sampled from p, with d = log p − log q (Schulman, 2020). All are [tokens].

    k1 = d, abs = |d|, k2 = d² / 2, and k3 = exp(−d) + d − 1, which is unbiased and never negative.
    """
    difference = logprobs - reference
    if estimator == "k3":
        difference = difference.clamp(min=-MAX_LOG_RATIO)
        return (-difference).expm1() + difference
    return {"k1": difference, "abs": difference.abs(), "k2": difference.square() / 2}[estimator]


def loss_term(logprobs: Tensor, reference: Tensor, estimator: str) -> Tensor:
    """Return the estimate as a loss term, whose gradient pulls the policy toward the reference. All are [tokens].

    The gradient of k1 itself is ∇log p, whose expectation is 0 wherever the reference is. So k1 keeps its value and
    takes the KL's score-function gradient, d · ∇log p, which is also that of k2.
    """
    if estimator != "k1":
        return estimate(logprobs, reference, estimator)
    difference = (logprobs - reference).detach()
    return difference + difference * (logprobs - logprobs.detach())


def adapt_coef(coef: float, kl: float, completions: int, settings: KlInRewardConfig) -> float:
    """Return the next step's coefficient: fixed without a target, and otherwise adaptive (Ziegler et al., 2019)."""
    if not settings.target:
        return coef
    error = min(0.2, max(-0.2, kl / settings.target - 1))
    # A batch larger than the horizon would overshoot, and in the end turn the coefficient negative.
    return coef * (1 + error * min(1, completions / (settings.horizon or _DEFAULT_HORIZON)))
