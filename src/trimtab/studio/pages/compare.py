"""The Compare page, which overlays the curves of several runs and lists where their recipes differ."""

import asyncio
from typing import Any

from nicegui import ui

from trimtab.core.errors import InputError
from trimtab.recipe.stored import dotted_items
from trimtab.studio.editor.yaml_edit import inline_yaml
from trimtab.studio.run_index import RunIndex
from trimtab.studio.run_reader.overview import comparison_warnings
from trimtab.studio.run_reader.scores import ScoreView
from trimtab.studio.views.charts import COLORS, RunCharts
from trimtab.studio.views.elements import Region, box, card, format_memory, link, notice, page_url, text
from trimtab.studio.views.frame import frame

_Rows = dict[str, list[str]]  # Each label has one cell per run.


def show_comparison(runs: RunIndex, requested: list[str]) -> None:
    distinct = list(dict.fromkeys(requested))
    names = distinct[: len(COLORS)]

    def draw(results: _Rows, differences: _Rows, warnings: list[str]) -> None:
        for warning in warnings:
            notice(warning, "warning")
        with card(), box("scrolls"), box("table").style(f"--columns: {len(names)}"):
            text("")
            for name, color in zip(names, COLORS, strict=False):
                link(name, page_url("/run", run=name), "key strong").style(f"--color: {color}")
            _draw_rows(results, "")
            text("Where the recipes differ" if differences else "The recipes are the same.", "label across")
            _draw_rows(differences, "mono")

    async def refresh() -> None:
        await charts.refresh()
        results, differences, warnings = await asyncio.to_thread(_read_runs, runs, names)
        warnings += [f"{name}: {warning}" for name in names for warning in charts.warnings.get(name, ())]
        table.show(results, differences, warnings)

    with frame("Runs", "Compare"):
        if not names:
            notice("Select two or more runs in the list of runs.", "info")
            return
        if len(distinct) > len(names):
            notice(f"These are the first {len(names)} of {len(distinct):,} runs. Select others in the list.", "info")
        table = Region(draw)
        charts = RunCharts(runs, names)
    ui.timer(2, refresh)


def _read_runs(runs: RunIndex, names: list[str]) -> tuple[_Rows, _Rows, list[str]]:
    """Return the runs' results, the differences between their recipes, and warnings."""
    overviews = [runs.overview(name) for name in names]
    summaries = [overview.summary for overview in overviews]
    recipes: list[dict[str, Any] | None] = []
    warnings = []
    for name, overview in zip(names, overviews, strict=True):
        try:
            recipes.append(None if overview.problem else dict(dotted_items(runs.stored_recipe(name))))
        except InputError as error:
            recipes.append(None)
            warnings.append(f"{name}: {error}")
    warnings += comparison_warnings(dict(zip(names, summaries, strict=True)))
    results = {
        "State": [overview.state for overview in overviews],
        "Steps": [summary.format_steps() for summary in summaries],
        **_score_rows([runs.scores(name, summary) for name, summary in zip(names, summaries, strict=True)]),
        "Peak memory": [format_memory(summary.peak_bytes) for summary in summaries],
    }
    return results, _differences(recipes), warnings


def _score_rows(scores: list[ScoreView | None]) -> _Rows:
    """Return each run's latest held-out score and its change, over all the rows and for each named source."""
    rows = {
        "Metric": [f"{view.label} ({view.direction})" if view else "–" for view in scores],
        "Latest score": [f"{view.means} {view.when}" if view else "–" for view in scores],
        "Change since step 0": [f"{view.change}: {view.verdict}" if view and view.change else "–" for view in scores],
    }
    for column, view in enumerate(scores):
        if view:
            for source, score, *_ in view.sources[1:]:
                rows.setdefault(f"Score on {source}", ["–"] * len(scores))[column] = f"{score} {view.when}"
    return rows


def _differences(recipes: list[dict[str, Any] | None]) -> _Rows:
    """Return each run's value for every dotted key that differs. None stands for a recipe that cannot be read."""
    readable = [recipe for recipe in recipes if recipe is not None]
    return {
        key: ["?" if recipe is None else inline_yaml(recipe[key]) if key in recipe else "–" for recipe in recipes]
        for key in dict.fromkeys(key for recipe in readable for key in recipe)
        if key != "run.dir" and any(recipe.get(key) != readable[0].get(key) for recipe in readable)
    }


def _draw_rows(rows: _Rows, classes: str) -> None:
    for label, cells in rows.items():
        text(label, f"muted {classes}")
        for cell in cells:
            text(cell, classes, 400)
