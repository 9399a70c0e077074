"""The GPUs that `resources.device` and `resources.devices` leave to a run."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace

from trimtab.core.errors import DoesNotFitError, InputError
from trimtab.hardware.machine import Backend, Device, DriverFault, Machine

_ASK_FOR_CPU = "To use the CPU instead, set CUDA_VISIBLE_DEVICES=-1, or set resources.device to cpu in the recipe."


def select_gpus(machine: Machine, device: str | None, ids: Sequence[int] | None) -> tuple[Device, ...]:
    """The GPUs that a run may take, in the order of `ids` if there are any. Empty means the CPU.

    Raises DoesNotFitError if a failed driver keeps the run from the GPUs that it would take.
    """
    if device == "cpu":
        if ids:
            raise InputError("resources.devices names GPUs, but resources.device is cpu. Remove one of the two.")
        return ()
    usable = {gpu.index: gpu for gpu in working_gpus(machine) if device in (None, gpu.torch_type)}
    blocking = [fault for fault in machine.faults if fault.index is None or not usable or fault.index in (ids or ())]
    if blocking:
        raise unhealthy([describe_fault(fault) for fault in blocking])
    if device and not usable:
        kinds = dict.fromkeys(gpu.torch_type for gpu in machine.devices if gpu.torch_type != device)
        raise InputError(
            f"resources.device: this machine has no {device} device to use.{_why_none(machine)} "
            f"Choose from: {', '.join([*kinds, 'cpu'])}."
        )
    if not ids:
        return tuple(usable.values())
    if any(map(names_uuids, machine.masks.values())):
        raise InputError(
            f"resources.devices: no id is valid while {masks_of(machine)} picks GPUs by UUID. "
            "Remove resources.devices, or unset the variable."
        )
    mistakes = dict.fromkeys(_mistake(machine, id_, ids) for id_ in ids if id_ not in usable or ids.count(id_) > 1)
    if mistakes:
        valid = (
            f"Valid ids: {', '.join(map(str, sorted(usable)))}."
            if usable
            else "There is no GPU to use: remove the key."
        )
        raise InputError(f"resources.devices: {'; '.join(mistakes)}. {valid}")
    return tuple(usable[id_] for id_ in ids)


def working_gpus(machine: Machine) -> tuple[Device, ...]:
    """The visible GPUs that their driver can reach. A card split by MIG gives its first instance."""
    lost = {fault.index for fault in machine.faults}
    gpus: dict[int, Device] = {}
    for gpu in machine.devices:
        if gpu.index not in lost and gpu.mig_instances != ():
            part = replace(gpu.mig_instances[0], position=gpu.position) if gpu.mig_instances else gpu
            gpus.setdefault(gpu.index, part)
    return tuple(gpus.values())


def describe_fault(fault: DriverFault) -> str:
    return f"{fault.text.rstrip('.')}. {fault.remedy}"


def unhealthy(problems: Sequence[str]) -> DoesNotFitError:
    """The error for a machine whose GPU cannot be used, with the way to ask for the CPU instead."""
    return DoesNotFitError("\n  ".join(["The GPU cannot be used.", *problems, _ASK_FOR_CPU]))


def masks_of(machine: Machine) -> str:
    return " with ".join(f"{name}={shlex.quote(mask)}" for name, mask in machine.masks.items())


def _mistake(machine: Machine, id_: int, ids: Sequence[int]) -> str:
    if id_ < 0:
        return f"{id_} is negative"
    if any(gpu.index == id_ for gpu in machine.hidden_devices):
        return f"GPU {id_} is hidden by {masks_of(machine)}"
    if all(gpu.index != id_ for gpu in machine.devices):
        return f"there is no GPU {id_}"
    return f"{id_} is repeated" if ids.count(id_) > 1 else f"GPU {id_} has MIG on and no instance"


def _why_none(machine: Machine) -> str:
    if machine.devices:
        return " MIG is on, with no instance." if any(gpu.mig_instances == () for gpu in machine.devices) else ""
    if machine.hidden_devices:
        return f" {masks_of(machine)} hides every GPU."
    return "".join(f" {note}" for note in machine.notes)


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
