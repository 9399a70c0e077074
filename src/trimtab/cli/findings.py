"""What `trimtab check` prints."""

from statistics import median

from rich.console import Console
from rich.text import Text

from trimtab.api.results import Findings
from trimtab.core.records import Episode
from trimtab.core.text import excerpt, format_number, printable
from trimtab.recipe.variables import Secrets

_SHOWN = 4


def show_findings(findings: Findings, secrets: Secrets) -> None:
    console = Console()
    width = max(40, console.width) if console.is_terminal else 160

    def say(text: str, style: str = "") -> None:
        console.print(Text(printable(secrets.hide(text)), style=style), soft_wrap=True)

    say("\nA row as the model sees it", "bold")
    say("\n".join(f"  {line}" for line in findings.rendered_row.rstrip("\n").split("\n")))

    groups = findings.batch.groups
    lengths = [len(episode.completion.ids) for group in groups for episode in group.episodes]
    say("\nTokens", "bold")
    say(f"  Prompts      {_spread(findings.prompt_lengths)}")
    say(f"  Completions  {_spread(lengths)}; {findings.batch.metrics['truncated_share']:.0%} cut off")

    for number, group in enumerate(groups, start=1):
        ranked = sorted(group.episodes, key=_best_first)
        say(f"\nGroup {number}: rewards {' '.join(format_number(episode.reward, '.3g') for episode in ranked)}", "bold")
        question = next(m["content"] for m in reversed(ranked[0].messages[:-1]))
        say(f"  {excerpt(secrets.hide(question), width - 2)}", "dim")
        for episode in ranked if len(ranked) <= _SHOWN else ranked[: _SHOWN // 2] + ranked[-_SHOWN // 2 :]:
            say(f"  {format_number(episode.reward, '.2f'):>6}  {excerpt(secrets.hide(episode.text), width - 10)}")

    say("")
    if findings.groups_with_signal:
        found = f"rewards differ within {findings.groups_with_signal} of {len(groups)} groups"
        say(f"There is something to learn from: {found}.", "bold green")
    for concern in findings.concerns:
        console.print(Text(f"Warning: {concern}", style="yellow"), soft_wrap=not console.is_terminal)


def _best_first(episode: Episode) -> tuple[bool, float]:
    return episode.reward is None, -(episode.reward or 0)


def _spread(lengths: list[int]) -> str:
    return f"shortest {min(lengths)}, median {median(lengths):.0f}, longest {max(lengths)}"
