"""Visibility masks, read as CUDA, ROCm and Level Zero read them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from trimtab.hardware.machine import Backend, Device

# Each stage numbers what the one before it left. Within a stage, the first variable that is set decides.
_STAGES: dict[Backend, tuple[tuple[str, ...], ...]] = {
    "cuda": (("CUDA_VISIBLE_DEVICES",),),
    "rocm": (("ROCR_VISIBLE_DEVICES",), ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")),
    "xpu": (("ZE_AFFINITY_MASK",),),
    "mps": (),
}


def masks_for(backend: Backend, environment: Mapping[str, str]) -> dict[str, str]:
    """The variables that apply, in the order in which they do."""
    names = (next((name for name in stage if name in environment), None) for stage in _STAGES[backend])
    return {name: environment[name] for name in names if name}


def asks_for_cpu(backend: Backend, environment: Mapping[str, str]) -> bool:
    """Whether a mask hides every GPU whatever the machine has, as an empty one or -1 does.

    CUDA_VISIBLE_DEVICES counts for every vendor, since it is the usual way to ask for the CPU.
    """
    masks = masks_for("cuda", environment) | (masks_for(backend, environment) if backend == "rocm" else {})
    return any(not (names_uuids(mask) or re.match(r"\s*\+?\d", mask)) for mask in masks.values())


def names_uuids(mask: str) -> bool:
    return mask.lstrip().startswith(("GPU-", "MIG-"))


def visible(devices: Sequence[Device], masks: Mapping[str, str]) -> tuple[Device, ...]:
    """`devices` come in the order in which their runtime numbers them. A MIG instance stands in its card's place."""
    for name, mask in masks.items():
        devices = _level_zero(devices, mask) if name == "ZE_AFFINITY_MASK" else _listed(devices, mask)
    return tuple(replace(device, position=position) for position, device in enumerate(devices))


def _listed(devices: Sequence[Device], mask: str) -> list[Device]:
    """The list ends at the first entry that names no device. One named twice makes all of it void."""
    chosen: list[Device] = []
    for entry in mask.split(","):
        device = (_by_uuid if names_uuids(mask) else _by_number)(devices, entry.strip())
        if device is None:
            break
        if device in chosen:
            return []
        chosen.append(device)
    return chosen


def _by_number(devices: Sequence[Device], entry: str) -> Device | None:
    digits = re.match(r"\+?(\d{1,9})", entry)
    return devices[int(digits[1])] if digits and int(digits[1]) < len(devices) else None


def _by_uuid(devices: Sequence[Device], entry: str) -> Device | None:
    everything = [part for device in devices for part in (device, *(device.mig_instances or ()))]
    matches = [device for device in everything if entry and (device.uuid or "").lower().startswith(entry.lower())]
    return matches[0] if len(matches) == 1 else None


def _level_zero(devices: Sequence[Device], mask: str) -> list[Device]:
    """A filter, which keeps the order. 1.0 is a tile of card 1, and an empty mask is no mask."""
    cards = {entry.strip().partition(".")[0] for entry in mask.split(",")}
    return [device for number, device in enumerate(devices) if mask in ("", "default") or str(number) in cards]
