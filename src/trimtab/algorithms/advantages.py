"""Advantage estimators: how much better a completion or a token did than its baseline.

The first three are the built-in values of `algorithm.advantage`. Each works unchanged in a file of your own.
"""

import reprlib
from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trimtab.core.records import Floats
from trimtab.recipe.user_function import UserFunction


def standardized(rewards: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return (reward − mean) / std, as in GRPO (Shao et al., 2024)."""
    if rewards.min() == rewards.max():  # In floating point, the mean of equal numbers may differ from them.
        return np.zeros_like(rewards)
    return (rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-6)


def centered(rewards: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return reward − mean, as in Dr. GRPO (Liu et al., 2025)."""
    if rewards.min() == rewards.max():
        return np.zeros_like(rewards)
    return rewards - rewards.mean()


def leave_one_out(rewards: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return reward − the mean of the others, as in RLOO (Ahmadian et al., 2024)."""
    if rewards.min() == rewards.max():
        return np.zeros_like(rewards)
    return (rewards - rewards.mean()) / (1 - 1 / len(rewards))


def group_advantages(function: UserFunction, rewards: Sequence[float], episodes: list[dict[str, Any]]) -> list[float]:
    """Call `algorithm.advantage` on the scored episodes of one group, and check that it gives each a number."""
    result = function({"rewards": np.array(rewards, dtype=np.float64), "episodes": list(map(deepcopy, episodes))})
    try:
        advantages = np.array(result.tolist() if hasattr(result, "tolist") else result)
    except (ValueError, TypeError, RuntimeError):
        advantages = np.array(None)
    if advantages.shape != (len(rewards),) or advantages.dtype.kind not in "biuf":
        problem = f"returned {reprlib.repr(result)} for {len(rewards)} episodes."
        raise function.error(problem, "Return a list or an array with one number for each episode.")
    if not (np.abs(advantages.astype(np.float64)) <= np.finfo(np.float32).max).all():
        what = "NaN" if np.isnan(advantages).any() else "a number that is infinite in float32"
        problem = f"returned {what} for the rewards {reprlib.repr(list(rewards))}."
        raise function.error(problem, "If it divides by their spread, add a small number to that.")
    return advantages.astype(np.float64).tolist()


def has_signal(rewards: Sequence[float | None]) -> bool:
    """Return whether a group's rewards differ, without which all its advantages are 0."""
    return len({reward for reward in rewards if reward is not None}) > 1


def gae(rewards: Floats, values: Floats, gamma: float, lam: float) -> Floats:
    """Return the advantages of GAE (Schulman et al., 2016).

    A[t] = Σ_k (gamma · lam)^k δ[t + k], with δ[t] = rewards[t] + gamma · values[t + 1] − values[t].
    All arrays are [tokens], and hold only the tokens that the model sampled in one episode. So a tool's output
    between two turns is not discounted over.
    """
    deltas = rewards + gamma * np.append(values[1:], 0.0) - values
    advantages = np.empty(len(deltas), dtype=np.float32)
    running = 0.0
    for t in reversed(range(len(deltas))):
        advantages[t] = running = float(deltas[t]) + gamma * lam * running
    return advantages


def whiten(advantages: Sequence[Floats]) -> list[Floats]:
    """Shift and scale the episodes' advantages, each [tokens], to mean 0 and variance 1 over all their tokens."""
    if sum(map(len, advantages)) < 2:
        return list(advantages)
    flat = np.concatenate(advantages, dtype=np.float64)
    mean, std = flat.mean(), np.sqrt(flat.var(ddof=1) + 1e-8)
    return [((values - mean) / std).astype(np.float32) for values in advantages]
