"""Reads CSV and TSV as spreadsheets save them. Every cell stays text. Workbooks find their header in the same way."""

import csv
import logging
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from trimtab.core.errors import InputError
from trimtab.core.text import plural
from trimtab.data.columns import fold_name
from trimtab.data.readers.base import MAX_ROW_BYTES, Malformed, ReadOptions, ScannedRow, Table, TextTable
from trimtab.recipe.registry import format_suffix

log = logging.getLogger(__name__)

PREVIEW_RECORDS = 30
"""The header is looked for among this many first records that are not blank."""
_ERROR_TEXTS = frozenset(("#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!", "#CALC!"))


@dataclass(frozen=True)
class Record:
    """The cells of a title, a header or a row, with the byte offset and the line at which they start."""

    offset: int
    line: int
    cells: list[str]
    text: str = ""
    """The lines of a text file that hold it."""

    @property
    def filled(self) -> list[str]:
        return [cell.strip() for cell in self.cells if cell.strip()]

    def to_row(self, names: Sequence[str]) -> dict[str, str]:
        """Return the cells by column name. A column without a name is named after its number, where it has a value."""
        cells = self.cells + [""] * (len(names) - len(self.cells))
        pairs = enumerate(zip(names, cells, strict=False), start=1)
        return {name or f"column_{number}": cell for number, (name, cell) in pairs if name or cell}


class CsvFile(TextTable):
    """A CSV or TSV file. Its separator and its header are detected from the first records."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        super().__init__(path, options)
        csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
        self._quoted = options.quoted
        self._skips_spaces = False
        self._separator, preview = self._detect_separator(options.header_hints)
        self._header = preview[0]
        self._skips_spaces = _has_spaces_after_separators(preview)
        self._names = column_names(next(self._records(self._header.offset, self._header.line)), self)
        if self._header.line > 1:
            log.info("%s: the header is on line %d; what is above it is not read.", self.path, self._header.line)

    def scan(self) -> Iterator[ScannedRow]:
        for record in islice(self._records(self._header.offset, self._header.line), 1, None):
            if self._separator == "\t" and self._quoted is None and self._may_span_rows(record):
                raise self.error(
                    record.line,
                    "a quote opens here and closes on a later line, and each of those lines is a whole row too.",
                    f"If quotes are ordinary characters, write {{path: {self.path.name}, quoted: false}}. "
                    "If this is one cell of several lines, write quoted: true.",
                )
            if error := self._why_not_a_row(record):
                yield record.offset, record.line, self.malformed(Malformed(error, record.text))
            else:
                yield record.offset, record.line, record.to_row(self._names)

    def fetch(self, locator: int) -> Any:
        return next(self._records(locator, 1)).to_row(self._names)

    def error_texts(self, row: Any) -> Collection[str]:
        if _ERROR_TEXTS.isdisjoint(row.values()):
            return ()
        return [column for column, text in row.items() if text in _ERROR_TEXTS]

    def _why_not_a_row(self, record: Record) -> InputError | None:
        if record.filled == self._header.filled:
            return self.error(record.line, "the header is repeated here.", "Delete this line.")
        if record.cells == ["```"]:
            return self.error(record.line, "a Markdown code fence is not a row.", "Delete the ``` lines.")
        if any(cell.strip() for cell in record.cells[len(self._names) :]):
            problem = f"{len(record.cells)} cells under a header of {plural(len(self._names), 'column')}."
            return self.error(record.line, problem, f"Put double quotes around a cell that holds {self._separator!r}.")
        return None

    def _may_span_rows(self, record: Record) -> bool:
        """Whether two stray quotes may have joined several rows into one. Many programs write TSV without quoting."""
        if not any("\n" in cell for cell in record.cells):
            return False
        first, *_, last = "\t".join(record.cells).split("\n")
        return min(first.count("\t"), last.count("\t")) >= len(self._names) - 1 > 0

    def _records(self, offset: int, line: int, separator: str = "", *, strict: bool = True) -> Iterator[Record]:
        """Yield the records that are not blank, from a byte offset on."""
        start: list[int] = []  # The offset and the line of the record that the csv module is reading.
        texts: list[str] = []

        def feed_lines() -> Iterator[str]:
            for line_offset, number, text in self.lines(offset, line):
                if not start:
                    start.extend((line_offset, number))
                if line_offset - start[0] > MAX_ROW_BYTES:
                    raise self.too_long(start[1])
                texts.append(text.rstrip("\r\n"))
                yield texts[-1] + "\n"

        reader = csv.reader(
            feed_lines(),
            delimiter=separator or self._separator,
            quoting=csv.QUOTE_NONE if self._quoted is False else csv.QUOTE_MINIMAL,
            strict=strict,
            skipinitialspace=self._skips_spaces,
        )
        try:
            for cells in reader:
                record = Record(start[0], start[1], cells, "\n".join(texts))
                start.clear()
                texts.clear()
                if record.filled:
                    yield record
        except csv.Error as error:
            remedy = (
                'Close it, and write a quote inside a cell as "". '
                f"If quotes are ordinary characters in this file, write {{path: {self.path.name}, quoted: false}}."
            )
            raise self.error(start[1], f"a quote in this row is not closed ({error}).", remedy) from None

    def _detect_separator(self, hints: Collection[str]) -> tuple[str, list[Record]]:
        """Return the separator that gives the best header, and the first records from that header on."""
        first_line = next((text for _, _, text in self.lines() if text.strip()), "")
        declared = re.fullmatch(r'"?sep=([^"\r\n])"?\s*', first_line, re.IGNORECASE)
        usual = "\t,;|" if format_suffix(self.path.name) == ".tsv" else ",;\t|"
        candidates = []
        for separator in declared[1] if declared else usual:
            preview: list[Record] = []
            with suppress(InputError):  # `scan` reports a broken row, once the separator is known.
                records = self._records(0, 1, separator, strict=False)
                preview.extend(islice(records, 1 if declared else 0, PREVIEW_RECORDS))
            if preview:
                index, score = find_header(preview, hints)
                candidates.append((score, separator, preview[index:]))
        if not candidates:
            raise InputError(f"{self.path}: the file is empty.", remedy="It needs a header and at least one row.")
        _, separator, preview = max(candidates, key=lambda candidate: candidate[0])
        return separator, preview


def find_header(records: Sequence[Record], hints: Collection[str]) -> tuple[int, tuple[int, ...]]:
    """Return the index of the likeliest header, and a score that starts with 1 if it has a name from `hints`."""
    names = set(map(fold_name, hints))
    hinted = [i for i, record in enumerate(records) if any(fold_name(cell) in names for cell in record.filled)]
    if hinted:
        index = next((i for i in hinted if len(records[i].filled) > 1), hinted[0])
        return index, (1, len(records[index].filled))
    usual_width, count = Counter(len(record.filled) for record in records[::-1]).most_common(1)[0]
    index = next(i for i, record in enumerate(records) if _header_width(record, records[-1]) >= usual_width)
    # Rows may have only one filled cell, as before they are labeled. Their separators then still match the header's.
    widest_row = max((len(record.cells) for record in records[1:]), default=0)
    is_table = index == 0 and len(records[0].filled) > 1 and widest_row == len(records[0].cells)
    return index, (0, is_table, usual_width > 1, count, usual_width)


def _header_width(record: Record, row: Record) -> int:
    """Count the names in a record that may be the header of `row`. pandas and R give their index column no name."""
    has_index = len(record.filled) > 1 and not record.cells[0].strip() and bool(row.cells[0].strip())
    return len(record.filled) + has_index


def column_names(header: Record, table: Table) -> list[str]:
    """Return the names in a header, up to the last that is not empty."""
    names = [cell.strip() for cell in header.cells]
    while not names[-1]:
        names.pop()
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise table.error(header.line, f'the header "{repeated[0]}" is repeated.', "Rename one of the columns.")
    return names


def _has_spaces_after_separators(preview: list[Record]) -> bool:
    """Whether the file is typed as `a, b`, so that the space belongs to the separator. The header comes first."""
    header, *rows = ([cell for cell in record.cells[1:] if cell] for record in preview)
    # A cell that holds a separator, a quote or a line end was in quotes, and those may follow without the space.
    unquoted = [cell for row in rows for cell in row if not re.search(r'[,;|\t"\n]', cell)]
    return bool(header and rows) and all(cell.startswith(" ") for cell in header + unquoted)
