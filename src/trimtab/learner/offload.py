"""Where a tensor waits while it is not needed: on its device, in the host's memory, or on disk."""

import tempfile
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import IO, Any, Protocol

import torch
from torch import Tensor, nn

_SMALLEST_MOVED_BYTES = 2**12


class OffloadedTensor(Protocol):
    def get(self) -> Tensor:
        """The values, on the device. A change to them lasts only if it is given to `set`."""

    def set(self, tensor: Tensor) -> None: ...


OffloadStore = Callable[[Tensor], OffloadedTensor]
"""Takes a tensor over."""
OffloadStoreFactory = Callable[[], OffloadStore]
"""Makes a shelf, whose space is given back when nothing on it is in use any more."""


class OnDevice:
    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def get(self) -> Tensor:
        return self._tensor

    def set(self, tensor: Tensor) -> None:
        if tensor is not self._tensor:
            self._tensor.copy_(tensor)


class InHostMemory:
    """Not pinned: torch rounds a pinned block up to a power of two, which could double the memory."""

    def __init__(self, tensor: Tensor) -> None:
        self._device, self._copy = tensor.device, tensor.detach().to("cpu", copy=True)

    def get(self) -> Tensor:
        return self._copy.to(self._device, copy=True)

    def set(self, tensor: Tensor) -> None:
        self._copy.copy_(tensor)


class OnDisk:
    """Read and written rather than mapped, since mapped pages count as resident memory."""

    def __init__(self, file: IO[bytes], tensor: Tensor) -> None:
        self._file, self._offset = file, file.seek(0, 2)
        self._shape, self._dtype, self._device = tensor.shape, tensor.dtype, tensor.device
        # The layout is kept: the backward pass of CUDA's memory-efficient attention assumes that of its output.
        self._order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
        self.set(tensor)

    def get(self) -> Tensor:
        tensor = torch.empty_permuted(self._shape, self._order, dtype=self._dtype)
        self._file.seek(self._offset)
        self._file.readinto(_bytes_of(tensor.permute(self._order)))  # type: ignore[attr-defined]
        return tensor.to(self._device)

    def set(self, tensor: Tensor) -> None:
        self._file.seek(self._offset)
        self._file.write(_bytes_of(tensor.detach().to("cpu", self._dtype).permute(self._order).contiguous()))


def make_host_store() -> OffloadStore:
    return InHostMemory


def make_disk_store(folder: Path | None) -> OffloadStore:
    """The file has no name, so the system removes it however the process ends."""
    return partial(OnDisk, _Scratch(folder))  # type: ignore[arg-type]


def offloaded_activations(shelf: OffloadStore, staying: Iterable[Tensor]) -> AbstractContextManager[Any]:
    """What autograd saves for the backward pass goes on the shelf, apart from `staying` and views of them."""
    storages = {tensor.untyped_storage() for tensor in staying}

    def put(tensor: Tensor) -> OffloadedTensor:
        is_expanded = 0 in tensor.stride()
        # A sharded weight gets its storage only when its layer runs.
        is_weight = isinstance(tensor if tensor._base is None else tensor._base, nn.Parameter)
        if tensor.nbytes < _SMALLEST_MOVED_BYTES or is_expanded or is_weight or tensor.untyped_storage() in storages:
            return OnDevice(tensor.detach())
        return shelf(tensor)

    return torch.autograd.graph.saved_tensors_hooks(put, lambda kept: kept.get())


class _Scratch:
    """A temporary file that closes with its last user."""

    def __init__(self, folder: Path | None) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self.seek, self.write, self.readinto = self._file.seek, self._file.write, self._file.readinto

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()


def _bytes_of(tensor: Tensor) -> Any:
    return tensor.view(-1).view(torch.uint8).numpy().data
