"""Allocates the kernels' results so that the heap does not fragment.

torch asks glibc for aligned memory, and glibc then looks for a gap that is larger than the request. So a tensor never
takes the place of a freed one of the same size. The heap outgrows the live tensors, has to be trimmed, and faults its
pages in again, which costs a tenth of the learning time. Plain `malloc` reuses such gaps, and is aligned here by hand.
"""

import ctypes
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_MIN_NUMEL = 2**15
_ALIGNMENT = 64

_uninitialized_bytearray = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t)(
    ("PyByteArray_FromStringAndSize", ctypes.pythonapi)
)
"""`np.empty` would ask for huge pages, which make resident memory unpredictable."""


def new_result(like: Tensor, shape: Sequence[int]) -> Tensor:
    """Return an uninitialized float32 tensor. Under the planner's tracer, torch allocates it, so that it is counted."""
    numel = math.prod(shape)
    if numel < _MIN_NUMEL or torch._C._len_torch_dispatch_stack():
        return like.new_empty(shape, dtype=torch.float32)
    buffer = _uninitialized_bytearray(None, 4 * numel + _ALIGNMENT)
    offset = -ctypes.addressof(ctypes.c_char.from_buffer(buffer)) % _ALIGNMENT
    return torch.from_numpy(np.ndarray(shape, np.float32, buffer, offset))
