"""Tensor parallelism as in Megatron-LM (Shoeybi et al., 2019), on ordinary tensors.

Attention and the MLP each begin with column-parallel projections, which are split by their outputs. Each ends with a
row-parallel one, which is split by its inputs and followed by an all-reduce. LoRA splits the factor on the split side.
"""

from collections.abc import Sequence
from copy import copy
from functools import partial
from itertools import accumulate
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import linear
from transformers.pytorch_utils import Conv1D

from trimtab.models.cache_layout import kv_shape
from trimtab.models.families import FAMILIES, family_of
from trimtab.models.tensor_slice import TensorSlice
from trimtab.parallel.mesh import RankGroup

_COLUMN_PARALLEL = {name for family in FAMILIES.values() for name in family.column_parallel}
_ROW_PARALLEL = {name for family in FAMILIES.values() for name in family.row_parallel}


def tensor_parallel_slice(name: str, shape: Sequence[int], text_config: Any, ranks: RankGroup) -> TensorSlice:
    """Return the slice of a decoder layer's weight that this rank computes with."""
    path, whole = set(name.split(".")), TensorSlice.whole(shape)
    if ranks.size == 1:
        return whole
    if path & _COLUMN_PARALLEL and "lora_A" not in path:
        dim = 0
    elif path & _ROW_PARALLEL and "lora_B" not in path and len(shape) == 2:
        dim = 1
    else:
        return whole
    if family_of(text_config.model_type).transposed_weights and len(shape) == 2 and not path & {"lora_A", "lora_B"}:
        dim = 1 - dim
    proportions = _fused_proportions(path, text_config)
    sizes = [shape[dim] * proportion // sum(proportions) for proportion in proportions]
    spans = tuple(
        (start + size * ranks.rank // ranks.size, start + size * (ranks.rank + 1) // ranks.size)
        for start, size in zip(accumulate(sizes, initial=0), sizes, strict=False)
    )
    return whole.with_spans(dim, spans)


def apply_tensor_parallel(layer: nn.Module, ranks: RankGroup) -> None:
    """Make a decoder layer whose weights have been sliced give the whole layer's output."""
    module: Any
    for name, module in layer.named_modules():
        if _ROW_PARALLEL & module._modules.keys():
            module.register_forward_hook(partial(_all_reduce_output, ranks))
        if set(name.split(".")) & _ROW_PARALLEL and isinstance(module, nn.Linear | Conv1D) and module.bias is not None:
            module.forward = partial(_row_parallel_linear, module, ranks.size)  # type: ignore[method-assign]
        if isinstance(module, Conv1D):
            module.nf = module.weight.shape[1]
        # GPT-2 and Phi-3 split the output of their fused projections by sizes that they store.
        if hasattr(module, "split_size"):
            module.split_size //= ranks.size
        if "qkv_proj" in module._modules:
            module.config = copy(module.config)
            module.config.num_attention_heads //= ranks.size
            module.num_key_value_heads //= ranks.size


def _fused_proportions(path: set[str], text_config: Any) -> tuple[int, ...]:
    """Return the relative sizes of the projections that are fused in one matrix."""
    if path & {"qkv_proj", "c_attn"}:
        num_kv_heads = kv_shape(text_config).heads
        return text_config.num_attention_heads, num_kv_heads, num_kv_heads
    return (1, 1) if "gate_up_proj" in path else (1,)


def _all_reduce_output(ranks: RankGroup, _module: nn.Module, _inputs: Any, output: Any) -> Any:
    if isinstance(output, tuple):  # Attention also returns its weights.
        return ranks.all_reduce(output[0]), *output[1:]
    return ranks.all_reduce(output)


def _row_parallel_linear(module: Any, tp_size: int, inputs: Tensor) -> Tensor:
    """Add an equal share of the bias on each rank, so that the all-reduce counts it once."""
    return linear(inputs, module.weight.T if isinstance(module, Conv1D) else module.weight, module.bias / tp_size)
