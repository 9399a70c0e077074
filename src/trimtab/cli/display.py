"""Shows a run's progress: a live view on a terminal, and plain lines anywhere else."""

import logging
import re
import sys
import textwrap
import time
from collections.abc import Sequence
from statistics import fmean

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from trimtab.core.progress import Progress, StepView
from trimtab.core.text import excerpt, format_seconds

_BARS = "▁▂▃▄▅▆▇█"
_GRAPH_WIDTH = 30
_LABEL_WIDTH = 9
# A line of a run's opening summary that has no path in it. Its label, which may be blank, is padded with spaces.
_LABELED_LINE = re.compile(rf"[A-Za-z ]{{{_LABEL_WIDTH - 2}}}  \S[^/\\\n]*")


def open_display() -> tuple[logging.Handler, Progress]:
    screen, console = open_screen()
    return screen, LiveView(console) if console else Progress()


def open_screen() -> tuple[logging.Handler, Console | None]:
    """Return the handler that prints the log, and the terminal for a live view, if the output goes to one."""
    console = Console()
    if not (sys.stdout.isatty() and console.is_interactive):
        return logging.StreamHandler(sys.stdout), None
    return _ConsoleHandler(console), console


class _ConsoleHandler(logging.Handler):
    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        if hasattr(record, "routine"):  # The live view takes the place of the line for each step.
            return
        is_warning = record.levelno >= logging.WARNING
        style = "yellow" if is_warning else "bold" if hasattr(record, "headline") else ""
        message = record.getMessage()
        if _LABELED_LINE.fullmatch(message):
            width, indent = max(self._console.width, 2 * _LABEL_WIDTH), " " * _LABEL_WIDTH
            message = textwrap.fill(
                message, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
            )
        # Paths and code are left for the terminal to wrap, so that they can be copied.
        self._console.print(Text(message, style=style), soft_wrap=not is_warning)


class LiveSpinner(Progress):
    """A spinner beside the present activity, redrawn in place. A subclass draws more in `_render`."""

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

    def _render(self) -> RenderableType:
        return self._spinner


class LiveView(LiveSpinner):
    """A progress bar, a sparkline of the metric that should improve, and the latest sample, redrawn in place."""

    def __init__(self, console: Console) -> None:
        self._step = self._steps = 0
        self._name = ""
        self._curve: Sequence[float] = ()
        self._seconds: list[float] = []
        self._stepped_at = 0.0
        self._latest: StepView | None = None
        super().__init__(console)

    def set_activity(self, text: str | None) -> None:
        is_ending = text is None and self._live.is_started
        super().set_activity(text)
        if is_ending and self._latest:
            self._live.console.print(self._table(running=False))

    def set_position(self, step: int, steps: int, name: str, curve: Sequence[float]) -> None:
        self._step, self._steps, self._curve = step, steps, curve
        self._name = name[0].upper() + name[1:]

    def show_step(self, view: StepView) -> None:
        # The list is replaced and not changed, because rich reads it on another thread.
        self._seconds = [*self._seconds, view.seconds][-10:]
        self._stepped_at = time.monotonic()
        self._latest = view

    def _render(self) -> RenderableType:
        return Group(self._table(running=True), self._spinner) if self._steps else self._spinner

    def _table(self, *, running: bool) -> Table:
        table = Table.grid(padding=(0, 1), expand=True)
        table.add_column(width=max(8, len(self._name)), style="bold", no_wrap=True)
        table.add_column(no_wrap=True, overflow="ellipsis", ratio=1)
        table.add_row()
        bar = Table.grid(padding=(0, 2))
        position = f"{self._step}/{self._steps}{self._time_left() if running else ''}"
        bar.add_row(ProgressBar(self._steps, self._step, _GRAPH_WIDTH, complete_style="cyan"), position)
        table.add_row("Step", bar)
        if curve := self._curve:
            span = max(1, min(10, len(curve) // 10))
            trend = f"  {fmean(curve[:span]):.2f} → {fmean(curve[-span:]):.2f}"
            graph = sparkline(curve, _GRAPH_WIDTH).ljust(_GRAPH_WIDTH)
            table.add_row(self._name, Text.assemble((graph, "green"), trend))
        if latest := self._latest:
            table.add_row("Latest", Text(", ".join(latest.figures)))
            if latest.completion is not None:
                reward = "" if latest.reward is None else f"{latest.reward:.2f}  "
                table.add_row("Sample", Text.assemble((reward, "dim"), excerpt(latest.completion, 300)))
        return table

    def _time_left(self) -> str:
        if not self._seconds or self._step == self._steps:
            return ""
        typical = fmean(self._seconds)
        left = typical * (self._steps - self._step) - min(typical, time.monotonic() - self._stepped_at)
        return f", about {format_seconds(left)} left"


def sparkline(values: Sequence[float], width: int) -> str:
    """Draw the values as bars. If there are more than `width`, neighbors are averaged."""
    count = min(width, len(values))
    points = [fmean(values[i * len(values) // count : (i + 1) * len(values) // count]) for i in range(count)]
    low, span = min(points), max(points) - min(points) or 1
    return "".join(_BARS[round((point - low) / span * (len(_BARS) - 1))] for point in points)
