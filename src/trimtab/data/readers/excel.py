"""Reads Excel workbooks with openpyxl. A worksheet gives the rows that it would give if it were saved as CSV."""

import logging
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, time
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.utils.escape import unescape

from trimtab.core.errors import InputError, TrimtabError, did_you_mean, first_line
from trimtab.data.errors import ReadOptionError
from trimtab.data.readers.base import MAX_ROW_BYTES, CopiedTable, Malformed, ReadOptions, ScannedRow
from trimtab.data.readers.contents import MAX_EXPANSION, FileContents, expansion_error
from trimtab.data.readers.csv import PREVIEW_RECORDS, Record, column_names, find_header

log = logging.getLogger(__name__)

_MAX_SHEET_HEIGHT = 2**20
_BATCH_RECORDS = 64


class ExcelFile(CopiedTable):
    """The worksheet of a workbook that holds the rows."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        super().__init__(options.spool)
        self._path, self._options, self.folder = path, options, path.parent
        self._contents = FileContents(path, options.spool)
        self._title = ""

    def scan(self) -> Iterator[ScannedRow]:
        with self._explain_errors():
            book = self._open_book()
            self._title, header = self._find_sheet(book)
            names = column_names(header, self)
            records = self._rows_below(book[self._title], header)
        while True:
            with self._explain_errors():  # It changes the warning filters, so it must not stay open across a yield.
                batch = list(islice(records, _BATCH_RECORDS))
            if not batch:
                return
            for record, errors in batch:
                all_names = names + [""] * (len(record.cells) - len(names))
                row = record.to_row(all_names)
                if record.filled == header.filled:
                    error = self.error(record.line, "the header is repeated here.", "Delete this row.")
                    yield 0, record.line, self.malformed(Malformed(error, cells=row))
                elif errors:
                    bad = {all_names[index] or f"column_{index + 1}": error for index, error in errors.items()}
                    yield self._copy(row), record.line, Malformed(errors[min(errors)], cells=row, bad_columns=bad)
                else:
                    yield self._copy(row), record.line, row

    def where(self, number: int) -> str:
        return f"{self._path} sheet {self._title} row {number}"

    def sheet_names(self) -> list[str]:
        with self._explain_errors():
            return [sheet.title for sheet in self._open_book().worksheets if sheet.sheet_state == "visible"]

    def _open_book(self) -> Any:
        self._check_unpacked_size()
        return openpyxl.load_workbook(self._contents.open(), read_only=True, data_only=True, keep_links=False)

    def _check_unpacked_size(self) -> None:
        """openpyxl holds all of a workbook's text in memory. zipfile unpacks no part beyond its declared size."""
        with zipfile.ZipFile(self._contents.open()) as archive:
            unpacked = sum(part.file_size for part in archive.infolist())
        if unpacked > max(MAX_ROW_BYTES, MAX_EXPANSION * self._path.stat().st_size):
            raise expansion_error(self._path, "save it as CSV")

    def _find_sheet(self, book: Any) -> tuple[str, Record]:
        """Return the title of the worksheet that holds the rows, and its header."""
        wanted, titles = self._options.sheet, [sheet.title for sheet in book.worksheets]
        if wanted is None:
            sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        elif not (sheets := [sheet for sheet in book.worksheets if sheet.title.lower() == wanted.lower()]):
            raise InputError(f"{self._path}: no sheet is named {wanted}.", remedy=did_you_mean(wanted, titles))
        headers, with_known_columns = {}, []
        for sheet in sheets:
            if preview := list(islice(self._records(sheet), PREVIEW_RECORDS)):
                index, score = find_header(preview, self._options.header_hints)
                headers[sheet.title] = preview[index]
                if score[0]:
                    with_known_columns.append(sheet.title)
        if not (candidates := with_known_columns or list(headers)):
            raise InputError(f"{self._path}: the sheet is empty.", remedy="It needs a header and at least one row.")
        title = candidates[0]
        if len(candidates) > 1:
            problem = f"{self._path}: the rows could be on any of the sheets {', '.join(candidates)}."
            remedy = f"Name one, as in {{path: {self._path.name}, sheet: {title}}}."
            raise ReadOptionError(problem, remedy=remedy, option="sheet", choices=candidates)
        if len(titles) > 1 or headers[title].line > 1:
            log.info("%s: reading the sheet %s, below its header in row %d.", self._path, title, headers[title].line)
        return title, headers[title]

    def _records(self, sheet: Any) -> Iterator[Record]:
        """Yield the records that are not blank."""
        for line, cells in enumerate(_iter_cells(sheet), start=1):
            if (record := Record(0, line, [_cell_text(cell) for cell in cells])).filled:
                yield record

    def _rows_below(self, sheet: Any, header: Record) -> Iterator[tuple[Record, dict[int, InputError]]]:
        """Yield each record that is not blank, with the errors of its cells by their index."""
        for line, cells in islice(enumerate(_iter_cells(sheet), start=1), header.line, None):
            errors = {index: error for index, cell in enumerate(cells) if (error := self._cell_error(line, cell))}
            if (record := Record(0, line, [_cell_text(cell) for cell in cells])).filled or errors:
                yield record, errors

    def _cell_error(self, line: int, cell: Any) -> InputError | None:
        if cell.data_type == "e":
            return self.error(line, f"{cell.coordinate} shows the error {cell.value}.", "Correct it.")
        is_blank = cell.value is None and cell.data_type == "n" and hasattr(cell, "coordinate")
        if is_blank and cell.coordinate in self._formula_cells:
            problem = f"the formula in {cell.coordinate} has never been calculated."
            return self.error(line, problem, "Open the workbook in a spreadsheet, and save it.")
        return None

    @cached_property
    def _formula_cells(self) -> set[str]:
        sheet = openpyxl.load_workbook(self._contents.open(), read_only=True, keep_links=False)[self._title]
        return {cell.coordinate for cells in _iter_cells(sheet) for cell in cells if cell.data_type == "f"}

    @contextmanager
    def _explain_errors(self) -> Iterator[None]:
        try:
            with warnings.catch_warnings(action="ignore"):  # openpyxl warns of styles and extensions that it skips.
                yield
        except (TrimtabError, MemoryError):
            raise
        except Exception as error:  # The zip, XML and openpyxl layers each fail in their own way.
            problem = f"{self._path}: not readable as an Excel workbook ({first_line(error)})."
            raise InputError(problem, remedy="Save it again as .xlsx, without a password.") from None


def _iter_cells(sheet: Any) -> Iterator[Any]:
    sheet.reset_dimensions()  # Some programs declare too small a range, which would cut rows off.
    return islice(sheet.iter_rows(), _MAX_SHEET_HEIGHT)


def _cell_text(cell: Any) -> str:
    """Return a cell as it was typed. A number is not rounded to its format, and a date is written as in ISO 8601."""
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, str):
        return re.sub(r"\r\n?", "\n", unescape(value))
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        if cell.number_format.endswith("%"):
            return f"{100 * value:.15g}%"
        digits = str(value) if isinstance(value, int) else f"{value:.15g}"
        return digits.zfill(len(cell.number_format)) if set(cell.number_format) == {"0"} else digits
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    return str(value)
