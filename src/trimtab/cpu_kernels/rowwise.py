"""RMSNorm, SwiGLU and the draw of a token. For the backward pass the first two keep only their inputs."""

from typing import Any

import torch
from torch import Tensor

from trimtab.cpu_kernels.calling import Argument, call, dense_rows


def normalized(inputs: Tensor, weight: Tensor, offset: float, epsilon: float) -> Tensor:
    """inputs / rms(inputs) · (offset + weight)"""
    inputs = inputs.contiguous()
    output = torch.empty_like(inputs)
    call("normalize", output, *_norm_operands(inputs, weight), offset, epsilon)
    return output


class Norm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, offset: float, epsilon: float) -> Tensor:
        context.settings = offset, epsilon
        context.save_for_backward(inputs, weight)
        return normalized(inputs, weight, offset, epsilon)

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), (offset, epsilon) = context.saved_tensors, context.settings
        to_inputs, to_weight = inputs.new_empty(inputs.shape), None
        operands = _norm_operands(inputs.contiguous(), weight)
        call("normalize_backward", to_inputs, upstream.contiguous(), *operands, offset, epsilon)
        if context.needs_input_grad[1]:
            to_weight = normalized(inputs, torch.ones_like(weight), 0.0, epsilon).mul_(upstream).flatten(0, -2).sum(0)
        return to_inputs, to_weight, None, None


def gated(gates: Tensor, ups: Tensor) -> Tensor:
    """silu(gates) · ups, both [rows, width]."""
    output = gates.new_empty(gates.shape)
    call("gate", output, *_gate_operands(gates, ups))
    return output


class Gate(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, gates: Tensor, ups: Tensor) -> Tensor:
        context.save_for_backward(gates, ups)
        return gated(gates, ups)

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:
        to_gates, to_ups = upstream.new_empty(upstream.shape), upstream.new_empty(upstream.shape)
        call("gate_backward", to_gates, to_ups, upstream.contiguous(), *_gate_operands(*context.saved_tensors))
        return to_gates, to_ups


def drawn(logits: Tensor, uniforms: Tensor, temperature: float) -> Tensor:
    """As `sampler.draw`, for a temperature above 0 and nothing truncated."""
    assert uniforms.shape == logits.shape[:1] and uniforms.dtype is torch.float64
    outcomes = logits.new_empty(len(logits), 3, dtype=torch.float64)
    call("draw", outcomes, logits.contiguous(), uniforms.contiguous(), *logits.shape, float(temperature))
    return outcomes


def _norm_operands(inputs: Tensor, weight: Tensor) -> tuple[Argument, ...]:
    width = inputs.shape[-1]
    assert weight.shape == (width,) and weight.dtype is inputs.dtype
    return inputs, weight.contiguous(), inputs.numel() // width, width


def _gate_operands(gates: Tensor, ups: Tensor) -> tuple[Argument, ...]:
    assert gates.ndim == 2 and gates.shape == ups.shape and gates.dtype is ups.dtype
    gates, ups = dense_rows(gates), dense_rows(ups)
    return gates, gates.stride(0), ups, ups.stride(0), *gates.shape
