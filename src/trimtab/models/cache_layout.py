"""Says what each layer of a model keeps between decode steps: keys and values, or a recurrent state."""

import math
from dataclasses import dataclass
from typing import Any

from trimtab.models.families import StateShape, family_of

RECURRENT_LAYER_TYPES = ("conv", "linear_attention")
_FEED_FORWARD_LAYER_TYPES = ("mlp", "moe")


@dataclass(frozen=True)
class KVShape:
    """What an attention layer caches for each token."""

    heads: int
    head_dim: int
    tensors: int = 2
    """A key and a value, or with latent attention one compressed vector that serves as both."""


@dataclass(frozen=True)
class CacheLayout:
    """The caches of a model's layers, by each layer's index."""

    kv: dict[int, KVShape]
    borrowed: dict[int, int]
    """The layers that use an earlier layer's keys and values, each with that layer's index."""
    states: dict[int, StateShape]

    @property
    def kv_heads(self) -> int:
        """The fewest KV heads that any layer caches."""
        return min((kv.heads for kv in self.kv.values()), default=1)

    def bytes_per_token(self, itemsize: int) -> int:
        return itemsize * sum(kv.tensors * kv.heads * kv.head_dim for kv in self.kv.values())

    def bytes_per_sequence(self, itemsize: int) -> int:
        """Return the size of the recurrent layers' states, which does not grow with length. A scan's is in float32."""
        windows = sum(math.prod(state.window) for state in self.states.values())
        return itemsize * windows + 4 * sum(math.prod(state.scan) for state in self.states.values() if state.scan)


def read_cache_layout(text_config: Any) -> CacheLayout:
    """Return a decoder's layout. In a family that is not listed, every layer is taken to be ordinary attention."""
    family, num_layers = family_of(text_config.model_type), text_config.num_hidden_layers
    types = getattr(text_config, "layer_types", None) or [None] * num_layers
    first_borrower = num_layers - text_config.num_kv_shared_layers if family.borrows_kv else num_layers
    layout = CacheLayout({}, {}, {})
    for index in range(num_layers):
        if family.state_shape and types[index] in RECURRENT_LAYER_TYPES:
            layout.states[index] = family.state_shape(text_config)
        elif index >= first_borrower:
            layout.borrowed[index] = max(lender for lender in layout.kv if types[lender] == types[index])
        elif family.latent_attention:
            layout.kv[index] = KVShape(1, text_config.kv_lora_rank + text_config.qk_rope_head_dim, tensors=1)
        elif not (family.state_shape and types[index] in _FEED_FORWARD_LAYER_TYPES):
            layout.kv[index] = kv_shape(text_config, index)
    return layout


def kv_shape(text_config: Any, layer: int = -1) -> KVShape:
    """Return the shape of one layer's uncompressed keys and values. Few models have layers that differ in this."""
    config = text_config
    if getattr(text_config, "is_heterogeneous", False):
        config = text_config.per_layer_config[layer % text_config.num_hidden_layers]
    heads = getattr(config, "num_attention_heads", None) or 1
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    return KVShape(getattr(config, "num_key_value_heads", None) or heads, head_dim)
