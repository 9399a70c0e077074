"""Copies of a run's curves, for other programs to draw.

The run folder is the truth. At each start a tracker is given all its records again, and keeps those that it lacks.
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
    """A run, as a tracker knows it."""

    folder: Path
    name: str
    id: str
    recipe: Mapping[str, Any]
    """With every `${VARIABLE}` as written, and one in place of each credential."""


class Tracker(Protocol):
    def __init__(self, run: TrackedRun) -> None: ...

    def write(self, step: int, values: Mapping[str, float], moment: float) -> None:
        """Steps never go back, and one may come twice, with other names. `moment` is in seconds since 1970."""

    def close(self, *, failed: bool) -> None: ...

    @staticmethod
    def remove_files(folder: Path) -> None:
        """Only those that it wrote. This must work without the tracker's package."""


class Trackers:
    """One that fails is dropped with a warning, since the run matters more than its pictures."""

    def __init__(self, names: Sequence[str], folder: Path, recipe: Mapping[str, Any], secrets: Secrets) -> None:
        self._names, self._folder, self._recipe, self._secrets = names, folder, recipe, secrets
        self._open: dict[str, Tracker] = {}

    def __bool__(self) -> bool:
        return bool(self._open)

    def open(self, run_id: str) -> None:
        hide = self._secrets.hide
        run = TrackedRun(
            self._folder, Path(hide(str(self._folder))).name, run_id, hide(without_credentials(self._recipe))
        )
        for name in self._names:
            with self._tolerating(name):
                self._open[name] = pkgutil.resolve_name(TRACKERS[name])(run)

    def write(self, step: int, values: Mapping[str, Any], moment: float) -> None:
        numbers = {
            self._secrets.hide(name): value
            for name, value in values.items()
            if name != "step" and isinstance(value, int | float) and math.isfinite(value)
        }
        for name, tracker in list(self._open.items()):
            with self._tolerating(name):
                tracker.write(step, numbers, moment)

    def close(self, *, failed: bool) -> None:
        while self._open:
            name, tracker = self._open.popitem()
            with self._tolerating(name):
                tracker.close(failed=failed)

    @contextmanager
    def _tolerating(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            log.warning(
                "The tracker %s failed (%s). The run goes on without it, and its next start sends what is missing.",
                name,
                first_line(error),
            )
            if tracker := self._open.pop(name, None):
                with suppress(Exception):
                    tracker.close(failed=True)


def remove_tracker_files(folder: Path) -> None:
    for reference in TRACKERS.values():
        pkgutil.resolve_name(reference).remove_files(folder)
