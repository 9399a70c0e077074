"""Looks up the name and the owner of each process that a driver lists."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

from trimtab.hardware.machine import Device, GpuProcess

_PROCESSES = Path("/proc")
_HOST_NAMESPACE = "pid:[4026531836]"
_GPU_FILES = ("/dev/nvidia", "/dev/dxg", "/dev/kfd", "/dev/dri/")


def identify_holders(device: Device) -> Device:
    instances = device.mig_instances and tuple(map(identify_holders, device.mig_instances))
    return replace(device, holders=tuple(map(identify_process, device.holders)), mig_instances=instances)


def identify_process(holder: GpuProcess) -> GpuProcess:
    with suppress(psutil.Error, ValueError, OverflowError):
        process = psutil.Process(holder.pid)
        return replace(holder, name=holder.name or process.name(), user=process.username())
    return holder


def is_unrelated_pid(pid: int) -> bool:
    """Whether `pid` is another process than the driver means. In a container, a driver lists the host's pids."""
    with suppress(OSError):
        if str((_PROCESSES / "self/ns/pid").readlink()) != _HOST_NAMESPACE:
            files = (os.path.realpath(link) for link in (_PROCESSES / f"{pid}/fd").iterdir())
            return not any(file.startswith(_GPU_FILES) for file in files)
    return False
