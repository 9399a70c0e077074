"""A run's summary in a few words."""

from pathlib import PurePath

from trimtab.core.text import format_bytes, format_number
from trimtab.runs.overview import Summary


def steps(summary: Summary) -> str:
    return f"{summary.steps:,} / {summary.total_steps:,}" if summary.total_steps else "–"


def share_done(summary: Summary) -> float:
    return summary.steps / summary.total_steps if summary.total_steps else 0


def scores(summary: Summary) -> str:
    return " → ".join(format_number(s) for s in (summary.eval_before, summary.eval_after) if s is not None) or "–"


def change(summary: Summary) -> str:
    if not summary.eval_change or summary.eval_change.score is None:
        return ""
    interval = summary.eval_change.interval
    return f"{summary.eval_change.score:+.3f}" + (" (95%: {:+.2f} to {:+.2f})".format(*interval) if interval else "")


def size(count: int | None) -> str:
    return format_bytes(count) if count else "–"


def model(summary: Summary) -> str:
    return PurePath(summary.model).name
