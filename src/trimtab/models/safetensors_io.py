"""Weights on disk, read one tensor at a time.

Several workers write `NAME.safetensors`, `NAME.1.safetensors` and so on. Each header says which pieces its file holds,
and how many files there are. All of it is safetensors and JSON, so reading it runs no code.
"""

import json
import math
import pickle
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from functools import partial
from operator import index
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from trimtab.core.errors import InputError, first_line
from trimtab.models.tensor_slice import TensorSlice

TensorReaders = dict[str, Callable[[], Tensor]]

_PIECES, _FILE = "trimtab_pieces", "trimtab_file"


@dataclass(frozen=True)
class StoredSlice:
    """A tensor, or a piece of one, in an open file."""

    name: str
    slice: TensorSlice
    file: Any

    def read(self) -> Tensor:
        return self.file.get_tensor(self.name)


def open_tensors(paths: Iterable[Path]) -> TensorReaders:
    """The files stay open, so a checkpoint can be read to its end while a live run replaces it."""
    readers: TensorReaders = {}
    for path in paths:
        with _explaining_damage(path):
            if path.suffix == ".safetensors":
                readers |= {name: partial(_whole, stored) for name, stored in open_slices(path).items()}
            else:
                readers |= {key: value.clone for key, value in _unpickled(path).items()}
    return readers


def stored_shapes(paths: Iterable[Path]) -> dict[str, tuple[int, ...]]:
    """The shape of each tensor in these files, which a model or an adapter was saved to."""
    shapes: dict[str, tuple[int, ...]] = {}
    for path in paths:
        with _explaining_damage(path):
            if path.suffix == ".safetensors":
                shapes |= {name: stored[0].slice.whole_shape for name, stored in open_slices(path).items()}
            else:
                shapes |= {key: tuple(tensor.shape) for key, tensor in _unpickled(path).items()}
    return shapes


def read_rows(path: Path, key: str, rows: Sequence[int]) -> Tensor:
    """Some rows of a stored matrix, in float32. The file is mapped, so that the other rows are never read."""
    with _explaining_damage(path):
        matrix = safe_open(path, "pt").get_tensor(key) if path.suffix == ".safetensors" else _unpickled(path)[key]
        return matrix[list(rows)].float()


def open_slices(path: Path) -> dict[str, list[StoredSlice]]:
    """Raises ValueError if a file is damaged, or the pieces do not make whole tensors."""
    found: dict[str, list[StoredSlice]] = defaultdict(list)
    try:
        first = _open(path)
        count = int((first.metadata() or {}).get(_FILE, "1 of 1").rpartition(" ")[2])
        for number in range(count):
            file = _open(_numbered(path, number)) if number else first
            header = file.metadata() or {}
            if header.get(_FILE, "1 of 1") != f"{number + 1} of {count}":
                raise ValueError(f"{_numbered(path, number).name} is not file {number + 1} of {count}")
            pieces = json.loads(header.get(_PIECES, "{}"))
            for name in file.keys():  # noqa: SIM118 (not a dict)
                found[name].append(StoredSlice(name, _piece(name, pieces, file.get_slice(name).get_shape()), file))
    except (SafetensorError, TypeError) as error:
        raise ValueError(str(error)) from None
    for name, stored in found.items():
        shapes = {each.slice.whole_shape for each in stored}
        is_own = name.endswith("/scales")  # These belong to the piece beside them.
        if not is_own and (len(shapes) > 1 or sum(each.slice.size for each in stored) != math.prod(*shapes)):
            raise ValueError(f"the pieces of {name} do not make a whole")
    return dict(found)


def read_slice(
    wanted: TensorSlice, stored: Sequence[StoredSlice], read: Callable[[StoredSlice], Tensor] = StoredSlice.read
) -> Tensor:
    """Only what overlaps the wanted piece is read."""
    if stored[0].slice.whole_shape != wanted.whole_shape:
        raise ValueError(f"{stored[0].name} has another shape than the model's")
    tensor = None
    for each in stored:
        if each.slice == wanted:
            return read(each)
        if each.slice.meets(wanted):
            source = read(each)
            tensor = source.new_zeros(wanted.shape) if tensor is None else tensor
            wanted.copy_overlap(tensor, each.slice, source)
    if tensor is None:
        raise ValueError(f"a piece of {stored[0].name} is missing")
    return tensor


def write_slices(
    tensors: Mapping[str, Tensor], pieces: Mapping[str, TensorSlice], path: Path, number: int, count: int
) -> None:
    """File `number` of `count`. One alone is an ordinary safetensors file."""
    cut = {name: astuple(piece) for name, piece in pieces.items() if name in tensors and not piece.is_whole}
    header = {_FILE: f"{number + 1} of {count}", _PIECES: json.dumps(cut)} if count > 1 else None
    try:
        save_file({name: t.detach().contiguous() for name, t in tensors.items()}, _numbered(path, number), header)
    except SafetensorError as error:  # It wraps a full disk in its own type.
        raise OSError(str(error)) from None


@contextmanager
def _explaining_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, ValueError, RuntimeError, pickle.UnpicklingError) as error:
        raise InputError(f"{path} is not readable ({first_line(error)[:200]}). Restore it.") from None


def _unpickled(path: Path) -> dict[str, Tensor]:
    """A `.bin` file's tensors, whatever device they were saved from. One from before torch 1.6 cannot be mapped."""
    state = torch.load(path, map_location="cpu", mmap=zipfile.is_zipfile(path), weights_only=True)
    return {key: value.detach() for key, value in state.items() if isinstance(value, Tensor)}


def _open(path: Path) -> Any:
    """Pages of a mapped file would count as the process's memory until it was closed."""
    return safe_open(path, "pt", backend="pread")


def _numbered(path: Path, number: int) -> Path:
    return path.with_suffix(f".{number}{path.suffix}") if number else path


def _piece(name: str, pieces: Any, shape: Sequence[int]) -> TensorSlice:
    if name not in pieces:
        return TensorSlice.whole(shape)
    whole, spans = pieces[name]
    piece = TensorSlice(tuple(map(index, whole)), tuple(tuple((index(a), index(b)) for a, b in each) for each in spans))
    inside = all(0 <= a < b <= size for each, size in zip(piece.spans, whole, strict=True) for a, b in each)
    if not inside or piece.shape != tuple(shape):
        raise ValueError(f"{name} is not the piece that its header describes")
    return piece


def _whole(stored: Sequence[StoredSlice]) -> Tensor:
    return read_slice(TensorSlice.whole(stored[0].slice.whole_shape), stored)


MIN_SHARD_BYTES, MAX_SHARD_BYTES = 2**26, 2**31
"""A file takes an eighth of the model, within these bounds. A larger tensor goes alone."""


def write_shards(tensors: Iterable[tuple[str, Tensor]], folder: Path, expected_bytes: int) -> None:
    limit = min(max(expected_bytes // 8, MIN_SHARD_BYTES), MAX_SHARD_BYTES)
    shards: list[list[str]] = []
    held: dict[str, Tensor] = {}
    size = total = 0

    def flush() -> None:
        nonlocal size
        if held:
            save_file(held, folder / str(len(shards)), {"format": "pt"})
            shards.append(list(held))
            held.clear()
            size = 0

    for key, tensor in tensors:
        if size + tensor.nbytes > limit:
            flush()
        held[key] = tensor.contiguous()
        size, total = size + tensor.nbytes, total + tensor.nbytes
        del tensor
        if size >= limit:
            flush()
    flush()

    count = len(shards)
    names = (
        [f"model-{n + 1:05}-of-{count:05}.safetensors" for n in range(count)] if count > 1 else ["model.safetensors"]
    )
    for number, name in enumerate(names):
        (folder / str(number)).rename(folder / name)
    if count > 1:
        places = {key: name for name, keys in zip(names, shards, strict=True) for key in keys}
        index = {"metadata": {"total_size": total}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
