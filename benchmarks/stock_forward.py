"""transformers' own forward pass over one sequence, images included: the reference for the fast path."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trimtab.core.records import Ids, Image, ModelInput, Sample


def prompt_with_images(family: str, *image_seeds: int) -> ModelInput:
    """Return a prompt with one random image per seed, laid out as the family's processor would."""
    ids, images = [50, 51, 52], []
    for seed in image_seeds:
        noise = np.random.default_rng(seed).normal
        if "qwen" in family:
            inputs, runs = {"pixel_values": noise(size=(24, 96)), "image_grid_thw": np.array([[1, 4, 6]])}, [6]
        elif family == "gemma3":
            inputs, runs = {"pixel_values": noise(size=(1, 3, 16, 16))}, [4]
        elif family == "gemma4":
            positions = [(x, y) for y in range(4) for x in range(8)] + 8 * [(-1, -1)]
            inputs, runs = {"pixel_values": noise(size=(1, 40, 48)), "image_position_ids": np.array([positions])}, [8]
        else:
            inputs, runs = {"pixel_values": noise(size=(1, 3, 3, 16, 16))}, [4, 4, 4]
        start = len(ids)
        ids += [token for run in runs for token in (267, *[266] * run, 268)] + [60, 61]
        inputs["pixel_values"] = inputs["pixel_values"].astype(np.float32)
        images.append(Image(str(seed), start + np.flatnonzero(np.array(ids[start:]) == 266), inputs))
    return ModelInput(np.array(ids), tuple(images))


def stock_distributions(model: Any, ids: Ids, temperature: float = 1.0, images: Sequence[Image] = ()) -> Tensor:
    """Row i is the distribution of token i + 1."""
    inputs = {"input_ids": torch.as_tensor(ids)[None]}
    if images:
        for name, first in images[0].inputs.items():
            inputs[name] = torch.tensor(np.concatenate([i.inputs[name] for i in images], int(first.ndim == 5)))
        inputs["pixel_values"] = inputs["pixel_values"].to(model.dtype)
        kinds = torch.zeros_like(inputs["input_ids"])
        kinds[0, np.concatenate([image.places for image in images])] = 1
        # The stock forward would look for an image wherever the model has drawn the image token itself.
        assert (inputs["input_ids"][kinds == 0] != model.config.image_token_id).all()
        if "qwen" in model.config.model_type or "gemma" in model.config.model_type:
            inputs["token_type_ids" if model.config.model_type == "gemma3" else "mm_token_type_ids"] = kinds
    logits = model(**{name: tensor.to(model.device) for name, tensor in inputs.items()}).logits
    return (logits[0, :-1].float() / temperature).log_softmax(-1)


def stock_logprobs(model: Any, sample: Sample, temperature: float = 1.0) -> Tensor:
    logprobs = stock_distributions(model, sample.ids, temperature, sample.images)
    return logprobs[torch.arange(len(logprobs)), sample.ids[1:]][sample.loss_mask[1:]]
