"""Checks Megatron's parallel sizes against the model and the GPU count, or chooses them if the recipe gives none."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from trimtab.core.errors import InputError
from trimtab.recipe.export import MegatronConfig

_KEY = "export.megatron"
_EXPERT_MODULES = ("moe", "moe_act", "shared_experts")
_MODEL_STATE_FRACTION = 0.6
"""The fraction of a GPU that weights, gradients and optimizer state may take. The rest is for activations."""


@dataclass(frozen=True)
class ModelShape:
    """A model's dimensions, read from config.json without torch. An unknown one is 0, which every size divides."""

    config: Mapping[str, Any]
    layers: int
    heads: int
    kv_heads: int
    experts: int
    context: int

    @classmethod
    def from_config(cls, stored: Mapping[str, Any]) -> Self:
        config = {**stored, **(stored.get("text_config") or {}), "model_type": stored.get("model_type")}

        def first(*names: str) -> int:
            return next((config[name] for name in names if isinstance(config.get(name), int) and config[name] > 0), 0)

        return cls(
            config,
            layers=first("num_hidden_layers", "n_layer"),
            heads=first("num_attention_heads", "n_head"),
            kv_heads=first("num_key_value_heads", "num_attention_heads", "n_head"),
            experts=first("num_experts", "num_local_experts", "n_routed_experts"),
            context=first("max_position_embeddings", "n_positions", "max_seq_len"),
        )


def gpus_per_replica(sizes: MegatronConfig) -> int:
    """Return the number of GPUs in one data-parallel replica, which all work on the same sequences."""
    return sizes.tensor_model_parallel_size * sizes.pipeline_model_parallel_size * sizes.context_parallel_size


def min_gpus(sizes: MegatronConfig) -> int:
    """Return what the GPU count must be a multiple of. Experts have a layout of their own over the same GPUs."""
    expert_tensor = sizes.expert_tensor_parallel_size or sizes.tensor_model_parallel_size
    for_experts = expert_tensor * sizes.expert_model_parallel_size * sizes.pipeline_model_parallel_size
    return math.lcm(gpus_per_replica(sizes), for_experts)


def check_sizes_fit_model(sizes: MegatronConfig, shape: ModelShape) -> None:
    tensor, stages = sizes.tensor_model_parallel_size, sizes.pipeline_model_parallel_size
    chunks, modules = sizes.virtual_pipeline_model_parallel_size or 1, sizes.recompute_modules or ()
    width = shape.config.get("moe_intermediate_size") or shape.config.get("intermediate_size") or 0
    divisions = [
        ("tensor_model_parallel_size", tensor, math.gcd(shape.heads, shape.kv_heads), "key-value heads"),
        ("pipeline_model_parallel_size", stages, shape.layers, "layers"),
        ("virtual_pipeline_model_parallel_size", chunks, shape.layers // stages, "layers per stage"),
        ("expert_model_parallel_size", sizes.expert_model_parallel_size, shape.experts, "experts"),
        ("expert_tensor_parallel_size", sizes.expert_tensor_parallel_size or 1, width, "hidden units per expert"),
    ]
    errors = [
        (name, f"{size} does not divide the model's {count} {things}.", f"Choose from: {_divisors(count)}.")
        for name, size, count, things in divisions
        if count % size
    ]
    if not shape.experts and sizes.expert_model_parallel_size > 1:
        errors.append(("expert_model_parallel_size", "the model has no experts.", "Remove it."))
    if not shape.experts and sizes.expert_tensor_parallel_size:
        errors.append(("expert_tensor_parallel_size", "the model has no experts.", "Remove it."))
    if shape.experts and tensor > 1 and not sizes.sequence_parallel:
        problem = "Megatron needs it for experts under tensor parallelism."
        errors.append(("sequence_parallel", problem, "Set it to true."))
    if not shape.experts and (expert_modules := [name for name in modules if name in _EXPERT_MODULES]):
        errors.append(("recompute_modules", "the model has no experts.", f"Remove {', '.join(expert_modules)}."))
    if "mla_up_proj" in modules and not shape.config.get("kv_lora_rank"):
        errors.append(("recompute_modules", "the model has no latent attention.", "Remove mla_up_proj."))
    if 0 < (per_chunk := shape.layers // stages // chunks) < (sizes.recompute_num_layers or 1):
        errors.append(("recompute_num_layers", f"a GPU runs only {per_chunk} layers in a row.", "Lower it."))
    raised = [InputError(problem, key=f"{_KEY}.{name}", remedy=remedy) for name, problem, remedy in errors]
    if raised:
        raise raised[0] if len(raised) == 1 else InputError("\n".join(map(str, raised)))


def check_gpu_count(sizes: MegatronConfig, gpus: int, *, includes_sampler: bool) -> None:
    """Refuse sizes that `gpus` cannot hold. With `includes_sampler`, at least one of them is needed for sampling."""
    needed = min_gpus(sizes)
    fits = gpus > needed if includes_sampler and needed > 1 else gpus >= needed and gpus % needed == 0
    if not fits:
        more = ", and one more to sample" if includes_sampler else ""
        problem = f"these sizes need a multiple of {needed} GPUs{more}, and the job has {gpus}."
        remedy = "Change the sizes, set resources.workers, or name another machine with --machine."
        raise InputError(problem, key=_KEY, remedy=remedy)


def choose_sizes(shape: ModelShape, parameters: int, gpus: int, per_node: int, capacity: int) -> MegatronConfig:
    """Choose the smallest replica that holds the model. Tensor parallelism comes first, and stays within a node.

    A replica holds 6 bytes per parameter. The optimizer has 12 more, which are sharded over all the GPUs.
    """
    options = [
        (tensor, stages)
        for tensor in range(1, per_node + 1)
        for stages in range(1, gpus // tensor + 1)
        if not (shape.kv_heads % tensor or per_node % tensor or shape.layers % stages or gpus % (tensor * stages))
    ]
    options.sort(key=lambda pair: (math.prod(pair), pair[1]))
    free = _MODEL_STATE_FRACTION * capacity - 12 * parameters / gpus
    tensor, stages = next((pair for pair in options if 6 * parameters / math.prod(pair) <= free), options[-1])
    return MegatronConfig.model_validate({"tensor_model_parallel_size": tensor, "pipeline_model_parallel_size": stages})


def parallel_sizes(sizes: MegatronConfig) -> dict[str, Any]:
    """Return the sizes under Megatron's own names, which all three trainers use, with values that it accepts."""
    chunks = sizes.virtual_pipeline_model_parallel_size
    return {name: value for name, value in sizes if name.endswith("_parallel_size")} | {
        "virtual_pipeline_model_parallel_size": chunks if chunks != 1 else None,
        "sequence_parallel": sizes.sequence_parallel and sizes.tensor_model_parallel_size > 1,
    }


def recompute_settings(sizes: MegatronConfig) -> dict[str, Any]:
    is_full = sizes.recompute_granularity == "full"
    return {
        "recompute_granularity": sizes.recompute_granularity,
        "recompute_modules": list(sizes.recompute_modules or ["core_attn"]),
        "recompute_method": (sizes.recompute_method or "uniform") if is_full else None,
        "recompute_num_layers": (sizes.recompute_num_layers or 1) if is_full else None,
    }


def _divisors(count: int) -> str:
    return ", ".join(str(size) for size in range(1, min(count, 128) + 1) if count % size == 0)
