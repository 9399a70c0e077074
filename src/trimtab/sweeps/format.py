"""Words a sweep's table for the terminal and the studio."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple

from trimtab.core.text import format_number
from trimtab.sweeps.grid import describe_values
from trimtab.sweeps.table import SettingRow, SweepTable

Emphasis = Literal["", "muted", "strong", "good", "warning", "error"]


class SweepCell(NamedTuple):
    """The text of one cell of a sweep's table, and how to show it."""

    text: str
    emphasis: Emphasis = ""


_STANDINGS = {
    "best": SweepCell("best", "good"),
    "top": SweepCell("best mean"),
    "within_noise": SweepCell("within noise"),
    "worse": SweepCell("worse", "error"),
}


def sweep_title(table: SweepTable) -> str:
    order = ", where lower is better" if table.lower_is_better else ""
    return f"The held-out {table.metric or 'score'} after training{order}"


def figure_columns(table: SweepTable) -> dict[str, list[SweepCell]]:
    """Return the columns that follow the varied values, with a cell for each setting. Empty columns are left out."""
    rows = table.rows
    spec = means_spec(rows)
    columns = {
        "Metric": [SweepCell((row.metric or "") if table.metric is None else "") for row in rows],
        "Seeds": [SweepCell(str(row.count)) for row in rows],
        "Before": [_figure(row.before, spec, "muted") for row in rows],
        "Mean": [SweepCell(format_number(row.mean, spec), "strong") for row in rows],
        "Std": [_figure(row.std, spec) for row in rows],
        "Range": [_range(row, spec) for row in rows],
        "Verdict": [_verdict(row) for row in rows],
    }
    for source in dict.fromkeys(name for row in rows for name in row.sources):
        columns[f"{source} mean"] = [_figure(row.sources.get(source), spec) for row in rows]
    return {title: cells for title, cells in columns.items() if any(cell.text for cell in cells)}


def failures_by_error(table: SweepTable) -> dict[str, list[str]]:
    """Return the values of the runs that failed, under each distinct error."""
    failed: dict[str, list[str]] = {}
    for run in table.runs:
        if run.state == "failed":
            failed.setdefault(run.error or "", []).append(describe_values(run.values))
    return failed


def means_spec(rows: Sequence[SettingRow]) -> str:
    """Return the format of the scores. It has more digits if the means would otherwise look equal, or like zero."""
    means = {row.mean for row in rows if row.mean is not None}
    is_enough = (
        digits for digits in (3, 4, 5) if len({round(mean, digits) for mean in means | {0}}) == len(means | {0})
    )
    return f".{next(is_enough, 3)}f"


def _figure(value: float | None, spec: str, emphasis: Emphasis = "") -> SweepCell:
    return SweepCell("" if value is None else format(value, spec), emphasis)


def _range(row: SettingRow, spec: str) -> SweepCell:
    scores = [run.score for run in row.runs if run.score is not None]
    return SweepCell(f"{min(scores):{spec}} to {max(scores):{spec}}" if len(scores) > 1 else "", "muted")


def _verdict(row: SettingRow) -> SweepCell:
    if row.standing:
        return _STANDINGS[row.standing]
    states = Counter(run.state for run in row.runs if run.state != "finished")
    text = ", ".join(f"{count} {state}" for state, count in states.items())
    return SweepCell(text, "error" if "failed" in states else "warning")
