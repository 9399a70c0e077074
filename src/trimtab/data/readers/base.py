"""The interface of every reader, and the base classes that several of them share."""

import io
import pickle
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trimtab.core.errors import InputError
from trimtab.data.errors import ReadOptionError
from trimtab.data.readers.contents import FileContents, Spool, detect_encoding

MAX_ROW_BYTES = 64 * 2**20

ScannedRow = tuple[int, int, Any]
"""A row's locator for `Table.fetch`, its line or number for `Table.where`, and the row itself."""


@dataclass(frozen=True)
class Skipped:
    """What a scan yields in place of a row for something that cannot be one, such as a binary file."""

    reason: str


@dataclass(frozen=True)
class Malformed:
    """What a scan yields in place of a row that cannot be read, if the table `goes_on` after one.

    A row with `bad_columns` is always yielded, and can be fetched, since a job may need none of those columns.
    """

    error: InputError
    text: str = ""
    """The row as it is in the file, if it could not be split into columns."""
    cells: Mapping[str, Any] = field(default_factory=dict)
    bad_columns: Mapping[str, InputError] = field(default_factory=dict)
    """If it could, the `cells` that have no usable value, each with its error. They hold what the sheet shows."""


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """The settings for reading the files of one source. `encoding`, `sheet` and `quoted` are its recipe keys."""

    header_hints: Collection[str] = ()
    """Lower-case column names, by which a header is told from a title above it."""
    encoding: str | None = None
    sheet: str | None = None
    quoted: bool | None = None
    spool: Spool = field(default_factory=Spool)
    """Holds the working copies of all the files, so that they share one memory limit and one open file."""


class Table(ABC):
    """A file or another collection of rows, which is scanned once in order and then read at random."""

    name: str
    folder: Path | None = None
    """What the paths of images are relative to, if not the current folder."""
    goes_on = False
    """Whether a scan goes on after a malformed row, where it is clear at which line the next row starts."""

    @abstractmethod
    def scan(self) -> Iterator[ScannedRow]: ...

    @abstractmethod
    def fetch(self, locator: int) -> Any: ...

    def where(self, number: int) -> str:
        """Return a row's place as an error names it."""
        return f"{self.name} row {number}"

    def error_texts(self, row: Any) -> Collection[str]:
        """Return the columns of a row whose text may be a spreadsheet's error, in a format that does not mark those."""
        return ()

    def error(self, number: int, problem: str, remedy: str | None = None) -> InputError:
        return InputError(f"{self.where(number)}: {problem}", remedy=remedy)

    def malformed(self, row: Malformed) -> Malformed:
        """Return the row for a scan to yield, or raise its error unless the table `goes_on`."""
        if not self.goes_on:
            raise row.error
        return row


class SequenceTable(Table):
    """A table whose rows can already be indexed, such as a Python list."""

    def __init__(self, rows: Any, name: str) -> None:
        self._rows, self.name = rows, name

    def scan(self) -> Iterator[ScannedRow]:
        return ((index, index + 1, row) for index, row in enumerate(self._rows))

    def fetch(self, locator: int) -> Any:
        return self._rows[locator]


class CopiedTable(Table):
    """A table without random access of its own. Its scan copies each row to a spool, from which it is fetched."""

    def __init__(self, spool: Spool) -> None:
        self._spool = spool

    def _copy(self, row: Any) -> int:
        return self._spool.append(pickle.dumps(row))

    def fetch(self, locator: int) -> Any:
        return pickle.loads(self._spool.read(locator))


class TextTable(Table):
    """A table in a text file, whose locators are byte offsets."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.path, self.folder = path, path.parent
        self._contents = FileContents(path, options.spool, options.encoding or detect_encoding(path))

    def where(self, number: int) -> str:
        return f"{self.path} line {number}"

    def too_long(self, line: int) -> InputError:
        problem = "the row is larger than 64 MiB, which is the limit."
        return self.error(line, problem, "Is a quote or bracket left open?")

    def open_at(self, offset: int) -> io.TextIOWrapper:
        """Open the bytes as Latin-1, so that a length in characters is one in bytes, and only CR and LF end a line."""
        binary = self._contents.open()
        binary.seek(offset)
        return io.TextIOWrapper(binary, encoding="latin-1", newline="")

    def decode(self, raw: str, line: int) -> str:
        """Decode as UTF-8 what was read from `open_at`, starting on this line."""
        try:
            return raw if raw.isascii() else raw.encode("latin-1").decode("utf-8-sig")
        except UnicodeDecodeError as error:
            remedy = (
                f"Save the file as UTF-8, or name its encoding, as in {{path: {self.path.name}, encoding: cp1252}} "
                "for Windows in Western Europe and the Americas."
            )
            where = self.where(line + raw.count("\n", 0, error.start))
            raise ReadOptionError(f"{where}: not UTF-8.", remedy=remedy, option="encoding") from None

    def lines(self, offset: int = 0, line: int = 1) -> Iterator[tuple[int, int, str]]:
        """Yield the offset, the number and the text of each line."""
        with self.open_at(offset) as stream:
            while raw := stream.readline(MAX_ROW_BYTES + 1):
                if len(raw) > MAX_ROW_BYTES:
                    raise self.too_long(line)
                yield offset, line, self.decode(raw, line)
                offset += len(raw)
                line += 1


def cells_of(row: Any) -> Any:
    """Return a scanned row as its cells, with those that show an error left empty."""
    return {**row.cells, **dict.fromkeys(row.bad_columns, "")} if isinstance(row, Malformed) else row


def drop_arrow_nulls(row: dict[str, Any]) -> dict[str, Any]:
    """Remove the nulls with which Arrow gives each tool, and each tool call, the parameters of all the others."""
    return {name: _drop_nulls(cell, name.lower() == "tools") for name, cell in row.items()}


def _drop_nulls(value: Any, in_tool: bool) -> Any:
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return [_drop_nulls(item, in_tool) for item in value]
    if not isinstance(value, dict):
        return value
    kept = (key for key in value if value[key] is not None or not in_tool)
    return {key: _drop_nulls(value[key], in_tool or key == "tool_calls") for key in kept}
