"""Who the processes are that a driver lists."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

from trimtab.hardware.machine import Device, GpuProcess

_PROCESSES = Path("/proc")
_HOST_NAMESPACE = "pid:[4026531836]"
_GPU_FILES = ("/dev/nvidia", "/dev/dxg", "/dev/kfd", "/dev/dri/")


def with_owners(device: Device) -> Device:
    parts = device.mig_instances and tuple(map(with_owners, device.mig_instances))
    return replace(device, holders=tuple(map(identified, device.holders)), mig_instances=parts)


def identified(holder: GpuProcess) -> GpuProcess:
    with suppress(psutil.Error, ValueError, OverflowError):
        process = psutil.Process(holder.pid)
        return replace(holder, name=holder.name or process.name(), user=process.username())
    return holder


def is_namesake(pid: int) -> bool:
    """In a container a driver gives the host's process ids, and here the same id may be an unrelated process."""
    with suppress(OSError):
        if str((_PROCESSES / "self/ns/pid").readlink()) != _HOST_NAMESPACE:
            files = (os.path.realpath(link) for link in (_PROCESSES / f"{pid}/fd").iterdir())
            return not any(file.startswith(_GPU_FILES) for file in files)
    return False
