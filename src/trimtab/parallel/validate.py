"""Checks that a model supports a parallel layout, from its configuration alone."""

from trimtab.core.errors import InputError
from trimtab.core.settings import ParallelDims
from trimtab.models.cache_layout import kv_shape
from trimtab.models.files import ModelFiles, rewrites_its_base
from trimtab.models.spec import ModelSpec, num_experts
from trimtab.recipe.schema import TuningConfig


def check_parallel_dims(
    dims: ParallelDims, spec: ModelSpec, tuning: TuningConfig, files: ModelFiles, role: str = "policy"
) -> None:
    """Raise `InputError` if the model cannot be split as `dims` asks. A critic or a teacher may have no experts."""
    dims.check()
    if dims.expert_parallel > 1 and (role == "policy" or num_experts(spec.text_config) > 1):
        _check_experts(dims, spec, files)
    if dims.sharding or not dims.is_replicated:
        _check_adapter(dims, tuning, files)
    if dims.model_parallel_size > 1:
        _check_attention(dims, spec, files)
    if dims.tensor_parallel > 1:
        _check_matrices(spec, tuning, files)


def _check_adapter(dims: ParallelDims, tuning: TuningConfig, files: ModelFiles) -> None:
    adapter = files.adapter_config or {}
    if rewrites_its_base(init := adapter.get("init_lora_weights")):
        what = f"an adapter that rewrites its base as it loads ({init})"
    elif adapter.get("use_dora") and tuning.method == "full":
        what = "a DoRA adapter to be merged"
    else:
        return
    key = "sharding" if dims.sharding else "tensor_parallel" if dims.tensor_parallel > 1 else "expert_parallel"
    raise InputError(
        f"{files.name} is {what}, which needs whole weights.",
        key=f"resources.{key}",
        remedy="Merge it first, with `trimtab export --to hf` or with peft, and name the result.",
    )


def _check_experts(dims: ParallelDims, spec: ModelSpec, files: ModelFiles) -> None:
    count, model = num_experts(spec.text_config), f"{files.name} ({spec.config.model_type})"
    remedy = "Remove this key. resources.sharding works for any model."
    if count < 2:
        problem = f"{model} is a dense model, with no experts to divide."
    elif spec.unsupported:
        problem = f"{model} runs on the slow path, whose experts trimtab cannot divide."
    elif "routed_experts" in spec.paths_off:
        problem = "it needs the path routed_experts, which resources.fast_path or the self-check has turned off."
    elif dims.tensor_parallel > 1:
        problem, remedy = "it cannot be combined with tensor_parallel.", "Remove resources.tensor_parallel."
    elif count % dims.expert_parallel:
        problem = f"{dims.expert_parallel} does not divide the {count} experts of {files.name}."
        remedy = _suggest_divisors(count)
    else:
        return
    raise InputError(problem, key="resources.expert_parallel", remedy=remedy)


def _check_attention(dims: ParallelDims, spec: ModelSpec, files: ModelFiles) -> None:
    sp_size, tp_size = dims.sequence_parallel, dims.tensor_parallel
    lacks_tp = tp_size > 1 and not spec.capabilities.tensor_parallel
    lacks_sp = sp_size > 1 and not spec.capabilities.sequence_parallel
    if lacks_tp or lacks_sp:
        remedy = "Remove this key. resources.sharding works for any model."
        if not spec.capabilities.custom_attention:
            reason = "runs with its stock attention, whose heads trimtab cannot split"
        elif lacks_tp and spec.family.capabilities.tensor_parallel:
            reason = "has no tensor-parallel plan in this release of transformers that trimtab can apply"
        elif spec.family.state_shape:
            reason = "has recurrent layers, which trimtab cannot split across workers"
            remedy += " For long sequences, use resources.checkpointing and resources.offload."
        else:
            reason = "has layers whose matrices trimtab cannot split"
            remedy += " For long sequences, use resources.sequence_parallel."
        if lacks_tp and spec.capabilities.custom_attention and num_experts(spec.text_config) > 1:
            remedy += " To divide its experts, use resources.expert_parallel."
        key = "resources.tensor_parallel" if lacks_tp else "resources.sequence_parallel"
        raise InputError(f"{files.name} ({spec.config.model_type}) {reason}.", key=key, remedy=remedy)
    num_heads, num_kv_heads = spec.text_config.num_attention_heads, kv_shape(spec.text_config).heads
    if num_kv_heads % tp_size:
        problem = f"{tp_size} does not divide the {num_kv_heads} key-value heads of {files.name}."
        raise InputError(problem, key="resources.tensor_parallel", remedy=_suggest_divisors(num_kv_heads))
    if (heads_per_rank := num_heads // tp_size) % sp_size:
        after_tp = f" that tensor_parallel leaves each worker, of the {num_heads}" if tp_size > 1 else ""
        problem = f"{sp_size} does not divide the {heads_per_rank} attention heads{after_tp} of {files.name}."
        raise InputError(problem, key="resources.sequence_parallel", remedy=_suggest_divisors(heads_per_rank))


def _check_matrices(spec: ModelSpec, tuning: TuningConfig, files: ModelFiles) -> None:
    adapter = files.adapter_config or {}
    if tuning.method == "qlora":
        what = "the 4-bit weights of tuning.method: qlora"
    elif getattr(spec.config, "quantization_config", None):
        what = f"the quantized weights of {files.name}"
    elif adapter.get("use_dora") or adapter.get("lora_bias"):
        what = "an adapter with DoRA or with biases"
    else:
        return
    remedy = "Remove this key, and use resources.sharding."
    raise InputError(f"it cannot split {what}.", key="resources.tensor_parallel", remedy=remedy)


def _suggest_divisors(number: int) -> str:
    return f"Choose from: {', '.join(str(n) for n in range(1, number + 1) if number % n == 0)}."
