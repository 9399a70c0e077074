"""The workers as a grid of data × sequence × tensor. Neighbours talk the most, so they should share a machine."""

from datetime import timedelta
from typing import TypeVar

import numpy as np
import torch
import torch.distributed as dist

from trimtab.core.settings import ParallelDims
from trimtab.parallel.collectives import Ranks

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
        self.everyone = Ranks(dims.workers, self.rank, dist.group.WORLD)
        self.alone = Ranks()
        self.data, self.sequence, self.tensor = self._along(0), self._along(1), self._along(2)
        self.replicas = self._along(0, 1, always=dims.sharding)
        """Those that compute with the same part of each layer."""
        self.row = self._along(1, 2)
        """Those that work on the same micro-batch."""

    @property
    def whole(self) -> bool:
        """Whether every rank holds all the weights."""
        return not self.sharding and self.tensor.size == 1

    def collect(self, value: _Value) -> list[_Value]:
        """One from each share of the data, in order."""
        values = [value] * self.data.size
        if self.data.size > 1:
            dist.all_gather_object(values, value, group=self.data.group)
        return values

    def _along(self, *axes: int, always: bool = False) -> Ranks:
        size = int(np.prod([self._grid.shape[axis] for axis in axes]))
        if size == self.everyone.size:
            return self.everyone
        if size == 1 and not always:
            return self.alone
        members = np.moveaxis(self._grid, axes, range(-len(axes), 0)).reshape(-1, size).tolist()
        group, _ = dist.new_subgroups_by_enumeration(members, timeout=self._timeout)
        return Ranks(size, dist.get_rank(group), group)
