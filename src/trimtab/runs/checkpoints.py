"""Resumable state. A checkpoint is whole or absent: write, checksum, rename, and only then delete an older one."""

import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from trimtab.core.errors import InputError, TrimtabError, first_line
from trimtab.core.protocols import PendingWrite, Resumable
from trimtab.runs.checksums import find_damage, seal
from trimtab.runs.files import fsync, partial_path


class SaveError(TrimtabError):
    """The disk refused."""


@dataclass(frozen=True)
class Checkpoints:
    folder: Path

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step-(\d{6,})", path.name) for path in self.folder.glob("step-*") if path.is_dir())
        return sorted(int(name[1]) for name in names if name)

    def latest(self) -> int:
        """0 if there is none."""
        return max(self.steps(), default=0)

    def save(self, step: int, parts: Iterable[Resumable]) -> PendingWrite | None:
        """If a part writes in the background, what this returns completes the checkpoint. Remove none until then."""
        partial = partial_path(self._path(step))
        with self._explained(step):
            self._sweep()
            partial.mkdir(parents=True)
            writings = [writing for part in parts if (writing := part.save(partial))]

        def complete() -> None:
            with self._explained(step):
                for writing in writings:
                    writing()
                seal(partial)
                partial.rename(self._path(step))
                fsync(self.folder)

        if writings:
            return complete
        complete()
        return None

    def rotate(self, keep: int, spared: int | None) -> None:
        """Remove all but the latest `keep` and the step `spared`."""
        self.remove([step for step in self.steps()[:-keep] if step != spared])

    def move(self, step: int, to: "Checkpoints") -> None:
        to.folder.mkdir(exist_ok=True)
        self._path(step).rename(to._path(step))

    def find_damage(self, step: int, prefix: str = "") -> str | None:
        """Say what is wrong with a checkpoint, if anything. With `prefix`, only the files so named are checked."""
        problem = find_damage(self._path(step), prefix)
        return problem and f"The checkpoint {self._path(step)} is damaged: {problem}."

    def load(self, step: int, parts: Iterable[Resumable]) -> None:
        try:
            for part in parts:
                part.load(self._path(step))
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"The checkpoint {self._path(step)} is damaged ({first_line(error)}). "
                "Delete that folder to resume from the one before it."
            ) from None

    def remove(self, steps: Iterable[int]) -> None:
        self._sweep()
        for step in steps:
            self._path(step).rename(partial_path(self._path(step)))  # Half of one must never look like a whole.
        self._sweep()

    @contextmanager
    def _explained(self, step: int) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            shutil.rmtree(partial_path(self._path(step)), ignore_errors=True)
            raise SaveError(
                f"Step {step} could not be saved in {self.folder}: {first_line(error)}. Earlier checkpoints are whole.",
                remedy="Make room on the disk.",
                resumable=True,
            ) from None

    def _sweep(self) -> None:
        for leftover in self.folder.glob(".step-*.partial"):
            shutil.rmtree(leftover)

    def _path(self, step: int) -> Path:
        return self.folder / f"step-{step:06}"
