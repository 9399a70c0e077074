"""The presets, the review and the closing advice that `trimtab init` prints."""

import shlex
from collections.abc import Sequence
from importlib.util import find_spec

from rich.console import Console
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from trimtab.commands.init import RecipeBuilder
from trimtab.commands.init_columns import ColumnChoice
from trimtab.commands.init_presets import PresetOffer, describe_capacity
from trimtab.commands.init_review import METHOD_NAMES, review_lines, review_warnings, steps_per_hour
from trimtab.core.text import format_bytes, format_seconds, printable


def describe_columns(columns: ColumnChoice) -> str:
    prompt = " and ".join(f'"{name}"' for name in columns.prompt)
    parts = [f"the prompt is {prompt}" if prompt else "", f'the answer is "{columns.answer}"' if columns.answer else ""]
    return ", and ".join(filter(None, parts))


def show_presets(console: Console, offers: Sequence[PresetOffer], default: str) -> None:
    console.print(Text(printable(f"\nPredicted for {describe_capacity(offers[0].fitted.plan)}:")))
    table = Table(box=None, pad_edge=False, padding=(0, 1), header_style="dim")
    table.add_column("Preset", no_wrap=True)
    table.add_column("Method")
    for heading in ("Tokens", "Batch", "Steps", "Memory", "Steps/hour", "Time"):
        table.add_column(heading, justify="right")
    for offer in offers:
        size, plan, algorithm = offer.fitted.size, offer.fitted.plan, offer.fitted.job.recipe.algorithm
        batch = f"{size.rows_per_step}×{algorithm.group_size}" if algorithm.uses_rollouts else str(size.rows_per_step)
        speed = (steps_per_hour(plan), format_seconds(max(1, plan.run_seconds))) if plan.fits else ("no room", "")
        figures = (f"{size.tokens:,}", batch, f"{size.steps:,}", format_bytes(plan.peak_bytes), *speed)
        style = "bold cyan" if offer.name == default else "" if plan.fits else "dim"
        table.add_row(offer.name, METHOD_NAMES[size.method], *figures, style=style)
    console.print(table)


def show_review(console: Console, builder: RecipeBuilder, offer: PresetOffer) -> None:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for label, text in review_lines(builder, offer).items():
        table.add_row(label, Text(printable(text)))
    console.print()
    console.print(Panel(table, title=f"Review: {offer.name}", title_align="left", width=min(console.width, 100)))
    for note in review_warnings(builder, offer):
        console.print(Text(printable(note), "yellow"))


def show_next_steps(console: Console, builder: RecipeBuilder, offer: PresetOffer, machine: str | None) -> None:
    name = str(builder.file)
    file = shlex.quote(f"./{name}" if name == "demo" or name.startswith("-") else name)
    machine_flag = f" --machine {shlex.quote(machine)}" if machine else ""
    commands = [f"trimtab plan {file}{machine_flag}", f"trimtab check {file}", f"trimtab train {file}"]
    if offer.fitted.size.method == "qlora" and not find_spec("bitsandbytes"):
        commands.insert(0, "pip install bitsandbytes")
    console.print(Text(printable(f"\nWrote {name}. Next, see the plan, try a dry run, and train:")), soft_wrap=True)
    for command in commands:
        console.print(Text(printable(f"  {command}"), "bold"), soft_wrap=True)
