"""Reads and writes a learner's files in a checkpoint. Any parallel layout can read what any other has written."""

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
    """One rank's share of the files: a safetensors file per kind of optimizer state, and optimizer.json."""

    prefix: str
    slices: Mapping[str, TensorSlice]
    """The slice of each trainable weight that this rank holds."""
    owned: Mapping[str, TensorSlice]
    """The slices that this rank writes. Of several ranks that hold the same slice, only one owns it."""
    rank: int = 0
    num_writers: int = 1
    """Only the first so many ranks write."""

    def owned_state(self, optimizer: MixedPrecisionAdamW, kind: str, *, copy: bool) -> dict[str, Tensor]:
        """Return this rank's part of one kind of state, on the CPU."""
        state = optimizer.state[kind]
        owned = [name for name in state if name.removesuffix("/scales") in self.owned]
        return {name: state[name].get().to("cpu", copy=copy) for name in owned}

    def write(self, folder: Path, kind: str, tensors: Mapping[str, Tensor]) -> None:
        if self.rank < self.num_writers:
            write_slices(tensors, self.owned, self._path(folder, kind), self.rank, self.num_writers)

    def write_counters(self, folder: Path, counters: Mapping[str, Any]) -> None:
        if self.rank == 0:
            (folder / f"{self.prefix}optimizer.json").write_text(json.dumps(counters))

    def read(self, folder: Path, optimizer: MixedPrecisionAdamW) -> dict[str, Any]:
        """Load the master weights and the moments into `optimizer`, and return the counters."""
        for kind in STATE_KINDS:
            files = open_slices(self._path(folder, kind))
            for name, own_slice in self.slices.items():
                same = next((stored for stored in files[name] if stored.slice == own_slice), None)
                scales = optimizer.state[kind].get(f"{name}/scales")
                if same and scales:  # To dequantize and quantize again would not resume bit for bit.
                    optimizer.state[kind][name].set(same.read())
                    scales.set(same.file.get_tensor(f"{name}/scales"))
                else:
                    optimizer.restore(kind, name, read_slice(own_slice, files[name], partial(_read_dequantized, kind)))
        return json.loads((folder / f"{self.prefix}optimizer.json").read_bytes())

    def _path(self, folder: Path, kind: str) -> Path:
        return folder / f"{self.prefix}{kind}.safetensors"


def _read_dequantized(kind: str, stored: StoredSlice) -> Tensor:
    """Read a slice in float32. The blocks of 8-bit moments follow the writer's slice, so they fit no other slice."""
    if (tensor := stored.read()).dtype != torch.uint8:
        return tensor
    return adam8bit.dequantize(tensor, stored.file.get_tensor(f"{stored.name}/scales"), signed=kind == "first_moments")
