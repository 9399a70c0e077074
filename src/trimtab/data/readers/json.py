"""JSON Lines, and JSON arrays of any size. The content says which, whatever the file is called."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trimtab.data.errors import RowError
from trimtab.data.readers.base import MAX_DEPTH, MAX_ROW_BYTES, ReadOptions, TextFile

_BOM = "\xef\xbb\xbf"
_SPACE = re.compile(r"[ \t\r\n]*")
_CHUNK = 2**16
_TOO_DEEP = f"nested more than {MAX_DEPTH} deep, which is the limit."


class JsonFile(TextFile):
    def __init__(self, path: Path, options: ReadOptions) -> None:
        super().__init__(path, options)
        with self.open_at(0) as stream:
            start = stream.read(_CHUNK).removeprefix(_BOM).lstrip()
        self._row_per_line = not re.match(r"\[|\{\s*[\r\n]", start)

    def scan(self) -> Iterator[tuple[int, int, Any]]:
        if not self._row_per_line:
            yield from self._values()
            return
        for offset, line, text in self.lines():
            if text.lstrip().startswith("["):  # hud's task files may have several rows on a line.
                self._parse(text.rstrip(), line)
                with self.open_at(offset) as stream:
                    cursor = _Cursor(self, stream, offset, line)
                    cursor.peek()
                    yield from ((~start, line, row) for start, _, row in self._array(cursor))
            elif text.strip():
                yield offset, line, self._parse(text.rstrip(), line)

    def fetch(self, locator: int) -> Any:
        """A negative locator is the complement of the offset of a row that shares its line."""
        if self._row_per_line and locator >= 0:
            return json.loads(next(self.lines(locator))[2].rstrip(), strict=False)
        with self.open_at(max(locator, ~locator)) as stream:
            return self._parse(self.decode(_Cursor(self, stream).take_value(), 1), 1)

    def _values(self) -> Iterator[tuple[int, int, Any]]:
        """The items of one or more arrays, or objects that span lines."""
        with self.open_at(0) as stream:
            cursor = _Cursor(self, stream)
            cursor.peek()
            cursor.skip(_BOM)
            while cursor.peek():
                yield from self._array(cursor) if cursor.peek() == "[" else [self._item(cursor)]

    def _array(self, cursor: "_Cursor") -> Iterator[tuple[int, int, Any]]:
        cursor.skip("[")
        while cursor.peek() != "]":
            yield self._item(cursor)
            if cursor.peek() != "]" and not cursor.skip(","):
                raise self.error(cursor.line, "not valid JSON: a comma or ] must follow the row. Add it.")
        cursor.skip("]")

    def _item(self, cursor: "_Cursor") -> tuple[int, int, Any]:
        offset, line = cursor.offset, cursor.line
        return offset, line, self._parse(self.decode(cursor.take_value(), line), line)

    def _parse(self, text: str, line: int) -> Any:
        try:
            row = _DECODER.decode(text)
        except json.JSONDecodeError as error:
            raise self.error(
                line, _diagnose(text, f"{error.msg.removesuffix(' at')} at column {error.colno}")
            ) from None
        except RecursionError:
            raise self.error(line, _TOO_DEEP) from None
        except (RowError, ValueError) as error:
            raise self.error(line, str(error)) from None
        if text.count("[") + text.count("{") > MAX_DEPTH and _too_deep(row):
            raise self.error(line, _TOO_DEEP)
        return row


class _Cursor:
    """Walks through JSON text while holding little more than one value."""

    def __init__(self, file: TextFile, stream: Any, offset: int = 0, line: int = 1) -> None:
        self._file, self._stream = file, stream
        self._buffer, self._at = "", 0
        self.offset, self.line = offset, line

    def peek(self) -> str:
        """The next character that is not white space, or nothing at the end."""
        while True:
            self._advance(_SPACE.match(self._buffer, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def skip(self, text: str) -> bool:
        if found := self._buffer.startswith(text, self._at):
            self._advance(self._at + len(text))
        return found

    def take_value(self) -> str:
        while True:
            try:
                end = _EXTENT.raw_decode(self._buffer, self._at)[1]
            except RecursionError:
                raise self._file.error(self.line, _TOO_DEEP) from None
            except json.JSONDecodeError as error:
                # A value that the buffer cuts short fails in an open string, or within a few characters of the end.
                cut_short = error.msg.startswith("Unterminated") or error.pos + 16 > len(self._buffer)
                if len(self._buffer) - self._at > MAX_ROW_BYTES and cut_short:
                    raise self._file.too_long(self.line) from None
                if cut_short and self._read_more():
                    continue
                self._advance(error.pos)
                problem = _diagnose(self._buffer[self._at : self._at + 3], error.msg.removesuffix(" at"))
                raise self._file.error(self.line, problem) from None
            if end - self._at > MAX_ROW_BYTES:
                raise self._file.too_long(self.line)
            text = self._buffer[self._at : end]
            self._advance(end)
            return text

    def _advance(self, end: int) -> None:
        self.line += self._buffer.count("\n", self._at, end) or self._buffer.count("\r", self._at, end)
        self.offset += end - self._at
        self._at = end

    def _read_more(self) -> bool:
        more = self._stream.read(max(_CHUNK, len(self._buffer) - self._at))
        if more.endswith("\r"):
            more += self._stream.read(1)  # Keep CRLF together, so that it counts as one line.
        if more:
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    row = dict(pairs)
    if len(row) < len(pairs):
        ((repeated, _),) = Counter(name for name, _ in pairs).most_common(1)
        raise RowError(f'the key "{repeated}" is repeated. Keep one of the two.')
    return row


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats, strict=False)
_EXTENT = json.JSONDecoder(parse_int=str, strict=False)


def _diagnose(text: str, cause: str) -> str:
    if text.lstrip().startswith("```"):
        return "a Markdown code fence is not JSON. Delete the ``` lines."
    if text.lstrip().startswith(("#", "//", "/*")):
        return "JSON has no comments. Delete this one."
    if text.endswith("},"):
        return "a comma follows the row. JSON Lines has one object a line, with nothing between them."
    if re.search(r",\s*[}\]]\s*$", text) and cause.startswith(("Expecting", "Illegal trailing")):
        return f"not valid JSON: {cause}. JSON allows no comma after the last item: delete it."
    return f"not valid JSON: {cause}. Mend or delete the row."


def _too_deep(row: Any) -> bool:
    level = [row]
    for _ in range(MAX_DEPTH):
        inner = (item for node in level for item in (node.values() if isinstance(node, dict) else node))
        level = [item for item in inner if isinstance(item, dict | list)] if isinstance(row, dict | list) else []
    return bool(level)
