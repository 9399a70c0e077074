"""Gemma 3's vision encoder, in the layout that Ollama reads from the same file as the decoder."""

import re
from typing import Any

import torch
from gguf import GGMLQuantizationType as TensorType

from trimtab.export.gguf.architectures import Settings

_RENAMINGS = {
    r"^model\.vision_tower\.(vision_model\.)?(embeddings\.)?": "v.",
    r"^model\.multi_modal_projector\.": "mm.",
    r"encoder\.layers": "blk",
    r"self_attn\.([qkv])_proj": r"attn_\1",
    r"self_attn\.out_proj": "attn_output",
    r"projection_weight$": "projection.weight",
}


def vision_settings(config: Any) -> Settings:
    vision = config.vision_config
    return {
        "vision.block_count": vision.num_hidden_layers,
        "vision.embedding_length": vision.hidden_size,
        "vision.feed_forward_length": vision.intermediate_size,
        "vision.image_size": vision.image_size,
        "vision.patch_size": vision.patch_size,
        "vision.num_channels": vision.num_channels,
        "vision.attention.head_count": vision.num_attention_heads,
        "vision.attention.layer_norm_epsilon": float(vision.layer_norm_eps),
        "mm.tokens_per_image": config.mm_tokens_per_image,
    }


def is_vision_parameter(parameter: str) -> bool:
    return parameter.startswith(("model.vision_tower.", "model.multi_modal_projector."))


def vision_tensor_name(parameter: str) -> str:
    for pattern, replacement in _RENAMINGS.items():
        parameter = re.sub(pattern, replacement, parameter)
    return parameter


def vision_tensor_type(name: str, shape: tuple[int, ...]) -> TensorType:
    """The encoder is small and is never quantized. ggml's convolution takes only a float16 kernel."""
    return TensorType.F32 if len(shape) == 1 or "position_embedding" in name else TensorType.F16


def adjust_vision_tensor(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """Only the projector has Gemma's norm, which multiplies by 1 + weight."""
    return tensor.float() + 1 if "soft_emb_norm" in name else tensor
