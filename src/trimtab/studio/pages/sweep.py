"""The page of a sweep: the table that `trimtab sweep` prints, which updates while the sweep runs."""

import asyncio
from pathlib import Path

from nicegui import ui

from trimtab.core.errors import InputError
from trimtab.studio.run_index import RunIndex
from trimtab.studio.views.charts import COLORS
from trimtab.studio.views.elements import Region, box, card, link, notice, page_url, pill, spinner, text
from trimtab.studio.views.frame import frame
from trimtab.sweeps.folder import SweepFile
from trimtab.sweeps.format import failures_by_error, figure_columns, means_spec, sweep_title
from trimtab.sweeps.grid import SEED_KEY, describe_values
from trimtab.sweeps.table import SweepTable


def show_sweep(runs: RunIndex, name: str) -> None:
    def read() -> tuple[SweepTable, str] | tuple[None, str]:
        try:
            return runs.sweep_table(name), sweep_comparison_url(name, runs.sweep(name))
        except InputError as error:
            return None, str(error)

    def draw(table: SweepTable | None, url_or_problem: str) -> None:
        waiting.set_visibility(False)
        if not table:
            notice(url_or_problem)
            return
        _draw_table(table, url_or_problem)
        _draw_runs(name, table)

    async def refresh() -> None:
        content.show(*await asyncio.to_thread(read))

    with frame("Runs", f"Sweep {name or runs.root.name}"):
        waiting = spinner("Reading the scores")
        content = Region(draw)
    ui.timer(3, refresh)


def sweep_comparison_url(name: str, sweep: SweepFile) -> str:
    """Return the address that compares a sweep's runs. If they are too many, it has one seed of each setting."""
    chosen = sweep.runs
    if len(chosen) > len(COLORS):
        first_seed = chosen[0].values.get(SEED_KEY)
        of_that_seed = [run for run in chosen if run.values.get(SEED_KEY) == first_seed]
        chosen = of_that_seed if len(of_that_seed) > 1 else chosen
    return page_url("/compare", run=[_run_name(name, run.name) for run in chosen])


def _run_name(sweep: str, folder: str) -> str:
    return f"{sweep}/{Path(folder).name}".lstrip("/")


def _draw_table(table: SweepTable, comparison_url: str) -> None:
    keys, columns = list(table.rows[0].values if table.rows else ()), figure_columns(table)
    with card(sweep_title(table), "at each run's last step, as the mean and spread over seeds") as (_, head):
        with head:
            link("Compare curves", comparison_url, "button")
        with box("scrolls"), box("cells").style(f"--columns: {len(keys) + len(columns)}"):
            for title in (*keys, *columns):
                text(title, "label")
            for number, row in enumerate(table.rows):
                for key in keys:
                    text(row.values.get(key, ""), "mono", 200)
                for cells in columns.values():
                    text(cells[number].text, cells[number].emphasis)
        tone = {"best": "good", "not_comparable": "warning"}.get(table.verdict, "info")
        notice(table.conclusion, tone)
        for note in table.notes:
            notice(note, "info")
    for error, names in failures_by_error(table).items():
        notice("\n".join([*(f"Failed: {name}" for name in names), error]))


def _draw_runs(name: str, table: SweepTable) -> None:
    with card("Runs"), box("scrolls"), box("cells").style("--columns: 3"):
        for title in ("Run", "State", f"Held-out {table.metric or 'score'}"):
            text(title, "label")
        for run in table.runs:
            with box():
                link(describe_values(run.values), page_url("/run", run=_run_name(name, run.folder)))
            with box():
                pill(run.state)
            text("–" if run.score is None else f"{run.score:{means_spec(table.rows)}} at step {run.steps:,}")
