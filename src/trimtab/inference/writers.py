"""Writes rows as JSON Lines, CSV, TSV or Parquet. What is text in a row stays text in a spreadsheet."""

import codecs
import csv
import io
import json
import re
from base64 import b64encode
from collections.abc import Iterable, Iterator, Sequence
from datetime import date, time
from itertools import chain, islice
from pathlib import Path
from typing import Any

from trimtab.core.errors import InputError, first_line
from trimtab.core.records import Row
from trimtab.runs.files import fsync, partial_path, without_non_finite

_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_SUFFIXES = (".jsonl", ".ndjson", *_SEPARATORS, ".parquet")
_FORMULA = re.compile(r"[\t\r]|\s*[-+=@\uff0b\uff0d\uff1d\uff20]")
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?")
_LINE_BREAKS = re.compile("[\x85\u2028\u2029]")
"""JSON allows these in a string, but `str.splitlines` and some editors end a line at them."""
_PARQUET_BATCH_ROWS = 1024


def check_suffix(path: Path, key: str) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        remedy = f"End its name with one of {', '.join(_SUFFIXES)}."
        raise InputError(f"{path} is not a kind of file that trimtab writes.", key=key, remedy=remedy)


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() == ".parquet"


class LineEncoder:
    """Gives the bytes of a text file's header and rows. With `bom`, Excel knows that a CSV file is in UTF-8."""

    def __init__(self, path: Path, columns: Sequence[str], *, bom: bool = False) -> None:
        self._separator, self._columns, self._bom = _SEPARATORS.get(path.suffix.lower()), columns, bom

    def header(self) -> bytes:
        if not self._separator:
            return b""
        return (codecs.BOM_UTF8 if self._bom else b"") + self._record(self._columns)

    def row(self, row: Row) -> bytes:
        if self._separator:
            return self._record(row.get(column) for column in self._columns)
        return f"{_to_json(row)}\n".encode(errors="backslashreplace")  # That is JSON's escape for a lone surrogate too.

    def _record(self, values: Iterable[Any]) -> bytes:
        cells, line = [_cell(value) for value in values], io.StringIO()
        # In a locale that splits at semicolons, an unquoted cell could hide a formula after one.
        quoting: Any = csv.QUOTE_ALL if any(re.search(r"[;\t]", cell) for cell in cells) else csv.QUOTE_MINIMAL
        csv.writer(line, delimiter=self._separator or ",", quoting=quoting).writerow(cells)
        return line.getvalue().encode(errors="backslashreplace")


def write_row_file(path: Path, rows: Sequence[Row]) -> None:
    """Replace a file with these rows, in the format that its name gives."""
    if is_parquet(path):
        write_parquet(path, rows, parquet_schema(rows, path))
        return
    encoder, partial = LineEncoder(path, list(dict.fromkeys(chain.from_iterable(rows)))), partial_path(path)
    with partial.open("wb") as file:
        file.writelines(chain([encoder.header()], map(encoder.row, rows)))
    fsync(partial)
    partial.replace(path)


def parquet_schema(rows: Iterable[Row], path: Path) -> Any:
    """Return a schema that fits all the rows, or raise `InputError` for a column that has none."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    fields: dict[str, Any] = {}
    name = ""
    try:
        for batch in _batches(rows):
            for name in dict.fromkeys(chain.from_iterable(batch)):
                found = pa.schema([(name, pa.array([row.get(name) for row in batch]).type)])
                fields[name] = pa.unify_schemas([fields.get(name, found), found], promote_options="permissive")
        for name in fields:
            pq.ParquetWriter(pa.MockOutputStream(), fields[name]).close()
    except (pa.ArrowException, OverflowError, UnicodeError) as error:
        problem = f'{path}: Parquet has no type for the values in the column "{name}" ({first_line(error)[:160]}).'
        raise InputError(problem, remedy="Write a .jsonl file instead.") from None
    return pa.schema([schema.field(0) for schema in fields.values()])


def write_parquet(path: Path, rows: Iterable[Row], schema: Any) -> None:
    """Write a batch at a time. The file gets its name only once it is whole."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    partial = partial_path(path)
    with pq.ParquetWriter(partial, schema) as writer:
        for batch in _batches(rows):
            writer.write_table(pa.Table.from_pylist(batch, schema))
    fsync(partial)
    partial.replace(path)


def _batches(rows: Iterable[Row]) -> Iterator[list[Row]]:
    remaining = iter(rows)
    while batch := list(islice(remaining, _PARQUET_BATCH_ROWS)):
        yield batch


def _cell(value: Any) -> str:
    """Return a cell's text. A spreadsheet would run one that starts like a formula, so that gets an apostrophe."""
    if value is None:
        return ""
    text = _to_json(value) if isinstance(value, dict | list | tuple | bool) else _as_text(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _to_json(value: Any) -> str:
    text = json.dumps(without_non_finite(value), ensure_ascii=False, default=_as_text)
    return _LINE_BREAKS.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def _as_text(value: Any) -> str:
    if isinstance(value, bytes):
        return f"data:application/octet-stream;base64,{b64encode(value).decode()}"
    return value.isoformat() if isinstance(value, date | time) else str(value)
