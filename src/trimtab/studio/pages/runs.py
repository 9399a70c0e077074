"""The Runs page, which lists every run under `--runs`, whether the studio or a terminal started it."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from nicegui import ui

from trimtab.core.errors import InputError
from trimtab.core.text import plural
from trimtab.studio.pages.sweep import sweep_comparison_url
from trimtab.studio.run_reader.overview import RunOverview
from trimtab.studio.run_reader.scores import ScoreView
from trimtab.studio.state import Studio
from trimtab.studio.views.charts import COLORS
from trimtab.studio.views.elements import (
    Region,
    box,
    button,
    format_memory,
    link,
    notice,
    page_url,
    pill,
    progress_bar,
    text,
    text_input,
)
from trimtab.studio.views.frame import draw_no_runs, frame
from trimtab.studio.views.page_words import in_page_words

_MAX_ROWS = 100


@dataclass(frozen=True)
class _Sweep:
    """The heading over a sweep's runs."""

    name: str
    note: str
    comparison_url: str | None


@dataclass(frozen=True)
class _Listing:
    """The list as it is to be shown."""

    groups: list[tuple[_Sweep | None, list[str]]]
    """The names of each sweep's runs, or the name of a run that belongs to none."""
    rows: dict[str, tuple[RunOverview, ScoreView | None, str]]
    left_out: int
    has_runs: bool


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
            self._too_many = Region(_draw_too_many)
            self._table = Region(self._draw_table)
        self._filter.on_value_change(self._refresh)
        self._show(self._read())
        ui.timer(1.5, self._refresh, immediate=False)

    def _read(self) -> _Listing:
        """Rows keep their order, and new runs go on top. A sweep's runs stand together, where its newest would."""
        names, sweeps = self._runs.runs_and_sweeps()
        search = self._filter.value.strip().casefold()
        known, present = set(self._order), set(names)
        self._order = [name for name in names if name not in known] + [n for n in self._order if n in present]
        matching = [name for name in self._order if search in name.casefold()]
        grouped: dict[str, list[str]] = {}
        for name in matching[:_MAX_ROWS]:
            parent = name.rpartition("/")[0]
            grouped.setdefault(parent if parent in sweeps else name, []).append(name)
        grouped |= {sweep: [] for sweep in sweeps if sweep not in grouped and search in sweep.casefold()}
        groups = [
            (self._read_sweep(key) if key in sweeps else None, sorted(members)) for key, members in grouped.items()
        ]
        rows = {name: self._read_row(name) for name in matching[:_MAX_ROWS]}
        return _Listing(groups, rows, len(matching) - len(rows), bool(names or sweeps))

    def _read_row(self, name: str) -> tuple[RunOverview, ScoreView | None, str]:
        overview = self._runs.overview(name)
        return overview, self._runs.scores(name, overview.summary), _format_age(self._runs.modified_time(name))

    def _read_sweep(self, name: str) -> _Sweep:
        with suppress(InputError):
            sweep = self._runs.sweep(name)
            note = f"{plural(len(sweep.runs), 'run')}, varying {', '.join(sweep.vary) or 'nothing'}"
            return _Sweep(name, note, sweep_comparison_url(name, sweep))
        return _Sweep(name, "Its sweep.json cannot be read.", None)

    async def _refresh(self) -> None:
        self._show(await asyncio.to_thread(self._read))

    def _show(self, listing: _Listing) -> None:
        self._selected.intersection_update(self._order)
        self._show_selection()
        self._table.show(listing.groups, listing.left_out, listing.has_runs)
        for name, state in listing.rows.items():
            self._rows[name].show(*state)

    def _draw_table(self, groups: list[tuple[_Sweep | None, list[str]]], left_out: int, has_runs: bool) -> None:
        for element in (self._filter, self._compare):
            element.set_visibility(has_runs)
        if not has_runs:
            draw_no_runs("Start one from a recipe, or with `trimtab train` in a terminal. It will appear here.")
            return
        with box("card runs"):
            with box("run label"):
                for title in ("", "Run", "State", "Steps", "Latest held-out score", "Peak memory", "Changed"):
                    text(title)
            for sweep, names in groups:
                if sweep:
                    self._draw_sweep(sweep)
                for name in names:
                    with box("run in-sweep" if sweep else "run"):
                        checkbox = ui.checkbox(value=name in self._selected, on_change=partial(self._toggle, name))
                        checkbox.props("dense").props["aria-label"] = f"Select {name.encode(errors='replace').decode()}"
                        self._rows[name] = Region(partial(_draw_row, name, name.rpartition("/")[2] if sweep else name))
        if left_out or not groups:
            text(f"{left_out:,} older runs are not listed. Filter by name." if groups else "No name matches.", "muted")

    def _draw_sweep(self, sweep: _Sweep) -> None:
        table_url = page_url("/sweep", sweep=sweep.name)
        with box("line sweep"):
            link(f"Sweep {sweep.name or self._runs.root.name}", table_url, "strong lines")
            text(sweep.note, "muted grow" if sweep.comparison_url else "warning grow", 400)
            link("Table", table_url, "button small")
            if sweep.comparison_url:
                link("Compare curves", sweep.comparison_url, "button small")

    def _toggle(self, name: str) -> None:
        self._selected ^= {name}
        self._show_selection()

    def _show_selection(self) -> None:
        self._compare.set_enabled(1 < len(self._selected) <= len(COLORS))
        self._too_many.show(max(0, len(self._selected) - len(COLORS)))

    def _open_comparison(self) -> None:
        ui.navigate.to(page_url("/compare", run=sorted(self._selected)))


def _draw_too_many(excess: int) -> None:
    if excess:
        notice(f"Compare shows at most {len(COLORS)} runs. Untick {excess:,}.", "warning").classes("floating")


def _draw_row(name: str, label: str, overview: RunOverview, scores: ScoreView | None, changed: str) -> None:
    summary = overview.summary
    with box("name"):
        link(label, page_url("/run", run=name), "strong lines")
        text(summary.model_name, "muted", 200)
    with box():
        pill(overview.state)
    if overview.problem:
        tone = "error" if overview.state in ("failed", "unreadable") else "muted"
        text(in_page_words(overview.problem), f"problem {tone}", 400)
        return
    with box("progress"):
        text(summary.format_steps())
        progress_bar(summary.fraction_done)
        if summary.warnings:
            text(plural(len(summary.warnings), "warning"), "warning")
    with box("score"):
        text(scores.means if scores else "–")
        if scores:
            text(scores.caption, "muted", 200)
        if scores and scores.change:
            text(f"{scores.change}: {scores.verdict}", "muted")
    text(format_memory(summary.peak_bytes), "wide")
    text(changed, "muted wide")
    if summary.error and overview.state == "failed":
        text(in_page_words(summary.error), "problem error under", 400)


def _format_age(timestamp: float) -> str:
    seconds = time.time() - timestamp
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= size:
            return f"{seconds // size:.0f} {unit} ago"
    return "just now"
