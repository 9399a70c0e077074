"""Shrinks a model's config to that of the small model on which the self-check runs.

The check must fit in the run's memory and take seconds, so it cannot hold the real model twice. The small one keeps
what decides which code runs: the class, the head size, grouped KV heads, each type of layer, RoPE, biases, scales and
activations.
"""

from copy import deepcopy
from itertools import count
from typing import Any

from transformers import AutoConfig

from trimtab.core.fast_paths import SELF_CHECK_HIDDEN_SIZE, SELF_CHECK_LAYERS
from trimtab.models.families import family_of
from trimtab.models.spec import EXPERT_COUNT_KEYS, num_experts

CONTEXT = 256
TEXT_TOKENS = 250
"""The ids below this one are ordinary text. Special tokens, such as an image's, are given the ids after it."""

_KV_HEADS = 2
_EXPERTS = 4
_LIMITS = {
    # Shorter than the check's sequences, so that a window which is ignored or off by one shows.
    "sliding_window": 23,
    # Low enough to change the scores of random weights.
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping"), 3.0),
    # The dense layers that precede a mixture's first experts.
    **dict.fromkeys(("first_k_dense_replace", "num_dense_layers"), 1),
    **dict.fromkeys(("q_lora_rank", "kv_lora_rank", "hidden_size_per_layer_input", "moe_latent_size"), 64),
    "mamba_num_heads": 4,
    "n_groups": 2,
}
_MLP_WIDTH_KEYS = (
    *("intermediate_size", "n_inner", "moe_intermediate_size", "shared_intermediate_size"),
    *("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"),
)


def small_config(model_type: str, dtype: str) -> Any:
    """Return the config of a small model of a family, for a check that has no run to take one from."""
    return shrink_config(AutoConfig.for_model(model_type, **family_of(model_type).small_shape or {}), dtype, layers=2)


def shrink_config(original: Any, dtype: str, layers: int = SELF_CHECK_LAYERS) -> Any:
    """Return a small copy of a config. It has `layers` layers, or more if that many cannot include every type."""
    config = deepcopy(original)
    text = config.get_text_config()
    kept = _layers_to_keep(text, layers)
    overrides = _take_overrides(text, kept)
    _keep_layers(text, kept)
    _shrink_decoder(text)
    _shrink_recurrent_layers(text)
    if num_experts(text):
        _shrink_experts(text, dtype)
    if overrides:
        text.per_layer_config = overrides
    if getattr(config, "vision_config", None):
        _shrink_vision_encoder(config, text.hidden_size)
    if getattr(config, "audio_config", None):  # No run gives the model audio.
        config.audio_config = None
    special_ids = count(TEXT_TOKENS + 1)
    for part in (config, text):
        vars(part).pop("quantization_config", None)
        special = [name for name in vars(part) if name.endswith(("_token_id", "_token_index"))]
        for name in special:
            if getattr(part, name) is not None:
                setattr(part, name, next(special_ids))
    return config


def _layers_to_keep(text: Any, layers: int) -> list[int]:
    types = getattr(text, "layer_types", None) or [None] * text.num_hidden_layers
    one_of_each = [types.index(kind) for kind in dict.fromkeys(types)]
    if getattr(text, "num_kv_shared_layers", 0):  # Each type once with keys and values of its own, and once without.
        return one_of_each * 2
    first = list(range(len(types)))[:layers]
    later = [index for index in one_of_each if index >= layers - 1]
    return first[: layers - 1] + later if later else first


def _take_overrides(text: Any, kept: list[int]) -> dict[int, dict[str, Any]]:
    """Remove the settings that differ from layer to layer, and return those of the kept layers."""
    if not text.is_heterogeneous:
        return {}
    overrides = {}
    for new_index, index in enumerate(kept):
        values = {name: getattr(text.per_layer_config[index], name) for name in text.per_layer_attributes}
        if "num_key_value_heads" in values:
            is_usual = values["num_key_value_heads"] == vars(text)["num_key_value_heads"]
            values["num_key_value_heads"] = min(values["num_key_value_heads"], _KV_HEADS) if is_usual else 1
        overrides[new_index] = values
    text.per_layer_config = None
    return overrides


def _keep_layers(text: Any, kept: list[int]) -> None:
    num_layers = text.num_hidden_layers
    for name, value in vars(text).items():
        if name.endswith(("layer_types", "layers_block_type", "rope_layers")) and len(value or ()) >= num_layers:
            vars(text)[name] = [value[index] for index in kept]
    text.num_hidden_layers = len(kept)
    if getattr(text, "num_kv_shared_layers", 0):
        text.num_kv_shared_layers = len(kept) // 2


def _shrink_decoder(text: Any) -> None:
    heads = text.num_attention_heads
    kv_heads = getattr(text, "num_key_value_heads", None) or heads
    width_per_head, kept_kv_heads = text.hidden_size // heads, min(kv_heads, _KV_HEADS)
    group_size = min(heads // kv_heads, max(2, SELF_CHECK_HIDDEN_SIZE // (kept_kv_heads * width_per_head)))
    text.num_attention_heads = kept_kv_heads * group_size
    text.hidden_size = text.num_attention_heads * width_per_head
    _set_if_present(text, "num_key_value_heads", kept_kv_heads)

    # The remainders stay, so that a kernel's code for a last, partial tile runs here if it would in the run.
    text.vocab_size = 384 + text.vocab_size % 64
    _set_if_present(text, "vocab_size_per_layer_input", text.vocab_size)
    for name in _MLP_WIDTH_KEYS:
        if (width := getattr(text, name, None)) is not None:
            setattr(text, name, min(width, 256 + width % 64))

    text.max_position_embeddings = max(text.max_position_embeddings, CONTEXT)
    for name, limit in _LIMITS.items():
        if value := getattr(text, name, None):
            setattr(text, name, min(value, limit))


def _shrink_recurrent_layers(text: Any) -> None:
    if key_heads := getattr(text, "linear_num_key_heads", None):
        text.linear_num_key_heads = min(key_heads, _KV_HEADS)
        text.linear_num_value_heads = text.linear_num_value_heads // key_heads * text.linear_num_key_heads
    if head_dim := getattr(text, "mamba_d_head", None):  # Granite's heads must add up to its expanded width.
        text.mamba_n_heads = text.mamba_expand * text.hidden_size // head_dim
        text.mamba_n_groups = 1 if text.mamba_n_heads % text.mamba_n_groups else text.mamba_n_groups


def _shrink_experts(text: Any, dtype: str) -> None:
    """In 16 bits every token gets all the experts. Rounding would change its choice, which looks like a fault."""
    text.hidden_size += -text.hidden_size % 8  # `grouped_mm` needs rows of a multiple of 16 bytes.
    for name in EXPERT_COUNT_KEYS:
        _set_if_present(text, name, _EXPERTS)
    route_to_experts(text, 2 if dtype == "float32" else _EXPERTS)


def route_to_experts(text: Any, top_k: int) -> None:
    """Make a decoder's config send each token to `top_k` experts, chosen from all of them."""
    for name in ("num_experts_per_tok", "top_k_experts"):
        _set_if_present(text, name, top_k)
    for name in ("n_group", "topk_group"):
        _set_if_present(text, name, 1)


def _shrink_vision_encoder(config: Any, text_width: int) -> None:
    """The encoder is transformers' own on every path, so only the way in which its output is used matters."""
    vision = config.vision_config
    tokens_across = 3
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_heads": 2}
    sizes |= {"num_hidden_layers": 2, "depth": 2, "out_hidden_size": text_width, "num_position_embeddings": 16}
    sizes |= {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 64}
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
