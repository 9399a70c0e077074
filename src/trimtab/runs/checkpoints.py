"""A run's checkpoints, and the checksums that reveal damage to one of them or to `model/`.

A checkpoint is either complete or absent. It is written under a hidden name, checksummed and then renamed, and only
after that may an older one be deleted.
"""

import hashlib
import json
import re
import shutil
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import xxhash
from safetensors import SafetensorError, safe_open

from trimtab.core.errors import InputError, TrimtabError, first_line
from trimtab.core.protocols import PendingWrite, Resumable
from trimtab.runs.files import fsync, partial_path, to_json, write_atomically

CHECKSUMS = "checksums.json"
_HASH_NAME = "xxh3_128"
_HASH_THREADS = 4


class SaveError(TrimtabError):
    """A checkpoint could not be written, most often because the disk is full."""


@dataclass(frozen=True)
class Checkpoints:
    """The `checkpoints/` folder of a run, which has a subfolder for each saved step."""

    folder: Path

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:06}"

    def steps(self) -> list[int]:
        matches = (re.fullmatch(r"step-(\d{6,})", path.name) for path in self.folder.glob("step-*") if path.is_dir())
        return sorted(int(match[1]) for match in matches if match)

    def latest(self) -> int:
        """Return the latest saved step, or 0 if there is none."""
        return max(self.steps(), default=0)

    def save(self, step: int, parts: Iterable[Resumable]) -> PendingWrite | None:
        """Save a checkpoint. If a part writes in the background, return the function that completes it.

        No checkpoint may be removed until that function has returned.
        """
        partial = partial_path(self.path(step))
        with self._explain_save_errors(step):
            self._remove_partials()
            partial.mkdir(parents=True)
            pending_writes = [pending for part in parts if (pending := part.save(partial))]

        def complete() -> None:
            with self._explain_save_errors(step):
                for wait in pending_writes:
                    wait()
                write_checksums(partial)
                partial.rename(self.path(step))
                fsync(self.folder)

        if pending_writes:
            return complete
        complete()
        return None

    def load(self, step: int, parts: Iterable[Resumable]) -> None:
        try:
            for part in parts:
                part.load(self.path(step))
        except (OSError, ValueError, KeyError, TypeError) as error:
            problem = f"The checkpoint {self.path(step)} is damaged ({first_line(error)})."
            raise InputError(problem, remedy="Delete that folder to resume from the one before it.") from None

    def find_damage(self, step: int, prefix: str = "") -> str | None:
        """Say what is wrong with a checkpoint, if anything. Only files whose names start with `prefix` are checked."""
        problem = find_damage(self.path(step), prefix)
        return problem and f"The checkpoint {self.path(step)} is damaged: {problem}."

    def move(self, step: int, to: "Checkpoints") -> None:
        to.folder.mkdir(exist_ok=True)
        self.path(step).rename(to.path(step))

    def prune(self, keep: int, best_step: int | None) -> None:
        """Remove all checkpoints but the latest `keep` and that of `best_step`."""
        self.remove([step for step in self.steps()[:-keep] if step != best_step])

    def remove(self, steps: Iterable[int]) -> None:
        self._remove_partials()
        for step in steps:  # It is renamed first, so that a half-deleted checkpoint never looks complete.
            self.path(step).rename(partial_path(self.path(step)))
        self._remove_partials()

    @contextmanager
    def _explain_save_errors(self, step: int) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            shutil.rmtree(partial_path(self.path(step)), ignore_errors=True)
            raise SaveError(
                f"Step {step} could not be saved in {self.folder}: {first_line(error)}. Earlier checkpoints are safe.",
                remedy="Make room on the disk.",
                resumable=True,
            ) from None

    def _remove_partials(self) -> None:
        for leftover in self.folder.glob(".step-*.partial"):
            shutil.rmtree(leftover)


def list_files(folder: Path) -> list[str]:
    """Return the relative paths of all files, at any depth. A link counts as a file, and is not followed."""
    paths = (path for path in folder.rglob("*") if path.is_symlink() or path.is_file())
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def write_checksums(folder: Path) -> None:
    """Flush a folder's files to disk and record their checksums, which are computed during the flush."""
    names = list_files(folder)
    with ThreadPoolExecutor(_HASH_THREADS) as pool:
        digests = pool.map(_digest, [folder / name for name in names])
        for name in names:
            fsync(folder / name)
        write_atomically(folder / CHECKSUMS, to_json({_HASH_NAME: dict(zip(names, digests, strict=True))}, indent=2))
    fsync(folder)


def find_damage(folder: Path, prefix: str = "") -> str | None:
    """Describe the first damaged file whose name starts with `prefix`, or return None if all are intact.

    Files that were added later are ignored. A folder from before checksums existed only has to be readable.
    """
    try:
        recorded = json.loads((folder / CHECKSUMS).read_bytes())[_HASH_NAME]
        expected = {name: digest for name, digest in recorded.items() if name.startswith(prefix)}
    except FileNotFoundError:
        return _find_unreadable(folder, prefix)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return f"{CHECKSUMS} is not readable"
    if missing := sorted(expected.keys() - set(list_files(folder))):
        return f"{missing[0]} is missing"
    try:
        with ThreadPoolExecutor(_HASH_THREADS) as pool:
            digests = dict(zip(expected, pool.map(_digest, [folder / name for name in expected]), strict=True))
    except OSError as error:
        return f"a file is not readable ({first_line(error)})"
    return next((f"{name} does not match its checksum" for name in expected if digests[name] != expected[name]), None)


def _find_unreadable(folder: Path, prefix: str) -> str | None:
    for path in sorted(folder.glob(f"{prefix}*")):
        try:
            if path.suffix == ".safetensors":
                safe_open(path, "numpy", backend="pread")
            elif path.suffix == ".json":
                json.loads(path.read_bytes())
        except (OSError, ValueError, SafetensorError) as error:
            return f"{path.name} is not readable ({first_line(error)[:200]})"
    return None


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
