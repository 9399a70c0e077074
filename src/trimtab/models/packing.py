"""Sequences that share prefixes, packed into one row in which every distinct prefix appears once."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from itertools import pairwise

import numpy as np

from trimtab.core.records import Ids, Image, ModelInput


@dataclass(frozen=True)
class Branch:
    """A run of the row. It attends to `path`, whose last `length` entries are the branch itself."""

    length: int
    path: Ids


@dataclass(frozen=True)
class PrefixTree:
    ids: Ids
    positions: Ids
    """Each token's place in its own sequence."""
    branches: list[Branch]
    paths: list[Ids]
    """For each sequence, in the order given: where in the row its tokens are."""


def build_prefix_tree(sequences: Sequence[Ids]) -> PrefixTree:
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
    return PrefixTree(
        np.concatenate(ids), np.concatenate(positions), branches, [paths[n] for n in range(len(sequences))]
    )


def split_by_token_budget(sequences: Sequence[Ids], budget: int, unpacked: int | None = None) -> list[list[int]]:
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
    return order, [0, *(common_prefix_length(sequences[a], sequences[b]) for a, b in pairwise(order))][: len(order)]


def common_prefix_length(first: Ids, second: Ids) -> int:
    size = min(len(first), len(second))
    differences = np.flatnonzero(first[:size] != second[:size])
    return int(differences[0]) if len(differences) else size


@dataclass(frozen=True)
class PackedSequence:
    ids: Ids
    """As `keys_of` gives them."""
    positions: Ids
    """[tokens], or [3, tokens] where an image's tokens are placed by time, row and column."""
    parts: Ids
    """For an image's token, which of that image's embeddings it takes."""
    images: Mapping[int, Image]
    """By key."""

    def __len__(self) -> int:
        return len(self.ids)

    def take(self, index: Ids) -> "PackedSequence":
        keys = self.ids[index]
        images = {key: image for key, image in self.images.items() if key in keys}
        return PackedSequence(keys, self.positions[..., index], self.parts[index], images)


@dataclass(frozen=True)
class ImageRules:
    """How a family of models places an image's tokens."""

    grid_merge: int | None = None
    """Qwen's multimodal positions: a token covers this many patches each way."""
    see_each_other: bool = False
    """Gemma's: attention within an image goes both ways."""
    image_axis: int = 0
    """The axis along which the stock model takes the inputs of several images."""
    token_types_name: str | None = None
    """The stock model's argument that says which tokens are an image's."""


def with_image_hashes(ids: Ids, images: Sequence[Image]) -> Ids:
    """The ids, with a negative number of its own for each image's tokens, so that prefixes match only if images do."""
    if not images:
        return ids
    keys = ids.copy()
    for image in images:
        keys[image.places] = _key(image)
    return keys


def to_packed(sequence: ModelInput, rules: ImageRules) -> PackedSequence:
    parts = np.zeros_like(sequence.ids)
    for image in sequence.images:
        parts[image.places] = np.arange(len(image.places))
    positions = np.arange(len(parts)) if rules.grid_merge is None else _grid_positions(sequence, rules.grid_merge)
    images = {_key(image): image for image in sequence.images}
    return PackedSequence(with_image_hashes(sequence.ids, sequence.images), positions, parts, images)


def concatenate_packed(rows: Sequence[PackedSequence]) -> PackedSequence:
    return PackedSequence(
        np.concatenate([row.ids for row in rows]),
        np.concatenate([row.positions for row in rows], axis=-1),
        np.concatenate([row.parts for row in rows]),
        {key: image for row in rows for key, image in row.images.items()},
    )


def position_offset(images: Sequence[Image], rules: ImageRules) -> int:
    """The position of a token that follows these images, less its index."""
    if rules.grid_merge is None:
        return 0
    return sum(int(_sides(image, rules.grid_merge).max()) - len(image.places) for image in images)


def pack_sequences(rows: Sequence[PackedSequence]) -> tuple[PrefixTree, PackedSequence]:
    """Positions are each sequence's own, so they are worked out before packing."""
    tree = build_prefix_tree([row.ids for row in rows])
    sources = np.empty_like(tree.ids)
    sources[np.concatenate(tree.paths)] = np.arange(sum(map(len, rows)))
    return tree, concatenate_packed(rows).take(sources)


def image_lookahead(row: PackedSequence, rules: ImageRules) -> Ids | None:
    """How many later tokens each token attends to. None if none does."""
    if not (rules.see_each_other and row.images):
        return None
    ahead = np.zeros_like(row.parts)
    for key, image in row.images.items():
        ahead[row.ids == key] = len(image.places) - 1 - row.parts[row.ids == key]
    return ahead


def _key(image: Image) -> int:
    return -1 - int.from_bytes(blake2b(image.digest.encode(), digest_size=7).digest())


def _sides(image: Image, merge: int) -> Ids:
    return image.inputs["image_grid_thw"].reshape(3) // (1, merge, merge)


def _grid_positions(sequence: ModelInput, merge: int) -> Ids:
    """An image takes up only as many positions as its longer side has tokens."""
    positions = np.tile(np.arange(len(sequence.ids)), (3, 1))
    for image in sequence.images:
        sides = _sides(image, merge)
        positions[:, image.places] = positions[0, image.places[0]] + np.indices(sides.tolist()).reshape(3, -1)
        positions[:, image.places[-1] + 1 :] -= len(image.places) - sides.max()
    return positions
