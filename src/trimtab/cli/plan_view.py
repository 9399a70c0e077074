"""What `trimtab plan` prints."""

from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from trimtab.core.plan import Plan, bytes_by_part
from trimtab.core.settings import FLAT_KEYS, PARALLEL_KEYS, ParallelDims
from trimtab.core.text import format_bytes, format_count, format_seconds, printable
from trimtab.planner.explain import describe_devices, describe_shortfall
from trimtab.recipe.schema import Recipe

# Each part has its own shading too, so that the bars can be read without colour.
_PARTS = {
    "weights": ("█", "blue"),
    "gradients": ("▓", "magenta"),
    "optimizer": ("▒", "yellow"),
    "activations": ("▚", "green"),
    "cache": ("▤", "cyan"),
    "overheads": ("░", "bright_black"),
}
_LEARNER_AND_SAMPLER_KEYS = FLAT_KEYS - {"device", *PARALLEL_KEYS}


def show_plan(plan: Plan, recipe: Recipe) -> None:
    console = Console(highlight=False)
    method = {"lora": "LoRA", "qlora": "QLoRA", "full": "full tuning"}[recipe.tuning.method]
    model = f"{recipe.model} ({format_count(plan.parameters)} parameters), {method}, {plan.dtype}"
    device = f"{describe_devices(plan)}, with {format_bytes(plan.capacity_bytes)}{' each' * _has_several_gpus(plan)}"
    console.print(_facts({"Model": model, "Device": device}))
    console.print()
    _show_phases(console, plan)
    console.print()
    usual = vars(ParallelDims())
    layout = {key: value for key, value in plan.resources.items() if value != usual.get(key, value)}
    settings = {key: value for key, value in plan.resources.items() if key in _LEARNER_AND_SAMPLER_KEYS}
    processes = (f"{format_bytes(size)} for a {role}" for role, size in plan.process_bytes.items())
    serving = {bits: format_bytes(size) for bits, size in plan.serving_bytes.items()}
    lines = {
        "Layout": _as_keys(layout),
        "Plan" if plan.fits else "Tightest": _as_keys(settings),
        "Why": "\n".join(plan.reasons) if plan.fits else "",
        "Processes": ", and ".join(processes) if set(plan.process_bytes.values()) != {plan.peak_bytes} else "",
        "Offloaded": format_bytes(plan.offloaded_bytes) + " by each worker" * ("workers" in layout)
        if plan.offloaded_bytes
        else "",
        "Time": f"Roughly {format_seconds(max(1, plan.step_seconds))} a step, and {format_seconds(plan.run_seconds)} "
        "for the run, at the longest lengths"
        if plan.fits
        else "",
        "Serving": f"The result needs {serving['16bit']} in 16 bits, or {serving['4bit']} in 4",
    }
    console.print(_facts(lines))
    console.print()
    if plan.scaling:
        _show_scaling(console, plan)
    for note in plan.notes:
        console.print(Text(printable(note), style="yellow"))
    if plan.fits:
        peak = f"{'roughly ' * plan.rough}{format_bytes(plan.peak_bytes)} of {format_bytes(plan.capacity_bytes)}"
        console.print(Text(f"It fits: {peak}.", style="bold green"))
    else:
        first, *rest = describe_shortfall(plan)
        console.print(Text(first, style="bold red"))
        console.print(Text("\n".join(rest)), soft_wrap=True)


def _show_phases(console: Console, plan: Plan) -> None:
    width = max(20, min(console.width, 100) - 22)
    scale = max(plan.capacity_bytes, plan.peak_bytes) / width
    edge = round(plan.capacity_bytes / scale)
    fullest = max(plan.phases, key=lambda name: plan.phases[name]["peak_bytes"])
    for name, phase in plan.phases.items():
        sizes = bytes_by_part(phase)
        ends = [round(total / scale) for total in accumulate(sizes.values(), initial=0)]
        cells = [
            _PARTS[part] for part, (start, end) in zip(sizes, pairwise(ends), strict=True) for _ in range(end - start)
        ]
        cells += [("·", "bright_black")] * (edge - len(cells)) + [(" ", "")] * (width - max(edge, len(cells)))
        cells.insert(edge, ("│", "red" if phase["peak_bytes"] > plan.capacity_bytes else ""))
        style = "bold" if name == fullest else ""
        console.print(
            Text.assemble((f"{name:<10}", style), *cells, (f" {format_bytes(phase['peak_bytes']):>10}", style))
        )
    console.print(Text(f"\nAt the peak, in {fullest}:"))
    for part, size in bytes_by_part(plan.phases[fullest]).items():
        if size:
            row = Table.grid(padding=(0, 1))
            row.add_column(no_wrap=True)
            named = plan.phases[fullest]["overheads"].items() if part == "overheads" else ()
            shown = (f"{name} {format_bytes(each)}" for name, each in named if each >= 2**20)
            detail = ", ".join(line.replace(" ", "\u00a0") for line in shown)
            row.add_row(Text.assemble("  ", _PARTS[part], f" {part:<12}{format_bytes(size):>10} "), Text(detail, "dim"))
            console.print(row)


def _show_scaling(console: Console, plan: Plan) -> None:
    console.print("The least memory a GPU, with the smallest batches and nothing offloaded:")
    across = max(1, (console.width - 10) // 6)
    for start in range(0, len(plan.scaling), across):
        rows = plan.scaling[start : start + across]
        sizes = (
            (
                f"{gib:6.1f}" if (gib := row["peak_bytes"] / 2**30) < 99.95 else f"{gib:6.0f}",
                "green" if row["peak_bytes"] <= plan.capacity_bytes else "red",
            )
            for row in rows
        )
        console.print(Text.assemble(("GPUs      ", "bold"), *(f"{row['gpus']:6}" for row in rows)))
        console.print(Text.assemble(("GiB each  ", "bold"), *sizes))
    console.print()


def _has_several_gpus(plan: Plan) -> bool:
    return (
        plan.resources["device"] != "cpu" and plan.resources["workers"] + plan.resources.get("sampler_devices", 0) > 1
    )


def _facts(lines: Mapping[str, str]) -> Table:
    table = Table.grid(padding=(0, 1))
    table.add_column(width=9, style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for label, text in lines.items():
        if text:
            table.add_row(label, Text(printable(text)))
    return table


def _as_keys(resources: Mapping[str, Any]) -> str:
    return "  ".join(f"{key}={_as_typed(value)}" for key, value in resources.items())


def _as_typed(value: Any) -> str:
    return ",".join(value) or "false" if isinstance(value, list) else str(value).lower()
