"""Devices, health and live readings."""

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
from trimtab.studio.views.elements import Region, box, button, card, facts, figure, notice, pill, text, waiting
from trimtab.studio.views.frame import frame
from trimtab.studio.views.run_summary import size
from trimtab.studio.worker import Worker

_SECONDS = 2
_READINGS = 60
_VERSIONS = {"python": "Python", "cuda": "CUDA", "cudnn": "cuDNN", "rocm": "ROCm", "driver_cuda": "Newest CUDA"}


class MachinePage:
    def __init__(self, studio: Studio) -> None:
        self._studio = studio
        self._history: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=_READINGS))
        with frame("Machine") as heading:
            with heading:
                box("grow")
                self._again = button("Test again", self._test, "health_and_safety")
            self._health = box("stack")
            self._readings = box("stack loose")
            self._facts = Region(_draw_facts, "halves")
        ui.timer(_SECONDS, self._read)
        if studio.checkup:
            self._draw_health(studio.checkup)
        else:
            ui.timer(0, self._test, once=True)

    async def _test(self) -> None:
        self._again.disable()
        with self._health.clear(), box("notice"):
            waiting("Testing the hardware")
        worker = Worker()
        try:
            self._studio.checkup = checkup = await worker.call("check_machine")
            self._draw_health(checkup)
        except TrimtabError as error:
            with self._health.clear():
                notice(str(error))
        finally:
            worker.end()
        self._again.enable()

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
                self._gauge("host", "Processor load", psutil.cpu_percent(), 100, "{:.0f}%")
                if host.memory_bytes and host.free_bytes is not None:
                    self._memory("host", host.memory_bytes - host.free_bytes, host.memory_bytes)
                figure("Free disk", size(host.free_disk_bytes), "in the working folder")
        self._facts.show(_system(machine), dict(machine.versions), machine.notes)

    def _draw_device(self, device: Device) -> None:
        capability = device.compute_capability and "compute " * (device.backend == "cuda") + device.compute_capability
        kind = [capability, *(device.precisions or ()), device.shared_memory and "shared memory"]
        name, limit = device.uuid or str(device.index), device.power_limit_watts
        with card(f"GPU {device.index}: {device.name or 'unnamed'}", ", ".join(map(str, filter(None, kind)))) as (
            _,
            head,
        ):
            if health := self._studio.checkup and self._studio.checkup.health_of(device):
                with head:
                    pill(health)
            with box("figures plain"):
                self._memory(name, device.used_bytes, device.memory_bytes)
                self._gauge(name, "Load", device.load_percent, 100, "{:.0f}%")
                self._gauge(name, "Temperature", device.temperature_celsius, 100, "{:.0f} °C")
                self._gauge(
                    name, "Power", device.power_watts, limit, "{:.0f} W" + (f" of {limit:.0f}" if limit else "")
                )
            parts = ", ".join(f"{part.name} ({size(part.memory_bytes)})" for part in device.mig_instances or ())
            if parts or device.holders:
                facts({"Split into": parts, "Held by": ", ".join(map(describe_gpu_process, device.holders))})

    def _memory(self, owner: str, used: int | None, total: int | None) -> None:
        self._gauge(owner, "Memory in use", used, total, f"{format_bytes(used or 0)} of {size(total)}")

    def _gauge(self, owner: str, label: str, value: float | None, most: float | None, shown: str) -> None:
        with box():
            figure(label, "unknown" if value is None else shown.format(value))
            if value is not None and most:
                (history := self._history[f"{owner} {label}"]).append(min(1, value / most))
                with box("history"):
                    for share in history:
                        box().style(f"height: {share:.0%}")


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


def _draw_facts(system: dict[str, object], versions: dict[str, str | None], notes: tuple[str, ...]) -> None:
    with card("System"):
        facts(system)
        for note in notes:
            text(note, "muted")
    with card("Software"):
        facts({_VERSIONS.get(name, name): version for name, version in versions.items()})
