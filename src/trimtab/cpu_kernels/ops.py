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


def is_cpu_float32(tensor: Tensor) -> bool:
    return tensor.dtype is torch.float32 and tensor.is_cpu and tensor.numel() > 0


def call_kernel(name: str, *arguments: Argument) -> None:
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


_NO_TERM: tuple[Argument, ...] = (0, None, 0, 1, None, 0, 1)


def matmul(
    a: Tensor, b: Tensor, x: Tensor | None = None, y: Tensor | None = None, *, out: Tensor | None = None
) -> Tensor:
    """a [m, k] @ b [k, n], plus x [m, r] @ y [r, n] if they are given."""
    (m, k), n = a.shape, b.shape[1]
    out = a.new_empty(m, n) if out is None else out
    assert len(b) == k and out.shape == (m, n) and out.is_contiguous()
    call_kernel("product", out, m, n, k, *_matrix(a), *_matrix(b), *_term(x, y, m, n))
    return out


class PackedMatrix:
    """b [k, n], laid out once for many products with few rows."""

    def __init__(self, b: Tensor) -> None:
        self._depth, self._width = b.shape
        self.panels = b.new_empty(self._depth * (self._width + -self._width % library().panel_width()))
        call_kernel("pack_panels", self.panels, *b.shape, *_matrix(b))

    def __call__(self, inputs: Tensor) -> Tensor:
        *leading, depth = inputs.shape
        assert depth == self._depth and inputs.dtype is torch.float32
        out = inputs.new_empty(*leading, self._width)
        call_kernel(
            "packed_product", out, inputs.numel() // depth, self._width, depth, inputs.contiguous(), self.panels
        )
        return out


class LinearFunction(torch.autograd.Function):
    """rows @ weight.T, plus scale · rows @ down.T @ up.T for an adapter."""

    @staticmethod
    def forward(
        context: Any, rows: Tensor, weight: Tensor, up: Tensor | None, down: Tensor | None, scale: float
    ) -> Tensor:
        low = None if down is None else matmul(rows, down.T).mul_(scale)
        context.scale = scale
        context.save_for_backward(rows if any(context.needs_input_grad[1:]) else None, weight, up, down, low)
        return matmul(rows, weight.T, low, None if up is None else up.T)

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight, up, down, low = context.saved_tensors
        to_low = None if up is None else matmul(upstream, up).mul_(context.scale)
        wants_rows, wants_weight, wants_up, wants_down, _ = context.needs_input_grad
        return (
            matmul(upstream, weight, to_low, down) if wants_rows else None,
            matmul(upstream.T, rows) if wants_weight else None,
            matmul(low.T, upstream).T.contiguous() if wants_up else None,
            matmul(to_low.T, rows) if wants_down and to_low is not None else None,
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


def rms_norm(inputs: Tensor, weight: Tensor, offset: float, epsilon: float) -> Tensor:
    """inputs / rms(inputs) · (offset + weight)"""
    inputs = inputs.contiguous()
    output = torch.empty_like(inputs)
    call_kernel("normalize", output, *_norm_operands(inputs, weight), offset, epsilon)
    return output


class RMSNormFunction(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, offset: float, epsilon: float) -> Tensor:
        context.settings = offset, epsilon
        context.save_for_backward(inputs, weight)
        return rms_norm(inputs, weight, offset, epsilon)

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), (offset, epsilon) = context.saved_tensors, context.settings
        to_inputs, to_weight = inputs.new_empty(inputs.shape), None
        operands = _norm_operands(inputs.contiguous(), weight)
        call_kernel("normalize_backward", to_inputs, upstream.contiguous(), *operands, offset, epsilon)
        if context.needs_input_grad[1]:
            to_weight = rms_norm(inputs, torch.ones_like(weight), 0.0, epsilon).mul_(upstream).flatten(0, -2).sum(0)
        return to_inputs, to_weight, None, None


def swiglu(gates: Tensor, ups: Tensor) -> Tensor:
    """silu(gates) · ups, both [rows, width]."""
    output = gates.new_empty(gates.shape)
    call_kernel("gate", output, *_gate_operands(gates, ups))
    return output


class SwiGLUFunction(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, gates: Tensor, ups: Tensor) -> Tensor:
        context.save_for_backward(gates, ups)
        return swiglu(gates, ups)

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:
        to_gates, to_ups = upstream.new_empty(upstream.shape), upstream.new_empty(upstream.shape)
        call_kernel("gate_backward", to_gates, to_ups, upstream.contiguous(), *_gate_operands(*context.saved_tensors))
        return to_gates, to_ups


def sample_from_logits(logits: Tensor, uniforms: Tensor, temperature: float) -> Tensor:
    """As `sampler.draw`, for a temperature above 0 and nothing truncated."""
    assert uniforms.shape == logits.shape[:1] and uniforms.dtype is torch.float64
    outcomes = logits.new_empty(len(logits), 3, dtype=torch.float64)
    call_kernel("draw", outcomes, logits.contiguous(), uniforms.contiguous(), *logits.shape, float(temperature))
    return outcomes


def _norm_operands(inputs: Tensor, weight: Tensor) -> tuple[Argument, ...]:
    width = inputs.shape[-1]
    assert weight.shape == (width,) and weight.dtype is inputs.dtype
    return inputs, weight.contiguous(), inputs.numel() // width, width


def _gate_operands(gates: Tensor, ups: Tensor) -> tuple[Argument, ...]:
    assert gates.ndim == 2 and gates.shape == ups.shape and gates.dtype is ups.dtype
    gates, ups = dense_rows(gates), dense_rows(ups)
    return gates, gates.stride(0), ups, ups.stride(0), *gates.shape
