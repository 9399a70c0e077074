"""What `trimtab check` prints."""

import json
from collections.abc import Sequence
from statistics import median

from rich.console import Console
from rich.text import Text

from trimtab.commands.check_report import CheckReport
from trimtab.core.records import Episode
from trimtab.core.text import excerpt, format_number, printable
from trimtab.data.messages import MessageContent, content_parts
from trimtab.recipe.variables import Secrets

_SHOWN = 4
_LONGEST_STRETCH = 2000


def show_findings(findings: CheckReport, secrets: Secrets) -> None:
    console = Console()
    width = max(40, console.width) if console.is_terminal else 160

    def say(text: str, style: str = "") -> None:
        console.print(Text(printable(secrets.hide(text)), style=style), soft_wrap=True)

    has_marks = any(learned for stretches in findings.row.values() for _, learned in stretches)
    say(f"\nA row as the model sees it{', with the «learned tokens» marked' * has_marks}", "bold")
    for name, stretches in findings.row.items():
        if name:
            say(f"{name}:", "dim")
        for line in _marked(stretches, secrets).split():
            console.print(Text("  ") + line, soft_wrap=True)

    say("\nTokens", "bold")
    for name, lengths in findings.lengths.items():
        say(f"  {name:<12} shortest {min(lengths)}, median {median(lengths):.0f}, longest {max(lengths)}")
    if findings.remark:
        say(f"  {findings.remark}")

    for number, group in enumerate(findings.groups, start=1):
        say(f"\nGroup {number}: {findings.measure} {' '.join(format_number(m, '.3g') for _, m in group)}", "bold")
        say(f"  {excerpt(secrets.hide(_question([episode for episode, _ in group])), width - 2)}", "dim")
        for episode, measure in group if len(group) <= _SHOWN else [*group[: _SHOWN // 2], *group[-_SHOWN // 2 :]]:
            say(f"  {format_number(measure, '.2f'):>6}  {excerpt(secrets.hide(_answer(episode)), width - 10)}")

    say("")
    verdicts = [(f"There is something to learn from: {findings.promise}.", "bold green")] if findings.promise else []
    for text, style in verdicts + [(f"Warning: {concern}", "yellow") for concern in findings.concerns]:
        console.print(Text(text, style=style), soft_wrap=not console.is_terminal)


def _question(group: Sequence[Episode]) -> str:
    asked = (e.messages[e.turns[0].message - 1 if e.turns else -2] for e in group if e.turns or not e.error)
    return next((_in_words(message["content"]) for message in asked), f"Task {group[0].task.id}")


def _answer(episode: Episode) -> str:
    """All its turns, with each call in short."""
    if episode.error:
        return f"Failed: {episode.error}"
    said = []
    for message in (episode.messages[turn.message] for turn in episode.turns):
        calls = [call["function"] for call in message.get("tool_calls", ())]
        said += [f"{c['name']}({json.dumps(c['arguments'], ensure_ascii=False)[1:-1]})" for c in calls] or [
            message["content"]
        ]
    return " → ".join(said) or episode.text


def _in_words(content: MessageContent) -> str:
    return " ".join(part.get("text", "[image]") for part in content_parts(content))


def _marked(stretches: Sequence[tuple[str, bool]], secrets: Secrets) -> Text:
    """The marks are characters as well as colour, so that they show in a file too."""
    marked = Text()
    for text, learned in stretches:
        shown, half = secrets.hide(text), _LONGEST_STRETCH // 2
        if len(shown) > 2 * _LONGEST_STRETCH:
            shown = f"{shown[:half]}\n[… {len(shown) - 2 * half:,} more characters …]\n{shown[-half:]}"
        marked.append(f"«{printable(shown)}»" if learned else printable(shown), "green" if learned else None)
    return marked
