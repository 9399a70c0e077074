"""Filling in what follows from the facts that a vendor gave."""

import re
from dataclasses import replace

from trimtab.hardware.catalog import capability_of
from trimtab.hardware.machine import Device, Host
from trimtab.hardware.parsing import first, remainder
from trimtab.hardware.precisions import precisions_of

# Under Windows these state a size, though it is a share of the host's memory.
_SHARED_NAMES = re.compile(r"\b(GB10|RTX Spark)\b")


def completed(device: Device, host: Host) -> Device:
    device = replace(
        device,
        memory_bytes=device.memory_bytes or None,
        compute_capability=device.compute_capability or capability_of(device),
        shared_memory=device.shared_memory or bool(_SHARED_NAMES.search(device.name or "")),
    )
    total = device.memory_bytes
    free = first(device.free_bytes, remainder(total, device.used_bytes))
    if device.shared_memory:
        total, free = _least(total, host.memory_bytes), _least(free, host.free_bytes)
    parts = device.mig_instances and tuple(
        completed(replace(part, compute_capability=device.compute_capability), host) for part in device.mig_instances
    )
    return replace(
        device,
        memory_bytes=total,
        used_bytes=first(device.used_bytes, remainder(total, free)),
        free_bytes=free,
        precisions=precisions_of(device) or device.precisions,
        mig_instances=parts,
    )


def _least(*sizes: int | None) -> int | None:
    return min((size for size in sizes if size is not None), default=None)
