"""Words a run's latest held-out score for the pages, with the functions that compare and word it for the terminal."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from trimtab.core.records import EvalResult
from trimtab.core.text import format_number
from trimtab.evaluation.comparison import ScoreComparison, compare_scores
from trimtab.evaluation.format import (
    VERDICT_WORDS,
    describe_comparison,
    describe_score,
    score_label,
    score_spec,
    source_cells,
)
from trimtab.runs.eval_log import parse_eval_line
from trimtab.studio.run_reader.overview import SummaryView
from trimtab.studio.run_reader.tail import EvalsTail

_TONES = {"better": "good"}


@dataclass(frozen=True, kw_only=True)
class ScoreView:
    """A run's latest held-out score and its change since step 0, as text."""

    label: str
    """What the score measures, such as "Held-out loss"."""
    direction: str
    """Whether "lower is better" or "higher is better"."""
    step: int
    means: str
    """The score of step 0 and the latest, such as "0.715 → 0.308"."""
    change: str
    """The paired change with its interval, or "" if there is none."""
    verdict: str
    conclusion: str
    """The verdict as a sentence."""
    tone: str
    """The tone of the notice that shows the conclusion."""
    table: Sequence[Sequence[str]]
    """Each metric of the evaluation at step 0 and at the latest step, under a header."""
    sources: Sequence[Sequence[str]]
    """Each named source's score, change and verdict, under a header. It is empty if no source has a name."""
    notes: Sequence[str]

    @property
    def when(self) -> str:
        return f"at step {self.step:,}" if self.step else "at step 0, before training"

    @property
    def caption(self) -> str:
        return f"{self.label} {self.when} ({self.direction})"


def read_scores(evals: EvalsTail) -> ScoreView | None:
    """Return the latest evaluation, or None if there is none or its line is damaged."""
    first, latest = evals.first_and_latest()
    if not latest:
        return None
    try:
        after = _parse(latest)
        before = _parse(first) if first and latest["step"] else None
        comparison = compare_scores(before, after) if before and before.values and after.values else None
        return _view(latest["step"], before, after, comparison)
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError):
        return None


def summary_scores(summary: SummaryView) -> ScoreView | None:
    """Return the scores of a run whose `evals.jsonl` is damaged. The summary has only the first and the final one."""
    metric = summary.eval_metric or "score"
    is_loss = metric in ("loss", "teacher_kl")
    before = EvalResult(summary.eval_before, None, 0, metric, is_loss, on_training_rows=summary.eval_on_training_rows)
    after = replace(before, mean=summary.eval_after)
    if after.mean is None:
        return None if before.mean is None else _view(0, None, before, None)
    stored = summary.eval_change
    change = EvalResult(stored.score, stored.interval, 0, metric, is_loss) if stored else None
    return _view(summary.steps, before, after, ScoreComparison(change, summary.eval_verdict, summary.eval_caveat))


def _parse(line: Mapping[str, Any]) -> EvalResult:
    return parse_eval_line({"metric": "score", "lower_is_better": False, "interval": None, "count": 0, **line})


def _view(step: int, before: EvalResult | None, after: EvalResult, comparison: ScoreComparison | None) -> ScoreView:
    direction = f"{'lower' if after.is_loss else 'higher'} is better"
    shown = {0: before, step: after} if before else {step: after}
    table = [["Metric", *(f"Step {number:,}" for number in shown)]]
    for metric in (after.metric, *after.others):
        parts = [score if metric == score.metric else score.others.get(metric) for score in shown.values()]
        cells = [describe_score(part, with_rows=part.count > 0) if part else "–" for part in parts]
        label = score_label(after, metric)
        table.append([f"{label} ({direction})" if metric == after.metric else label, *cells])
    sources, notes = source_cells(after, comparison)
    comparison = comparison or ScoreComparison(None)
    verdicts = [part.verdict for part in (comparison, *comparison.by_source.values())]
    return ScoreView(
        label=score_label(after, after.metric),
        direction=direction,
        step=step,
        means=" → ".join(format_number(score.mean, score_spec(score)) for score in shown.values()),
        change=describe_score(comparison.change, "+.3f", with_rows=False) if comparison.change else "",
        verdict=VERDICT_WORDS[comparison.verdict] if comparison.verdict else "no verdict",
        conclusion=describe_comparison(comparison) if comparison.verdict or comparison.caveat else "",
        tone="warning" if comparison.caveat or "worse" in verdicts else _TONES.get(comparison.verdict or "", "info"),
        table=table,
        sources=[[*row, *[""] * (len(sources[0]) - len(row))] for row in sources] if after.by_source else [],
        notes=notes,
    )
