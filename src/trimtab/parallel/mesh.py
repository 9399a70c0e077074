"""The learners' ranks as a data × sequence × tensor `DeviceMesh`, and the collectives over its groups."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from trimtab.core.settings import ParallelDims

BUCKET_BYTES = 2**25

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class RankGroup:
    """A process group, with this process's rank in it. Gradients flow through the first three collectives."""

    size: int = 1
    rank: int = 0
    group: Any = None

    def all_to_all(self, tensor: Tensor) -> Tensor:
        """Send entry i of [size, ...] to rank i. Entry i of the result came from rank i."""
        return _SelfAdjoint.apply(tensor, self._all_to_all)

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Concatenate each rank's [n, ...] into [size × n, ...]."""
        return self.all_to_all(tensor.expand(self.size, *tensor.shape)).flatten(0, 1)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        return _SelfAdjoint.apply(tensor, self._all_reduce)

    def all_reduce_(self, tensors: Iterable[Tensor], device: torch.device) -> None:
        """Sum the tensors over the ranks in place, in buckets. Those in host memory travel by way of `device`."""
        if self.size == 1:
            return
        tensors = list(tensors)
        for indices in split_into_buckets({i: (tensor.numel(), tensor.dtype) for i, tensor in enumerate(tensors)}):
            bucket = [tensors[i] for i in indices]
            if len(bucket) == 1 and bucket[0].device == device and bucket[0].is_contiguous():
                dist.all_reduce(bucket[0], group=self.group)
                continue
            flat = torch.cat([tensor.to(device).reshape(-1) for tensor in bucket])
            dist.all_reduce(flat, group=self.group)
            for tensor, summed in zip(bucket, flat.split([tensor.numel() for tensor in bucket]), strict=True):
                tensor.copy_(summed.view(tensor.shape))

    def all_gather_object(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def _all_to_all(self, tensor: Tensor) -> Tensor:
        result = tensor.new_empty(tensor.shape)
        dist.all_to_all_single(result, tensor.contiguous(), group=self.group)
        return result

    def _all_reduce(self, tensor: Tensor) -> Tensor:
        result = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(result, group=self.group)
        return result


class Mesh:
    """One rank's process groups. Every rank of the default process group must make a mesh.

    Neighboring ranks are in the same tensor-parallel group, which communicates the most, so they should share a node.
    """

    def __init__(
        self, dims: ParallelDims, device: str, timeout: timedelta | None = None, *, offload_weights: bool = False
    ) -> None:
        """`timeout` is for the new groups, which do not inherit that of the default group."""
        assert dist.get_world_size() == dims.workers, "The default group must hold the learners and no other rank."
        self.dims, self.sharding = dims, dims.sharding
        self.rank, self.device = dist.get_rank(), torch.device(device)
        self.cpu_offload = dims.sharding and offload_weights
        """Whether FSDP2 keeps the shards in host memory, where the optimizer then updates them."""
        self._timeout = timeout
        self.world = RankGroup(dims.workers, self.rank, dist.group.WORLD)
        self._groups = {(dims.workers, 1): self.world}
        """The groups by their size and the distance between their ranks. Meshes share them."""
        self.alone = self.group(1, 1)
        sp_size, tp_size = dims.sequence_parallel, dims.tensor_parallel
        self.data = self.group(dims.data_parallel_size, dims.model_parallel_size)
        self.sequence = self.group(sp_size, tp_size)
        self.tensor = self.group(tp_size, 1)
        self.replicas = self.group(dims.workers // tp_size, tp_size)
        """The ranks that compute with the same tensor-parallel slices. FSDP2 shards the layers over these."""
        self.model_parallel = self.group(dims.model_parallel_size, 1)
        """The ranks that work on the same micro-batch."""
        self.expert = self.group(dims.expert_parallel, 1)
        """The ranks that divide the routed experts among them."""
        self.expert_replicas = self.group(dims.workers // dims.expert_parallel, dims.expert_parallel)
        """The ranks that compute with the same experts. FSDP2 shards the experts over these."""

    @cached_property
    def device_mesh(self) -> DeviceMesh:
        """The mesh for DTensor. It is made on first use, since the planner's trace has no real process group."""
        return self.new_device_mesh(data=self.data.size, sequence=self.sequence.size, tensor=self.tensor.size)

    @property
    def holds_whole_model(self) -> bool:
        """Whether every rank holds all the weights."""
        return not self.sharding and self.tensor.size == 1 and self.expert.size == 1

    def new_device_mesh(self, **sizes: int) -> DeviceMesh:
        """Arrange all the ranks along named dimensions, of which the last holds neighbors. Every rank must call it.

        The groups are made here because those of `init_device_mesh` would not have the run's timeout.
        """
        grid = torch.arange(self.world.size, device="cpu").view(*sizes.values())
        groups = [self.group(size, stride).group for size, stride in zip(grid.shape, grid.stride(), strict=True)]
        return DeviceMesh.from_group(groups, self.device.type, grid, mesh_dim_names=tuple(sizes))

    def group(self, size: int, stride: int) -> RankGroup:
        """Return this rank's group of `size` ranks that lie `stride` apart. Every rank must call it."""
        key = (size, stride if size > 1 else 1)
        if key not in self._groups:
            ranks_by_group = np.arange(self.world.size).reshape(-1, *key).swapaxes(1, 2).reshape(-1, size).tolist()
            group, _ = dist.new_subgroups_by_enumeration(ranks_by_group, timeout=self._timeout)
            self._groups[key] = RankGroup(size, dist.get_rank(group), group)
        return self._groups[key]


def split_into_buckets(sizes: Mapping[T, tuple[int, torch.dtype]]) -> Iterator[list[T]]:
    """Group consecutive tensors of one dtype, given as (numel, dtype), up to `BUCKET_BYTES` or one tensor."""
    bucket: list[T] = []
    bucket_bytes = 0
    for key, (numel, dtype) in sizes.items():
        if bucket and (bucket_bytes + numel * dtype.itemsize > BUCKET_BYTES or dtype != sizes[bucket[0]][1]):
            yield bucket
            bucket, bucket_bytes = [], 0
        bucket.append(key)
        bucket_bytes += numel * dtype.itemsize
    if bucket:
        yield bucket


class _SelfAdjoint(torch.autograd.Function):
    """Makes a collective differentiable that is its own adjoint, as all-to-all and all-reduce both are."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, collective: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.collective = collective
        return collective(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _SelfAdjoint.apply(gradient, ctx.collective), None
