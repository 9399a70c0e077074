"""The arguments with which transformers' own forward pass and `generate` take one sequence, images included."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trimtab.core.records import ModelInput
from trimtab.models.vision_encoder import image_rules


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
