"""The learning rate over a run."""

import math
from dataclasses import dataclass

from trimtab.recipe.optimizer_keys import Optimizer


@dataclass(frozen=True)
class Schedule:
    settings: Optimizer
    steps: int = 1
    updates_per_step: int = 1

    def rate(self, update: int) -> float:
        """Updates count from 0, and those of one step share its rate. No step has a rate of 0."""
        settings, step = self.settings, update // self.updates_per_step
        assert settings.lr is not None, "The recipe has not been resolved."
        warmup = settings.warmup if settings.warmup >= 1 else math.ceil(round(settings.warmup * self.steps, 9))
        if step < warmup:
            return settings.lr * (step + 1) / warmup
        done = min(1, (step - warmup) / max(1, self.steps - warmup))
        return (
            settings.lr
            * {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[settings.schedule]
        )
