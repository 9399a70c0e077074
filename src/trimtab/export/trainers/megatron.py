"""Megatron's layout, checked against the model's shape and the GPU count, or chosen if the recipe gives none."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from trimtab.core.errors import InputError
from trimtab.recipe.export import MegatronConfig

_KEY = "export.megatron"
_EXPERT_MODULES = ("moe", "moe_act", "shared_experts")
_STATE_SHARE = 0.6
"""Of a GPU, what weights, gradients and optimizer state may take. The rest is for activations."""


@dataclass(frozen=True)
class ModelShape:
    """Read from config.json, which needs no torch. What it does not say is 0, which any size divides."""

    config: Mapping[str, Any]
    layers: int
    heads: int
    key_heads: int
    experts: int
    context: int

    @classmethod
    def of(cls, whole: Mapping[str, Any]) -> Self:
        config = {**whole, **(whole.get("text_config") or {}), "model_type": whole.get("model_type")}

        def first(*names: str) -> int:
            return next((config[name] for name in names if isinstance(config.get(name), int) and config[name] > 0), 0)

        return cls(
            config,
            layers=first("num_hidden_layers", "n_layer"),
            heads=first("num_attention_heads", "n_head"),
            key_heads=first("num_key_value_heads", "num_attention_heads", "n_head"),
            experts=first("num_experts", "num_local_experts", "n_routed_experts"),
            context=first("max_position_embeddings", "n_positions", "max_seq_len"),
        )


def replica(sizes: MegatronConfig) -> int:
    """GPUs that work on the same sequences."""
    return sizes.tensor_model_parallel_size * sizes.pipeline_model_parallel_size * sizes.context_parallel_size


def fewest_gpus(sizes: MegatronConfig) -> int:
    """The GPU count is a multiple of this. Experts are laid out over the same GPUs as attention, but separately."""
    each = sizes.expert_tensor_parallel_size or sizes.tensor_model_parallel_size
    return math.lcm(replica(sizes), each * sizes.expert_model_parallel_size * sizes.pipeline_model_parallel_size)


def check_sizes_fit_model(sizes: MegatronConfig, shape: ModelShape) -> None:
    tensor, stages = sizes.tensor_model_parallel_size, sizes.pipeline_model_parallel_size
    chunks, modules = sizes.virtual_pipeline_model_parallel_size or 1, sizes.recompute_modules or ()
    width = shape.config.get("moe_intermediate_size") or shape.config.get("intermediate_size") or 0
    divisions = [
        ("tensor_model_parallel_size", tensor, math.gcd(shape.heads, shape.key_heads), "key-value heads"),
        ("pipeline_model_parallel_size", stages, shape.layers, "layers"),
        ("virtual_pipeline_model_parallel_size", chunks, shape.layers // stages, "layers a stage"),
        ("expert_model_parallel_size", sizes.expert_model_parallel_size, shape.experts, "experts"),
        ("expert_tensor_parallel_size", sizes.expert_tensor_parallel_size or 1, width, "units an expert"),
    ]
    problems = [
        f"{name}: {size} does not divide the model's {count} {things}. Choose from: {_divisors(count)}"
        for name, size, count, things in divisions
        if count % size
    ]
    per_chunk = shape.layers // stages // chunks
    of_experts = ", ".join(name for name in modules if name in _EXPERT_MODULES)
    faults = {
        "expert_model_parallel_size: the model has no experts. Remove it": (
            not shape.experts and sizes.expert_model_parallel_size > 1
        ),
        "expert_tensor_parallel_size: the model has no experts. Remove it": (
            not shape.experts and sizes.expert_tensor_parallel_size
        ),
        "sequence_parallel: Megatron needs it for experts under tensor parallelism. Set it to true": (
            shape.experts and tensor > 1 and not sizes.sequence_parallel
        ),
        f"recompute_modules: the model has no experts. Remove {of_experts}": not shape.experts and of_experts,
        "recompute_modules: the model has no latent attention. Remove mla_up_proj": (
            "mla_up_proj" in modules and not shape.config.get("kv_lora_rank")
        ),
        f"recompute_num_layers: a GPU runs only {per_chunk} layers in a row. Lower it": (
            0 < per_chunk < (sizes.recompute_num_layers or 1)
        ),
    }
    if problems := problems + [fault for fault, is_present in faults.items() if is_present]:
        raise InputError("\n".join(f"{_KEY}.{problem}." for problem in problems))


def check_gpu_count(sizes: MegatronConfig, gpus: int, *, beside_a_sampler: bool) -> None:
    needed = fewest_gpus(sizes)
    if gpus > needed if beside_a_sampler and needed > 1 else gpus >= needed and gpus % needed == 0:
        return
    more = ", and one more to sample" * beside_a_sampler
    raise InputError(
        f"{_KEY}: these sizes need a multiple of {needed} GPUs{more}, and the job has {gpus}. "
        "Change the sizes, set resources.workers, or name another machine with --machine."
    )


def choose(shape: ModelShape, parameters: int, gpus: int, per_node: int, capacity: int) -> MegatronConfig:
    """The fewest GPUs a replica that hold its state: 6 bytes a weight, and 12 more that replicas divide.

    Tensor parallelism comes first, and stays within a node.
    """
    options = [
        (tensor, stages)
        for tensor in range(1, per_node + 1)
        for stages in range(1, gpus // tensor + 1)
        if not (shape.key_heads % tensor or per_node % tensor or shape.layers % stages or gpus % (tensor * stages))
    ]
    options.sort(key=lambda pair: (pair[0] * pair[1], pair[1]))
    room = _STATE_SHARE * capacity - 12 * parameters / gpus
    tensor, stages = next(((t, s) for t, s in options if 6 * parameters / (t * s) <= room), options[-1])
    return MegatronConfig.model_validate({"tensor_model_parallel_size": tensor, "pipeline_model_parallel_size": stages})


def parallel_sizes(sizes: MegatronConfig) -> dict[str, Any]:
    """Under the names that all three trainers take from Megatron, and with values that it accepts."""
    chunks = sizes.virtual_pipeline_model_parallel_size
    return {name: value for name, value in sizes if name.endswith("_parallel_size")} | {
        "virtual_pipeline_model_parallel_size": chunks if chunks != 1 else None,
        "sequence_parallel": sizes.sequence_parallel and sizes.tensor_model_parallel_size > 1,
    }


def recomputation(sizes: MegatronConfig) -> dict[str, Any]:
    is_full = sizes.recompute_granularity == "full"
    return {
        "recompute_granularity": sizes.recompute_granularity,
        "recompute_modules": list(sizes.recompute_modules or ["core_attn"]),
        "recompute_method": (sizes.recompute_method or "uniform") if is_full else None,
        "recompute_num_layers": (sizes.recompute_num_layers or 1) if is_full else None,
    }


def _divisors(count: int) -> str:
    return ", ".join(str(size) for size in range(1, min(count, 128) + 1) if count % size == 0)
