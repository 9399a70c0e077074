"""A JSON Lines file whose lines each carry a `step`."""

import json
import mmap
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trimtab.runs.files import to_json, write_text


@dataclass(frozen=True)
class Records:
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
            write_text(self.path, "".join(to_json(record) for record in self.read() if record["step"] <= step))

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
