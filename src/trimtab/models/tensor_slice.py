"""Part of a tensor, as one of several workers holds it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Self

from torch import Tensor

Spans = tuple[tuple[int, int], ...]
"""Starts and stops along one dimension. A matrix of joined projections gives a worker a span of each."""


@dataclass(frozen=True)
class TensorSlice:
    whole_shape: tuple[int, ...]
    spans: tuple[Spans, ...]
    """By dimension."""

    @classmethod
    def whole(cls, shape: Sequence[int]) -> Self:
        return cls(tuple(shape), tuple(((0, size),) for size in shape))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(sum(stop - start for start, stop in spans) for spans in self.spans)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_whole(self) -> bool:
        return self == self.whole(self.whole_shape)

    def with_spans(self, dimension: int, spans: Spans) -> Self:
        return replace(self, spans=(*self.spans[:dimension], spans, *self.spans[dimension + 1 :]))

    def chunk(self, index: int, count: int) -> Self:
        """Of its rows, as `torch.chunk` and FSDP2 deal them. The last chunks may be short or empty."""
        rows = -(-self.shape[0] // count)
        spans = (
            (start + max(0, index * rows - offset), min(stop, start + (index + 1) * rows - offset))
            for start, stop, offset in _placed(self.spans[0])
        )
        return self.with_spans(0, tuple((start, stop) for start, stop in spans if start < stop))

    def extract(self, whole: Tensor) -> Tensor:
        """Always a copy, so that the whole can be freed."""
        tensor = whole.new_empty(self.shape)
        self.copy_overlap(tensor, self.whole(self.whole_shape), whole.detach())
        return tensor

    def meets(self, other: "TensorSlice") -> bool:
        return all(map(_overlaps, self.spans, other.spans))

    def copy_overlap(self, tensor: Tensor, other: "TensorSlice", source: Tensor) -> None:
        """Copy what the two pieces have in common from `source`, which holds the other, to `tensor`."""
        for block in product(*map(_overlaps, self.spans, other.spans)):
            tensor[tuple(own for own, _ in block)].copy_(source[tuple(theirs for _, theirs in block)])


def _placed(spans: Spans) -> Iterator[tuple[int, int, int]]:
    """Each span, and where it begins within the piece."""
    offset = 0
    for start, stop in spans:
        yield start, stop, offset
        offset += stop - start


def _overlaps(first: Spans, second: Spans) -> list[tuple[slice, ...]]:
    """Where each common stretch lies within the first piece, and within the second."""
    found = []
    for pair in product(_placed(first), _placed(second)):
        low, high = max(start for start, _, _ in pair), min(stop for _, stop, _ in pair)
        if low < high:
            found.append(tuple(slice(offset + low - start, offset + high - start) for start, _, offset in pair))
    return found
