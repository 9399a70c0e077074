"""The bytes of a data file, as they were when the run began: decompressed, and for text, in UTF-8."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import zlib
from bisect import bisect_right
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from trimtab.core.errors import InputError, first_line
from trimtab.data.readers.spool import Spool
from trimtab.recipe.registry import COMPRESSIONS

MAX_EXPANSION = 200
"""How many times its own size a compressed file may unpack to, once it is past `EXPANSION_FLOOR` bytes."""
EXPANSION_FLOOR = 256 * 2**20

_LARGEST_COPIED_FILE = 16 * 2**20
_MOST_COPIED_BYTES = 256 * 2**20
_CHUNK_BYTES = 2**18


class Stamp:
    """A file's size and modification time, by which a run notices that the file has changed."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._first = self._current()

    def check(self) -> None:
        if self._current() != self._first:
            raise InputError(f"{self._path} changed during the run. Put it back as it was to resume.")

    def _current(self) -> tuple[int, int] | None:
        try:
            status = self._path.stat()
        except FileNotFoundError:
            return None
        return status.st_size, status.st_mtime_ns


class Contents:
    """Random access to a file. A small, compressed or transcoded one is read from a copy in `spool`.

    The copy grows as the file is read, so a `limit` on the rows also limits the work. Any other file is read in
    place, and must not change.
    """

    def __init__(self, path: Path, spool: Spool, encoding: str | None = None) -> None:
        """`encoding` is that of a text file. None leaves the bytes as they are."""
        self._path, self._spool, self._stamp = path, spool, Stamp(path)
        is_small = path.stat().st_size <= _LARGEST_COPIED_FILE and spool.total_bytes < _MOST_COPIED_BYTES
        is_transcoded = encoding is not None and not codecs.lookup(encoding).name.startswith("utf-8")
        self._is_copied = is_small or is_transcoded or is_compressed(path)
        self._unread = _as_utf8(path, str(encoding)) if is_transcoded else chunks(path)
        self._starts = [0]
        self._entries: list[int] = []
        self._failure: InputError | None = None

    def open(self) -> BinaryIO:
        if self._is_copied:
            return io.BufferedReader(_CopyReader(self))
        self._stamp.check()
        return self._path.open("rb")

    def read_copy(self, offset: int, count: int) -> bytes:
        """At most `count` bytes of the copy, and none only at its end."""
        while offset >= self._starts[-1]:
            if not self._copy_more():
                return b""
        chunk = bisect_right(self._starts, offset) - 1
        return self._spool.read(self._entries[chunk], offset - self._starts[chunk], count)

    def size_of_copy(self) -> int:
        while self._copy_more():
            pass
        return self._starts[-1]

    def _copy_more(self) -> bool:
        if self._failure:  # A generator that has raised looks like the end of the file.
            raise self._failure
        try:
            chunk = next(self._unread, None)
        except InputError as error:
            self._failure = error
            raise
        if chunk:
            self._entries.append(self._spool.append(chunk))
            self._starts.append(self._starts[-1] + len(chunk))
        return chunk is not None


class _CopyReader(io.RawIOBase):
    """A position in the copy of a file."""

    def __init__(self, contents: Contents) -> None:
        self._contents, self._position = contents, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END:
            offset += self._contents.size_of_copy()
        elif whence == io.SEEK_CUR:
            offset += self._position
        if offset < 0:
            raise OSError("the file is too short")
        self._position = offset
        return offset

    def readinto(self, buffer: Any) -> int:
        content = self._contents.read_copy(self._position, len(buffer))
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in COMPRESSIONS


def marked_encoding(path: Path) -> str:
    """UTF-8, unless the file starts as UTF-16 or UTF-32 does."""
    return json.detect_encoding(next(chunks(path, 4), b""))


def chunks(path: Path, size: int = _CHUNK_BYTES) -> Iterator[bytes]:
    """The file's bytes, decompressed if its name says so."""
    total = 0
    try:
        with path.open("rb") as file, _decompressed(file, path.suffix.lower()) as stream:
            while chunk := stream.read(size):
                total += len(chunk)
                if total > EXPANSION_FLOOR and total > MAX_EXPANSION * file.tell():
                    raise expands_too_far(path, "decompress it yourself")
                yield chunk
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"{path}: cannot be read: {error.strerror}.") from None
        raise InputError(f"{path}: cannot be decompressed ({first_line(error)}). Is it damaged or cut short?") from None


def expands_too_far(path: Path, remedy: str, limit: int = MAX_EXPANSION) -> InputError:
    return InputError(
        f"{path}: it unpacks to more than {limit:,} times its size, which is the limit. If you trust it, {remedy}."
    )


def _decompressed(file: BinaryIO, suffix: str) -> Any:
    if suffix == ".zst":
        import pyarrow

        return pyarrow.CompressedInputStream(file, "zstd")
    openers: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
    return openers[suffix](file) if suffix in openers else file


def _as_utf8(path: Path, encoding: str) -> Iterator[bytes]:
    try:
        yield from (text.encode() for text in codecs.iterdecode(chunks(path), encoding))
    except UnicodeError as error:
        raise InputError(f"{path}: not valid {encoding} ({first_line(error)}). Save the file as UTF-8.") from None
