"""Reads a run's state and summary for display. A damaged folder gives a message, not an exception."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from trimtab.core.errors import InputError
from trimtab.evaluation.comparison import ScoreVerdict
from trimtab.runs.eval_log import differences_between_runs
from trimtab.runs.folder import ALLOWED_IN_NEW_FOLDER, RunFolder
from trimtab.runs.formats import current_format
from trimtab.runs.lock import LockHolder, find_lock_holder

_MISSING = "There is no such run. It has not started yet, or its folder has been moved or deleted."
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
    eval_verdict: ScoreVerdict | None = None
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


@dataclass(frozen=True)
class RunOverview:
    """A run's state and summary, the process that is running it, and what is wrong with its folder."""

    state: str
    """The summary's status, or else one of the states that docs/studio.md lists."""
    summary: SummaryView = SummaryView()  # noqa: RUF009 (it is frozen)
    holder: LockHolder | None = None
    problem: str | None = None
    """Why there is no summary to show."""
    failed_start: str | None = None
    """Why the studio's latest attempt to continue this run failed. That attempt has changed nothing."""
    is_from_backup: bool = False
    """Whether `summary.json` is lost, so that the summary is its backup copy, as in the terminal."""

    @property
    def is_live(self) -> bool:
        return self.state in ("starting", "running", "stopping", "exiting")

    @property
    def never_began(self) -> bool:
        """Whether the run was stopped, or failed, before it wrote anything."""
        return self.state in ("not started", "failed") and not self.summary.status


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
        if not os.path.lexists(folder):
            return RunOverview("missing", problem=_MISSING)
        if _is_unwritten(folder):
            return RunOverview("not started", problem="Stopped before it began.")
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
        return _overview_of(summary, holder)
    with suppress(InputError, OSError, ValueError, RecursionError):
        if (recovered := RunFolder.open(folder)).summary_problem and recovered.summary.get("status"):
            return replace(_overview_of(SummaryView.model_validate(recovered.summary), holder), is_from_backup=True)
    return RunOverview("unreadable", holder=holder, problem=f"{problem}. Restore it, or remove the run's folder.")


def _overview_of(summary: SummaryView, holder: LockHolder | None) -> RunOverview:
    if summary.status == "running":
        return RunOverview("running" if holder else "killed", summary, holder)
    return RunOverview("exiting" if holder else summary.status, summary, holder)  # It cannot resume until then.


def _is_unwritten(folder: Path) -> bool:
    """Whether a folder has at most the lock that a run takes before it loads its model."""
    try:
        return {path.name for path in folder.iterdir()} <= ALLOWED_IN_NEW_FOLDER
    except OSError:
        return False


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
