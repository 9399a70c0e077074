"""The sampling copy of a model on a CPU: projections fused, and weights packed for small batches.

Frozen weights that are exact in bfloat16 are packed in it, with LoRA beside them. Into others, LoRA is merged.
"""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from trimtab.cpu_kernels.attention import ScoreRule
from trimtab.cpu_kernels.ops import KernelStruct, PackedLinear, call_kernel, fits_bfloat16
from trimtab.models.compiled_layers import CompiledLinear, CompiledMLP, CompiledNorm
from trimtab.models.experts import ExpertsLora
from trimtab.models.families import FAMILIES
from trimtab.models.joined_projections import SAME_INPUT
from trimtab.models.kernels import KernelConfig
from trimtab.models.latent_attention import LatentAttention
from trimtab.models.lora import FusedLoraLinear
from trimtab.models.quantization import FourBitLinear
from trimtab.sampler.kv_cache import CompiledDecodeAttention

_LINEAR_TYPES = (nn.Linear, CompiledLinear, Conv1D, FourBitLinear, FusedLoraLinear)
_FAMILY_OF_LAYER = {family.decoder_layer_class: family for family in FAMILIES.values() if family.decoder_layer_class}
"""The families that `FusedDecoderLayer` can run, by layer class name. Each is tested against the stock layer."""


@torch.no_grad()
def make_sampling_copy(module: Any, batch_size: int, kernels: KernelConfig) -> Any:
    """Return a copy of `module` that shares everything with it but the linear layers. `module` is not changed."""
    if type(module) in _LINEAR_TYPES:
        return FusedLinear([module], batch_size, kernels)
    if isinstance(module, ExpertsLora):  # Experts are too large to copy, and each gets too few rows to gain by it.
        adapter = copy.copy(module)
        adapter._modules = module._modules | {"base_layer": make_sampling_copy(module.base_layer, batch_size, kernels)}
        adapter.fixed_factors = module.factors()
        return adapter
    if module is None or isinstance(module, BaseTunerLayer):
        return module
    clone = copy.copy(module)
    clone._modules = dict(module._modules)
    for names in SAME_INPUT:
        layers = [clone._modules.get(name) for name in names]
        if all(type(layer) in _LINEAR_TYPES for layer in layers):
            projections = _FusedProjections(FusedLinear(layers, batch_size, kernels))
            for index, name in enumerate(names):
                del clone._modules[name]
                setattr(clone, name, partial(_FusedProjections.output, projections, index))
    for name, child in clone._modules.items():
        if not (isinstance(module, LatentAttention) and child is module.kv_b_proj):  # A decode step reads its matrix.
            clone._modules[name] = make_sampling_copy(child, batch_size, kernels)
        vars(clone)[name] = clone._modules[name]  # This skips the slow `Module.__getattr__`.
    return _fuse_layer(clone) if kernels.allows("fused_decode_layer") and _is_llama_like(module) else clone


class FusedLinear(nn.Module):
    """One matrix multiplication that gives the outputs of one or more linear layers, concatenated."""

    def __init__(self, layers: Sequence[Any], batch_size: int, kernels: KernelConfig) -> None:
        super().__init__()
        bases = [layer.base_layer if isinstance(layer, FusedLoraLinear) else layer for layer in layers]
        is_narrow = kernels.use_cpu_kernels and all(map(_is_narrow, bases))
        weights, biases = zip(*map(_merged_weight, bases if is_narrow else layers), strict=True)
        self.output_sizes = [len(weight) for weight in weights]
        weight = torch.cat(weights) if len(weights) > 1 else weights[0]
        self.bias = None if biases[0] is None else torch.cat(biases)
        self.packed: Any
        if kernels.use_cpu_kernels:
            lora = _joined_lora(layers, self.output_sizes) if is_narrow else None
            self.packed = PackedLinear(weight.T, lora, narrow=is_narrow)
        else:
            self.packed = _pack_for_onednn(weight, batch_size)

    def forward(self, inputs: Tensor) -> Tensor:
        output = self.packed(inputs)
        return output if self.bias is None else output.add_(self.bias)


class _FusedProjections:
    """Layers that get the same input. The first to be called computes them all, since a call has a high fixed cost."""

    def __init__(self, linear: FusedLinear) -> None:
        self.linear = linear
        self._inputs: Tensor | None = None
        self._unread: dict[int, Tensor] = {}

    def output(self, index: int, inputs: Tensor) -> Tensor:
        if inputs is not self._inputs or index not in self._unread:
            outputs = self.linear.forward(inputs).split_with_sizes(self.linear.output_sizes, -1)
            self._inputs, self._unread = inputs, dict(enumerate(outputs))
        if len(self._unread) == 1:
            self._inputs = None
        return self._unread.pop(index)


class FusedDecoderLayer(nn.Module):
    """A Llama-like decoder layer whose decode step is one call of the C kernel `decode_layer`."""

    def __init__(self, layer: Any, linears: Sequence[FusedLinear]) -> None:
        """`layer` is the stock layer over the fused `linears`. It still runs prefill."""
        super().__init__()
        self._layer = layer
        attention = layer.self_attn
        qkv = linears[0]
        input_norm, mlp_norm, q_norm, k_norm = (None if n is None else n.weight.detach() for n in _norms(layer))
        packed = [field for linear in linears for field in linear.packed.struct.fields]
        self._weights = KernelStruct(input_norm, qkv.bias, q_norm, k_norm, mlp_norm, *packed)  # See decode_layer.c.
        self._index, self._head_dim = attention.layer_idx, attention.head_dim
        self._num_heads, num_kv_heads = (size // self._head_dim for size in qkv.output_sizes[:2])
        self._scratch_width = max(max(sum(linear.output_sizes), linear.packed.rank) for linear in linears)
        epsilon = layer.input_layernorm.constants[1]
        self._arguments = self._weights, self._num_heads, num_kv_heads, self._head_dim, epsilon
        window_owner = attention.config if _FAMILY_OF_LAYER[type(layer).__name__].window_in_config else attention
        self._rule = ScoreRule(getattr(window_owner, "sliding_window", None), attention.scaling, None)

    def forward(self, hidden: Tensor, **inputs: Any) -> Tensor:
        attention = inputs["trimtab_attention"]
        if not isinstance(attention, CompiledDecodeAttention):
            return self._layer(hidden, **inputs)
        step = attention.fused_step
        if step is None or len(step.scratch[0]) < hidden.shape[1] * self._scratch_width:  # LoRA's rank may differ.
            step = attention.fused_step = self._begin_step(hidden, *inputs["position_embeddings"])
        if hidden is not step.hidden:
            step.hidden.copy_(hidden)
        cache = attention.kernel_arguments(self._index, self._rule)
        call_kernel("decode_layer", step.hidden, *step.scratch, *self._arguments, *step.tables, *cache)
        return step.hidden

    def _begin_step(self, hidden: Tensor, cos: Tensor, sin: Tensor) -> "_FusedStep":
        batch_size = hidden.shape[1]
        if not cos.shape == sin.shape == (1, batch_size, self._head_dim):
            raise ValueError(f"The fused decoder layer cannot use rotary tables of shape {tuple(cos.shape)}.")
        scratch = hidden.new_empty(4, batch_size * self._scratch_width).unbind()
        return _FusedStep(hidden.new_empty(hidden.shape), scratch, (cos.contiguous(), sin.contiguous()))


class _FusedStep(NamedTuple):
    """What the fused layers of one decode step share. They update `hidden` in place."""

    hidden: Tensor
    scratch: tuple[Tensor, ...]
    tables: tuple[Tensor, Tensor]


def _fuse_layer(layer: Any) -> nn.Module:
    """Return a `FusedDecoderLayer`, if all the projections have been fused and only q, k and v may have a bias."""
    modules = layer.self_attn.q_proj, layer.self_attn.o_proj, layer.mlp.gate_proj, layer.mlp.down_proj
    linears = [module.args[0].linear if isinstance(module, partial) else module for module in modules]
    num_fused = [len(linear.output_sizes) if isinstance(linear, FusedLinear) else 0 for linear in linears]
    if num_fused == [3, 1, 2, 1] and all(linear.bias is None for linear in linears[1:]):
        return FusedDecoderLayer(layer, linears)
    return layer


def _is_llama_like(layer: Any) -> bool:
    """Return whether the kernel computes this layer. It does not if training has wrapped one of its parts."""
    return (
        type(layer).__name__ in _FAMILY_OF_LAYER
        and isinstance(layer.mlp, CompiledMLP)
        and type(layer.self_attn).__name__.endswith("Attention")
        and all(norm is None or isinstance(norm, CompiledNorm) for norm in _norms(layer))
    )


def _norms(layer: Any) -> list[Any]:
    qk_norms = [getattr(layer.self_attn, name, None) for name in ("q_norm", "k_norm")]
    return [layer.input_layernorm, layer.post_attention_layernorm, *qk_norms]


def _is_narrow(layer: Any) -> bool:
    if isinstance(layer, FourBitLinear) or layer.weight.requires_grad:
        return False
    return fits_bfloat16(_merged_weight(layer)[0])


def _joined_lora(layers: Sequence[Any], output_sizes: Sequence[int]) -> tuple[Tensor, Tensor] | None:
    """Return the layers' A as [inputs, ranks], and their scaled B as a block-diagonal [ranks, outputs]."""
    all_a, all_b = [], []
    for layer, size in zip(layers, output_sizes, strict=True):
        if isinstance(layer, FusedLoraLinear):
            lora_b, lora_a, scale = layer.factors()
            all_a.append(lora_a)
            all_b.append(scale * lora_b)
        else:
            all_b.append(torch.empty(size, 0))
    return (torch.cat(all_a).T, torch.block_diag(*all_b).T) if all_a else None


def _merged_weight(layer: Any) -> tuple[Tensor, Tensor | None]:
    """Return a layer's weight as [outputs, inputs], with any LoRA merged in, and its bias."""
    if isinstance(layer, FusedLoraLinear):
        weight, bias = _merged_weight(layer.base_layer)
        lora_b, lora_a, scale = layer.factors()
        return torch.addmm(weight, lora_b, lora_a, alpha=scale), bias
    if isinstance(layer, FourBitLinear):
        return layer.dequantize(), layer.bias
    return layer.weight.T if isinstance(layer, Conv1D) else layer.weight, layer.bias  # GPT-2 stores the transpose.


def _pack_for_onednn(weight: Tensor, batch_size: int) -> Callable[[Tensor], Tensor]:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), batch_size)
    return lambda inputs: torch.ops.mkldnn._linear_pointwise.default(inputs, packed, None, "none", [], "")
