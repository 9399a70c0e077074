"""Parquet, read a batch at a time."""

import pickle
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from trimtab.core.errors import InputError, first_line
from trimtab.data.readers.base import MAX_ROW_BYTES, ReadOptions, without_padding
from trimtab.data.readers.contents import EXPANSION_FLOOR, MAX_EXPANSION, Contents, expands_too_far

_BATCH_ROWS, _BATCH_BYTES = 1024, 16 * 2**20
_SMALL_GROUP_ROWS, _SMALL_GROUP_BYTES = 2048, 256 * 2**20
_DECODED_VALUE_BYTES = 8
_MAX_DECODED_EXPANSION = 10_000
"""A value that rows share, such as a system prompt, is stored once, so honest files pass `MAX_EXPANSION` here."""


@dataclass(frozen=True)
class _InPlace:
    """A small row group, which is read again from the file."""

    group: int
    batch_rows: int


@dataclass(frozen=True)
class _Copied:
    """A batch of a large row group, as an entry of the spool."""

    entry: int
    unpacked_bytes: int


class ParquetFile:
    """A row group can only be read from its start, so a large one is copied in batches while it is scanned."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self._path, self._spool = path, options.spool
        self._contents = Contents(path, options.spool)
        self.folder: Path | None = path.parent
        self._metadata: Any = None
        self._first_rows: list[int] = []
        self._pieces: list[_InPlace | _Copied] = []

    def scan(self) -> Iterator[tuple[int, int, Any]]:
        self._first_rows, self._pieces = [], []
        index = decoded = 0
        most_decoded = max(EXPANSION_FLOOR, _MAX_DECODED_EXPANSION * self._path.stat().st_size)
        with self._opened() as file:
            self._metadata = file.metadata
            for group in range(file.num_row_groups):
                about = file.metadata.row_group(group)
                if not about.num_rows:
                    continue
                batch_rows = self._batch_rows(group, index)
                is_small = about.num_rows <= _SMALL_GROUP_ROWS and about.total_byte_size <= _SMALL_GROUP_BYTES
                if is_small:
                    self._add_piece(index, _InPlace(group, batch_rows))
                for batch in file.iter_batches(batch_rows, row_groups=[group], use_threads=False):
                    self._refuse_long_rows(batch, index)
                    if (decoded := decoded + batch.nbytes) > most_decoded:
                        raise expands_too_far(self._path, "save it as JSON Lines", _MAX_DECODED_EXPANSION)
                    rows = batch.to_pylist()
                    if not is_small:
                        self._add_piece(index, self._copy(rows))
                    for row in rows:
                        yield index, index + 1, without_padding(row)
                        index += 1

    def fetch(self, locator: int) -> Any:
        number = bisect_right(self._first_rows, locator) - 1
        piece, skip = self._pieces[number], locator - self._first_rows[number]
        if isinstance(piece, _Copied):
            pickled = pa.decompress(self._spool.read(piece.entry), piece.unpacked_bytes, "zstd")
            return without_padding(pickle.loads(pickled)[skip])
        with self._opened() as file:
            batches = file.iter_batches(piece.batch_rows, row_groups=[piece.group], use_threads=False)
            while skip >= len(batch := next(batches)):
                skip -= len(batch)
            return without_padding(batch.slice(skip, 1).to_pylist()[0])

    def where(self, number: int) -> str:
        return f"{self._path} row {number}"

    def _add_piece(self, first_row: int, piece: _InPlace | _Copied) -> None:
        self._first_rows.append(first_row)
        self._pieces.append(piece)

    def _copy(self, rows: list[dict[str, Any]]) -> _Copied:
        pickled = pickle.dumps(rows)
        return _Copied(self._spool.append(pa.compress(pickled, "zstd", asbytes=True)), len(pickled))

    def _batch_rows(self, group: int, first_row: int) -> int:
        """How many rows to decode at once. A group that is past a limit is refused from its metadata."""
        about = self._metadata.row_group(group)
        columns = [about.column(number) for number in range(about.num_columns)]
        stored = sum(column.total_compressed_size for column in columns)
        unpacked = sum(column.total_uncompressed_size for column in columns)
        decoded = unpacked + _DECODED_VALUE_BYTES * sum(column.num_values for column in columns)
        if decoded > MAX_ROW_BYTES * about.num_rows:
            raise self._too_long(first_row)
        if unpacked > max(EXPANSION_FLOOR, MAX_EXPANSION * stored):
            raise expands_too_far(self._path, "write it again without compression")
        decoded += sum(column.num_values * self._longest_in_dictionary(group, column) for column in columns)
        return min(_BATCH_ROWS, 1 + _BATCH_BYTES * about.num_rows // max(1, decoded))

    def _longest_in_dictionary(self, group: int, column: Any) -> int:
        """A value that many rows share is stored once, so the metadata does not show what it takes when decoded."""
        could_be_large = column.num_values * column.total_uncompressed_size > _BATCH_BYTES
        if column.physical_type != "BYTE_ARRAY" or not column.has_dictionary_page or not could_be_large:
            return 0
        import pyarrow.compute as pc

        names = [column.path_in_schema]
        with self._opened(read_dictionary=names) as file:
            values = next(file.iter_batches(1, row_groups=[group], columns=names, use_threads=False)).column(0)
        while pa.types.is_nested(values.type):
            values = values.field(0) if pa.types.is_struct(values.type) else values.values
        if not pa.types.is_dictionary(values.type):
            return 0
        return pc.max(pc.binary_length(values.dictionary)).as_py() or 0

    def _refuse_long_rows(self, batch: Any, first_row: int) -> None:
        if batch.nbytes > MAX_ROW_BYTES:
            for number in range(len(batch)):
                if batch.slice(number, 1).nbytes > MAX_ROW_BYTES:
                    raise self._too_long(first_row + number)

    def _too_long(self, index: int) -> InputError:
        return InputError(f"{self.where(index + 1)}: this row, or one after it, is larger than 64 MiB, the limit.")

    @contextmanager
    def _opened(self, **options: Any) -> Iterator[Any]:
        try:
            with (
                self._contents.open() as stream,
                pq.ParquetFile(stream, metadata=self._metadata, buffer_size=2**20, pre_buffer=False, **options) as file,
            ):
                yield file
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise InputError(f"{self._path}: not readable as Parquet ({first_line(error)}). Export it again.") from None
