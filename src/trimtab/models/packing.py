"""Packs sequences into a prefix tree, so that a prefix that they share, such as a group's prompt, is computed once.

The sequences A B C, A B D and A E become the packed sequence A B C D E. Its branches are A B C, D and E, and the
path of the branch D is A B D. `attention.py` lets each branch attend only to its own path.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from itertools import pairwise
from typing import Any

import numpy as np

from trimtab.core.records import ExpertChoices, Ids, Image, ModelInput, Sample


@dataclass(frozen=True)
class Branch:
    """A run of `length` tokens in the packed sequence. `path` has the indices of its ancestors, and then its own."""

    length: int
    path: Ids


@dataclass(frozen=True)
class PrefixTree:
    """Sequences that are packed so that each distinct prefix appears once in `ids`."""

    ids: Ids
    branches: list[Branch]
    paths: list[Ids]
    """For each sequence, in the order given, the indices of its tokens in `ids`."""


def build_prefix_tree(sequences: Sequence[Ids]) -> PrefixTree:
    """Pack the sequences. In sorted order, each shares the most with the one before it, and adds at most one branch."""
    paths: dict[int, Ids] = {}
    suffixes, branches = [], []
    path = np.empty(0, dtype=np.int64)
    size = 0
    for index, shared in zip(*_sort_by_prefix(sequences), strict=True):
        suffix = sequences[index][shared:]
        path = paths[index] = np.concatenate([path[:shared], np.arange(size, size + len(suffix))])
        suffixes.append(suffix)
        size += len(suffix)
        if len(suffix):
            branches.append(Branch(len(suffix), path))
    return PrefixTree(np.concatenate(suffixes), branches, [paths[index] for index in range(len(sequences))])


def split_by_token_budget(sequences: Sequence[Ids], budget: int, unpacked: int | None = None) -> list[list[int]]:
    """Split the sequences' indices into parts that each pack into at most `budget` tokens, or hold one sequence.

    If `unpacked` is given, it also bounds the sum of the lengths in a part. A prefix that two parts share is computed
    twice, so dynamic programming over the sorted sequences finds the split with the fewest tokens, which cuts between
    groups. Ties go to fewer parts, and then to a smaller largest part.
    """
    order, shared = _sort_by_prefix(sequences)
    lengths = [len(sequences[index]) for index in order]
    # best[end] is (total tokens, parts, largest part) for order[:end], whose last part begins at starts[end].
    best: list[tuple[float, int, int]] = [(0, 0, 0)] + [(math.inf, 0, 0)] * len(order)
    starts = [0] * len(best)
    for start in range(len(order)):
        total, num_parts, largest = best[start]
        tokens, length_sum = shared[start], 0
        for end in range(start + 1, len(best)):
            tokens += lengths[end - 1] - shared[end - 1]
            length_sum += lengths[end - 1]
            if (tokens > budget or (unpacked and length_sum > unpacked)) and end > start + 1:
                break
            if (cost := (total + tokens, num_parts + 1, max(largest, tokens))) < best[end]:
                best[end], starts[end] = cost, start
    parts = []
    end = len(order)
    while end:
        parts.append(order[starts[end] : end])
        end = starts[end]
    return parts[::-1]


def _sort_by_prefix(sequences: Sequence[Ids]) -> tuple[list[int], list[int]]:
    """Return the sequences' indices in sorted order, and how many tokens each shares with the one before it."""
    order = sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes())
    shared = [common_prefix_length(sequences[a], sequences[b]) for a, b in pairwise(order)]
    return order, [0, *shared] if order else []


def common_prefix_length(first: Ids, second: Ids) -> int:
    size = min(len(first), len(second))
    differences = np.flatnonzero(first[:size] != second[:size])
    return int(differences[0]) if len(differences) else size


@dataclass(frozen=True)
class PackedSequence:
    """The decoder's input for each token of a packed sequence, in which some tokens may belong to images."""

    ids: Ids
    """[tokens]. An image's tokens have its negative hash in place of a token id."""
    positions: Ids
    """[tokens]: each token's position in its own sequence. With M-RoPE it is [3, tokens]: time, height and width."""
    image_offsets: Ids
    """[tokens]: for an image's token, the index of its embedding among that image's."""
    images: Mapping[int, Image]
    """The images by their hashes."""
    experts: ExpertChoices | None = None
    """The experts to route each token to, or −1 where the router decides."""

    def __len__(self) -> int:
        return len(self.ids)

    def take(self, index: Ids) -> "PackedSequence":
        """Return the tokens at these indices, with only the images that they belong to."""
        ids = self.ids[index]
        images = {image_hash: image for image_hash, image in self.images.items() if image_hash in ids}
        experts = None if self.experts is None else self.experts[index]
        return PackedSequence(ids, self.positions[..., index], self.image_offsets[index], images, experts)


@dataclass(frozen=True)
class ImageRules:
    """How a model positions an image's tokens, and how they attend to each other."""

    spatial_merge_size: int | None = None
    """For Qwen-VL's multimodal RoPE (M-RoPE), the number of patches that a token covers in each direction."""
    bidirectional: bool = False
    """Whether the tokens of one image all attend to each other, as in Gemma 3."""
    only_in_windows: bool = False
    """Whether they do so only in the layers that have a sliding window, as in Gemma 4."""
    padded_ids: tuple[int, ...] = ()
    """The placeholders for images, video and audio, if the model reads them as `pad_id` wherever they are text."""
    pad_id: int = 0

    def pad_placeholders(self, ids: Any) -> Any:
        """Return an array or a tensor of token ids as the decoder must get them."""
        for placeholder in self.padded_ids:
            ids = ids + (ids == placeholder) * (self.pad_id - placeholder)
        return ids


@dataclass(frozen=True)
class Lookahead:
    """Bidirectional attention within the images of a packed sequence."""

    counts: Ids
    """[tokens]: the number of later tokens in its branch that each token attends to."""
    only_in_windows: bool = False
    """Whether the layers without a sliding window stay causal."""


def with_image_hashes(ids: Ids, images: Sequence[Image]) -> Ids:
    """Replace each image's tokens with a negative hash of it, so that two prefixes match only if their images do."""
    if not images:
        return ids
    ids = ids.copy()
    for image in images:
        ids[image.places] = _image_hash(image)
    return ids


def to_packed(sequence: ModelInput, rules: ImageRules) -> PackedSequence:
    """Return a packed sequence that holds only this sequence."""
    offsets = np.zeros_like(sequence.ids)
    for image in sequence.images:
        offsets[image.places] = np.arange(len(image.places))
    merge = rules.spatial_merge_size
    positions = np.arange(len(offsets)) if merge is None else _mrope_positions(sequence, merge)
    images = {_image_hash(image): image for image in sequence.images}
    ids = with_image_hashes(rules.pad_placeholders(sequence.ids), sequence.images)
    return PackedSequence(ids, positions, offsets, images)


def concatenate_packed(sequences: Sequence[PackedSequence]) -> PackedSequence:
    return PackedSequence(
        ids=np.concatenate([sequence.ids for sequence in sequences]),
        positions=np.concatenate([sequence.positions for sequence in sequences], axis=-1),
        image_offsets=np.concatenate([sequence.image_offsets for sequence in sequences]),
        images={image_hash: image for sequence in sequences for image_hash, image in sequence.images.items()},
    )


def pack_sequences(sequences: Sequence[PackedSequence]) -> tuple[PrefixTree, PackedSequence]:
    """Return the prefix tree of sequences from `to_packed`, and the decoder's input for the tree's tokens."""
    tree = build_prefix_tree([sequence.ids for sequence in sequences])
    sources = np.empty_like(tree.ids)
    sources[np.concatenate(tree.paths)] = np.arange(sum(map(len, sequences)))
    return tree, concatenate_packed(sequences).take(sources)


def pack_experts(samples: Sequence[Sample], tree: PrefixTree) -> ExpertChoices | None:
    """Return the samples' recorded routing for the tokens of their tree, or None if they have none."""
    packed = None
    for sample, path in zip(samples, tree.paths, strict=True):
        if sample.experts is not None:
            if packed is None:
                packed = np.full((len(tree.ids), *sample.experts.shape[1:]), -1, dtype=np.int16)
            packed[path[sample.loss_mask[1:]]] = sample.experts
    return packed


def position_offset(images: Sequence[Image], rules: ImageRules) -> int:
    """Return the position of a token that follows these images, minus its index. Without M-RoPE, that is zero."""
    if rules.spatial_merge_size is None:
        return 0
    return sum(int(_token_grid(image, rules.spatial_merge_size).max()) - len(image.places) for image in images)


def image_lookahead(packed: PackedSequence, rules: ImageRules) -> Lookahead | None:
    """Return which later tokens each token attends to. None means that attention is causal."""
    if not (rules.bidirectional and packed.images):
        return None
    counts = np.zeros_like(packed.image_offsets)
    for image_hash, image in packed.images.items():
        in_image = packed.ids == image_hash
        counts[in_image] = len(image.places) - 1 - packed.image_offsets[in_image]
    return Lookahead(counts, rules.only_in_windows)


def _image_hash(image: Image) -> int:
    return -1 - int.from_bytes(blake2b(image.digest.encode(), digest_size=7).digest())


def _token_grid(image: Image, merge: int) -> Ids:
    """Return the image's size in tokens: time, height and width."""
    return image.inputs["image_grid_thw"].reshape(3) // (1, merge, merge)


def _mrope_positions(sequence: ModelInput, merge: int) -> Ids:
    """Return [3, tokens], as in Qwen2-VL (Wang et al., 2024). An image advances the position by its longer side."""
    positions = np.tile(np.arange(len(sequence.ids)), (3, 1))
    for image in sequence.images:
        grid = _token_grid(image, merge)
        positions[:, image.places] = positions[0, image.places[0]] + np.indices(grid.tolist()).reshape(3, -1)
        positions[:, image.places[-1] + 1 :] -= len(image.places) - grid.max()
    return positions
