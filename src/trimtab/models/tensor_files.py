"""Weights on disk, read one tensor at a time."""

import pickle
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from trimtab.core.errors import InputError, first_line

Readers = dict[str, Callable[[], Tensor]]


def open_tensors(paths: Iterable[Path]) -> Readers:
    """The files stay open, so a checkpoint can be read to its end while a live run replaces it."""
    readers: Readers = {}
    for path in paths:
        try:
            if path.suffix == ".safetensors":
                # Pages of a mapped file would count as the process's memory until it was closed.
                file = safe_open(path, "pt", backend="pread")
                readers |= {key: partial(file.get_tensor, key) for key in file.keys()}  # noqa: SIM118 (not a dict)
            else:
                readers |= {key: value.clone for key, value in torch.load(path, mmap=True, weights_only=True).items()}
        except (OSError, SafetensorError, RuntimeError, pickle.UnpicklingError) as error:
            raise InputError(f"{path} is not readable ({first_line(error)[:200]}). Restore it.") from None
    return readers
