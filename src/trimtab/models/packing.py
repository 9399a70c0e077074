"""Sequences that share prefixes, packed into one row in which every distinct prefix appears once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from trimtab.core.records import Ids


@dataclass(frozen=True)
class Branch:
    """A run of the row. It attends to `path`, whose last `length` entries are the branch itself."""

    length: int
    path: Ids


@dataclass(frozen=True)
class Tree:
    ids: Ids
    positions: Ids
    """Each token's place in its own sequence."""
    branches: list[Branch]
    paths: list[Ids]
    """For each sequence, in the order given: where in the row its tokens are."""


def pack(sequences: Sequence[Ids]) -> Tree:
    """In sorted order a sequence shares the most with the one before it, so it adds one branch at most."""
    order, shared = _sort_by_prefix(sequences)
    paths: dict[int, Ids] = {}
    ids, positions, branches = [], [], []
    path, size = np.empty(0, dtype=np.int64), 0
    for number, common in zip(order, shared, strict=True):
        own = sequences[number][common:]
        path = paths[number] = np.concatenate([path[:common], np.arange(size, size + len(own))])
        ids.append(own)
        positions.append(np.arange(common, len(path)))
        size += len(own)
        if len(own):
            branches.append(Branch(len(own), path))
    return Tree(np.concatenate(ids), np.concatenate(positions), branches, [paths[n] for n in range(len(sequences))])


def cheapest_cuts(sequences: Sequence[Ids], budget: int, unpacked: int | None = None) -> list[list[int]]:
    """The sequences' numbers, in parts that each pack into `budget` tokens or hold one sequence.

    `unpacked` also bounds the sum of a part's lengths.

    A cut costs the prefix that is shared across it, so the best cuts fall between groups. Ties go to fewer parts,
    then to a smaller largest part.
    """
    order, shared = _sort_by_prefix(sequences)
    added = [len(sequences[number]) - common for number, common in zip(order, shared, strict=True)]
    best: list[tuple[float, int, int]] = [(0, 0, 0)] + [(math.inf, 0, 0)] * len(order)
    starts = [0] * len(best)
    for start in range(len(order)):
        tokens, whole, (total, parts, largest) = shared[start], 0, best[start]
        for end in range(start + 1, len(best)):
            tokens += added[end - 1]
            whole += len(sequences[order[end - 1]])
            if (tokens > budget or whole > (unpacked or whole)) and end > start + 1:
                break
            if (option := (total + tokens, parts + 1, max(largest, tokens))) < best[end]:
                best[end], starts[end] = option, start
    cuts, end = [], len(order)
    while end:
        cuts.append(order[starts[end] : end])
        end = starts[end]
    return cuts[::-1]


def _sort_by_prefix(sequences: Sequence[Ids]) -> tuple[list[int], list[int]]:
    """The sequences' numbers in dictionary order, and how many tokens each shares with the one before it."""
    order = sorted(range(len(sequences)), key=lambda number: sequences[number].tobytes())
    return order, [0, *(common_length(sequences[a], sequences[b]) for a, b in pairwise(order))][: len(order)]


def common_length(first: Ids, second: Ids) -> int:
    size = min(len(first), len(second))
    differences = np.flatnonzero(first[:size] != second[:size])
    return int(differences[0]) if len(differences) else size
