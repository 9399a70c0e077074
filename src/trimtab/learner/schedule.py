"""The learning rate over a run."""

import math
from dataclasses import dataclass

from trimtab.recipe.algorithm import OptimizerConfig


@dataclass(frozen=True)
class LRSchedule:
    settings: OptimizerConfig
    steps: int = 1
    updates_per_step: int = 1

    @property
    def warmup_steps(self) -> int:
        warmup = self.settings.warmup
        return int(warmup) if warmup >= 1 else math.ceil(round(warmup * self.steps, 9))

    def rate(self, update: int) -> float:
        """Updates count from 0, and those of one step share its rate. No step has a rate of 0."""
        settings, step = self.settings, update // self.updates_per_step
        assert settings.lr is not None, "The recipe has not been resolved."
        warmup = self.warmup_steps
        if step < warmup:
            return settings.lr * (step + 1) / warmup
        done = min(1, (step - warmup) / max(1, self.steps - warmup))
        return (
            settings.lr
            * {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[settings.schedule]
        )


def describe_schedule_change(
    settings: OptimizerConfig, done: int, old_steps: int, new_steps: int, idle: int = 0
) -> str | None:
    """Say what the rate will do when a run that has `done` steps gets another length, or None if that has no effect.

    `idle` is the number of steps before the schedule starts, in which only a critic learns.
    """
    if not idle < done < new_steps or old_steps == new_steps:
        return None
    old, new = LRSchedule(settings, old_steps - idle), LRSchedule(settings, new_steps - idle)
    if settings.schedule == "constant" and (
        old.warmup_steps == new.warmup_steps or done - idle >= max(old.warmup_steps, new.warmup_steps)
    ):
        return None
    steps = sorted({done + 1, min(max(done + 1, idle + new.warmup_steps), new_steps), new_steps})
    coming = ", then ".join(f"{new.rate(step - 1 - idle):.3g} at step {step:,}" for step in steps)
    return f"was {old.rate(done - 1 - idle):.3g} at step {done:,}, and will be {coming}"
