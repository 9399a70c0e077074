"""Keeps `eval_samples.jsonl`: the held-out completions of a run's first, best and latest evaluation.

Each checkpoint has a copy. When a run goes back to a checkpoint, the copy restores the evaluations that were then the
best and the latest, which later ones have pushed out of the file since.
"""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from shutil import copyfile
from typing import Any

from trimtab.runs.files import StepLog, to_json, write_atomically
from trimtab.runs.folder import RunFolder


class EvalSamples:
    """The samples that were scored with one record, whose digest each line has as `settings`. It is `Resumable`."""

    def __init__(self, folder: RunFolder, digest: str) -> None:
        self._folder, self._digest = folder, digest

    def steps(self) -> set[int]:
        return {line["step"] for line in self._read(self._folder.eval_samples)}

    def add(self, step: int, lines: Iterable[Mapping[str, Any]]) -> None:
        """Add an evaluation's samples, in place of any earlier ones of that step or of another record."""
        others = [line for line in self._read(self._folder.eval_samples) if line["step"] != step]
        self._write([*others, *({**line, "settings": self._digest} for line in lines)])

    def keep_only(self, steps: Collection[int]) -> None:
        lines = list(self._folder.eval_samples.read())
        if len(kept := [line for line in lines if line["step"] in steps and self._is_ours(line)]) < len(lines):
            self._write(kept)

    def save(self, folder: Path) -> None:
        if (path := self._folder.eval_samples.path).is_file():
            copyfile(path, folder / path.name)

    def load(self, folder: Path) -> None:
        present = self._read(self._folder.eval_samples)
        steps = {line["step"] for line in present}
        saved = self._read(StepLog(folder / self._folder.eval_samples.path.name))
        if missing := [line for line in saved if line["step"] not in steps]:
            self._write([*present, *missing])

    def _read(self, log: StepLog) -> list[dict[str, Any]]:
        return [line for line in log.read() if self._is_ours(line)]

    def _is_ours(self, line: Mapping[str, Any]) -> bool:
        return line.get("settings") == self._digest

    def _write(self, lines: Iterable[Mapping[str, Any]]) -> None:
        ordered = sorted(lines, key=lambda line: (line["step"], line.get("group", 0)))
        write_atomically(self._folder.eval_samples.path, "".join(map(to_json, ordered)))
