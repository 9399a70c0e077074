"""How much better a completion, or a token, did than expected."""

from collections.abc import Sequence

import numpy as np

from trimtab.core.records import Floats


def group_advantages(rewards: Sequence[float | None], kind: str = "standardized") -> list[float | None]:
    """An unscored completion is left out.

    standardized: (reward − mean) / deviation, as in GRPO (Shao et al., 2024).
    centered: reward − mean, as in Dr. GRPO (Liu et al., 2025).
    leave_one_out: reward − the others' mean, as in RLOO (Ahmadian et al., 2024).
    """
    scored = np.array([reward for reward in rewards if reward is not None], dtype=np.float64)
    if not has_signal(rewards):  # The mean of equal numbers need not equal them, in floating point.
        return [None if reward is None else 0.0 for reward in rewards]
    divisor = {"standardized": scored.std(ddof=1) + 1e-6, "centered": 1, "leave_one_out": 1 - 1 / len(scored)}[kind]
    return [None if reward is None else float((reward - scored.mean()) / divisor) for reward in rewards]


def has_signal(rewards: Sequence[float | None]) -> bool:
    return len({reward for reward in rewards if reward is not None}) > 1


def gae(rewards: Floats, values: Floats, gamma: float, lam: float) -> Floats:
    """Generalised advantage estimation (Schulman et al., 2016). All are [tokens], of one sequence.

    They hold only the tokens that the model chose, so that those between neither earn nor discount.
    """
    errors = rewards + gamma * np.append(values[1:], 0.0) - values
    advantages, running = np.empty(len(errors), dtype=np.float32), 0.0
    for place in reversed(range(len(errors))):
        advantages[place] = running = float(errors[place]) + gamma * lam * running
    return advantages


def whitened(advantages: Sequence[Floats]) -> list[Floats]:
    """To mean 0 and deviation 1, over all the tokens."""
    every = np.concatenate([*advantages, np.zeros(0)], dtype=np.float64)
    if len(every) < 2:
        return list(advantages)
    mean, deviation = every.mean(), np.sqrt(every.var(ddof=1) + 1e-8)
    return [((each - mean) / deviation).astype(np.float32) for each in advantages]
