"""Finds the held-out rows that were mended or broken, for `trimtab compare` and for the studio."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from trimtab.core.records import EvalResult

T = TypeVar("T")

_ROUNDING = 1e-5


@dataclass(frozen=True)
class RowChange:
    """One held-out row's score in two evaluations."""

    row: int
    """The row's position, which is the `group` of its samples."""
    before: float | None
    after: float | None
    direction: int
    """1 if it got better and -1 if it got worse. It is 0 if the change is within rounding, or if a score is missing."""

    def telling_samples(
        self, before: Sequence[T], after: Sequence[T], reward: Callable[[T], float | None]
    ) -> tuple[T | None, T | None]:
        """Of the row's samples in each evaluation, return the best or the worst, whichever shows the change."""
        old, new = (min, max) if self.direction > 0 else (max, min) if self.direction < 0 else (max, max)

        def key(sample: T) -> float:
            return reward(sample) or 0.0

        return old(before, key=key) if before else None, new(after, key=key) if after else None


def row_changes(before: EvalResult, after: EvalResult) -> list[RowChange]:
    """Return every row, starting with the largest change. Those that did not change come last, in their own order."""
    changes = []
    for row, (old, new) in enumerate(zip(before.values, after.values, strict=True)):
        if old is None or new is None or abs(new - old) <= _ROUNDING * max(abs(old), abs(new)):
            changes.append((0.0, RowChange(row, old, new, 0)))
        else:
            is_better = new < old if after.is_loss else new > old
            changes.append((abs(new - old), RowChange(row, old, new, 1 if is_better else -1)))
    return [change for _, change in sorted(changes, key=lambda pair: -pair[0])]


def change_labels(before: EvalResult, after: EvalResult) -> tuple[str, str]:
    """Return the words for a row that got better and for one that got worse. Only a pass or a fail can be mended."""
    return ("Mended", "Broken") if {*before.values, *after.values} <= {0.0, 1.0, None} else ("Better", "Worse")
