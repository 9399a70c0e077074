"""Held-out scores in words."""

from trimtab.core.records import Score
from trimtab.core.text import format_number, plural
from trimtab.rollout.estimates import direction


def describe(score: Score, spec: str = ".3f") -> str:
    return f"{format_number(score.mean, spec)} ({', '.join([*_interval(score, spec), plural(score.count, 'row')])})"


def describe_with_others(score: Score) -> str:
    return describe(score) + _others(score)


def describe_briefly(step: int, score: Score) -> str:
    interval = "".join(f" ({words})" for words in _interval(score))
    return f"Held-out {score.metric} at step {step}: {format_number(score.mean)}{interval}{_others(score)}"


def verdict(change: Score) -> str:
    """Of a paired change."""
    subject = f"The held-out {change.metric}"
    if change.mean is None:
        return f"{subject} cannot be compared: no row was scored both times."
    if change.mean == 0:
        return f"{subject} did not change."
    size = format(abs(change.mean), ".3f" if abs(change.mean) >= 0.001 else ".1g")
    moved = f"{subject} {'rose' if change.mean > 0 else 'fell'} by {size}"
    if change.interval is None:
        return f"{moved}, but one row cannot tell that from chance."
    return {
        1: f"{moved}: the model got better.",
        0: f"{moved}, which may be chance: the interval of the change includes 0.",
        -1: f"{moved}: the model got worse.",
    }[direction(change)]


def _interval(score: Score, spec: str = ".3f") -> list[str]:
    return [f"95% interval {score.interval[0]:{spec}} to {score.interval[1]:{spec}}"] if score.interval else []


def _others(score: Score) -> str:
    return "".join(f", {name} {format_number(other.mean)}" for name, other in score.others.items())
