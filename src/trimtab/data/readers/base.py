"""What every reader offers, and what the readers of text files share."""

import io
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from trimtab.core.errors import InputError
from trimtab.data.readers.contents import Contents, marked_encoding
from trimtab.data.readers.spool import Spool

MAX_ROW_BYTES = 64 * 2**20
MAX_DEPTH = 100


@dataclass(frozen=True)
class Skipped:
    """Stands in a scan for something that is not a row, and is counted."""

    reason: str


class Table(Protocol):
    folder: Path | None
    """What the paths of images are relative to, if not the current folder."""

    def scan(self) -> Iterator[tuple[int, int, Any]]:
        """Each row, after a locator for `fetch` and a number for `where`."""

    def fetch(self, locator: int) -> Any: ...

    def where(self, number: int) -> str: ...


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """How to read the files of one source. `encoding`, `sheet` and `quoted` are the source's keys."""

    column_hints: Collection[str] = ()
    """Lower-case names of columns, by which to tell a header from a title above it."""
    encoding: str | None = None
    sheet: str | None = None
    quoted: bool | None = None
    spool: Spool = field(default_factory=Spool)
    """Takes the working copies of all the files, so that they share one bound on memory and one open file."""


class SequenceTable:
    """Rows that something else already indexes, such as a Python sequence."""

    def __init__(self, rows: Any, name: str) -> None:
        self._rows, self._name = rows, name
        self.folder: Path | None = None

    def scan(self) -> Iterator[tuple[int, int, Any]]:
        return ((index, index + 1, row) for index, row in enumerate(self._rows))

    def fetch(self, locator: int) -> Any:
        return self._rows[locator]

    def where(self, number: int) -> str:
        return f"{self._name} row {number}"


def without_padding(row: dict[str, Any]) -> dict[str, Any]:
    """Arrow gives each tool the parameters of all the others, and each call their arguments, as nulls."""
    return {name: _unpadded(cell, name.lower() == "tools") for name, cell in row.items()}


def _unpadded(value: Any, in_tool: bool) -> Any:
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return [_unpadded(item, in_tool) for item in value]
    if not isinstance(value, dict):
        return value
    kept = (key for key in value if value[key] is not None or not in_tool)
    return {key: _unpadded(value[key], in_tool or key == "tool_calls") for key in kept}


class TextFile:
    """A file that is read once in order, then at byte offsets."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.path = path
        self.folder: Path | None = path.parent
        self._contents = Contents(path, options.spool, options.encoding or marked_encoding(path))

    def where(self, number: int) -> str:
        return f"{self.path} line {number}"

    def error(self, line: int, problem: str) -> InputError:
        return InputError(f"{self.where(line)}: {problem}")

    def too_long(self, line: int) -> InputError:
        return self.error(line, "the row is larger than 64 MiB, which is the limit. Is a quote or bracket left open?")

    def open_at(self, offset: int) -> io.TextIOWrapper:
        """The bytes as Latin-1: one character each, so lengths are offsets, and only CR and LF end a line."""
        binary = self._contents.open()
        binary.seek(offset)
        return io.TextIOWrapper(binary, encoding="latin-1", newline="")

    def decode(self, raw: str, line: int) -> str:
        try:
            return raw if raw.isascii() else raw.encode("latin-1").decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise self.error(
                line + raw.count("\n", 0, error.start),
                "not UTF-8. Save the file as UTF-8, or name its encoding, "
                f"as in {{path: {self.path.name}, encoding: cp1252}} for Windows in Western Europe and the Americas.",
            ) from None

    def lines(self, offset: int = 0, line: int = 1) -> Iterator[tuple[int, int, str]]:
        """Offset, number and text of each line."""
        with self.open_at(offset) as stream:
            while raw := stream.readline(MAX_ROW_BYTES + 1):
                if len(raw) > MAX_ROW_BYTES:
                    raise self.too_long(line)
                yield offset, line, self.decode(raw, line)
                offset += len(raw)
                line += 1
