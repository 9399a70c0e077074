"""The sequences on which the paths are compared. They are the same every time."""

from dataclasses import replace

import numpy as np

from trimtab.core.records import ModelInput, Sample
from trimtab.models.dummy_images import dummy_image
from trimtab.selfcheck.case import Case
from trimtab.selfcheck.small_model import TEXT_TOKENS

_IMAGE_TOKENS = 18


def prompts(case: Case) -> list[ModelInput]:
    """Two prompts that begin alike, with an image each if the run has images, and a prompt of one token."""
    opening = append_text(ModelInput(np.empty(0, dtype=np.int64)), 11, seed=0)
    openings = [_append_image(opening, case, seed) if case.usage.images else opening for seed in (1, 2)]
    return [append_text(openings[0], 59, seed=1), append_text(openings[1], 18, seed=2), ModelInput(opening.ids[-1:])]


def training_samples(case: Case) -> list[Sample]:
    """A tree with branches at three depths, and with enough tokens in the loss to fill two chunks of the LM head."""
    long, short, single = prompts(case)
    trunk = append_text(long, 13, seed=3)
    branches = [
        (long, append_text(trunk, 54, seed=4)),
        (long, append_text(trunk, 5, seed=5)),
        (long, append_text(long, 1, seed=6)),
        (short, append_text(short, 37, seed=7)),
        (single, append_text(single, 9, seed=8)),
    ]
    return [
        Sample(whole.ids, np.arange(len(whole.ids)) >= len(prompt.ids), images=whole.images)
        for prompt, whole in branches
    ]


def append_text(tokens: ModelInput, count: int, *, seed: int) -> ModelInput:
    """The sequence with so many random tokens after it."""
    ids = np.random.default_rng(seed).integers(0, TEXT_TOKENS, count)
    return replace(tokens, ids=np.concatenate([tokens.ids, ids]))


def _append_image(tokens: ModelInput, case: Case, seed: int) -> ModelInput:
    count = getattr(case.config, "mm_tokens_per_image", _IMAGE_TOKENS)
    image = dummy_image(case.config, count, name=str(seed), start=len(tokens.ids))
    pixels = np.random.default_rng(seed).standard_normal(image.inputs["pixel_values"].shape, dtype=np.float32)
    image = replace(image, inputs={**image.inputs, "pixel_values": pixels})
    ids = np.concatenate([tokens.ids, np.full(count, case.config.image_token_id)])
    return ModelInput(ids, (*tokens.images, image))
