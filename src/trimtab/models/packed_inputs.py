"""What the decoder is given for each token of a packed row, where some tokens may stand for parts of images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from hashlib import blake2b

import numpy as np

from trimtab.core.records import Ids, Image, ModelInput
from trimtab.models.packing import Tree, pack


@dataclass(frozen=True)
class PackedRow:
    keys: Ids
    """As `keys_of` gives them."""
    positions: Ids
    """[tokens], or [3, tokens] where an image's tokens are placed by time, row and column."""
    parts: Ids
    """For an image's token, which of that image's embeddings it takes."""
    images: Mapping[int, Image]
    """By key."""

    def __len__(self) -> int:
        return len(self.keys)

    def take(self, index: Ids) -> "PackedRow":
        keys = self.keys[index]
        images = {key: image for key, image in self.images.items() if key in keys}
        return PackedRow(keys, self.positions[..., index], self.parts[index], images)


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


def keys_of(ids: Ids, images: Sequence[Image]) -> Ids:
    """The ids, with a negative number of its own for each image's tokens, so that prefixes match only if images do."""
    if not images:
        return ids
    keys = ids.copy()
    for image in images:
        keys[image.places] = _key(image)
    return keys


def row_of(sequence: ModelInput, rules: ImageRules) -> PackedRow:
    parts = np.zeros_like(sequence.ids)
    for image in sequence.images:
        parts[image.places] = np.arange(len(image.places))
    positions = np.arange(len(parts)) if rules.grid_merge is None else _grid_positions(sequence, rules.grid_merge)
    images = {_key(image): image for image in sequence.images}
    return PackedRow(keys_of(sequence.ids, sequence.images), positions, parts, images)


def joined(rows: Sequence[PackedRow]) -> PackedRow:
    return PackedRow(
        np.concatenate([row.keys for row in rows]),
        np.concatenate([row.positions for row in rows], axis=-1),
        np.concatenate([row.parts for row in rows]),
        {key: image for row in rows for key, image in row.images.items()},
    )


def shift_after(images: Sequence[Image], rules: ImageRules) -> int:
    """The position of a token that follows these images, less its index."""
    if rules.grid_merge is None:
        return 0
    return sum(int(_sides(image, rules.grid_merge).max()) - len(image.places) for image in images)


def pack_rows(rows: Sequence[PackedRow]) -> tuple[Tree, PackedRow]:
    """Positions are each sequence's own, so they are worked out before packing."""
    tree = pack([row.keys for row in rows])
    sources = np.empty_like(tree.ids)
    sources[np.concatenate(tree.paths)] = np.arange(sum(map(len, rows)))
    return tree, joined(rows).take(sources)


def lookahead(row: PackedRow, rules: ImageRules) -> Ids | None:
    """How many later tokens each token attends to. None if none does."""
    if not (rules.see_each_other and row.images):
        return None
    ahead = np.zeros_like(row.parts)
    for key, image in row.images.items():
        ahead[row.keys == key] = len(image.places) - 1 - row.parts[row.keys == key]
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
