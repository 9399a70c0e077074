"""A copy of a model for sampling on a CPU: LoRA folded in, and weights laid out for products with few rows."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from trimtab.cpu_kernels.attention import kv_cache_arguments
from trimtab.cpu_kernels.ops import PackedMatrix, call_kernel
from trimtab.models.compiled_layers import CompiledLinear, CompiledMLP, CompiledNorm
from trimtab.models.families import FAMILIES
from trimtab.models.kernels import KernelConfig
from trimtab.models.lora import FusedLoraLinear
from trimtab.models.quantization import FourBitLinear
from trimtab.sampler.kv_cache import CompiledDecodeAttention

_SAME_INPUT = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


class FusedLinear(nn.Module):
    def __init__(self, layers: Sequence[Any], rows: int, kernels: KernelConfig) -> None:
        """One product that gives the outputs of all the layers, side by side."""
        super().__init__()
        weights, biases = zip(*map(_merged_weight, layers), strict=True)
        self.widths = [len(weight) for weight in weights]
        weight = torch.cat(weights) if len(weights) > 1 else weights[0]
        self.bias = None if biases[0] is None else torch.cat(biases)
        self.packed: Any = PackedMatrix(weight.T) if kernels.use_cpu_kernels else _by_onednn(weight, rows)

    def forward(self, inputs: Tensor) -> Tensor:
        output = self.packed(inputs)
        return output if self.bias is None else output.add_(self.bias)


def _by_onednn(weight: Tensor, rows: int) -> Callable[[Tensor], Tensor]:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), rows)
    return lambda inputs: torch.ops.mkldnn._linear_pointwise.default(inputs, packed, None, "none", [], "")


class _Joined:
    """Layers that are given the same input. The first to be called computes for all: a call has a high fixed cost."""

    def __init__(self, layers: Sequence[Any], rows: int, kernels: KernelConfig) -> None:
        self.linear = FusedLinear(layers, rows, kernels)
        self._inputs: Tensor | None = None
        self._unclaimed: dict[int, Tensor] = {}

    def output(self, number: int, inputs: Tensor) -> Tensor:
        if inputs is not self._inputs or number not in self._unclaimed:
            outputs = self.linear.forward(inputs).split_with_sizes(self.linear.widths, -1)
            self._inputs, self._unclaimed = inputs, dict(enumerate(outputs))
        if len(self._unclaimed) == 1:
            self._inputs = None
        return self._unclaimed.pop(number)


@torch.no_grad()
def make_sampling_copy(module: Any, rows: int, kernels: KernelConfig) -> Any:
    """Shares everything but the linear layers with `module`, which is left untouched."""
    if _can_pack(module):
        return FusedLinear([module], rows, kernels)
    if module is None or isinstance(module, BaseTunerLayer):
        return module
    twin = copy.copy(module)
    twin._modules = dict(module._modules)
    for names in _SAME_INPUT:
        layers = [twin._modules.get(name) for name in names]
        if all(map(_can_pack, layers)):
            joined = _Joined(layers, rows, kernels)
            for number, name in enumerate(names):
                del twin._modules[name]
                setattr(twin, name, partial(_Joined.output, joined, number))
    for name, child in twin._modules.items():
        twin._modules[name] = make_sampling_copy(child, rows, kernels)
        vars(twin)[name] = twin._modules[name]  # Found without going through Module.__getattr__.
    return _in_one_call(twin) if kernels.allows("fused_decode_layer") and is_of_llamas_shape(module) else twin


def _in_one_call(layer: Any) -> nn.Module:
    parts = layer.self_attn.q_proj, layer.self_attn.o_proj, layer.mlp.gate_proj, layer.mlp.down_proj
    products = [part.args[0].linear if isinstance(part, partial) else part for part in parts]
    counts = [len(product.widths) if isinstance(product, FusedLinear) else 0 for product in products]
    fits = counts == [3, 1, 2, 1] and all(product.bias is None for product in products[1:])
    return FusedDecoderLayer(layer, products) if fits else layer


def _can_pack(module: Any) -> bool:
    return type(module) in (nn.Linear, CompiledLinear, Conv1D, FourBitLinear, FusedLoraLinear)


def _merged_weight(layer: Any) -> tuple[Tensor, Tensor | None]:
    """The weight as [outputs, inputs], and the bias. GPT-2 stores the transpose."""
    if isinstance(layer, FourBitLinear):
        return layer.dequantize(), layer.bias
    if not isinstance(layer, FusedLoraLinear):
        return layer.weight.T if isinstance(layer, Conv1D) else layer.weight, layer.bias
    (weight, bias), (up, down, scale) = _merged_weight(layer.base_layer), layer.factors()
    return torch.addmm(weight, up, down, alpha=scale), bias


_FAMILY_OF_LAYER = {family.decoder_layer_class: family for family in FAMILIES.values() if family.decoder_layer_class}
"""By the name of the layer's class. Each is tested against its stock forward."""


class FusedDecoderLayer(nn.Module):
    def __init__(self, twin: Any, products: list[Any]) -> None:
        """`twin` is the stock layer over packed weights, which prefills. `products` are its four `FusedLinear`s."""
        super().__init__()
        self._twin, attention = twin, twin.self_attn
        opening, closing, widening, narrowing = (product.packed.panels for product in products)
        first, second, query, key = (None if norm is None else norm.weight.detach() for norm in _norms(twin))
        self._weights = first, opening, products[0].bias, query, key, closing, second, widening, narrowing
        addresses = torch.tensor([0 if weight is None else weight.data_ptr() for weight in self._weights])
        width, inner, self._index = attention.head_dim, products[2].widths[0], attention.layer_idx
        self._heads, key_heads = (size // width for size in products[0].widths[:2])
        self._widest = max(sum(product.widths) for product in products)
        self._shape = (
            addresses,
            len(twin.input_layernorm.weight),
            inner,
            self._heads,
            key_heads,
            width,
            twin.input_layernorm.constants[1],
        )
        holder = attention.config if _FAMILY_OF_LAYER[type(twin).__name__].window_in_config else attention
        self._settings = getattr(holder, "sliding_window", None), attention.scaling

    def forward(self, hidden: Tensor, **inputs: Any) -> Tensor:
        layout = inputs["trimtab_attention"]
        if not isinstance(layout, CompiledDecodeAttention):
            return self._twin(hidden, **inputs)
        hidden, rows = hidden.clone(memory_format=torch.contiguous_format), hidden.shape[1]
        cosines, sines = inputs["position_embeddings"]
        assert cosines.shape == sines.shape == (1, rows, self._shape[5])
        spare = *hidden.new_empty(2, rows * self._widest), hidden.new_empty(rows, self._heads)
        cache = kv_cache_arguments(*layout.of_layer(self._index), *self._settings)
        call_kernel("decode_layer", hidden, *spare, *self._shape, cosines.contiguous(), sines.contiguous(), *cache)
        return hidden


def is_of_llamas_shape(layer: Any) -> bool:
    """Not if training has wrapped a part of it."""
    return (
        type(layer).__name__ in _FAMILY_OF_LAYER
        and isinstance(layer.mlp, CompiledMLP)
        and type(layer.self_attn).__name__.endswith("Attention")
        and all(norm is None or isinstance(norm, CompiledNorm) for norm in _norms(layer))
    )


def _norms(layer: Any) -> list[Any]:
    of_heads = [getattr(layer.self_attn, name, None) for name in ("q_norm", "k_norm")]
    return [layer.input_layernorm, layer.post_attention_layernorm, *of_heads]
