"""Matmuls in which each group of consecutive rows has a matrix of its own, as the tokens of each expert do.

They run on the compiled CPU kernels, on torch's `grouped_mm`, or else as one matmul per group.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor

from trimtab.cpu_kernels import ops
from trimtab.cpu_kernels.build import library_path
from trimtab.models.kernels import KernelConfig

GROUPED_MM_ALIGNMENT = 8
"""`grouped_mm` needs rows of a multiple of 16 bytes, which is this many bfloat16 numbers."""
_FEW_GROUPS = 4
"""Up to this many, one matmul per group makes no more calls than `grouped_mm`, and needs no temporary result."""


def has_grouped_mm(kernels: KernelConfig, dtype: torch.dtype) -> bool:
    """Return whether to use `grouped_mm`, which needs bfloat16 and the same GPUs as FlashAttention."""
    return kernels.flash and dtype == torch.bfloat16 and kernels.allows("routed_experts")


@dataclass(frozen=True)
class RowGroups:
    """Divides the `num_rows` rows of a matrix into groups, some of which may be empty."""

    ends: Tensor
    """[groups]: the row after each group's last."""
    num_rows: int
    kernels: KernelConfig
    known_ends: list[int] | None = None
    """`ends` on the host, if they have been read already. Reading them waits for a GPU."""

    def matmul(
        self, a: Tensor, b: Tensor, x: Tensor | None = None, y: Tensor | None = None, *, out: Tensor | None = None
    ) -> Tensor:
        """Return a [rows, k] @ b [groups, k, n], plus x [rows, r] @ y [groups, r, n] if they are given."""
        if self._is_compiled(a):
            return ops.grouped_matmul(self.ends, a, b, x, y, out=out)
        if self._fits_grouped_mm(a, b):
            product = torch.nn.functional.grouped_mm(a.contiguous(), b, offs=self.ends.int())
            product = product if out is None else out.copy_(product)
            return product if x is None or y is None else product.add_(self.matmul(x, y))
        out = a.new_empty(len(a), b.shape[-1]) if out is None else out
        for groups, rows in self._spans(1):
            torch.mm(a[rows], b[groups.start], out=out[rows])
            if x is not None and y is not None:
                out[rows].addmm_(x[rows], y[groups.start])
        return out

    def outer(self, a: Tensor, b: Tensor) -> Tensor:
        """Return a [rows, m].T @ b [rows, n] over the rows of each group, as [groups, m, n]."""
        if self._is_compiled(a):
            return ops.grouped_outer(self.ends, a, b)
        if self._fits_grouped_mm(a, b):
            out = torch.nn.functional.grouped_mm(a.contiguous().T, b.contiguous(), offs=self.ends.int())
            is_empty = self.ends.diff(prepend=self.ends.new_zeros(1)) == 0
            return out.masked_fill_(is_empty[:, None, None], 0)  # The kernel need not write an empty group's result.
        out = a.new_zeros(len(self.ends), a.shape[1], b.shape[1])
        for groups, rows in self._spans(1):
            torch.mm(a[rows].T, b[rows], out=out[groups.start])
        return out

    def split(self, size: int) -> Iterator[tuple[slice, slice, "RowGroups"]]:
        """Yield `size` groups at a time: their numbers, their rows and themselves. Those without rows are skipped."""
        ends = self._read_ends()
        for groups, rows in replace(self, known_ends=ends)._spans(size):
            own_ends = [end - rows.start for end in ends[groups]]
            yield groups, rows, RowGroups(self.ends[groups] - rows.start, own_ends[-1], self.kernels, own_ends)

    def _read_ends(self) -> list[int]:
        """The planner's tensors have no values. It gives the first group all the rows, which takes the most memory."""
        if self.known_ends is not None:
            return self.known_ends
        return [self.num_rows] * len(self.ends) if isinstance(self.ends, FakeTensor) else self.ends.tolist()

    def _spans(self, size: int) -> Iterator[tuple[slice, slice]]:
        ends = self._read_ends()
        starts = [0, *ends]
        for first, last in pairwise([*range(0, len(ends), size), len(ends)]):
            if starts[last] > starts[first]:
                yield slice(first, last), slice(starts[first], starts[last])

    def _is_compiled(self, a: Tensor) -> bool:
        """A model on the slow path has these kernels too, so they do not depend on the path `cpu_kernels`."""
        is_allowed = self.kernels.device == "cpu" and self.kernels.allows("routed_experts")
        return is_allowed and ops.is_cpu_float32(a) and library_path() is not None

    def _fits_grouped_mm(self, a: Tensor, b: Tensor) -> bool:
        is_aligned = a.shape[-1] % GROUPED_MM_ALIGNMENT == b.shape[-1] % GROUPED_MM_ALIGNMENT == 0
        is_short_loop = self.known_ends is not None and len(self.known_ends) <= _FEW_GROUPS
        return is_aligned and not is_short_loop and has_grouped_mm(self.kernels, a.dtype)
