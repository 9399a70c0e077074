"""Several runs overlaid, with what their recipes say differently."""

import asyncio
from collections.abc import Mapping
from typing import Any

from nicegui import ui

from trimtab.core.errors import InputError
from trimtab.recipe.stored import dotted_items
from trimtab.studio.editor.yaml_edit import inline
from trimtab.studio.run_index import Shelf
from trimtab.studio.run_reader.overview import comparison_warnings
from trimtab.studio.state import Studio
from trimtab.studio.views import run_summary as words
from trimtab.studio.views.charts import COLOURS, Curves
from trimtab.studio.views.elements import Region, address, box, card, link, notice, text
from trimtab.studio.views.frame import frame


def show(studio: Studio, asked: list[str]) -> None:
    shelf, names = studio.shelf, list(dict.fromkeys(asked))[: len(COLOURS)]

    def draw(outcomes: dict[str, list[str]], differences: dict[str, list[str]], faults: list[str]) -> None:
        for fault in faults:
            notice(fault, "warning")
        with card(), box("scrolls"), box("table").style(f"--columns: {len(names)}"):
            text("")
            for name, colour in zip(names, COLOURS, strict=False):
                link(name, address("/run", run=name), "key strong").style(f"--colour: {colour}")
            _rows(outcomes, "")
            text("Where the recipes differ" if differences else "The recipes are the same.", "label across")
            _rows(differences, "mono")

    async def refresh() -> None:
        await curves.refresh()
        outcomes, differences, faults = await asyncio.to_thread(_look, shelf, names)
        table.show(outcomes, differences, faults + [f"{n}: {f}" for n in names for f in curves.faults.get(n, ())])

    with frame("Runs", "Compare"):
        if not names:
            notice("Tick two or more runs in the list of runs.", "info")
            return
        table = Region(draw)
        curves = Curves(shelf, names)
    ui.timer(2, refresh)


def differing(recipes: list[Mapping[str, Any] | None]) -> dict[str, list[str]]:
    """None stands for a recipe that cannot be read."""
    flat = [None if recipe is None else dict(dotted_items(recipe)) for recipe in recipes]
    known = [each for each in flat if each is not None]
    return {
        key: ["?" if each is None else inline(each[key]) if key in each else "–" for each in flat]
        for key in dict.fromkeys(key for each in known for key in each)
        if key != "run.dir" and any(each.get(key) != known[0].get(key) for each in known)
    }


def _look(shelf: Shelf, names: list[str]) -> tuple[dict[str, list[str]], dict[str, list[str]], list[str]]:
    seen, faults = [shelf.overview(name) for name in names], []
    recipes: list[Mapping[str, Any] | None] = []
    for name, each in zip(names, seen, strict=True):
        try:
            recipes.append(None if each.state == "unreadable" else shelf.recipe(name))
        except InputError as error:
            recipes.append(None)
            faults.append(f"{name}: {error}")
    faults += comparison_warnings({name: each.summary for name, each in zip(names, seen, strict=True)})
    outcomes = {
        "State": [each.state for each in seen],
        "Steps": [words.steps(each.summary) for each in seen],
        "Held-out score": [words.scores(each.summary) for each in seen],
        "Change": [words.change(each.summary) or "–" for each in seen],
        "Peak memory": [words.size(each.summary.peak_bytes) for each in seen],
    }
    return outcomes, differing(recipes), faults


def _rows(rows: Mapping[str, list[str]], classes: str) -> None:
    for label, cells in rows.items():
        text(label, f"muted {classes}")
        for cell in cells:
            text(cell, classes, 400)
