"""Random access to the bytes of a data file as they were when the run began: decompressed, and for text, in UTF-8."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import tempfile
import threading
import weakref
import zlib
from array import array
from bisect import bisect_right
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from trimtab.core.errors import InputError, TrimtabError, first_line
from trimtab.recipe.registry import COMPRESSIONS

MAX_EXPANSION = 200
"""How many times its own size a compressed file may unpack to, once it is past `EXPANSION_FLOOR` bytes."""
EXPANSION_FLOOR = 256 * 2**20

_SPOOL_MEMORY_BYTES = 16 * 2**20
_MAX_COPIED_FILE_BYTES = 16 * 2**20
_MAX_COPIED_TOTAL_BYTES = 256 * 2**20
_BLOCK_BYTES = 2**18


class Spool:
    """A thread-safe list of byte strings, which moves from memory to a temporary file when it grows."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_SPOOL_MEMORY_BYTES)  # noqa: SIM115 (it lives as long as the spool)
        weakref.finalize(self, self._file.close)
        self._offsets = array("q", [0])
        self._lock = threading.Lock()

    @property
    def total_bytes(self) -> int:
        return self._offsets[-1]

    def append(self, content: bytes) -> int:
        """Add an entry, and return its number."""
        with self._lock:
            try:
                self._file.seek(self._offsets[-1])
                self._file.write(content)
                self._file.flush()
            except OSError as error:
                problem = f"Cannot keep a working copy of the data in {tempfile.gettempdir()}: {error.strerror}."
                raise TrimtabError(problem, remedy="Make room there, or set TMPDIR to another folder.") from None
            self._offsets.append(self._offsets[-1] + len(content))
            return len(self._offsets) - 2

    def size(self, entry: int) -> int:
        return self._offsets[entry + 1] - self._offsets[entry]

    def read(self, entry: int, start: int = 0, count: int | None = None) -> bytes:
        remaining = self.size(entry) - start
        with self._lock:
            self._file.seek(self._offsets[entry] + start)
            return self._file.read(remaining if count is None else min(count, remaining))


class FileStamp:
    """A file's size and modification time, by which a run notices that the file has changed."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._original = self._current()

    def check(self) -> None:
        if self._current() != self._original:
            raise InputError(f"{self._path} changed during the run.", remedy="Put it back as it was to resume.")

    def _current(self) -> tuple[int, int] | None:
        try:
            status = self._path.stat()
        except FileNotFoundError:
            return None
        return status.st_size, status.st_mtime_ns


class FileContents:
    """The bytes of a file. A text file is transcoded from `encoding`, and with None the bytes stay as they are.

    A small, compressed or transcoded file is read from a copy in `spool`. The copy grows as the file is read, so a
    `limit` on the rows also limits the work. Any other file is read in place, and must not change.
    """

    def __init__(self, path: Path, spool: Spool, encoding: str | None = None) -> None:
        self._path, self._spool, self._stamp = path, spool, FileStamp(path)
        is_small = path.stat().st_size <= _MAX_COPIED_FILE_BYTES and spool.total_bytes < _MAX_COPIED_TOTAL_BYTES
        is_transcoded = encoding is not None and not codecs.lookup(encoding).name.startswith("utf-8")
        self._is_copied = is_small or is_transcoded or is_compressed(path)
        self._uncopied_blocks = _transcode(path, str(encoding)) if is_transcoded else read_blocks(path)
        self._block_starts = [0]
        self._block_entries: list[int] = []
        self._failure: InputError | None = None

    def open(self) -> BinaryIO:
        if self._is_copied:
            return io.BufferedReader(_CopyReader(self))
        self._stamp.check()
        return self._path.open("rb")

    def read_copy(self, offset: int, count: int) -> bytes:
        """Read at most `count` bytes of the copy. The result is empty only at its end."""
        while offset >= self._block_starts[-1]:
            if not self._copy_next_block():
                return b""
        block = bisect_right(self._block_starts, offset) - 1
        return self._spool.read(self._block_entries[block], offset - self._block_starts[block], count)

    def size_of_copy(self) -> int:
        while self._copy_next_block():
            pass
        return self._block_starts[-1]

    def _copy_next_block(self) -> bool:
        if self._failure:  # A generator that has raised looks like the end of the file.
            raise self._failure
        try:
            block = next(self._uncopied_blocks, None)
        except InputError as error:
            self._failure = error
            raise
        if block:
            self._block_entries.append(self._spool.append(block))
            self._block_starts.append(self._block_starts[-1] + len(block))
        return block is not None


class _CopyReader(io.RawIOBase):
    """A file object over the copy of a file."""

    def __init__(self, contents: FileContents) -> None:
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


def detect_encoding(path: Path) -> str:
    """Return UTF-8, unless the file's first bytes are those of UTF-16 or UTF-32."""
    return json.detect_encoding(next(read_blocks(path, 4), b""))


def read_blocks(path: Path, size: int = _BLOCK_BYTES) -> Iterator[bytes]:
    """Yield the file's bytes, decompressed if its suffix says that it is compressed."""
    total = 0
    try:
        with path.open("rb") as file, _decompress(file, path.suffix.lower()) as stream:
            while block := stream.read(size):
                total += len(block)
                if total > EXPANSION_FLOOR and total > MAX_EXPANSION * file.tell():
                    raise expansion_error(path, "decompress it yourself")
                yield block
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"{path}: cannot be read: {error.strerror}.") from None
        problem = f"{path}: cannot be decompressed ({first_line(error)})."
        raise InputError(problem, remedy="Is it damaged or cut short?") from None


def expansion_error(path: Path, fix: str, limit: int = MAX_EXPANSION) -> InputError:
    """Return the error for a file that may be a decompression bomb."""
    problem = f"{path}: it unpacks to more than {limit:,} times its size, which is the limit."
    return InputError(problem, remedy=f"If you trust it, {fix}.")


def _decompress(file: BinaryIO, suffix: str) -> Any:
    if suffix == ".zst":
        import pyarrow

        return pyarrow.CompressedInputStream(file, "zstd")
    openers: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
    return openers[suffix](file) if suffix in openers else file


def _transcode(path: Path, encoding: str) -> Iterator[bytes]:
    try:
        yield from (text.encode() for text in codecs.iterdecode(read_blocks(path), encoding))
    except UnicodeError as error:
        problem = f"{path}: not valid {encoding} ({first_line(error)})."
        raise InputError(problem, remedy="Save the file as UTF-8.") from None
