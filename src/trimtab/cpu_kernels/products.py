"""Matrix products. One pass takes a weight and its LoRA update together."""

from typing import Any

import torch
from torch import Tensor

from trimtab.cpu_kernels.calling import Argument, call, library

_NO_TERM: tuple[Argument, ...] = (0, None, 0, 1, None, 0, 1)


def product(
    a: Tensor, b: Tensor, x: Tensor | None = None, y: Tensor | None = None, *, out: Tensor | None = None
) -> Tensor:
    """a [m, k] @ b [k, n], plus x [m, r] @ y [r, n] if they are given."""
    (m, k), n = a.shape, b.shape[1]
    out = a.new_empty(m, n) if out is None else out
    assert len(b) == k and out.shape == (m, n) and out.is_contiguous()
    call("product", out, m, n, k, *_matrix(a), *_matrix(b), *_term(x, y, m, n))
    return out


class Packed:
    """b [k, n], laid out once for many products with few rows."""

    def __init__(self, b: Tensor) -> None:
        self._depth, self._width = b.shape
        self.panels = b.new_empty(self._depth * (self._width + -self._width % library().panel_width()))
        call("pack_panels", self.panels, *b.shape, *_matrix(b))

    def __call__(self, inputs: Tensor) -> Tensor:
        *leading, depth = inputs.shape
        assert depth == self._depth and inputs.dtype is torch.float32
        out = inputs.new_empty(*leading, self._width)
        call("packed_product", out, inputs.numel() // depth, self._width, depth, inputs.contiguous(), self.panels)
        return out


class Linear(torch.autograd.Function):
    """rows @ weight.T, plus scale · rows @ down.T @ up.T for an adapter."""

    @staticmethod
    def forward(
        context: Any, rows: Tensor, weight: Tensor, up: Tensor | None, down: Tensor | None, scale: float
    ) -> Tensor:
        low = None if down is None else product(rows, down.T).mul_(scale)
        context.scale = scale
        context.save_for_backward(rows if any(context.needs_input_grad[1:]) else None, weight, up, down, low)
        return product(rows, weight.T, low, None if up is None else up.T)

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight, up, down, low = context.saved_tensors
        to_low = None if up is None else product(upstream, up).mul_(context.scale)
        wants_rows, wants_weight, wants_up, wants_down, _ = context.needs_input_grad
        return (
            product(upstream, weight, to_low, down) if wants_rows else None,
            product(upstream.T, rows) if wants_weight else None,
            product(low.T, upstream).T.contiguous() if wants_up else None,
            product(to_low.T, rows) if wants_down and to_low is not None else None,
            None,
        )


def _matrix(tensor: Tensor) -> tuple[Argument, ...]:
    assert tensor.dtype is torch.float32 and tensor.is_cpu
    tensor = tensor if 1 in tensor.stride() else tensor.clone(memory_format=torch.contiguous_format)
    return tensor, *tensor.stride()


def _term(x: Tensor | None, y: Tensor | None, m: int, n: int) -> tuple[Argument, ...]:
    if x is None or y is None:
        return _NO_TERM
    assert (*x.shape, y.shape[1]) == (m, len(y), n)
    return len(y), *_matrix(x), *_matrix(y)
