"""Comparing scores. Every verdict, and the choice of the best step, comes from here.

Two scores are compared only if they cover the same unseen rows, under the same reward code and settings. Completions
that were left unscored count against a verdict: it stands only if it would whatever they had scored.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from trimtab.core.records import EvalResult
from trimtab.core.text import plural
from trimtab.evaluation.stats import direction, paired_change, summarize
from trimtab.runs.eval_log import differences_within_run

Verdict = Literal["better", "worse", "inconclusive"]
_VERDICTS: dict[int, Verdict] = {1: "better", -1: "worse", 0: "inconclusive"}
_FEWEST_INPUTS = 4
"""With fewer, rows that change by the same amount by chance would give an interval of no width."""
_ROUNDING = 1e-6
"""The share of a loss that float32 cannot resolve."""


@dataclass(frozen=True)
class ScoreComparison:
    """The change from one score to another, with either a verdict or the reason why there is none."""

    change: EvalResult | None
    """Over the rows that were scored both times. None if the two scores measure different things."""
    verdict: Verdict | None = None
    caveat: str | None = None


def compare_scores(before: EvalResult, after: EvalResult) -> ScoreComparison:
    """Compare two scores of one run, row by row."""
    if changed := differences_within_run(before.record, after.record):
        return ScoreComparison(None, caveat=f"the two scores differ in {' and '.join(changed)}")
    change = paired_change(before, after)
    if before.on_training_rows or after.on_training_rows:
        advice = "Set data.eval to rows with prompts that are new to it"
        return ScoreComparison(change, caveat=f"the model was trained on these rows. {advice}")
    if change.mean is None:
        return ScoreComparison(change, caveat="no row was scored both times")
    rows = _scored_rows([before, after])
    if any(_has_gaps(score, rows) for score in (before, after)) and _could_be_overturned(before, after, change):
        return ScoreComparison(change, caveat=f"{_gaps(before, after, rows)}, which could overturn it")
    if direction(change) and len({after.units[row] if after.units else row for row in rows}) < _FEWEST_INPUTS:
        return ScoreComparison(change, caveat=f"it takes at least {_FEWEST_INPUTS} held-out rows with different inputs")
    if direction(change) and after.is_loss and abs(change.mean) < _ROUNDING * abs(before.mean or 0.0):
        return ScoreComparison(change, caveat="the change is within rounding error")
    return ScoreComparison(change, _VERDICTS[direction(change)])


def best_step(scores: Mapping[int, EvalResult], among: Iterable[int]) -> int | None:
    """Return the step with the best score, and of equals the earliest. What a score lacks counts at its worst."""
    candidates = {step: scores[step] for step in among if step in scores and scores[step].mean is not None}
    if any(score.unscored or score.count < len(score.values) for score in candidates.values()):
        rows = _scored_rows(candidates.values())
        low, high = _range(candidates.values())
        candidates = {step: _filled(score, rows, high if score.is_loss else low) for step, score in candidates.items()}
    costs = [((score.mean or 0.0) * (1 if score.is_loss else -1), step) for step, score in candidates.items()]
    return min(costs)[1] if costs else None


def _could_be_overturned(before: EvalResult, after: EvalResult, change: EvalResult) -> bool:
    """Whether the verdict changes when the gaps are filled in most against it, or most in its favour."""
    if after.is_loss:  # A loss that is missing was not finite, so nothing bounds it.
        return True
    rows = _scored_rows([before, after])
    low, high = _range([before, after])
    least = paired_change(_filled(before, rows, high), _filled(after, rows, low))
    most = paired_change(_filled(before, rows, low), _filled(after, rows, high))
    return not direction(least) == direction(change) == direction(most)


def _scored_rows(scores: Iterable[EvalResult]) -> set[int]:
    """The rows that should have a value. The others are rows to which the reward never applied."""
    rows: set[int] = set()
    for score in scores:
        rows.update(row for row, value in enumerate(score.values) if value is not None)
        rows.update(row for row, share in enumerate(score.unscored_shares) if share)
    return rows


def _has_gaps(score: EvalResult, rows: set[int]) -> bool:
    return any(score.unscored_shares) or score.count < len(rows)


def _gaps(before: EvalResult, after: EvalResult, rows: set[int]) -> str:
    if before.unscored or after.unscored:
        return f"the evaluations left {before.unscored:,} and {after.unscored:,} completions unscored"
    lacking = sum(before.values[row] is None or after.values[row] is None for row in rows)
    return f"only one of the two evaluations has a value for {plural(lacking, 'row')}"


def _range(scores: Iterable[EvalResult]) -> tuple[float, float]:
    """The range of the values seen, widened to hold 0. Values from 0 to 1 are taken for shares, which can reach 1."""
    seen = [value for score in scores for value in (*score.values, *score.extremes) if value is not None]
    low, high = min(0.0, *seen), max(0.0, *seen)
    return low, max(high, 1.0) if low == 0 else high


def _filled(score: EvalResult, rows: set[int], fill: float) -> EvalResult:
    """The score as it would be if everything that it lacks in `rows` had the value `fill`."""
    shares: Sequence[float] = score.unscored_shares or [0.0] * len(score.values)
    values = [
        None if row not in rows else fill if value is None else value + share * (fill - value)
        for row, (value, share) in enumerate(zip(score.values, shares, strict=True))
    ]
    return summarize(values, score.weights, metric=score.metric, is_loss=score.is_loss, units=score.units)
