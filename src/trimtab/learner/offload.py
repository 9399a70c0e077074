"""Offloads tensors to host memory or to disk while they are not needed."""

import os
import tempfile
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

_MIN_OFFLOADED_BYTES = 2**12


class OffloadedTensor(Protocol):
    """A handle to a tensor that may be off its device."""

    def get(self) -> Tensor:
        """Return the values on the device. A change to them lasts only if it is passed to `set`."""

    def set(self, tensor: Tensor) -> None: ...


OffloadStore = Callable[[Tensor], OffloadedTensor]
"""Takes over a tensor, and returns the handle to it."""
OffloadStoreFactory = Callable[[], OffloadStore]
"""Makes a store, whose space is freed once the store and all its handles are gone."""


class OnDevice:
    """A tensor that is not offloaded, behind the same interface."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def get(self) -> Tensor:
        return self._tensor

    def set(self, tensor: Tensor) -> None:
        if tensor is not self._tensor:
            self._tensor.copy_(tensor)


class _InHostMemory:
    """A tensor in pageable memory. torch rounds pinned blocks up to a power of two, which could double their size."""

    def __init__(self, tensor: Tensor) -> None:
        self._device = tensor.device
        self._copy = tensor.detach().to("cpu", copy=True)

    def get(self) -> Tensor:
        return self._copy.to(self._device, copy=True)

    def set(self, tensor: Tensor) -> None:
        self._copy.copy_(tensor)


class DiskStore:
    """A temporary file of tensors. It has no name, so the system removes it however the process ends."""

    def __init__(self, folder: Path | None) -> None:
        self.file: Any = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115

    def __call__(self, tensor: Tensor) -> OffloadedTensor:
        return _OnDisk(self, tensor)

    def __del__(self) -> None:
        if hasattr(self, "file"):
            self.file.close()


class _OnDisk:
    """A tensor in a `DiskStore`. It is not memory-mapped, since mapped pages count as resident memory."""

    def __init__(self, store: DiskStore, tensor: Tensor) -> None:
        self._store, self._offset = store, store.file.seek(0, os.SEEK_END)
        self._shape, self._dtype, self._device = tensor.shape, tensor.dtype, tensor.device
        # The strides are kept, since the backward pass of CUDA's memory-efficient attention assumes its output's.
        self._dim_order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
        self.set(tensor)

    def get(self) -> Tensor:
        tensor = torch.empty_permuted(self._shape, self._dim_order, dtype=self._dtype)
        self._store.file.seek(self._offset)
        self._store.file.readinto(_as_bytes(tensor.permute(self._dim_order)))
        return tensor.to(self._device)

    def set(self, tensor: Tensor) -> None:
        self._store.file.seek(self._offset)
        self._store.file.write(_as_bytes(tensor.detach().to("cpu", self._dtype).permute(self._dim_order).contiguous()))


def make_host_store() -> OffloadStore:
    return _InHostMemory


def offload_activations(store: OffloadStore, resident: Iterable[Tensor]) -> AbstractContextManager[Any]:
    """Offload what autograd saves for the backward pass, except for the `resident` tensors and views of them."""
    storages = {tensor.untyped_storage() for tensor in resident}

    def pack(tensor: Tensor) -> OffloadedTensor:
        is_expanded = 0 in tensor.stride()
        # A sharded weight is not among the storages, since it gets its own only when its layer runs.
        is_weight = isinstance(tensor if tensor._base is None else tensor._base, nn.Parameter)
        if tensor.nbytes < _MIN_OFFLOADED_BYTES or is_expanded or is_weight or tensor.untyped_storage() in storages:
            return OnDevice(tensor.detach())
        return store(tensor)

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda handle: handle.get())


def _as_bytes(tensor: Tensor) -> Any:
    return tensor.view(-1).view(torch.uint8).numpy().data
