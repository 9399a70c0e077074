"""The folder that an export goes to. It gets all of the export or none, and no one else's file is touched."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from trimtab.core.errors import InputError
from trimtab.runs.files import fsync, partial_path, to_json, write_atomically

MANIFEST = "trimtab_export.json"
_STAGING = ".trimtab_export.partial"
_HARMLESS = {_STAGING, partial_path(Path(MANIFEST)).name, ".DS_Store", ".gitkeep", ".gitignore"}


@dataclass(frozen=True)
class Destination:
    path: Path
    force: bool

    def check(self) -> set[str]:
        """Refuse a folder that may not be written to. Gives the files of an earlier export."""
        try:
            present = {path.name for path in self.path.iterdir()} - _HARMLESS
        except FileNotFoundError:
            return set()
        except OSError as error:
            raise self._unwritable(error) from None
        # Matched against what is there, so that a name in a manifest from elsewhere cannot reach outside.
        listed = self._listed()
        earlier = _files_in(self.path) & listed if listed else set()
        if present and not earlier:
            raise InputError(
                f"--out: {self.path} holds other files ({', '.join(sorted(present)[:3])}), and no trimtab export. "
                "Choose a new or empty folder."
            )
        if earlier and not self.force:
            raise InputError(f"--out: {self.path} holds an earlier export. Add --force to replace it.")
        return earlier

    @contextmanager
    def staged(self, **manifest: Any) -> Iterator[Path]:
        """An empty folder, whose files move to the destination if the block ends well."""
        with self._workplace() as place:
            new = place / "new"
            yield new
            names = sorted(_files_in(new))
            write_atomically(new / MANIFEST, to_json({"format": 1, **manifest, "files": names}, indent=2))
            for name in names:
                shutil.copymode(new / MANIFEST, new / name)  # safetensors leaves its files to their owner alone.
                fsync(new / name)
            if self.path.exists():
                self._swap(new, place / "old", names)
            else:
                fsync(new)
                new.rename(self.path)
                fsync(self.path.parent)

    @contextmanager
    def _workplace(self) -> Iterator[Path]:
        """On the destination's own disk. What a killed export left there is cleared."""
        place = (
            self.path / _STAGING
            if self.path.exists()
            else partial_path(self.path.with_name(self.path.name + ".export"))
        )
        made = [parent for parent in place.parents if not parent.exists()]
        lock = FileLock(place / "lock")
        try:
            place.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
        except Timeout:
            raise InputError(f"--out: another export is writing to {self.path}. Wait for it.") from None
        except OSError as error:
            raise self._unwritable(error) from None
        try:
            for part in (place / "new", place / "old"):
                shutil.rmtree(part, ignore_errors=True)
                part.mkdir()
            yield place
        finally:
            lock.release()
            shutil.rmtree(place, ignore_errors=True)
            with suppress(OSError):
                for parent in made:
                    parent.rmdir()

    def _swap(self, new: Path, old: Path, names: list[str]) -> None:
        """Old files all leave before a new one comes, so the folder never holds a mixture that would load."""
        earlier = self.check() - {MANIFEST}
        taken = {name for name in names if os.path.lexists(self.path / name)}
        folders = {str(folder) for name in names for folder in Path(name).parents}
        if clashes := sorted((taken | _files_in(self.path) & folders) - earlier):
            raise InputError(f"--out: {self.path / clashes[0]} is not from the earlier export. Move it away.")
        manifest = self.path / MANIFEST
        before = manifest.read_text(encoding="utf-8") if manifest.exists() else None
        moves = [(self.path / name, old / name) for name in earlier] + [(new / n, self.path / n) for n in names]
        begun = []
        try:
            # After a kill among the moves, --force still knows every file for an export's.
            write_atomically(manifest, to_json({"format": 1, "files": sorted({*earlier, *names})}))
            for source, target in moves:
                begun.append((source, target))
                target.parent.mkdir(parents=True, exist_ok=True)
                source.rename(target)
            (new / MANIFEST).replace(manifest)
        except BaseException:
            for source, target in reversed(begun):
                if not source.exists():
                    target.rename(source)
            if before is None:
                manifest.unlink(missing_ok=True)
            else:
                write_atomically(manifest, before)
            raise
        finally:
            for folder in sorted({f for name in (*earlier, *names) for f in Path(name).parents[:-1]}, reverse=True):
                with suppress(OSError):  # Only one that has been left empty goes.
                    (self.path / folder).rmdir()
        fsync(self.path)

    def _listed(self) -> set[str]:
        with suppress(OSError, ValueError, KeyError, TypeError):
            return {MANIFEST, *json.loads((self.path / MANIFEST).read_bytes())["files"]}
        return set()

    def _unwritable(self, error: OSError) -> InputError:
        return InputError(f"--out: cannot write in {self.path}: {error.strerror}. Choose another folder.")


def _files_in(folder: Path) -> set[str]:
    """At any depth. A link counts as a file, and is not followed."""
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_symlink() or path.is_file()}
