"""Reads the `machine/*` metrics, cheaply enough to log them at every step."""

import functools
import os
import sys
import time
from concurrent.futures import Future, wait
from contextlib import suppress

import psutil

from trimtab.core.runtime import in_background
from trimtab.hardware.catalog import complete_device
from trimtab.hardware.detection import VENDORS
from trimtab.hardware.host import host_memory
from trimtab.hardware.machine import Backend, Device, Host
from trimtab.hardware.parsing import coalesce

_WAIT_SECONDS = 0.02
_BACKOFF_FACTOR = 10
"""After a query, the next one waits for this many times as long as it took."""


def read_machine_metrics(device: Device | None) -> dict[str, float | None]:
    """Return the same keys at every step, with None where unknown. A slow vendor's values may be a few steps old."""
    values: dict[str, float | None] = {"host_free_bytes": None, "host_process_bytes": None}
    host = Host()
    with suppress(OSError, ValueError, psutil.Error):
        total, free = host_memory()
        host = Host(memory_bytes=total, free_bytes=free)
        values.update(host_free_bytes=free, host_process_bytes=psutil.Process().memory_info().rss)
    if device:
        values |= _driver_metrics(device, host) | _torch_metrics(device)
    return {f"machine/{key}": value for key, value in values.items()}


def _driver_metrics(device: Device, host: Host) -> dict[str, float | None]:
    gpus = [gpu for gpu in _poller(device.backend).latest() if gpu.index == device.index]
    instances = [instance for gpu in gpus for instance in gpu.mig_instances or () if instance.uuid == device.uuid]
    current = complete_device(coalesce(*instances, *gpus) or Device(backend=device.backend, index=device.index), host)
    return {
        "used_bytes": current.used_bytes,
        "free_bytes": current.free_bytes,
        "process_bytes": coalesce(*(holder.memory_bytes for holder in current.holders if holder.pid == os.getpid())),
        "load_percent": current.load_percent,
        "temperature_celsius": current.temperature_celsius,
        "power_watts": current.power_watts,
    }


def _torch_metrics(device: Device) -> dict[str, float | None]:
    """Return the allocator's figures for torch's current device."""
    allocated = reserved = None
    if torch := sys.modules.get("torch"):
        with suppress(RuntimeError, AttributeError):
            if device.backend == "mps":
                allocated, reserved = torch.mps.current_allocated_memory(), torch.mps.driver_allocated_memory()
            elif (module := getattr(torch, device.torch_type)).is_initialized():
                allocated, reserved = module.memory_allocated(), module.memory_reserved()
    return {"allocated_bytes": allocated, "reserved_bytes": reserved}


class _VendorPoller:
    """Reads a vendor's GPUs in the background, with at most one query running."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._devices: tuple[Device, ...] = ()
        self._query: Future[None] | None = None
        self._next_query_time = 0.0

    def latest(self) -> tuple[Device, ...]:
        if self._query and not self._query.done():
            if time.monotonic() > self._next_query_time + 60:  # The driver hangs, so the last reading is out of date.
                self._devices = ()
        elif time.monotonic() >= self._next_query_time:
            self._next_query_time = time.monotonic()
            self._query = in_background(self._read)
            wait([self._query], _WAIT_SECONDS)
        return self._devices

    def _read(self) -> None:
        start, devices = time.monotonic(), None
        try:
            devices = VENDORS[self._backend].read().devices
        finally:
            self._devices = devices or ()
            self._next_query_time = time.monotonic() + _BACKOFF_FACTOR * (time.monotonic() - start)


_poller = functools.cache(_VendorPoller)
