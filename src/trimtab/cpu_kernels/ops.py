"""Calls the compiled kernels, and wraps those for matmul, RMSNorm, SwiGLU and sampling as functions of tensors.

torch allocates every result, so the planner counts them as it counts any other tensor. The C code checks nothing, so
each wrapper asserts the shapes and dtypes that it relies on.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor

from trimtab.cpu_kernels.build import library_path

Argument = Tensor | int | float | None

_NO_SECOND_PRODUCT: tuple[Argument, ...] = (0, None, 0, 1, None, 0, 1)


def is_cpu_float32(tensor: Tensor) -> bool:
    """Whether the kernels can take this tensor, which must also not be empty."""
    return tensor.dtype is torch.float32 and tensor.is_cpu and tensor.numel() > 0


def call_kernel(name: str, *arguments: Argument) -> None:
    """Call a C function. A tensor passes as a pointer, an int as a long and a float as a double; then come threads."""
    if function := _bind(name, tuple(map(type, arguments))):
        function(*[arg.data_ptr() if isinstance(arg, Tensor) else arg for arg in arguments], torch.get_num_threads())


def with_unit_stride(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


@cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL(str(library_path()))


@cache
def _bind(name: str, types: tuple[type, ...]) -> Callable[..., None] | None:
    """Return the C function for arguments of these types, or None for the planner's tensors, which have no storage."""
    if FakeTensor in types:
        return None
    scalars: dict[type, Any] = {int: ctypes.c_long, float: ctypes.c_double}
    signature = ctypes.CFUNCTYPE(None, *(scalars.get(cls, ctypes.c_void_p) for cls in types), ctypes.c_long)
    return signature((name, library()))


def matmul(
    a: Tensor, b: Tensor, x: Tensor | None = None, y: Tensor | None = None, *, out: Tensor | None = None
) -> Tensor:
    """Return a [m, k] @ b [k, n], plus x [m, r] @ y [r, n] if they are given. Both products take one pass."""
    (m, k), n = a.shape, b.shape[1]
    out = a.new_empty(m, n) if out is None else out
    assert len(b) == k and out.shape == (m, n) and out.is_contiguous()
    second = _NO_SECOND_PRODUCT
    if x is not None and y is not None:
        assert (*x.shape, y.shape[1]) == (m, len(y), n)
        second = len(y), *_matrix_arguments(x), *_matrix_arguments(y)
    call_kernel("matmul", out, m, n, k, *_matrix_arguments(a), *_matrix_arguments(b), *second)
    return out


def grouped_matmul(
    ends: Tensor, a: Tensor, b: Tensor, x: Tensor | None = None, y: Tensor | None = None, *, out: Tensor | None = None
) -> Tensor:
    """Like `matmul`, with b [groups, k, n] and y [groups, r, n]. The rows of group g end before row `ends[g]`."""
    (m, k), n = a.shape, b.shape[2]
    out = a.new_empty(m, n) if out is None else out
    assert b.shape[:2] == (len(ends), k) and ends.dtype is torch.int64 and out.shape == (m, n) and out.is_contiguous()
    second: tuple[Argument, ...] = 0, None, None, 0, 0, 1
    if x is not None and y is not None:
        assert len(x) == m and y.shape == (len(ends), x.shape[1], n) and x.dtype is torch.float32
        second = x.shape[1], x.contiguous(), *_matrix_arguments(y)
    call_kernel("grouped_matmul", out, ends, len(ends), n, k, a.contiguous(), *_matrix_arguments(b), *second)
    return out


def grouped_outer(ends: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Return a [rows, m].T @ b [rows, n] over the rows of each group, as [groups, m, n]."""
    assert len(a) == len(b) and a.dtype is b.dtype is torch.float32 and ends.dtype is torch.int64
    out = a.new_empty(len(ends), a.shape[1], b.shape[1])
    call_kernel("grouped_outer", out, ends, *out.shape, a.contiguous(), b.contiguous())
    return out


class PackedMatrix:
    """A matrix b [k, n] that is packed once, for the many small matmuls of decoding. A call returns `inputs @ b`."""

    def __init__(self, b: Tensor) -> None:
        self._k, self._n = b.shape
        self.panels = b.new_empty(self._k * (self._n + -self._n % library().panel_width()))
        call_kernel("pack_panels", self.panels, *b.shape, *_matrix_arguments(b))

    def __call__(self, inputs: Tensor) -> Tensor:
        *leading, k = inputs.shape
        assert k == self._k and inputs.dtype is torch.float32
        out = inputs.new_empty(*leading, self._n)
        call_kernel("packed_matmul", out, inputs.numel() // k, self._n, k, inputs.contiguous(), self.panels)
        return out


class LinearFunction(torch.autograd.Function):
    """Computes x [tokens, in] @ weight.T, plus scale · x @ A.T @ B.T if there is a LoRA adapter."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, lora_b: Tensor | None, lora_a: Tensor | None, scale: float) -> Any:
        low_rank = None if lora_a is None else matmul(x, lora_a.T).mul_(scale)
        ctx.scale = scale
        ctx.save_for_backward(x if any(ctx.needs_input_grad[1:]) else None, weight, lora_b, lora_a, low_rank)
        return matmul(x, weight.T, low_rank, None if lora_b is None else lora_b.T)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, lora_b, lora_a, low_rank = ctx.saved_tensors
        grad_low_rank = None if lora_b is None else matmul(grad_output, lora_b).mul_(ctx.scale)
        needs_x, needs_weight, needs_b, needs_a, _ = ctx.needs_input_grad
        return (
            matmul(grad_output, weight, grad_low_rank, lora_a) if needs_x else None,
            matmul(grad_output.T, x) if needs_weight else None,
            matmul(low_rank.T, grad_output).T.contiguous() if needs_b else None,
            matmul(grad_low_rank.T, x) if needs_a and grad_low_rank is not None else None,
            None,
        )


def _matrix_arguments(tensor: Tensor) -> tuple[Argument, ...]:
    assert tensor.dtype is torch.float32 and tensor.is_cpu
    tensor = tensor if 1 in tensor.stride()[-2:] else tensor.clone(memory_format=torch.contiguous_format)
    return tensor, *tensor.stride()


def rms_norm(x: Tensor, weight: Tensor, offset: float, epsilon: float) -> Tensor:
    """Return x / sqrt(mean(x²) + epsilon) · (offset + weight), for x [..., width] and weight [width]."""
    x = x.contiguous()
    output = torch.empty_like(x)
    call_kernel("rms_norm", output, *_norm_arguments(x, weight), offset, epsilon)
    return output


class RMSNormFunction(torch.autograd.Function):
    """Computes `rms_norm`, and saves only its inputs for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, offset: float, epsilon: float) -> Tensor:
        ctx.offset, ctx.epsilon = offset, epsilon
        ctx.save_for_backward(x, weight)
        return rms_norm(x, weight, offset, epsilon)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        grad_x, grad_weight = x.new_empty(x.shape), None
        arguments = _norm_arguments(x.contiguous(), weight)
        call_kernel("rms_norm_backward", grad_x, grad_output.contiguous(), *arguments, ctx.offset, ctx.epsilon)
        if ctx.needs_input_grad[1]:
            grad_weight = rms_norm(x, torch.ones_like(weight), 0.0, ctx.epsilon).mul_(grad_output).flatten(0, -2).sum(0)
        return grad_x, grad_weight, None, None


def _norm_arguments(x: Tensor, weight: Tensor) -> tuple[Argument, ...]:
    width = x.shape[-1]
    assert weight.shape == (width,) and weight.dtype is x.dtype
    return x, weight.contiguous(), x.numel() // width, width


class SwiGLUFunction(torch.autograd.Function):
    """Computes silu(gate) · up, both [tokens, width], and saves only its inputs for the backward pass."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        output = gate.new_empty(gate.shape)
        call_kernel("swiglu", output, *_swiglu_arguments(gate, up))
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor]:
        grad_gate, grad_up = grad_output.new_empty(grad_output.shape), grad_output.new_empty(grad_output.shape)
        arguments = _swiglu_arguments(*ctx.saved_tensors)
        call_kernel("swiglu_backward", grad_gate, grad_up, grad_output.contiguous(), *arguments)
        return grad_gate, grad_up


def _swiglu_arguments(gate: Tensor, up: Tensor) -> tuple[Argument, ...]:
    assert gate.ndim == 2 and gate.shape == up.shape and gate.dtype is up.dtype
    gate, up = with_unit_stride(gate), with_unit_stride(up)
    return gate, gate.stride(0), up, up.stride(0), *gate.shape


def sample_from_logits(logits: Tensor, uniforms: Tensor, temperature: float) -> Tensor:
    """Sample by inverse CDF from `logits` [batch, vocab], at a temperature above 0 and without top-k, top-p or min-p.

    `uniforms` is [batch]. The result is [batch, 3]: the token, its log-probability and the distribution's entropy.
    """
    assert uniforms.shape == logits.shape[:1] and uniforms.dtype is torch.float64
    samples = logits.new_empty(len(logits), 3, dtype=torch.float64)
    call_kernel("sample", samples, logits.contiguous(), uniforms.contiguous(), *logits.shape, float(temperature))
    return samples
