"""Feeds images to a vision-language model.

On the fast path, `VisionEncoder` turns each image into embeddings for the decoder. On the slow path, `stock_inputs`
builds the arguments with which transformers does that itself.
"""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trimtab.core.records import Ids, Image, ModelInput
from trimtab.models.families import ImageAttention, ImageLayout, ImageSupport, family_of
from trimtab.models.packing import ImageRules
from trimtab.models.spec import find_image_support
from trimtab.models.submodules import vision_encoder_weights

EMBEDDING_CACHE_BYTES = 2**27
"""The host memory for a frozen encoder's latest outputs, so that the sampler and the learner encode an image once."""

TILES_PER_PASS = 2

_POOLED_TOKEN_BUDGETS = (70, 140, 280, 560, 1120)
"""The numbers of tokens per image that Gemma 4's processor accepts."""


class VisionEncoder:
    """Runs a model's vision encoder, with its stock attention, and caches the outputs if it is frozen."""

    def __init__(self, model: Any) -> None:
        self._body = model.base_model
        self._encode = _ENCODERS[image_support(model.config).layout]
        self.frozen = not any(weight.requires_grad for weight in vision_encoder_weights(model))
        self._cache: OrderedDict[str, Tensor] = OrderedDict()

    def embeddings(self, image: Image, device: torch.device) -> Tensor:
        """Return [levels, tokens, hidden]: the decoder's input, then any of Qwen3-VL's DeepStack features."""
        if image.digest in self._cache:
            self._cache.move_to_end(image.digest)
            return self._cache[image.digest].to(device)
        inputs = {name: torch.tensor(array, device=device) for name, array in image.inputs.items()}
        inputs["pixel_values"] = inputs["pixel_values"].to(self._body.dtype)
        embeddings = self._encode(self._body, inputs)
        if self.frozen:
            self._cache[image.digest] = embeddings.cpu()
            while sum(cached.nbytes for cached in self._cache.values()) > EMBEDDING_CACHE_BYTES:
                self._cache.popitem(last=False)
        return embeddings


def _encode_tiles(body: Any, inputs: Mapping[str, Tensor]) -> Tensor:
    # One image's tiles all have the same size, so there is no padding to mask.
    parts = inputs["pixel_values"].flatten(0, 1).split(TILES_PER_PASS)
    return torch.cat([body.connector(body.vision_model(part).last_hidden_state) for part in parts]).flatten(0, 1)[None]


def _encode_patches(body: Any, inputs: Mapping[str, Tensor]) -> Tensor:
    output = body.visual(inputs["pixel_values"], grid_thw=inputs["image_grid_thw"], return_dict=True)
    return torch.stack([output.pooler_output, *getattr(output, "deepstack_features", ())])


def _encode_square(body: Any, inputs: Mapping[str, Tensor]) -> Tensor:
    return body.get_image_features(inputs["pixel_values"], return_dict=True).pooler_output.flatten(0, 1)[None]


def _encode_pooled(body: Any, inputs: Mapping[str, Tensor]) -> Tensor:
    # The processor pads the patches to its budget. Without those, the encoder's attention needs no mask.
    pixels, positions = inputs["pixel_values"], inputs["image_position_ids"]
    patches = int((positions[..., 0] >= 0).sum())
    # The stock code then drops the padding by a boolean mask, which cannot be traced. The index 0 keeps every token.
    with body.vision_tower.pooler.register_forward_hook(lambda _module, _inputs, pooled: (pooled[0], 0)):
        features = body.vision_tower(pixels[:, :patches], positions[:, :patches], return_dict=True).last_hidden_state
    return body.embed_vision(features)[None]


_ENCODERS = {
    ImageLayout.TILES: _encode_tiles,
    ImageLayout.PATCHES: _encode_patches,
    ImageLayout.SQUARE: _encode_square,
    ImageLayout.POOLED: _encode_pooled,
}


def image_support(config: Any) -> ImageSupport:
    """Return how a model takes images. Its family must be one that does."""
    support = find_image_support(config)
    assert support is not None, "Data with images is refused for a model that takes none."
    return support


def image_rules(config: Any) -> ImageRules:
    """Return what packing needs to know about a model's image tokens. A text-only model gets the defaults."""
    rules, text = ImageRules(), config.get_text_config()
    placeholders = (getattr(config, key) for key in family_of(config.model_type).padded_tokens)
    if padded_ids := tuple(token for token in placeholders if token is not None):
        rules = ImageRules(padded_ids=padded_ids, pad_id=text.pad_token_id)
    if (support := find_image_support(config)) is None:
        return rules
    if support.layout is ImageLayout.PATCHES:
        rules = replace(rules, spatial_merge_size=config.vision_config.spatial_merge_size)
    if support.attention is ImageAttention.BIDIRECTIONAL_IN_WINDOWS:
        return replace(rules, bidirectional=text.use_bidirectional_attention == "vision", only_in_windows=True)
    return replace(rules, bidirectional=support.attention is ImageAttention.BIDIRECTIONAL)


def tokens_per_tile(config: Any) -> int:
    vision = config.vision_config
    return int((vision.image_size // vision.patch_size) ** 2 // config.scale_factor**2)


def patch_positions(columns: int, rows: int) -> Ids:
    """Return [patches, 2]: the column and the row of each patch of an image, row by row."""
    return np.stack(np.meshgrid(np.arange(columns), np.arange(rows)), axis=-1).reshape(-1, 2)


def pooled_token_budget(max_pixels: int, token_side: int) -> int:
    """Return the largest budget whose tokens cover at most `max_pixels`, or else the smallest one."""
    fitting = (tokens for tokens in _POOLED_TOKEN_BUDGETS if tokens * token_side**2 <= max_pixels)
    return max(fitting, default=_POOLED_TOKEN_BUDGETS[0])


@contextmanager
def stock_inputs(model: Any, sequence: ModelInput) -> Iterator[dict[str, Tensor]]:
    """Yield the arguments of the stock forward pass or `generate` for one sequence. Call the model inside the block.

    A model may sample the image token itself, and transformers would then look for one more image. Such a token is
    therefore replaced in `input_ids`, and put back when the embedding layer reads them. A model that reads it
    as the pad token is given that.
    """
    ids = torch.tensor(sequence.ids[None], device=model.device)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if not sequence.images:
        yield inputs
        return

    support = image_support(model.config)
    image_axis = 1 if support.layout is ImageLayout.TILES else 0
    for name in sequence.images[0].inputs:
        joined = np.concatenate([image.inputs[name] for image in sequence.images], image_axis)
        inputs[name] = torch.tensor(joined, device=model.device)
    inputs["pixel_values"] = inputs["pixel_values"].to(model.dtype)

    in_image = torch.zeros_like(ids, dtype=torch.bool)
    in_image[0, np.concatenate([image.places for image in sequence.images])] = True
    if support.token_types_name:
        inputs[support.token_types_name] = in_image.long()
    is_stray = (ids == model.config.image_token_id) & ~in_image
    rules = image_rules(model.config)
    inputs["input_ids"] = ids.masked_fill(is_stray, rules.pad_id)
    if rules.padded_ids:
        yield inputs
        return

    def restore(_: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor]:
        hook.remove()  # Later calls are `generate`'s decoding steps, which look for no image.
        return (torch.where(is_stray, ids, arguments[0]),)

    with model.get_input_embeddings().register_forward_pre_hook(restore) as hook:
        yield inputs
