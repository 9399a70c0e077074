"""Shows `trimtab sweep`: a progress bar for each run in progress, and then the table."""

import logging
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from textwrap import indent

from rich.console import Console, Group, RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from trimtab.cli.display import LiveSpinner, open_screen
from trimtab.commands.sweep_scheduler import SweepProgress
from trimtab.core.text import plural, printable
from trimtab.sweeps.format import failures_by_error, figure_columns, sweep_title
from trimtab.sweeps.messages import StepsDone
from trimtab.sweeps.table import SweepTable

_BAR_WIDTH = 20
_STYLES = {"": "", "muted": "dim", "strong": "bold", "good": "green", "warning": "yellow", "error": "red"}


def open_sweep_display() -> tuple[logging.Handler, SweepProgress]:
    screen, console = open_screen()
    return screen, _LiveRuns(console) if console else SweepProgress()


class _LiveRuns(LiveSpinner, SweepProgress):
    def __init__(self, console: Console) -> None:
        self._running: Mapping[str, StepsDone | None] = {}
        super().__init__(console)

    def show_runs(self, running: Mapping[str, StepsDone | None], ended: int, total: int) -> None:
        self._running = running
        self.set_activity(f"{ended:,} of {plural(total, 'run')} done")

    def _render(self) -> RenderableType:
        if not (running := self._running):
            return self._spinner
        table = Table.grid(padding=(0, 2))
        table.add_column(overflow="fold")
        table.add_column(width=_BAR_WIDTH)
        table.add_column(no_wrap=True)
        for label, position in running.items():
            done = position or StepsDone(0, 1)
            bar = ProgressBar(done.steps, done.step, _BAR_WIDTH, complete_style="cyan", finished_style="cyan")
            table.add_row(Text(_one_line(label)), bar, f"{done.step}/{done.steps}" if position else "starting")
        return Group(Text(), table, self._spinner)


def show_sweep_table(table: SweepTable, *, was_restarted: bool) -> None:
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 200
    console.print(Text(printable(f"\n{sweep_title(table)}"), style="bold"))
    _show_rows(console, table)
    console.print()
    console.print(Text(printable(table.conclusion), style="bold"))
    for note in table.notes:
        console.print(Text(printable(note)))

    for error, names in failures_by_error(table).items():
        console.print(Text(printable("\n".join(["", *(f"Failed: {name}" for name in names)])), style="red"))
        console.print(Text(printable(indent(error, "  "))), soft_wrap=True)
    if unfinished := sum(run.state != "finished" for run in table.runs):
        command = "the same command without --restart" if was_restarted else "the same command again"
        console.print(Text(f"\nTo go on with the {plural(unfinished, 'unfinished run')}, run {command}."))
    else:
        folder = Path(table.folder)
        shown = folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder
        advice = f"To compare the runs' curves, run: trimtab studio --runs {shlex.quote(str(shown))}"
        console.print(Text(printable(advice), style="dim"), soft_wrap=True)


def _show_rows(console: Console, table: SweepTable) -> None:
    """Print a line per setting, without the columns that are empty. Those that do not fit follow in a second table."""
    rows = table.rows
    figures = {
        _one_line(title): [Text(_one_line(cell.text), style=_STYLES[cell.emphasis]) for cell in cells]
        for title, cells in figure_columns(table).items()
    }
    values = {key: [Text(_one_line(row.values.get(key, ""))) for row in rows] for key in rows[0].values}

    def width(columns: Mapping[str, Sequence[Text]]) -> int:
        return sum(2 + max(len(title), *(cell.cell_len for cell in cells)) for title, cells in columns.items())

    def fits(columns: Mapping[str, Sequence[Text]]) -> bool:
        return width(values) + width(columns) - 2 <= console.width

    sources = [title for title in figures if title.endswith(" mean")]
    moved: set[str] = set()
    for titles in (sources, ["Range"], ["Before"]):
        if not fits({title: cells for title, cells in figures.items() if title not in moved}):
            moved.update(titles)
    _show_columns(console, values, {title: cells for title, cells in figures.items() if title not in moved})
    blocks: list[dict[str, Sequence[Text]]] = []
    for title in (title for title in figures if title in moved):
        if not blocks or (fits({title: figures[title]}) and not fits(blocks[-1] | {title: figures[title]})):
            blocks.append({})
        blocks[-1][title] = figures[title]
    for block in blocks:
        console.print()
        _show_columns(console, values, block)


def _show_columns(
    console: Console, values: Mapping[str, Sequence[Text]], figures: Mapping[str, Sequence[Text]]
) -> None:
    """Print one table. The settings' values wrap if the terminal is still too narrow."""
    grid = Table(box=None, pad_edge=False, header_style="dim")
    for key in values:
        grid.add_column(Text(_one_line(key)), overflow="fold")
    for title in figures:
        grid.add_column(
            Text(title), justify="left" if title in ("Metric", "Range", "Verdict") else "right", no_wrap=True
        )
    for cells in zip(*values.values(), *figures.values(), strict=True):
        grid.add_row(*cells)
    for line in console.render_lines(grid, pad=False):
        text = Text.assemble(*((segment.text, segment.style or "") for segment in line))
        text.rstrip()
        console.print(text)


def _one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")
