"""Reads a run's state and summary for display. A damaged folder gives a message, not an exception."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from trimtab.core.text import format_number
from trimtab.runs.eval_log import differences_between_runs
from trimtab.runs.formats import current_format
from trimtab.runs.lock import LockHolder, find_lock_holder

_MAX_SUMMARY_BYTES = 2**24
_Count = Annotated[int, Field(ge=0, lt=2**63)]


class _ScoreChange(BaseModel):
    score: float | None = None
    interval: tuple[float, float] | None = None


class SummaryView(BaseModel):
    """The keys of `summary.json` that the studio shows, validated so that a damaged file cannot break a page."""

    model_config = ConfigDict(allow_inf_nan=False, frozen=True)

    status: str = ""
    steps: _Count = 0
    total_steps: _Count | None = None
    model: str = ""
    eval_before: float | None = None
    eval_after: float | None = None
    eval_metric: str | None = None
    eval_change: _ScoreChange | None = None
    eval_caveat: str | None = None
    eval_record: dict[str, str] | None = None
    eval_on_training_rows: bool = False
    best_step: int | None = None
    predicted_peak_bytes: _Count | None = None
    peak_bytes: _Count | None = None
    warnings: tuple[str, ...] = ()
    error: str | None = None
    stopped_early: str | None = None

    @property
    def model_name(self) -> str:
        return PurePath(self.model).name

    @property
    def fraction_done(self) -> float:
        if self.stopped_early:
            return 1
        return self.steps / self.total_steps if self.total_steps else 0

    def format_steps(self) -> str:
        if self.stopped_early:
            return f"{self.steps:,} (stopped early)"
        return f"{self.steps:,} / {self.total_steps:,}" if self.total_steps else "–"

    def format_scores(self) -> str:
        scores = " → ".join(format_number(score) for score in (self.eval_before, self.eval_after) if score is not None)
        return f"{scores} on training rows" if scores and self.eval_on_training_rows else scores or "–"

    def format_change(self) -> str:
        change = self.eval_change
        if not change or change.score is None:
            return ""
        if self.eval_caveat:
            return f"{change.score:+.3f} (no verdict)"
        interval = " (95%: {:+.2f} to {:+.2f})".format(*change.interval) if change.interval else ""
        return f"{change.score:+.3f}{interval}"


@dataclass(frozen=True)
class RunOverview:
    """A run's state and summary, the process that is running it, and what is wrong with its folder."""

    state: str
    """The summary's status, or else `starting`, `killed` or `unreadable`."""
    summary: SummaryView = SummaryView()  # noqa: RUF009 (it is frozen)
    holder: LockHolder | None = None
    problem: str | None = None

    @property
    def is_live(self) -> bool:
        return self.state in ("starting", "running", "stopping")


def read_overview(folder: Path, expected: LockHolder | None = None) -> RunOverview:
    """Read a run folder. `expected` is a process that was started for it, and may not have locked it yet."""
    holder = find_lock_holder(folder) or expected  # Read first: a run writes its last summary before it unlocks.
    try:
        with (folder / "summary.json").open("rb") as file:
            content = json.loads(file.read(_MAX_SUMMARY_BYTES))
            written = os.fstat(file.fileno()).st_mtime
        if content["format"] > current_format():
            return RunOverview("unreadable", problem="This run was written by a newer trimtab. Upgrade to open it.")
        summary = SummaryView.model_validate(content)
    except FileNotFoundError:
        if holder:
            return RunOverview("starting", holder=holder)
        problem = "summary.json is missing"
    except OSError as error:
        problem = f"summary.json cannot be read: {error.strerror}"
    except ValidationError as error:
        problem = f"summary.json is damaged at {error.errors()[0]['loc'][0]}"
    except (ValueError, KeyError, TypeError, RecursionError):
        problem = "summary.json is damaged"
    else:
        if holder and written < holder.since:
            return RunOverview("starting", summary, holder)
        return RunOverview("killed" if summary.status == "running" and not holder else summary.status, summary, holder)
    return RunOverview("unreadable", holder=holder, problem=f"{problem}. Restore it, or remove the run's folder.")


def comparison_warnings(summaries: Mapping[str, SummaryView]) -> list[str]:
    """Return a warning for each run whose scores cannot be compared with those of the first run that has scores."""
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
        if changed := " and ".join(differences_between_runs(recorded[names[0]], recorded[name], is_loss=is_loss)):
            reasons.append(f"The scores of {names[0]} and {name} cannot be compared: they differ in {changed}.")
    return reasons
