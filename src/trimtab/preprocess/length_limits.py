"""Fitting surveyed rows to the limit on tokens, while tokenizing as few of them as will do."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np

from trimtab.core.errors import InputError
from trimtab.core.records import Ids, Sample
from trimtab.data.errors import RowError
from trimtab.data.images import ImageSize, upright_size
from trimtab.data.parsed_rows import Document, ParsedRow
from trimtab.data.readers.spool import Spool
from trimtab.preprocess.row_tokens import Encoder
from trimtab.preprocess.scan import DOCUMENT, RowScan, Shape, Size, images_of, larger, size_of, skeleton_of
from trimtab.recipe.algorithm_specs import RowFormat
from trimtab.recipe.data import DEFAULT_CHUNK_TOKENS, DataConfig

if TYPE_CHECKING:
    from trimtab.tokenization.chat_tokenizer import ChatTokenizer


class ImageStats:
    def __init__(self, tokenizer: "ChatTokenizer") -> None:
        self._tokenizer = tokenizer
        self._rows = self._total = self._most_tokens = 0
        self.max_images = 0
        """In one row."""
        self.costliest_size: ImageSize | None = None

    @property
    def typical(self) -> float:
        return self._total / max(1, self._rows)

    def add_row(self, images: Sequence[bytes]) -> None:
        self._rows, self._total = self._rows + 1, self._total + len(images)
        self.max_images = max(self.max_images, len(images))
        for size in map(upright_size, images):
            if (tokens := self._tokenizer.require_vision().count_tokens(size)) > self._most_tokens:
                self._most_tokens, self.costliest_size = tokens, size


_UNLIMITED = 2**62
_STORED = np.dtype(np.int32)


class Pieces:
    """The tokens of documents that are too long, by row, so that a piece is read without tokenizing its document.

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
    """The rows that are within the limits on tokens.

    Only these are tokenized: the first, the largest, one of each shape, those without a shape, and those with enough
    bytes to pass a limit.
    """

    def __init__(
        self, scan: RowScan, data: DataConfig, encoder: Encoder, context: int | None, image_stats: ImageStats
    ) -> None:
        self._scan, self._data, self.encoder, self._image_stats = scan, data, encoder, image_stats
        self._limit, self._cause = data.max_tokens or _UNLIMITED, "data.max_tokens"
        self._prompt_limit, self._prompt_cause = data.max_prompt_tokens or _UNLIMITED, "data.max_prompt_tokens"
        if context is not None and scan.row_format == RowFormat.PROMPTS and context <= self._prompt_limit:
            self._prompt_limit, self._prompt_cause = context - 1, f"the model's context is {context}"
        elif context is not None and scan.row_format != RowFormat.PROMPTS and context < self._limit:
            self._limit, self._cause = context, "the model's context"
        self._text_limit = (
            min(self._limit, data.max_tokens or DEFAULT_CHUNK_TOKENS) if data.splits_text else self._limit
        )
        self._wrappings: dict[Shape | None, Size] = {None: (_UNLIMITED, _UNLIMITED)}
        self.pieces = Pieces(encoder.plain.bos_ids, self._text_limit)
        self._lengths: list[Size] = []
        self._longest: Size = (0, 0)
        self._least_kept = sum(size_of(scan.largest[-1]))
        self._largest_unmeasured: tuple[int, ParsedRow] | None = None
        self.index = scan.index
        if not self._measured_from_scan():
            self._lengths, self._longest = [], (0, 0)
            self.index = scan.read_again(self._inspect)
            if self._largest_unmeasured:
                self._measure(self._largest_unmeasured[1])
        is_counted = scan.row_format == RowFormat.PROMPTS and self._longest in self._lengths
        self.lengths = self._lengths if is_counted else [*self._lengths, self._longest]

    def samples(self, item: ParsedRow, *, pixels: bool) -> list[Sample]:
        """Of a row that is not split. Without `pixels`, they have their images' tokens but not the images."""
        try:
            encoded = self.encoder.encode(item)
            if excess := self._excess(encoded.size, isinstance(item, Document)):
                raise RowError(f"it has {excess}, though it has fewer bytes. Remove it.")
            return self.encoder.with_images(encoded.samples, item) if pixels else encoded.samples
        except RowError as error:
            raise InputError(f"{self._scan.key}, row {item.id}: {error}") from None

    def _measured_from_scan(self) -> bool:
        """False if the rows must be read again: to drop or split some, or to find the line of a bad one."""
        scan = self._scan
        if any(self._might_not_fit(shape, size) for shape, size in scan.sizes.items()):
            return False
        try:
            self._lengths = [self.encoder.encode(item).size for item in scan.sample]
            # A plan for RL rests on the prompts that were counted. Bytes would overstate them several times.
            others = {} if scan.row_format == RowFormat.PROMPTS else scan.other_sizes
            for size in self._lengths + [self._bound(shape, size) for shape, size in others.items()]:
                self._longest = larger(self._longest, size)
            for item in scan.largest:
                if self._might_be_longest(item):
                    self._measure(item)
        except RowError:
            return False
        return True

    def _inspect(self, item: ParsedRow) -> str | None:
        shape, size = self._scan.known_shape(item), size_of(item)
        in_sample = len(self._lengths) < len(self._scan.sample)
        is_large = sum(size) > self._least_kept or not self._scan.other_sizes
        is_text = isinstance(item, Document)
        to_split = None
        if in_sample or self._might_not_fit(shape, size) or (is_large and self._might_be_longest(item)):
            can_split = is_text and self._data.splits_text
            if not can_split and (excess := self._excess_of_huge_row(item, size)):
                return self._refuse_or_drop(item, excess, None)
            encoded = self.encoder.encode(item)
            length = encoded.size
            if excess := self._excess(length, is_text):
                if not can_split:
                    return self._refuse_or_drop(item, excess, sum(length))
                to_split, length = encoded.samples[0].ids, (0, self._text_limit)
            if in_sample:
                self._lengths.append(length)
            self._longest = larger(self._longest, length)
        elif self._scan.row_format != RowFormat.PROMPTS:
            self._longest = larger(self._longest, self._bound(shape, size))
        elif not self._largest_unmeasured or sum(size) > self._largest_unmeasured[0]:
            self._largest_unmeasured = sum(size), item
        self._image_stats.add_row(images_of(item) if shape is None else ())
        if self._scan.has_documents:
            self.pieces.add_row(to_split)
        return None

    def _measure(self, item: ParsedRow) -> None:
        self._longest = larger(self._longest, self.encoder.encode(item).size)

    def _refuse_or_drop(self, item: ParsedRow, excess: str, tokens: int | None) -> str:
        is_task = self._scan.row_format == RowFormat.PROMPTS
        if self._data.overlong == "error":
            if is_task and tokens:
                problem = f"the prompt has {tokens} tokens and the limit is {self._prompt_limit} ({self._prompt_cause})"
            else:
                problem = f"the row has {excess}" + (f": {tokens} in all" if tokens else "")
            raise RowError(f"{problem}. Shorten it, or set data.overlong to drop.")
        reason = excess if is_task else f"having {excess}"
        return f"{reason}, images included; chat.max_pixels makes them shorter" if images_of(item) else reason

    def _excess_of_huge_row(self, item: ParsedRow, size: Size) -> str | None:
        """The limit that a row passes by so much that it need not be tokenized whole, which could exhaust memory."""
        is_task = self._scan.row_format == RowFormat.PROMPTS
        limit = self._prompt_limit if is_task else self._limit
        if limit < _UNLIMITED and self.encoder.surely_exceeds(item, limit):
            return self._excess((limit + 1, 0) if is_task else (0, limit + 1), isinstance(item, Document))
        return None

    def _excess(self, length: Size, is_text: bool) -> str | None:
        if (
            sum(length) > (limit := self._text_limit if is_text else self._limit)
            and self._scan.row_format != RowFormat.PROMPTS
        ):
            return f"more than {limit} tokens ({self._cause})"
        if length[0] > self._prompt_limit:
            return f"a prompt of more than {self._prompt_limit} tokens ({self._prompt_cause})"
        return None

    def _might_not_fit(self, shape: Shape | None, size: Size) -> bool:
        return shape is None or self._excess(self._bound(shape, size), shape == DOCUMENT) is not None

    def _might_be_longest(self, item: ParsedRow) -> bool:
        return larger(self._longest, self._bound(self._scan.known_shape(item), size_of(item))) != self._longest

    def _bound(self, shape: Shape | None, size: Size) -> Size:
        """At least as many tokens as a row of this shape and so many bytes has."""
        if shape is not None and shape not in self._wrappings:
            self._wrappings[shape] = self._wrappings[None]
            with suppress(RowError):  # Each such row is then tokenized, and the first reports it with its line.
                if specimen := self._scan.specimens.get(shape):
                    self.encoder.encode(specimen)
                self._wrappings[shape] = self.encoder.encode(skeleton_of(shape, self._scan.row_format)).size
        wrapping = self._wrappings[shape]
        return wrapping[0] + size[0], wrapping[1] + size[1]
