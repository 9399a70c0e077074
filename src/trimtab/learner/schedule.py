"""The learning rate schedule: a linear warmup, and then a constant rate or a linear or cosine decay."""

import math
from dataclasses import dataclass

from trimtab.recipe.algorithm import OptimizerConfig


@dataclass(frozen=True)
class LRSchedule:
    """The learning rate of each update in a run of `steps` steps. The updates of one step share a rate."""

    settings: OptimizerConfig
    steps: int = 1
    updates_per_step: int = 1

    @property
    def warmup_steps(self) -> int:
        warmup = self.settings.warmup
        return int(warmup) if warmup >= 1 else math.ceil(round(warmup * self.steps, 9))

    def lr(self, update: int) -> float:
        """Return the rate of an update, counted from 0. No step has a rate of 0."""
        peak, warmup = self.settings.lr, self.warmup_steps
        assert peak is not None, "The recipe has not been resolved."
        step = update // self.updates_per_step
        if step < warmup:
            return peak * (step + 1) / warmup
        progress = min(1, (step - warmup) / max(1, self.steps - warmup))
        factors = {"constant": 1, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
        return peak * factors[self.settings.schedule]


def describe_schedule_change(
    settings: OptimizerConfig, done: int, old_steps: int, new_steps: int, idle: int = 0
) -> str | None:
    """Describe the learning rate of a run that gets a new length after `done` steps. Return None if it is unaffected.

    `idle` is the number of steps before the schedule starts, in which only a critic learns.
    """
    if not idle < done < new_steps or old_steps == new_steps:
        return None
    old, new = LRSchedule(settings, old_steps - idle), LRSchedule(settings, new_steps - idle)
    is_past_warmup = done - idle >= max(old.warmup_steps, new.warmup_steps)
    if settings.schedule == "constant" and (old.warmup_steps == new.warmup_steps or is_past_warmup):
        return None
    peak_step = min(max(done + 1, idle + new.warmup_steps), new_steps)
    steps = sorted({done + 1, peak_step, new_steps})
    coming = ", then ".join(f"{new.lr(step - 1 - idle):.3g} at step {step:,}" for step in steps)
    return f"was {old.lr(done - 1 - idle):.3g} at step {done:,}, and will be {coming}"
