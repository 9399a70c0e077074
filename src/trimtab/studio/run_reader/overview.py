"""Where a run stands, for one who only looks. Whatever is wrong with its folder becomes a message."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from trimtab.runs.eval_log import differences_between_runs
from trimtab.runs.formats import current_format
from trimtab.runs.lock import LockHolder, find_lock_holder

_LARGEST_SUMMARY = 2**24
Whole = Annotated[int, Field(ge=0, lt=2**63)]


class Change(BaseModel):
    score: float | None = None
    interval: tuple[float, float] | None = None


class SummaryView(BaseModel):
    """What is shown of `summary.json`."""

    model_config = ConfigDict(allow_inf_nan=False, frozen=True)

    status: str = ""
    steps: Whole = 0
    total_steps: Whole | None = None
    model: str = ""
    eval_before: float | None = None
    eval_after: float | None = None
    eval_metric: str | None = None
    eval_change: Change | None = None
    eval_caveat: str | None = None
    eval_record: dict[str, str] | None = None
    eval_on_training_rows: bool = False
    best_step: int | None = None
    predicted_peak_bytes: Whole | None = None
    peak_bytes: Whole | None = None
    warnings: tuple[str, ...] = ()
    error: str | None = None


@dataclass(frozen=True)
class Overview:
    state: str
    """The summary's status, or else `starting`, `killed` or `unreadable`."""
    summary: SummaryView = SummaryView()  # noqa: RUF009 (it is frozen)
    holder: LockHolder | None = None
    problem: str | None = None

    @property
    def is_live(self) -> bool:
        return self.state in ("starting", "running", "stopping")


def overview(folder: Path, expected: LockHolder | None = None) -> Overview:
    """`expected` is a process that may have yet to take the folder."""
    holder = find_lock_holder(folder) or expected  # First: a run that ends writes its summary, and only then lets go.
    try:
        with (folder / "summary.json").open("rb") as file:
            content, written = json.loads(file.read(_LARGEST_SUMMARY)), os.fstat(file.fileno()).st_mtime
        if content["format"] > current_format():
            return Overview("unreadable", problem="This run was written by a newer trimtab. Upgrade, to open it.")
        summary = SummaryView.model_validate(content)
    except FileNotFoundError:
        if holder:
            return Overview("starting", holder=holder)
        problem = "summary.json is missing"
    except OSError as error:
        problem = f"summary.json cannot be read: {error.strerror}"
    except ValidationError as error:
        problem = f"summary.json is damaged at {error.errors()[0]['loc'][0]}"
    except (ValueError, KeyError, TypeError, RecursionError):
        problem = "summary.json is damaged"
    else:
        if holder and written < holder.since:
            return Overview("starting", summary, holder)
        return Overview("killed" if summary.status == "running" and not holder else summary.status, summary, holder)
    return Overview("unreadable", holder=holder, problem=f"{problem}. Restore it, or remove the run's folder.")


def comparison_warnings(summaries: Mapping[str, SummaryView]) -> list[str]:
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
