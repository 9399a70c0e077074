"""The Machine page: the result of `trimtab doctor`, and live readings of the devices."""

import asyncio
from collections import defaultdict, deque

import psutil
from nicegui import ui

from trimtab.core.errors import TrimtabError
from trimtab.core.text import format_bytes, plural
from trimtab.doctor.checkup import Checkup
from trimtab.doctor.problems import describe_gpu_process
from trimtab.hardware.detection import detect
from trimtab.hardware.machine import Device, Machine
from trimtab.studio.state import Studio
from trimtab.studio.views.elements import (
    Region,
    box,
    button,
    card,
    format_memory,
    key_values,
    notice,
    pill,
    spinner,
    stat,
    text,
)
from trimtab.studio.views.frame import frame
from trimtab.studio.worker import TaskWorker

_POLL_SECONDS = 2
_HISTORY_LENGTH = 60
_VERSION_LABELS = {"python": "Python", "cuda": "CUDA", "cudnn": "cuDNN", "rocm": "ROCm", "driver_cuda": "Newest CUDA"}


class MachinePage:
    """Tests the hardware on the first visit, and then polls its readings."""

    def __init__(self, studio: Studio) -> None:
        self._studio = studio
        self._history: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=_HISTORY_LENGTH))
        with frame("Machine") as heading:
            with heading:
                box("grow")
                self._test_button = button("Test again", self._test, "health_and_safety")
            self._health = box("stack")
            self._readings = box("stack loose")
            self._details = Region(_draw_details, "halves")
        ui.timer(_POLL_SECONDS, self._read)
        if studio.checkup:
            self._draw_health(studio.checkup)
        else:
            ui.timer(0, self._test, once=True)

    async def _test(self) -> None:
        self._test_button.disable()
        with self._health.clear(), box("notice"):
            spinner("Testing the hardware")
        worker = TaskWorker()
        try:
            self._studio.checkup = checkup = await worker.call("check_machine")
            self._draw_health(checkup)
        except TrimtabError as error:
            with self._health.clear():
                notice(str(error))
        finally:
            worker.kill()
        self._test_button.enable()

    def _draw_health(self, checkup: Checkup) -> None:
        passed = sum(not probe.fault for probe in checkup.probes.values())
        with self._health.clear():
            if checkup.healthy:
                notice(f"Healthy: ready to train on {plural(passed, 'GPU') if passed else 'the CPU'}.", "good")
            for problem in checkup.problems:
                with notice(f"{problem.text}\n{problem.remedy}", "error" if problem.fatal else "warning"):
                    text(problem.command, "code").set_visibility(bool(problem.command))

    async def _read(self) -> None:
        machine = await asyncio.to_thread(detect)
        host = machine.host
        with self._readings.clear():
            for device in machine.devices:
                self._draw_device(device)
            with card("Host", host.processor or ""), box("figures plain"):
                self._draw_gauge("host", "Processor load", psutil.cpu_percent(), 100, "{:.0f}%")
                if host.memory_bytes and host.free_bytes is not None:
                    self._draw_memory("host", host.memory_bytes - host.free_bytes, host.memory_bytes)
                stat("Free disk", format_memory(host.free_disk_bytes), "in the working folder")
        self._details.show(_system(machine), dict(machine.versions), machine.notes)

    def _draw_device(self, device: Device) -> None:
        capability = device.compute_capability
        if capability and device.backend == "cuda":
            capability = f"compute {capability}"
        features = [capability, *(device.precisions or ()), device.shared_memory and "shared memory"]
        note = ", ".join(map(str, filter(None, features)))
        name = device.uuid or str(device.index)
        limit = device.power_limit_watts
        with card(f"GPU {device.index}: {device.name or 'unnamed'}", note) as (_, head):
            if health := self._studio.checkup and self._studio.checkup.health_of(device):
                with head:
                    pill(health)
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


def _system(machine: Machine) -> dict[str, object]:
    host = machine.host
    return {
        "System": host.system,
        "Cores": host.physical_cores and f"{host.physical_cores} ({host.logical_cores} logical, {host.threads} usable)",
        "Instructions": ", ".join(host.instructions),
        "GPUs": len(machine.devices) or "none",
        "Hidden GPUs": len(machine.hidden_devices),
        **machine.masks,
    }


def _draw_details(system: dict[str, object], versions: dict[str, str | None], notes: tuple[str, ...]) -> None:
    with card("System"):
        key_values(system)
        for note in notes:
            text(note, "muted")
    with card("Software"):
        key_values({_VERSION_LABELS.get(name, name): version for name, version in versions.items()})
