"""Advantage estimators: how much better a completion or a token did than its baseline."""

from collections.abc import Sequence

import numpy as np

from trimtab.core.records import Floats


def group_advantages(rewards: Sequence[float | None], kind: str = "standardized") -> list[float | None]:
    """Return the advantage of each completion of one group. One without a reward gets None, and is in no baseline.

    standardized: (reward − mean) / std, as in GRPO (Shao et al., 2024).
    centered: reward − mean, as in Dr. GRPO (Liu et al., 2025).
    leave_one_out: reward − the mean of the others, as in RLOO (Ahmadian et al., 2024).
    """
    if not has_signal(rewards):  # In floating point, the mean of equal numbers may differ from them.
        return [None if reward is None else 0.0 for reward in rewards]
    scored = np.array([reward for reward in rewards if reward is not None], dtype=np.float64)
    divisor = {"standardized": scored.std(ddof=1) + 1e-6, "centered": 1, "leave_one_out": 1 - 1 / len(scored)}[kind]
    return [None if reward is None else float((reward - scored.mean()) / divisor) for reward in rewards]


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
