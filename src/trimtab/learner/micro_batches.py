"""Splitting a mini-batch so that each forward pass fits."""

from collections.abc import Sequence

from trimtab.core.records import Ids, Sample
from trimtab.core.settings import LearnerSettings
from trimtab.models.packing import build_prefix_tree, split_by_token_budget, with_image_hashes


def split(
    samples: Sequence[Sample], settings: LearnerSettings, *, packed: bool, pairs: bool = False
) -> list[list[int]]:
    """The numbers of the samples that have a loss, by micro-batch. One longer than the budget goes alone."""
    if pairs:
        return _pair_cuts([_inputs(sample) for sample in samples], settings, packed=packed)
    numbers = [number for number, sample in enumerate(samples) if sample.loss_mask.any()]
    inputs = [_inputs(samples[number]) for number in numbers]
    budget = settings.micro_batch_tokens
    parts = split_by_token_budget(inputs, budget, settings.attended_tokens) if packed else _padded_cuts(inputs, budget)
    return [[numbers[i] for i in part] for part in parts]


def _inputs(sample: Sample) -> Ids:
    return with_image_hashes(sample.ids[:-1], sample.images)


def _pair_cuts(sequences: Sequence[Ids], settings: LearnerSettings, *, packed: bool) -> list[list[int]]:
    """Neighbours stay together, and in their order."""

    def fits(numbers: list[int]) -> bool:
        chosen = [sequences[number] for number in numbers]
        if not packed:
            return len(chosen) * max(map(len, chosen)) <= settings.micro_batch_tokens
        unpacked = sum(map(len, chosen))
        return len(build_prefix_tree(chosen).ids) <= settings.micro_batch_tokens and unpacked <= (
            settings.attended_tokens or unpacked
        )

    parts: list[list[int]] = []
    for first in sorted(range(0, len(sequences), 2), key=lambda n: -max(len(sequences[n]), len(sequences[n + 1]))):
        if parts and fits([*parts[-1], first, first + 1]):
            parts[-1] += first, first + 1
        else:
            parts.append([first, first + 1])
    return parts


def _padded_cuts(sequences: Sequence[Ids], budget: int) -> list[list[int]]:
    """Longest first, so that rows of like length share their padding."""
    order = sorted(range(len(sequences)), key=lambda number: -len(sequences[number]))
    parts, start = [], 0
    while start < len(order):
        parts.append(order[start : start + max(1, budget // len(sequences[order[start]]))])
        start += len(parts[-1])
    return parts
