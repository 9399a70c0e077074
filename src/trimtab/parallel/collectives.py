"""Ranks that talk to each other, and what they say. Gradients flow through `exchange`, `gather` and `total`."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

BUCKET_BYTES = 2**25

_Key = TypeVar("_Key")


@dataclass(frozen=True, eq=False)
class Ranks:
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
