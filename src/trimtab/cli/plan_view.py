"""Prints the result of `trimtab plan`: a memory bar for each phase, the chosen settings, and whether they fit."""

import textwrap
from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from trimtab.core.plan import Plan, bytes_by_part
from trimtab.core.settings import BATCH_KEYS, ParallelDims
from trimtab.core.text import format_bytes, format_count, format_seconds, printable
from trimtab.planner.explain import describe_devices, describe_peak, describe_shortfall, describe_ways_to_fit
from trimtab.recipe.schema import Recipe

# Each part has its own shading as well as a color, so that the bars can be read without color.
_CELLS = {
    "weights": ("█", "blue"),
    "gradients": ("▓", "magenta"),
    "optimizer": ("▒", "yellow"),
    "activations": ("▚", "green"),
    "cache": ("▤", "cyan"),
    "overheads": ("░", "bright_black"),
}


def show_plan(plan: Plan, recipe: Recipe) -> None:
    console = Console(highlight=False)
    method = {"lora": "LoRA", "qlora": "QLoRA", "full": "full tuning"}[recipe.tuning.method]
    model = f"{recipe.model} ({format_count(plan.parameters)} parameters), {method}, {plan.dtype}"
    device = f"{describe_devices(plan)}, with {format_bytes(plan.capacity_bytes)}"
    if _layout(plan) and plan.resources["device"] != "cpu":
        device += " each"
    _show_labeled(console, {"Model": model, "Device": device})
    _show_bars(console, plan)
    _show_labeled(console, _summary(plan, recipe))
    if plan.scaling:
        _show_scaling(console, plan)
    for note in plan.notes:
        console.print(Text(printable(note), style="yellow"))
    if plan.fits:
        console.print(Text(f"It fits: {describe_peak(plan)} of {format_bytes(plan.capacity_bytes)}.", "bold green"))
    else:
        console.print(Text(describe_shortfall(plan), style="bold red"))
        console.print(Text("\n".join(describe_ways_to_fit(plan))), soft_wrap=True)


def _summary(plan: Plan, recipe: Recipe) -> dict[str, str]:
    lines, layout = {}, _layout(plan)
    if layout:
        lines["Layout"] = _as_overrides(layout)
    settings = {key: value for key, value in plan.resources.items() if key in BATCH_KEYS}
    lines["Plan" if plan.fits else "Smallest"] = _as_overrides(settings)
    if plan.fits:
        lines["Why"] = "\n".join(plan.reasons)
    if set(plan.process_bytes.values()) != {plan.peak_bytes}:
        sizes = (f"{format_bytes(size)} per {role}" for role, size in plan.process_bytes.items())
        lines["Processes"] = ", and ".join(sizes)
    if plan.offloaded_bytes:
        lines["Offloaded"] = format_bytes(plan.offloaded_bytes) + (" per worker" if "workers" in layout else "")
    if plan.fits:
        step, run = format_seconds(max(1, plan.step_seconds)), format_seconds(plan.run_seconds)
        lines["Time"] = f"Roughly {step} per step and {run} for the run{_time_assumption(recipe)}"
    whole, quantized = format_bytes(plan.serving_bytes["16bit"]), format_bytes(plan.serving_bytes["4bit"])
    lines["Serving"] = f"The trained model needs {whole} for inference, or {quantized} with 4-bit weights"
    return lines


def _time_assumption(recipe: Recipe) -> str:
    if not recipe.algorithm.uses_rollouts:
        return ""
    if recipe.env:
        return (
            ". That is an upper bound, which assumes that every episode reaches env.max_tokens. "
            "It leaves out the time that tools or an agent take."
        )
    return ", if every completion reaches its token limit"


def _layout(plan: Plan) -> dict[str, Any]:
    """Return the layout keys that differ from those of a run on one device."""
    one_device = vars(ParallelDims())
    return {key: value for key, value in plan.resources.items() if key in one_device and value != one_device[key]}


def _show_bars(console: Console, plan: Plan) -> None:
    width = max(20, min(console.width, 100) - 22)
    bytes_per_cell = max(plan.capacity_bytes, plan.peak_bytes) / width
    capacity = round(plan.capacity_bytes / bytes_per_cell)
    fullest = max(plan.phases, key=lambda name: plan.phases[name]["peak_bytes"])
    for name, phase in plan.phases.items():
        sizes = bytes_by_part(phase)
        edges = [round(total / bytes_per_cell) for total in accumulate(sizes.values(), initial=0)]
        cells = []
        for part, (start, end) in zip(sizes, pairwise(edges), strict=True):
            cells += [_CELLS[part]] * (end - start)
        cells += [("·", "bright_black")] * (capacity - len(cells))
        cells += [(" ", "")] * (width - len(cells))
        cells.insert(capacity, ("│", "red" if phase["peak_bytes"] > plan.capacity_bytes else ""))
        style = "bold" if name == fullest else ""
        peak = f" {format_bytes(phase['peak_bytes']):>10}"
        console.print(Text.assemble((f"{name:<10}", style), *cells, (peak, style)))

    console.print(Text(f"\nAt the peak, in the {fullest} phase:"))
    overheads = plan.phases[fullest]["overheads"]
    # No-break spaces keep each overhead on one line. textwrap respects them, and rich does not.
    items = [f"{name} {format_bytes(size)}".replace(" ", "\u00a0") for name, size in overheads.items() if size >= 2**20]
    for part, size in bytes_by_part(plan.phases[fullest]).items():
        if size:
            row = Table.grid(padding=(0, 1))
            row.add_column(no_wrap=True)
            label = Text.assemble("  ", _CELLS[part], f" {part:<12}{format_bytes(size):>10} ")
            detail = textwrap.fill(", ".join(items), max(1, console.width - len(label) - 1))
            row.add_row(label, Text(detail if part == "overheads" else "", "dim"))
            console.print(row)
    console.print()


def _show_scaling(console: Console, plan: Plan) -> None:
    console.print("Minimum memory per GPU, with the smallest batches and no offloading:")
    columns = max(1, (console.width - 10) // 6)
    for start in range(0, len(plan.scaling), columns):
        counts, sizes = Text.assemble(("GPUs      ", "bold")), Text.assemble(("GiB each  ", "bold"))
        for point in plan.scaling[start : start + columns]:
            gib, fits = point["peak_bytes"] / 2**30, point["peak_bytes"] <= plan.capacity_bytes
            counts.append(f"{point['gpus']:6}")
            sizes.append(f"{gib:6.1f}" if gib < 99.95 else f"{gib:6.0f}", "green" if fits else "red")
        console.print(counts, sizes, sep="\n")
    console.print()


def _show_labeled(console: Console, lines: Mapping[str, str]) -> None:
    table = Table.grid(padding=(0, 1))
    table.add_column(width=9, style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for label, text in lines.items():
        table.add_row(label, Text(printable(text)))
    console.print(table)
    console.print()


def _as_overrides(resources: Mapping[str, Any]) -> str:
    def spell(value: Any) -> str:
        return (",".join(value) or "false") if isinstance(value, list) else str(value).lower()

    return "  ".join(f"{key}={spell(value)}" for key, value in resources.items())
