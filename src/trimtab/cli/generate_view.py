"""Shows the progress of `trimtab generate`: a bar on a terminal, and a line now and then anywhere else."""

import logging
import time

from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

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


class RowBar(RowLines):
    """A spinner while the model loads, and then a progress bar that is redrawn in place."""

    def __init__(self, console: Console) -> None:
        super().__init__()
        self._spinner = Spinner("dots", style="cyan")
        self._live = Live(console=console, get_renderable=self._render, refresh_per_second=4, transient=True)

    def set_activity(self, text: str | None) -> None:
        if text is None:
            self._live.stop()
        else:
            self._spinner.update(text=Text(text))
            self._live.start(refresh=True)

    def _report(self) -> None:
        """Do nothing, since the bar is redrawn on a timer."""

    def _render(self) -> RenderableType:
        if self._start is None:
            return self._spinner
        line = Table.grid(padding=(0, 2))
        line.add_row(ProgressBar(self._total, self._done, _BAR_WIDTH, complete_style="cyan"), self._position())
        return line
