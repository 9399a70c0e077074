"""Text and source files, each of which is one row."""

import codecs
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from trimtab.core.errors import InputError
from trimtab.data.readers.base import MAX_ROW_BYTES, Skipped
from trimtab.data.readers.contents import chunks, is_compressed, marked_encoding
from trimtab.data.readers.spool import Spool
from trimtab.recipe.registry import format_suffix

TEXT_SUFFIXES = (".txt", ".md")

_SNIFFED_BYTES = 8192
_BINARY = Skipped("being a binary file")


def describes_data(name: str) -> bool:
    """Whether this is a README or a licence, which may lie beside the files of a dataset."""
    return Path(name).stem.lower() in ("readme", "license", "licence")


class TextFiles:
    """Rows are read from a copy, so that work on the files can go on during a run."""

    def __init__(self, folder: Path, names: Sequence[str], encoding: str | None, *, flat: bool = False) -> None:
        """`encoding` and `flat` are the source's keys. A flat folder gives only files of plain UTF-8."""
        self._folder, self._names, self._flat = folder.resolve(), names, flat
        self._encoding = encoding or ("utf-8" if flat else None)
        self._copies = Spool()
        self.folder: Path | None = None

    def scan(self) -> Iterator[tuple[int, int, Any]]:
        unread, has_content = [], False
        for number, name in enumerate(self._names):
            text = self._read(self._folder / name)
            if isinstance(text, Skipped):
                unread.append(name)
                yield -1, number, text
            else:
                has_content = has_content or not describes_data(name)
                row = {"id": name, "path": name, "text": text}
                yield self._copies.append(json.dumps(row).encode()), number, row
        if unread and len(self._copies) and not has_content and not self._flat:
            raise InputError(
                f"{self._folder} has no text but its README or licence, and {unread[0]} cannot be read as text or "
                "as rows. Unpack it, or save it as UTF-8 text, JSON Lines, CSV or Parquet."
            )

    def fetch(self, locator: int) -> Any:
        return json.loads(self._copies.read(locator))

    def where(self, number: int) -> str:
        return str(self._folder / self._names[number])

    def _read(self, path: Path) -> str | Skipped:
        try:
            # A link could lead out of the folder, to something private.
            if path.is_symlink() or path.parent.resolve() != path.parent:
                return Skipped("being a symbolic link")
            if not path.is_file():
                return Skipped("being a submodule or a deleted file")
        except OSError as error:
            raise InputError(f"{path}: cannot be read: {error.strerror}. Choose other files with include.") from None
        if is_compressed(path) and (self._flat or format_suffix(path.name) not in TEXT_SUFFIXES):
            return _BINARY
        encoding = self._encoding or marked_encoding(path)
        start = next(chunks(path, _SNIFFED_BYTES), b"")
        lacks_its_mark = not self._encoding and encoding.endswith(("-le", "-be"))  # Many binary files start so.
        if lacks_its_mark or "\0" in start.decode(encoding, "replace"):
            return _BINARY
        try:
            text = "".join(codecs.iterdecode(_bounded(path), encoding))
        except UnicodeError:
            return Skipped(f"being a file that is not {self._encoding or 'UTF-8'} (convert it, or set encoding)")
        text = re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))
        return text if text.strip() else Skipped("being an empty file")


def _bounded(path: Path) -> Iterator[bytes]:
    total = 0
    for chunk in chunks(path):
        total += len(chunk)
        if total > MAX_ROW_BYTES:
            raise InputError(
                f"{path}: the file is larger than 64 MiB, which is the limit of a row. "
                "Divide it, or choose other files with include."
            )
        yield chunk
