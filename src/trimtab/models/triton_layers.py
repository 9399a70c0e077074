"""Runs a decoder's norms, gated MLPs and RoPE on the Triton kernels. It is the GPU's `compiled_layers.py`.

Each only changes its class. It keeps its weights and its name, so checkpoints and adapters are unaffected.
"""

from typing import Any

from torch import Tensor, nn

from trimtab.core.patching import with_mixin
from trimtab.gpu_kernels.layers import (
    TritonGateFunction,
    TritonResidualNormFunction,
    TritonRMSNormFunction,
    TritonRopeFunction,
    gate_with_lora,
)
from trimtab.models.compiled_layers import GATED_MLPS, is_gelu, is_silu, norm_constants
from trimtab.models.families import FAMILIES
from trimtab.models.kernels import KernelConfig
from trimtab.models.rope import redirect_rope

_LLAMA_LIKE = {family.decoder_layer_class for family in FAMILIES.values()}


class TritonNorm(nn.Module):
    """A mixin that gives a family's RMSNorm class the Triton kernel."""

    constants: tuple[float, float]
    """The offset that is added to the weight, and epsilon."""

    def forward(self, inputs: Tensor) -> Tensor:
        weight = getattr(self, "weight", None)
        if inputs.ndim < 2 or not inputs.numel() or (weight is not None and weight.dtype != inputs.dtype):
            return super().forward(inputs)
        return TritonRMSNormFunction.apply(inputs, weight, *self.constants)


class TritonDecoderLayer(nn.Module):
    """A mixin for a Llama-like decoder layer, whose residual additions become part of its norms' kernels."""

    def forward(self: Any, hidden_states: Tensor, **options: Any) -> Tensor:
        first, second = self.input_layernorm, self.post_attention_layernorm
        normalized, residual = TritonResidualNormFunction.apply(hidden_states, first.weight, None, *first.constants)
        attended, _ = self.self_attn(hidden_states=normalized, **options)
        normalized, residual = TritonResidualNormFunction.apply(attended, second.weight, residual, *second.constants)
        return residual + self.mlp(normalized)


class TritonMLP(nn.Module):
    """A mixin that gives a family's gated MLP class the Triton kernel."""

    def forward(self: Any, inputs: Tensor) -> Tensor:
        flat, gelu = inputs.flatten(0, -2), is_gelu(self.act_fn)
        joined = getattr(self.gate_proj, "joined", None)
        if joined is None or not joined.is_joined:
            activated = TritonGateFunction.apply(self.gate_proj(flat), self.up_proj(flat), gelu)
        elif joined.is_sampling:
            activated = gate_with_lora(*joined.project_without_lora_b(flat), is_gelu=gelu)
        else:
            activated = TritonGateFunction.apply(joined.project(flat), None, gelu)
        return self.down_proj(activated).unflatten(0, inputs.shape[:-1])


def use_triton_layers(decoder: Any, kernels: KernelConfig) -> None:
    """Put each kind of the decoder's layers on its Triton kernel, unless that path is off."""
    for module in decoder.modules():
        stock: Any = type(module)
        if kernels.uses_triton("triton_norms") and (constants := norm_constants(module)):
            module.constants = constants
            module.__class__ = with_mixin(TritonNorm, stock)
        is_gated = stock.__name__ in GATED_MLPS and (is_silu(module.act_fn) or is_gelu(module.act_fn))
        if kernels.uses_triton("triton_activations") and is_gated:
            module.__class__ = with_mixin(TritonMLP, stock)
    for layer in getattr(decoder, "layers", ()):
        # A norm that peft has wrapped, to train it, is not a `TritonNorm`.
        if type(layer).__name__ in _LLAMA_LIKE and all(
            isinstance(norm, TritonNorm) for norm in (layer.input_layernorm, layer.post_attention_layernorm)
        ):
            layer.__class__ = with_mixin(TritonDecoderLayer, type(layer))
    if kernels.uses_triton("triton_rope"):
        redirect_rope(decoder, TritonRopeFunction.apply)
