"""Counting a model's weights."""

from typing import Any

import torch
from torch import nn

from trimtab.models.host_embedding import movable_table_bytes
from trimtab.models.quantization import quantized_layer_names
from trimtab.models.spec import ModelSpec, kv_cache_dims
from trimtab.models.submodules import get_decoder, unwrap_peft, vision_encoder_weights
from trimtab.models.vision_encoder import EMBEDDING_CACHE_BYTES
from trimtab.parallel.sharded_model import decoder_layers
from trimtab.planner.trace.queries import ModelStats
from trimtab.recipe.schema import TuningConfig


def compute_model_stats(spec: ModelSpec, tuned: Any, tuning: TuningConfig) -> ModelStats:
    """`tuned` is the model on the meta device, as the run would hold it."""
    text, dtype, plain = spec.text_config, getattr(torch, tuning.dtype), spec.skeleton()
    layers, key_heads, head_size = kv_cache_dims(text)
    tables = {id(module.weight) for module in plain.modules() if isinstance(module, nn.Embedding)}
    matrices = {n: p.numel() for n, p in get_decoder(plain).named_parameters() if p.ndim > 1 and id(p) not in tables}
    in_layers, in_head = sum(matrices.values()), text.vocab_size * text.hidden_size
    of_experts = sum(size for name, size in matrices.items() if ".experts." in name)
    stored_quantized = bool(getattr(spec.config, "quantization_config", None))
    largest = max(p.numel() for p in plain.parameters())
    quantized = quantized_layer_names(plain) if tuning.method == "qlora" and not stored_quantized else []
    frozen = [*(p for p in tuned.parameters() if not p.requires_grad), *tuned.buffers()]
    model = unwrap_peft(tuned)
    weight_bytes, trainable = _sizes(tuned)
    by_layer = [_sizes(layer) for layer in decoder_layers(model)] or [(0, 0)]
    trains_vision_encoder = spec.takes_images and any(weight.requires_grad for weight in vision_encoder_weights(model))
    return ModelStats(
        capabilities=spec.capabilities,
        unsupported=spec.unsupported,
        context=spec.context_length,
        parameters=spec.parameters,
        active=in_layers - round(of_experts * (1 - _share_of_experts(text))) + in_head,
        in_linear_layers=in_layers,
        trainable=trainable,
        layers=layers,
        width=text.hidden_size,
        vocabulary=text.vocab_size,
        cache_bytes=layers * 2 * key_heads * head_size * dtype.itemsize,
        weight_bytes=weight_bytes,
        frozen_bytes=sum(tensor.nbytes for tensor in frozen),
        staging_bytes=_staging_bytes(plain, dtype, dequantizes=stored_quantized and tuning.method != "qlora"),
        largest_quantized=max((plain.get_submodule(name).weight.numel() for name in quantized), default=0),
        largest_bytes=largest * dtype.itemsize,
        movable_table_bytes=movable_table_bytes(model, spec.capabilities),
        copy_bytes=4 * (in_layers + in_head) if spec.capabilities.kv_cache else 0,
        stored_quantized=stored_quantized,
        item=dtype.itemsize,
        heads=getattr(text, "num_attention_heads", None) or key_heads,
        key_heads=key_heads,
        outer_bytes=weight_bytes - sum(size for size, _ in by_layer),
        outer_trainable=trainable - sum(trained for _, trained in by_layer),
        layer_bytes=max(size for size, _ in by_layer),
        layer_trainable=max(trained for _, trained in by_layer),
        kept_embedding_bytes=0 if trains_vision_encoder else EMBEDDING_CACHE_BYTES,
        trains_vision_encoder=trains_vision_encoder,
    )


def _staging_bytes(model: Any, dtype: torch.dtype, *, dequantizes: bool) -> int:
    """A weight that only changes its dtype is read in chunks, and needs no room of its own.

    Experts that are stored one by one are held a second time while they are joined. A weight that is
    stored quantized passes through two float32 copies.
    """
    matrices = [weight for layer in decoder_layers(model) for weight in layer.parameters()]
    experts = max((weight.numel() for weight in matrices if weight.ndim == 3), default=0)
    largest = max((weight.numel() for weight in matrices), default=0)
    return max(experts * dtype.itemsize, 2 * 4 * largest * dequantizes)


def _sizes(module: nn.Module) -> tuple[int, int]:
    """Its bytes, and its trainable weights."""
    held = sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))
    return held, sum(p.numel() for p in module.parameters() if p.requires_grad)


def _share_of_experts(text: Any) -> float:
    names = ("num_local_experts", "num_experts", "n_routed_experts")
    experts = next(filter(None, (getattr(text, name, None) for name in names)), None)
    chosen = getattr(text, "num_experts_per_tok", None)
    return chosen / experts if isinstance(experts, int) and isinstance(chosen, int) else 1.0
