"""Tensor parallelism as in Megatron-LM (Shoeybi et al., 2019), on ordinary tensors.

Attention and the MLP each begin with projections that are split by their outputs, and end with one that is split by its
inputs, whose results are added up. Of a LoRA adapter, the factor on the split side is split.
"""

from collections.abc import Sequence
from copy import copy
from functools import partial
from itertools import accumulate
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import linear
from transformers.pytorch_utils import Conv1D

from trimtab.models.families import FAMILIES, family_of
from trimtab.models.spec import kv_cache_dims
from trimtab.models.tensor_slice import TensorSlice
from trimtab.parallel.mesh import RankGroup

_OPENING = {name for family in FAMILIES.values() for name in family.column_parallel}
_CLOSING = {name for family in FAMILIES.values() for name in family.row_parallel}


def block_of(name: str, shape: Sequence[int], text_config: Any, ranks: RankGroup) -> TensorSlice:
    """What this rank computes with, of a weight in a decoder layer."""
    path, whole = set(name.split(".")), TensorSlice.whole(shape)
    if ranks.size == 1:
        return whole
    if path & _OPENING and "lora_A" not in path:
        dimension = 0
    elif path & _CLOSING and "lora_B" not in path and len(shape) == 2:
        dimension = 1
    else:
        return whole
    if family_of(text_config.model_type).transposed_weights and len(shape) == 2 and not path & {"lora_A", "lora_B"}:
        dimension = 1 - dimension
    shares = _joined(path, text_config)
    sizes = [shape[dimension] * share // sum(shares) for share in shares]
    spans = tuple(
        (start + size * ranks.rank // ranks.size, start + size * (ranks.rank + 1) // ranks.size)
        for start, size in zip(accumulate(sizes, initial=0), sizes, strict=False)
    )
    return whole.with_spans(dimension, spans)


def connect(layer: nn.Module, ranks: RankGroup) -> None:
    """Make a layer whose weights have been cut give the whole layer's output."""
    module: Any
    for name, module in layer.named_modules():
        if _CLOSING & module._modules.keys():
            module.register_forward_hook(partial(_added_up, ranks))
        if set(name.split(".")) & _CLOSING and isinstance(module, nn.Linear | Conv1D) and module.bias is not None:
            module.forward = partial(_with_share_of_bias, module, ranks.size)  # type: ignore[method-assign]
        if isinstance(module, Conv1D):
            module.nf = module.weight.shape[1]
        # The two families that join their projections take them apart again by sizes of their own.
        if hasattr(module, "split_size"):
            module.split_size //= ranks.size
        if "qkv_proj" in module._modules:
            module.config = copy(module.config)
            module.config.num_attention_heads //= ranks.size
            module.num_key_value_heads //= ranks.size


def _joined(path: set[str], text_config: Any) -> tuple[int, ...]:
    """The relative sizes of the projections that one matrix holds."""
    if path & {"qkv_proj", "c_attn"}:
        key_heads = kv_cache_dims(text_config)[1]
        return text_config.num_attention_heads, key_heads, key_heads
    return (1, 1) if "gate_up_proj" in path else (1,)


def _added_up(ranks: RankGroup, _module: nn.Module, _inputs: Any, output: Any) -> Any:
    """Attention gives a tuple."""
    return (ranks.total(output[0]), *output[1:]) if isinstance(output, tuple) else ranks.total(output)


def _with_share_of_bias(module: Any, ranks: int, inputs: Tensor) -> Tensor:
    return linear(inputs, module.weight.T if isinstance(module, Conv1D) else module.weight, module.bias / ranks)
