"""Text and source files, each of which is one row."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from trimtab.core.errors import InputError
from trimtab.data.spool import Spool
from trimtab.data.table import MAX_ROW_BYTES, Skipped

_SNIFFED_BYTES = 8192


class TextFiles:
    """Rows are read from a copy, so that work on the files can go on during a run."""

    def __init__(self, folder: Path, names: Sequence[str]) -> None:
        self._folder, self._names = folder.resolve(), names
        self._copies = Spool()
        self.folder: Path | None = None

    def scan(self) -> Iterator[tuple[int, int, Any]]:
        for number, name in enumerate(self._names):
            text = self._read(self._folder / name)
            if isinstance(text, Skipped):
                yield -1, number, text
            else:
                row = {"id": name, "path": name, "text": text}
                self._copies.append(json.dumps(row).encode())
                yield len(self._copies) - 1, number, row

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
            with path.open("rb") as file:
                if b"\0" in file.read(_SNIFFED_BYTES):
                    return Skipped("being a binary or UTF-16 file (save text as UTF-8)")
            if path.stat().st_size > MAX_ROW_BYTES:
                raise InputError(
                    f"{path}: the file is larger than 64 MiB, which is the limit of a row. "
                    "Divide it, or choose other files with include."
                )
            text = path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError:
            return Skipped("being a file that is not UTF-8 (save text as UTF-8)")
        except OSError as error:
            raise InputError(f"{path}: cannot be read: {error.strerror}. Choose other files with include.") from None
        return text if text.strip() else Skipped("being an empty file")
