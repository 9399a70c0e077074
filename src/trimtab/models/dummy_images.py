"""Pictures of a given number of tokens, from a model's configuration alone, and what its tower takes for one."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trimtab.core.records import Image
from trimtab.models.families import ImageLayout
from trimtab.models.submodules import get_decoder
from trimtab.models.vision_encoder import TILES_AT_ONCE, VisionEncoder, image_layout, image_rules

_USUAL_PIXELS = 2**20
_MOST_TILES = 17


def estimate_image_tokens(config: Any, max_pixels: int | None) -> int:
    """Without its processor, a picture is taken to be as large as `max_pixels`, or a megapixel."""
    vision_encoder = config.vision_config
    if merge := image_rules(config).grid_merge:
        return max(1, (max_pixels or _USUAL_PIXELS) // (vision_encoder.patch_size * merge) ** 2)
    if image_layout(config) is ImageLayout.SQUARE:
        return int(config.mm_tokens_per_image)
    tiles = min(max_pixels // vision_encoder.image_size**2, _MOST_TILES) if max_pixels else _MOST_TILES
    return max(1, tiles) * _tile_tokens(config)


def dummy_image(config: Any, tokens: int, name: str, start: int = 0) -> Image:
    """Its pixels take no memory."""
    vision_encoder, others = config.vision_config, {}
    if merge := image_rules(config).grid_merge:
        rows = next(rows for rows in range(math.isqrt(tokens), 0, -1) if tokens % rows == 0)
        others["image_grid_thw"] = np.array([[1, rows * merge, tokens // rows * merge]])
        shape: tuple[int, ...] = (
            tokens * merge**2,
            3 * vision_encoder.temporal_patch_size * vision_encoder.patch_size**2,
        )
    elif image_layout(config) is ImageLayout.SQUARE:
        shape = 1, 3, vision_encoder.image_size, vision_encoder.image_size
    else:
        shape = 1, -(-tokens // _tile_tokens(config)), 3, vision_encoder.image_size, vision_encoder.image_size
    return Image(
        name, np.arange(start, start + tokens), {"pixel_values": np.broadcast_to(np.float32(0), shape)} | others
    )


def encode(model: Any, image: Image, pixels: Tensor) -> Tensor:
    inputs: Any = {**image.inputs, "pixel_values": pixels}
    return VisionEncoder(model).embeddings(Image(image.digest, image.places, inputs), torch.device("cpu"))


def encoder_passes(image: Image) -> int:
    """In how many passes the fast path encodes the image. Only one that is cut into tiles takes several."""
    pixels = image.inputs["pixel_values"]
    return math.ceil(pixels.shape[1] / TILES_AT_ONCE) if pixels.ndim == 5 else 1


def embeddings_shape(config: Any, tokens: int) -> tuple[int, int, int]:
    depths = 1 + len(getattr(config.vision_config, "deepstack_visual_indexes", ()))
    return depths, tokens, config.get_text_config().hidden_size


def vision_encoder_layers(model: Any) -> nn.ModuleList:
    inside = set(get_decoder(model).modules())
    return max((m for m in model.modules() if isinstance(m, nn.ModuleList) and m not in inside), key=len)


def _tile_tokens(config: Any) -> int:
    vision_encoder = config.vision_config
    return int((vision_encoder.image_size // vision_encoder.patch_size) ** 2 // config.scale_factor**2)
