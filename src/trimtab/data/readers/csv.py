"""CSV and TSV as spreadsheets save them. Cells stay the text that was typed."""

import csv
import logging
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from trimtab.core.errors import InputError
from trimtab.core.text import plural
from trimtab.data.errors import RowError
from trimtab.data.readers.base import MAX_ROW_BYTES, ReadOptions, TextFile
from trimtab.data.readers.headers import PREVIEW_ROWS, Record, column_names, likeliest_header, named_cells
from trimtab.recipe.registry import format_suffix

log = logging.getLogger(__name__)


class CsvFile(TextFile):
    """A table in a text file. Its separator and its header are found from the first rows."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        super().__init__(path, options)
        csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
        self._quoted = options.quoted
        self._spaced = False
        self._separator, self._header, preview = self._find_header(options.column_hints)
        self._spaced = _has_spaced_separators(preview)
        try:
            self._names = column_names(next(self._records(self._header.offset, self._header.line)))
        except RowError as error:
            raise self.error(self._header.line, str(error)) from None

    def scan(self) -> Iterator[tuple[int, int, Any]]:
        if self._header.line > 1:
            log.info("%s: the header is on line %d; what is above it is not read.", self.path, self._header.line)
        for record in islice(self._records(self._header.offset, self._header.line), 1, None):
            if record.filled == self._header.filled:
                raise self.error(record.line, "the header is repeated here. Delete this line.")
            if record.cells == ["```"]:
                raise self.error(record.line, "a Markdown code fence is not a row. Delete the ``` lines.")
            if self._separator == "\t" and self._quoted is None and self._joins_whole_rows(record):
                raise self.error(
                    record.line,
                    "a quote opens here and closes on a later line, and each of those lines is a whole row too. "
                    f"If quotes are ordinary characters, write {{path: {self.path.name}, quoted: false}}. "
                    "If this is one cell of several lines, write quoted: true.",
                )
            if any(cell.strip() for cell in record.cells[len(self._names) :]):
                raise self.error(
                    record.line,
                    f"{len(record.cells)} cells under a header of {plural(len(self._names), 'column')}. "
                    f"Put double quotes around a cell that holds {self._separator!r}.",
                )
            yield record.offset, record.line, named_cells(self._names, record)

    def fetch(self, locator: int) -> Any:
        return named_cells(self._names, next(self._records(locator, 1)))

    def _joins_whole_rows(self, record: Record) -> bool:
        """Whether a pair of stray quotes may have made one row of several. Many programs write TSV without quoting."""
        if not any("\n" in cell for cell in record.cells):
            return False
        first, *_, last = "\t".join(record.cells).split("\n")
        return min(first.count("\t"), last.count("\t")) >= len(self._names) - 1 > 0

    def _records(self, offset: int, line: int, separator: str = "", *, strict: bool = True) -> Iterator[Record]:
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
            feed(),
            delimiter=separator or self._separator,
            quoting=csv.QUOTE_NONE if self._quoted is False else csv.QUOTE_MINIMAL,
            strict=strict,
            skipinitialspace=self._spaced,
        )
        try:
            for cells in reader:
                if (record := Record(*starts.pop(), cells)).filled:
                    yield record
        except csv.Error as error:
            raise self.error(
                starts[0][1],
                f'a quote in this row is not closed ({error}). Close it, and write a quote inside a cell as "". '
                f"If quotes are ordinary characters in this file, write {{path: {self.path.name}, quoted: false}}.",
            ) from None

    def _find_header(self, hints: Collection[str]) -> tuple[str, Record, list[Record]]:
        """The separator, the header, and the first records from the header on."""
        first = next((text for _, _, text in self.lines() if text.strip()), "")
        declared = re.fullmatch(r'"?sep=([^"\r\n])"?\s*', first, re.IGNORECASE)
        usual = "\t,;|" if format_suffix(self.path.name) == ".tsv" else ",;\t|"
        readings = []
        for separator in declared[1] if declared else usual:
            preview: list[Record] = []
            with suppress(InputError):  # `scan` reports a broken row, once the separator is known.
                records = self._records(0, 1, separator, strict=False)
                preview.extend(islice(records, 1 if declared else 0, PREVIEW_ROWS))
            if preview:
                rank, index = likeliest_header(preview, hints)
                readings.append((rank, separator, preview[index:]))
        if not readings:
            raise InputError(f"{self.path}: the file is empty. It needs a header and at least one row.")
        _, separator, preview = max(readings, key=lambda reading: reading[0])
        return separator, preview[0], preview


def _has_spaced_separators(preview: list[Record]) -> bool:
    """Whether the file is typed as `a, b`, so that the space belongs to the separator. The header comes first."""
    header, *rows = ([cell for cell in record.cells[1:] if cell] for record in preview)
    # A cell that holds a separator, a quote or a line end was in quotes, and those may follow without the space.
    plain = [cell for row in rows for cell in row if not re.search(r'[,;|\t"\n]', cell)]
    return bool(header and rows) and all(cell.startswith(" ") for cell in header + plain)
