"""Calling a kernel. torch allocates every result, so the planner counts them as it counts any other tensor."""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor

from trimtab.cpu_kernels.build import library_path

Argument = Tensor | int | float | None


def takes(tensor: Tensor) -> bool:
    return tensor.dtype is torch.float32 and tensor.is_cpu and tensor.numel() > 0


def call(name: str, *arguments: Argument) -> None:
    """A tensor passes as its address, an int as a long, and a float as a double. The count of threads comes last."""
    kinds = tuple(map(type, arguments))
    if function := _typed(name, kinds):
        function(
            *[each.data_ptr() if isinstance(each, Tensor) else each for each in arguments], torch.get_num_threads()
        )


def dense_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


@cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL(str(library_path()))


@cache
def _typed(name: str, kinds: tuple[type, ...]) -> Callable[..., None] | None:
    """Nothing is computed for the planner's tensors, which have no storage."""
    if FakeTensor in kinds:
        return None
    numbers: dict[type, Any] = {int: ctypes.c_long, float: ctypes.c_double}
    signature = ctypes.CFUNCTYPE(None, *(numbers.get(kind, ctypes.c_void_p) for kind in kinds), ctypes.c_long)
    return signature((name, library()))
