"""Builds a small random model with another model's class and settings, and the fixed sequences that it is run on."""

import math
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from trimtab.core.records import ModelInput, Sample
from trimtab.models.dummy_images import dummy_image
from trimtab.models.expert_settings import is_mixture
from trimtab.models.hub_kernels import without_hub_kernels
from trimtab.models.spec import ModelSpec, auto_model_class
from trimtab.selfcheck.case import Case, ModelUsage
from trimtab.selfcheck.small_config import TEXT_TOKENS, shrink_config, small_config

_IMAGE_TOKENS = 18


def case_for(spec: ModelSpec, usage: ModelUsage) -> Case:
    """Return the case that represents a run of this model.

    A family without tree attention runs its own layers. Its accelerated paths do not depend on the class, so they are
    checked on a Llama, or on a Qwen3 MoE if it has experts. What the real class does to its logits is probed later.
    """
    stand_in = "qwen3_moe" if is_mixture(spec.config.to_dict()) else "llama"
    has_fast_path = spec.capabilities.custom_attention
    config = shrink_config(spec.config, usage.dtype) if has_fast_path else small_config(stand_in, usage.dtype)
    return Case(config, usage, spec.capabilities)


def random_weights(config: Any, dtype: torch.dtype) -> dict[str, Tensor]:
    """Return weights, rounded to `dtype`, under which every layer has a clear effect on the output.

    Under transformers' own initialization attention is nearly uniform, and a wrong position would go unnoticed.
    """
    generator = torch.Generator().manual_seed(0)
    model = build_model(config, torch.float32)
    weights: dict[str, Tensor] = {}
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        if weight.ndim == 1:  # Norms start at 1 and biases at 0, where leaving them out would change nothing.
            values = weight.detach() + 0.2 * noise
            if name.endswith(".q_norm.weight") and model.get_submodule(name.rsplit(".", 2)[0]).scaling == 1:
                values /= math.sqrt(len(values))  # Gemma 4 does not scale its scores, which would magnify rounding.
        else:
            is_transposed = isinstance(model.get_submodule(name.rpartition(".")[0]), Conv1D)
            fan_in = weight.shape[0] if is_transposed else weight[0].numel()
            values = noise / math.sqrt(weight.shape[-1] if weight.ndim == 3 else fan_in)  # Experts are stacked.
        weights[name] = values.to(dtype)
    return weights


def build_model(
    config: Any, dtype: torch.dtype, attention: Any = "eager", weights: dict[str, Tensor] | None = None
) -> Any:
    """Build the stock model on the CPU, without changing the state of torch's global generator."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        config = without_hub_kernels(deepcopy(config))
        model = auto_model_class(config).from_config(config, dtype=dtype, attn_implementation=attention)
    with torch.no_grad():
        for name, values in (weights or {}).items():
            model.get_parameter(name).copy_(values)
    return model.eval()


def sample_prompts(case: Case) -> list[ModelInput]:
    """Return two prompts that share a prefix, each with an image if the run has any, and a prompt of one token."""
    opening = append_text(ModelInput(np.empty(0, dtype=np.int64)), 11, seed=0)
    openings = [_append_image(opening, case, seed) if case.usage.images else opening for seed in (1, 2)]
    return [append_text(openings[0], 59, seed=1), append_text(openings[1], 18, seed=2), ModelInput(opening.ids[-1:])]


def training_samples(case: Case) -> list[Sample]:
    """Return samples that branch at three depths, with enough tokens in the loss for two chunks of the LM head."""
    long, short, single = sample_prompts(case)
    trunk = append_text(long, 13, seed=3)
    branches = [
        (long, append_text(trunk, 54, seed=4)),
        (long, append_text(trunk, 5, seed=5)),
        (long, append_text(long, 1, seed=6)),
        (short, append_text(short, 37, seed=7)),
        (single, append_text(single, 9, seed=8)),
    ]
    return [
        Sample(whole.ids, np.arange(len(whole.ids)) >= len(prompt.ids), images=whole.images)
        for prompt, whole in branches
    ]


def append_text(tokens: ModelInput, count: int, *, seed: int) -> ModelInput:
    """Return the sequence with `count` random tokens appended."""
    ids = np.random.default_rng(seed).integers(0, TEXT_TOKENS, count)
    return replace(tokens, ids=np.concatenate([tokens.ids, ids]))


def _append_image(tokens: ModelInput, case: Case, seed: int) -> ModelInput:
    count = getattr(case.config, "mm_tokens_per_image", _IMAGE_TOKENS)
    image = dummy_image(case.config, count, name=str(seed), start=len(tokens.ids))
    pixels = np.random.default_rng(seed).standard_normal(image.inputs["pixel_values"].shape, dtype=np.float32)
    image = replace(image, inputs={**image.inputs, "pixel_values": pixels})
    ids = np.concatenate([tokens.ids, np.full(count, case.config.image_token_id)])
    return ModelInput(ids, (*tokens.images, image))
