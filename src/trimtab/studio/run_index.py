"""Finds the runs under `--runs`, and reads their files. No path that it returns leads outside that folder."""

import os
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from trimtab.core.errors import InputError
from trimtab.recipe.fields import as_list
from trimtab.recipe.scalars import infer_types
from trimtab.recipe.stored import dotted_items
from trimtab.recipe.trust import code_and_servers, relocate_paths
from trimtab.recipe.yaml_io import parse_yaml, read_recipe_text
from trimtab.runs.checkpoints import Checkpoints
from trimtab.runs.folder import OWN_SUBFOLDERS
from trimtab.runs.saved_run import path_after_move
from trimtab.studio.launcher import Launcher
from trimtab.studio.run_reader.overview import RunOverview, SummaryView, read_overview
from trimtab.studio.run_reader.scores import ScoreView, read_scores, summary_scores
from trimtab.studio.run_reader.tail import EvalsTail, MetricsTail, damage_warnings, read_end
from trimtab.sweeps.folder import SWEEP_FILE, SweepFile, read_sweep
from trimtab.sweeps.table import SweepTable, read_table

_MARKER_FILES = ("summary.json", "metrics.jsonl", ".lock")  # A folder with any of these is a run's.
_FILES_READ = (
    *(*_MARKER_FILES, ".owner", ".summary.json.copy"),
    *("evals.jsonl", "samples.jsonl", "recipe.yaml", "plan.json", "train.log"),
)
MAX_RUN_DEPTH = 4
_RECENT_METRICS = 8
"""The number of runs whose metrics stay in memory after their pages are closed."""
_RECENT_SCORES = 256
_LOG_TAIL_BYTES = 2**14


class RunIndex:
    """The runs in one folder. A run's name is its path within that folder."""

    def __init__(self, folder: str) -> None:
        self.root = Path(os.path.realpath(os.path.expanduser(folder)))  # noqa: PTH111 (Path's raises for ~nobody)
        if os.path.isfile(self.root):  # noqa: PTH113 (never raises)
            raise InputError(f"{folder} is a file.", key="--runs", remedy="Name the folder that holds the run folders.")
        if os.path.isfile(self.root / "summary.json"):  # noqa: PTH113
            remedy = f"Name the one above it, {self.root.parent}."
            raise InputError(f"{folder} is a run's own folder.", key="--runs", remedy=remedy)
        self.launcher = Launcher(self.root / ".studio")
        self._metrics: WeakValueDictionary[Path, MetricsTail] = WeakValueDictionary()
        self._recent_metrics: deque[MetricsTail] = deque(maxlen=_RECENT_METRICS)
        self._metrics_lock = threading.Lock()
        self._evals = lru_cache(_RECENT_SCORES)(EvalsTail)
        self._scores = lru_cache(_RECENT_SCORES)(lambda evals, _revision: read_scores(evals))

    def folder(self, name: str) -> Path:
        if not name or any(not part.strip() or part.startswith(".") for part in name.replace("\\", "/").split("/")):
            raise InputError("A run's name must be a folder name that does not start with a dot or a slash.")
        return self._confine(self.root / name)

    def file(self, name: str, relative_path: str) -> Path:
        return self._confine(self.folder(name) / relative_path)

    def names(self) -> list[str]:
        """Return the runs' names, starting with the one that changed last."""
        return self.runs_and_sweeps()[0]

    def runs_and_sweeps(self) -> tuple[list[str], list[str]]:
        """Return the runs' names, newest first, and those of the sweeps. If the root is a sweep's, its name is ""."""
        found = list(self._find(self.root, MAX_RUN_DEPTH))
        names = {name for name, is_sweep in found if not is_sweep}
        sweeps = [name for name, is_sweep in found if is_sweep]
        if os.path.lexists(self.root / SWEEP_FILE):
            sweeps.append("")
        for name in set(self.launcher.started_names()).difference(names, sweeps):
            if (overview := self.overview(name)).is_live or overview.never_began:
                names.add(name)
        return sorted(names, key=lambda name: (-self.modified_time(name), name)), sweeps

    def modified_time(self, name: str) -> float:
        with suppress(OSError):
            return (self.root / name).stat().st_mtime
        return 0.0

    def overview(self, name: str) -> RunOverview:
        try:
            folder = self.checked_folder(name)
        except InputError as error:
            return RunOverview("unreadable", problem=str(error))
        overview = read_overview(folder, self.launcher.holder(name))
        if overview.is_live and self.launcher.is_stopping(overview.holder):
            return replace(overview, state="stopping")
        if not overview.holder and (start := self.launcher.failed_start(name, folder)) and start.error:
            if overview.state == "not started":
                return replace(overview, state="failed", problem=start.error)
            return overview if overview.state == "missing" else replace(overview, failed_start=start.error)
        return overview

    def tail(self, name: str) -> tuple[MetricsTail, EvalsTail, list[str]]:
        """Read a run's new metrics and scores. Return all that has been read, with warnings about those files."""
        if (overview := self.overview(name)).state in ("unreadable", "missing"):
            raise InputError(overview.problem or "")
        folder = self.folder(name)
        tails = self._metrics_of(folder), self._evals(folder / "evals.jsonl")
        warnings = ["summary.json is missing or damaged, so its backup is used."] if overview.is_from_backup else []
        for tail in tails:
            try:
                tail.refresh()
            except OSError as error:
                warnings.append(f"{tail.path.name} cannot be read: {error.strerror}.")
            warnings += damage_warnings(tail.path.name, tail.damaged_lines, tail.has_half_line)
        if tails[1].first_and_latest()[1] and not self._scores(tails[1], tails[1].revision):
            warnings.append("evals.jsonl: the first or the latest evaluation is damaged.")
        return *tails, warnings

    def scores(self, name: str, summary: SummaryView) -> ScoreView | None:
        """Return the latest held-out score of a run whose overview has this summary."""
        if not summary.status:
            return None
        with suppress(OSError, InputError):
            evals = self._evals(self.file(name, "evals.jsonl"))
            evals.refresh()
            view = self._scores(evals, evals.revision)
            if view and (summary.eval_after is None or view.step >= summary.steps):  # Else its last line is lost.
                return view
        return summary_scores(summary)

    def stored_recipe(self, name: str) -> dict[str, Any]:
        """Return a run's recipe, with its paths where they are now if the project has been moved."""
        tree = self.recipe_as_written(name)
        if not isinstance(run := tree.get("run"), dict) or not isinstance(origin := run.get("dir"), str) or not origin:
            return tree
        return dict(relocate_paths(tree, partial(path_after_move, origin=origin, folder=self.folder(name))))

    def sweep(self, name: str) -> SweepFile:
        folder = self.folder(name) if name else self.root
        if not os.path.isfile(self._confine(folder / SWEEP_FILE)):  # noqa: PTH113 (never raises)
            raise InputError("There is no such sweep. Its folder may have been moved or deleted.")
        return read_sweep(folder)

    def sweep_runs(self, name: str) -> list[str]:
        return [f"{name}/{run.name}".lstrip("/") for run in self.sweep(name).runs]

    def sweep_table(self, name: str) -> SweepTable:
        for run in self.sweep_runs(name):
            try:
                self.checked_folder(run)
            except InputError as error:
                raise InputError(f"{run}: {error}") from None
        return read_table(self.folder(name) if name else self.root)

    def untrusted_code(self, name: str) -> list[str]:
        """Return what planning or training with a run's recipe would run or call."""
        tree, folder = self.stored_recipe(name), self.folder(name)
        paths = [str(value) for _, values in dotted_items(tree.get("data")) for value in as_list(values)]
        own_rows = [path for path in paths if _exists_within(folder / path, folder)]
        return code_and_servers(tree) + [f"any command in the rows of {path}" for path in own_rows]

    def saved_steps(self, name: str) -> list[int]:
        """Return the steps whose weights the run has, starting with the latest."""
        if (overview := self.overview(name)).state == "unreadable":
            return []
        final = [overview.summary.steps] if overview.state in ("finished", "stopped") else []
        return sorted({*final, *self.checkpoint_steps(name)}, reverse=True)

    def checkpoint_steps(self, name: str) -> list[int]:
        """Return the steps from which the run can resume, in order."""
        with suppress(OSError, InputError):
            return Checkpoints(self.file(name, "checkpoints")).steps()
        return []

    def log_tail(self, name: str) -> str:
        """Return the end of a run's log. While the studio is starting the run, return its process's output instead."""
        paths = [self.file(name, "train.log"), self.launcher.output_file(name)]
        if self.overview(name).state == "starting" and self.launcher.holder(name):
            paths.reverse()
        return next((read_end(path, _LOG_TAIL_BYTES) for path in paths if path.is_file()), "")

    def checked_folder(self, name: str) -> Path:
        """Return a run's folder, in which each file that the studio reads is a plain file under the root, or absent."""
        folder = self.folder(name)
        for file in _FILES_READ:
            if os.path.exists(path := self._confine(folder / file)) and not path.is_file():  # noqa: PTH110
                raise InputError(f"{file} is not a file.", remedy="Restore it, or remove the run's folder.")
        return folder

    def recipe_as_written(self, name: str) -> dict[str, Any]:
        text = read_recipe_text(self.file(name, "recipe.yaml"), "recipe.yaml")
        if not isinstance(tree := infer_types(parse_yaml(text, "recipe.yaml", self.root)), dict):
            raise InputError("recipe.yaml is damaged.", remedy="Restore it.")
        return tree

    def _confine(self, path: Path) -> Path:
        """Resolve a path's symbolic links, and refuse it if it leads outside the root."""
        with suppress(ValueError):  # A null byte.
            if (real := Path(os.path.realpath(path))).is_relative_to(self.root):
                return real
        raise InputError(f"{path.name} leads out of {self.root}, and the studio reads only under that folder.")

    def _metrics_of(self, folder: Path) -> MetricsTail:
        """Return the one reader of a run's metrics, which lasts for as long as any page holds it."""
        with self._metrics_lock:
            if (metrics := self._metrics.get(folder)) is None:
                self._metrics[folder] = metrics = MetricsTail(folder / "metrics.jsonl")
                self._recent_metrics.append(metrics)
        return metrics

    def _find(self, folder: Path, depth: int, skipped: tuple[str, ...] = ()) -> Iterator[tuple[str, bool]]:
        """Yield the name of each run and each sweep under a folder, and whether it is a sweep's."""
        with suppress(OSError):
            for path in folder.iterdir():
                if path.name.startswith(".") or path.name in skipped or not os.path.isdir(path):  # noqa: PTH112
                    continue
                is_sweep = os.path.lexists(path / SWEEP_FILE)  # It is locked like a run, and holds runs.
                is_run = not is_sweep and any(os.path.lexists(path / marker) for marker in _MARKER_FILES)
                if is_sweep or is_run:
                    yield path.relative_to(self.root).as_posix(), is_sweep
                if depth > 1 and not path.is_symlink():
                    yield from self._find(path, depth - 1, OWN_SUBFOLDERS if is_run else ())


def _exists_within(path: Path, folder: Path) -> bool:
    return os.path.exists(path) and path.resolve().is_relative_to(folder)  # noqa: PTH110 (never raises)
