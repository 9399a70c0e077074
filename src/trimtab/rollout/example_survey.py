"""A first reading of rows for SFT or DPO, which needs no tokenizer and so reports a bad row at once."""

import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from trimtab.core.errors import InputError
from trimtab.core.records import Message
from trimtab.data.index import RowIndex
from trimtab.data.lessons import Dialogue, Document, DpoReading, Lesson, SftReading
from trimtab.data.messages import hollow, pictures_in
from trimtab.recipe.data_keys import PIECE_TOKENS, Data, Source

_SAMPLE_ROWS, _SAMPLE_BYTES = 256, 2**19
_LARGEST_ROWS, _LARGEST_BYTES = 2000, 4 * 2**20
_MOST_SHAPES = 256
_BYTES_PER_TOKEN = 4

Size = tuple[int, int]
"""Of the prompt that a pair shares, and of the rest: the longer answer, or all of a row for SFT."""


@dataclass(frozen=True)
class Shape:
    """Rows of one shape get the same wrapping from a chat template. A document has no sides."""

    sides: tuple[tuple[tuple[str, ...], tuple[int, ...], bool], ...]
    """Each conversation's roles, its answers, and whether it was text."""


class ExampleSurvey:
    """Indexes the rows, and keeps the first and the largest, from which the others' token counts can be bounded."""

    def __init__(self, sources: Sequence[Source], data: Data, key: str, kind: Literal["sft", "dpo"]) -> None:
        self.key, self._sources, self._data = key, sources, data
        self._reading = SftReading(data.columns) if kind == "sft" else DpoReading(data.columns)
        self.sample: list[Lesson] = []
        """Here and in `largest`, pictures are left empty."""
        self.sizes: dict[Shape | None, Size] = {}
        """The most bytes among the rows of each shape. Under None are rows whose wrapping cannot be foreseen."""
        self.other_sizes: dict[Shape | None, Size] = {}
        """The same, without the rows in `largest`."""
        self._heap: list[tuple[int, int, Shape | None, Size, Lesson]] = []
        self._rows = self._sample_bytes = self._heap_bytes = self.most_pictures = 0
        self.index = RowIndex(sources, data, key, self._reading, self._note)
        self.largest = [entry[-1] for entry in sorted(self._heap, reverse=True)]
        self.has_documents = Shape(()) in self.sizes
        if key == "data.train":
            self._refuse_idle_keys()

    @property
    def byte_sizes(self) -> list[Size]:
        """Of the first rows and the longest. Text that will be split counts as one piece of typical density."""
        found = [(shape_of(lesson), size_of(lesson)) for lesson in self.sample] + list(self.sizes.items())
        piece = _BYTES_PER_TOKEN * (self._data.max_tokens or PIECE_TOKENS)
        is_split = self._data.splits_text
        return [(0, min(size[1], piece)) if is_split and shape == Shape(()) else size for shape, size in found]

    def read_again(self, inspect: Callable[[Lesson], str | None]) -> RowIndex[Lesson]:
        return RowIndex(self._sources, self._data, self.key, self._reading, inspect, again=True)

    def _note(self, lesson: Lesson) -> None:
        if isinstance(lesson, Dialogue) and (pictures := pictures_of(lesson)):
            self.most_pictures = max(self.most_pictures, len(pictures))
            lesson = replace(lesson, sides=tuple(replace(s, messages=hollow(s.messages)) for s in lesson.sides))
        size = size_of(lesson)
        if len(self.sample) < _SAMPLE_ROWS and self._sample_bytes < _SAMPLE_BYTES:
            self.sample.append(lesson)
            self._sample_bytes += sum(size)
        shape = self._counted_shape(lesson)
        self.sizes[shape] = larger(self.sizes.get(shape, size), size)
        self._rows += 1
        heapq.heappush(self._heap, (sum(size), self._rows, shape, size, lesson))
        self._heap_bytes += sum(size)
        while len(self._heap) > _LARGEST_ROWS or self._heap_bytes > _LARGEST_BYTES:
            total, _, shape, size, _ = heapq.heappop(self._heap)
            self._heap_bytes -= total
            self.other_sizes[shape] = larger(self.other_sizes.get(shape, size), size)

    def _counted_shape(self, lesson: Lesson) -> Shape | None:
        shape = shape_of(lesson)
        return shape if shape in self.sizes or len(self.sizes) < _MOST_SHAPES or isinstance(lesson, Document) else None

    def _refuse_idle_keys(self) -> None:
        if self._data.overlong == "split" and not self.has_documents:
            raise InputError("data.overlong: only plain text can be split, and data.train has none. Use drop or error.")
        if self._data.train_on in ("assistant", "last") and self.sizes.keys() == {Shape(())}:
            raise InputError("data.train_on: data.train is plain text, which has no turns. Remove the key.")


def shape_of(lesson: Lesson) -> Shape | None:
    """None if the row holds pictures, tools, tool calls or other fields, which a template may write at any length."""
    if isinstance(lesson, Document):
        return Shape(())
    if any(side.tools or not all(map(_is_plain, side.messages)) for side in lesson.sides):
        return None
    return Shape(tuple((tuple(m["role"] for m in s.messages), s.answers, s.was_text) for s in lesson.sides))


def size_of(lesson: Lesson) -> Size:
    """In bytes. No tokenizer makes more tokens of a text than that."""
    if isinstance(lesson, Document):
        return 0, len(lesson.text.encode())
    fork = min(side.answers[0] for side in lesson.sides) if len(lesson.sides) > 1 else 0
    return _bytes(lesson.sides[0].messages[:fork]), max(_bytes(side.messages[fork:]) for side in lesson.sides)


def pictures_of(lesson: Lesson) -> list[bytes]:
    """Of a pair, those of the side with more."""
    return [] if isinstance(lesson, Document) else max((pictures_in(side.messages) for side in lesson.sides), key=len)


def larger(one: Size, other: Size) -> Size:
    return max(one[0], other[0]), max(one[1], other[1])


def _bytes(messages: Sequence[Message]) -> int:
    return sum(len((m["content"] if _is_plain(m) else repr(hollow([m]))).encode()) for m in messages)


def _is_plain(message: Message) -> bool:
    return len(message) == 2 and isinstance(message["content"], str) and message["role"] != "tool"
