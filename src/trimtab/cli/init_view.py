"""What `trimtab init` prints."""

import shlex
from collections.abc import Sequence
from importlib.util import find_spec

from rich.console import Console
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from trimtab.commands.init import Draft, Offer
from trimtab.core.plan import Plan
from trimtab.core.text import format_bytes, format_count, format_seconds, plural, printable
from trimtab.planner.explain import describe_shortfall

GOALS = {
    "math": "Reach the row's answer, a number or a formula",
    "exact": "Reply with the row's answer and nothing else",
    "contains": "Include the row's answer in the reply",
    "json": "Reply with JSON: the row's answer, if it has one",
    "regex": "Match a regular expression",
    "length": "Reply at a given length",
    "judge": "Be rated well by a model at an OpenAI-compatible endpoint",
    "function": "Score well by a Python function of your own",
    "sft": "Imitate the rows' answers, or their text",
    "dpo": "Prefer each row's chosen answer to its rejected one",
}
_METHODS = {"lora": "LoRA", "qlora": "QLoRA"}


def show_goals(console: Console, seen: str, default: str) -> None:
    console.print(Text(f"\n{seen} What should the model learn?"))
    table = Table.grid(padding=(0, 2))
    for number, (name, meaning) in enumerate(GOALS.items(), 1):
        table.add_row(_label(number, name, default, 2), meaning, style="bold cyan" if name == default else "")
    console.print(table)


def show_presets(console: Console, offers: Sequence[Offer], default: str) -> None:
    first = offers[0].sized
    console.print(Text(printable(f"\nPredicted for {_device(first.plan)}:")))
    table = Table(box=None, pad_edge=False, padding=(0, 1), header_style="dim")
    table.add_column("    Preset", no_wrap=True)
    table.add_column("Method")
    for heading in ("Tokens", "Batch", "Steps", "Memory", "Steps/hour", "Time"):
        table.add_column(heading, justify="right")
    for number, offer in enumerate(offers, 1):
        size, plan, algorithm = offer.sized.size, offer.sized.plan, offer.sized.job.recipe.algorithm
        batch = f"{size.rows_per_step}×{algorithm.group_size}" if algorithm.uses_rollouts else str(size.rows_per_step)
        pace = (_steps_an_hour(plan), format_seconds(max(1, plan.run_seconds))) if plan.fits else ("no room", "")
        table.add_row(
            *(_label(number, offer.name, default, 1), _METHODS[size.method], f"{size.tokens:,}", batch),
            *(f"{size.steps:,}", format_bytes(plan.peak_bytes), *pace),
            style="bold cyan" if offer.name == default else "" if plan.fits else "dim",
        )
    console.print(table)


def show_review(console: Console, draft: Draft, offer: Offer) -> None:
    size, plan, goal = offer.sized.size, offer.sized.plan, draft.goal
    recipe, rows = offer.sized.job.recipe, offer.sized.job.row_stats
    arguments = "".join(f", {key} {value}" for key, value in goal.args.items())
    each = f" × {recipe.algorithm.group_size} completions" if goal.reward else ""
    lines = {
        "Model": f"{draft.model} ({format_count(plan.parameters)} parameters)",
        "Data": f"{draft.data}: {rows.train:,} to train on, {rows.held_out:,} held out",
        "Goal": goal.algorithm.upper() + (f" with the reward {goal.reward}{arguments}" if goal.reward else ""),
        "Tuning": f"{_METHODS[size.method]} of rank {recipe.tuning.rank}, learning rate {recipe.optimizer.lr:g}",
        "Steps": f"{size.steps:,}, each of {plural(size.rows_per_step, 'row')}{each} of up to {size.tokens:,} tokens",
        "Memory": f"{'Roughly ' * plan.rough}{format_bytes(plan.peak_bytes)} on {_device(plan)}",
        "Time": f"Roughly {format_seconds(max(1, plan.run_seconds))}, at {_steps_an_hour(plan)} steps an hour",
    }
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for label, text in lines.items():
        table.add_row(label, Text(printable(text)))
    console.print()
    console.print(Panel(table, title=f"Review: {offer.name}", title_align="left", width=min(console.width, 100)))
    for note in [*plan.notes, *_warnings(draft, offer)]:
        console.print(Text(printable(note), "yellow"))


def show_next(console: Console, draft: Draft, offer: Offer, machine: str | None) -> None:
    name = str(draft.file)
    file = shlex.quote(f"./{name}" if name == "demo" or name.startswith("-") else name)
    elsewhere = f" --machine {shlex.quote(machine)}" if machine else ""
    commands = [f"trimtab plan {file}{elsewhere}", f"trimtab check {file}", f"trimtab train {file}"]
    if offer.sized.size.method == "qlora" and not find_spec("bitsandbytes"):
        commands.insert(0, "pip install bitsandbytes")
    console.print(Text(printable(f"\nWrote {name}. Next, see the plan, try a dry run, and train:")), soft_wrap=True)
    for command in commands:
        console.print(Text(printable(f"  {command}"), "bold"), soft_wrap=True)


def refusal(smallest: Offer, plan: Plan, *, only: bool) -> str:
    """`only` says that the user asked for this preset, so that no other was tried."""
    subject = f"The {smallest.name} preset does not fit" if only else "No preset fits"
    lines = [
        f"{subject} on {_device(plan)}. Nothing was written.",
        f"LoRA and QLoRA were tried, down to {smallest.sized.size.tokens:,} tokens. With LoRA at that length:",
        describe_shortfall(plan)[0],
    ]
    if not plan.suggestions:
        return "\n".join([*lines, *describe_shortfall(plan)[1:]])
    lines.append("A recipe of that length would fit with any one of these lines as overrides:")
    return "\n".join(lines + [f"  {' '.join(suggestion['overrides'])}" for suggestion in plan.suggestions])


def _warnings(draft: Draft, offer: Offer) -> list[str]:
    found = []
    if offer.too_long:
        found.append(f"{plural(offer.too_long, 'row')} will be dropped as too long.")
    if not offer.sized.job.row_stats.held_out:
        found.append("One row is too few to hold any out, so the run will report no score.")
    if not draft.files.has_tokenizer or not (draft.files.commit or draft.files.weight_files()):
        found.append("To train, the model's folder needs its weights and its tokenizer.")
    return found


def _label(number: int, name: str, default: str, digits: int) -> str:
    return f"{'>' if name == default else ' '} {number:>{digits}} {name}"


def _device(plan: Plan) -> str:
    return f"{plan.device_name}, with {format_bytes(plan.capacity_bytes)}"


def _steps_an_hour(plan: Plan) -> str:
    rate = float(f"{3600 / plan.step_seconds:.2g}")
    return f"{rate:,.0f}" if rate >= 10 else f"{rate:g}"
