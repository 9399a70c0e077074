"""The page of one run, which updates while it trains."""

import asyncio
import json
import re
from contextlib import suppress
from functools import partial

from nicegui import ui

from trimtab.core.errors import InputError
from trimtab.core.text import format_number, format_seconds, printable
from trimtab.studio.run_reader.overview import RunOverview
from trimtab.studio.state import Studio
from trimtab.studio.views.charts import RunCharts, memory_chart
from trimtab.studio.views.dialogs import ask_to_resume, copy_recipe
from trimtab.studio.views.elements import (
    Region,
    box,
    button,
    card,
    format_memory,
    link,
    notice,
    page_url,
    pill,
    spinner,
    stat,
    text,
)
from trimtab.studio.views.frame import frame

_DATES = re.compile(r"^\d{4}-\d\d-\d\d ", re.MULTILINE)
_RECENT_STEPS = 10
_MAX_PLAN_BYTES = 2**20


def show_run(studio: Studio, name: str) -> None:
    with frame("Runs", name) as heading:
        if name in studio.runs.names():
            studio.current_run = name
            _RunPage(studio, name, heading)
        else:
            notice(f"{studio.runs.root} has no such run. A run that is stopped as it starts leaves no folder.", "info")
            link("See all runs", "/")


class _RunPage:
    def __init__(self, studio: Studio, name: str, heading: ui.element) -> None:
        self._studio, self._runs, self._name = studio, studio.runs, name
        with heading:
            self._actions = Region(self._draw_actions)
        self._notices = Region(_draw_notices)
        self._stats = Region(_draw_stats, "figures")
        self._charts = RunCharts(self._runs, [name])
        with box("halves"):
            self._memory = Region(_draw_memory)
            with card("Log") as (self._log_card, _), box("code log"):
                self._log = text("")
        self._previous_warnings: list[str] = []
        self._show(*self._read())
        ui.timer(1, self._refresh)

    def _read(self) -> tuple[RunOverview, str, bytes]:
        """Return the run's overview, the end of its log, and the content of `plan.json`."""
        overview = self._runs.overview(self._name)
        log, plan = "", b""
        with suppress(InputError, OSError):
            if overview.state != "unreadable":
                log = self._runs.log_tail(self._name)
                with self._runs.file(self._name, "plan.json").open("rb") as file:
                    plan = file.read(_MAX_PLAN_BYTES)
        return overview, log, plan

    async def _refresh(self) -> None:
        await self._charts.refresh()
        self._show(*await asyncio.to_thread(self._read))

    def _show(self, overview: RunOverview, log: str, plan: bytes) -> None:
        warnings = self._charts.warnings.get(self._name, []) if overview.state != "unreadable" else []
        # A live run may be in the middle of writing a line, so its warnings must last for two readings.
        lasting = [warning for warning in warnings if warning in self._previous_warnings or not overview.is_live]
        self._previous_warnings = warnings
        self._actions.show(overview.state, overview.summary.model_name, bool(overview.summary.status))
        self._notices.show(
            overview.state, overview.problem or overview.summary.error, [*overview.summary.warnings, *lasting]
        )
        self._stats.show(overview, *self._recent())
        self._memory.show(plan, overview.summary.peak_bytes)
        self._log.set_text(printable(_DATES.sub("", log)))
        self._log_card.set_visibility(bool(log))

    def _recent(self) -> tuple[str, list[float], list[float]]:
        """Return the main metric's name, its latest values, and the durations of those steps."""
        if self._name not in self._charts.tails:
            return "", [], []
        metrics, _ = self._charts.tails[self._name]
        metric = metrics.main_metric()
        return metric, metrics.latest(metric, _RECENT_STEPS), metrics.latest("seconds", _RECENT_STEPS)

    def _draw_actions(self, state: str, model: str, has_started: bool) -> None:
        studio, name = self._studio, self._name
        pill(state)
        text(model, "muted grow clipped")
        with box("line"):
            if has_started:
                for title in ("Samples", "Export", "Chat"):
                    link(title, page_url(f"/{title.lower()}", run=name), "button quiet")
                button("Copy recipe", partial(copy_recipe, studio, name), "tune")
            if state in ("starting", "running", "stopping"):
                button("Stop", self._stop, "stop", "danger").set_enabled(state != "stopping")
            elif has_started:
                verb, kind = ("Extend", "") if state == "finished" else ("Resume", "primary")
                button(verb, partial(ask_to_resume, studio, name), "play_arrow", kind)
            elif state == "failed":
                link("Back to the recipe", "/recipe", "button primary")

    def _stop(self) -> None:
        if holder := self._runs.overview(self._name).holder:
            self._runs.launcher.stop(holder)
        self._show(*self._read())


def _draw_notices(state: str, problem: str | None, warnings: list[str]) -> None:
    if state in ("starting", "stopping"):
        spinner("Checking the rows, planning, and loading the model" if state == "starting" else "Saving the last step")
    elif problem:
        notice(problem)
    if state == "killed":
        notice("The run's process ended unexpectedly. It can resume from its last checkpoint.", "warning")
    for warning in warnings:
        notice(warning, "warning")


def _draw_stats(overview: RunOverview, metric: str, values: list[float], seconds: list[float]) -> None:
    if not (summary := overview.summary).status:
        return
    speed = ""
    if step_seconds := sum(seconds) / max(1, len(seconds)):
        speed = f"{step_seconds:.3g} s per step"
        if overview.is_live:
            speed += f", about {format_seconds(step_seconds * ((summary.total_steps or 0) - summary.steps))} left"
    stat("Steps", summary.format_steps(), summary.stopped_early or speed, summary.fraction_done)
    title = f"Training {metric.replace('_kl', ' KL') or 'curve'}"
    if values:
        stat(title, format_number(sum(values) / len(values)), f"mean of the last {len(values)} steps")
    else:
        stat(title, "–")
    note = "nothing scored yet" if summary.eval_before is None else summary.format_change() or "before training"
    stat(f"Held-out {summary.eval_metric or 'score'}", summary.format_scores(), note)
    stat("Peak memory", format_memory(summary.peak_bytes), f"predicted {format_memory(summary.predicted_peak_bytes)}")


def _draw_memory(plan: bytes, measured: int | None) -> None:
    if plan:
        with card("Memory", "predicted for each phase, and the peak as measured"):
            chart = box("contents")
            try:
                with chart:
                    stored = json.loads(plan)
                    memory_chart(stored["phases"], stored["capacity_bytes"], measured)
            except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError):
                chart.clear()
                notice("plan.json is damaged.", "warning")
