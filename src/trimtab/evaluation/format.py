"""Held-out scores in words."""

from trimtab.core.records import EvalResult
from trimtab.core.text import format_number, plural
from trimtab.evaluation.comparison import ScoreComparison
from trimtab.evaluation.stats import direction


def name_of(score: EvalResult, metric: str | None = None) -> str:
    """The score's name, or that of another `metric` of its evaluation, with the rows that it is of."""
    metric = metric or score.metric
    return f"Score on training rows: {metric}" if score.on_training_rows else f"Held-out {metric}"


def describe_score(score: EvalResult, spec: str = ".3f") -> str:
    facts = [*_interval(score, spec), plural(score.count, "row"), *_unscored(score)]
    return f"{format_number(score.mean, spec)} ({', '.join(facts)})"


def describe_with_others(score: EvalResult) -> str:
    return describe_score(score) + _others(score)


def describe_briefly(step: int, score: EvalResult) -> str:
    facts = ", ".join([*_interval(score), *_unscored(score)])
    return f"{name_of(score)} at step {step}: {format_number(score.mean)}{facts and f' ({facts})'}{_others(score)}"


def describe_comparison(comparison: ScoreComparison) -> str:
    """The verdict in words, or the reason why there is none."""
    if comparison.verdict and comparison.change:
        return describe_change(comparison.change)
    return f"There is no verdict: {comparison.caveat}."


def describe_change(change: EvalResult) -> str:
    """Put a paired change in words. Only `conclusion` knows whether it may be judged."""
    subject = f"The held-out {change.metric}"
    if change.mean is None:
        return f"{subject} cannot be compared: no row was scored both times."
    if change.mean == 0:
        return f"{subject} did not change."
    size = format(abs(change.mean), ".3f" if abs(change.mean) >= 0.001 else ".1g")
    moved = f"{subject} {'rose' if change.mean > 0 else 'fell'} by {size}"
    if change.interval is None:
        return f"{moved}, but one distinct row cannot tell that from chance."
    return {
        1: f"{moved}: the model got better.",
        0: f"{moved}, which may be chance: the interval of the change includes 0.",
        -1: f"{moved}: the model got worse.",
    }[direction(change)]


def _interval(score: EvalResult, spec: str = ".3f") -> list[str]:
    return [f"95% interval {score.interval[0]:{spec}} to {score.interval[1]:{spec}}"] if score.interval else []


def _unscored(score: EvalResult) -> list[str]:
    return [f"{plural(score.unscored, 'completion')} unscored"] if score.unscored else []


def _others(score: EvalResult) -> str:
    return "".join(f", {name} {format_number(other.mean)}" for name, other in score.others.items())
