"""The workers as a grid of data × sequence × tensor. Neighbours talk the most, so they should share a machine."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from trimtab.core.settings import ParallelDims

BUCKET_BYTES = 2**25

_Key = TypeVar("_Key")


@dataclass(frozen=True, eq=False)
class RankGroup:
    size: int = 1
    rank: int = 0
    group: Any = None

    def exchange(self, tensor: Tensor) -> Tensor:
        """[size, ...]: entry i goes to rank i, and entry i of the result came from it."""
        return _Exchange.apply(tensor, self.group)

    def gather(self, tensor: Tensor) -> Tensor:
        """Every rank's rows, in order. All have as many."""
        return self.exchange(tensor.expand(self.size, *tensor.shape)).flatten(0, 1)

    def total(self, tensor: Tensor) -> Tensor:
        return _Total.apply(tensor, self.group)

    def add_up(self, tensors: Iterable[Tensor], device: torch.device) -> None:
        """In place. Small tensors travel together, and those in the host's memory by way of the device."""
        if self.size == 1:
            return
        listed = list(tensors)
        for numbers in buckets({number: (t.numel(), t.dtype) for number, t in enumerate(listed)}):
            bucket = [listed[number] for number in numbers]
            if len(bucket) == 1 and bucket[0].device == device and bucket[0].is_contiguous():
                dist.all_reduce(bucket[0], group=self.group)
                continue
            flat = torch.cat([tensor.to(device).reshape(-1) for tensor in bucket])
            dist.all_reduce(flat, group=self.group)
            for tensor, summed in zip(bucket, flat.split([tensor.numel() for tensor in bucket]), strict=True):
                tensor.copy_(summed.view(tensor.shape))


def buckets(sizes: Mapping[_Key, tuple[int, torch.dtype]]) -> Iterator[list[_Key]]:
    """Neighbours of one type, up to `BUCKET_BYTES`. A larger tensor goes alone."""
    bucket: list[_Key] = []
    held = 0
    for key, (count, dtype) in sizes.items():
        if bucket and (held + count * dtype.itemsize > BUCKET_BYTES or dtype != sizes[bucket[0]][1]):
            yield bucket
            bucket, held = [], 0
        bucket.append(key)
        held += count * dtype.itemsize
    if bucket:
        yield bucket


class _Exchange(torch.autograd.Function):
    """All-to-all, which is its own adjoint."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, group: Any) -> Tensor:
        context.group = group
        result = tensor.new_empty(tensor.shape)
        dist.all_to_all_single(result, tensor.contiguous(), group=group)
        return result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Exchange.apply(gradient, context.group), None


class _Total(torch.autograd.Function):
    """All-reduce, which is its own adjoint too."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, group: Any) -> Tensor:
        context.group = group
        result = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(result, group=group)
        return result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Total.apply(gradient, context.group), None


_Value = TypeVar("_Value")


class Mesh:
    def __init__(
        self, dims: ParallelDims, device: str, timeout: timedelta | None = None, *, offload_weights: bool = False
    ) -> None:
        """Every rank of the default process group makes one. torch's new groups do not inherit its `timeout`."""
        assert dist.get_world_size() == dims.workers, "The default group must be the learners, and no one else."
        self.rank, self.device, self.sharding = dist.get_rank(), torch.device(device), dims.sharding
        self.on_host = dims.sharding and offload_weights
        """Whether shards wait in the host's memory, and are updated there."""
        self.dims, self._timeout = dims, timeout
        self._grid = np.arange(dims.workers).reshape(-1, dims.sequence_parallel, dims.tensor_parallel)
        self.everyone = RankGroup(dims.workers, self.rank, dist.group.WORLD)
        self.alone = RankGroup()
        self.data, self.sequence, self.tensor = self._along(0), self._along(1), self._along(2)
        self.replicas = self._along(0, 1, always=dims.sharding)
        """Those that compute with the same part of each layer."""
        self.row = self._along(1, 2)
        """Those that work on the same micro-batch."""

    @property
    def holds_whole_model(self) -> bool:
        """Whether every rank holds all the weights."""
        return not self.sharding and self.tensor.size == 1

    def collect(self, value: _Value) -> list[_Value]:
        """One from each share of the data, in order."""
        values = [value] * self.data.size
        if self.data.size > 1:
            dist.all_gather_object(values, value, group=self.data.group)
        return values

    def _along(self, *axes: int, always: bool = False) -> RankGroup:
        size = int(np.prod([self._grid.shape[axis] for axis in axes]))
        if size == self.everyone.size:
            return self.everyone
        if size == 1 and not always:
            return self.alone
        members = np.moveaxis(self._grid, axes, range(-len(axes), 0)).reshape(-1, size).tolist()
        group, _ = dist.new_subgroups_by_enumeration(members, timeout=self._timeout)
        return RankGroup(size, dist.get_rank(group), group)
