"""Trains the runs of a sweep, each in a process of its own, as their devices become free."""

import logging
import re
import signal
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from trimtab.commands.sweep_tasks import train_run
from trimtab.core.progress import Progress
from trimtab.core.runtime import STOP_SIGNALS
from trimtab.core.text import format_number, format_seconds
from trimtab.hardware.detection import detect
from trimtab.recipe.fields import replace_key
from trimtab.recipe.schema import Recipe
from trimtab.recipe.stored import secrets_of
from trimtab.runs.files import write_atomically
from trimtab.runs.log import ROUTINE
from trimtab.sweeps.devices import Allotment, DevicePool, RunDemand
from trimtab.sweeps.folder import SweepFile, SweepRun, output_path, write_sweep
from trimtab.sweeps.grid import describe_values
from trimtab.sweeps.messages import CheckedRun, ClusterWait, RunFailure, RunWarning, StepsDone
from trimtab.sweeps.process import Inbox, ProcessExit, TaskProcess
from trimtab.sweeps.table import read_run, what_differs

log = logging.getLogger(__name__)

_FIGURE = re.compile(r"(?<![\w.])\d[\d.,]*")


class SweepProgress(Progress):
    """A display of a sweep's progress. This base class shows nothing."""

    def show_runs(self, running: Mapping[str, StepsDone | None], ended: int, total: int) -> None:
        """Show how far each running run has come, by its name, and how many of the runs to train have ended."""


@dataclass
class PlannedRun:
    """A run of a sweep, with its recipe and what its check found."""

    entry: SweepRun
    recipe: Recipe
    checked: CheckedRun | None = None

    @property
    def demand(self) -> RunDemand | None:
        return self.checked.demand if self.checked else None

    @property
    def label(self) -> str:
        return describe_values(self.entry.values)


@dataclass
class _Running:
    run: PlannedRun
    allotment: Allotment
    began: float
    position: StepsDone | None = None
    failure: RunFailure | None = None


class RunScheduler:
    """Starts each run when its devices are free, and records in `sweep.json` how it ended."""

    def __init__(
        self, folder: Path, sweep: SweepFile, runs: Sequence[PlannedRun], parallel: int | None, progress: SweepProgress
    ) -> None:
        self._folder, self._sweep, self._runs, self._progress = folder, sweep, runs, progress
        self._waiting = [run for run in runs if run.demand]
        self._total, self._ended = len(self._waiting), 0
        self._pool = DevicePool(detect(), [run.demand for run in runs if run.demand], parallel)
        self._running: dict[TaskProcess, _Running] = {}
        self._inbox = Inbox()
        self._warnings: set[str] = set()
        self._is_stopping = False

    def run(self) -> bool:
        """Train the waiting runs, and return whether Ctrl-C or another signal cut that short."""
        self._announce()
        with ExitStack() as stack:
            for number in (signal.SIGINT, *STOP_SIGNALS):  # As messages, they cannot break off the bookkeeping.
                previous = signal.signal(number, lambda received, _: self._inbox.put((None, received)))
                stack.callback(signal.signal, number, previous)
            try:
                while self._waiting or self._running:
                    self._start_what_fits()
                    self._handle(*self._inbox.receive())
            finally:
                for process in self._running:
                    process.kill()
        return self._is_stopping

    def _announce(self) -> None:
        log.info("Folder   %s", self._folder)
        parts = [f"{self._total:,} to train, {self._pool.width:,} at a time"] if self._total else []
        if finished := len(self._runs) - self._total:
            parts.append(f"{finished:,} finished earlier")
        log.info("Runs     %s", ", and ".join(parts))
        records = [run.checked.score_record for run in self._runs if run.checked]
        if not all(records):
            log.warning("A run that holds out no rows has no score in the table. Set data.eval to a file, or to 0.05.")
        elif difference := what_differs(records, is_loss=not self._runs[0].recipe.generates):
            log.warning("The runs' scores will differ in %s, so no setting can be named the best.", difference)

    def _start_what_fits(self) -> None:
        for run in list(self._waiting):
            if run.demand and (allotment := self._pool.take(run.demand)):
                self._start(run, allotment)
        positions = {running.run.label: running.position for running in self._running.values()}
        self._progress.show_runs(positions, self._ended, self._total)

    def _handle(self, sender: TaskProcess | None, message: Any) -> None:
        if sender is None:
            if message == signal.SIGINT or not self._is_stopping:  # A scheduler may repeat its signal.
                self._stop()
        elif isinstance(message, StepsDone):
            self._running[sender].position = message
        elif isinstance(message, ClusterWait):
            log.info("%s: %s", self._running[sender].run.label, message.text)
        elif isinstance(message, RunWarning):
            kind = _FIGURE.sub("#", message.text)  # Every run may give the same warning, each with its own figures.
            if kind not in self._warnings:
                log.warning("%s: %s", self._running[sender].run.label, message.text)
            self._warnings.add(kind)
        elif isinstance(message, RunFailure):
            self._running[sender].failure = message
        else:
            sender.kill()
            self._finish(self._running.pop(sender), message)

    def _stop(self) -> None:
        """Ask the runs in progress to save and exit. At a second Ctrl-C, kill them."""
        self._waiting.clear()
        for process in self._running:
            if self._is_stopping:
                process.kill()
            else:
                process.stop()
        if not self._is_stopping:
            log.info("Saving the runs in progress. Press Ctrl-C again to quit without that.")
        self._is_stopping = True

    def _start(self, run: PlannedRun, allotment: Allotment) -> None:
        self._waiting.remove(run)
        recipe = run.recipe
        if allotment.gpus:  # The mask chooses them now, which keeps the stored recipe the same on any GPU.
            recipe = replace_key(recipe, "resources.devices", None)
        task = partial(train_run, recipe, run.checked.files if run.checked else {})
        path = output_path(self._folder, run.entry)
        path.parent.mkdir(exist_ok=True)
        with path.open("ab") as output:
            process = TaskProcess(task, self._inbox, output, allotment.environment)
        self._running[process] = _Running(run, allotment, time.monotonic())
        where = f" on GPU {', '.join(map(str, allotment.gpus))}" if allotment.gpus else ""
        log.info("Started  %s%s", run.label, where, extra=ROUTINE)

    def _finish(self, running: _Running, exited: ProcessExit) -> None:
        run, entry = running.run, running.run.entry
        self._pool.release(running.allotment)
        self._ended += 1
        _hide_secrets_in(output_path(self._folder, entry), run.recipe)
        result = read_run(self._folder, entry.model_copy(update={"is_pending": False}))[0]
        duration = format_seconds(time.monotonic() - running.began)
        if exited.status == 0 and result.state in ("finished", "stopped"):
            entry.is_pending = False
            scores = "" if result.score is None else f"{format_number(result.before)} → {result.score:.3f} "
            outcome = "Finished" if result.state == "finished" else "Stopped "
            early = f", stopped early after step {result.steps}" if result.stopped_early else ""
            log.info("%s %s: %sin %s%s", outcome, run.label, scores, duration, early)
        elif self._is_stopping and not running.failure:
            log.info("Stopped  %s", run.label)
        else:
            entry.error = running.failure.message if running.failure else str(exited)
            log.error("Failed   %s. Its output is in %s", run.label, output_path(self._folder, entry))
        write_sweep(self._folder, self._sweep)


def _hide_secrets_in(path: Path, recipe: Recipe) -> None:
    """The user's code and its libraries print straight to a run's output file, past the log that hides secrets."""
    with suppress(FileNotFoundError):
        text = path.read_bytes().decode(errors="replace")
        if (hidden := secrets_of(recipe).hide(text)) != text:
            write_atomically(path, hidden)
