"""Binding a worker's process to its device, and to the processors nearest to it."""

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


def assigned_device(machine: Machine, assigned: str) -> Device:
    """Ray names a GPU by its entry in the node's mask, or by its number where there is no mask."""
    position = _position(machine.masks, assigned)
    for device in select_gpus(machine, None, None):
        if device.position == position:
            return device
    raise DoesNotFitError(
        f"Ray gave a worker the GPU {assigned}, which its node does not have. Check --num-gpus of `ray start`, and "
        "run trimtab doctor there."
    )


def pin_near(device: Device) -> None:
    """By the device's own place on the bus, which no mask changes. Copies to the host are faster from there."""
    listed = read_kernel_file(_NUMA_NODES / f"node{device.numa_node}" / "cpulist")
    near = _processors(listed) & os.sched_getaffinity(0) if listed else set()
    if not near:
        log.debug("The processors nearest to GPU %d are not known, so its worker is not pinned.", device.index)
        return
    for thread in psutil.Process().threads():  # Affinity is a thread's own, and Ray has started dozens.
        with suppress(OSError):
            os.sched_setaffinity(thread.id, near)


def _position(masks: Mapping[str, str], assigned: str) -> int | None:
    # Ray does not read ROCr's mask: it counts among the devices that are left.
    for name, mask in masks.items():
        if name != "ROCR_VISIBLE_DEVICES" and assigned.strip() in (entries := [e.strip() for e in mask.split(",")]):
            # Level Zero's mask is a filter, which keeps the cards' order.
            return (sorted(entries, key=float) if name == "ZE_AFFINITY_MASK" else entries).index(assigned.strip())
    return int(assigned) if assigned.isdecimal() else None


def _processors(listed: str) -> set[int]:
    """From the kernel's form, such as 0-15,64-79."""
    spans = [span.split("-") for span in listed.split(",")]
    return {number for span in spans for number in range(int(span[0]), int(span[-1]) + 1)}
