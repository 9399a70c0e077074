"""Splitting a mini-batch so that each forward pass fits."""

from collections.abc import Sequence

from trimtab.core.records import Ids, Knobs, Sample
from trimtab.models.tree import cheapest_cuts


def split(samples: Sequence[Sample], knobs: Knobs, *, packed: bool) -> list[list[int]]:
    """The numbers of the samples that have a loss, by micro-batch. One longer than the budget goes alone."""
    numbers = [number for number, sample in enumerate(samples) if sample.loss_mask.any()]
    inputs = [samples[number].ids[:-1] for number in numbers]
    budget = knobs.micro_batch_tokens
    parts = cheapest_cuts(inputs, budget, knobs.attended_tokens) if packed else _padded_cuts(inputs, budget)
    return [[numbers[i] for i in part] for part in parts]


def _padded_cuts(sequences: Sequence[Ids], budget: int) -> list[list[int]]:
    """Longest first, so that rows of like length share their padding."""
    order = sorted(range(len(sequences)), key=lambda number: -len(sequences[number]))
    parts, start = [], 0
    while start < len(order):
        parts.append(order[start : start + max(1, budget // len(sequences[order[start]]))])
        start += len(parts[-1])
    return parts
