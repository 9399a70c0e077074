"""The Machine page: the result of `trimtab doctor`, and live readings of the devices."""

import asyncio
import json
from collections import defaultdict, deque
from collections.abc import Sequence
from functools import partial

import psutil
from nicegui import ui

from trimtab.core.errors import InputError, TrimtabError
from trimtab.core.text import format_bytes
from trimtab.doctor.checkup import Checkup
from trimtab.doctor.description import (
    checkup_rows,
    describe_path_result,
    describe_stop_candidate,
    describe_verdict,
    other_notes,
)
from trimtab.doctor.freeing import StopCandidate
from trimtab.doctor.problems import describe_gpu_process
from trimtab.hardware.detection import detect
from trimtab.hardware.machine import Device
from trimtab.studio.state import Studio
from trimtab.studio.views.elements import (
    Region,
    box,
    button,
    card,
    confirm,
    format_memory,
    key_values,
    notice,
    pill,
    spinner,
    stat,
    text,
)
from trimtab.studio.views.frame import frame
from trimtab.studio.views.page_words import in_page_words
from trimtab.studio.views.plan_panel import machine_dropdown
from trimtab.studio.worker import TaskWorker

_POLL_SECONDS = 2
_HISTORY_LENGTH = 60
_PATH_TONES = {"passed": "good", "failed": "error"}


class MachinePage:
    """Tests the hardware on the first visit, and then polls its readings. It can also describe another machine."""

    def __init__(self, studio: Studio) -> None:
        self._studio = studio
        self._other: str | None = None  # The machine that is described in place of this one.
        self._checkup: Checkup | None = None
        self._history: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=_HISTORY_LENGTH))
        with frame("Machine") as heading:
            with heading:
                box("grow")
                picker = machine_dropdown(None, self._choose).classes("picker")
                with box("line"):
                    self._controls = [
                        picker,
                        button("Test again", self._test, "health_and_safety"),
                        button("Full test", partial(self._test, full=True), "fact_check"),
                    ]
                    self._download = button("JSON", self._download_json, "download")
            self._health = box("stack")
            self._readings = box("stack loose")
            self._details = Region(_draw_details, "stack loose")
        ui.timer(_POLL_SECONDS, self._read)
        if studio.checkup:
            self._show(studio.checkup)
        else:
            ui.timer(0, self._test, once=True)

    async def _choose(self, machine: str | None) -> None:
        self._other = machine
        self._history.clear()
        self._readings.clear()
        await self._test()
        await self._read()

    async def _test(self, *, full: bool = False) -> None:
        for control in [*self._controls, self._download]:
            control.disable()
        with self._health.clear(), box("notice"):
            spinner("Testing each accelerated path, which takes a minute or more" if full else "Testing the hardware")
        worker = TaskWorker()
        try:
            checkup = await worker.call("check_machine", self._other, full)
            if not self._other:
                self._studio.checkup = checkup
            self._show(checkup)
        except TrimtabError as error:
            self._checkup = None
            self._details.show(None)
            with self._health.clear():
                notice(in_page_words(str(error)))
        finally:
            worker.kill()
        for control in self._controls:
            control.set_enabled(control is self._controls[0] or not self._other)

    def _show(self, checkup: Checkup) -> None:
        self._checkup = checkup
        self._download.enable()
        self._details.show(checkup)
        with self._health.clear():
            notice(describe_verdict(checkup), {None: "info", True: "good", False: "error"}[checkup.healthy])
            for problem in checkup.problems:
                with notice(f"{problem.text}\n{problem.remedy}", "error" if problem.fatal else "warning"):
                    text(problem.command, "code").set_visibility(bool(problem.command))

    def _download_json(self) -> None:
        if self._checkup:
            ui.download.content(json.dumps(self._checkup.as_json(), indent=2) + "\n", "machine.json")

    async def _free(self, index: int) -> None:
        """Ask, and then stop the processes that were listed. One that has come since is left alone."""
        from trimtab.commands.doctor import free_device

        listed: list[StopCandidate] = []

        def only_list(candidates: Sequence[StopCandidate]) -> bool:
            listed.extend(candidates)
            return False

        with self._health:  # The button is redrawn with each reading.
            await asyncio.to_thread(free_device, index, only_list)
            lines = list(map(describe_stop_candidate, listed))
            if not (own := {candidate.process for candidate in listed if candidate.process}):
                raise InputError("\n".join([f"None of the processes on GPU {index} can be stopped from here.", *lines]))
            if not await confirm(f"Stop your processes on GPU {index}?", "Unsaved work is lost.", "Stop", lines):
                return
            results = await asyncio.to_thread(free_device, index, lambda now: {c.process for c in now} - {None} <= own)
            if not results:
                raise InputError(f"The processes on GPU {index} have changed, so nothing was stopped.")
            for result in results:
                notice(f"{describe_gpu_process(result.holder)}: {result.text}.", "good" if result.gone else "error")

    async def _read(self) -> None:
        machine = await asyncio.to_thread(detect)
        host = machine.host
        with self._readings.clear():
            if self._other:
                for device in self._checkup.machine.devices if self._checkup else ():
                    self._draw_device(device)
                return
            for device in machine.devices:
                self._draw_device(device)
            with card("Host", host.processor or ""), box("figures plain"):
                self._draw_gauge("host", "Processor load", psutil.cpu_percent(), 100, "{:.0f}%")
                if host.memory_bytes and host.free_bytes is not None:
                    self._draw_memory("host", host.memory_bytes - host.free_bytes, host.memory_bytes)
                stat("Free disk", format_memory(host.free_disk_bytes), "in the working folder")

    def _draw_device(self, device: Device) -> None:
        is_renumbered = device.position not in (None, device.index)
        seen_as = f"{device.torch_type}:{device.position} in torch" if is_renumbered else ""
        numa = "" if device.numa_node is None else f"NUMA node {device.numa_node}"
        note = ", ".join(filter(None, [seen_as, numa]))
        name = device.uuid or str(device.index)
        is_held = any(part.holders for part in (device, *(device.mig_instances or ())))
        limit = device.power_limit_watts
        with card(f"GPU {device.index}: {device.name or 'unnamed'}", note) as (_, head):
            with head:
                if health := self._checkup and self._checkup.health_of(device):
                    pill(health)
                if is_held and not self._other:
                    button(f"Free GPU {device.index}", partial(self._free, device.index), kind="small danger")
            if self._other:
                stat("Memory", format_memory(device.memory_bytes))
                return
            with box("figures plain"):
                self._draw_memory(name, device.used_bytes, device.memory_bytes)
                self._draw_gauge(name, "Load", device.load_percent, 100, "{:.0f}%")
                self._draw_gauge(name, "Temperature", device.temperature_celsius, 100, "{:.0f} °C")
                power = "{:.0f} W" + (f" of {limit:.0f}" if limit else "")
                self._draw_gauge(name, "Power", device.power_watts, limit, power)
            parts = ", ".join(
                f"{part.name} ({format_memory(part.memory_bytes)})" for part in device.mig_instances or ()
            )
            if parts or device.holders:
                key_values({"Split into": parts, "Used by": ", ".join(map(describe_gpu_process, device.holders))})

    def _draw_memory(self, owner: str, used: int | None, total: int | None) -> None:
        self._draw_gauge(owner, "Memory in use", used, total, f"{format_bytes(used or 0)} of {format_memory(total)}")

    def _draw_gauge(self, owner: str, label: str, value: float | None, maximum: float | None, template: str) -> None:
        with box():
            stat(label, "unknown" if value is None else template.format(value))
            if value is not None and maximum:
                (history := self._history[f"{owner} {label}"]).append(min(1, value / maximum))
                with box("history"):
                    for fraction in history:
                        box().style(f"height: {fraction:.0%}")


def _draw_details(checkup: Checkup | None) -> None:
    if not checkup:
        return
    if checkup.paths:
        with card("Accelerated paths", "each against stock transformers, on random weights"), box("path-results"):
            for result in checkup.paths:
                text(f"{result.device}: {result.path}", "mono")
                with box():
                    text(result.status, f"pill {_PATH_TONES.get(result.status, '')}")
                text(describe_path_result(result), "muted")
    with card("System", "" if checkup.healthy is None else "at the time of the test"):
        with box("facts"):
            for label, fact in checkup_rows(checkup):
                text(label, "muted")
                text(fact)
        for note in other_notes(checkup):
            text(note, "muted")
