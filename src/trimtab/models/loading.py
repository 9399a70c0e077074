"""Building a policy from its files."""

from dataclasses import replace
from typing import Any

import peft
import torch
from peft.tuners.lora import LoraLayer
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from trimtab.models import quantization
from trimtab.models.files import ModelFiles
from trimtab.models.kernels import KernelConfig
from trimtab.models.lora import add_adapter, enable_full_tuning, make_lean
from trimtab.models.policy import CriticModel, Policy
from trimtab.models.pretrained import explaining_failures, load_adapter, load_pretrained, read_adapter_config
from trimtab.models.spec import ModelSpec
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
    """`longest` is the most tokens that a sequence can have in training. `role` is policy, critic or teacher."""
    files.fetch_weights()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = _load_base(files, spec, tuning, device)
        if files.base:
            model = load_adapter(model, files, device)
        return make_policy(_tuned(model, files, tuning), spec, longest, role)


def tuned_skeleton(files: ModelFiles, spec: ModelSpec, tuning: TuningConfig) -> Any:
    """What `load_policy` makes of the files, on the meta device."""
    model = spec.skeleton(dtype=getattr(torch, tuning.dtype), attn_implementation=spec.attn_implementation)
    if tuning.method == "qlora":
        quantization.quantize_skeleton(model, getattr(torch, tuning.dtype))
    with torch.device("meta"):
        if files.base:
            config = read_adapter_config(files.folder)
            config.init_lora_weights, config.base_model_name_or_path = True, None
            with explaining_failures(files):
                model = peft.get_peft_model(model, config)
        return _tuned(model, files, tuning)


def make_policy(tuned: Any, spec: ModelSpec, longest: int, role: str, kernels: KernelConfig | None = None) -> Policy:
    tuned = tuned.requires_grad_(False) if role == "teacher" else tuned
    kernels = replace(kernels or KernelConfig.of(tuned.device), paths_off=spec.paths_off)
    if kernels.allows("fused_lora"):
        make_lean(tuned)
    policy = (CriticModel if role == "critic" else Policy)(tuned, capabilities=spec.capabilities, kernels=kernels)
    fix_rotary_tables(policy.model, longest)
    return policy


def _tuned(model: Any, files: ModelFiles, tuning: TuningConfig) -> Any:
    if tuning.method == "full":
        return enable_full_tuning(_merged(model) if files.base else model, tuning)
    model = model if files.base else add_adapter(model, tuning)
    # peft would record the folder in the cache, which means nothing on another machine.
    config = model.peft_config["default"]
    config.base_model_name_or_path, config.revision = files.root.name, files.root.commit
    return model


def _merged(tuned: Any) -> Any:
    """The base with its adapter merged in. LoRA on one side of tied embeddings unties them, or it would change both."""
    model = tuned.get_base_model()
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    if any(isinstance(layer, LoraLayer) for layer in (embeddings, head)) and embeddings.weight is head.weight:
        plain_head = head.get_base_layer() if isinstance(head, LoraLayer) else head
        plain_head.weight = torch.nn.Parameter(head.weight.detach().clone())
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    return tuned.merge_and_unload()


def _load_base(files: ModelFiles, spec: ModelSpec, tuning: TuningConfig, device: str) -> Any:
    model = load_pretrained(
        files.root,
        dtype=getattr(torch, tuning.dtype),
        device=device,
        in_four_bits=tuning.method == "qlora",
        trust_remote_code=spec.trust_remote_code,
        attn_implementation=spec.attn_implementation,
    )
    model.name_or_path = model.config.name_or_path = files.root.name
    return model


def fix_rotary_tables(model: Any, longest: int) -> None:
    """LongRoPE switches tables by the longest row in a batch, which would make results depend on batching.

    Dynamic scaling changes nothing within the context, but its check reads the device, which a CUDA graph forbids.
    """
    for module in model.modules():
        kind = getattr(module, "rope_type", None)
        if kind in ("longrope", "dynamic") and hasattr(module, "inv_freq"):
            module.inv_freq.copy_(ROPE_INIT_FUNCTIONS[kind](module.config, seq_len=longest)[0])
            module.rope_type = "default"
