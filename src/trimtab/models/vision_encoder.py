"""The vision tower, which turns an image into embeddings for the decoder. It keeps its stock attention."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trimtab.core.records import Image, ModelInput
from trimtab.models.families import ImageLayout, family_of
from trimtab.models.packing import ImageRules
from trimtab.models.submodules import vision_encoder_weights

EMBEDDING_CACHE_BYTES = 2**27
"""Of a frozen tower's latest outputs, in host memory. Sampling and learning then encode an image once between them."""

TILES_AT_ONCE = 2


class VisionEncoder:
    def __init__(self, model: Any) -> None:
        self._body, self._encode = model.base_model, _ENCODERS[image_layout(model.config)]
        self.frozen = not any(weight.requires_grad for weight in vision_encoder_weights(model))
        self._kept: OrderedDict[str, Tensor] = OrderedDict()

    def embeddings(self, image: Image, device: torch.device) -> Tensor:
        """[depths, tokens, width]. The first is the decoder's input. Any others are added after its first layers."""
        if image.digest in self._kept:
            self._kept.move_to_end(image.digest)
            return self._kept[image.digest].to(device)
        inputs = {name: torch.tensor(array, device=device) for name, array in image.inputs.items()}
        inputs["pixel_values"] = inputs["pixel_values"].to(self._body.dtype)
        found = self._encode(self._body, inputs)
        if self.frozen:
            self._kept[image.digest] = found.cpu()
            while sum(kept.nbytes for kept in self._kept.values()) > EMBEDDING_CACHE_BYTES:
                self._kept.popitem(last=False)
        return found


def image_layout(config: Any) -> ImageLayout:
    """Return how images become tokens, for a model of a family that takes them."""
    images = family_of(config.model_type).images
    assert images is not None, "Rows with images are refused for a model that takes none."
    return images.layout


def image_rules(config: Any) -> ImageRules:
    if (images := family_of(config.model_type).images) is None:
        return ImageRules()
    return ImageRules(
        grid_merge=config.vision_config.spatial_merge_size if images.layout is ImageLayout.PATCHES else None,
        see_each_other=images.bidirectional,
        image_axis=1 if images.layout is ImageLayout.TILES else 0,
        token_types_name=images.token_types_name,
    )


def _tiles(body: Any, inputs: Mapping[str, Tensor]) -> Tensor:
    """One image's tiles have one size, so there is no padding to mask."""
    parts = inputs["pixel_values"].flatten(0, 1).split(TILES_AT_ONCE)
    return torch.cat([body.connector(body.vision_model(part).last_hidden_state) for part in parts]).flatten(0, 1)[None]


def _grid(body: Any, inputs: Mapping[str, Tensor]) -> Tensor:
    output = body.visual(inputs["pixel_values"], grid_thw=inputs["image_grid_thw"], return_dict=True)
    return torch.stack([output.pooler_output, *getattr(output, "deepstack_features", ())])


def _square(body: Any, inputs: Mapping[str, Tensor]) -> Tensor:
    return body.get_image_features(inputs["pixel_values"], return_dict=True).pooler_output.flatten(0, 1)[None]


_ENCODERS: dict[ImageLayout, Callable[[Any, Mapping[str, Tensor]], Tensor]] = {
    ImageLayout.TILES: _tiles,
    ImageLayout.PATCHES: _grid,
    ImageLayout.SQUARE: _square,
}


@contextmanager
def stock_inputs(model: Any, sequence: ModelInput) -> Iterator[dict[str, Tensor]]:
    """Gives the keyword arguments for a batch of this one sequence. The model must be called inside the block.

    A model may sample the image token itself, and transformers would then look for one more image. Such a token is
    therefore replaced in `input_ids`, and put back when the embedding layer reads them.
    """
    ids = torch.tensor(sequence.ids[None], device=model.device)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if not sequence.images:
        yield inputs
        return

    rules = image_rules(model.config)
    for name in sequence.images[0].inputs:
        joined = np.concatenate([image.inputs[name] for image in sequence.images], rules.image_axis)
        inputs[name] = torch.tensor(joined, device=model.device)
    inputs["pixel_values"] = inputs["pixel_values"].to(model.dtype)

    in_image = torch.zeros_like(ids, dtype=torch.bool)
    in_image[0, np.concatenate([image.places for image in sequence.images])] = True
    if rules.token_types_name:
        inputs[rules.token_types_name] = in_image.long()
    sampled = (ids == model.config.image_token_id) & ~in_image
    inputs["input_ids"] = ids.masked_fill(sampled, 0)

    def restore(_: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor]:
        hook.remove()  # Later calls are `generate`'s decoding steps, which look for no image.
        return (torch.where(sampled, ids, arguments[0]),)

    with model.get_input_embeddings().register_forward_pre_hook(restore) as hook:
        yield inputs
