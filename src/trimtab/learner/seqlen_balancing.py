"""Dealing a mini-batch to the workers, so that each has about as many tokens to compute."""

import heapq
from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise

from trimtab.core.records import Ids, Sample
from trimtab.core.settings import LearnerSettings
from trimtab.learner.micro_batches import split
from trimtab.models.packing import build_prefix_tree, with_image_hashes


def rounds(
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
        parts = split([samples[number] for number in hand], settings, packed=packed, pairs=pairs)
        return [[hand[i] for i in part] for part in parts]

    dealt = deal(samples, hands, packed=packed, pairs=pairs)
    if not sharding:
        return cut(dealt[own])
    # The workers wait for each other at every layer, so large micro-batches should meet large ones.
    parts = [cut(hand) for hand in dealt]
    ordered = sorted(parts[own], key=lambda part: -_tokens([_keys(samples[n]) for n in part], packed=packed))
    return ordered + [[] for _ in range(max(map(len, parts)) - len(ordered))]


def deal(samples: Sequence[Sample], hands: int, *, packed: bool, pairs: bool) -> list[list[int]]:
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
