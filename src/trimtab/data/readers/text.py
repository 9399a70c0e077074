"""Reads text and source files, each of which is one row."""

import codecs
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from trimtab.core.errors import InputError
from trimtab.data.readers.base import MAX_ROW_BYTES, CopiedTable, ScannedRow, Skipped
from trimtab.data.readers.contents import Spool, detect_encoding, is_compressed, read_blocks
from trimtab.recipe.registry import format_suffix

TEXT_SUFFIXES = (".txt", ".md")

_SNIFFED_BYTES = 8192
_BINARY = Skipped("being a binary file")


def is_readme_or_license(name: str) -> bool:
    return Path(name).stem.lower() in ("readme", "license", "licence")


class TextFiles(CopiedTable):
    """Some files of a folder, as documents. They are copied, so that the user can go on editing them during a run.

    `encoding` and `flat` are the source's recipe keys. A flat folder gives only uncompressed files of UTF-8.
    """

    def __init__(self, folder: Path, names: Sequence[str], encoding: str | None, *, flat: bool = False) -> None:
        super().__init__(Spool())
        self._root, self._names, self._flat = folder.resolve(), names, flat
        self._encoding = encoding or ("utf-8" if flat else None)

    def scan(self) -> Iterator[ScannedRow]:
        read, skipped = [], []
        for number, name in enumerate(self._names):
            text = self._read(self._root / name)
            if isinstance(text, Skipped):
                skipped.append(name)
                yield -1, number, text
            else:
                read.append(name)
                row = {"id": name, "path": name, "text": text}
                yield self._copy(row), number, row
        if skipped and read and all(map(is_readme_or_license, read)) and not self._flat:
            problem = f"{self._root} has no text but its README or license, and {skipped[0]} is neither text nor rows."
            raise InputError(problem, remedy="Unpack it, or save it as UTF-8 text, JSON Lines, CSV or Parquet.")

    def where(self, number: int) -> str:
        return str(self._root / self._names[number])

    def _read(self, path: Path) -> str | Skipped:
        try:
            # A link could lead out of the folder, to something private.
            if path.is_symlink() or path.parent.resolve() != path.parent:
                return Skipped("being a symbolic link")
            if not path.is_file():
                return Skipped("being a submodule or a deleted file")
        except OSError as error:
            problem = f"{path}: cannot be read: {error.strerror}."
            raise InputError(problem, remedy="Choose other files with include.") from None
        if is_compressed(path) and (self._flat or format_suffix(path.name) not in TEXT_SUFFIXES):
            return _BINARY
        encoding = self._encoding or detect_encoding(path)
        start = next(read_blocks(path, _SNIFFED_BYTES), b"")
        # Many binary files start like UTF-16 or UTF-32 without a byte order mark.
        lacks_bom = not self._encoding and encoding.endswith(("-le", "-be"))
        if lacks_bom or "\0" in start.decode(encoding, "replace"):
            return _BINARY
        try:
            text = "".join(codecs.iterdecode(_read_up_to_limit(path), encoding))
        except UnicodeError:
            return Skipped(f"being a file that is not {self._encoding or 'UTF-8'} (convert it, or set encoding)")
        text = re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))
        return text if text.strip() else Skipped("being an empty file")


def _read_up_to_limit(path: Path) -> Iterator[bytes]:
    total = 0
    for block in read_blocks(path):
        total += len(block)
        if total > MAX_ROW_BYTES:
            problem = f"{path}: the file is larger than 64 MiB, which is the limit of a row."
            raise InputError(problem, remedy="Divide it, or choose other files with include.")
        yield block
