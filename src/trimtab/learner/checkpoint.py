"""A learner's files in a checkpoint. What any layout wrote, any other can read."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trimtab.learner import adam8bit
from trimtab.learner.optimizer import STATE_KINDS, MixedPrecisionAdamW
from trimtab.models.safetensors_io import StoredSlice, open_slices, read_slice, write_slices
from trimtab.models.tensor_slice import TensorSlice


@dataclass(frozen=True)
class LearnerCheckpoint:
    prefix: str
    held: Mapping[str, TensorSlice]
    written: Mapping[str, TensorSlice]
    """Of several workers that hold the same piece, one writes it."""
    number: int = 0
    count: int = 1
    """The first `count` workers write, a file each for each kind of state."""

    def fetch(self, optimizer: MixedPrecisionAdamW, kind: str, *, copy: bool) -> dict[str, Tensor]:
        state = optimizer.state[kind].items()
        return {n: kept.get().to("cpu", copy=copy) for n, kept in state if n.removesuffix("/scales") in self.written}

    def write(self, folder: Path, kind: str, tensors: Mapping[str, Tensor]) -> None:
        if self.number < self.count:
            write_slices(tensors, self.written, self._path(folder, kind), self.number, self.count)

    def write_counters(self, folder: Path, counters: Mapping[str, Any]) -> None:
        if self.number == 0:
            (folder / f"{self.prefix}optimizer.json").write_text(json.dumps(counters))

    def read(self, folder: Path, optimizer: MixedPrecisionAdamW) -> dict[str, Any]:
        """Gives the counters."""
        for kind in STATE_KINDS:
            stored = open_slices(self._path(folder, kind))
            for name, piece in self.held.items():
                same = next((each for each in stored[name] if each.slice == piece), None)
                scales = optimizer.state[kind].get(f"{name}/scales")
                if same and scales:  # Decoding and encoding again would not resume bit for bit.
                    optimizer.state[kind][name].set(same.read())
                    scales.set(same.file.get_tensor(f"{name}/scales"))
                else:
                    optimizer.restore(kind, name, read_slice(piece, stored[name], partial(_decoded, kind)))
        return json.loads((folder / f"{self.prefix}optimizer.json").read_bytes())

    def _path(self, folder: Path, kind: str) -> Path:
        return folder / f"{self.prefix}{kind}.safetensors"


def _decoded(kind: str, stored: StoredSlice) -> Tensor:
    """Blocks of 8-bit moments run along a worker's own piece, so another layout must make its own."""
    if (tensor := stored.read()).dtype != torch.uint8:
        return tensor
    return adam8bit.restored(tensor, stored.file.get_tensor(f"{stored.name}/scales"), signed=kind == "first_moments")
