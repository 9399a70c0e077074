"""Shows the progress of `trimtab generate`: a bar on a terminal, and a line now and then anywhere else."""

import logging
import time

from rich.console import RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Table

from trimtab.cli.display import LiveSpinner
from trimtab.commands.generate import RowProgress
from trimtab.core.text import format_seconds

log = logging.getLogger(__name__)

_BAR_WIDTH = 24
_SECONDS_PER_LINE = 10
_SECONDS_TO_ESTIMATE = 8
"""At first a whole batch is under way and few rows are done, so the speed would look far too low."""


class RowLines(RowProgress):
    """Logs how many rows are done, at most every few seconds."""

    def __init__(self) -> None:
        self._start: tuple[float, int] | None = None
        """The time and the number of rows that were done when generating began."""
        self._done = self._total = self._tokens = 0
        self._logged_at = 0.0

    def show_rows(self, done: int, total: int, tokens: int) -> None:
        self._done, self._total, self._tokens = done, total, tokens
        if self._start is None:
            self._logged_at = time.monotonic()
            self._start = self._logged_at, done
        self._report()

    def _report(self) -> None:
        if time.monotonic() - self._logged_at > _SECONDS_PER_LINE:
            self._logged_at = time.monotonic()
            log.info("%s", self._position())

    def _position(self) -> str:
        assert self._start is not None
        began, done_before = self._start
        text, seconds = f"{self._done:,}/{self._total:,} rows", time.monotonic() - began
        if not self._tokens or seconds < _SECONDS_TO_ESTIMATE:
            return text
        left = seconds * (self._total - self._done) / (self._done - done_before)
        return f"{text}, {self._tokens / seconds:,.0f} tokens/s, about {format_seconds(left)} left"


class RowBar(LiveSpinner, RowLines):
    """A spinner while the model loads, and then a progress bar that is redrawn in place."""

    def _report(self) -> None:
        """Do nothing, since the bar is redrawn on a timer."""

    def _render(self) -> RenderableType:
        if self._start is None:
            return self._spinner
        line = Table.grid(padding=(0, 2))
        line.add_row(ProgressBar(self._total, self._done, _BAR_WIDTH, complete_style="cyan"), self._position())
        return line
