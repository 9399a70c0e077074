"""Shows `trimtab doctor` in the terminal: the checkup, the live table of `--watch`, and the prompt of `--free`."""

import json
import re
import sys
from collections.abc import Iterable, Sequence
from contextlib import nullcontext, suppress
from time import sleep, strftime

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.segment import Segment, Segments
from rich.table import Table
from rich.text import Text

from trimtab.commands.doctor import free_device, run_checkup, run_full_checkup
from trimtab.core.errors import DoesNotFitError, InputError
from trimtab.core.fast_paths import PathResult
from trimtab.core.text import excerpt, printable
from trimtab.doctor.checkup import Checkup
from trimtab.doctor.description import (
    checkup_rows,
    describe_path_result,
    describe_stop_candidate,
    describe_verdict,
    host_rows,
    other_notes,
)
from trimtab.doctor.freeing import StopCandidate
from trimtab.doctor.problems import MachineProblem, describe_gpu_process
from trimtab.hardware.detection import detect
from trimtab.hardware.machine import Device
from trimtab.hardware.parsing import GIB

_HEALTH_STYLES = {"ok": "green", "busy": "yellow", "failed": "red"}
_PATH_STYLES = {"passed": "green", "failed": "red", "does not apply": "dim"}
_WATCH_SECONDS = 1.0


def show_checkup(machine_spec: str | None, *, full: bool, as_json: bool) -> None:
    console = _console()
    shows_spinner = console.is_terminal and machine_spec is None and not as_json
    with console.status("Testing the hardware", spinner_style="cyan") if shows_spinner else nullcontext():
        checkup = run_full_checkup() if full else run_checkup(machine_spec)
    if as_json:
        print(json.dumps(checkup.as_json(), indent=2))
    else:
        print_checkup(console, checkup)
    if checkup.healthy is False:
        sys.exit(DoesNotFitError.exit_status)


def _console() -> Console:
    return Console(width=None if sys.stdout.isatty() else 120, highlight=False)


def print_checkup(console: Console, checkup: Checkup) -> None:
    machine = checkup.machine
    _print(console, _labeled(checkup_rows(checkup)))
    if machine.devices:
        _print(console, Group("", _device_table(checkup)))
    if notes := other_notes(checkup):
        _print(console, Group("", *(_plain(note, "dim") for note in notes)))
    if checkup.paths:
        _print(console, Group("", _path_table(checkup.paths)))
    if checkup.problems:
        console.print()
    for problem in checkup.problems:
        _print_problem(console, problem)
    console.print()
    console.print(_verdict(checkup))


def watch_readings() -> None:
    """Show the readings every second until Ctrl-C. If the output is not a terminal, one table follows another."""
    console = _console()
    with suppress(KeyboardInterrupt), Live(console=console, auto_refresh=False) as live:
        while True:
            frame = _watch_frame(Checkup(detect()))
            if console.is_interactive:
                live.update(frame, refresh=True)
            else:
                _print(console, frame)
            sleep(_WATCH_SECONDS)


def _watch_frame(checkup: Checkup) -> Group:
    machine = checkup.machine
    parts: list[RenderableType] = [_labeled(host_rows(machine.host))]
    if machine.devices:
        parts += ["", _device_table(checkup)]
    held = [
        (f"GPU {gpu.index}", ", ".join(map(describe_gpu_process, gpu.holders)))
        for gpu in machine.devices
        if gpu.holders
    ]
    if held:
        parts += ["", _labeled(held)]
    footer = (*machine.notes, f"{strftime('%H:%M:%S')}  Ctrl-C to stop")
    return Group(*parts, "", *(_plain(line, "dim") for line in footer))


def _print(console: Console, renderable: RenderableType) -> None:
    """Print without the spaces that tables put at the ends of lines, which would wrap when pasted into a report."""
    for line in console.render_lines(renderable, pad=False):
        while line and not line[-1].text.strip():
            line.pop()
        trimmed = [*line[:-1], *(Segment(last.text.rstrip(), last.style) for last in line[-1:])]
        console.print(Segments([*trimmed, Segment.line()]))


def _plain(text: str, style: str = "") -> Text:
    return Text(printable(text), style=style)


def _labeled(rows: Iterable[tuple[str, str]]) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", min_width=8, no_wrap=True)
    table.add_column(overflow="fold")
    for label, text in rows:
        if text:
            table.add_row(label, _plain(text))
    return table


def _device_table(checkup: Checkup) -> Table:
    gpus = checkup.machine.devices
    rows = [_cells(gpu, checkup) for gpu in gpus]
    if all(gpu.position == gpu.index for gpu in gpus):
        rows = [row | {"As": ""} for row in rows]
    titles = [title for title in rows[0] if any(row[title] for row in rows)]
    table = Table(box=None, padding=(0, 1), pad_edge=False, header_style="bold")
    for title in titles:
        is_text = title in ("Name", "As", "Health")  # On a narrow screen, only the name may be shortened.
        table.add_column(title, justify="left" if is_text else "right", no_wrap=title != "Name")
    for gpu, row in zip(gpus, rows, strict=True):
        parts = [{"Name": f"  {_mig_profile(part)}", "Used, GiB": _memory(part)} for part in gpu.mig_instances or ()]
        for cells in (row, *parts):
            table.add_row(*(_cell(title, cells.get(title, "")) for title in titles))
    return table


def _path_table(results: Iterable[PathResult]) -> Table:
    table = Table(box=None, padding=(0, 1), pad_edge=False, header_style="bold")
    for title in ("Device", "Accelerated path", "Result"):
        table.add_column(title, no_wrap=True)
    table.add_column(overflow="fold")
    for result in results:
        detail = describe_path_result(result)
        style = _PATH_STYLES[result.status]
        detail_style = style if result.reason else ""
        table.add_row(result.device, result.path, Text(result.status, style), _plain(detail, detail_style))
    return table


def _cell(title: str, text: str) -> Text:
    style = _HEALTH_STYLES.get(text, "") if title == "Health" else ""
    return Text(excerpt(text, 60), style=style, no_wrap=True, overflow="ellipsis")


def _cells(gpu: Device, checkup: Checkup) -> dict[str, str]:
    def figure(value: float | None, unit: str = "") -> str:
        return "" if value is None else f"{value:.0f}{unit}"

    has_power = gpu.power_watts is not None or gpu.power_limit_watts is not None
    return {
        "GPU": str(gpu.index),
        "As": "" if gpu.position is None else f"{gpu.torch_type}:{gpu.position}",
        "Name": re.sub(r"^(NVIDIA|AMD|Intel(\(R\))?) (GeForce |Data Center GPU )?", "", gpu.name or ""),
        "Used, GiB": _memory(gpu),
        "Load": figure(gpu.load_percent, "%"),
        "°C": figure(gpu.temperature_celsius),
        "Watts": f"{figure(gpu.power_watts) or '?'}/{figure(gpu.power_limit_watts) or '?'}" if has_power else "",
        "NUMA": figure(gpu.numa_node) if len({other.numa_node for other in checkup.machine.devices}) > 1 else "",
        "Health": checkup.health_of(gpu) or "",
    }


def _memory(gpu: Device) -> str:
    return "/".join("?" if size is None else f"{size / GIB:.1f}" for size in (gpu.used_bytes, gpu.memory_bytes))


def _mig_profile(part: Device) -> str:
    return f"MIG{(part.name or '').partition('MIG')[2]}"


def _print_problem(console: Console, problem: MachineProblem) -> None:
    table = Table.grid(padding=(0, 1))
    table.add_row(Text("✗", "bold red") if problem.fatal else Text("!", "bold yellow"), _plain(problem.text, "bold"))
    table.add_row("", _plain(problem.remedy))
    _print(console, table)
    if problem.command:  # The terminal wraps it, so that it can be copied as one line.
        console.print(_plain(f"    {problem.command}", "cyan"), soft_wrap=True)


def _verdict(checkup: Checkup) -> Text:
    return Text(describe_verdict(checkup), {None: "dim", True: "bold green", False: "bold red"}[checkup.healthy])


def free_and_report(index: int, *, ask: bool) -> None:
    """List the processes on a GPU, ask whether to stop the user's own, and say what became of each."""

    def confirm(candidates: Sequence[StopCandidate]) -> bool:
        print(f"GPU {index} is held by:" if candidates else f"No process is known to hold GPU {index}.")
        for candidate in candidates:
            print(printable(f"  {describe_stop_candidate(candidate)}"))
        own = sum(candidate.process is not None for candidate in candidates)
        agreed = own > 0 and (not ask or _ask(own))
        if candidates and not agreed:
            print("Nothing was stopped.")
        return agreed

    results = free_device(index, confirm)
    for result in results:
        print(printable(f"{describe_gpu_process(result.holder)}: {result.text}."))
    if not all(result.gone for result in results):
        raise DoesNotFitError(f"GPU {index} is still held.")


def _ask(count: int) -> bool:
    try:
        answer = input(f"Stop your {'process' if count == 1 else f'{count} processes'}? Unsaved work is lost. [y/N] ")
    except EOFError:
        print()
        remedy = "Add --yes to skip the question."
        raise InputError("--free got no answer, so nothing was stopped.", remedy=remedy) from None
    return answer.strip().lower() in ("y", "yes")
