"""Reads JSON Lines, and JSON arrays of any size. The content decides which it is, whatever the file is called."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trimtab.core.errors import InputError
from trimtab.data.errors import RowError
from trimtab.data.readers.base import MAX_ROW_BYTES, Malformed, ReadOptions, ScannedRow, TextTable

_BOM = "\xef\xbb\xbf"
_SPACE = re.compile(r"[ \t\r\n]*")
_BLOCK_BYTES = 2**16
_MAX_DEPTH = 100
_TOO_DEEP = f"nested more than {_MAX_DEPTH} deep, which is the limit."


class JsonFile(TextTable):
    """A file of JSON Lines, of one or more JSON arrays, or of objects that each span several lines."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        super().__init__(path, options)
        with self.open_at(0) as stream:
            start = stream.read(_BLOCK_BYTES).removeprefix(_BOM).lstrip()
        self._is_json_lines = not re.match(r"\[|\{\s*[\r\n]", start)

    def scan(self) -> Iterator[ScannedRow]:
        return self._scan_lines() if self._is_json_lines else self._scan_values()

    def fetch(self, locator: int) -> Any:
        """A negative locator is the bitwise complement of the offset of a row that shares its line with others."""
        if self._is_json_lines and locator >= 0:
            return json.loads(next(self.lines(locator))[2].rstrip(), strict=False)
        with self.open_at(max(locator, ~locator)) as stream:
            return self._read_row(_Cursor(self, stream))[2]

    def _scan_lines(self) -> Iterator[ScannedRow]:
        for offset, line, text in self.lines():
            if text.lstrip().startswith("["):  # hud's task files may have several rows on a line.
                if isinstance(broken := self._parse_line(text, line), Malformed):
                    yield offset, line, broken
                    continue
                with self.open_at(offset) as stream:
                    cursor = _Cursor(self, stream, offset, line)
                    cursor.peek()
                    yield from ((~start, line, row) for start, _, row in self._scan_array(cursor))
            elif text.strip():
                yield offset, line, self._parse_line(text, line)

    def _parse_line(self, text: str, line: int) -> Any:
        try:
            return self._parse(text.rstrip(), line)
        except InputError as error:
            return self.malformed(Malformed(error, text.rstrip("\r\n")))

    def _scan_values(self) -> Iterator[ScannedRow]:
        with self.open_at(0) as stream:
            cursor = _Cursor(self, stream)
            cursor.peek()
            cursor.skip(_BOM)
            while cursor.peek():
                yield from self._scan_array(cursor) if cursor.peek() == "[" else [self._read_row(cursor)]

    def _scan_array(self, cursor: "_Cursor") -> Iterator[ScannedRow]:
        cursor.skip("[")
        while cursor.peek() != "]":
            yield self._read_row(cursor)
            if cursor.peek() != "]" and not cursor.skip(","):
                raise self.error(cursor.line, "not valid JSON: a comma or ] must follow the row.", "Add it.")
        cursor.skip("]")

    def _read_row(self, cursor: "_Cursor") -> ScannedRow:
        offset, line = cursor.offset, cursor.line
        return offset, line, self._parse(self.decode(cursor.take_value(), line), line)

    def _parse(self, text: str, line: int) -> Any:
        try:
            row = _ROW_DECODER.decode(text)
        except json.JSONDecodeError as error:
            cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
            raise self.error(line, *_diagnose(text, cause)) from None
        except RecursionError:
            raise self.error(line, _TOO_DEEP) from None
        except RowError as error:
            raise error.at(self.where(line)) from None
        except ValueError as error:  # An integer has more digits than Python converts.
            raise self.error(line, str(error)) from None
        if text.count("[") + text.count("{") > _MAX_DEPTH and _is_too_deep(row):
            raise self.error(line, _TOO_DEEP)
        return row


class _Cursor:
    """A position in JSON text, which moves forward while holding little more than one value in memory."""

    def __init__(self, file: TextTable, stream: Any, offset: int = 0, line: int = 1) -> None:
        self._file, self._stream = file, stream
        self._buffer, self._position = "", 0
        self.offset, self.line = offset, line

    def peek(self) -> str:
        """Skip white space, and return the next character, or "" at the end."""
        while True:
            self._advance(_SPACE.match(self._buffer, self._position).end())  # type: ignore[union-attr]
            if self._position < len(self._buffer) or not self._read_more():
                return self._buffer[self._position : self._position + 1]

    def skip(self, text: str) -> bool:
        """Move past `text` if it comes next, and return whether it did."""
        if is_next := self._buffer.startswith(text, self._position):
            self._advance(self._position + len(text))
        return is_next

    def take_value(self) -> str:
        """Move past the next JSON value, and return its text."""
        while True:
            try:
                end = _END_FINDER.raw_decode(self._buffer, self._position)[1]
            except RecursionError:
                raise self._file.error(self.line, _TOO_DEEP) from None
            except json.JSONDecodeError as error:
                # A value that the buffer cuts short fails in an open string, or within a few characters of the end.
                is_cut_short = error.msg.startswith("Unterminated") or error.pos + 16 > len(self._buffer)
                if is_cut_short and len(self._buffer) - self._position > MAX_ROW_BYTES:
                    raise self._file.too_long(self.line) from None
                if is_cut_short and self._read_more():
                    continue
                self._advance(error.pos)
                diagnosis = _diagnose(self._buffer[error.pos : error.pos + 3], error.msg.removesuffix(" at"))
                raise self._file.error(self.line, *diagnosis) from None
            if end - self._position > MAX_ROW_BYTES:
                raise self._file.too_long(self.line)
            text = self._buffer[self._position : end]
            self._advance(end)
            return text

    def _advance(self, end: int) -> None:
        self.line += self._buffer.count("\n", self._position, end) or self._buffer.count("\r", self._position, end)
        self.offset += end - self._position
        self._position = end

    def _read_more(self) -> bool:
        more = self._stream.read(max(_BLOCK_BYTES, len(self._buffer) - self._position))
        if more.endswith("\r"):
            more += self._stream.read(1)  # Keep CRLF together, so that it counts as one line.
        if more:
            self._buffer, self._position = self._buffer[self._position :] + more, 0
        return bool(more)


def _dict_with_unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        ((repeated, _),) = Counter(name for name, _ in pairs).most_common(1)
        raise RowError(f'the key "{repeated}" is repeated.', remedy="Keep one of the two.")
    return result


_ROW_DECODER = json.JSONDecoder(object_pairs_hook=_dict_with_unique_keys, strict=False)
_END_FINDER = json.JSONDecoder(parse_int=str, strict=False)


def _diagnose(text: str, cause: str) -> tuple[str, str]:
    """Return the problem and the remedy for text that is not JSON. `cause` is the json module's message."""
    if text.lstrip().startswith("```"):
        return "a Markdown code fence is not JSON.", "Delete the ``` lines."
    if text.lstrip().startswith(("#", "//", "/*")):
        return "JSON has no comments.", "Delete this one."
    if text.endswith("},"):
        return "a comma follows the row.", "JSON Lines has one object per line, with nothing between them."
    if re.search(r",\s*[}\]]\s*$", text) and cause.startswith(("Expecting", "Illegal trailing")):
        return f"not valid JSON: {cause}.", "JSON allows no comma after the last item: delete it."
    return f"not valid JSON: {cause}.", "Fix or delete the row."


def _is_too_deep(row: Any) -> bool:
    level = [row] if isinstance(row, dict | list) else []
    for _ in range(_MAX_DEPTH):
        children = (item for node in level for item in (node.values() if isinstance(node, dict) else node))
        level = [item for item in children if isinstance(item, dict | list)]
    return bool(level)
