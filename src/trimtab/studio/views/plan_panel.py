"""The draft's plan, made anew after each change while the page goes on."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from nicegui import ui

from trimtab.core.errors import TrimtabError
from trimtab.core.plan import Plan
from trimtab.core.text import format_bytes, format_count, format_seconds, plural
from trimtab.hardware import catalog
from trimtab.studio.editor.yaml_edit import inline
from trimtab.studio.state import Studio
from trimtab.studio.views.charts import memory_chart
from trimtab.studio.views.dialogs import is_trusted
from trimtab.studio.views.elements import Region, box, button, card, choice, facts, icon_button, notice, text, waiting

_HERE = "This machine"
_CLUSTERS = ("2xrtx4090", "4xa100", "8xa100", "8xh100", "2x8xh100")
_PATIENCE_SECONDS = 30
"""A plan that is out of date may finish within this time, since a new process would import torch again."""


def machine_choice(studio: Studio, changed: Callable[[], object] = lambda: None) -> ui.select:
    """Any other name that `--machine` takes can be typed."""

    def chosen() -> None:
        studio.machine = None if made.value in (_HERE, None) else made.value
        changed()

    names = [_HERE, *(name for name, _ in catalog.catalog_devices()), *_CLUSTERS, studio.machine or _HERE]
    made: Any = choice("Machine", dict.fromkeys(names).keys(), studio.machine or _HERE, with_input=True)
    made.on(
        "new-value", lambda event: made.set_options({**made.options, event.args: event.args}, value=event.args), [None]
    )
    return made.on_value_change(chosen)


class PlanPanel:
    def __init__(self, studio: Studio, changed: Callable[[], None]) -> None:
        self._studio, self._draft, self._changed = studio, studio.draft, changed
        self._planned: object = None
        with card("Memory", classes="plan") as (_, head):
            with head:
                self._spinner = ui.spinner(color=None).props("aria-label=Planning")
                machine_choice(studio, changed).classes("picker")
                icon_button("Plan again", self._forget, "refresh")
            self._obstacle = Region(self._draw_obstacle)
            with box("stack") as self._body:
                waiting("Planning. The first plan takes longest.")
        ui.timer(0.3, self._keep_up)

    def _question(self) -> tuple[str, Path, str | None] | None:
        draft = self._draft
        return (draft.text, draft.folder, self._studio.machine) if draft.recipe and not draft.untrusted else None

    def refresh(self) -> None:
        question = self._question()
        self._obstacle.show(len(self._draft.faults), bool(self._draft.untrusted))
        self._spinner.set_visibility(question is not None and question != self._planned)
        self._body.set_visibility(question is not None or self._planned is not None)
        self._body.classes(**{"remove" if self._planned in (None, question) else "add": "stale"})

    def _forget(self) -> None:
        self._planned = ()
        self.refresh()

    async def _keep_up(self) -> None:
        if (question := self._question()) in (None, self._planned) or not question:
            return
        asking, began = asyncio.ensure_future(self._studio.planner.call("plan_draft", *question)), time.monotonic()
        asking.add_done_callback(lambda done: done.cancelled() or done.exception())  # The page may be gone by then.
        while not (await asyncio.wait([asking], timeout=1))[0]:
            if question != self._question() and time.monotonic() > began + _PATIENCE_SECONDS:
                asking.cancel()
                return
        if question == self._question():
            self._planned = question
            self._draft.note_refusal("")
            with self._body.clear():
                try:
                    self._draw_plan(*asking.result())
                except TrimtabError as error:
                    notice(str(error))
                    self._draft.note_refusal(str(error))
            self._changed()

    def _draw_obstacle(self, faults: int, is_untrusted: bool) -> None:
        async def trust() -> None:
            await is_trusted(self._draft)
            self._changed()

        if faults:
            notice(f"The recipe has {plural(faults, 'problem')} to mend before it can be planned.", "warning")
        elif is_untrusted:
            with notice("Planning would run code that this run's recipe names.", "warning"):
                button("Review", trust, kind="small")

    def _draw_plan(self, plan: Plan, verdict: str) -> None:
        notice(verdict, "good" if plan.fits else "error")
        if plan.suggestions:
            text("It would with any one of these:", "label")
        for suggestion in plan.suggestions:
            with box("line suggestion"):
                text("\n".join(suggestion["overrides"]), "mono lines grow")
                text(format_bytes(suggestion["peak_bytes"]), "muted")
                button("Apply", partial(self._apply, suggestion["overrides"]), kind="small primary")
        memory_chart(plan.phases, plan.capacity_bytes)
        for note in plan.notes:
            notice(note, "warning")
        pace = f"roughly {format_seconds(max(1, plan.step_seconds))} a step, {format_seconds(plan.run_seconds)} in all"
        brief = f"{format_count(plan.parameters)} parameters, {plan.dtype}" + f", {pace}" * plan.fits
        with ui.expansion(brief).props("dense").classes("details"):
            text(" ".join(plan.reasons))
            facts({key: inline(value) for key, value in plan.resources.items() if value is not None})

    def _apply(self, overrides: list[str]) -> None:
        self._draft.override(overrides)
        self._changed()
