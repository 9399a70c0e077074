"""Reads and writes weight files, one tensor at a time.

Several ranks write a checkpoint as `NAME.safetensors`, `NAME.1.safetensors` and so on. Each header says which tensor
slices its file holds, and how many files there are. All of it is safetensors and JSON, so reading it runs no code.
"""

import json
import math
import operator
import pickle
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from trimtab.core.errors import InputError, first_line
from trimtab.models.tensor_slice import TensorSlice

TensorReaders = dict[str, Callable[[], Tensor]]
"""For each tensor's name, a function that reads it."""

MIN_SHARD_BYTES, MAX_SHARD_BYTES = 2**26, 2**31
_SLICES_KEY, _FILE_KEY = "trimtab_pieces", "trimtab_file"


@dataclass(frozen=True)
class StoredSlice:
    """A tensor, or a slice of one, in an open file."""

    name: str
    slice: TensorSlice
    file: Any

    def read(self) -> Tensor:
        return self.file.get_tensor(self.name)


def open_tensors(paths: Iterable[Path]) -> TensorReaders:
    """Open weight files. They stay open, so a checkpoint can be read to its end while a live run replaces it."""
    readers: TensorReaders = {}
    for path in paths:
        with _explain_read_errors(path):
            if path.suffix == ".safetensors":
                for name, stored in open_slices(path).items():
                    readers[name] = partial(read_slice, TensorSlice.whole(stored[0].slice.whole_shape), stored)
            else:
                readers |= {name: tensor.clone for name, tensor in _load_bin(path).items()}
    return readers


def stored_shapes(paths: Iterable[Path]) -> dict[str, tuple[int, ...]]:
    """Return the shape of each tensor in these weight files."""
    shapes: dict[str, tuple[int, ...]] = {}
    for path in paths:
        with _explain_read_errors(path):
            if path.suffix == ".safetensors":
                shapes |= {name: stored[0].slice.whole_shape for name, stored in open_slices(path).items()}
            else:
                shapes |= {name: tuple(tensor.shape) for name, tensor in _load_bin(path).items()}
    return shapes


def read_rows(path: Path, key: str, rows: Sequence[int]) -> Tensor:
    """Return some rows of a stored matrix, in float32. The file is mapped, so that the other rows are never read."""
    with _explain_read_errors(path):
        matrix = safe_open(path, "pt").get_tensor(key) if path.suffix == ".safetensors" else _load_bin(path)[key]
        return matrix[list(rows)].float()


def open_slices(path: Path) -> dict[str, list[StoredSlice]]:
    """Open every rank's file, and return each tensor's slices. Raise `ValueError` if any is damaged or missing."""
    by_name: dict[str, list[StoredSlice]] = defaultdict(list)
    try:
        first = open_unmapped(path)
        count = int((first.metadata() or {}).get(_FILE_KEY, "1 of 1").rpartition(" ")[2])
        for number in range(count):
            file = open_unmapped(_rank_path(path, number)) if number else first
            header = file.metadata() or {}
            if header.get(_FILE_KEY, "1 of 1") != f"{number + 1} of {count}":
                raise ValueError(f"{_rank_path(path, number).name} is not file {number + 1} of {count}")
            entries = json.loads(header.get(_SLICES_KEY, "{}"))
            for name in file.keys():  # noqa: SIM118 (not a dict)
                tensor_slice = _parse_slice(name, entries, file.get_slice(name).get_shape())
                by_name[name].append(StoredSlice(name, tensor_slice, file))
    except (SafetensorError, TypeError) as error:
        raise ValueError(str(error)) from None
    for name, stored in by_name.items():
        shapes = {part.slice.whole_shape for part in stored}
        is_per_rank = name.endswith("/scales")  # 8-bit Adam's scales belong to the slice in the same file.
        if not is_per_rank and (len(shapes) > 1 or sum(part.slice.size for part in stored) != math.prod(*shapes)):
            raise ValueError(f"the slices of {name} do not add up to the whole tensor")
    return dict(by_name)


def read_slice(
    wanted: TensorSlice, stored: Sequence[StoredSlice], read: Callable[[StoredSlice], Tensor] = StoredSlice.read
) -> Tensor:
    """Assemble the `wanted` slice of a tensor from its stored slices. Only those that overlap it are read."""
    if stored[0].slice.whole_shape != wanted.whole_shape:
        raise ValueError(f"{stored[0].name} has another shape than the model's")
    tensor = None
    for part in stored:
        if part.slice == wanted:
            return read(part)
        if part.slice.overlaps(wanted):
            source = read(part)
            tensor = source.new_zeros(wanted.shape) if tensor is None else tensor
            wanted.copy_overlap(tensor, part.slice, source)
    if tensor is None:
        raise ValueError(f"a slice of {stored[0].name} is missing")
    return tensor


def write_slices(
    tensors: Mapping[str, Tensor], slices: Mapping[str, TensorSlice], path: Path, number: int, count: int
) -> None:
    """Write one rank's tensors as file `number` of `count`. If it is the only one, it is a plain safetensors file."""
    entries = {name: astuple(part) for name, part in slices.items() if name in tensors and not part.is_whole}
    header = {_FILE_KEY: f"{number + 1} of {count}", _SLICES_KEY: json.dumps(entries)} if count > 1 else None
    try:
        save_file({name: t.detach().contiguous() for name, t in tensors.items()}, _rank_path(path, number), header)
    except SafetensorError as error:  # It wraps a full disk in its own type.
        raise OSError(str(error)) from None


def write_shards(tensors: Iterable[tuple[str, Tensor]], folder: Path, expected_bytes: int) -> None:
    """Write a model in Hugging Face's sharded format, holding no more than one shard in memory.

    A shard takes an eighth of `expected_bytes`, within fixed bounds. A tensor that is larger gets a shard to itself.
    """
    limit = min(max(expected_bytes // 8, MIN_SHARD_BYTES), MAX_SHARD_BYTES)
    shards: list[list[str]] = []
    pending: dict[str, Tensor] = {}
    pending_bytes = total_bytes = 0

    def flush() -> None:
        nonlocal pending_bytes
        if pending:
            save_file(pending, folder / str(len(shards)), {"format": "pt"})
            shards.append(list(pending))
            pending.clear()
            pending_bytes = 0

    for key, tensor in tensors:
        if pending_bytes + tensor.nbytes > limit:
            flush()
        pending[key] = tensor.contiguous()
        pending_bytes += tensor.nbytes
        total_bytes += tensor.nbytes
        del tensor
        if pending_bytes >= limit:
            flush()
    flush()

    names = ["model.safetensors"]
    if len(shards) > 1:
        names = [f"model-{number + 1:05}-of-{len(shards):05}.safetensors" for number in range(len(shards))]
        weight_map = {key: name for name, keys in zip(names, shards, strict=True) for key in keys}
        index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    for number, name in enumerate(names):
        (folder / str(number)).rename(folder / name)


def open_unmapped(path: Path) -> Any:
    """Open a safetensors file without mmap, whose pages would count as the process's memory until it was closed."""
    return safe_open(path, "pt", backend="pread")


@contextmanager
def _explain_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, ValueError, RuntimeError, pickle.UnpicklingError) as error:
        raise InputError(f"{path} is not readable ({first_line(error)[:200]}).", remedy="Restore it.") from None


def _load_bin(path: Path) -> dict[str, Tensor]:
    """Load a `.bin` file's tensors onto the CPU. The file is mapped, unless it is from before torch 1.6."""
    state = torch.load(path, map_location="cpu", mmap=zipfile.is_zipfile(path), weights_only=True)
    return {key: value.detach() for key, value in state.items() if isinstance(value, Tensor)}


def _rank_path(path: Path, number: int) -> Path:
    return path.with_suffix(f".{number}{path.suffix}") if number else path


def _parse_slice(name: str, entries: Any, shape: Sequence[int]) -> TensorSlice:
    """Return the slice that a header's `entries` describe for a stored tensor. One without an entry is whole."""
    if name not in entries:
        return TensorSlice.whole(shape)
    whole_shape, dimensions = entries[name]
    spans = tuple(tuple((operator.index(a), operator.index(b)) for a, b in ranges) for ranges in dimensions)
    tensor_slice = TensorSlice(tuple(map(operator.index, whole_shape)), spans)
    in_bounds = all(0 <= a < b <= size for ranges, size in zip(spans, whole_shape, strict=True) for a, b in ranges)
    if not in_bounds or tensor_slice.shape != tuple(shape):
        raise ValueError(f"{name} is not the slice that its header describes")
    return tensor_slice
