"""Parquet, read a batch at a time."""

from bisect import bisect_right
from collections.abc import Collection, Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from trimtab.core.errors import InputError, first_line
from trimtab.data.table import without_padding

_BATCH_ROWS, _BATCH_BYTES = 1024, 16 * 2**20


class ParquetFile:
    def __init__(self, path: Path, column_hints: Collection[str] = ()) -> None:
        self._path = path
        self.folder: Path | None = path.parent

    def scan(self) -> Iterator[tuple[int, int, Any]]:
        rows = (without_padding(row) for batch in self._batches(0) for row in batch.to_pylist())
        return ((index, index + 1, row) for index, row in enumerate(rows))

    def fetch(self, locator: int) -> Any:
        return without_padding(next(self._batches(locator)).slice(0, 1).to_pylist()[0])

    def where(self, number: int) -> str:
        return f"{self._path} row {number}"

    def _batches(self, first_row: int) -> Iterator[Any]:
        try:
            with pq.ParquetFile(self._path, buffer_size=2**20, pre_buffer=False) as file:
                sizes = (file.metadata.row_group(group).num_rows for group in range(file.num_row_groups))
                starts = list(accumulate(sizes, initial=0))
                first_group = bisect_right(starts, first_row) - 1
                skip = first_row - starts[first_group]
                for group in range(first_group, file.num_row_groups):
                    about = file.metadata.row_group(group)
                    rows = min(_BATCH_ROWS, 1 + _BATCH_BYTES * about.num_rows // max(1, about.total_byte_size))
                    for batch in file.iter_batches(rows, row_groups=[group], use_threads=False):
                        if skip < len(batch):
                            yield batch.slice(skip)
                        skip = max(0, skip - len(batch))
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"{self._path}: not readable as Parquet ({first_line(error)}). Export it again.") from None
