"""Fitting surveyed rows to the limit on tokens, while tokenising as few of them as will do."""

import math
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np

from trimtab.core.errors import InputError
from trimtab.core.records import Ids, Sample
from trimtab.data.lessons import Conversation, Dialogue, Document, Lesson
from trimtab.data.spool import Spool
from trimtab.data.table import RowError
from trimtab.recipe.data_keys import PIECE_TOKENS, Data
from trimtab.rollout.example_survey import ExampleSurvey, Shape, Size, larger, pictures_of, shape_of, size_of
from trimtab.rollout.picture_tally import PictureTally

if TYPE_CHECKING:
    from trimtab.rollout.example_tokens import Encoder

_UNLIMITED = 2**62
_STORED = np.dtype(np.int32)


class Pieces:
    """The tokens of documents that are too long, by row, so that a piece is read without tokenising its document.

    A piece begins with BOS, if a text does, and the last token of the piece before it. Neither is learned there, so
    each token of the document is learned exactly once.
    """

    def __init__(self, start: list[int], limit: int) -> None:
        self._start, self._stride = np.array(start, dtype=np.int64), limit - len(start) - 1
        self._spool = Spool()
        self.any_split = False

    def add_row(self, ids: Ids | None) -> None:
        self._spool.append(b"" if ids is None else ids[len(self._start) :].astype(_STORED).tobytes())
        self.any_split |= ids is not None

    def count(self, row: int) -> int:
        tokens = self._spool.size(row) // _STORED.itemsize if self.any_split else 0
        return math.ceil((tokens - 1) / self._stride) if tokens else 1

    def sample(self, row: int, piece: int) -> Sample:
        stored = self._spool.read(row, piece * self._stride * _STORED.itemsize, (self._stride + 1) * _STORED.itemsize)
        ids = np.concatenate([self._start, np.frombuffer(stored, _STORED)])
        return Sample(ids, np.arange(len(ids)) > (len(self._start) if piece else 0))


class FittedRows:
    """Only the first rows, the largest, and those with enough bytes to pass the limit are tokenised."""

    def __init__(
        self, survey: ExampleSurvey, data: Data, encoder: "Encoder", context: int | None, pictures: PictureTally
    ) -> None:
        self._survey, self._data, self.encoder, self._pictures = survey, data, encoder, pictures
        self._limit, self._cause = data.max_tokens or _UNLIMITED, "data.max_tokens"
        if context is not None and context < self._limit:
            self._limit, self._cause = context, "the model's context"
        self._text_limit = min(self._limit, data.max_tokens or PIECE_TOKENS) if data.splits_text else self._limit
        self._wrappings: dict[Shape | None, Size] = {None: (_UNLIMITED, _UNLIMITED)}
        self.pieces = Pieces(encoder.plain.start, self._text_limit)
        self._lengths: list[Size] = []
        self._longest: Size = (0, 0)
        self._least_kept = sum(size_of(survey.largest[-1])) if survey.largest else _UNLIMITED
        self.index = survey.index
        if not self._measured_from_survey():
            self._lengths, self._longest = [], (0, 0)
            self.index = survey.read_again(self._inspect)
        self.lengths = [*self._lengths, self._longest]

    def samples(self, lesson: Lesson, *, pixels: bool) -> list[Sample]:
        """Of a row that is not split. Without `pixels`, they have their images' tokens but not the images."""
        try:
            encoded = self.encoder.encode(lesson)
            if excess := self._excess(encoded.size, isinstance(lesson, Document)):
                raise RowError(f"it has {excess}, though it has fewer bytes. Remove it.")
            return self.encoder.with_images(encoded.samples, lesson) if pixels else encoded.samples
        except RowError as error:
            raise InputError(f"{self._survey.key}, row {lesson.id}: {error}") from None

    def _measured_from_survey(self) -> bool:
        """False if the rows must be read again: to drop or split some, or to find the line of a bad one."""
        survey = self._survey
        if any(self._might_not_fit(shape, size) for shape, size in survey.sizes.items()):
            return False
        try:
            self._lengths = [self.encoder.encode(lesson).size for lesson in survey.sample]
            bounds = [self._bound(shape, size) for shape, size in survey.other_sizes.items()]
            for size in self._lengths + bounds:
                self._longest = larger(self._longest, size)
            for lesson in survey.largest:
                if self._might_be_longest(lesson):
                    self._longest = larger(self._longest, self.encoder.encode(lesson).size)
        except RowError:
            return False
        return True

    def _inspect(self, lesson: Lesson) -> str | None:
        shape, size = shape_of(lesson), size_of(lesson)
        in_sample = len(self._lengths) < len(self._survey.sample)
        is_large = sum(size) > self._least_kept or not self._survey.other_sizes
        to_split = None
        if in_sample or self._might_not_fit(shape, size) or (is_large and self._might_be_longest(lesson)):
            encoded = self.encoder.encode(lesson)
            length, is_text = encoded.size, isinstance(lesson, Document)
            if excess := self._excess(length, is_text):
                if self._data.overlong == "error":
                    raise RowError(f"the row has {excess}: {sum(length)} in all. Shorten it, or change data.overlong.")
                if not (is_text and self._data.splits_text):
                    hint = ", images included; chat.max_pixels makes them shorter" * bool(pictures_of(lesson))
                    return f"having {excess}{hint}"
                to_split, length = encoded.samples[0].ids, (0, self._text_limit)
            if in_sample:
                self._lengths.append(length)
        else:
            length = self._bound(shape, size)
        self._longest = larger(self._longest, length)
        self._pictures.add_row(pictures_of(lesson))
        if self._survey.has_documents:
            self.pieces.add_row(to_split)
        return None

    def _excess(self, length: Size, is_text: bool) -> str | None:
        if sum(length) > (limit := self._text_limit if is_text else self._limit):
            return f"more than {limit} tokens ({self._cause})"
        if length[0] > (self._data.max_prompt_tokens or _UNLIMITED):
            return f"a prompt of more than {self._data.max_prompt_tokens} tokens (data.max_prompt_tokens)"
        return None

    def _might_not_fit(self, shape: Shape | None, size: Size) -> bool:
        return self._excess(self._bound(shape, size), shape == Shape(())) is not None

    def _might_be_longest(self, lesson: Lesson) -> bool:
        return larger(self._longest, self._bound(shape_of(lesson), size_of(lesson))) != self._longest

    def _bound(self, shape: Shape | None, size: Size) -> Size:
        """At least as many tokens as a row of this shape and so many bytes has."""
        if shape is not None and shape not in self._wrappings and shape in self._survey.sizes:
            self._wrappings[shape] = self._wrappings[None]
            with suppress(RowError):  # Each such row is then tokenised, and the first reports it with its line.
                self._wrappings[shape] = self.encoder.encode(_skeleton(shape)).size
        wrapping = self._wrappings.get(shape, self._wrappings[None])
        return wrapping[0] + size[0], wrapping[1] + size[1]


def _skeleton(shape: Shape) -> Lesson:
    sides = [
        Conversation([{"role": role, "content": "x"} for role in roles], answers, was_text)
        for roles, answers, was_text in shape.sides
    ]
    return Dialogue("", tuple(sides)) if sides else Document("", "x")
