"""Describes the part of a tensor that one rank holds under tensor parallelism or FSDP2."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Self

from torch import Tensor

Spans = tuple[tuple[int, int], ...]
"""(start, stop) ranges along one dimension. For a fused matrix such as `qkv_proj`, a rank has one per projection."""


@dataclass(frozen=True)
class TensorSlice:
    """A slice of a tensor, given by its spans in each dimension. Checkpoints store these two fields in this order."""

    whole_shape: tuple[int, ...]
    spans: tuple[Spans, ...]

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
        """Return one of `count` chunks of dimension 0, as FSDP2 shards it. The last ones may be short or empty."""
        size = math.ceil(self.shape[0] / count)
        spans = (
            (start + max(0, index * size - offset), min(stop, start + (index + 1) * size - offset))
            for start, stop, offset in _with_offsets(self.spans[0])
        )
        return self.with_spans(0, tuple((start, stop) for start, stop in spans if start < stop))

    def extract(self, whole: Tensor) -> Tensor:
        """Return this slice of the whole tensor. It is always a copy, so that the whole can be freed."""
        tensor = whole.new_empty(self.shape)
        self.copy_overlap(tensor, self.whole(self.whole_shape), whole.detach())
        return tensor

    def overlaps(self, other: "TensorSlice") -> bool:
        return all(map(_intersections, self.spans, other.spans))

    def copy_overlap(self, tensor: Tensor, other: "TensorSlice", source: Tensor) -> None:
        """Copy what the two slices share from `source`, which holds the other, to `tensor`, which holds this one."""
        for block in product(*map(_intersections, self.spans, other.spans)):
            tensor[tuple(in_self for in_self, _ in block)].copy_(source[tuple(in_other for _, in_other in block)])


def _with_offsets(spans: Spans) -> Iterator[tuple[int, int, int]]:
    """Yield each span's start and stop, and the offset at which it begins within the slice."""
    offset = 0
    for start, stop in spans:
        yield start, stop, offset
        offset += stop - start


def _intersections(first: Spans, second: Spans) -> list[tuple[slice, ...]]:
    """Return where each range that the spans share lies within the first slice, and within the second."""
    ranges = []
    for pair in product(_with_offsets(first), _with_offsets(second)):
        low, high = max(start for start, _, _ in pair), min(stop for _, stop, _ in pair)
        if low < high:
            ranges.append(tuple(slice(offset + low - start, offset + high - start) for start, _, offset in pair))
    return ranges
