"""The trainer's end of vLLM's IPC weight transfer: a buffer that vLLM's ranks map, and that holds one bucket.

vLLM's own sender cannot be used, since the trainer does not import vLLM. Each bucket is sent as a packed transfer of
one chunk, in the format of `vllm.distributed.weight_transfer.ipc_engine`.
"""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from trimtab.hardware.process import allocator_options

SHARED_MEMORY_BACKEND = "trimtab_shared_memory"
"""The name of `SharedMemoryTransferEngine` among vLLM's backends. vLLM ships none for CPUs."""
_ALIGNMENT = 16
"""vLLM expects each tensor to start at a multiple of this many bytes."""


class BucketBuffer:
    """Memory that is shared with vLLM: on each of its GPUs through CUDA IPC, or in host memory if `gpus` is empty."""

    def __init__(self, gpus: Sequence[torch.device]) -> None:
        self._gpus = gpus
        self.backend = "ipc" if gpus else SHARED_MEMORY_BACKEND
        self._buffers: list[Tensor] = []
        self._descriptor: int | None = None

    def pack(self, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        """Copy the tensors into the buffer, and return the `update_info` with which vLLM reads them."""
        sizes = [-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in tensors.values()]
        size = sum(sizes)
        if not self._buffers or len(self._buffers[0]) < size:
            self._allocate(size)
        first, *others = (buffer[:size] for buffer in self._buffers)
        for tensor, slot in zip(tensors.values(), first.split(sizes), strict=True):
            slot[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor.detach())
        for buffer in others:
            buffer.copy_(first)
        for gpu in self._gpus:  # vLLM reads from another process, which does not wait for this one's streams.
            torch.cuda.synchronize(gpu)
        return {
            "names": list(tensors),
            "dtype_names": [str(tensor.dtype).removeprefix("torch.") for tensor in tensors.values()],
            "shapes": [list(tensor.shape) for tensor in tensors.values()],
            "ipc_handles": self._handles(),
            "chunk_capacity": size,
            "last": True,
        }

    def release(self) -> None:
        """Free the memory. The next `pack` allocates it again."""
        if self._buffers:
            self._buffers = []
            if self._gpus:  # The KV cache needs this memory, and belongs to another process.
                torch.cuda.ipc_collect()
                torch.cuda.empty_cache()
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _allocate(self, size: int) -> None:
        self.release()
        if self._gpus:
            with _without_expandable_segments():
                self._buffers = [torch.empty(size, dtype=torch.uint8, device=gpu) for gpu in self._gpus]
        else:  # A container's /dev/shm is often smaller than a bucket, and this memory does not count against it.
            self._descriptor = os.memfd_create("trimtab-weights")
            self._buffers = [torch.from_file(self._path(), shared=True, size=size, dtype=torch.uint8)]

    def _handles(self) -> dict[str, tuple[Any, ...]]:
        """Return what maps the buffer, by the GPU's UUID. A CUDA IPC handle is good for one use."""
        if not self._gpus:
            return {"cpu": (self._path(),)}
        return {
            str(torch.cuda.get_device_properties(gpu).uuid): reduce_tensor(buffer)[1]
            for gpu, buffer in zip(self._gpus, self._buffers, strict=True)
        }

    def _path(self) -> str:
        return f"/proc/{os.getpid()}/fd/{self._descriptor}"


@contextmanager
def _without_expandable_segments() -> Iterator[None]:
    """Allocate plain CUDA memory. Mapping an expandable segment needs `pidfd_getfd`, which containers often forbid."""
    options = allocator_options()
    plain = re.sub(r"expandable_segments\s*:\s*True", "expandable_segments:False", options)
    if plain == options:
        yield
        return
    torch._C._accelerator_setAllocatorSettings(plain)  # It resets every option that it is not given.
    try:
        yield
    finally:
        torch._C._accelerator_setAllocatorSettings(options)
