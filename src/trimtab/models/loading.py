"""Building a policy from its files."""

from typing import Any

import peft
import torch
from transformers import AutoModelForCausalLM
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from trimtab.core.errors import InputError
from trimtab.models import attention
from trimtab.models.architecture import Architecture, unloadable
from trimtab.models.files import ModelFiles
from trimtab.models.lean_lora import make_lean
from trimtab.models.policy import Policy
from trimtab.models.tuning import add_adapter
from trimtab.recipe.schema import Tuning


def load_policy(
    files: ModelFiles, architecture: Architecture, tuning: Tuning, *, device: str, seed: int, longest: int
) -> Policy:
    """`longest` is the most tokens that a sequence of the run can have."""
    files.fetch_weights()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        try:
            model = _load_base(files, architecture, getattr(torch, tuning.dtype), device)
            if files.base:
                model = peft.PeftModel.from_pretrained(model, files.folder, is_trainable=True, torch_device=device)
        except (InputError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise unloadable(files, error) from None
        if tuning.method == "full":
            model = (model.merge_and_unload() if files.base else model).requires_grad_()
        elif not files.base:
            model = add_adapter(model, tuning)
    if tuning.method == "lora":
        # peft would record the folder in the cache, which means nothing on another machine.
        config = model.peft_config["default"]
        config.base_model_name_or_path, config.revision = files.root.name, files.root.commit
        make_lean(model)
    policy = Policy(model, fast=architecture.fast)
    _fix_rotary_tables(policy.model, longest)
    return policy


def _load_base(files: ModelFiles, architecture: Architecture, dtype: torch.dtype, device: str) -> Any:
    model, report = AutoModelForCausalLM.from_pretrained(
        files.root.folder,
        dtype=dtype,
        device_map=device,
        attn_implementation={"": attention.register(), "text_config": attention.register()}
        if architecture.fast
        else None,
        trust_remote_code=architecture.trust_remote_code,
        output_loading_info=True,
    )
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"model: {files.root.name} lacks {len(missing)} of its weights, such as {missing[0]}. "
            "They would be random. Name a complete causal language model."
        )
    model.name_or_path = model.config.name_or_path = files.root.name
    return model


def _fix_rotary_tables(model: Any, longest: int) -> None:
    """LongRoPE switches tables by the longest row in a batch, which would make results depend on batching.

    Dynamic scaling changes nothing within the context, but its check reads the device, which a CUDA graph forbids.
    """
    for module in model.modules():
        kind = getattr(module, "rope_type", None)
        if kind in ("longrope", "dynamic") and hasattr(module, "inv_freq"):
            module.inv_freq.copy_(ROPE_INIT_FUNCTIONS[kind](module.config, seq_len=longest)[0])
            module.rope_type = "default"
