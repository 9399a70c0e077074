"""Tensor parallelism as in Megatron-LM (Shoeybi et al., 2019), which follows the model's plan from transformers.

Attention and the MLP each begin with column-parallel projections, which are split by their outputs. Each ends with a
row-parallel one, which is split by its inputs and followed by an all-reduce. LoRA splits the factor on the split side.

The slices are ordinary tensors and not DTensors, so the fused kernels can read them. docs/parallel.md compares the two.
"""

import re
from collections.abc import Mapping, Sequence
from copy import copy
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad
from transformers.pytorch_utils import Conv1D

from trimtab.models.cache_layout import kv_shape
from trimtab.models.families import family_of
from trimtab.models.tensor_slice import TensorSlice
from trimtab.models.tp_plan import SplitStyle, read_tp_plan
from trimtab.parallel.mesh import RankGroup

_UP_TO_LAYER = re.compile(r"^.*?\.\d+\.")
_PEFT_COPY = re.compile(r"\b(original_module|modules_to_save\.\w+)(\.|$)")
"""What peft adds to the path of a module that it trains in full."""


def tensor_parallel_slice(name: str, shape: Sequence[int], text_config: Any, ranks: RankGroup) -> TensorSlice:
    """Return the slice of a decoder layer's weight that this rank computes with."""
    whole = TensorSlice.whole(shape)
    if ranks.size == 1 or not (style := _find_style(read_tp_plan(text_config), _UP_TO_LAYER.sub("", name))):
        return whole
    lora_factor = next((part for part in name.split(".") if part in ("lora_A", "lora_B")), None)
    if style.side == "outputs" and lora_factor != "lora_A":
        dim = 0
    elif style.side == "inputs" and lora_factor != "lora_B" and len(shape) == 2:
        dim = 1
    else:
        return whole
    if family_of(text_config.model_type).transposed_weights and len(shape) == 2 and not lora_factor:
        dim = 1 - dim
    proportions = _fused_proportions(style, text_config)
    sizes = [shape[dim] * proportion // sum(proportions) for proportion in proportions]
    spans = []
    for offset, size in zip(accumulate(sizes, initial=0), sizes, strict=False):
        share = _shares(size, ranks)[ranks.rank]
        spans.append((offset + share.start, offset + share.stop))
    return whole.with_spans(dim, tuple(spans))


def apply_tensor_parallel(layer: nn.Module, text_config: Any, ranks: RankGroup) -> None:
    """Make a decoder layer whose weights have been sliced give the whole layer's output."""
    plan = read_tp_plan(text_config)
    module: Any
    for name, module in layer.named_modules():
        if not (style := _find_style(plan, name)):
            continue
        if isinstance(module, Conv1D):
            module.nf = module.weight.shape[1]
        if style.side == "inputs" and isinstance(module, nn.Linear | Conv1D) and module.bias is not None:
            module.forward = partial(_row_parallel_linear, module, ranks.size)  # type: ignore[method-assign]
        parent = name.rpartition(".")[0]
        if _find_style(plan, parent):  # It is inside peft's wrapper, which communicates for all of its parts.
            continue
        if style.side == "inputs":
            module.register_forward_hook(partial(_all_reduce_output, ranks))
            if style.whole_activations:
                module.register_forward_pre_hook(partial(_split_input, ranks))
        elif style.whole_activations:
            module.register_forward_hook(partial(_gather_output, ranks, _shares(module.out_features, ranks)))
        elif style.fused == "qkv":
            _divide_head_counts(layer.get_submodule(parent), ranks.size)


def _find_style(plan: Mapping[str, SplitStyle], path: str) -> SplitStyle | None:
    """Return the style of the projection that is or holds what `path` names within a layer."""
    path = _PEFT_COPY.sub("", f"{path}.")
    return next((style for projection, style in plan.items() if path.startswith(f"{projection}.")), None)


def _shares(size: int, ranks: RankGroup) -> list[range]:
    return [range(size * rank // ranks.size, size * (rank + 1) // ranks.size) for rank in range(ranks.size)]


def _fused_proportions(style: SplitStyle, text_config: Any) -> tuple[int, ...]:
    """Return the relative sizes of the projections that are fused in one matrix."""
    if style.fused == "qkv":
        num_kv_heads = kv_shape(text_config).heads
        return text_config.num_attention_heads, num_kv_heads, num_kv_heads
    return (1, 1) if style.fused else (1,)


def _divide_head_counts(attention: Any, tp_size: int) -> None:
    """GPT-2 and Phi-3 split the output of their fused projection by sizes that they store."""
    if hasattr(attention, "split_size"):
        attention.split_size //= tp_size
    else:
        attention.config = copy(attention.config)
        attention.config.num_attention_heads //= tp_size
        attention.num_key_value_heads //= tp_size


def _all_reduce_output(ranks: RankGroup, _module: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
    return ranks.all_reduce(output)


def _split_input(ranks: RankGroup, _module: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    share = _shares(inputs[0].shape[-1], ranks)[ranks.rank]
    return inputs[0][..., share.start : share.stop].contiguous()


def _gather_output(ranks: RankGroup, shares: list[range], _module: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
    by_rank = ranks.all_gather(pad(output, (0, max(map(len, shares)) - output.shape[-1]))[None])
    return torch.cat([part[..., : len(share)] for part, share in zip(by_rank.unbind(), shares, strict=True)], dim=-1)


def _row_parallel_linear(module: Any, tp_size: int, inputs: Tensor) -> Tensor:
    """Add an equal share of the bias on each rank, so that the all-reduce counts it once."""
    return linear(inputs, module.weight.T if isinstance(module, Conv1D) else module.weight, module.bias / tp_size)
