"""A decoder layer of the sampling copy whose decoding step is one call of a compiled kernel."""

from typing import Any

import torch
from torch import Tensor, nn

from trimtab.cpu_kernels.attention import kv_cache_arguments
from trimtab.cpu_kernels.ops import call_kernel
from trimtab.models.compiled_layers import CompiledMLP, CompiledNorm
from trimtab.models.families import FAMILIES
from trimtab.sampler.kv_cache import CompiledDecodeLayout

_FAMILY_OF_LAYER = {family.decoder_layer_class: family for family in FAMILIES.values() if family.decoder_layer_class}
"""By the name of the layer's class. Each is tested against its stock forward."""


class PackedLayer(nn.Module):
    def __init__(self, twin: Any, products: list[Any]) -> None:
        """`twin` is the stock layer over packed weights, which prefills. `products` are its four `PackedLinear`s."""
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
        if not isinstance(layout, CompiledDecodeLayout):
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
