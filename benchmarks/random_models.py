"""Models with random weights and a generated tokenizer, for checks that must run without a network."""

import json
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, PreTrainedTokenizerFast

from trimtab.models.spec import auto_model_class

CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m['role'] }}\n{{ m['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
VOCABULARY = 272
WINDOW = 6

_TINY = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.15,
    "attention_dropout": 0.1,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_MIXED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"], "head_dim": 8}
_GEMMA = _TINY | _MIXED | {"query_pre_attn_scalar": 5}
_ENCODER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}

_TILED = {
    "text_config": _TINY | {"model_type": "llama", "vocab_size": 320},
    "vision_config": _ENCODER | {"image_size": 16, "patch_size": 4, "initializer_range": 0.15},
    "scale_factor": 2,
    "image_token_id": 266,
    "pad_token_id": 0,
    "initializer_range": 0.15,
}
_GRID_TEXT = _TINY | {"head_dim": 8, "rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}}
_GRID_ENCODER = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
_GRID_ENCODER |= {"patch_size": 4, "initializer_range": 0.15}
_GRID_IDS = {"image_token_id": 266, "vision_start_token_id": 267, "vision_end_token_id": 268, "video_token_id": 269}

_TOP_2 = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_LFM2 = _TINY | {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "conv_bias": True}
_LINEAR_THEN_FULL = {"layer_types": ["linear_attention", "full_attention"]}
_DELTA_NET = _TINY | _LINEAR_THEN_FULL | {"head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
_DELTA_NET |= {"linear_key_head_dim": 8, "linear_value_head_dim": 12}
_DELTA_MOE = _TOP_2 | {"num_experts": 4, "shared_expert_intermediate_size": 24}
_PARTIAL_MROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
_QWEN3_5 = _DELTA_NET | {"rope_parameters": _PARTIAL_MROPE}
_LATENT = _TINY | _TOP_2 | {"num_key_value_heads": 4, "n_routed_experts": 4, "kv_lora_rank": 12}
_LATENT |= {"qk_rope_head_dim": 4, "qk_nope_head_dim": 8}
_GEMMA4 = _TINY | _MIXED | {"num_hidden_layers": 4, "layer_types": 2 * _MIXED["layer_types"], "num_kv_shared_layers": 2}
_GEMMA4 |= {"global_head_dim": 16, "num_global_key_value_heads": 1, "attention_k_eq_v": True}
_GEMMA4 |= {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 8, "final_logit_softcapping": 2.0}
_GEMMA4 |= {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
_SCALED_QUERIES = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 32.0, "original_max_position_embeddings": 8}
_SCALED_QUERIES |= {"llama_4_scaling_beta": 0.3}
_MINISTRAL3 = _TINY | {"head_dim": 8, "sliding_window": WINDOW, "rope_parameters": _SCALED_QUERIES}
_INTERPOLATED_ENCODER = _GRID_ENCODER | {"num_position_embeddings": 16}
_DEEPSTACK_ENCODER = _INTERPOLATED_ENCODER | {"deepstack_visual_indexes": [0, 1]}

FAST = {
    "llama": _TINY | {"tie_word_embeddings": True},
    "qwen2": _TINY | _MIXED | {"use_sliding_window": True},
    "qwen3": _TINY | _MIXED | {"use_sliding_window": True, "head_dim": 16},
    "mistral": _TINY | {"sliding_window": WINDOW},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.0},
    "gemma3_text": _GEMMA,
    "gemma3": {
        "text_config": _GEMMA,
        "vision_config": _ENCODER | {"image_size": 16, "patch_size": 8},
        "mm_tokens_per_image": 4,
        "initializer_range": 0.15,
        "image_token_index": 266,
        "boi_token_index": 267,
        "eoi_token_index": 268,
    },
    "idefics3": _TILED,
    "smolvlm": _TILED,
    "qwen2_5_vl": _GRID_IDS
    | {
        "text_config": _GRID_TEXT | _MIXED | {"use_sliding_window": True},
        "vision_config": _GRID_ENCODER | {"window_size": 16, "fullatt_block_indexes": [1]},
    },
    "qwen3_vl": _GRID_IDS | {"text_config": _GRID_TEXT, "vision_config": _DEEPSTACK_ENCODER},
    "phi3": _TINY | {"sliding_window": WINDOW, "resid_pdrop": 0.1},
    "granite": _TINY | {"logits_scaling": 3.0, "attention_multiplier": 0.2, "embedding_multiplier": 2.0},
    "gpt2": {key: _TINY[key] for key in ("vocab_size", "initializer_range", "bos_token_id", "eos_token_id")}
    | {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 256, "scale_attn_by_inverse_layer_idx": True},
    "olmo3": _TINY | _MIXED,
    "smollm3": _TINY | _MIXED | {"use_sliding_window": True, "no_rope_layers": [0, 1]},
    "ministral3": _MINISTRAL3,
    "qwen3_moe": _TINY | _TOP_2 | {"num_experts": 4, "use_sliding_window": True, "sliding_window": WINDOW},
    "gpt_oss": _TINY | _MIXED | {"num_local_experts": 4, "num_experts_per_tok": 2, "max_position_embeddings": 131072},
    "lfm2": _LFM2 | {"block_auto_adjust_ff_dim": False},
    "lfm2_moe": _LFM2 | _TOP_2 | {"num_experts": 4, "num_dense_layers": 1},
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5 | _DELTA_MOE,
    "qwen3_next": _DELTA_NET | _DELTA_MOE,
    "nemotron_h": _TINY
    | _TOP_2
    | {"num_hidden_layers": 4, "hybrid_override_pattern": "ME*-", "head_dim": 8, "n_routed_experts": 4}
    | {"mamba_num_heads": 4, "mamba_head_dim": 8, "ssm_state_size": 6, "n_groups": 2, "chunk_size": 8}
    | {"moe_shared_expert_intermediate_size": 24},
    "granitemoehybrid": _TINY
    | _LINEAR_THEN_FULL
    | {"mamba_n_heads": 4, "mamba_d_state": 6, "mamba_chunk_size": 8, "num_local_experts": 4}
    | {"shared_intermediate_size": 24, "logits_scaling": 3.0, "attention_multiplier": 0.2},
    "gemma4_text": _GEMMA4,
    "deepseek_v3": _LATENT
    | {"q_lora_rank": 16, "v_head_dim": 8, "first_k_dense_replace": 1, "n_group": 2, "topk_group": 1},
    "glm4_moe_lite": _LATENT | {"q_lora_rank": None, "v_head_dim": 16},
    "qwen3_vl_moe": _GRID_IDS
    | {"text_config": _GRID_TEXT | _TOP_2 | {"num_experts": 4, "moe_intermediate_size": 24}}
    | {"vision_config": _DEEPSTACK_ENCODER},
    "qwen3_5": _GRID_IDS | {"text_config": _QWEN3_5, "vision_config": _INTERPOLATED_ENCODER},
    "qwen3_5_moe": _GRID_IDS | {"text_config": _QWEN3_5 | _DELTA_MOE, "vision_config": _INTERPOLATED_ENCODER},
    "gemma4": {
        "text_config": _GEMMA4
        | {"vocab_size": 320, "vocab_size_per_layer_input": 320, "pad_token_id": 5}
        | {"use_bidirectional_attention": "vision"},
        "vision_config": _ENCODER
        | {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 4, "pooling_kernel_size": 2, "standardize": True}
        | {"position_embedding_size": 280, "initializer_range": 0.15},
        "audio_config": _ENCODER | {"subsampling_conv_channels": [8, 4], "output_proj_dims": 16},
        "initializer_range": 0.15,
        "image_token_id": 266,
        "boi_token_id": 267,
        "eoi_token_id": 268,
        "video_token_id": 269,
        "audio_token_id": 270,
    },
    "mistral3": {
        "text_config": _MINISTRAL3 | {"model_type": "ministral3"},
        "vision_config": _ENCODER | {"model_type": "pixtral", "image_size": 16, "patch_size": 4},
        "image_token_index": 266,
    },
}
"""Every family of the fast path, with whatever sets it apart turned on."""

PLAIN = {
    "cohere": _TINY | {"logit_scale": 0.3},
    "phimoe": _TINY | {"sliding_window": WINDOW, "num_local_experts": 4},
    "mamba": {key: _TINY[key] for key in ("vocab_size", "hidden_size", "num_hidden_layers", "initializer_range")},
    "opt": _TINY | {"ffn_dim": 48, "word_embed_proj_dim": 16, "dropout": 0.1, "init_std": 0.15},
    "falcon_h1": _TINY
    | {"lm_head_multiplier": 0.4, "mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8},
}
"""Families outside the fast path. In order, they have a logit scale, a sliding window that only the mask applies,
state-space layers, dropout outside any module, and a multiplier on the LM head.
"""

_NORMALIZATION = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_TILES = {
    "tokens": {"image_token": "<image>", "fake_image_token": "<fake_token_around_image>"}
    | {"global_image_token": "<global-img>", "end_of_utterance_token": "<end_of_utterance>"}
    | {f"tile_{row}_{column}_token": f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)},
    "mark": "<image>",
    "processor": {"image_seq_len": 4},
    "images": _NORMALIZATION | {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}},
}
_GRIDS = {
    "tokens": {"image_token": "<|image_pad|>", "vision_bos_token": "<|vision_start|>"}
    | {"vision_eos_token": "<|vision_end|>", "video_token": "<|video_pad|>"},
    "mark": "<|vision_start|><|image_pad|><|vision_end|>",
    "processor": {},
    "images": _NORMALIZATION | {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 1024}},
}
VISION: dict[str, dict[str, Any]] = {
    "idefics3": _TILES | {"classes": ("Idefics3Processor", "Idefics3ImageProcessor")},
    "smolvlm": _TILES | {"classes": ("SmolVLMProcessor", "SmolVLMImageProcessor")},
    "qwen2_5_vl": _GRIDS | {"classes": ("Qwen2_5_VLProcessor", "Qwen2VLImageProcessor")},
    "qwen3_vl": _GRIDS | {"classes": ("Qwen3VLProcessor", "Qwen2VLImageProcessor")},
    **dict.fromkeys(
        ("qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), _GRIDS | {"classes": ("Qwen3VLProcessor", "Qwen2VLImageProcessor")}
    ),
    "gemma4": {
        "tokens": {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
        | {"video_token": "<|video|>", "audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"},
        "mark": "<|image|>",
        "processor": {},
        "images": {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70},
        "classes": ("Gemma4Processor", "Gemma4ImageProcessor"),
    },
    "gemma3": {
        "tokens": {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
        "mark": "<start_of_image>",
        "processor": {"image_seq_length": 4},
        "images": _NORMALIZATION | {"size": {"height": 16, "width": 16}},
        "classes": ("Gemma3Processor", "Gemma3ImageProcessor"),
    },
}
"""The families of `FAST` that take images, with what their tokenizers and processors need."""


def tiny_tokenizer(family: str = "llama") -> Any:
    """Return a tokenizer with a token per byte and a few merges, so that one text has several spellings."""
    specials = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    merges = [("a", "a"), ("t", "h"), ("th", "e"), ("e", "r"), ("i", "n"), ("u", "s"), ("us", "er")]
    tokens = [*specials, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    core = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, merges))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(specials)
    named, template = {}, CHAT_TEMPLATE
    if family in VISION:
        named, template = VISION[family]["tokens"], _template_with_images(family)
        core.add_special_tokens(list(named.values()))
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token=specials[0],
        eos_token=specials[2],
        chat_template=template,
        extra_special_tokens=named,
    )


def _template_with_images(family: str) -> str:
    """SmolVLM's own template shows only content that comes in parts, so ours for it does too."""
    parts = "{% for part in m['content'] %}{% if part['type'] == 'image' %}" + VISION[family]["mark"]
    parts += "{% elif part['type'] == 'text' %}{{ part['text'] }}{% endif %}{% endfor %}"
    either = "{% if m['content'] is string %}{{ m['content'] }}{% else %}" + parts + "{% endif %}"
    return CHAT_TEMPLATE.replace("{{ m['content'] }}", parts if FAST[family] is _TILED else either)


def save_tiny(folder: Path, family: str = "llama", seed: int = 0, **changes: Any) -> Path:
    torch.manual_seed(seed)
    config = AutoConfig.for_model(family, **deepcopy((FAST | PLAIN)[family] | changes))
    model = auto_model_class(config).from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            # Biases, norms and Gemma's projection start at 0 or 1, where leaving them out would go unnoticed.
            if parameter.ndim == 1 or not parameter.any():
                parameter += 0.1 * torch.randn_like(parameter)
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):  # As initialized, a state fades too fast for a wrong one to show.
                parameter.uniform_(-3, -1)
    model.save_pretrained(folder)
    tiny_tokenizer(family).save_pretrained(folder)
    if vision := VISION.get(family):
        processor, images = vision["classes"]
        files = {"processor": vision["processor"], "preprocessor": vision["images"] | {"image_processor_type": images}}
        for name, settings in files.items():
            (folder / f"{name}_config.json").write_text(json.dumps(settings | {"processor_class": processor}))
    return folder
