"""Prints the report of `trimtab check`."""

import json
from collections.abc import Sequence
from statistics import median

from rich.console import Console
from rich.text import Text

from trimtab.commands.check_report import CheckReport, RowText, Span
from trimtab.core.records import Episode
from trimtab.core.text import excerpt, format_number, printable
from trimtab.data.messages import shown_text
from trimtab.recipe.variables import Secrets

_SHOWN_AT_EACH_END = 2
_SPAN_EDGE = 1000
"""Of a very long span, only this many characters are shown at each end."""


def show_check_report(report: CheckReport, secrets: Secrets) -> None:
    console = Console()
    width = max(40, console.width) if console.is_terminal else 160

    def show(text: str, style: str = "") -> None:
        console.print(Text(printable(secrets.hide(text)), style=style), soft_wrap=True)

    for source, row in (report.source_rows or {"": report.row}).items():
        show_row(console, row, secrets, source)

    if report.calls:
        show("\nThe agent's calls in that episode", "bold")
    for call in report.calls:
        show(f"  {call}")

    show("\nTokens", "bold")
    for name, lengths in report.lengths.items():
        show(f"  {name:<12} shortest {min(lengths)}, median {median(lengths):.0f}, longest {max(lengths)}")
    if report.lengths_note:
        show(f"  {report.lengths_note}")

    for number, group in enumerate(report.groups, start=1):
        source = f", from {group[0][0].task.source}" if group[0][0].task.source else ""
        show(
            f"\nGroup {number}{source}: {report.score_name} {' '.join(format_number(s, '.3g') for _, s in group)}",
            "bold",
        )
        show(f"  {excerpt(secrets.hide(_question([episode for episode, _ in group])), width - 2)}", "dim")
        best_and_worst = [*group[:_SHOWN_AT_EACH_END], *group[_SHOWN_AT_EACH_END:][-_SHOWN_AT_EACH_END:]]
        for episode, score in best_and_worst:
            show(f"  {format_number(score, '.2f'):>6}  {excerpt(secrets.hide(_answer(episode)), width - 10)}")

    if report.failures:
        show("\nWhy programs failed, and how many", "bold")
    for reason, count in report.failures:
        show(f"  {count:>6}  {excerpt(secrets.hide(reason), width - 10)}")

    if report.answers:
        show("\nThe starting model's answers to held-out rows, with their rewards", "bold")
    for episode in report.answers:
        source = f"{episode.task.source}: " if episode.task.source else ""
        show(f"  {excerpt(source + secrets.hide(_question([episode])), width - 2)}", "dim")
        show(f"  {'wanted':>6}  {excerpt(secrets.hide(str(episode.task.roles['answer'])), width - 10)}")
        show(f"  {format_number(episode.reward, '.2f'):>6}  {excerpt(secrets.hide(episode.text), width - 10)}")

    show("")
    verdicts = [(f"There is something to learn from: {report.signal}.", "bold green")] if report.signal else []
    for text, style in verdicts + [(f"Warning: {warning}", "yellow") for warning in report.warnings]:
        console.print(Text(printable(secrets.hide(text)), style=style), soft_wrap=not console.is_terminal)


def show_row(console: Console, row: RowText, secrets: Secrets, source: str = "") -> None:
    has_marks = any(learned for spans in row.values() for _, learned in spans)
    of_source = printable(secrets.hide(f' of "{source}"')) if source else ""
    title = f"\nA row{of_source} as the model sees it" + (", with the «learned tokens» marked" if has_marks else "")
    console.print(Text(title, style="bold"), soft_wrap=True)
    for name, spans in row.items():
        if name:
            console.print(Text(f"{name}:", style="dim"))
        for line in _mark_learned(spans, secrets).split():
            console.print(Text("  ") + line, soft_wrap=True)


def _question(group: Sequence[Episode]) -> str:
    messages = (e.messages[e.turns[0].message - 1 if e.turns else -2] for e in group if e.turns or not e.error)
    return next((shown_text(message["content"]) for message in messages), f"Task {group[0].task.id}")


def _answer(episode: Episode) -> str:
    """Summarize all of the model's turns on one line, with each tool call as `name(arguments)`."""
    if episode.error:
        return f"Failed: {episode.error}"
    pieces = []
    for message in (episode.messages[turn.message] for turn in episode.turns):
        functions = [call["function"] for call in message.get("tool_calls", ())]
        calls = [f"{f['name']}({json.dumps(f['arguments'], ensure_ascii=False)[1:-1]})" for f in functions]
        pieces += calls or [message["content"]]
    return " → ".join(pieces) or episode.text


def _mark_learned(spans: Sequence[Span], secrets: Secrets) -> Text:
    """Mark learned spans with guillemets as well as color, so that the marks survive in a file."""
    marked = Text()
    for text, learned in spans:
        shown = secrets.hide(text)
        if len(shown) > 4 * _SPAN_EDGE:
            omitted = len(shown) - 2 * _SPAN_EDGE
            shown = f"{shown[:_SPAN_EDGE]}\n[… {omitted:,} more characters …]\n{shown[-_SPAN_EDGE:]}"
        marked.append(f"«{printable(shown)}»" if learned else printable(shown), "green" if learned else None)
    return marked
