"""What the machine is doing, cheaply enough to be logged with every step."""

import functools
import os
import sys
import time
from concurrent.futures import Future, wait
from contextlib import suppress

import psutil

from trimtab.core.runtime import in_background
from trimtab.hardware.detection import VENDORS
from trimtab.hardware.device_defaults import completed
from trimtab.hardware.host import host_memory
from trimtab.hardware.machine import Backend, Device, Host
from trimtab.hardware.parsing import first

_PATIENCE_SECONDS = 0.02
_REST_FACTOR = 10
"""After a reading, the vendor is left alone for this many times as long as it took."""


def read_machine_metrics(device: Device | None) -> dict[str, float | None]:
    """The same keys at every step, None where unknown. A slow vendor's figures are those of its latest answer."""
    values: dict[str, float | None] = {"host_free_bytes": None, "host_process_bytes": None}
    host = Host()
    with suppress(OSError, ValueError, psutil.Error):
        total, free = host_memory()
        host = Host(memory_bytes=total, free_bytes=free)
        values.update(host_free_bytes=free, host_process_bytes=psutil.Process().memory_info().rss)
    if device:
        values |= _of_device(device, host) | _of_torch(device)
    return {f"machine/{key}": value for key, value in values.items()}


def _of_device(device: Device, host: Host) -> dict[str, float | None]:
    cards = [card for card in _gauge(device.backend).latest() if card.index == device.index]
    parts = [part for card in cards for part in card.mig_instances or () if part.uuid == device.uuid]
    now = completed(first(*parts, *cards) or Device(backend=device.backend, index=device.index), host)
    return {
        "used_bytes": now.used_bytes,
        "free_bytes": now.free_bytes,
        "process_bytes": first(*(holder.memory_bytes for holder in now.holders if holder.pid == os.getpid())),
        "load_percent": now.load_percent,
        "temperature_celsius": now.temperature_celsius,
        "power_watts": now.power_watts,
    }


def _of_torch(device: Device) -> dict[str, float | None]:
    """On torch's current device."""
    allocated = reserved = None
    if torch := sys.modules.get("torch"):
        with suppress(RuntimeError, AttributeError):
            if device.backend == "mps":
                allocated, reserved = torch.mps.current_allocated_memory(), torch.mps.driver_allocated_memory()
            elif (module := getattr(torch, device.torch_type)).is_initialized():
                allocated, reserved = module.memory_allocated(), module.memory_reserved()
    return {"allocated_bytes": allocated, "reserved_bytes": reserved}


class _Gauge:
    """Asks a vendor in the background, one question at a time."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._devices: tuple[Device, ...] = ()
        self._question: Future[None] | None = None
        self._rests_until = 0.0

    def latest(self) -> tuple[Device, ...]:
        if self._question and not self._question.done():
            if time.monotonic() > self._rests_until + 60:  # The driver hangs, and the last answer is no longer true.
                self._devices = ()
        elif time.monotonic() >= self._rests_until:
            self._rests_until = time.monotonic()
            self._question = in_background(self._ask)
            wait([self._question], _PATIENCE_SECONDS)
        return self._devices

    def _ask(self) -> None:
        start, devices = time.monotonic(), None
        try:
            devices = VENDORS[self._backend][1]().devices
        finally:
            self._devices = devices or ()
            self._rests_until = time.monotonic() + _REST_FACTOR * (time.monotonic() - start)


_gauge = functools.cache(_Gauge)
