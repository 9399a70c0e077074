"""Which layouts a model can take. Its configuration is enough to tell."""

from collections.abc import Mapping
from typing import Any

from trimtab.core.errors import InputError
from trimtab.core.settings import ParallelDims
from trimtab.models.files import ModelFiles, rewrites_its_base
from trimtab.models.spec import ModelSpec, kv_cache_dims
from trimtab.recipe.schema import TuningConfig


def check_parallel_dims(dims: ParallelDims, spec: ModelSpec, tuning: TuningConfig, files: ModelFiles) -> None:
    if reason := _refusal(dims, spec, tuning, files):
        raise InputError(reason)


def _refusal(dims: ParallelDims, spec: ModelSpec, tuning: TuningConfig, files: ModelFiles) -> str | None:
    """Why the model cannot be laid out so, or None if it can."""
    sequence, tensor = dims.sequence_parallel, dims.tensor_parallel
    if dims.workers % (sequence * tensor):
        return (
            f"resources.workers: {dims.workers} is not a multiple of sequence_parallel × tensor_parallel, which is "
            f"{sequence * tensor}. Change one of the three."
        )
    if (dims.sharding or tensor > 1) and (what := _needing_whole_matrices(files.adapter_config or {}, tuning)):
        return (
            f"resources.{'sharding' if dims.sharding else 'tensor_parallel'}: {files.name} is {what}, which needs "
            "whole weights. Merge it first, with `trimtab export --to hf` or with peft, and name the result."
        )
    if sequence * tensor == 1:
        return None
    lacks_tensor = tensor > 1 and not spec.capabilities.tensor_parallel
    lacks_sequence = sequence > 1 and not spec.capabilities.sequence_parallel
    if lacks_tensor or lacks_sequence:
        return (
            f"resources.{'tensor' if lacks_tensor else 'sequence'}_parallel: {files.name} "
            f"({spec.config.model_type}) runs with its stock attention, whose heads trimtab cannot split. "
            "Remove this key. resources.sharding works for any model."
        )
    return _about_heads(sequence, tensor, spec, files) or _about_matrices(tensor, spec, tuning, files)


def _needing_whole_matrices(adapter: Mapping[str, Any], tuning: TuningConfig) -> str | None:
    start = adapter.get("init_lora_weights")
    if rewrites_its_base(start):
        return f"an adapter that rewrites its base as it loads ({start})"
    return "a DoRA adapter to be merged" if adapter.get("use_dora") and tuning.method == "full" else None


def _about_heads(sequence: int, tensor: int, spec: ModelSpec, files: ModelFiles) -> str | None:
    heads, key_heads = spec.text_config.num_attention_heads, kv_cache_dims(spec.text_config)[1]
    if key_heads % tensor:
        return (
            f"resources.tensor_parallel: {tensor} does not divide the {key_heads} key-value heads of {files.name}. "
            f"Choose from: {_divisors(key_heads)}."
        )
    if heads // tensor % sequence:
        left = f" that tensor_parallel leaves each worker, of the {heads}" if tensor > 1 else ""
        return (
            f"resources.sequence_parallel: {sequence} does not divide the {heads // tensor} attention heads{left} of "
            f"{files.name}. Choose from: {_divisors(heads // tensor)}."
        )
    return None


def _about_matrices(tensor: int, spec: ModelSpec, tuning: TuningConfig, files: ModelFiles) -> str | None:
    adapter = files.adapter_config or {}
    if tensor == 1:
        return None
    if tuning.method == "qlora":
        what = "the 4-bit weights of tuning.method: qlora"
    elif getattr(spec.config, "quantization_config", None):
        what = f"the quantized weights of {files.name}"
    elif adapter.get("use_dora") or adapter.get("lora_bias"):
        what = "an adapter with DoRA or with biases"
    else:
        return None
    return f"resources.tensor_parallel cannot split {what}. Remove this key, and use resources.sharding."


def _divisors(number: int) -> str:
    return ", ".join(str(each) for each in range(1, number + 1) if number % each == 0)
