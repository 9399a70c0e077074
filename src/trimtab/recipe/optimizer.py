"""The recipe's `optimizer` section. A critic has one of its own."""

from typing import Literal, Self

from pydantic import model_validator

from trimtab.recipe import fields as f
from trimtab.recipe.fields import key


class Optimizer(f.Section):
    name: Literal["adamw", "adamw_8bit"] = key("adamw", "The second keeps its two moments in 8 bits each.")
    lr: float | None = key(None, "Learning rate. Its default depends on the [algorithm](algorithms.md).", gt=0)
    schedule: Literal["constant", "cosine", "linear"] = key(
        "constant", "How the rate changes after warm-up. The last two fall towards 0 at the run's end."
    )
    warmup: float = key(0, "Steps over which the rate rises at the start; below 1, a share of the run.", ge=0)
    weight_decay: float = key(0.0, "Decoupled weight decay, on matrices only.", ge=0)
    betas: tuple[f.Share, f.Share] = key((0.9, 0.999), "Adam's decay rates.")
    max_grad_norm: float = key(1.0, "A longer gradient is scaled down to this norm. 0 is off.", ge=0)

    @model_validator(mode="after")
    def _whole_steps(self) -> Self:
        if self.warmup > 1 and self.warmup % 1:
            raise ValueError(f"warmup is a whole number of steps, or a share below 1, not {self.warmup}")
        return self
