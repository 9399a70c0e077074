"""What every reader offers, and what the readers of text files share."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Protocol

from trimtab.core.errors import InputError

MAX_ROW_BYTES = 64 * 2**20
MAX_DEPTH = 100
_HELD_IN_MEMORY = 16 * 2**20


class RowError(Exception):
    """A fault in one row. Whoever knows the file and the line adds them."""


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

    def __init__(self, path: Path) -> None:
        self.path = path
        self.folder: Path | None = path.parent
        self._stamp = self._current_stamp()
        # A small file is kept whole, so that editing it does not disturb a run.
        self._content = path.read_bytes() if self._stamp[0] <= _HELD_IN_MEMORY else None

    def where(self, number: int) -> str:
        return f"{self.path} line {number}"

    def error(self, line: int, problem: str) -> InputError:
        return InputError(f"{self.where(line)}: {problem}")

    def too_long(self, line: int) -> InputError:
        return self.error(line, "the row is larger than 64 MiB, which is the limit. Is a quote or bracket left open?")

    def open_at(self, offset: int) -> io.TextIOWrapper:
        """The bytes as Latin-1: one character each, so lengths are offsets, and only CR and LF end a line."""
        if self._content is None and self._current_stamp() != self._stamp:
            raise InputError(f"{self.path} changed during the run. Put it back as it was to resume.")
        binary: BinaryIO = self.path.open("rb") if self._content is None else io.BytesIO(self._content)
        binary.seek(offset)
        return io.TextIOWrapper(binary, encoding="latin-1", newline="")

    def decode(self, raw: str, line: int) -> str:
        try:
            return raw if raw.isascii() else raw.encode("latin-1").decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise self.error(line + raw.count("\n", 0, error.start), "not UTF-8. Save the file as UTF-8.") from None

    def lines(self, offset: int = 0, line: int = 1) -> Iterator[tuple[int, int, str]]:
        """Offset, number and text of each line."""
        with self.open_at(offset) as stream:
            while raw := stream.readline(MAX_ROW_BYTES + 1):
                if len(raw) > MAX_ROW_BYTES:
                    raise self.too_long(line)
                yield offset, line, self.decode(raw, line)
                offset += len(raw)
                line += 1

    def _current_stamp(self) -> tuple[int, int]:
        status = self.path.stat()
        return status.st_size, status.st_mtime_ns
