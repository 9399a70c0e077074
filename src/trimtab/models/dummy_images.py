"""Makes dummy images from a model's config alone, with which the planner and the self-check run its vision encoder."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trimtab.core.records import Image
from trimtab.models.families import ImageLayout
from trimtab.models.submodules import get_decoder
from trimtab.models.vision_encoder import (
    TILES_PER_PASS,
    VisionEncoder,
    image_rules,
    image_support,
    patch_positions,
    pooled_token_budget,
    tokens_per_tile,
)

_DEFAULT_PIXELS = 2**20
_MAX_TILES = 17
_DEFAULT_POOLED_TOKENS = 280


def estimate_image_tokens(config: Any, max_pixels: int | None) -> int:
    """Estimate an image's tokens without the processor, taking it to be as large as `max_pixels` or a megapixel."""
    vision = config.vision_config
    if merge := image_rules(config).spatial_merge_size:
        return max(1, (max_pixels or _DEFAULT_PIXELS) // (vision.patch_size * merge) ** 2)
    if image_support(config).layout is ImageLayout.SQUARE:
        return int(config.mm_tokens_per_image)
    if image_support(config).layout is ImageLayout.POOLED:
        side = vision.patch_size * vision.pooling_kernel_size
        return pooled_token_budget(max_pixels, side) if max_pixels else _DEFAULT_POOLED_TOKENS
    tiles = min(max_pixels // vision.image_size**2, _MAX_TILES) if max_pixels else _MAX_TILES
    return max(1, tiles) * tokens_per_tile(config)


def dummy_image(config: Any, tokens: int, name: str, start: int = 0) -> Image:
    """Return a blank image of `tokens` tokens, placed at `start` in its sequence. Its pixels take no memory."""
    vision = config.vision_config
    other_inputs = {}
    height = next(height for height in range(math.isqrt(tokens), 0, -1) if tokens % height == 0)
    if merge := image_rules(config).spatial_merge_size:
        other_inputs["image_grid_thw"] = np.array([[1, height * merge, tokens // height * merge]])
        shape: tuple[int, ...] = tokens * merge**2, 3 * vision.temporal_patch_size * vision.patch_size**2
    elif image_support(config).layout is ImageLayout.SQUARE:
        shape = 1, 3, vision.image_size, vision.image_size
    elif image_support(config).layout is ImageLayout.POOLED:
        pool = vision.pooling_kernel_size
        other_inputs["image_position_ids"] = patch_positions(tokens // height * pool, height * pool)[None]
        shape = 1, tokens * pool**2, 3 * vision.patch_size**2
    else:
        shape = 1, math.ceil(tokens / tokens_per_tile(config)), 3, vision.image_size, vision.image_size
    pixels = np.broadcast_to(np.float32(0), shape)
    return Image(name, np.arange(start, start + tokens), {"pixel_values": pixels} | other_inputs)


def encode(model: Any, image: Image, pixels: Tensor) -> Tensor:
    """Run the model's vision encoder on a dummy image, with `pixels` as its pixel values."""
    inputs: Any = {**image.inputs, "pixel_values": pixels}
    return VisionEncoder(model).embeddings(Image(image.digest, image.places, inputs), torch.device("cpu"))


def encoder_passes(image: Image) -> int:
    """Return the number of passes in which the fast path encodes the image. Only a tiled image takes several."""
    pixels = image.inputs["pixel_values"]
    return math.ceil(pixels.shape[1] / TILES_PER_PASS) if pixels.ndim == 5 else 1


def embeddings_shape(config: Any, tokens: int) -> tuple[int, int, int]:
    """Return the shape of what `VisionEncoder.embeddings` gives for an image of `tokens` tokens."""
    levels = 1 + len(getattr(config.vision_config, "deepstack_visual_indexes", ()))
    return levels, tokens, config.get_text_config().hidden_size


def vision_encoder_layers(model: Any) -> nn.ModuleList:
    """Return the vision encoder's stack of layers, which is the longest module list outside the decoder."""
    in_decoder = set(get_decoder(model).modules())
    searched = getattr(model.base_model, "vision_tower", model)  # Gemma 4's audio encoder has such a list too.
    return max((m for m in searched.modules() if isinstance(m, nn.ModuleList) and m not in in_decoder), key=len)
