"""How much of what was learned survives the precision that it is saved in."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

_CHUNK = 2**20
MOST_LOST = 0.1
"""The share of the update that a default export may lose. An explicit dtype that loses more gets a warning."""


@dataclass
class Rounding:
    dtype: str
    update: float = 0.0
    """Squared norms, over the trained tensors."""
    error: float = 0.0
    changed: int = 0
    undone: int = 0

    def add(self, before: Tensor, after: Tensor) -> None:
        """Both in float32, and of one shape."""
        dtype = getattr(torch, self.dtype)
        for old, new in zip(before.reshape(-1).split(_CHUNK), after.reshape(-1).split(_CHUNK), strict=True):
            rounded, changed = new.to(dtype), new != old
            self.update += (new - old).double().square().sum().item()
            self.error += ((rounded.float() - new) * changed).double().square().sum().item()
            self.changed += int(changed.sum())
            self.undone += int((changed & (rounded == old.to(dtype))).sum())

    @property
    def lost(self) -> float:
        """‖rounded − exact‖ / ‖exact − base‖."""
        return math.sqrt(self.error / self.update) if self.update else 0.0

    def facts(self) -> tuple[str, ...]:
        if not self.changed:
            return ()
        if not self.error:
            return (f"Rounding to {self.dtype} lost none of the update.",)
        return (
            f"Rounding to {self.dtype} lost {self.lost:.1%} of the update (the error's norm over the update's), "
            f"and left {self.undone / self.changed:.1%} of the changed weights at the base model's value.",
        )

    def warnings(self, remedy: str) -> tuple[str, ...]:
        if not self.changed:
            return ("Training changed no weight, so this is the base model.",)
        return (f"The update is small beside {self.dtype}'s steps. {remedy}",) if self.lost > MOST_LOST else ()
