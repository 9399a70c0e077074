"""Writing so that a kill or a power cut at any moment leaves the old content or the new."""

import hashlib
import json
import math
import mmap
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any


def partial_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def write_atomically(path: Path, text: str) -> None:
    partial = partial_path(path)
    partial.write_text(text, encoding="utf-8", newline="\n")
    fsync(partial)
    partial.replace(path)


def fsync(path: Path) -> None:
    if path.is_dir() and os.name == "nt":  # Windows cannot open a folder.
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON, which every language can read: a number that is not finite becomes null."""
    return json.dumps(_finite(value), indent=indent, default=str) + "\n"


def _finite(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


@dataclass(frozen=True)
class StepLog:
    path: Path

    def append(self, lines: Iterable[Mapping[str, Any]]) -> None:
        with self.path.open("ab") as file:
            file.write("".join(map(to_json, lines)).encode())

    def read(self) -> Iterator[dict[str, Any]]:
        with self.path.open("rb") as file:
            yield from filter(None, map(_parse, file))

    def drop_after(self, step: int) -> None:
        """As `cut_after`, for a file whose steps may be out of order."""
        self.cut_after(step)
        if any(record["step"] > step for record in self.read()):
            write_atomically(self.path, "".join(to_json(record) for record in self.read() if record["step"] <= step))

    def cut_after(self, step: int) -> None:
        """Drop later steps, which are about to be run again, and any half-written line. Only the tail is read."""
        self.path.touch()
        with self.path.open("r+b") as file:
            if not self.path.stat().st_size:
                return
            with mmap.mmap(file.fileno(), 0) as content:
                end = content.rfind(b"\n") + 1
                while end:
                    start = content.rfind(b"\n", 0, end - 1) + 1
                    if (record := _parse(content[start:end])) and record["step"] <= step:
                        break
                    end = start
            file.truncate(end)


def _parse(line: bytes) -> dict[str, Any] | None:
    with suppress(ValueError):
        if isinstance(record := json.loads(line), dict) and isinstance(record.get("step"), int):
            return record
    return None


_NAME = "[0-9a-f]" * 64 + ".png"


@dataclass(frozen=True)
class ImageStore:
    folder: Path

    def keep(self, content: bytes, as_png: Callable[[bytes], bytes]) -> str:
        """Gives the path from the run folder."""
        path = self.folder / f"{hashlib.sha256(content).hexdigest()}.png"
        if not path.exists():
            self.folder.mkdir(exist_ok=True)
            (partial := partial_path(path)).write_bytes(as_png(content))
            fsync(partial)
            partial.replace(path)
        return f"{self.folder.name}/{path.name}"

    def copy_to(self, run: Path) -> None:
        for path in self.folder.glob(_NAME):
            (run / self.folder.name).mkdir(exist_ok=True)
            shutil.copyfile(path, run / self.folder.name / path.name)

    def remove(self) -> None:
        """Anything that a user has put there stays."""
        for path in [*self.folder.glob(_NAME), *self.folder.glob(partial_path(Path(_NAME)).name)]:
            path.unlink()
        with suppress(OSError):
            self.folder.rmdir()
