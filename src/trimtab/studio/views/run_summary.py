"""A run's summary in a few words."""

from collections.abc import Mapping
from pathlib import PurePath

from trimtab.core.text import format_bytes, format_number
from trimtab.runs.score_records import differences_between_runs
from trimtab.studio.run_reader.overview import Summary


def steps(summary: Summary) -> str:
    return f"{summary.steps:,} / {summary.total_steps:,}" if summary.total_steps else "–"


def share_done(summary: Summary) -> float:
    return summary.steps / summary.total_steps if summary.total_steps else 0


def scores(summary: Summary) -> str:
    figures = " → ".join(format_number(s) for s in (summary.eval_before, summary.eval_after) if s is not None)
    return f"{figures} on training rows" if figures and summary.eval_on_training_rows else figures or "–"


def change(summary: Summary) -> str:
    if not summary.eval_change or summary.eval_change.score is None:
        return ""
    if summary.eval_caveat:
        return f"{summary.eval_change.score:+.3f} (no verdict)"
    interval = summary.eval_change.interval
    return f"{summary.eval_change.score:+.3f}" + (" (95%: {:+.2f} to {:+.2f})".format(*interval) if interval else "")


def not_comparable(summaries: Mapping[str, Summary]) -> list[str]:
    """Say of each run, by name, why its scores cannot be compared with those of the first run that has any."""
    scored = {name: summary for name, summary in summaries.items() if summary.eval_before is not None}
    if len(scored) < 2:
        return []
    recorded = {name: summary.eval_record for name, summary in scored.items() if summary.eval_record}
    unknown = [name for name in scored if name not in recorded]
    reasons = [
        f"The scores of {name} do not record what produced them, so they may not be comparable." for name in unknown
    ]
    names = list(recorded)
    for name in names[1:]:
        is_loss = scored[name].eval_metric == "loss"
        if changed := differences_between_runs(recorded[names[0]], recorded[name], is_loss=is_loss):
            reasons.append(
                f"The scores of {names[0]} and {name} cannot be compared: they differ in {' and '.join(changed)}."
            )
    return reasons


def size(count: int | None) -> str:
    return format_bytes(count) if count else "–"


def model(summary: Summary) -> str:
    return PurePath(summary.model).name
