"""Writes an export to its `--out` folder or file completely or not at all, without touching anyone else's files."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from trimtab.core.errors import InputError
from trimtab.export.gguf import GGUF_NAME
from trimtab.runs.checkpoints import list_files
from trimtab.runs.files import fsync, partial_path, to_json, write_atomically

MANIFEST = "trimtab_export.json"
_GGUF_HEADER_BYTES = 256
_WEIGHT_SUFFIXES = (".safetensors", ".gguf")
"""Weights are not checked for edits, since they are slow to hash and too large to keep twice."""
_STAGING = ".trimtab_export.partial"
_IGNORED_NAMES = {_STAGING, partial_path(Path(MANIFEST)).name, ".DS_Store", ".gitkeep", ".gitignore"}


def default_destination(name: str, to: str) -> str:
    """Return the folder for an export of the run or the recipe `name`, if the user names none."""
    source = Path(os.path.realpath(name))
    stem = source.parent.name if source.name == "recipe.yaml" else re.sub(r"\.(ya?ml|json)$", "", source.name)
    return f"exports/{stem}-{to}"


@dataclass(frozen=True)
class Destination:
    """The `--out` folder. Its manifest lists an export's files, which are the only ones that `--force` replaces.

    The manifest also has their hashes, so that a file that was edited since is kept under another name.
    """

    path: Path
    force: bool
    warnings: list[str] = field(default_factory=list, init=False)
    """What `stage` did with edited files."""

    def check(self) -> set[str]:
        """Refuse a folder that must not be written to, and return the files of any earlier export in it."""
        try:
            present = {path.name for path in self.path.iterdir()} - _IGNORED_NAMES
        except FileNotFoundError:
            return set()
        except OSError as error:
            raise self._unwritable(error) from None
        # Only names that exist in the folder count, so that someone else's manifest cannot point outside it.
        listed = self._read_manifest()
        earlier = listed.intersection(list_files(self.path)) if listed else set()
        if present and not earlier:
            problem = f"{self.path} holds other files ({', '.join(sorted(present)[:3])}), and no trimtab export."
            raise InputError(problem, key="--out", remedy="Choose a new or empty folder.")
        if earlier and not self.force:
            raise InputError(f"{self.path} holds an earlier export.", key="--out", remedy="Add --force to replace it.")
        return earlier

    @contextmanager
    def stage(self, **manifest: Any) -> Iterator[Path]:
        """Yield an empty folder, and move its files to the destination if the block succeeds."""
        with self._staging_folder() as staging:
            new = staging / "new"
            yield new
            names = list_files(new)
            hashes = {name: _sha256(new / name) for name in names if not name.endswith(_WEIGHT_SUFFIXES)}
            manifest = {"format": 1, **manifest, "files": names, "sha256": hashes}
            write_atomically(new / MANIFEST, to_json(manifest, indent=2))
            for name in names:
                shutil.copymode(new / MANIFEST, new / name)  # safetensors lets only the owner read its files.
                fsync(new / name)
            if self.path.exists():
                self._swap(new, staging / "old", names)
            else:
                fsync(new)
                new.rename(self.path)
                fsync(self.path.parent)

    @contextmanager
    def _staging_folder(self) -> Iterator[Path]:
        """Lock a staging folder on the destination's own disk, and clear what a killed export left in it."""
        if self.path.is_dir():
            staging = self.path / _STAGING
        else:
            staging = partial_path(self.path.with_name(self.path.name + ".export"))
        new_parents = [parent for parent in staging.parents if not parent.exists()]
        lock = FileLock(staging / "lock")
        try:
            staging.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
        except Timeout:
            raise InputError(f"another export is writing to {self.path}.", key="--out", remedy="Wait for it.") from None
        except OSError as error:
            raise self._unwritable(error) from None
        try:
            for part in (staging / "new", staging / "old"):
                shutil.rmtree(part, ignore_errors=True)
                part.mkdir()
            yield staging
        finally:
            lock.release()
            shutil.rmtree(staging, ignore_errors=True)
            with suppress(OSError):
                for parent in new_parents:
                    parent.rmdir()

    def _swap(self, new: Path, old: Path, names: list[str]) -> None:
        """Move every old file out before any new file moves in, so that no mixture of the two could be loaded."""
        earlier = self.check() - {MANIFEST}
        taken = {name for name in names if os.path.lexists(self.path / name)}
        folders = {str(folder) for name in names for folder in Path(name).parents}
        if clashes := (taken | folders.intersection(list_files(self.path))) - earlier:
            problem = f"{self.path / min(clashes)} is not from the earlier export."
            raise InputError(problem, key="--out", remedy="Move it away.")
        manifest = self.path / MANIFEST
        old_manifest = manifest.read_text(encoding="utf-8") if manifest.exists() else None
        backups = self._backups(earlier, new)
        moves = [(self.path / name, backups.get(name, old / name)) for name in earlier]
        moves += [(new / name, self.path / name) for name in names]
        started = []
        try:
            # If the process is killed between two moves, --force can still tell that every file is an export's.
            write_atomically(manifest, to_json({"format": 1, "files": sorted({*earlier, *names})}))
            for source, target in moves:
                started.append((source, target))
                target.parent.mkdir(parents=True, exist_ok=True)
                source.rename(target)
            (new / MANIFEST).replace(manifest)
        except BaseException:
            for source, target in reversed(started):
                if not source.exists():
                    target.rename(source)
            if old_manifest is None:
                manifest.unlink(missing_ok=True)
            else:
                write_atomically(manifest, old_manifest)
            raise
        finally:
            subfolders = {folder for name in (*earlier, *names) for folder in Path(name).parents[:-1]}
            for folder in sorted(subfolders, reverse=True):
                with suppress(OSError):  # This removes only the folders that are now empty.
                    (self.path / folder).rmdir()
        fsync(self.path)
        for name, backup in backups.items():
            self.warnings.append(f"{name} may hold your edits, so it is kept as {backup.name}.")

    def _backups(self, earlier: set[str], new: Path) -> dict[str, Path]:
        """Choose an unused name for each earlier file that is neither as it was exported nor as it will be now."""
        exported = {}
        with suppress(OSError, ValueError, KeyError, TypeError):
            exported = dict(json.loads((self.path / MANIFEST).read_bytes())["sha256"])
        backups = {}
        for name in sorted(name for name in earlier if not name.endswith(_WEIGHT_SUFFIXES)):
            digest = _sha256(self.path / name)
            if digest is None or digest not in (exported.get(name), _sha256(new / name)):
                paths = (self.path / f"{name}.bak{number if number > 1 else ''}" for number in count(1))
                backups[name] = next(path for path in paths if not os.path.lexists(path))
        return backups

    def _read_manifest(self) -> set[str]:
        with suppress(OSError, ValueError, KeyError, TypeError):
            return {MANIFEST, *json.loads((self.path / MANIFEST).read_bytes())["files"]}
        return set()

    def _unwritable(self, error: OSError) -> InputError:
        problem = f"cannot write in {self.path}: {error.strerror}."
        return InputError(problem, key="--out", remedy="Choose another folder.")


class GgufDestination(Destination):
    """An `--out` that names one GGUF file. `--force` replaces it only if trimtab wrote it."""

    def check(self) -> set[str]:
        try:
            with self.path.open("rb") as file:
                start = file.read(_GGUF_HEADER_BYTES)
        except FileNotFoundError:
            return set()
        except OSError as error:
            raise self._unwritable(error) from None
        if not (start.startswith(b"GGUF") and GGUF_NAME.encode() in start):
            raise InputError(f"{self.path} exists, and is no trimtab export.", key="--out", remedy="Choose a new name.")
        if not self.force:
            raise InputError(f"{self.path} is an earlier export.", key="--out", remedy="Add --force to replace it.")
        return {self.path.name}

    @contextmanager
    def stage(self, **_: Any) -> Iterator[Path]:
        """Yield an empty folder, and move the file of the destination's name out of it if the block succeeds."""
        with self._staging_folder() as staging:
            yield staging / "new"
            fsync(staging / "new" / self.path.name)
            self.check()
            (staging / "new" / self.path.name).replace(self.path)
            fsync(self.path.parent)


def _sha256(path: Path) -> str | None:
    """Return a file's hash, or None if it is no regular file that can be read."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
    return None
