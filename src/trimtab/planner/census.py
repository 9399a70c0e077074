"""Counting a model's weights."""

from typing import Any

import torch
from torch import nn

from trimtab.models.architecture import Architecture, cache_shape
from trimtab.models.policy import decoder_of
from trimtab.planner.questions import Facts
from trimtab.recipe.schema import Tuning
from trimtab.sampler.packed_weights import packed_sizes


def count(architecture: Architecture, model: Any, tuning: Tuning) -> Facts:
    """`model` is on the meta device, with any adapter's layers in it."""
    text, dtype = architecture.text, getattr(torch, tuning.dtype)
    layers, key_heads, head_size = cache_shape(text)
    base = [(name, weight) for name, weight in decoder_of(model).named_parameters() if "lora_" not in name]
    tables = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    matrices = [(name, weight) for name, weight in base if weight.ndim > 1 and id(weight) not in tables]
    of_experts = sum(weight.numel() for name, weight in matrices if ".experts." in name)
    in_layers = sum(weight.numel() for _, weight in matrices)
    stored = getattr(architecture.config, "dtype", None) or torch.bfloat16
    head = model.get_output_embeddings()
    return Facts(
        model_type=architecture.config.model_type,
        fast=architecture.fast,
        context=architecture.context,
        parameters=architecture.parameters,
        active=in_layers - round(of_experts * (1 - _share_of_experts(text))) + text.vocab_size * text.hidden_size,
        in_linear_layers=in_layers,
        trainable=sum(weight.numel() for weight in model.parameters() if weight.requires_grad),
        layers=layers,
        width=text.hidden_size,
        vocabulary=text.vocab_size,
        cache_bytes=layers * 2 * key_heads * head_size * dtype.itemsize,
        weight_bytes=sum(weight.nbytes for weight in model.parameters()),
        converted_bytes=0 if stored == dtype else architecture.parameters * stored.itemsize,
        largest_bytes=max(weight.nbytes for weight in model.parameters()),
        copy_bytes=sum(packed_sizes(decoder_of(model)) + packed_sizes(head)) if architecture.fast else 0,
        stored_quantized=bool(getattr(architecture.config, "quantization_config", None)),
    )


def _share_of_experts(text: Any) -> float:
    names = ("num_local_experts", "num_experts", "n_routed_experts")
    experts = next(filter(None, (getattr(text, name, None) for name in names)), None)
    chosen = getattr(text, "num_experts_per_tok", None)
    return chosen / experts if isinstance(experts, int) and isinstance(chosen, int) else 1.0
