"""Prints the result of `trimtab compare`: a table of scores, and the rows that each model mended and broke."""

from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from trimtab.commands.eval_results import ChangedRow, ComparedModel
from trimtab.core.records import EvalResult
from trimtab.core.text import excerpt, format_number, plural, printable
from trimtab.evaluation.changed_rows import change_labels
from trimtab.evaluation.format import VERDICT_WORDS, describe_left_out, other_metric_name, score_spec

_VERDICT_STYLES = {"better": "green", "worse": "red"}


def show_compared_models(models: Sequence[ComparedModel], shown_rows: int) -> None:
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 160
    score = models[0].evaluation.score
    rows = plural(len(score.values), "row")
    order = ", where lower is better" if score.is_loss else ""
    console.print(Text(printable(f"\nThe {score.metric} on {rows}{order}, with 95% intervals"), style="bold"))
    _show_scores(console, models)
    for note in _notes(models):
        console.print(Text(printable(note)))
    for name, part in score.by_source.items():
        console.print(Text(f"\nOn the {plural(len(part.values), 'row')} of {name}", style="bold"))
        _show_scores(console, [model.of_source(name) for model in models])
        for model in models:
            own = model.comparison and model.comparison.by_source.get(name)
            if model.comparison and own and own.caveat and own.caveat != model.comparison.caveat:
                console.print(Text(printable(f"There is no verdict on {model.name}: {own.caveat}.")))
    for model in models[1:]:
        if model.comparison and model.comparison.change:
            _show_changed_rows(console, models[0], model, shown_rows)


def _show_scores(console: Console, models: Sequence[ComparedModel]) -> None:
    """Print a table with a line per model. If that is too wide, each model's name gets a line of its own."""
    others = list(dict.fromkeys(name for model in models for name in model.evaluation.score.others))
    titles = (models[0].evaluation.score.metric, "Change", "Verdict", *map(other_metric_name, others))
    header = [Text(printable(title[0].upper() + title[1:]), style="dim") for title in titles]
    rows = [header, *(_cells(model, others) for model in models)]
    for column in zip(*rows, strict=True):
        width = max(cell.cell_len for cell in column)
        for cell in column:
            cell.align("left", width)
    lines = [Text("  ").join(row) for row in rows]
    names = [Text("Model", style="dim"), *(Text(printable(model.name)) for model in models)]
    name_width = max(name.cell_len for name in names)
    is_narrow = name_width + 2 + lines[0].cell_len > console.width
    for number, (name, line) in enumerate(zip(names, lines, strict=True)):
        if not is_narrow:
            name.align("left", name_width)
        elif number:
            name.append("\n")
        line.rstrip()
        console.print(Text.assemble("" if is_narrow and not number else name, "  ", line), soft_wrap=True)


def _cells(model: ComparedModel, others: Sequence[str]) -> list[Text]:
    score, comparison = model.evaluation.score, model.comparison
    change = _with_interval(comparison.change, "+.3f") if comparison and comparison.change else Text()
    verdict = (
        (VERDICT_WORDS[comparison.verdict], _VERDICT_STYLES.get(comparison.verdict or "", ""))
        if comparison
        else ("", "")
    )
    cells = [_with_interval(score, ".3f"), change, Text(verdict[0], style=verdict[1])]
    for name in others:
        mark = "*" if name == "loss" and not model.has_comparable_loss else ""
        cells.append(Text(format_number(score.others[name].mean) + mark if name in score.others else ""))
    return cells


def _with_interval(score: EvalResult, spec: str) -> Text:
    spec = score_spec(score, spec)
    interval = f" ({score.interval[0]:{spec}} to {score.interval[1]:{spec}})" if score.interval else ""
    return Text.assemble(format_number(score.mean, spec), (interval, "dim"))


def _notes(models: Sequence[ComparedModel]) -> list[str]:
    notes = []
    if any("loss" in model.evaluation.score.others and not model.has_comparable_loss for model in models):
        notes.append(
            "* This loss is over other tokens or against another model, so it cannot be compared with the first."
        )
    for model in models:
        evaluation = model.evaluation
        if model.comparison and model.comparison.caveat:
            notes.append(f"There is no verdict on {model.name}: {model.comparison.caveat}.")
        if unscored := evaluation.score.unscored:
            notes.append(f"{model.name} has {plural(unscored, 'unscored completion')}.")
        if left_out := describe_left_out(evaluation.score, evaluation.samples):
            notes.append(f"{model.name}: {left_out}")
        if evaluation.cut_off:
            completions = plural(len(evaluation.samples), "completion")
            notes.append(f"{model.name} reached sampling.max_new_tokens in {evaluation.cut_off:,} of {completions}.")
    return notes


def _show_changed_rows(console: Console, first: ComparedModel, model: ComparedModel, shown_rows: int) -> None:
    labels = change_labels(first.evaluation.score, model.evaluation.score)
    words = ("mended", "broke") if labels[0] == "Mended" else ("did better on", "worse on")
    summary = f"{words[0]} {plural(len(model.mended), 'row')} and {words[1]} {len(model.broken):,}"
    if model.mended or model.broken:
        console.print(Text(printable(f"\nCompared with {first.name}, {model.name} {summary}"), style="bold"))
    for label, style, rows in zip(labels, ("green", "red"), (model.mended, model.broken), strict=True):
        for row in rows[:shown_rows]:
            _show_row(console, Text(f"{label:<7}", style=style), row)
        if shown_rows and len(rows) > shown_rows:
            console.print(Text(f"  and {len(rows) - shown_rows:,} more {label.lower()}; see --rows", style="dim"))


def _show_row(console: Console, label: Text, row: ChangedRow) -> None:
    width = max(40, console.width)
    console.print(Text.assemble("  ", label, " ", excerpt(row.prompt, width - 10)), soft_wrap=True)
    if row.answer is not None:
        console.print(
            Text.assemble((f"{'wanted':>16}{'':8}", "dim"), excerpt(str(row.answer), width - 24)), soft_wrap=True
        )
    sides = ("before", row.score_before, row.completion_before), ("after", row.score_after, row.completion_after)
    for name, value, completion in sides:
        text = excerpt(completion or "", width - 24)
        console.print(Text.assemble((f"{'':10}{name:<6}{value:>6.2f}  ", "dim"), text), soft_wrap=True)
