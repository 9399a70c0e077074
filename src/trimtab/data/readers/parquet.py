"""Reads Parquet a batch at a time, within limits on the memory that a file can take when it is decoded."""

import pickle
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from trimtab.core.errors import InputError, first_line
from trimtab.data.readers.base import MAX_ROW_BYTES, ReadOptions, ScannedRow, Table, drop_arrow_nulls
from trimtab.data.readers.contents import EXPANSION_FLOOR, MAX_EXPANSION, FileContents, expansion_error

_BATCH_ROWS, _BATCH_BYTES = 1024, 16 * 2**20
_SMALL_GROUP_ROWS, _SMALL_GROUP_BYTES = 2048, 256 * 2**20
_DECODED_VALUE_BYTES = 8
_MAX_DECODED_EXPANSION = 10_000
"""A value that rows share, such as a system prompt, is stored once, so ordinary files exceed `MAX_EXPANSION` here."""


class _SmallGroup(NamedTuple):
    """A small row group, which is read again from the file."""

    group: int
    batch_rows: int


class _CopiedBatch(NamedTuple):
    """A batch of a large row group, compressed in an entry of the spool."""

    entry: int
    unpacked_bytes: int


class ParquetFile(Table):
    """A Parquet file. A row group can only be read from its start, so the scan copies a large one in batches."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self._path, self.name, self.folder = path, str(path), path.parent
        self._spool, self._contents = options.spool, FileContents(path, options.spool)
        self._metadata: Any = None
        self._segments: list[tuple[int, _SmallGroup | _CopiedBatch]] = []
        """Where the rows are fetched from, each with the index of its first row."""

    def scan(self) -> Iterator[ScannedRow]:
        self._segments = []
        index = decoded_bytes = 0
        max_decoded_bytes = max(EXPANSION_FLOOR, _MAX_DECODED_EXPANSION * self._path.stat().st_size)
        with self._open() as file:
            self._metadata = file.metadata
            for group in range(file.num_row_groups):
                info = file.metadata.row_group(group)
                if not info.num_rows:
                    continue
                batch_rows = self._choose_batch_rows(group, index)
                is_small = info.num_rows <= _SMALL_GROUP_ROWS and info.total_byte_size <= _SMALL_GROUP_BYTES
                if is_small:
                    self._segments.append((index, _SmallGroup(group, batch_rows)))
                for batch in file.iter_batches(batch_rows, row_groups=[group], use_threads=False):
                    self._check_row_sizes(batch, index)
                    decoded_bytes += batch.nbytes
                    if decoded_bytes > max_decoded_bytes:
                        raise expansion_error(self._path, "save it as JSON Lines", _MAX_DECODED_EXPANSION)
                    rows = batch.to_pylist()
                    if not is_small:
                        self._segments.append((index, self._copy_batch(rows)))
                    for row in rows:
                        yield index, index + 1, drop_arrow_nulls(row)
                        index += 1

    def fetch(self, locator: int) -> Any:
        first_row, segment = self._segments[bisect_right(self._segments, locator, key=lambda entry: entry[0]) - 1]
        skip = locator - first_row
        if isinstance(segment, _CopiedBatch):
            pickled = pa.decompress(self._spool.read(segment.entry), segment.unpacked_bytes, "zstd")
            return drop_arrow_nulls(pickle.loads(pickled)[skip])
        with self._open() as file:
            batches = file.iter_batches(segment.batch_rows, row_groups=[segment.group], use_threads=False)
            while skip >= len(batch := next(batches)):
                skip -= len(batch)
            return drop_arrow_nulls(batch.slice(skip, 1).to_pylist()[0])

    def _copy_batch(self, rows: list[dict[str, Any]]) -> _CopiedBatch:
        pickled = pickle.dumps(rows)
        return _CopiedBatch(self._spool.append(pa.compress(pickled, "zstd", asbytes=True)), len(pickled))

    def _choose_batch_rows(self, group: int, first_row: int) -> int:
        """Return how many rows to decode at once. A group whose metadata shows that it is past a limit is refused."""
        info = self._metadata.row_group(group)
        columns = [info.column(number) for number in range(info.num_columns)]
        stored = sum(column.total_compressed_size for column in columns)
        unpacked = sum(column.total_uncompressed_size for column in columns)
        decoded = unpacked + _DECODED_VALUE_BYTES * sum(column.num_values for column in columns)
        if decoded > MAX_ROW_BYTES * info.num_rows:
            raise self._too_long(first_row)
        if unpacked > max(EXPANSION_FLOOR, MAX_EXPANSION * stored):
            raise expansion_error(self._path, "write it again without compression")
        decoded += sum(column.num_values * self._longest_in_dictionary(group, column) for column in columns)
        return min(_BATCH_ROWS, 1 + _BATCH_BYTES * info.num_rows // max(1, decoded))

    def _longest_in_dictionary(self, group: int, column: Any) -> int:
        """Return the bytes of a column's longest dictionary-encoded value, which the metadata counts only once."""
        could_be_large = column.num_values * column.total_uncompressed_size > _BATCH_BYTES
        if column.physical_type != "BYTE_ARRAY" or not column.has_dictionary_page or not could_be_large:
            return 0
        import pyarrow.compute as pc

        names = [column.path_in_schema]
        with self._open(read_dictionary=names) as file:
            values = next(file.iter_batches(1, row_groups=[group], columns=names, use_threads=False)).column(0)
        while pa.types.is_nested(values.type):
            values = values.field(0) if pa.types.is_struct(values.type) else values.values
        if not pa.types.is_dictionary(values.type):
            return 0
        return pc.max(pc.binary_length(values.dictionary)).as_py() or 0

    def _check_row_sizes(self, batch: Any, first_row: int) -> None:
        if batch.nbytes > MAX_ROW_BYTES:
            for number in range(len(batch)):
                if batch.slice(number, 1).nbytes > MAX_ROW_BYTES:
                    raise self._too_long(first_row + number)

    def _too_long(self, index: int) -> InputError:
        return self.error(index + 1, "this row, or one after it, is larger than 64 MiB, the limit.")

    @contextmanager
    def _open(self, **options: Any) -> Iterator[Any]:
        try:
            with (
                self._contents.open() as stream,
                pq.ParquetFile(stream, metadata=self._metadata, buffer_size=2**20, pre_buffer=False, **options) as file,
            ):
                yield file
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            problem = f"{self._path}: not readable as Parquet ({first_line(error)})."
            raise InputError(problem, remedy="Export it again.") from None
