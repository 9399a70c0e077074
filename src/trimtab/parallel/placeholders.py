"""Weights with a shape and no size, which stand in for matrices while a rank loads only its pieces of them."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from trimtab.models.tensor_slice import TensorSlice


class PlaceholderWeights:
    def __init__(self, *, on_host: bool = False) -> None:
        self._on_host = on_host
        # By storage, because a 4-bit layer wraps its weight in a new parameter.
        self._kept: dict[torch.UntypedStorage, tuple[TensorSlice, Tensor]] = {}

    def __len__(self) -> int:
        return len(self._kept)

    def hollow(self, weight: Tensor, piece: TensorSlice) -> None:
        """Keep only the piece."""
        kept = piece.extract(weight.data)
        weight.data = weight.data.new_zeros(()).expand(weight.shape)
        self._kept[weight.untyped_storage()] = piece, kept.cpu() if self._on_host else kept

    def fill(self, weight: Tensor, block: TensorSlice) -> TensorSlice | None:
        """Make a stand-in that block of its matrix, with zeros around the kept piece. None for any other weight."""
        if not self._kept or weight.untyped_storage() not in self._kept:
            return None
        piece, kept = self._kept.pop(weight.untyped_storage())
        weight.data = weight.data.new_zeros(block.shape)
        block.copy_overlap(weight.data, piece, kept)
        return piece

    @contextmanager
    def filled(self, module: nn.Module) -> Iterator[None]:
        """The module has ordinary weights for a while. What happens to the rank's pieces of them lasts."""
        pieces = [(weight, self.fill(weight, TensorSlice.whole(weight.shape))) for weight in module.parameters()]
        yield
        for weight, piece in pieces:
            if piece:
                self.hollow(weight, piece)
