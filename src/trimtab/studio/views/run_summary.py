"""A run's summary in a few words."""

from pathlib import PurePath

from trimtab.core.text import format_bytes, format_number
from trimtab.studio.run_reader.overview import SummaryView


def steps(summary: SummaryView) -> str:
    return f"{summary.steps:,} / {summary.total_steps:,}" if summary.total_steps else "–"


def share_done(summary: SummaryView) -> float:
    return summary.steps / summary.total_steps if summary.total_steps else 0


def scores(summary: SummaryView) -> str:
    figures = " → ".join(format_number(s) for s in (summary.eval_before, summary.eval_after) if s is not None)
    return f"{figures} on training rows" if figures and summary.eval_on_training_rows else figures or "–"


def change(summary: SummaryView) -> str:
    if not summary.eval_change or summary.eval_change.score is None:
        return ""
    if summary.eval_caveat:
        return f"{summary.eval_change.score:+.3f} (no verdict)"
    interval = summary.eval_change.interval
    return f"{summary.eval_change.score:+.3f}" + (" (95%: {:+.2f} to {:+.2f})".format(*interval) if interval else "")


def size(count: int | None) -> str:
    return format_bytes(count) if count else "–"


def model(summary: SummaryView) -> str:
    return PurePath(summary.model).name
