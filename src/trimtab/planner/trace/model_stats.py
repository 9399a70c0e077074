"""Counts a model's parameters and bytes on the meta device."""

from operator import sub
from typing import Any

import torch
from peft.tuners.lora import ParamWrapper
from torch import nn

from trimtab.models.cache_layout import read_cache_layout
from trimtab.models.expert_settings import active_expert_share
from trimtab.models.experts import find_experts, stack_names
from trimtab.models.host_embedding import movable_table_bytes
from trimtab.models.kernels import KernelConfig
from trimtab.models.quantization import quantized_layer_names
from trimtab.models.quantized_experts import Nf4Stack, StackFormat
from trimtab.models.spec import ModelSpec, num_experts
from trimtab.models.stored_experts import is_mxfp4
from trimtab.models.submodules import get_decoder, unwrap_peft, vision_encoder_weights
from trimtab.models.vision_encoder import EMBEDDING_CACHE_BYTES
from trimtab.parallel.expert_parallel import expert_modules
from trimtab.parallel.sharded_model import decoder_layers
from trimtab.planner.trace.queries import ModelStats, RoutedStats
from trimtab.recipe.schema import TuningConfig


def compute_model_stats(spec: ModelSpec, tuned: Any, tuning: TuningConfig, device: str) -> ModelStats:
    """Return the stats of `tuned`, which is the model on the meta device with the run's adapter and quantization."""
    config, dtype = spec.text_config, getattr(torch, tuning.dtype)
    base, model = spec.skeleton(), unwrap_peft(tuned)
    layout = read_cache_layout(config)
    layers, kv_heads = config.num_hidden_layers, layout.kv_heads
    embeddings = {id(module.weight) for module in base.modules() if isinstance(module, nn.Embedding)}
    matrices = {n: p.numel() for n, p in get_decoder(base).named_parameters() if p.ndim > 1 and id(p) not in embeddings}
    in_layers, in_head = sum(matrices.values()), config.vocab_size * config.hidden_size
    in_experts = sum(size for name, size in matrices.items() if ".experts." in name)
    active_share = active_expert_share(config.to_dict())
    stacks = [getattr(experts, name) for experts in find_experts(base).values() for name in stack_names(experts)]
    in_stacks = sum(stack.numel() for stack in stacks)
    packed_stacks = [module for module in model.modules() if isinstance(module, StackFormat)]
    traffic_per_expert_weight = packed_stacks[0].traffic_per_weight if packed_stacks else dtype.itemsize
    stored = getattr(spec.config, "quantization_config", None)
    stored_quantized = bool(stored) and not (packed_stacks and is_mxfp4(stored))  # QLoRA keeps MXFP4 as it is.
    quantized = quantized_layer_names(base) if tuning.method == "qlora" and not stored_quantized else []
    quantized_sizes = [base.get_submodule(name).weight.numel() for name in quantized]
    quantized_sizes += [stack.expert_size for stack in packed_stacks if isinstance(stack, Nf4Stack)]
    dequantizes = stored_quantized and tuning.method != "qlora"
    # The sampling copy shares the experts' weights, and has only their LoRA's B in another layout.
    in_factors = sum(layer.lora_B["default"].weight.numel() for layer in model.modules() if type(layer) is ParamWrapper)
    sampling_copy_bytes = 4 * (in_layers - in_stacks + in_factors + in_head)
    if _packs_in_bfloat16(spec, tuning, device):
        # LoRA is then copied too, and the zeros beside each B about double it.
        sampling_copy_bytes += 8 * (_trainable(tuned) - _on_experts(model)) - 2 * (in_layers - in_stacks + in_head)
    frozen = [*(p for p in tuned.parameters() if not p.requires_grad), *tuned.buffers()]
    layer_bytes = [_bytes(layer) for layer in decoder_layers(model)]
    layer_trainable = [_trainable(layer) for layer in decoder_layers(model)]
    trains_vision_encoder = spec.takes_images and any(weight.requires_grad for weight in vision_encoder_weights(model))
    return ModelStats(
        capabilities=spec.capabilities,
        unsupported=spec.unsupported,
        takes_images=spec.takes_images,
        trains_vision_encoder=trains_vision_encoder,
        stored_quantized=stored_quantized,
        context=spec.context_length,
        layers=layers,
        hidden_size=config.hidden_size,
        vocab_size=config.vocab_size,
        heads=getattr(config, "num_attention_heads", None) or kv_heads,
        kv_heads=kv_heads,
        dtype_bytes=dtype.itemsize,
        kv_bytes_per_token=layout.bytes_per_token(dtype.itemsize),
        state_bytes_per_sequence=layout.bytes_per_sequence(dtype.itemsize),
        parameters=spec.parameters,
        active_parameters=in_layers - round(in_experts * (1 - active_share)) + in_head,
        linear_parameters=in_layers,
        expert_parameters=in_stacks,
        active_expert_share=active_share,
        expert_traffic_bytes=round(in_stacks * traffic_per_expert_weight),
        expert_bytes=round(in_stacks * (0.5 if packed_stacks else dtype.itemsize)),
        routed=_routed_stats(spec, base, model),
        trainable=_trainable(tuned),
        weight_bytes=_bytes(tuned),
        frozen_bytes=sum(tensor.nbytes for tensor in frozen),
        largest_weight_bytes=max(p.numel() for p in base.parameters()) * dtype.itemsize,
        layer_bytes=max(layer_bytes, default=0),
        layer_trainable=max(layer_trainable, default=0),
        non_layer_bytes=_bytes(tuned) - sum(layer_bytes),
        non_layer_trainable=_trainable(tuned) - sum(layer_trainable),
        staging_bytes=0 if packed_stacks else _staging_bytes(base, dtype, dequantizes=dequantizes),
        largest_quantized=max(quantized_sizes, default=0),
        movable_table_bytes=movable_table_bytes(model, spec.capabilities),
        sampling_copy_bytes=sampling_copy_bytes if spec.capabilities.kv_cache else 0,
        image_cache_bytes=0 if trains_vision_encoder else EMBEDDING_CACHE_BYTES,
    )


def _routed_stats(spec: ModelSpec, base: Any, model: Any) -> RoutedStats:
    layers = decoder_layers(model)
    in_bytes = [sum(map(_bytes, expert_modules(layer))) for layer in layers]
    trainable = [sum(map(_trainable, expert_modules(layer))) for layer in layers]
    stacked = next(iter(find_experts(base).values()), None)
    return RoutedStats(
        experts=num_experts(spec.text_config),
        layers=sum(map(bool, in_bytes)),
        width=0 if stacked is None else stacked.down_proj.shape[2 if stacked.is_transposed else 1],
        bytes=sum(in_bytes),
        trainable=sum(trainable),
        other_layer_bytes=max(map(sub, map(_bytes, layers), in_bytes), default=0),
        other_layer_trainable=max(map(sub, map(_trainable, layers), trainable), default=0),
    )


def _packs_in_bfloat16(spec: ModelSpec, tuning: TuningConfig, device: str) -> bool:
    """Whether the sampling copy will find that all the weights are frozen, and exact in bfloat16."""
    is_stored_so = spec.config.dtype == torch.bfloat16 and not getattr(spec.config, "quantization_config", None)
    has_kernels = KernelConfig(device, paths_off=spec.paths_off).use_cpu_kernels
    return tuning.method == "lora" and not tuning.train_modules and is_stored_so and has_kernels


def _on_experts(model: nn.Module) -> int:
    wrappers: list[Any] = [layer for layer in model.modules() if type(layer) is ParamWrapper]
    return sum(_trainable(layer.lora_A) + _trainable(layer.lora_B) for layer in wrappers)


def _staging_bytes(model: Any, dtype: torch.dtype, *, dequantizes: bool) -> int:
    """Return the temporary memory that loading one weight can need.

    Experts that are stored one by one are held twice while they are joined, and a quantized weight passes through two
    float32 copies. A weight that only changes its dtype is read in chunks, and needs none.
    """
    weights = [weight for layer in decoder_layers(model) for weight in layer.parameters()]
    joining = dtype.itemsize * max((weight.numel() for weight in weights if weight.ndim == 3), default=0)
    dequantizing = 2 * 4 * max((weight.numel() for weight in weights), default=0)
    return max(joining, dequantizing) if dequantizes else joining


def _bytes(module: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))


def _trainable(module: nn.Module) -> int:
    return sum(p.numel() for p in module.parameters() if p.requires_grad)
