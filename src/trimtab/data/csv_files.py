"""CSV and TSV as spreadsheets save them. Cells stay the text that was typed."""

import csv
import logging
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from trimtab.core.errors import InputError
from trimtab.core.text import plural
from trimtab.data.table import MAX_ROW_BYTES, TextFile

log = logging.getLogger(__name__)

_PREVIEW_ROWS = 30


@dataclass(frozen=True)
class _Record:
    offset: int
    line: int
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return [cell.strip() for cell in self.cells if cell.strip()]


class CsvFile(TextFile):
    def __init__(self, path: Path, column_hints: Collection[str] = ()) -> None:
        """`column_hints` are lower-case names by which to tell the header from a title above it."""
        super().__init__(path)
        csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
        self._spaced = False
        self._separator, self._header, preview = self._find_header(column_hints)
        # In a file typed as `a, "b, c"`, the space belongs to the separator.
        later_cells = [cell for record in preview for cell in record.cells[1:] if cell]
        self._spaced = len(preview) > 1 and all(cell.startswith(" ") for cell in later_cells)
        self._names = [cell.strip() for cell in next(self._records(self._header.offset, self._header.line)).cells]
        while not self._names[-1]:
            self._names.pop()
        if repeated := [name for name, count in Counter(self._names).items() if name and count > 1]:
            raise self.error(self._header.line, f'the header "{repeated[0]}" is repeated. Rename one of the columns.')

    def scan(self) -> Iterator[tuple[int, int, Any]]:
        if self._header.line > 1:
            log.info("%s: the header is on line %d; what is above it is not read.", self.path, self._header.line)
        for record in islice(self._records(self._header.offset, self._header.line), 1, None):
            if record.filled == self._header.filled:
                raise self.error(record.line, "the header is repeated here. Delete this line.")
            if record.cells == ["```"]:
                raise self.error(record.line, "a Markdown code fence is not a row. Delete the ``` lines.")
            if any(cell.strip() for cell in record.cells[len(self._names) :]):
                raise self.error(
                    record.line,
                    f"{len(record.cells)} cells under a header of {plural(len(self._names), 'column')}. "
                    f"Put double quotes around a cell that holds {self._separator!r}.",
                )
            yield record.offset, record.line, self._row(record)

    def fetch(self, locator: int) -> Any:
        return self._row(next(self._records(locator, 1)))

    def _row(self, record: _Record) -> dict[str, str]:
        cells = record.cells + [""] * (len(self._names) - len(record.cells))
        pairs = enumerate(zip(self._names, cells, strict=False), start=1)
        return {name or f"column_{number}": cell for number, (name, cell) in pairs if name or cell}

    def _records(self, offset: int, line: int, separator: str = "", *, strict: bool = True) -> Iterator[_Record]:
        """The records that are not blank."""
        starts: list[tuple[int, int]] = []

        def feed() -> Iterator[str]:
            for position, number, text in self.lines(offset, line):
                if not starts:
                    starts.append((position, number))
                if position - starts[0][0] > MAX_ROW_BYTES:
                    raise self.too_long(starts[0][1])
                yield text.rstrip("\r\n") + "\n"

        reader = csv.reader(
            feed(), delimiter=separator or self._separator, strict=strict, skipinitialspace=self._spaced
        )
        try:
            for cells in reader:
                if (record := _Record(*starts.pop(), cells)).filled:
                    yield record
        except csv.Error as error:
            raise self.error(
                starts[0][1],
                f'a quote in this row is not closed ({error}). Close it, and write a quote inside a cell as "".',
            ) from None

    def _find_header(self, hints: Collection[str]) -> tuple[str, _Record, list[_Record]]:
        """The separator, the header, and the first records from the header on."""
        first = next((text for _, _, text in self.lines() if text.strip()), "")
        declared = re.fullmatch(r'"?sep=([^"\r\n])"?\s*', first, re.IGNORECASE)
        usual = "\t,;|" if self.path.suffix.lower() == ".tsv" else ",;\t|"
        readings = []
        for separator in declared[1] if declared else usual:
            preview: list[_Record] = []
            with suppress(InputError):  # `scan` reports a broken row, once the separator is known.
                records = self._records(0, 1, separator, strict=False)
                preview.extend(islice(records, 1 if declared else 0, _PREVIEW_ROWS))
            if preview:
                rank, index = _likeliest_header(preview, hints)
                readings.append((rank, separator, preview[index:]))
        if not readings:
            raise InputError(f"{self.path}: the file is empty. It needs a header and at least one row.")
        _, separator, preview = max(readings, key=lambda reading: reading[0])
        return separator, preview[0], preview


def _likeliest_header(records: list[_Record], hints: Collection[str]) -> tuple[tuple[int, ...], int]:
    """How good this reading of the file is, and which record is its header."""
    named = [i for i, record in enumerate(records) if any(cell.lower() in hints for cell in record.filled)]
    if named:
        index = next((i for i in named if len(records[i].filled) > 1), named[0])
        return (1, len(records[index].filled)), index
    width, rows = Counter(len(record.filled) for record in records[::-1]).most_common(1)[0]
    return (0, width > 1, rows, width), next(i for i, record in enumerate(records) if len(record.filled) >= width)
