"""Words held-out scores and their changes for the terminal and the studio."""

import math
from collections.abc import Iterable, Sequence
from itertools import zip_longest

from rich.cells import cell_len, set_cell_size

from trimtab.core.records import EvalResult
from trimtab.core.text import format_number, plural
from trimtab.data.message_formats import is_blank
from trimtab.evaluation.comparison import ScoreComparison
from trimtab.evaluation.samples import SampleLine
from trimtab.evaluation.stats import direction

VERDICT_WORDS = {"better": "better", "worse": "worse", "inconclusive": "may be chance", None: "none"}
_MAX_DECIMALS = 8


def score_label(score: EvalResult, metric: str) -> str:
    """Return the label of one of an evaluation's metrics, such as "Held-out reward"."""
    name = metric if metric == score.metric else other_metric_name(metric)
    return f"The {name} (includes training rows)" if score.on_training_rows else f"Held-out {name}"


def other_metric_name(key: str) -> str:
    """Return the name of one of a score's `others`. DPO's accuracy is not the share of right answers."""
    return "preference accuracy" if key == "accuracy" else key


def describe_left_out(score: EvalResult, samples: Iterable[SampleLine]) -> str | None:
    """Return a sentence on the rows that have no value, or None if all have one."""
    if not (rows := {row for row, value in enumerate(score.values) if value is None}):
        return None
    if score.is_loss:
        return f"This score leaves out {plural(len(rows), 'row')} that had no finite loss."
    lines = list(samples)
    unscored = {row for row, share in enumerate(score.unscored_shares) if share} & rows
    # A reward that was called on a row has an entry in its line, even if it returned None.
    reward = score.metric.removeprefix("reward/").partition("/")[0]
    called = {
        line["group"] for line in lines if any(key.partition("/")[0] == reward for key in line.get("rewards", ()))
    }
    reached = called or {line["group"] for line in lines}
    not_called = rows - reached - unscored if reached else set()
    blank = {line["group"] for line in lines if "answer" in line and is_blank(line["answer"])}
    blank &= rows - unscored - not_called
    causes = {"with a blank answer": blank, "whose scoring failed": unscored}
    causes[f"from sources that {reward if called else 'the reward'} does not score"] = not_called
    causes["for which the reward returned None"] = rows - blank - unscored - not_called
    parts = [f"{plural(len(some), 'row')} {cause}" for cause, some in causes.items() if some]
    return f"This score leaves out {' and '.join(parts)}."


def score_spec(score: EvalResult, spec: str = ".3f") -> str:
    """Return the format for a score and its interval. If all are below 0.01, it has the decimals for two digits."""
    largest = max(abs(value or 0.0) for value in (score.mean, *(score.interval or ())))
    decimals = 1 - math.floor(math.log10(largest)) if 0 < largest < 0.01 else 3
    return spec.replace(".3f", f".{decimals}f") if decimals <= _MAX_DECIMALS else spec


def describe_score(score: EvalResult, spec: str = ".3f", *, with_rows: bool = True) -> str:
    """Return a text such as "0.250 (95% interval 0.160 to 0.368, 64 rows)". `spec` is the format of the numbers."""
    spec = score_spec(score, spec)
    details = []
    if score.interval:
        details.append(f"95% interval {score.interval[0]:{spec}} to {score.interval[1]:{spec}}")
    if with_rows:
        details.append(plural(score.count, "row"))
    if score.unscored:
        details.append(f"{plural(score.unscored, 'completion')} unscored")
    mean = format_number(score.mean, spec)
    return f"{mean} ({', '.join(details)})" if details else mean


def describe_with_others(score: EvalResult, *, with_rows: bool = True) -> str:
    others = [f"{other_metric_name(name)} {format_number(other.mean)}" for name, other in score.others.items()]
    return ", ".join([describe_score(score, with_rows=with_rows), *others])


def describe_source_means(score: EvalResult) -> str:
    """Return a text such as "math 0.250, code 0.500"."""
    return ", ".join(f"{name} {format_number(part.mean)}" for name, part in score.by_source.items())


def source_table(score: EvalResult, comparison: ScoreComparison | None) -> list[str]:
    """Return the lines of a table with each named source's score, and its change if there is a `comparison`."""
    table, notes = source_cells(score, comparison)
    return [*aligned_lines(table), *(f"  {note}" for note in notes)] if score.by_source else []


def source_cells(score: EvalResult, comparison: ScoreComparison | None) -> tuple[list[list[str]], list[str]]:
    """Return the rows of `source_table`, starting with its header, and the notes that go under it."""
    changes = comparison.by_source if comparison else {}
    title = score.metric[0].upper() + score.metric[1:]
    table = [["Source", f"{title} (95% interval)", *(["Change", "Verdict"] if changes else [])]]
    notes = []
    for name, part in score.by_source.items():
        table.append([name, _with_interval(part, ".3f")])
        if (compared := changes.get(name)) and compared.change:
            if compared.change.mean == 0 and compared.change.interval in (None, (0, 0)):
                table[-1] += ["+0.000", "no change"]
            else:
                table[-1] += [_with_interval(compared.change, "+.3f"), VERDICT_WORDS[compared.verdict]]
            if compared.caveat and comparison and compared.caveat != comparison.caveat:
                notes.append(f'There is no verdict on "{name}": {compared.caveat}.')
    return table, notes


def aligned_lines(table: Sequence[Sequence[str]]) -> list[str]:
    """Return a table's rows as indented lines, with each column aligned on the left."""
    widths = [max(map(cell_len, column)) for column in zip_longest(*table, fillvalue="")]
    return ["  " + "  ".join(map(set_cell_size, row, widths)).rstrip() for row in table]


def _with_interval(score: EvalResult, spec: str) -> str:
    spec = score_spec(score, spec)
    interval = f" ({score.interval[0]:{spec}} to {score.interval[1]:{spec}})" if score.interval else ""
    return format_number(score.mean, spec) + interval


def describe_comparison(comparison: ScoreComparison) -> str:
    """Return the verdict as a sentence, or the reason why there is none."""
    if not (comparison.verdict and comparison.change):
        return f"There is no verdict: {comparison.caveat}."
    worse = [f'"{name}"' for name, part in comparison.by_source.items() if part.verdict == "worse"]
    if worse and comparison.verdict != "worse":
        return f"{describe_change(comparison.change)} On {' and '.join(worse)}, the model got worse."
    return describe_change(comparison.change)


def describe_change(change: EvalResult) -> str:
    """Return the sentence for a paired change that `compare_scores` has given a verdict."""
    if not change.mean:
        return f"The held-out {change.metric} did not change."
    size = format(abs(change.mean), score_spec(change) if abs(change.mean) >= 0.001 else ".1g")
    moved = f"The held-out {change.metric} {'rose' if change.mean > 0 else 'fell'} by {size}"
    if change.interval is None:
        return f"{moved}, which may be chance: there is only one distinct held-out row."
    return {
        1: f"{moved}: the model got better.",
        0: f"{moved}, which may be chance: the interval of the change includes 0.",
        -1: f"{moved}: the model got worse.",
    }[direction(change)]
