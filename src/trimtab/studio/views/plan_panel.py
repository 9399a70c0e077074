"""The Memory panel of the recipe page, which plans the draft in the background after each change."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from nicegui import ui

from trimtab.core.errors import TrimtabError
from trimtab.core.plan import Plan
from trimtab.core.text import excerpt, format_bytes, format_count, format_seconds, plural
from trimtab.hardware import catalog
from trimtab.studio.editor.yaml_edit import inline_yaml
from trimtab.studio.state import Studio
from trimtab.studio.views.charts import memory_chart
from trimtab.studio.views.dialogs import confirm_runnable
from trimtab.studio.views.elements import (
    Region,
    box,
    button,
    card,
    dropdown,
    icon_button,
    key_values,
    notice,
    set_class,
    spinner,
    text,
)
from trimtab.studio.views.page_words import in_page_words

PRESET_LABELS = {
    "quick": "Quick: about 10 minutes",
    "balanced": "Balanced: about an hour",
    "thorough": "Thorough: about 8 hours",
}
_THIS_MACHINE = "This machine"
_CLUSTERS = ("2xrtx4090", "4xa100", "8xa100", "8xh100", "2x8xh100")
_OUTDATED_PLAN_SECONDS = 30
"""How long an outdated plan may keep running. Canceling it kills the worker, and a new one imports torch again."""


def machine_picker(studio: Studio, on_change: Callable[[], object] = lambda: None) -> ui.select:
    """Draw the choice of the machine that recipes are planned for."""

    def on_select(machine: str | None) -> None:
        studio.machine = machine
        on_change()

    return machine_dropdown(studio.machine, on_select)


def machine_dropdown(machine: str | None, on_select: Callable[[str | None], object]) -> ui.select:
    """Draw a dropdown of machines, in which any other name that `--machine` accepts can be typed."""

    def on_new_name(event: Any) -> None:
        picker.set_options({**picker.options, event.args: event.args}, value=event.args)

    current = machine or _THIS_MACHINE
    names = [_THIS_MACHINE, *(name for name, _ in catalog.catalog_devices()), *_CLUSTERS, current]
    picker: Any = dropdown("Machine", names, current, with_input=True).on("new-value", on_new_name, [None])
    return picker.on_value_change(lambda: on_select(None if picker.value == _THIS_MACHINE else picker.value))


class PlanPanel:
    """Shows whether the draft fits, its memory in each phase, and the changes that would make it fit."""

    def __init__(self, studio: Studio, on_change: Callable[[], None]) -> None:
        self._studio, self._draft, self._on_change = studio, studio.draft, on_change
        self._planned: object = None
        self._error: TrimtabError | None = None
        with card("Memory", classes="plan") as (_, head):
            with head:
                self._spinner = ui.spinner(color=None).props("aria-label=Planning")
                machine_picker(studio, on_change).classes("picker")
                icon_button("Plan again", self._replan, "refresh")
            self._obstacle = Region(self._draw_obstacle)
            with box("stack") as self._body:
                spinner("Planning. The first plan takes longest.")
        ui.timer(0.3, self._plan_if_changed)

    def _inputs(self) -> tuple[str, int, str | None] | None:
        draft = self._draft
        return (
            (draft.text, draft.document, self._studio.machine) if draft.plannable_text and not draft.untrusted else None
        )

    def refresh(self) -> None:
        inputs, draft = self._inputs(), self._draft
        if inputs == self._planned:  # An edit clears the error, and may be undone before the next plan.
            draft.set_plan_error(self._error)
        wrong_keys = [mistake.key for mistake in draft.mistakes + draft.plan_mistakes] if draft.mistakes else []
        self._obstacle.show(wrong_keys, bool(draft.untrusted))
        self._spinner.set_visibility(inputs is not None and inputs != self._planned)
        self._body.set_visibility(inputs is not None and self._draft.recipe is not None)
        set_class(self._body, "stale", self._planned not in (None, inputs))

    def _replan(self) -> None:
        self._planned = ()  # It equals no inputs, so the next tick plans again.
        self.refresh()

    async def _plan_if_changed(self) -> None:
        inputs = self._inputs()
        if inputs is None or inputs == self._planned:
            return
        draft = self._draft
        # A recipe with mistakes has no plan, but its rows may show one more mistake, such as a misspelt column.
        task = ("plan_draft", self._studio.machine) if draft.recipe else ("check_draft_rows",)
        planning = asyncio.ensure_future(
            self._studio.planner.call(task[0], draft.plannable_text, draft.folder, *task[1:])
        )
        deadline = time.monotonic() + _OUTDATED_PLAN_SECONDS
        planning.add_done_callback(lambda done: done.cancelled() or done.exception())  # The page may be gone by then.
        while not (await asyncio.wait([planning], timeout=1))[0]:
            if inputs != self._inputs() and (time.monotonic() > deadline or draft.document != inputs[1]):
                planning.cancel()
                return
        if inputs == self._inputs():
            self._planned, self._error = inputs, None
            with self._body.clear():
                try:
                    if result := planning.result():
                        self._draw_plan(*result)
                except TrimtabError as error:
                    notice(in_page_words(str(error)))
                    self._error = error
            self._on_change()

    def _draw_obstacle(self, wrong_keys: list[str], is_untrusted: bool) -> None:
        async def trust() -> None:
            await confirm_runnable(self._draft)
            self._on_change()

        if wrong_keys:
            keys = excerpt(", ".join(dict.fromkeys(filter(None, wrong_keys))), 200)
            count = plural(len(wrong_keys), "problem")
            notice(f"The recipe has {count} to fix before it can be planned{keys and ': '}{keys}.", "warning")
        elif is_untrusted:
            with notice("Planning would run code that this run's recipe names.", "warning"):
                button("Review", trust, kind="small")

    def _draw_plan(self, plan: Plan, verdict: str, dropped_rows: list[str]) -> None:
        notice("\n".join([verdict, *dropped_rows]), "error" if not plan.fits else "warning" if dropped_rows else "good")
        if plan.suggestions:
            text("It would fit with any one of these changes:", "label")
        for suggestion in plan.suggestions:
            with box("line suggestion"):
                text("\n".join(suggestion["overrides"]), "mono lines grow")
                text(format_bytes(suggestion["peak_bytes"]), "muted")
                button("Apply", partial(self._apply, suggestion["overrides"]), kind="small primary")
        memory_chart(plan.phases, plan.capacity_bytes)
        for note in plan.notes:
            notice(note, "warning")
        brief = f"{format_count(plan.parameters)} parameters, {plan.dtype}"
        if plan.fits:
            step, total = format_seconds(max(1, plan.step_seconds)), format_seconds(plan.run_seconds)
            brief += f", roughly {step} per step and {total} in total"
        with ui.expansion(brief).props("dense").classes("details"):
            text(" ".join(plan.reasons))
            key_values({key: inline_yaml(value) for key, value in plan.resources.items() if value is not None})

    def _apply(self, overrides: list[str]) -> None:
        self._draft.apply_overrides(overrides)
        self._on_change()
