"""One run, live."""

import asyncio
import json
import re
from contextlib import suppress
from functools import partial

from nicegui import ui

from trimtab.core.errors import InputError
from trimtab.core.text import format_number, format_seconds, printable
from trimtab.studio.run_reader.overview import Overview
from trimtab.studio.state import Studio
from trimtab.studio.views import run_summary as words
from trimtab.studio.views.charts import GOALS, Curves, memory_chart
from trimtab.studio.views.dialogs import ask_to_resume, edit_copy
from trimtab.studio.views.elements import Region, address, box, button, card, figure, link, notice, pill, text, waiting
from trimtab.studio.views.frame import frame

_DATES = re.compile(r"^\d{4}-\d\d-\d\d ", re.MULTILINE)
_RECENT_STEPS = 10
_LARGEST_PLAN = 2**20


def show(studio: Studio, name: str) -> None:
    with frame("Runs", name) as heading:
        if name in studio.shelf.names():
            studio.run = name
            _RunPage(studio, name, heading)
        else:
            notice(
                f"{studio.shelf.root} holds no such run. One that is stopped while starting leaves no folder.", "info"
            )
            link("See all runs", "/")


class _RunPage:
    def __init__(self, studio: Studio, name: str, heading: ui.element) -> None:
        self._studio, self._shelf, self._name = studio, studio.shelf, name
        with heading:
            self._actions = Region(self._draw_actions)
        self._notices = Region(_draw_notices)
        self._figures = Region(_draw_figures, "figures")
        self._curves = Curves(self._shelf, [name])
        with box("halves"):
            self._memory = Region(_draw_memory)
            with card("Log") as (self._log_card, _), box("code log"):
                self._log = text("")
        self._had_faults: list[str] = []
        self._show(*self._look())
        ui.timer(1, self._refresh)

    def _look(self) -> tuple[Overview, str, bytes]:
        seen, log, plan = self._shelf.overview(self._name), "", b""
        with suppress(InputError, OSError):
            if seen.state != "unreadable":
                log = self._shelf.log(self._name)
                with self._shelf.inside(self._shelf.folder(self._name) / "plan.json").open("rb") as file:
                    plan = file.read(_LARGEST_PLAN)
        return seen, log, plan

    async def _refresh(self) -> None:
        await self._curves.refresh()
        self._show(*await asyncio.to_thread(self._look))

    def _show(self, seen: Overview, log: str, plan: bytes) -> None:
        faults = self._curves.faults.get(self._name, []) if seen.state != "unreadable" else []
        # A line that is being written this moment is no fault.
        lasting = [fault for fault in faults if fault in self._had_faults or not seen.is_live]
        self._had_faults = faults
        self._actions.show(seen.state, words.model(seen.summary), bool(seen.summary.status))
        self._notices.show(seen.state, seen.problem or seen.summary.error, [*seen.summary.warnings, *lasting])
        self._figures.show(seen, *self._recent())
        self._memory.show(plan, seen.summary.peak_bytes)
        self._log.set_text(printable(_DATES.sub("", log)))
        self._log_card.set_visibility(bool(log))

    def _recent(self) -> tuple[str, list[float], list[float]]:
        """The goal, its latest values, and those steps' seconds."""
        if self._name not in self._curves.records:
            return "", [], []
        metrics, _ = self._curves.records[self._name]
        goal = next((name for name in GOALS if name in metrics.names()), "")
        return goal, metrics.latest(goal, _RECENT_STEPS), metrics.latest("seconds", _RECENT_STEPS)

    def _draw_actions(self, state: str, model: str, has_begun: bool) -> None:
        studio, name = self._studio, self._name
        pill(state)
        text(model, "muted grow clipped")
        with box("line"):
            if has_begun:
                for title in ("Samples", "Export", "Chat"):
                    link(title, address(f"/{title.lower()}", run=name), "button quiet")
                button("Copy recipe", partial(edit_copy, studio, name), "tune")
            if state in ("starting", "running", "stopping"):
                button("Stop", self._stop, "stop", "danger").set_enabled(state != "stopping")
            elif has_begun:
                verb, kind = ("Extend", "") if state == "finished" else ("Resume", "primary")
                button(verb, partial(ask_to_resume, studio, name), "play_arrow", kind)
            elif state == "failed":
                link("Back to the recipe", "/recipe", "button primary")

    def _stop(self) -> None:
        if holder := self._shelf.overview(self._name).holder:
            self._shelf.launcher.stop(holder)
        self._show(*self._look())


def _draw_notices(state: str, problem: str | None, warnings: list[str]) -> None:
    if state in ("starting", "stopping"):
        waiting("Checking the rows, planning, and loading the model" if state == "starting" else "Saving the last step")
    elif problem:
        notice(problem)
    if state == "killed":
        notice("Its process ended without a word. It can resume from its last checkpoint.", "warning")
    for warning in warnings:
        notice(warning, "warning")


def _draw_figures(seen: Overview, goal: str, values: list[float], seconds: list[float]) -> None:
    if not (summary := seen.summary).status:
        return
    pace = sum(seconds) / len(seconds) if seconds else 0
    left = f", about {format_seconds(pace * ((summary.total_steps or 0) - summary.steps))} left" * seen.is_live
    figure("Steps", words.steps(summary), f"{pace:.3g} s a step{left}" * bool(pace), words.share_done(summary))
    mean = format_number(sum(values) / len(values)) if values else "–"
    figure(
        f"Training {goal.replace('_kl', ' KL') or 'curve'}",
        mean,
        f"mean of the last {len(values)} steps" * bool(values),
    )
    note = "nothing scored yet" if summary.eval_before is None else words.change(summary) or "before training"
    figure(f"Held-out {summary.eval_metric or 'score'}", words.scores(summary), note)
    figure("Peak memory", words.size(summary.peak_bytes), f"predicted {words.size(summary.predicted_peak_bytes)}")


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
