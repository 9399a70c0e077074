"""Builds a small random model with another model's class and settings, and the fixed sequences that it is run on.

The check must fit in the run's memory and take seconds, so it cannot hold the real model twice. The small one keeps
what decides which code runs: the class, the head size, grouped KV heads, each type of layer, RoPE, biases, scales and
activations.
"""

import math
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoConfig
from transformers.pytorch_utils import Conv1D

from trimtab.core.fast_paths import SELF_CHECK_HIDDEN_SIZE, SELF_CHECK_LAYERS
from trimtab.core.records import ModelInput, Sample
from trimtab.models.dummy_images import dummy_image
from trimtab.models.families import family_of
from trimtab.models.hub_kernels import without_hub_kernels
from trimtab.models.spec import ModelSpec, auto_model_class
from trimtab.selfcheck.case import Case, ModelUsage

CONTEXT = 256
TEXT_TOKENS = 250
"""The ids below this one are ordinary text. Special tokens, such as an image's, are given the ids after it."""

_IMAGE_TOKENS = 18
_KV_HEADS = 2
_WINDOW = 23
"""This is shorter than the check's sequences, so that a window which is ignored or off by one shows."""
_SOFTCAP = 3.0
"""This is low enough to change the scores of random weights."""


def case_for(spec: ModelSpec, usage: ModelUsage) -> Case:
    """Return the case that represents a run of this model.

    A family without tree attention runs its own layers. Its accelerated paths, LoRA and the LM head, do not depend on
    the class, so they are checked on a Llama. What the real class does to its logits is probed when it is loaded.
    """
    config = _shrink(spec.config) if spec.capabilities.custom_attention else small_config("llama")
    return Case(config, usage, spec.capabilities)


def small_config(model_type: str) -> Any:
    """Return the config of a small model of a family, for a check that has no run to take one from."""
    return _shrink(AutoConfig.for_model(model_type, **family_of(model_type).small_shape), layers=2)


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
        else:
            is_transposed = isinstance(model.get_submodule(name.rpartition(".")[0]), Conv1D)
            fan_in = weight.shape[0] if is_transposed else weight[0].numel()
            values = noise / math.sqrt(fan_in)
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


def _shrink(original: Any, layers: int = SELF_CHECK_LAYERS) -> Any:
    config = deepcopy(original)
    text = config.get_text_config()
    _shrink_decoder(text, layers)
    if hasattr(config, "vision_config"):
        _shrink_vision_encoder(config, text.hidden_size)
    for part in (config, text):
        vars(part).pop("quantization_config", None)
        special = [name for name in vars(part) if name.endswith(("_token_id", "_token_index"))]
        for number, name in enumerate(special):
            if getattr(part, name) is not None:
                setattr(part, name, TEXT_TOKENS + 1 + number)
    return config


def _shrink_decoder(text: Any, layers: int) -> None:
    if layer_types := getattr(text, "layer_types", None):
        first = layer_types[: layers - 1]
        later = [kind for kind in dict.fromkeys(layer_types) if kind not in first]
        text.layer_types = first + (later or layer_types[layers - 1 : layers])
    text.num_hidden_layers = len(text.layer_types) if layer_types else min(layers, text.num_hidden_layers)

    heads = text.num_attention_heads
    kv_heads = getattr(text, "num_key_value_heads", None) or heads
    width_per_head, kept_kv_heads = text.hidden_size // heads, min(kv_heads, _KV_HEADS)
    group_size = min(heads // kv_heads, max(2, SELF_CHECK_HIDDEN_SIZE // (kept_kv_heads * width_per_head)))
    text.num_attention_heads = kept_kv_heads * group_size
    text.hidden_size = text.num_attention_heads * width_per_head
    _set_if_present(text, "num_key_value_heads", kept_kv_heads)

    # The remainders stay, so that a kernel's code for a last, partial tile runs here if it would in the run.
    text.vocab_size = 384 + text.vocab_size % 64
    for name in ("intermediate_size", "n_inner"):
        if (width := getattr(text, name, None)) is not None:
            setattr(text, name, min(width, 256 + width % 64))

    text.max_position_embeddings = max(text.max_position_embeddings, CONTEXT)
    limits = {"sliding_window": _WINDOW, "attn_logit_softcapping": _SOFTCAP, "final_logit_softcapping": _SOFTCAP}
    for name, limit in limits.items():
        if value := getattr(text, name, None):
            setattr(text, name, min(value, limit))


def _shrink_vision_encoder(config: Any, text_width: int) -> None:
    """The encoder is transformers' own on every path, so only the way in which its output is used matters."""
    vision = config.vision_config
    tokens_across = 3
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_heads": 2}
    sizes |= {"num_hidden_layers": 2, "depth": 2, "out_hidden_size": text_width, "num_position_embeddings": 16}
    sizes["image_size"] = vision.patch_size * getattr(config, "scale_factor", 2) * tokens_across
    for name, size in sizes.items():
        _set_if_present(vision, name, size)
    _set_if_present(vision, "fullatt_block_indexes", [1])
    if deepstack := getattr(vision, "deepstack_visual_indexes", None):
        vision.deepstack_visual_indexes = [0, 1][: len(deepstack)]
    _set_if_present(config, "mm_tokens_per_image", tokens_across**2)


def _set_if_present(config: Any, name: str, value: Any) -> None:
    if getattr(config, name, None) is not None:
        setattr(config, name, value)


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
