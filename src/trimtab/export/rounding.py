"""Measures how much of a training update survives in a narrower type, and says so."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

MAX_ROUNDING_ERROR = 0.1
"""The largest rounding error of a default export, as a fraction of the update."""
MIN_KEPT = 0.9
"""A chosen type that keeps less of the update gets a warning."""
NOT_MEASURED = "What rounding lost is not measured: that needs the base model and the step's checkpoint."
_CHUNK_ELEMENTS = 2**20


@dataclass
class RoundingLoss:
    """Measures what happens to the weight update when the trained tensors are saved in `dtype`.

    That is the name of a torch dtype, or of a GGUF type if the caller does the rounding. The rounding error has a part
    along the update, which undoes training, and a part orthogonal to it, which is noise.
    """

    dtype: str
    squared_update: float = 0.0
    squared_error: float = 0.0
    error_dot_update: float = 0.0

    def add(self, before: Tensor, after: Tensor) -> None:
        """Count one trained tensor, given in float32."""
        dtype = getattr(torch, self.dtype)
        chunks = (tensor.reshape(-1).split(_CHUNK_ELEMENTS) for tensor in (before, after))
        for old, new in zip(*chunks, strict=True):
            self.add_rounded(old, new, new.to(dtype).float())

    def add_rounded(self, before: Tensor, after: Tensor, rounded: Tensor) -> None:
        """Count some trained weights, given the values that were saved for them, all in float32."""
        update, error = (after - before).double(), ((rounded - after) * (after != before)).double()
        self.squared_update += update.square().sum().item()
        self.squared_error += error.square().sum().item()
        self.error_dot_update += (error * update).sum().item()

    @property
    def error(self) -> float:
        """‖saved − exact‖ / ‖exact − base‖."""
        return math.sqrt(self.squared_error / self.squared_update) if self.squared_update else 0.0

    @property
    def is_small(self) -> bool:
        return self.error <= MAX_ROUNDING_ERROR

    @property
    def kept(self) -> float:
        """The projection of saved − base onto the update, as a fraction of the update. Noise can take it past 1."""
        return 1 + self.error_dot_update / self.squared_update if self.squared_update else 1.0

    def facts(self) -> tuple[str, ...]:
        if not self.squared_update:
            return ()
        if not self.squared_error:
            return (f"Rounding to {self.dtype} lost none of the update.",)
        noise = math.sqrt(max(0.0, self.error**2 - (1 - self.kept) ** 2))
        size = f"{noise:.1%} of the update's size" if noise < 1 else f"{noise:,.1f} times the update's size"
        kept = min(1.0, max(0.0, self.kept))
        return (f"Rounding to {self.dtype} keeps {kept:.1%} of the update, and adds noise of {size}.",)

    def warnings(self, remedy: str) -> tuple[str, ...]:
        if not self.squared_update:
            return ("Training changed no weight, so this is the base model.",)
        if self.kept < MIN_KEPT:
            return (f"The update is small for the precision of {self.dtype}, so part of it is rounded away. {remedy}",)
        return ()
