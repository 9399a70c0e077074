"""Reads weights from safetensors files onto a device, a chunk at a time.

safetensors itself either maps a file, whose pages then stay resident until it is closed, or reads a slice by holding
the whole tensor twice. For an embedding table, either costs gigabytes beside the weights.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from trimtab.hardware.memory import return_free_memory

CHUNK_BYTES = 8 * 2**20
_LARGE_WEIGHT_BYTES = 2**20
_FLOAT_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


class WeightFile:
    """An open safetensors file, with the part of `safe_open`'s interface that transformers uses."""

    def __init__(self, path: str, **_options: Any) -> None:
        self.path = Path(path)
        self.opened = safe_open(path, "pt", backend="pread")  # This also validates the header.
        with self.path.open("rb") as file:
            self.header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            self.data_start = file.tell()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.opened, name)

    def __enter__(self) -> "WeightFile":
        return self

    def __exit__(self, *details: Any) -> None:
        self.opened.__exit__(*details)

    def get_slice(self, name: str) -> "StoredWeight":
        return StoredWeight(self, name)


@dataclass(frozen=True)
class StoredWeight:
    """A tensor that has not been read yet, with the interface of a safetensors slice."""

    file: WeightFile
    name: str

    def get_shape(self) -> list[int]:
        return self.file.header[self.name]["shape"]

    def get_dtype(self) -> str:
        return self.file.header[self.name]["dtype"]

    def __getitem__(self, index: Any) -> Tensor:
        return self.read(None, None)[index]

    def read(self, device: Any, dtype: torch.dtype | None) -> Tensor:
        stored_dtype = _FLOAT_DTYPES.get(self.get_dtype())
        begin, end = self.file.header[self.name]["data_offsets"]
        if end - begin >= _LARGE_WEIGHT_BYTES:
            return_free_memory()  # Converting the previous weight left gaps in the heap, which would add up.
        if stored_dtype is None or end - begin <= CHUNK_BYTES:
            return self.file.opened.get_tensor(self.name).to(device=device, dtype=dtype)
        weight = torch.empty(self.get_shape(), device=device, dtype=dtype or stored_dtype)
        buffer = torch.empty(CHUNK_BYTES // stored_dtype.itemsize, device="cpu", dtype=stored_dtype)
        with self.file.path.open("rb") as file:
            file.seek(self.file.data_start + begin)
            for destination in weight.view(-1).split(len(buffer)):
                chunk = buffer[: len(destination)]
                if file.readinto(chunk.view(torch.uint8).numpy().data) != chunk.nbytes:
                    raise OSError(f"{self.file.path} ends in the middle of {self.name}.")
                destination.copy_(chunk)
        return weight


def read_weight(stored: Any, device: Any = None, dtype: torch.dtype | None = None) -> Tensor:
    """Put a stored weight on the device. A `.bin` checkpoint's weights arrive here as tensors."""
    if isinstance(stored, StoredWeight):
        return stored.read(device, dtype)
    return stored[...].to(device=device, dtype=dtype)
