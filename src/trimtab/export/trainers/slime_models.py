"""A model's architecture in Megatron's flags, which slime does not read from config.json."""

from dataclasses import dataclass
from typing import Any

from trimtab.export.trainers.megatron import Shape


@dataclass(frozen=True, kw_only=True)
class MegatronAttention:
    """What Megatron must be told about a family's attention, which its config.json does not say."""

    qkv_bias: bool = False
    qk_norm: bool = False


SPELT_OUT = {
    "llama": MegatronAttention(),
    "qwen2": MegatronAttention(qkv_bias=True),
    "qwen3": MegatronAttention(qk_norm=True),
    "qwen3_moe": MegatronAttention(qk_norm=True),
}
"""The model types whose flags `architecture_flags` writes."""
IN_ITS_SCRIPTS = (
    *("deepseek_v3", "deepseek_v32", "kimi_k2", "glm4", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa", "mimo"),
    *("minimax_m2", "qwen2_moe", "qwen3_5", "qwen3_5_moe", "qwen3_next"),
)
"""The other types that slime loads. Their flags are taken from its scripts/models."""


def rope_of(shape: Shape) -> dict[str, Any]:
    config = shape.config
    rope = {"rope_theta": config.get("rope_theta", 10_000)}
    rope |= config.get("rope_scaling") or config.get("rope_parameters") or {}
    return rope | {"rope_type": rope.get("rope_type") or rope.get("type") or "default"}


def architecture_flags(shape: Shape) -> dict[str, Any]:
    config, rope, attention = shape.config, rope_of(shape), SPELT_OUT[shape.config["model_type"]]
    flags = {
        "num-layers": shape.layers,
        "hidden-size": config["hidden_size"],
        "ffn-hidden-size": config["intermediate_size"],
        "num-attention-heads": shape.heads,
        "group-query-attention": True,
        "num-query-groups": shape.key_heads,
        "kv-channels": config.get("head_dim") or config["hidden_size"] // shape.heads,
        "vocab-size": config["vocab_size"],
        "swiglu": True,
        "disable-bias-linear": True,
        "add-qkv-bias": attention.qkv_bias,
        "qk-layernorm": attention.qk_norm,
        "normalization": "RMSNorm",
        "norm-epsilon": config.get("rms_norm_eps", 1e-6),
        "position-embedding-type": "rope",
        "rotary-base": int(rope["rope_theta"]),
        "use-rope-scaling": rope["rope_type"] == "llama3",
        "untie-embeddings-and-output-weights": not config.get("tie_word_embeddings", False),
    }
    if shape.experts:
        dense, every = config.get("mlp_only_layers") or (), config.get("decoder_sparse_step", 1)
        has_experts = [int(layer not in dense and (layer + 1) % every == 0) for layer in range(shape.layers)]
        flags |= {
            "num-experts": shape.experts,
            "moe-layer-freq": f"[{','.join(map(str, has_experts))}]",
            "moe-ffn-hidden-size": config["moe_intermediate_size"],
            "moe-router-topk": config["num_experts_per_tok"],
            "moe-router-score-function": "softmax",
            "moe-router-pre-softmax": not config.get("norm_topk_prob", False),
            "moe-router-dtype": "fp32",
            "moe-token-dispatcher-type": "alltoall",
            "moe-grouped-gemm": True,
            "moe-aux-loss-coeff": 0,
        }
    return flags
