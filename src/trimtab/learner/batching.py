"""Splitting a mini-batch so that each forward pass fits."""

import heapq
from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise

from trimtab.core.records import Ids, Sample
from trimtab.core.settings import LearnerSettings
from trimtab.models.packing import build_prefix_tree, split_by_token_budget, with_image_hashes


def split_micro_batches(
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


def micro_batches_for_rank(
    samples: Sequence[Sample],
    settings: LearnerSettings,
    hands: int,
    own: int,
    *,
    packed: bool,
    pairs: bool,
    sharding: bool,
) -> list[list[int]]:
    """The micro-batches of hand `own`. With sharding every hand has as many, so some may be empty."""

    def cut(hand: list[int]) -> list[list[int]]:
        parts = split_micro_batches([samples[number] for number in hand], settings, packed=packed, pairs=pairs)
        return [[hand[i] for i in part] for part in parts]

    dealt = partition(samples, hands, packed=packed, pairs=pairs)
    if not sharding:
        return cut(dealt[own])
    # The workers wait for each other at every layer, so large micro-batches should meet large ones.
    parts = [cut(hand) for hand in dealt]
    ordered = sorted(parts[own], key=lambda part: -_tokens([_keys(samples[n]) for n in part], packed=packed))
    return ordered + [[] for _ in range(max(map(len, parts)) - len(ordered))]


def partition(samples: Sequence[Sample], hands: int, *, packed: bool, pairs: bool) -> list[list[int]]:
    """The numbers of the samples that have a loss, by hand. A pair stays together.

    Runs of the sorted samples keep shared prefixes together. Longest first is more even where little is shared. The
    one with the lighter fullest hand wins.
    """
    keys = [_keys(sample) for sample in samples]
    if pairs:
        units = [[number, number + 1] for number in range(0, len(samples), 2)]
    else:
        units = [[number] for number, sample in enumerate(samples) if sample.loss_mask.any()]

    def tokens(numbers: Sequence[int]) -> int:
        return _tokens([keys[number] for number in numbers], packed=packed)

    units.sort(key=lambda unit: keys[unit[0]].tobytes())
    alone = [tokens(unit) for unit in units]
    added = [0, *(tokens(before + unit) - size for (before, unit), size in zip(pairwise(units), alone, strict=False))]
    choices = [
        [sorted(number for place in hand for number in units[place]) for hand in choice]
        for choice in (_runs(alone, added, hands), _longest_first(alone, hands))
    ]
    return min(choices, key=lambda choice: max(map(tokens, choice)))


def _runs(alone: Sequence[int], added: Sequence[int], hands: int) -> list[list[int]]:
    """A unit costs `added` after its neighbour, and `alone` at the start of a run."""

    def within(limit: int) -> list[list[int]]:
        runs: list[list[int]] = []
        held = 0
        for place, size in enumerate(alone):
            if runs and held + added[place] <= limit:
                runs[-1].append(place)
                held += added[place]
            else:
                runs.append([place])
                held = size
        return runs

    runs = within(bisect_left(range(sum(alone) + 1), True, key=lambda limit: len(within(limit)) <= hands))
    return runs + [[] for _ in range(hands - len(runs))]


def _longest_first(sizes: Sequence[int], hands: int) -> list[list[int]]:
    dealt: list[list[int]] = [[] for _ in range(hands)]
    loads = [(0, hand) for hand in range(hands)]
    for place in sorted(range(len(sizes)), key=lambda place: -sizes[place]):
        load, hand = loads[0]
        dealt[hand].append(place)
        heapq.heapreplace(loads, (load + sizes[place], hand))
    return dealt


def _keys(sample: Sample) -> Ids:
    return with_image_hashes(sample.ids[:-1], sample.images)


def _tokens(sequences: Sequence[Ids], *, packed: bool) -> int:
    return len(build_prefix_tree(sequences).ids) if packed and sequences else sum(map(len, sequences))
