"""Calls the compiled kernels, and wraps those for matmul, the layers and sampling as functions of tensors.

Every result is allocated here and not in C, so the planner counts it like any other tensor. The C code checks nothing,
so each wrapper asserts the shapes and dtypes that it relies on.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor

from trimtab.cpu_kernels.allocation import new_result
from trimtab.cpu_kernels.build import library_path


class KernelStruct:
    """A C struct of longs and pointers, which a kernel takes by address. It keeps the tensors alive."""

    def __init__(self, *fields: Tensor | int | None) -> None:
        self.fields = fields
        self._words = (ctypes.c_int64 * len(fields))(*(_as_word(field) for field in fields))

    def data_ptr(self) -> int:
        return ctypes.addressof(self._words)


def _as_word(field: Tensor | int | None) -> int:
    return field.data_ptr() if isinstance(field, Tensor) else field or 0


Argument = Tensor | KernelStruct | int | float | None

_BY_ADDRESS = (Tensor, KernelStruct)
_NO_SECOND_PRODUCT: tuple[Argument, ...] = (0, None, 0, 1, None, 0, 1)


def is_cpu_float32(tensor: Tensor) -> bool:
    """Whether the kernels can take this tensor, which must also not be empty."""
    return tensor.dtype is torch.float32 and tensor.is_cpu and tensor.numel() > 0


def call_kernel(name: str, *arguments: Argument) -> None:
    """Call a C function. A tensor passes as a pointer, an int as a long and a float as a double; then come threads."""
    if function := _bind(name, tuple(map(type, arguments))):
        function(
            *[arg.data_ptr() if isinstance(arg, _BY_ADDRESS) else arg for arg in arguments], torch.get_num_threads()
        )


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
    out = new_result(a, (m, n)) if out is None else out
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
    out = new_result(a, (m, n)) if out is None else out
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
    out = new_result(a, (len(ends), a.shape[1], b.shape[1]))
    call_kernel("grouped_outer", out, ends, *out.shape, a.contiguous(), b.contiguous())
    return out


class PackedLinear:
    """A matrix b [k, n] that is packed once, for the many small matmuls of decoding. A call returns `inputs @ b`.

    With `lora`, which is a pair [k, rank] and [rank, n], their product is added to b. With `narrow`, b is packed in
    bfloat16, for which `fits_bfloat16` must hold.
    """

    def __init__(self, b: Tensor, lora: tuple[Tensor, Tensor] | None = None, *, narrow: bool = False) -> None:
        (self._k, self._n), self.rank = b.shape, len(lora[1]) if lora else 0
        assert lora is None or (len(lora[0]), lora[0].shape[1], lora[1].shape[1]) == (self._k, self.rank, self._n)
        factors = map(_pack, lora) if lora else (None, None)
        self.struct = KernelStruct(self._k, self._n, self.rank, int(narrow), _pack(b, narrow), *factors)

    def __call__(self, inputs: Tensor) -> Tensor:
        *leading, k = inputs.shape
        assert k == self._k and inputs.dtype is torch.float32
        out, rows = new_result(inputs, (*leading, self._n)), inputs.numel() // k
        call_kernel("packed_linear", out, inputs.new_empty(rows, self.rank), rows, inputs.contiguous(), self.struct)
        return out


def fits_bfloat16(weight: Tensor) -> bool:
    """Whether a weight [outputs, inputs] can be packed in bfloat16, as two inputs to a word, without any rounding."""
    assert weight.dtype is torch.float32
    result = torch.zeros(1, dtype=torch.int64)
    in_memory_order = weight.T if weight.T.is_contiguous() else weight.contiguous()
    call_kernel("fits_bfloat16", result, in_memory_order, weight.numel())
    return weight.shape[1] % 2 == 0 and bool(result)


def _pack(b: Tensor, narrow: bool = False) -> Tensor:
    k, n = b.shape
    panels = new_result(b, [k * (n + -n % library().panel_width()) // (2 if narrow else 1)])
    call_kernel("pack_panels", panels, k, n, *_matrix_arguments(b), int(narrow))
    return panels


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
    output = new_result(x, x.shape)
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
        grad_x, grad_weight = new_result(x, x.shape), None
        arguments = _norm_arguments(x.contiguous(), weight)
        call_kernel("rms_norm_backward", grad_x, grad_output.contiguous(), *arguments, ctx.offset, ctx.epsilon)
        if ctx.needs_input_grad[1]:
            grad_weight = rms_norm(x, torch.ones_like(weight), 0.0, ctx.epsilon).mul_(grad_output).flatten(0, -2).sum(0)
        return grad_x, grad_weight, None, None


def _norm_arguments(x: Tensor, weight: Tensor) -> tuple[Argument, ...]:
    width = x.shape[-1]
    assert weight.shape == (width,) and weight.dtype is x.dtype
    return x, weight.contiguous(), x.numel() // width, width


class RopeFunction(torch.autograd.Function):
    """Applies RoPE to x [tokens, heads, head_dim], with `cos` and `sin` of [tokens, half].

    Feature i is paired with feature i + half, and those from 2 · half on are kept.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotate(x, cos, sin, 1.0)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotate(grad_output, cos, sin, -1.0), None, None


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, direction: float) -> Tensor:
    half = cos.shape[1]
    assert cos.shape == sin.shape == (len(x), half) and 2 * half <= x.shape[2] and x.dtype is cos.dtype is sin.dtype
    if cos.stride() != sin.stride() or cos.stride(1) != 1:
        cos, sin = cos.contiguous(), sin.contiguous()
    x, output = with_unit_stride(x), new_result(x, x.shape)
    call_kernel("rope", output, x, *x.stride()[:2], cos, sin, cos.stride(0), *x.shape, half, direction)
    return output


class SwiGLUFunction(torch.autograd.Function):
    """Computes silu(gate) · up, both [tokens, width], and saves only its inputs for the backward pass."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        output = new_result(gate, gate.shape)
        call_kernel("swiglu", output, *_swiglu_arguments(gate, up))
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor]:
        grad_gate, grad_up = new_result(grad_output, grad_output.shape), new_result(grad_output, grad_output.shape)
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
