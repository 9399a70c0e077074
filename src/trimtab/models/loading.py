"""Builds a `Policy` from a model's files and the recipe's `tuning` section."""

from dataclasses import replace
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from trimtab.models.experts import use_expert_sampling_kernel, use_routed_experts
from trimtab.models.files import ModelFiles
from trimtab.models.joined_projections import join_projections
from trimtab.models.kernels import KernelConfig
from trimtab.models.lora import add_adapter, enable_full_tuning, fuse_lora_layers, wrap_with_peft
from trimtab.models.policy import CriticModel, Policy
from trimtab.models.pretrained import load_adapter, load_pretrained, read_adapter_config
from trimtab.models.quantization import quantize_skeleton, use_fused_4bit_matmul
from trimtab.models.spec import ModelSpec, explain_load_errors
from trimtab.models.submodules import get_decoder
from trimtab.recipe.schema import TuningConfig


def load_policy(
    files: ModelFiles,
    spec: ModelSpec,
    tuning: TuningConfig,
    *,
    device: str,
    seed: int,
    longest: int,
    role: str = "policy",
) -> Policy:
    """Load the policy, the critic or the teacher, as `role` says, for sequences of up to `longest` tokens."""
    files.fetch_weights()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = _load_base(files, spec, tuning, device)
        if files.base:
            model = load_adapter(model, files, device)
        return make_policy(_apply_tuning(model, files, tuning), spec, longest, role)


def tuned_skeleton(files: ModelFiles, spec: ModelSpec, tuning: TuningConfig) -> Any:
    """Return the model that `load_policy` would wrap, on the meta device. No weights are read."""
    dtype = getattr(torch, tuning.dtype)
    model = spec.skeleton(dtype=dtype, attn_implementation=spec.attn_implementation)
    if tuning.method == "qlora":
        quantize_skeleton(model, dtype, first_layers=tuning.has_first_layers)
    with torch.device("meta"):
        if files.base:
            config = read_adapter_config(files.folder)
            config.init_lora_weights = True
            config.base_model_name_or_path = None
            with explain_load_errors(files):
                model = wrap_with_peft(model, config)
        return _apply_tuning(model, files, tuning)


def make_policy(tuned: Any, spec: ModelSpec, longest: int, role: str, kernels: KernelConfig | None = None) -> Policy:
    """Wrap a model that already has its adapter, if it gets one, and turn on the accelerated paths that it may use."""
    if role == "teacher":
        tuned.requires_grad_(False)
    kernels = replace(kernels or KernelConfig.of(tuned.device), paths_off=spec.paths_off)
    if kernels.allows("fused_lora"):
        fuse_lora_layers(tuned)
    use_routed_experts(tuned, kernels)
    if spec.capabilities.kv_cache and kernels.uses_triton("triton_experts"):
        use_expert_sampling_kernel(tuned)
    policy_class = CriticModel if role == "critic" else Policy
    policy = policy_class(tuned, capabilities=spec.capabilities, kernels=kernels)
    fix_rotary_tables(policy.model, longest)
    if spec.capabilities.compiled_layers:
        is_cpu_float32 = kernels.device == "cpu" and policy.model.dtype == torch.float32  # It has kernels of its own.
        if kernels.allows("joined_projections") and not is_cpu_float32:
            join_projections(get_decoder(policy.model))
        if kernels.allows("fused_4bit_matmul") and kernels.device == "cuda":
            use_fused_4bit_matmul(get_decoder(policy.model))
    return policy


def fix_rotary_tables(model: Any, longest: int) -> None:
    """Set LongRoPE and dynamic RoPE scaling once, to the frequencies for sequences of `longest` tokens.

    LongRoPE would switch tables by the longest entry in a batch, which would make results depend on batching. Dynamic
    scaling changes nothing within the context length, but its check syncs with the host, which a CUDA graph forbids.
    """
    for module in model.modules():
        rope_type = getattr(module, "rope_type", None)
        if rope_type in ("longrope", "dynamic") and hasattr(module, "inv_freq"):
            module.inv_freq.copy_(ROPE_INIT_FUNCTIONS[rope_type](module.config, seq_len=longest)[0])
            module.rope_type = "default"


def _load_base(files: ModelFiles, spec: ModelSpec, tuning: TuningConfig, device: str) -> Any:
    model = load_pretrained(
        files.root,
        dtype=getattr(torch, tuning.dtype),
        device=device,
        load_in_4bit=tuning.method == "qlora",
        trust_remote_code=spec.trust_remote_code,
        first_layers=tuning.has_first_layers,
        attn_implementation=spec.attn_implementation,
    )
    model.name_or_path = model.config.name_or_path = files.root.name
    return model


def _apply_tuning(model: Any, files: ModelFiles, tuning: TuningConfig) -> Any:
    """Choose the trainable weights. If `files` is an adapter, LoRA continues to train it and full tuning merges it."""
    if tuning.method == "full":
        return enable_full_tuning(_merge_adapter(model) if files.base else model, tuning)
    if not files.base:
        model = add_adapter(model, tuning)
    # peft would record the folder in the cache, which means nothing on another machine.
    config = model.peft_config["default"]
    config.base_model_name_or_path, config.revision = files.root.name, files.root.commit
    return model


def _merge_adapter(tuned: Any) -> Any:
    """Merge an adapter into its base. Tied embeddings with LoRA on one side are untied, or both sides would change."""
    model = tuned.get_base_model()
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    if any(isinstance(layer, LoraLayer) for layer in (embeddings, head)) and embeddings.weight is head.weight:
        base_head = head.get_base_layer() if isinstance(head, LoraLayer) else head
        base_head.weight = torch.nn.Parameter(head.weight.detach().clone())
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    return tuned.merge_and_unload()
