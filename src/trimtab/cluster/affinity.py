"""Finds the GPU that Ray gave a worker, and pins the worker to the CPUs of that GPU's NUMA node."""

import logging
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import psutil

from trimtab.core.errors import DoesNotFitError
from trimtab.hardware.machine import Device, Machine
from trimtab.hardware.parsing import read_kernel_file
from trimtab.hardware.selection import select_gpus

log = logging.getLogger(__name__)

_NUMA_NODES = Path("/sys/devices/system/node")


def assigned_device(machine: Machine, gpu_id: str) -> Device:
    """Return the GPU that Ray means: an entry of a mask such as CUDA_VISIBLE_DEVICES, or an index if none is set."""
    position = _position(machine.masks, gpu_id)
    for device in select_gpus(machine, None, None):
        if device.position == position:
            return device
    problem = f"Ray gave a worker the GPU {gpu_id}, which its node does not have."
    raise DoesNotFitError(problem, remedy="Check --num-gpus of `ray start`, and run trimtab doctor there.")


def pin_to_numa_node(device: Device) -> None:
    """Run this process on the CPUs nearest to the GPU, from which copies between host and device are faster."""
    cpulist = read_kernel_file(_NUMA_NODES / f"node{device.numa_node}" / "cpulist")
    cpus = _parse_cpulist(cpulist) & os.sched_getaffinity(0) if cpulist else set()
    if not cpus:
        log.debug("The processors nearest to GPU %d are not known, so its worker is not pinned.", device.index)
        return
    for thread in psutil.Process().threads():  # Each thread has its own affinity, and Ray has started dozens.
        with suppress(OSError):
            os.sched_setaffinity(thread.id, cpus)


def _position(masks: Mapping[str, str], gpu_id: str) -> int | None:
    for name, mask in masks.items():
        entries = [entry.strip() for entry in mask.split(",")]
        # Ray does not read ROCr's mask. It counts among the devices that this mask leaves.
        if name != "ROCR_VISIBLE_DEVICES" and gpu_id.strip() in entries:
            if name == "ZE_AFFINITY_MASK":  # Level Zero's mask only filters the devices, and does not reorder them.
                entries.sort(key=float)
            return entries.index(gpu_id.strip())
    return int(gpu_id) if gpu_id.isdecimal() else None


def _parse_cpulist(cpulist: str) -> set[int]:
    """Parse the kernel's format, such as 0-15,64-79."""
    spans = [span.split("-") for span in cpulist.split(",")]
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}
