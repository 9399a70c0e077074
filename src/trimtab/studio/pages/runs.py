"""The Runs page, which lists every run under `--runs`, whether the studio or a terminal started it."""

import asyncio
import time
from functools import partial

from nicegui import ui

from trimtab.studio.run_reader.overview import RunOverview
from trimtab.studio.state import Studio
from trimtab.studio.views.charts import COLORS
from trimtab.studio.views.elements import (
    Region,
    box,
    button,
    format_memory,
    link,
    page_url,
    pill,
    progress_bar,
    text,
    text_input,
)
from trimtab.studio.views.frame import draw_no_runs, frame

_MAX_ROWS = 100


class RunsPage:
    """A table of the runs, in which some can be selected for comparison."""

    def __init__(self, studio: Studio) -> None:
        self._runs = studio.runs
        self._rows: dict[str, Region] = {}
        self._selected: set[str] = set()
        self._order: list[str] = []
        with frame("Runs") as heading:
            with heading:
                text(self._runs.root, "muted grow clipped path")
                self._filter = text_input("Filter", placeholder="Filter by name").classes("picker")
                self._compare = button("Compare", self._open_comparison, "stacked_line_chart").set_enabled(False)
                link("New run", "/recipe", "button primary")
            self._table = Region(self._draw_table)
        self._filter.on_value_change(self._refresh)
        self._show(*self._read())
        ui.timer(1.5, self._refresh, immediate=False)

    def _read(self) -> tuple[dict[str, tuple[RunOverview, str]], int]:
        """Return the runs to list, and how many more match. Rows keep their order, and new runs go on top."""
        names = self._runs.names()
        search = self._filter.value.strip().casefold()
        known, present = set(self._order), set(names)
        self._order = [name for name in names if name not in known] + [n for n in self._order if n in present]
        matching = [name for name in self._order if search in name.casefold()]
        rows = {
            name: (self._runs.overview(name), _format_age(self._runs.modified_time(name)))
            for name in matching[:_MAX_ROWS]
        }
        return rows, len(matching) - len(rows)

    async def _refresh(self) -> None:
        self._show(*await asyncio.to_thread(self._read))

    def _show(self, rows: dict[str, tuple[RunOverview, str]], left_out: int) -> None:
        self._table.show(list(rows), left_out, bool(self._order))
        for name, state in rows.items():
            self._rows[name].show(*state)

    def _draw_table(self, names: list[str], left_out: int, has_runs: bool) -> None:
        for element in (self._filter, self._compare):
            element.set_visibility(has_runs)
        if not has_runs:
            draw_no_runs("Start one from a recipe, or with `trimtab train` in a terminal. It will appear here.")
            return
        with box("card runs"):
            with box("run label"):
                for title in ("", "Run", "State", "Steps", "Held-out score", "Peak memory", "Changed"):
                    text(title)
            for name in names:
                with box("run"):
                    checkbox = ui.checkbox(value=name in self._selected, on_change=partial(self._toggle, name))
                    checkbox.props("dense").props["aria-label"] = f"Select {name.encode(errors='replace').decode()}"
                    self._rows[name] = Region(partial(_draw_row, name))
        if left_out or not names:
            text(f"{left_out:,} older runs are not listed. Filter by name." if names else "No name matches.", "muted")

    def _toggle(self, name: str) -> None:
        self._selected ^= {name}
        self._compare.set_enabled(1 < len(self._selected) <= len(COLORS))

    def _open_comparison(self) -> None:
        ui.navigate.to(page_url("/compare", run=sorted(self._selected)))


def _draw_row(name: str, overview: RunOverview, changed: str) -> None:
    summary = overview.summary
    with box("name"):
        link(name, page_url("/run", run=name), "strong clipped")
        text(summary.model_name, "muted clipped")
    with box():
        pill(overview.state)
    if overview.problem:
        text(overview.problem, "problem error clipped", 400)
        return
    with box("progress"):
        text(summary.format_steps())
        progress_bar(summary.fraction_done)
    with box("score"):
        text(summary.format_scores())
        text(summary.format_change(), "muted")
    text(format_memory(summary.peak_bytes), "wide")
    text(changed, "muted wide")


def _format_age(timestamp: float) -> str:
    seconds = time.time() - timestamp
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= size:
            return f"{seconds // size:.0f} {unit} ago"
    return "just now"
