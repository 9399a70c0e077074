"""Experiment trackers, which get a copy of a run's metrics. A new one is a file here and an entry in `TRACKERS`.

The run folder is the source of truth. Each start replays all its metrics to a tracker, which keeps those it lacks.
"""

import logging
import math
import pkgutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from trimtab.core.errors import first_line
from trimtab.recipe.credentials import without_credentials
from trimtab.recipe.registry import TRACKERS
from trimtab.recipe.variables import Secrets

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrackedRun:
    """What a tracker is told about a run."""

    folder: Path
    name: str
    id: str
    recipe: Mapping[str, Any]
    """The recipe with each `${VARIABLE}` as written, and with a variable in place of each credential."""


class Tracker(Protocol):
    """A connection to one experiment tracker, for one run."""

    def __init__(self, run: TrackedRun) -> None: ...

    def write(self, step: int, values: Mapping[str, float], wall_time: float) -> None:
        """Log metrics at a Unix time. Steps never decrease, but one may come twice with different metrics."""

    def close(self, *, failed: bool) -> None: ...

    @staticmethod
    def remove_files(folder: Path) -> None:
        """Remove the files that this tracker wrote. This must work without the tracker's package."""


class Trackers:
    """A run's trackers. One that fails is dropped with a warning, and training continues."""

    def __init__(self, names: Sequence[str], folder: Path, recipe: Mapping[str, Any], secrets: Secrets) -> None:
        self._names, self._folder, self._recipe, self._secrets = names, folder, recipe, secrets
        self._open: dict[str, Tracker] = {}

    def __bool__(self) -> bool:
        return bool(self._open)

    def open(self, run_id: str) -> None:
        hide = self._secrets.hide
        run_name = Path(hide(str(self._folder))).name
        run = TrackedRun(self._folder, run_name, run_id, hide(without_credentials(self._recipe)))
        for name in self._names:
            with self._drop_on_error(name):
                self._open[name] = pkgutil.resolve_name(TRACKERS[name])(run)

    def write(self, step: int, values: Mapping[str, Any], wall_time: float) -> None:
        numbers = {
            self._secrets.hide(name): value
            for name, value in values.items()
            if name != "step" and isinstance(value, int | float) and math.isfinite(value)
        }
        for name, tracker in list(self._open.items()):
            with self._drop_on_error(name):
                tracker.write(step, numbers, wall_time)

    def close(self, *, failed: bool) -> None:
        while self._open:
            name, tracker = self._open.popitem()
            with self._drop_on_error(name):
                tracker.close(failed=failed)

    @contextmanager
    def _drop_on_error(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            outcome = "Training continues without it, and it catches up when the run is resumed."
            log.warning("The tracker %s failed (%s). %s", name, first_line(error), outcome)
            if tracker := self._open.pop(name, None):
                with suppress(Exception):
                    tracker.close(failed=True)


def remove_tracker_files(folder: Path) -> None:
    for reference in TRACKERS.values():
        pkgutil.resolve_name(reference).remove_files(folder)
