"""The model families that become GGUF: what llama.cpp calls their settings and tensors, and how it lays those out.

llama.cpp fixes in its code much that transformers reads from a config. So each entry also says which settings a model
must have, and a model with other values is refused.
"""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from trimtab.export.gguf import NoGgufError

Settings = dict[str, Any]
"""GGUF metadata, without the architecture's name that starts each key. A value's Python type gives its GGUF type."""

UNUSUAL_PERIOD = "attention.sliding_window_pattern"
"""The setting for a Gemma model whose layers alternate unlike the released ones'. Older programs ignore it."""

_OUTER_TENSORS = {"embed_tokens": "token_embd", "norm": "output_norm", "lm_head": "output"}
_NORMS = {"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"}
_ATTENTION = {f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"} | {"self_attn.o_proj": "attn_output"}
_QK_NORMS = {f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"}
_MLP = {f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")}
_EXPERTS = {
    "mlp.gate": "ffn_gate_inp",
    "mlp.experts.gate_up_proj": "ffn_gate_exps ffn_up_exps",
    "mlp.experts.down_proj": "ffn_down_exps",
}
_GEMMA_NORMS = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_DECODER_LAYER = _NORMS | _ATTENTION | _MLP
_PARAMETER = re.compile(
    r"(?:model\.(?:language_model\.)?)?(?:layers\.(?P<layer>\d+)\.)?(?P<module>.+?)(?P<suffix>\.weight|\.bias)?"
)
_SILU = {"hidden_act": "silu"}
_GEMMA_SETTINGS = {"hidden_activation": "gelu_pytorch_tanh", "attention_bias": False}


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """How one model family is written. Its functions take the decoder's config."""

    name: str
    """llama.cpp's name for it."""
    layer_tensors: Mapping[str, str]
    """The GGUF name of each module in a decoder layer. Two names split the module's outputs in half."""
    required: Mapping[str, Any]
    """The config's values that llama.cpp takes for granted."""
    rope_types: tuple[str, ...] = ("default", "dynamic", "linear", "yarn")
    """The kinds of RoPE scaling that it supports. Dynamic scaling changes nothing within the context length."""
    settings: Callable[[Any], Settings] = lambda _: {}
    """Returns the metadata that is the family's own. It may refuse the config."""
    adjust: Callable[[Any, str, Tensor], Tensor] = lambda _config, _name, tensor: tensor
    """Converts a tensor, given its GGUF name."""
    has_sliding_window: bool = False
    """Whether llama.cpp applies the family's sliding window. If not, the context is limited to the window."""
    has_own_head: bool = True
    """Whether llama.cpp reads an LM head that is not tied to the embeddings."""
    ollama_tokenizers: tuple[str, ...] = ()
    """If Ollama before 0.30 runs the family in its own engine, the only kinds of tokenizer that it gets right."""

    def tensor_names(self, parameter: str) -> list[str]:
        """Return the GGUF names of a parameter of the decoder."""
        match = _PARAMETER.fullmatch(parameter)
        assert match
        layer, suffix = match["layer"], match["suffix"] or ".weight"
        names = (self.layer_tensors if layer else _OUTER_TENSORS).get(match["module"])
        if names is None:
            raise NoGgufError(f"llama.cpp has no place for its weight {parameter}")
        return [f"blk.{layer}.{name}{suffix}" if layer else name + suffix for name in names.split()]

    def metadata(self, config: Any) -> Settings:
        """Return all the settings of a decoder, or refuse one that llama.cpp would compute differently."""
        for key, value in self.required.items():
            _require(config, key, value)
        common = {
            "vocab_size": config.vocab_size,
            "context_length": self.context_length(config),
            "embedding_length": config.hidden_size,
            "feed_forward_length": config.intermediate_size,
            "block_count": config.num_hidden_layers,
            "attention.head_count": config.num_attention_heads,
            "attention.head_count_kv": config.num_key_value_heads,
            "attention.key_length": _head_dim(config),
            "attention.value_length": _head_dim(config),
            "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
        }
        return common | self._rope_settings(config) | self.settings(config)

    def context_length(self, config: Any) -> int:
        """Return the most tokens for which llama.cpp computes what transformers does."""
        slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
        window = getattr(config, "sliding_window", None) if slides and not self.has_sliding_window else None
        return int(min(config.max_position_embeddings, window or math.inf))

    def _rope_settings(self, config: Any) -> Settings:
        rope = rope_parameters(config)
        if (kind := rope["rope_type"]) not in self.rope_types:
            raise NoGgufError(f"llama.cpp does not apply {kind} RoPE scaling to a {config.model_type} model")
        # Of these families, only Phi-3 rotates a part of each head.
        fraction = rope.get("partial_rotary_factor", 1) if "longrope" in self.rope_types else 1
        settings: Settings = {
            "rope.freq_base": float(rope["rope_theta"]),
            "rope.dimension_count": int(_head_dim(config) * fraction),
        }
        if kind in ("linear", "yarn"):
            settings |= {"rope.scaling.type": kind, "rope.scaling.factor": float(rope["factor"])}
        if kind in ("yarn", "longrope"):
            settings["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
        if kind == "longrope":
            settings["rope.scaling.attn_factor"] = float(ROPE_INIT_FUNCTIONS[kind](config)[1])
        if kind == "yarn":
            usual: Settings = {"beta_fast": 32, "beta_slow": 1, "truncate": True}
            usual |= dict.fromkeys(("attention_factor", "mscale", "mscale_all_dim"), None)
            if unusual := [key for key, value in usual.items() if rope.get(key) not in (None, value)]:
                raise NoGgufError(f"llama.cpp and Ollama would not apply the {unusual[0]} of its YaRN scaling")
        return settings


def rope_parameters(config: Any) -> dict[str, Any]:
    """Return the RoPE settings of the layers with full attention."""
    parameters = getattr(config, "rope_parameters", None) or {}
    return dict(parameters.get("full_attention", parameters))


def rope_tensors(config: Any) -> dict[str, Tensor]:
    """Return the tensors by which llama.cpp divides the rotary frequencies, for Llama 3's scaling and LongRoPE."""
    rope = rope_parameters(config)
    if rope["rope_type"] == "longrope":
        return {f"rope_factors_{kind}.weight": torch.tensor(rope[f"{kind}_factor"]) for kind in ("long", "short")}
    if rope["rope_type"] == "llama3":
        scaled = ROPE_INIT_FUNCTIONS["llama3"](config)[0]
        unscaled = rope["rope_theta"] ** -(torch.arange(len(scaled), dtype=torch.float64) / len(scaled))
        return {"rope_freqs.weight": unscaled / scaled}
    return {}


def _head_dim(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def _require(config: Any, key: str, value: Any) -> None:
    if (actual := getattr(config, key, value)) != value and (actual or value):
        raise NoGgufError(f"its config has {key} = {actual}, and llama.cpp runs {config.model_type} only with {value}")


def _heads_fill_the_width(config: Any) -> Settings:
    _require(config, "head_dim", config.hidden_size // config.num_attention_heads)
    return {}


def _interleave_rotary_pairs(config: Any, name: str, tensor: Tensor) -> Tensor:
    """Reorder each query and key head. transformers rotates its two halves together, and llama.cpp adjacent pairs."""
    if ".attn_q." not in name and ".attn_k." not in name:
        return tensor
    return tensor.unflatten(0, (-1, 2, _head_dim(config) // 2)).transpose(1, 2).flatten(0, 2)


def _qwen3_moe_settings(config: Any) -> Settings:
    return {
        "expert_count": config.num_experts,
        "expert_used_count": config.num_experts_per_tok,
        "expert_feed_forward_length": config.moe_intermediate_size,
    }


def _granite_settings(config: Any) -> Settings:
    return {
        "attention.scale": float(config.attention_multiplier),
        "embedding_scale": float(config.embedding_multiplier),
        "residual_scale": float(config.residual_multiplier),
        "logit_scale": float(config.logits_scaling),
    }


def _smollm3_settings(config: Any) -> Settings:
    _require(config, "no_rope_layers", [int(layer % 4 != 3) for layer in range(config.num_hidden_layers)])
    return {}


def _gemma_settings(config: Any, usual_period: int) -> Settings:
    """Return what Gemma 2 and 3 share. One layer in each period has full attention, and the rest a sliding window."""
    is_full = [kind == "full_attention" for kind in config.layer_types]
    for period in (usual_period, *range(1, len(is_full) + 2)):
        if is_full == [(layer + 1) % period == 0 for layer in range(len(is_full))]:
            break
    else:
        raise NoGgufError("its layers with full attention are not evenly spaced, as llama.cpp needs them")
    _require(config, "use_bidirectional_attention", False)
    settings = {"attention.sliding_window": config.sliding_window}
    if period != usual_period:
        settings[UNUSUAL_PERIOD] = period
    if config.final_logit_softcapping:
        settings["final_logit_softcapping"] = float(config.final_logit_softcapping)
    return settings


def _gemma2_settings(config: Any) -> Settings:
    if not (config.attn_logit_softcapping and config.final_logit_softcapping):
        raise NoGgufError("llama.cpp always soft-caps Gemma 2's attention and logits, and its config does not")
    return _gemma_settings(config, 2) | {"attn_logit_softcapping": float(config.attn_logit_softcapping)}


def _gemma3_settings(config: Any) -> Settings:
    local = config.rope_parameters["sliding_attention"]
    if (local["rope_type"], local["rope_theta"]) != ("default", 10_000):
        raise NoGgufError("llama.cpp gives Gemma 3's sliding-window layers only plain RoPE with a base of 10,000")
    return _gemma_settings(config, 6)


def _adjust_gemma(query: str, layers_of_27b: int) -> Callable[[Any, str, Tensor], Tensor]:
    """Gemma's norms multiply by 1 + weight. llama.cpp guesses the attention's scale, so `query` makes up for that."""

    def adjust(config: Any, name: str, tensor: Tensor) -> Tensor:
        if name.endswith("norm.weight"):
            tensor = tensor.float() + 1
        if f".{query}." in name:
            is_27b = config.num_hidden_layers == layers_of_27b
            guess = config.hidden_size // config.num_attention_heads if is_27b else config.head_dim
            tensor = tensor.float() * math.sqrt(guess / config.query_pre_attn_scalar)
        return tensor

    return adjust


_LLAMA = Architecture(
    name="llama",
    layer_tensors=_DECODER_LAYER,
    required=_SILU,
    rope_types=("default", "dynamic", "linear", "yarn", "llama3"),
    adjust=_interleave_rotary_pairs,
)
_GEMMA3 = Architecture(
    name="gemma3",
    layer_tensors=_DECODER_LAYER | _QK_NORMS | _GEMMA_NORMS,
    required=_GEMMA_SETTINGS,
    rope_types=("default", "linear"),
    settings=_gemma3_settings,
    adjust=_adjust_gemma("attn_q_norm", layers_of_27b=62),
    has_sliding_window=True,
    ollama_tokenizers=("sentencepiece", "gpt-2"),
)

ARCHITECTURES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": Architecture(name="qwen2", layer_tensors=_DECODER_LAYER, required=_SILU, settings=_heads_fill_the_width),
    "qwen3": Architecture(
        name="qwen3",
        layer_tensors=_DECODER_LAYER | _QK_NORMS,
        required=_SILU | {"attention_bias": False},
        ollama_tokenizers=("qwen2",),
    ),
    "qwen3_moe": Architecture(
        name="qwen3moe",
        layer_tensors=_NORMS | _ATTENTION | _QK_NORMS | _EXPERTS,
        required=_SILU
        | {"attention_bias": False, "norm_topk_prob": True, "mlp_only_layers": [], "decoder_sparse_step": 1},
        settings=_qwen3_moe_settings,
        ollama_tokenizers=("qwen2",),
    ),
    "gemma2": Architecture(
        name="gemma2",
        layer_tensors=_DECODER_LAYER | _GEMMA_NORMS,
        required=_GEMMA_SETTINGS,
        rope_types=("default",),
        settings=_gemma2_settings,
        adjust=_adjust_gemma("attn_q", layers_of_27b=46),
        has_sliding_window=True,
        has_own_head=False,
    ),
    "gemma3": _GEMMA3,
    "gemma3_text": _GEMMA3,
    "phi3": Architecture(
        name="phi3",
        layer_tensors=_DECODER_LAYER | {"self_attn.qkv_proj": "attn_qkv", "mlp.gate_up_proj": "ffn_up"},
        required=_SILU,
        rope_types=("default", "longrope"),
        settings=_heads_fill_the_width,
    ),
    "granite": Architecture(
        name="granite",
        layer_tensors=_DECODER_LAYER,
        required=_SILU,
        settings=_granite_settings,
        adjust=_interleave_rotary_pairs,
    ),
    "smollm3": Architecture(
        name="smollm3",
        layer_tensors=_DECODER_LAYER,
        required=_SILU | {"attention_bias": False, "mlp_bias": False},
        settings=_smollm3_settings,
        adjust=_interleave_rotary_pairs,
    ),
}
"""The families by their `model_type`."""
