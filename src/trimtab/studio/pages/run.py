"""The page of one run, which updates while it trains."""

import asyncio
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from nicegui import ui

from trimtab.core.errors import InputError
from trimtab.core.fast_paths import PathFault, describe_faults
from trimtab.core.text import format_number, format_seconds, plural, printable
from trimtab.studio.run_actions import dismiss_start
from trimtab.studio.run_reader.metric_names import metric_title
from trimtab.studio.run_reader.overview import RunOverview
from trimtab.studio.run_reader.scores import ScoreView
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
from trimtab.studio.views.page_words import in_page_words

_DATES = re.compile(r"^\d{4}-\d\d-\d\d ", re.MULTILINE)
_RECENT_STEPS = 10
_MAX_PLAN_BYTES = 2**20
_DAMAGE = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError)


def show_run(studio: Studio, name: str) -> None:
    with frame("Runs", name) as heading:
        if (overview := studio.runs.overview(name)).state != "missing":
            studio.current_run = name
            _RunPage(studio, name, heading)
        else:
            notice(overview.problem or "", "info")
            link("See all runs", "/")


@dataclass(frozen=True)
class _Reading:
    """What the page has read from the run's folder, apart from its curves."""

    overview: RunOverview
    scores: ScoreView | None = None
    checkpoint: int = 0
    """The latest step that has a checkpoint, or 0."""
    has_answers: bool = False
    """Whether it has held-out completions to show side by side."""
    log: str = ""
    plan: bytes = b""


class _RunPage:
    def __init__(self, studio: Studio, name: str, heading: ui.element) -> None:
        self._studio, self._runs, self._name = studio, studio.runs, name
        with heading:
            self._actions = Region(self._draw_actions)
        self._state = Region(self._draw_state)
        self._warnings = Region(_draw_warnings)
        self._stats = Region(_draw_stats, "figures")
        self._charts = RunCharts(self._runs, [name])
        with self._charts.below_main:
            self._scores = Region(self._draw_scores)
        with box("halves"):
            self._memory = Region(_draw_memory)
            with card("Log") as (self._log_card, _), box("code log"):
                self._log = text("")
        self._previous_warnings: list[str] = []
        self._show(self._read())
        ui.timer(1, self._refresh)

    def _read(self) -> _Reading:
        runs, name = self._runs, self._name
        overview = runs.overview(name)
        if overview.state in ("unreadable", "missing"):
            return _Reading(overview)
        log, plan, has_answers = "", b"", False
        with suppress(InputError, OSError):
            log = runs.log_tail(name)
            with runs.file(name, "plan.json").open("rb") as file:
                plan = file.read(_MAX_PLAN_BYTES)
        with suppress(InputError, OSError):
            has_answers = runs.file(name, "eval_samples.jsonl").stat().st_size > 0
        checkpoint = max(runs.checkpoint_steps(name), default=0)
        return _Reading(overview, runs.scores(name, overview.summary), checkpoint, has_answers, log, plan)

    async def _refresh(self) -> None:
        await self._charts.refresh()
        self._show(await asyncio.to_thread(self._read))

    def _show(self, reading: _Reading) -> None:
        overview, summary = reading.overview, reading.overview.summary
        warnings = self._charts.warnings.get(self._name, []) if not overview.problem else []
        # A live run may be in the middle of writing a line, so its warnings must last for two readings.
        lasting = [warning for warning in warnings if warning in self._previous_warnings or not overview.is_live]
        self._previous_warnings = warnings
        self._actions.show(
            overview.state, overview.is_live, summary.model_name, bool(summary.status), reading.has_answers
        )
        self._state.show(overview.state, overview.problem or summary.error, overview.failed_start, reading.checkpoint)
        self._warnings.show(summary.warnings, summary.steps if summary.warnings else 0, lasting, reading.plan)
        self._stats.show(overview, reading.scores, *self._recent())
        self._scores.show(reading.scores, summary.best_step, reading.has_answers)
        self._memory.show(reading.plan, summary.peak_bytes)
        self._log.set_text(printable(_DATES.sub("", reading.log)))
        self._log_card.set_visibility(bool(reading.log))

    def _recent(self) -> tuple[str, int | None, list[float], list[float]]:
        """Return the main metric's name, its last step, its latest values, and the durations of those steps."""
        if self._name not in self._charts.tails:
            return "", None, [], []
        metrics, _ = self._charts.tails[self._name]
        metric = metrics.main_metric()
        values, seconds = metrics.latest(metric, _RECENT_STEPS), metrics.latest("seconds", _RECENT_STEPS)
        return metric, metrics.last_step(metric), values, seconds

    def _draw_actions(self, state: str, is_live: bool, model: str, has_started: bool, has_answers: bool) -> None:
        studio, name = self._studio, self._name
        pill(state)
        text(model, "muted grow clipped")
        with box("line"):
            if has_started:
                if has_answers:
                    link("Before and after", page_url("/before-after", run=name), "button quiet")
                for title in ("Samples", "Export", "Chat"):
                    link(title, page_url(f"/{title.lower()}", run=name), "button quiet")
                button("Copy recipe", partial(copy_recipe, studio, name), "tune")
            if is_live:
                button("Stop", self._stop, "stop", "danger").set_enabled(state != "stopping")
            elif has_started:
                verb, kind = ("Extend", "") if state == "finished" else ("Resume", "primary")
                button(verb, partial(ask_to_resume, studio, name), "play_arrow", kind)
            elif state in ("failed", "not started"):
                button("Remove from the list", self._dismiss, "close")
                link("Back to the recipe", "/recipe", "button primary")

    def _draw_state(self, state: str, problem: str | None, failed_start: str | None, checkpoint: int) -> None:
        if state == "starting":
            spinner("Checking the rows, planning, and loading the model")
        elif state == "stopping":
            spinner("Stopping. Any completed steps are saved first")
        elif problem:
            notice(in_page_words(problem), "info" if state in ("not started", "missing") else "error")
        if state == "killed":
            outlook = f"It can resume from its checkpoint of step {checkpoint:,}."
            if not checkpoint:
                outlook = "It has no checkpoint, so Resume starts it over."
            notice(f"The run's process ended unexpectedly. {outlook}", "warning")
        if failed_start:
            with notice(f"The last start failed, and this run is unchanged.\n{in_page_words(failed_start)}"):
                button("Dismiss", self._dismiss, kind="small")

    def _draw_scores(self, scores: ScoreView | None, best_step: int | None, has_answers: bool) -> None:
        if not scores:
            return
        with card("Held-out scores", scores.when, "scores") as (_, head):
            if has_answers:
                with head:
                    link("Read the answers", page_url("/before-after", run=self._name), "button small")
            _draw_cells(scores.table)
            if scores.change:
                text(f"Change from step 0 to step {scores.step:,}: {scores.change}")
            if best_step is not None:
                text(f"The best checkpoint is that of step {best_step:,}.")
            if scores.conclusion:
                notice(scores.conclusion, scores.tone)
            if scores.sources:
                since = ", with the change since step 0" if len(scores.sources[0]) > 2 else ""
                text(f"By source, {scores.when}{since}", "strong")
                _draw_cells(scores.sources)
            for note in scores.notes:
                notice(note, "warning")

    def _stop(self) -> None:
        if holder := self._runs.overview(self._name).holder:
            self._runs.launcher.stop(holder)
        self._show(self._read())

    def _dismiss(self) -> None:
        dismiss_start(self._runs, self._name)
        if (reading := self._read()).overview.state == "missing":
            ui.navigate.to("/")
        else:
            self._show(reading)


def _draw_cells(rows: Sequence[Sequence[str]]) -> None:
    """Draw a table whose first row is its header."""
    with box("scrolls"), box("cells").style(f"--columns: {len(rows[0])}"):
        for number, row in enumerate(rows):
            for cell in row:
                text(cell, {"better": "good", "worse": "error"}.get(cell, "") if number else "label", 400)


def _draw_warnings(health: Sequence[str], step: int, about_files: Sequence[str], plan: bytes) -> None:
    for warning in health:
        notice(f"At step {step:,}: {in_page_words(warning)}", "warning")
    with suppress(*_DAMAGE):  # The memory's card reports a damaged plan.
        if faults := [PathFault(off["path"], off["reason"], off["model"]) for off in json.loads(plan)["turned_off"]]:
            notice(f"{describe_faults(faults)} The run learns the same, but may be slower.", "warning")
    for warning in about_files:
        notice(warning, "warning")


def _draw_stats(
    overview: RunOverview,
    scores: ScoreView | None,
    metric: str,
    last_step: int | None,
    values: list[float],
    seconds: list[float],
) -> None:
    if not (summary := overview.summary).status:
        return
    speed = ""
    if step_seconds := sum(seconds) / max(1, len(seconds)):
        speed = f"{step_seconds:.3g} s per step"
        if overview.is_live:
            speed += f", about {format_seconds(step_seconds * ((summary.total_steps or 0) - summary.steps))} left"
    stat("Steps", summary.format_steps(), summary.stopped_early or speed, summary.fraction_done)
    if values:
        note = f"mean of the last {plural(len(values), 'step')}, up to step {last_step or 0:,}"
        stat(metric_title(metric), format_number(sum(values) / len(values)), note)
    else:
        stat("Training curve", "–")
    if scores:
        stat(scores.label, scores.means, f"{scores.when} ({scores.direction})")
    else:
        stat("Held-out score", "–", "nothing scored yet")
    stat("Peak memory", format_memory(summary.peak_bytes), f"predicted {format_memory(summary.predicted_peak_bytes)}")


def _draw_memory(plan: bytes, measured: int | None) -> None:
    if plan:
        with card("Memory", "predicted for each phase, and the peak as measured"):
            chart = box("contents")
            try:
                with chart:
                    stored = json.loads(plan)
                    memory_chart(stored["phases"], stored["capacity_bytes"], measured)
                    _draw_self_check(stored)
            except _DAMAGE:
                chart.clear()
                notice("plan.json is damaged.", "warning")


def _draw_self_check(plan: dict[str, Any]) -> None:
    """A run writes its plan only after the self-check has passed every path in it. The first release had no check."""
    if plan.get("fast_path") and "turned_off" in plan:
        notice("Self-check, before training: the accelerated paths in use agree with transformers.", "good")
    elif plan.get("fast_path") is False:
        notice("This run uses the slow path, with transformers' own attention and generation.", "info")
