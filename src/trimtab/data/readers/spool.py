"""A list of byte strings that moves from memory to a temporary file when it grows."""

import tempfile
import threading
import weakref
from array import array

from trimtab.core.errors import TrimtabError

_HELD_IN_MEMORY = 16 * 2**20


class Spool:
    """Entries are appended, and read back by their number, from any thread."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_HELD_IN_MEMORY)  # noqa: SIM115 (it lives as long as this object)
        weakref.finalize(self, self._file.close)
        self._offsets = array("q", [0])
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._offsets) - 1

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
                raise TrimtabError(
                    f"Cannot keep a working copy of the data in {tempfile.gettempdir()}: {error.strerror}. "
                    "Make room there, or set TMPDIR to another folder."
                ) from None
            self._offsets.append(self._offsets[-1] + len(content))
            return len(self) - 1

    def size(self, number: int) -> int:
        return self._offsets[number + 1] - self._offsets[number]

    def read(self, number: int, start: int = 0, count: int | None = None) -> bytes:
        left = self.size(number) - start
        with self._lock:
            self._file.seek(self._offsets[number] + start)
            return self._file.read(left if count is None else min(count, left))
