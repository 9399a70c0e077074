"""Shows a run's progress in a notebook, as one HTML output that is replaced in place. It needs no widget extension."""

import logging
import math
import sys
import time
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from statistics import fmean
from typing import Any

from trimtab.commands.charts import TRAINING_COLOR, curve_of, html_block, html_text, html_warnings, line_chart
from trimtab.core.progress import Progress, StepView
from trimtab.core.text import excerpt, format_seconds

_SECONDS_BETWEEN_UPDATES = 0.5
_LIVE_LOG_LINES, _KEPT_LOG_LINES, _KEPT_WARNINGS = 5, 200, 10
_PRE = '<pre style="white-space:pre-wrap;margin:4px 0;font-size:12px">{}</pre>'


@contextmanager
def python_display(*, prints_log: bool = True) -> Iterator[tuple[logging.Handler, Progress]]:
    """Yield where the Python API reports: a live output in a notebook, and anywhere else plain lines.

    Without `prints_log`, the plain lines are only the warnings, and the live output keeps nothing else at its end.
    """
    ipython = sys.modules.get("IPython")
    if not (ipython and hasattr(ipython.get_ipython(), "kernel")):
        screen = logging.StreamHandler(sys.stdout if prints_log else sys.stderr)
        screen.setLevel(logging.NOTSET if prints_log else logging.WARNING)
        yield screen, Progress()
        return
    # tqdm warns of missing widgets as soon as transformers imports it, although none is used.
    warnings.filterwarnings("ignore", "IProgress not found")
    view = NotebookView(ipython.display.DisplayHandle(), keeps_log=prints_log)
    try:
        yield _ViewHandler(view), view
    except BaseException:
        view.close(shows_log=True)  # Its last line says how to resume.
        raise
    view.close(shows_log=False)


class NotebookView(Progress):
    """A progress bar, the curve of the metric that should improve, the latest sample, the warnings and the log."""

    def __init__(self, handle: Any, *, keeps_log: bool = True) -> None:
        self._handle, self._keeps_log = handle, keeps_log
        self._activity = "Starting"
        self._is_closed = self._shows_log = False
        self._step = self._steps = 0
        self._name = ""
        self._curve: dict[int, float] = {}
        self._latest: StepView | None = None
        self._seconds: deque[float] = deque(maxlen=10)
        self._log: deque[str] = deque(maxlen=_KEPT_LOG_LINES)
        self._warnings: deque[str] = deque(maxlen=_KEPT_WARNINGS)
        self._headline = ""
        self._drawn_at = -math.inf
        handle.display(self._bundle(), raw=True)

    def set_activity(self, text: str | None) -> None:
        if (text := text or "Working") != self._activity:
            self._activity = text
            self._draw()

    def set_position(self, step: int, steps: int, name: str, curve: Sequence[float]) -> None:
        self._step, self._steps, self._name = step, steps, name
        # `curve` has only the recent steps. After a retry from a checkpoint, the later ones no longer count.
        earlier = {number: value for number, value in self._curve.items() if number <= step - len(curve)}
        self._curve = earlier | dict(enumerate(curve, step - len(curve) + 1))

    def show_step(self, view: StepView) -> None:
        self._latest = view
        self._seconds.append(view.seconds)
        if time.monotonic() - self._drawn_at >= _SECONDS_BETWEEN_UPDATES:
            self._draw()

    def add_message(self, record: logging.LogRecord) -> None:
        text = record.getMessage()
        if hasattr(record, "routine") or not text:  # The bar and the curve take the place of the line for each step.
            return
        if record.levelno < logging.WARNING:
            self._log.append(text)
        elif text not in self._warnings:
            self._warnings.append(text)
        if hasattr(record, "headline"):
            self._headline = text
        self._draw()

    def close(self, *, shows_log: bool) -> None:
        """Draw the final state. Without `shows_log`, the log is folded."""
        self._is_closed, self._shows_log = True, shows_log
        self._draw()

    def _draw(self) -> None:
        self._drawn_at = time.monotonic()
        self._handle.update(self._bundle(), raw=True)

    def _bundle(self) -> dict[str, str]:
        """Return the output by MIME type. A console that shows no HTML gets the text."""
        if self._is_closed and not self._keeps_log:
            return {"text/html": html_block(html_warnings(self._warnings)), "text/plain": "\n".join(self._warnings)}
        text = "\n".join([self._status(), *self._log, *self._warnings])
        return {"text/html": html_block(*self._parts()), "text/plain": text}

    def _status(self) -> str:
        parts = [f"Step {self._step:,} of {self._steps:,}"] if self._steps else []
        if not self._is_closed:
            if self._seconds and self._step < self._steps:
                parts.append(f"about {format_seconds(fmean(self._seconds) * (self._steps - self._step))} left")
            parts.append(f"{self._activity}…")
        return " · ".join(parts)

    def _parts(self) -> Iterator[str]:
        bar = ""
        if self._steps:
            style = f"width:320px;max-width:100%;margin-right:12px;vertical-align:middle;accent-color:{TRAINING_COLOR}"
            bar = f'<progress value="{self._step}" max="{self._steps}" style="{style}"></progress>'
        yield f"<div>{bar}{html_text(self._status())}</div>"
        points = curve_of(({"step": step, "value": value} for step, value in self._curve.items()), "value")
        yield line_chart(f"Training {self._name}", points, self._steps, TRAINING_COLOR)
        if (latest := self._latest) and not self._is_closed:
            figures = [f"{self._name} {point.value:.3f}" for point in points[-1:]] + list(latest.figures)
            yield f"<div><b>Latest</b> {html_text(', '.join(figures))}</div>"
            if latest.completion is not None:
                reward = "" if latest.reward is None else f"(reward {latest.reward:.2f}) "
                yield f"<div><b>Sample</b> {reward}<code>{html_text(excerpt(latest.completion, 300))}</code></div>"
        if self._headline:
            yield f"<div><b>{html_text(self._headline)}</b></div>"
        yield html_warnings(self._warnings)
        if not self._is_closed:
            yield _PRE.format(html_text("\n".join(list(self._log)[-_LIVE_LOG_LINES:])))
        elif self._log:
            log = _PRE.format(html_text("\n".join(self._log)))
            state = ' open=""' if self._shows_log else ""
            yield f'<details{state}><summary style="cursor:pointer">Log</summary>{log}</details>'


class _ViewHandler(logging.Handler):
    def __init__(self, view: NotebookView) -> None:
        super().__init__()
        self._view = view

    def emit(self, record: logging.LogRecord) -> None:
        self._view.add_message(record)
