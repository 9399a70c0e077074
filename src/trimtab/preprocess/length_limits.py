"""Drops or splits the rows that exceed the limits on tokens, while tokenizing as few rows as possible."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from trimtab.core.records import NO_LIMIT, Ids, Sample
from trimtab.data.errors import RowError
from trimtab.data.images import ImageSize, upright_size
from trimtab.data.parsed_rows import Document, ParsedRow
from trimtab.data.readers.contents import Spool
from trimtab.preprocess.row_shapes import DOCUMENT_SHAPE, RowShape, RowSize, byte_size, images_of, max_size, minimal_row
from trimtab.preprocess.row_tokens import RowTokenizer
from trimtab.preprocess.scan import RowScan
from trimtab.recipe.algorithm_specs import RowFormat
from trimtab.recipe.data import DEFAULT_CHUNK_TOKENS, DataConfig

if TYPE_CHECKING:
    from trimtab.tokenization.chat_tokenizer import ChatTokenizer

_MAX_CHARACTERS_PER_TOKEN = 16
_TOKEN_DTYPE = np.dtype(np.int32)


class ImageStats:
    """What the planner needs to know of a dataset's images: the most in one row, and the size with the most tokens."""

    def __init__(self, tokenizer: "ChatTokenizer") -> None:
        self._tokenizer = tokenizer
        self.max_images = self._max_tokens = 0
        self.costliest_size: ImageSize | None = None

    def add_row(self, images: Sequence[bytes]) -> None:
        self.max_images = max(self.max_images, len(images))
        for size in map(upright_size, images):
            if (tokens := self._tokenizer.require_vision().count_tokens(size)) > self._max_tokens:
                self._max_tokens, self.costliest_size = tokens, size


class DocumentChunks:
    """The tokens of the documents that are split, so that a chunk can be read without tokenizing its document again.

    A chunk begins with BOS, if a text does, and with the last token of the chunk before it. Neither is in the loss
    there, so each token of the document is learned exactly once.
    """

    def __init__(self, bos_ids: list[int], chunk_tokens: int) -> None:
        self._bos_ids = np.array(bos_ids, dtype=np.int64)
        self._stride = chunk_tokens - len(bos_ids) - 1
        self._spool = Spool()
        self.any_split = False

    def add_row(self, ids: Ids | None) -> None:
        """Add the tokens of the next row, or None if it is not split."""
        self._spool.append(b"" if ids is None else ids[len(self._bos_ids) :].astype(_TOKEN_DTYPE).tobytes())
        self.any_split |= ids is not None

    def count(self, row_number: int) -> int:
        tokens = self._spool.size(row_number) // _TOKEN_DTYPE.itemsize if self.any_split else 0
        return math.ceil((tokens - 1) / self._stride) if tokens else 1

    def sample(self, row_number: int, chunk: int) -> Sample:
        stride_bytes = self._stride * _TOKEN_DTYPE.itemsize
        stored = self._spool.read(row_number, chunk * stride_bytes, stride_bytes + _TOKEN_DTYPE.itemsize)
        ids = np.concatenate([self._bos_ids, np.frombuffer(stored, _TOKEN_DTYPE)])
        return Sample(ids, np.arange(len(ids)) > (len(self._bos_ids) if chunk else 0))


class FittedRows:
    """The rows of a scan that are within the limits on tokens. `context` is the model's context length.

    Only these rows are tokenized here: the first, the largest, one of each shape, those without a shape, and those with
    enough bytes to exceed a limit.
    """

    def __init__(
        self, scan: RowScan, data: DataConfig, tokenizer: RowTokenizer, context: int | None, image_stats: ImageStats
    ) -> None:
        self._scan, self._data, self._tokenizer, self._image_stats = scan, data, tokenizer, image_stats
        self._is_rl = scan.row_format == RowFormat.PROMPTS
        self._limit, self._limit_source = data.max_tokens or NO_LIMIT, "data.max_tokens"
        self._prompt_limit, self._prompt_limit_source = data.max_prompt_tokens or NO_LIMIT, "data.max_prompt_tokens"
        if context is not None and self._is_rl and context <= self._prompt_limit:
            self._prompt_limit, self._prompt_limit_source = context - 1, f"the model's context is {context}"
        elif context is not None and not self._is_rl and context < self._limit:
            self._limit, self._limit_source = context, "the model's context"
        self._document_limit = self._limit
        if data.splits_text:
            self._document_limit = min(self._limit, data.max_tokens or DEFAULT_CHUNK_TOKENS)
        self.chunks = DocumentChunks(tokenizer.plain_text.bos_ids, self._document_limit)

        self._template_tokens: dict[RowShape | None, RowSize] = {None: (NO_LIMIT, NO_LIMIT)}
        self._first_lengths: list[RowSize] = []
        self._longest: RowSize = (0, 0)
        self._large_row_bytes = sum(byte_size(scan.largest_rows[-1]))
        self._largest_unmeasured: tuple[int, ParsedRow] | None = None
        self.index = scan.index
        if not self._measure_from_scan():
            self._first_lengths, self._longest = [], (0, 0)
            self.index = scan.read_again(self._fit_row)
            if self._largest_unmeasured:
                self._measure(self._largest_unmeasured[1])
        lengths = [self._typical_length(row) for row in scan.typical_rows(self.index)] or self._first_lengths
        is_listed = self._is_rl and self._longest in lengths
        self.lengths = lengths if is_listed else [*lengths, self._longest]

    def samples(self, row: ParsedRow, *, pixels: bool) -> list[Sample]:
        """Tokenize a row that is not split. Without `pixels`, the samples have their image tokens but no images."""
        try:
            tokenized = self._tokenizer.tokenize(row)
            if excess := self._excess(tokenized.length, is_document=isinstance(row, Document)):
                raise RowError(f"it has {excess}, though it has fewer bytes.", remedy="Remove it.")
            return self._tokenizer.with_images(tokenized.samples, row) if pixels else tokenized.samples
        except RowError as error:
            raise error.at(f"{self._scan.key}, row {row.id}") from None

    def _measure_from_scan(self) -> bool:
        """Measure the rows that the scan kept. Returns False if a second pass must drop, split or report some row."""
        scan = self._scan
        if any(self._might_not_fit(shape, size) for shape, size in scan.max_sizes.items()):
            return False
        try:
            self._first_lengths = [self._measure(row) for row in scan.first_rows]
            if not self._is_rl:  # A plan for RL uses only counted prompts, as bytes would overstate them several times.
                for shape, size in scan.max_sizes_of_rest.items():
                    self._longest = max_size(self._longest, self._upper_bound(shape, size))
            for row in scan.largest_rows:
                if self._might_be_longest(row):
                    self._measure(row)
        except RowError:
            return False
        return True

    def _fit_row(self, row: ParsedRow) -> str | None:
        """Handle one row of the second pass, and return the reason to drop it, if there is one."""
        shape, size = self._scan.known_shape(row), byte_size(row)
        is_among_first = len(self._first_lengths) < len(self._scan.first_rows)
        is_large = sum(size) > self._large_row_bytes or not self._scan.max_sizes_of_rest
        ids_to_split = None
        if is_among_first or self._might_not_fit(shape, size) or (is_large and self._might_be_longest(row)):
            is_document = isinstance(row, Document)
            can_split = is_document and self._data.splits_text
            if not can_split and (excess := self._excess_of_huge_row(row)):
                return self._refuse_or_drop(row, excess, None)
            tokenized = self._tokenizer.tokenize(row)
            length = tokenized.length
            if excess := self._excess(length, is_document=is_document):
                if not can_split:
                    return self._refuse_or_drop(row, excess, sum(length))
                ids_to_split, length = tokenized.samples[0].ids, (0, self._document_limit)
            if is_among_first:
                self._first_lengths.append(length)
            self._longest = max_size(self._longest, length)
        elif not self._is_rl:
            self._longest = max_size(self._longest, self._upper_bound(shape, size))
        elif not self._largest_unmeasured or sum(size) > self._largest_unmeasured[0]:
            self._largest_unmeasured = sum(size), row
        if shape is None:
            self._image_stats.add_row(images_of(row))
        if self._scan.has_documents:
            self.chunks.add_row(ids_to_split)
        return None

    def _measure(self, row: ParsedRow) -> RowSize:
        length = self._tokenizer.tokenize(row).length
        self._longest = max_size(self._longest, length)
        return length

    def _typical_length(self, row: ParsedRow) -> RowSize:
        """Return the tokens of a row that fits, or of a chunk of a document."""
        if not isinstance(row, Document):
            return self._measure(row)
        start = replace(row, text=row.text[: _MAX_CHARACTERS_PER_TOKEN * self._document_limit])
        return 0, min(sum(self._tokenizer.tokenize(start).length), self._document_limit)

    def _refuse_or_drop(self, row: ParsedRow, excess: str, tokens: int | None) -> str:
        """Return the reason to drop a row that is too long, or raise it under `data.overlong: error`."""
        if self._data.overlong == "error":
            problem = f"the row has {excess}: {tokens} in all." if tokens else f"the row has {excess}."
            if self._is_rl and tokens:
                limit = f"{self._prompt_limit} ({self._prompt_limit_source})"
                problem = f"the prompt has {tokens} tokens and the limit is {limit}."
            raise RowError(problem, remedy="Shorten it, or set data.overlong to drop.")
        reason = excess if self._is_rl else f"having {excess}"
        return f"{reason}, images included; chat.max_pixels makes them shorter" if images_of(row) else reason

    def _excess(self, length: RowSize, *, is_document: bool) -> str | None:
        """Describe the limit that a row of this length exceeds, or return None if it fits."""
        limit = self._document_limit if is_document else self._limit
        if not self._is_rl and sum(length) > limit:
            return f"more than {limit} tokens ({self._limit_source})"
        if length[0] > self._prompt_limit:
            return f"a prompt of more than {self._prompt_limit} tokens ({self._prompt_limit_source})"
        return None

    def _excess_of_huge_row(self, row: ParsedRow) -> str | None:
        """Like `_excess`, for a row that is so long that tokenizing all of it could exhaust memory."""
        limit = self._prompt_limit if self._is_rl else self._limit
        if limit == NO_LIMIT or not self._tokenizer.surely_exceeds(row, limit):
            return None
        return self._excess((limit + 1, 0) if self._is_rl else (0, limit + 1), is_document=isinstance(row, Document))

    def _might_not_fit(self, shape: RowShape | None, size: RowSize) -> bool:
        return shape is None or bool(self._excess(self._upper_bound(shape, size), is_document=shape == DOCUMENT_SHAPE))

    def _might_be_longest(self, row: ParsedRow) -> bool:
        return max_size(self._longest, self._upper_bound(self._scan.known_shape(row), byte_size(row))) != self._longest

    def _upper_bound(self, shape: RowShape | None, size: RowSize) -> RowSize:
        """Return the most tokens that a row with this shape and this size in bytes can have."""
        if shape is not None and shape not in self._template_tokens:
            self._template_tokens[shape] = (NO_LIMIT, NO_LIMIT)
            with suppress(RowError):  # Each such row is then tokenized, and the first is reported with its line.
                if example := self._scan.shape_examples.get(shape):
                    self._tokenizer.tokenize(example)
                smallest = minimal_row(shape, self._scan.row_format)
                self._template_tokens[shape] = self._tokenizer.tokenize(smallest).length
        added = self._template_tokens[shape]
        return added[0] + size[0], added[1] + size[1]
