"""Counting a model's weights."""

from typing import Any

import torch
from torch import nn

from trimtab.models.architecture import Architecture, cache_shape
from trimtab.models.policy import decoder_of
from trimtab.planner.questions import Facts
from trimtab.recipe.schema import Tuning


def count(architecture: Architecture, tuned: Any, tuning: Tuning) -> Facts:
    """`tuned` is the model on the meta device, as the run would hold it."""
    text, dtype, plain = architecture.text, getattr(torch, tuning.dtype), architecture.skeleton()
    layers, key_heads, head_size = cache_shape(text)
    tables = {id(module.weight) for module in plain.modules() if isinstance(module, nn.Embedding)}
    matrices = {n: p.numel() for n, p in decoder_of(plain).named_parameters() if p.ndim > 1 and id(p) not in tables}
    in_layers, in_head = sum(matrices.values()), text.vocab_size * text.hidden_size
    of_experts = sum(size for name, size in matrices.items() if ".experts." in name)
    stored = getattr(architecture.config, "dtype", None) or torch.bfloat16
    largest = max(p.numel() for p in plain.parameters())
    staging = 2 * dtype.itemsize if tuning.method == "qlora" else stored.itemsize * (stored != dtype)
    frozen = [*(p for p in tuned.parameters() if not p.requires_grad), *tuned.buffers()]
    return Facts(
        fast=architecture.fast,
        context=architecture.context,
        parameters=architecture.parameters,
        active=in_layers - round(of_experts * (1 - _share_of_experts(text))) + in_head,
        in_linear_layers=in_layers,
        trainable=sum(p.numel() for p in tuned.parameters() if p.requires_grad),
        layers=layers,
        width=text.hidden_size,
        vocabulary=text.vocab_size,
        cache_bytes=layers * 2 * key_heads * head_size * dtype.itemsize,
        weight_bytes=sum(tensor.nbytes for tensor in (*tuned.parameters(), *tuned.buffers())),
        frozen_bytes=sum(tensor.nbytes for tensor in frozen),
        staging_bytes=largest * staging,
        largest_bytes=largest * dtype.itemsize,
        copy_bytes=4 * (in_layers + in_head) if architecture.fast else 0,
        stored_quantized=bool(getattr(architecture.config, "quantization_config", None)),
    )


def _share_of_experts(text: Any) -> float:
    names = ("num_local_experts", "num_experts", "n_routed_experts")
    experts = next(filter(None, (getattr(text, name, None) for name in names)), None)
    chosen = getattr(text, "num_experts_per_tok", None)
    return chosen / experts if isinstance(experts, int) and isinstance(chosen, int) else 1.0
