"""Models with random weights and a generated tokenizer, for checks that must run without a network."""

from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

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
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}

FAST = {
    "llama": _TINY | {"tie_word_embeddings": True},
    "qwen2": _TINY | _MIXED | {"use_sliding_window": True},
    "qwen3": _TINY | _MIXED | {"use_sliding_window": True, "head_dim": 16},
    "mistral": _TINY | {"sliding_window": WINDOW},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.0},
    "gemma3_text": _GEMMA,
    "gemma3": {
        "text_config": _GEMMA,
        "vision_config": _TOWER | {"image_size": 16, "patch_size": 8},
        "mm_tokens_per_image": 4,
        "initializer_range": 0.15,
    },
    "phi3": _TINY | {"sliding_window": WINDOW, "resid_pdrop": 0.1},
    "granite": _TINY | {"logits_scaling": 3.0, "attention_multiplier": 0.2, "embedding_multiplier": 2.0},
    "gpt2": {key: _TINY[key] for key in ("vocab_size", "initializer_range", "bos_token_id", "eos_token_id")}
    | {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 256, "scale_attn_by_inverse_layer_idx": True},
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
"""A logit scale; a window kept only in the mask; state-space layers; dropout outside a module; a scale of its own."""


def tokenizer() -> Any:
    """A token for each byte, and a few merges, so that one text has several spellings."""
    specials = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    merges = [("a", "a"), ("t", "h"), ("th", "e"), ("e", "r"), ("i", "n"), ("u", "s"), ("us", "er")]
    tokens = [*specials, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    core = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, merges))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(specials)
    return PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token=specials[0], eos_token=specials[2], chat_template=CHAT_TEMPLATE
    )


def save_tiny(folder: Path, family: str = "llama", seed: int = 0, **changes: Any) -> Path:
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **(FAST | PLAIN)[family] | changes))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # Biases and norms start at 0 or 1, where leaving them out would go unnoticed.
                parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder
