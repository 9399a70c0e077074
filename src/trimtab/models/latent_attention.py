"""Multi-head latent attention (DeepSeek-AI, 2024), whose KV cache holds one compressed vector per token.

That vector is a latent of `kv_lora_rank` values followed by a rotary key, and all the heads share it. `kv_b_proj`
expands the latent into each head's key and value. Training and prefill do expand it. A decode step instead multiplies
the query and the output by `kv_b_proj`, which gives the same result without expanding the cache.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from trimtab.core.patching import with_mixin
from trimtab.models.compiled_layers import CompiledLinear
from trimtab.models.lora import FusedLoraLinear
from trimtab.models.quantization import FourBitLinear

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Ordinary attention, from a query, a key and a value of one head size."""


class LatentAttention(nn.Module):
    """A mixin that makes a stock latent attention layer pass its compressed vectors to the attention function."""

    kv_b_proj: Any
    kv_lora_rank: int
    qk_nope_head_dim: int
    v_head_dim: int

    def expand_kv(self, latent: Tensor, rotary_key: Tensor) -> tuple[Tensor, Tensor]:
        compressed = torch.cat([latent, rotary_key], dim=-1)
        return compressed, compressed

    def attend_expanded(self, attend: Attend, query: Tensor, compressed: Tensor) -> Tensor:
        """Return [tokens, heads, v_head_dim] for a `query` of any head size and `compressed` [keys, 1, width]."""
        latent, rotary_key = compressed[None, None, :, 0].tensor_split([self.kv_lora_rank], dim=-1)
        expanded = super().expand_kv(latent, rotary_key)  # type: ignore[misc]
        tensors = query, *(tensor.squeeze(0).transpose(0, 1) for tensor in expanded)
        # The fused kernels need keys and values of one size, and zeros change no product.
        size = max(tensor.shape[-1] for tensor in tensors)
        query, key, value = (pad(t, (0, size - t.shape[-1])) if t.shape[-1] < size else t for t in tensors)
        return attend(query, key, value)[..., : self.v_head_dim]

    def attend_absorbed(self, attend: Attend, query: Tensor, compressed: Tensor) -> Tensor:
        """Return the same as `attend_expanded`, by attending over the compressed vectors as a single KV head."""
        num_heads, key_size = query.shape[1], self.qk_nope_head_dim
        plain_query, rotary_query = query.transpose(0, 1).tensor_split([key_size], dim=-1)
        weight, lora = self._expansion(compressed)
        key_weight, value_weight = weight.unflatten(0, (num_heads, -1)).tensor_split([key_size], dim=1)
        latent_query = plain_query @ key_weight
        if lora:
            lora_b, lora_a = lora
            key_b, value_b = lora_b.unflatten(0, (num_heads, -1)).tensor_split([key_size], dim=1)
            latent_query += plain_query @ key_b @ lora_a
        query = torch.cat([latent_query, rotary_query], dim=-1).transpose(0, 1).contiguous()
        latent = attend(query, compressed, compressed)[..., : self.kv_lora_rank].transpose(0, 1)
        output = latent @ value_weight.mT
        if lora:
            output += latent @ lora_a.T @ value_b.mT
        return output.transpose(0, 1)

    def _expansion(self, like: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor] | None]:
        """Return `kv_b_proj`'s matrix, and LoRA's scaled B and A. Merging them in 16 bits would round LoRA away."""
        layer, lora = self.kv_b_proj, None
        if isinstance(layer, FusedLoraLinear):
            lora_b, lora_a, scale = layer.factors()
            layer, lora = layer.base_layer, ((scale * lora_b).to(like.dtype), lora_a.to(like.dtype))
        if isinstance(layer, FourBitLinear):
            return layer.dequantize(), lora
        if type(layer) in (nn.Linear, CompiledLinear):
            return layer.weight, lora
        # Any other linear layer, such as DoRA's, gives its matrix when it is applied to the identity.
        return layer(torch.eye(self.kv_lora_rank, dtype=like.dtype, device=like.device)).T, lora


def keep_kv_compressed(model: nn.Module) -> None:
    """Add the mixin to each of the model's latent attention layers."""
    for module in model.modules():
        if hasattr(type(module), "expand_kv") and not isinstance(module, LatentAttention):
            module.__class__ = with_mixin(LatentAttention, type(module))
