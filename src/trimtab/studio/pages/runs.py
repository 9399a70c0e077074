"""All the runs, however they were started."""

import asyncio
import time
from functools import partial

from nicegui import ui

from trimtab.studio.run_reader.overview import Overview
from trimtab.studio.state import Studio
from trimtab.studio.views import run_summary as words
from trimtab.studio.views.charts import COLOURS
from trimtab.studio.views.elements import Region, address, box, button, entry, link, meter, pill, text
from trimtab.studio.views.frame import frame, no_runs

_SHOWN = 100


class RunsPage:
    def __init__(self, studio: Studio) -> None:
        self._shelf = studio.shelf
        self._rows: dict[str, Region] = {}
        self._ticked: set[str] = set()
        self._order: list[str] = []
        with frame("Runs") as heading:
            with heading:
                text(self._shelf.root, "muted grow clipped path")
                self._filter = entry("Filter", hint="Filter by name").classes("picker")
                self._compare = button("Compare", self._open_comparison, "stacked_line_chart").set_enabled(False)
                link("New run", "/recipe", "button primary")
            self._table = Region(self._draw_table)
        self._filter.on_value_change(self._refresh)
        self._show(*self._look())
        ui.timer(1.5, self._refresh, immediate=False)

    def _look(self) -> tuple[dict[str, tuple[Overview, str]], int]:
        """Rows keep their places while the page is open, and new ones come on top."""
        names, wanted = self._shelf.names(), self._filter.value.strip().casefold()
        known, present = set(self._order), set(names)
        self._order = [name for name in names if name not in known] + [n for n in self._order if n in present]
        matching = [name for name in self._order if wanted in name.casefold()]
        seen = {name: (self._shelf.overview(name), _ago(self._shelf.changed(name))) for name in matching[:_SHOWN]}
        return seen, len(matching) - len(seen)

    async def _refresh(self) -> None:
        self._show(*await asyncio.to_thread(self._look))

    def _show(self, seen: dict[str, tuple[Overview, str]], left_out: int) -> None:
        self._table.show(list(seen), left_out, bool(self._order))
        for name, state in seen.items():
            self._rows[name].show(*state)

    def _draw_table(self, names: list[str], left_out: int, has_runs: bool) -> None:
        for element in (self._filter, self._compare):
            element.set_visibility(has_runs)
        if not has_runs:
            no_runs("Start one from a recipe, or with `trimtab train` in a terminal. It will appear here.")
            return
        with box("card runs"):
            with box("run label"):
                for title in ("", "Run", "State", "Steps", "Held-out score", "Peak memory", "Changed"):
                    text(title)
            for name in names:
                with box("run"):
                    tick = ui.checkbox(value=name in self._ticked, on_change=partial(self._tick, name)).props("dense")
                    tick.props["aria-label"] = f"Select {name.encode(errors='replace').decode()}"
                    self._rows[name] = Region(partial(_draw_row, name))
        if left_out or not names:
            text(f"{left_out:,} older runs are not listed. Filter by name." if names else "No name matches.", "muted")

    def _tick(self, name: str) -> None:
        self._ticked ^= {name}
        self._compare.set_enabled(1 < len(self._ticked) <= len(COLOURS))

    def _open_comparison(self) -> None:
        ui.navigate.to(address("/compare", run=sorted(self._ticked)))


def _draw_row(name: str, seen: Overview, changed: str) -> None:
    summary = seen.summary
    with box("name"):
        link(name, address("/run", run=name), "strong clipped")
        text(words.model(summary), "muted clipped")
    with box():
        pill(seen.state)
    if seen.problem:
        text(seen.problem, "problem error clipped", 400)
        return
    with box("progress"):
        text(words.steps(summary))
        meter(words.share_done(summary))
    with box("score"):
        text(words.scores(summary))
        text(words.change(summary), "muted")
    text(words.size(summary.peak_bytes), "wide")
    text(changed, "muted wide")


def _ago(moment: float) -> str:
    seconds = time.time() - moment
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= size:
            return f"{seconds // size:.0f} {unit} ago"
    return "just now"
