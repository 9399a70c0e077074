"""FSDP2's all-gather and reduce-scatter on CPUs, as gloo's sends and receives between the buffers that FSDP2 has.

gloo's own all-gather goes through a temporary copy of the result, and its reduce-scatter all-reduces a copy of the
whole gradient. On CPUs the cores that train also do that work, which is several times that of the transfer alone.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class _HostCollective:
    """The part of FSDP2's interface for custom collectives that both have in common."""

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class HostAllGather(_HostCollective):
    """An all-gather for `set_custom_all_gather`. It has ended when it returns."""

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False) -> None:
        parts, rank, size = output_tensor.view(group.size(), -1), group.rank(), group.size()
        parts[rank].copy_(input_tensor)  # It does nothing if the input is that part already, as FSDP2's is.
        for distance in range(1, size):
            _exchange(input_tensor, parts[(rank - distance) % size], distance, group)


class HostReduceScatter(_HostCollective):
    """A reduce-scatter for `set_custom_reduce_scatter`, which sums in a fixed order and overwrites its input."""

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, async_op: bool = False
    ) -> None:
        assert op == dist.ReduceOp.SUM, "apply_fsdp asks for sums."
        parts, rank, size = input_tensor.view(group.size(), -1), group.rank(), group.size()
        for distance in range(1, size):
            _exchange(parts[(rank + distance) % size], output_tensor, distance, group)
            if distance < size - 1:
                parts[rank].add_(output_tensor)
        output_tensor.add_(parts[rank])


def _exchange(sent: Tensor, received: Tensor, distance: int, group: Any) -> None:
    """Send to the rank that is `distance` ahead, and receive from the one that is as far behind."""
    rank, size = group.rank(), group.size()
    receiving = dist.irecv(received, group=group, group_src=(rank - distance) % size)
    sending = dist.isend(sent, group=group, group_dst=(rank + distance) % size)
    assert receiving and sending
    receiving.wait()
    sending.wait()
