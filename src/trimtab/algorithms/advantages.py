"""How much better a completion did than its group."""

from collections.abc import Sequence

import numpy as np


def group_advantages(rewards: Sequence[float | None]) -> list[float | None]:
    """(reward − mean) / deviation, as in GRPO (Shao et al., 2024). An unscored completion is left out."""
    scored = np.array([reward for reward in rewards if reward is not None], dtype=np.float64)
    if not has_signal(rewards):  # The mean of equal numbers need not equal them, in floating point.
        return [None if reward is None else 0.0 for reward in rewards]
    mean, deviation = scored.mean(), scored.std(ddof=1) + 1e-6
    return [None if reward is None else float((reward - mean) / deviation) for reward in rewards]


def has_signal(rewards: Sequence[float | None]) -> bool:
    return len({reward for reward in rewards if reward is not None}) > 1
