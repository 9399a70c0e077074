"""RMSNorm, RoPE and gated activations on Triton kernels, with their backward passes.

They read strided inputs in place, so the slices of a joined projection are never copied.
"""

from typing import Any

import torch
from torch import Tensor

from trimtab.cpu_kernels.ops import with_unit_stride
from trimtab.gpu_kernels.launch import block_size, launch_kernel, num_blocks

_ELEMENTS_PER_PROGRAM = 2048


class TritonRMSNormFunction(torch.autograd.Function):
    """Computes x / sqrt(mean(x²) + epsilon) · (offset + weight), and saves only its inputs for the backward pass.

    torch's fused `rms_norm` has no offset, and in 16 bits Gemma's 1 + weight cannot be formed beforehand.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, offset: float, epsilon: float) -> Tensor:
        ctx.constants = offset, epsilon
        ctx.save_for_backward(x, weight)
        return _rms_norm(x, weight, offset, epsilon)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        return *_rms_norm_gradients(ctx, grad_output, None), None, None


class TritonResidualNormFunction(torch.autograd.Function):
    """Returns RMSNorm of x + residual, and that sum. Without a `residual`, the sum is x itself.

    A pre-norm layer uses both results, and the kernel also adds up their two gradients.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, residual: Tensor | None, offset: float, epsilon: float
    ) -> tuple[Tensor, Tensor]:
        if residual is None:
            normalized, total = _rms_norm(x, weight, offset, epsilon), x
        else:
            total = x.new_empty(x.shape)
            normalized = _rms_norm(x, weight, offset, epsilon, addend=residual.contiguous(), sums=total)
        ctx.constants = offset, epsilon
        ctx.save_for_backward(total, weight)
        return normalized, total

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor, grad_total: Tensor) -> tuple[Tensor | None, ...]:
        grad_x, grad_weight = _rms_norm_gradients(ctx, grad_output, grad_total.contiguous())
        return grad_x, grad_weight, grad_x if ctx.needs_input_grad[2] else None, None, None


def _rms_norm_gradients(ctx: Any, grad_output: Tensor, addend: Tensor | None) -> tuple[Tensor, Tensor | None]:
    (x, weight), grad_weight = ctx.saved_tensors, None
    if ctx.needs_input_grad[1]:
        grad_weight = _rms_norm(x, None, *ctx.constants).mul_(grad_output).flatten(0, -2).sum(0)
    offset, epsilon = ctx.constants
    return _rms_norm(x, weight, offset, epsilon, grad_output.contiguous(), addend), grad_weight


def _rms_norm(
    x: Tensor,
    weight: Tensor | None,
    offset: float,
    epsilon: float,
    grad_output: Tensor | None = None,
    addend: Tensor | None = None,
    sums: Tensor | None = None,
) -> Tensor:
    inner, width = x.shape[-2:]
    rows, out = with_unit_stride(x.reshape(-1, inner, width)), x.new_empty(x.shape)
    num_rows, block_width = len(rows) * inner, block_size(width)
    block_rows = max(1, _ELEMENTS_PER_PROGRAM // block_width)
    launch_kernel(
        "layers.rms_norm",
        (num_blocks(num_rows, block_rows),),
        *(out, rows, weight, grad_output, addend, sums, num_rows, inner, *rows.stride()[:2], offset, epsilon),
        WIDTH=width,
        BLOCK_ROWS=block_rows,
        BLOCK_WIDTH=block_width,
        num_warps=4 if block_width <= _ELEMENTS_PER_PROGRAM else 8,
    )
    return out


class TritonRopeFunction(torch.autograd.Function):
    """Applies RoPE to a query, and to a key if there is one, each of [tokens, heads, head_dim].

    `cos` and `sin` are [tokens, half]. Feature i is paired with feature i + half, and those from 2 · half on are kept.
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor | None, cos: Tensor, sin: Tensor) -> tuple[Tensor, Any]:
        ctx.save_for_backward(cos, sin)
        return _rope(query, key, cos, sin, 1.0)

    @staticmethod
    def backward(ctx: Any, grad_query: Tensor, grad_key: Tensor | None) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return *_rope(grad_query, grad_key, cos, sin, -1.0), None, None


def _rope(query: Tensor, key: Tensor | None, cos: Tensor, sin: Tensor, direction: float) -> tuple[Tensor, Any]:
    (tokens, heads, head_dim), half = query.shape, cos.shape[1]
    assert cos.shape == sin.shape == (tokens, half) and 2 * half <= head_dim
    if cos.stride() != sin.stride() or cos.stride(1) != 1:
        cos, sin = cos.contiguous(), sin.contiguous()

    def arguments(x: Tensor | None) -> tuple[Any, ...]:
        if x is None:
            return None, None, 0, 0
        x = with_unit_stride(x)
        return x.new_empty(x.shape), x, *x.stride()[:2]

    of_query, of_key = arguments(query), arguments(key)
    launch_kernel(
        "layers.rope",
        (tokens,),
        *(*of_query, *of_key, cos, sin, cos.stride(0), direction),
        HEADS=heads,
        KV_HEADS=0 if key is None else key.shape[1],
        DIM=head_dim,
        HALF=half,
        BLOCK_HEADS=min(block_size(heads), max(1, _ELEMENTS_PER_PROGRAM // block_size(head_dim))),
        BLOCK_DIM=block_size(head_dim),
    )
    return of_query[0], of_key[0]


class TritonGateFunction(torch.autograd.Function):
    """Computes SwiGLU, or GeGLU with GELU's tanh form, and saves only its inputs for the backward pass.

    `gate` and `up` are [tokens, width]. Without `up`, the first holds both side by side, and so does its gradient.
    """

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor | None, is_gelu: bool) -> Tensor:
        ctx.is_gelu = is_gelu
        ctx.save_for_backward(gate, up)
        return _gate(gate, up, None, is_gelu)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        grads = _gate(gate, up, grad_output.contiguous(), ctx.is_gelu)
        return (grads, None, None) if up is None else (*grads.chunk(2, dim=1), None)


def _gate(gate: Tensor, up: Tensor | None, grad_output: Tensor | None, is_gelu: bool) -> Tensor:
    gate, up = map(with_unit_stride, gate.chunk(2, dim=1) if up is None else (gate, up))
    tokens, width = gate.shape
    out = gate.new_empty(tokens, width if grad_output is None else 2 * width)
    launch_kernel(
        "layers.gate",
        (tokens, num_blocks(width, 1024)),
        *(out, gate, gate.stride(0), up, up.stride(0), grad_output),
        WIDTH=width,
        IS_GELU=is_gelu,
        BLOCK=1024,
    )
    return out


def gate_with_lora(projected: Tensor, lora_b: Tensor, *, is_gelu: bool) -> Tensor:
    """Like `TritonGateFunction` without a gradient, on projections that still lack their LoRA update.

    `projected` [tokens, 2 · width + rank] holds gate, up and LoRA's first product. `lora_b` is [2 · width, rank].
    """
    tokens, width, rank = len(projected), len(lora_b) // 2, lora_b.shape[1]
    assert projected.shape[1] == 2 * width + rank and projected.is_contiguous() and lora_b.is_contiguous()
    out = projected.new_empty(tokens, width)
    launch_kernel(
        "layers.lora_gate",
        (num_blocks(tokens, 32), num_blocks(width, 64)),
        *(out, projected, lora_b, tokens),
        WIDTH=width,
        RANK=rank,
        IS_GELU=is_gelu,
        BLOCK_ROWS=32,
        BLOCK=64,
    )
    return out
