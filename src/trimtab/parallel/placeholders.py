"""Placeholder weights, which have a matrix's shape but take no memory, while a rank loads only its slice of it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from trimtab.models.tensor_slice import TensorSlice


class PlaceholderWeights:
    """Holds this rank's slice of each weight that has been replaced by a placeholder."""

    def __init__(self, *, cpu_offload: bool = False) -> None:
        self._cpu_offload = cpu_offload
        # The key is the placeholder's storage, because a 4-bit layer wraps its weight in a new parameter.
        self._slices: dict[torch.UntypedStorage, tuple[TensorSlice, Tensor]] = {}

    def __len__(self) -> int:
        return len(self._slices)

    def replace(self, weight: Tensor, own_slice: TensorSlice, held: TensorSlice | None = None) -> None:
        """Keep one slice of the weight, and turn the weight into a placeholder. It may have only the part `held`."""
        values = weight.data.new_empty(own_slice.shape)
        own_slice.copy_overlap(values, held or TensorSlice.whole(weight.shape), weight.data)
        weight.data = weight.data.new_zeros(()).expand(own_slice.whole_shape)
        self._slices[weight.untyped_storage()] = own_slice, values.cpu() if self._cpu_offload else values

    def materialize(self, weight: Tensor, region: TensorSlice) -> TensorSlice | None:
        """Turn a placeholder into `region` of its matrix, with zeros around the kept slice, and return that slice.

        For a weight that is no placeholder, do nothing and return None.
        """
        if not self._slices or weight.untyped_storage() not in self._slices:
            return None
        own_slice, values = self._slices.pop(weight.untyped_storage())
        weight.data = weight.data.new_zeros(region.shape)
        region.copy_overlap(weight.data, own_slice, values)
        return own_slice

    @contextmanager
    def materialize_module(self, module: nn.Module) -> Iterator[None]:
        """Give a module weights of full size inside the block. Changes to this rank's slices of them are kept."""
        slices = [(weight, self.materialize(weight, TensorSlice.whole(weight.shape))) for weight in module.parameters()]
        yield
        for weight, own_slice in slices:
            if own_slice:
                self.replace(weight, own_slice)
