"""Excel workbooks, read with openpyxl. A worksheet gives the rows that it would give if it were saved as CSV."""

import json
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
from trimtab.data.errors import RowError
from trimtab.data.readers.base import MAX_ROW_BYTES, ReadOptions
from trimtab.data.readers.contents import MAX_EXPANSION, Contents, expands_too_far
from trimtab.data.readers.headers import PREVIEW_ROWS, Record, column_names, likeliest_header, named_cells

log = logging.getLogger(__name__)

_EXCEL_ROWS = 2**20
_ROWS_AT_ONCE = 64


class ExcelFile:
    """One worksheet of a workbook. Its rows are copied as they are scanned."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self._path, self._options = path, options
        self._contents = Contents(path, options.spool)
        self.folder: Path | None = path.parent
        self._title = ""

    def scan(self) -> Iterator[tuple[int, int, Any]]:
        with self._explained():
            self._refuse_oversized()
            book = openpyxl.load_workbook(self._contents.open(), read_only=True, data_only=True, keep_links=False)
            self._title, header = self._find_table(book)
            names = self._names(header)
            records = self._records(book[self._title], header)
        while True:
            with self._explained():
                batch = list(islice(records, _ROWS_AT_ONCE))
            if not batch:
                return
            for record in batch:
                if record.filled == header.filled:
                    raise InputError(f"{self.where(record.line)}: the header is repeated here. Delete this row.")
                row = named_cells(names + [""] * (len(record.cells) - len(names)), record)
                yield self._options.spool.append(json.dumps(row).encode()), record.line, row

    def fetch(self, locator: int) -> Any:
        return json.loads(self._options.spool.read(locator))

    def where(self, number: int) -> str:
        return f"{self._path} sheet {self._title} row {number}"

    def _refuse_oversized(self) -> None:
        """openpyxl holds all the text of a workbook in memory. zipfile holds each part to its declared size."""
        with zipfile.ZipFile(self._contents.open()) as archive:
            unpacked = sum(part.file_size for part in archive.infolist())
        if unpacked > max(MAX_ROW_BYTES, MAX_EXPANSION * self._path.stat().st_size):
            raise expands_too_far(self._path, "save it as CSV")

    def _find_table(self, book: Any) -> tuple[str, Record]:
        """The title of the worksheet that holds the rows, and its header."""
        wanted, titles = self._options.sheet, [sheet.title for sheet in book.worksheets]
        if wanted is None:
            sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        elif not (sheets := [sheet for sheet in book.worksheets if sheet.title.lower() == wanted.lower()]):
            raise InputError(f"{self._path}: no sheet is named {wanted}. {did_you_mean(wanted, titles)}")
        headers, recognized = {}, []
        for sheet in sheets:
            if preview := list(islice(self._records(sheet), PREVIEW_ROWS)):
                rank, index = likeliest_header(preview, self._options.column_hints)
                headers[sheet.title] = preview[index]
                if rank[0]:
                    recognized.append(sheet.title)
        candidates = recognized or list(headers)
        if not candidates:
            raise InputError(f"{self._path}: the sheet is empty. It needs a header and at least one row.")
        if len(candidates) > 1:
            raise InputError(
                f"{self._path}: the rows could be on any of the sheets {', '.join(candidates)}. "
                f"Name one, as in {{path: {self._path.name}, sheet: {candidates[0]}}}."
            )
        title = candidates[0]
        if len(titles) > 1 or headers[title].line > 1:
            log.info("%s: reading the sheet %s, below its header in row %d.", self._path, title, headers[title].line)
        return title, headers[title]

    def _names(self, header: Record) -> list[str]:
        try:
            return column_names(header)
        except RowError as error:
            raise InputError(f"{self.where(header.line)}: {error}") from None

    def _records(self, sheet: Any, header: Record | None = None) -> Iterator[Record]:
        """The rows that are not blank. With `header`, those below it, whose cells are checked."""
        sheet.reset_dimensions()  # Some programs declare too small a range, which would cut rows off.
        for number, cells in enumerate(islice(sheet.iter_rows(), _EXCEL_ROWS), start=1):
            if header is not None:
                if number <= header.line:
                    continue
                self._check_values(number, cells)
            if (record := Record(0, number, [_text(cell) for cell in cells])).filled:
                yield record

    def _check_values(self, number: int, cells: Any) -> None:
        for cell in cells:
            if cell.data_type == "e":
                raise InputError(f"{self.where(number)}: {cell.coordinate} shows the error {cell.value}. Correct it.")
            is_blank = cell.value is None and cell.data_type == "n" and hasattr(cell, "coordinate")
            if is_blank and cell.coordinate in self._formula_cells:
                raise InputError(
                    f"{self.where(number)}: the formula in {cell.coordinate} has never been calculated. "
                    "Open the workbook in a spreadsheet, and save it."
                )

    @cached_property
    def _formula_cells(self) -> set[str]:
        sheet = openpyxl.load_workbook(self._contents.open(), read_only=True, keep_links=False)[self._title]
        sheet.reset_dimensions()
        rows = islice(sheet.iter_rows(), _EXCEL_ROWS)
        return {cell.coordinate for cells in rows for cell in cells if cell.data_type == "f"}

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            with warnings.catch_warnings(action="ignore"):  # openpyxl warns of styles and extensions that it skips.
                yield
        except (TrimtabError, MemoryError):
            raise
        except Exception as error:  # The zip, XML and openpyxl layers each fail in their own way.
            raise InputError(
                f"{self._path}: not readable as an Excel workbook ({first_line(error)}). "
                "Save it again as .xlsx, without a password."
            ) from None


def _text(cell: Any) -> str:
    """A cell as it was typed. A number is not rounded to its format, and a date is written as in ISO 8601."""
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
