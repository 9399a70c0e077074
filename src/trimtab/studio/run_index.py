"""The runs under `--runs`. Every path that the studio reads passes `inside`."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from trimtab.core.errors import InputError
from trimtab.core.text import plural
from trimtab.recipe.fields import as_list
from trimtab.recipe.scalars import infer_types
from trimtab.recipe.stored import dotted_items
from trimtab.recipe.yaml_io import parse_yaml, read_recipe_text
from trimtab.runs.checkpoints import Checkpoints
from trimtab.studio.editor.form_model import code_in
from trimtab.studio.launcher import Launcher
from trimtab.studio.run_reader.overview import Overview, overview
from trimtab.studio.run_reader.tail import Evals, Metrics

_SIGNS = ("summary.json", "metrics.jsonl", ".lock")
_READ = (*_SIGNS, ".owner", "evals.jsonl", "samples.jsonl", "recipe.yaml", "plan.json", "train.log")
_DEPTH = 4
_FOLLOWED = 8
_LOG_BYTES = 2**14


class Shelf:
    def __init__(self, folder: str) -> None:
        self.root = Path(os.path.realpath(os.path.expanduser(folder)))  # noqa: PTH111 (Path's raises for ~nobody)
        if os.path.isfile(self.root):  # noqa: PTH113 (never raises)
            raise InputError(f"--runs: {folder} is a file. Name the folder that holds the run folders.")
        if os.path.isfile(self.root / "summary.json"):  # noqa: PTH113
            raise InputError(f"--runs: {folder} is a run's own folder. Name the one above it, {self.root.parent}.")
        self.launcher = Launcher(self.root / ".studio")
        self.records = lru_cache(_FOLLOWED)(self._records)

    def inside(self, path: Path) -> Path:
        with suppress(ValueError):  # A null byte.
            if (real := Path(os.path.realpath(path))).is_relative_to(self.root):
                return real
        raise InputError(f"{path.name} leads out of {self.root}, and the studio reads only under that folder.")

    def folder(self, name: str) -> Path:
        if not name or any(not part.strip() or part.startswith(".") for part in name.replace("\\", "/").split("/")):
            raise InputError("A run's name is that of a folder, and starts with no dot or slash.")
        return self.inside(self.root / name)

    def names(self) -> list[str]:
        """The latest first."""
        return sorted(
            {*self._find(self.root, _DEPTH), *self.launcher.pending()}, key=lambda name: (-self.changed(name), name)
        )

    def changed(self, name: str) -> float:
        times = [0.0]
        for path in (self.root / name, self.launcher.output(name)):
            with suppress(OSError):
                times.append(path.stat().st_mtime)
        return max(times)

    def overview(self, name: str) -> Overview:
        try:
            folder = self.folder(name)
            for file in _READ:
                if os.path.exists(path := self.inside(folder / file)) and not path.is_file():  # noqa: PTH110
                    raise InputError(f"{file} is not a file. Restore it, or remove the run's folder.")
        except InputError as error:
            return Overview("unreadable", problem=str(error))
        seen = overview(folder, self.launcher.holder(name))
        if seen.is_live and self.launcher.is_stopping(seen.holder):
            return replace(seen, state="stopping")
        if not seen.holder and (refusal := self.launcher.refusal(name, folder)):
            return replace(seen, state=seen.state if seen.summary.status else "failed", problem=refusal)
        return seen

    def follow(self, name: str) -> tuple[Metrics, Evals, list[str]]:
        """Up to date, with what is wrong with them."""
        if (seen := self.overview(name)).state == "unreadable":
            raise InputError(seen.problem or "")
        followed, faults = self.records(name), []
        for records in followed:
            try:
                records.refresh()
            except OSError as error:
                faults.append(f"{records.path.name} cannot be read: {error.strerror}.")
            faults += record_faults(records.path.name, records.damaged, records.has_half_line)
        return *followed, faults

    def recipe(self, name: str) -> dict[str, Any]:
        text = read_recipe_text(self.inside(self.folder(name) / "recipe.yaml"), "recipe.yaml")
        if not isinstance(tree := infer_types(parse_yaml(text, "recipe.yaml", self.root)), dict):
            raise InputError("recipe.yaml is damaged. Restore it.")
        return tree

    def code(self, name: str) -> list[str]:
        """What planning or training with a run's recipe would run."""
        tree, folder = self.recipe(name), self.folder(name)
        paths = [str(value) for _, values in dotted_items(tree.get("data")) for value in as_list(values)]
        brought = [path for path in paths if _exists_within(folder / path, folder)]
        return code_in(tree) + [f"any command in the rows of {path}" for path in brought]

    def kept_steps(self, name: str) -> list[int]:
        """The latest first."""
        steps, seen = set(), self.overview(name)
        with suppress(OSError, InputError):
            steps = set(Checkpoints(self.inside(self.folder(name) / "checkpoints")).steps())
        if seen.state in ("finished", "stopped"):
            steps.add(seen.summary.steps)
        return [] if seen.state == "unreadable" else sorted(steps, reverse=True)

    def log(self, name: str) -> str:
        """The end of it. A start from the studio has output before it has a log."""
        paths = [self.folder(name) / "train.log", self.launcher.output(name)]
        for path in paths[:: -1 if self.overview(name).state == "starting" and self.launcher.holder(name) else 1]:
            with suppress(OSError), self.inside(path).open("rb") as file:
                start = file.seek(max(0, file.seek(0, os.SEEK_END) - _LOG_BYTES))
                return file.read().decode(errors="replace").split("\n", bool(start))[-1].strip()
        return ""

    def unused_name(self, stem: str) -> str:
        names = (stem if number == 1 else f"{stem}-{number}" for number in range(1, 10**6))
        return next(n for n in names if not os.path.lexists(self.root / n) and not self.launcher.holder(n))

    def _records(self, name: str) -> tuple[Metrics, Evals]:
        return Metrics(self.folder(name) / "metrics.jsonl"), Evals(self.folder(name) / "evals.jsonl")

    def _find(self, folder: Path, depth: int) -> Iterator[str]:
        with suppress(OSError):
            for path in folder.iterdir():
                if path.name.startswith(".") or not os.path.isdir(path):  # noqa: PTH112 (never raises)
                    continue
                if any(os.path.lexists(path / sign) for sign in _SIGNS):
                    yield path.relative_to(self.root).as_posix()
                elif depth > 1 and not path.is_symlink():
                    yield from self._find(path, depth - 1)


def _exists_within(path: Path, folder: Path) -> bool:
    return os.path.exists(path) and path.resolve().is_relative_to(folder)  # noqa: PTH110 (never raises)


def record_faults(file: str, damaged: int, has_half_line: bool) -> list[str]:
    return [
        *[f"{file}: {plural(damaged, 'damaged line')} left out."] * bool(damaged),
        *[f"{file} ends in a half-written line, which is left out."] * has_half_line,
    ]
