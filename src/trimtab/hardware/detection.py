"""Finding out what this machine has."""

import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path

from trimtab.core.errors import first_line
from trimtab.core.runtime import in_background
from trimtab.hardware.device_defaults import completed
from trimtab.hardware.faults import driverless, failed
from trimtab.hardware.host import read_host
from trimtab.hardware.machine import Backend, Device, DriverFault, Machine
from trimtab.hardware.parsing import first, integer, read_kernel_file
from trimtab.hardware.selection import asks_for_cpu, masks_for, visible
from trimtab.hardware.vendor_tools import ToolError, ToolHungError
from trimtab.hardware.vendors import amd, apple, intel, nvidia, through_torch
from trimtab.hardware.versions import installed_versions

VENDORS: dict[Backend, tuple[str, Callable[[], Machine]]] = {
    "cuda": ("NVIDIA", nvidia.read),
    "rocm": ("AMD", amd.read),
    "xpu": ("Intel", intel.read),
    "mps": ("Apple", apple.read),
}
"""In order of preference."""

_TIME_LIMIT_SECONDS = 30.0
_NO_GPU = "No GPU: nvidia-smi, amd-smi, rocm-smi and xpu-smi are missing or list none."
_PCI_DEVICES = Path("/sys/bus/pci/devices")


def detect() -> Machine:
    """This machine as it is now: its GPUs, its host and the versions that it has. It imports no torch.

    Whatever cannot be read is None, and `notes` says why. A driver that fails or hangs is listed in `faults`.
    """
    return survey(Path())


def survey(folder: Path) -> Machine:
    """As `detect`, with the free disk of `folder`."""
    deadline = time.monotonic() + _TIME_LIMIT_SECONDS
    asked = {backend: in_background(read) for backend, (_, read) in VENDORS.items()}
    host, versions = read_host(folder), installed_versions()
    answers = {backend: _answer(backend, future, deadline) for backend, future in asked.items()}
    notes = [note for answer in answers.values() for note in answer.notes]

    # A build of torch drives one vendor's GPUs, so a machine is that vendor's if it has any.
    built_for = next((backend for backend in VENDORS if versions.get(backend)), None)
    only_torch = built_for in ("rocm", "xpu") and not answers[built_for].devices
    if built_for and only_torch:
        last_resort = through_torch.read(built_for)
        notes += last_resort.notes
        if last_resort.devices or not answers[built_for].faults:
            answers[built_for] = last_resort
    faults = [fault for backend, answer in answers.items() for fault in _faults(backend, answer, built_for)]
    present = [backend for backend, answer in answers.items() if answer.devices]
    if not present:
        notes += [fault.text for fault in faults if fault.text not in notes]
        return Machine(host=host, versions=versions, notes=tuple(notes or [_NO_GPU]), faults=_in_effect(faults, ()))
    backend = built_for if built_for in present else present[0]
    notes += [_passed_over(other, backend) for other in present if other != backend]
    if backend in (built_for, "mps"):  # Another vendor's failure then keeps no run from a GPU.
        faults = [fault for fault in faults if fault.backend == backend]

    found = replace(answers[backend], notes=tuple(notes))
    if backend == "cuda":
        found = nvidia.in_cuda_order(found)
    cards = [completed(_with_numa_node(card), host) for card in found.devices]
    masks = masks_for(backend, os.environ)
    devices = visible(cards, {} if only_torch and backend == built_for else masks)
    return Machine(
        host=host,
        devices=devices,
        versions=versions | dict(found.versions),
        notes=found.notes,
        hidden_devices=tuple(card for card in cards if all(card.index != device.index for device in devices)),
        masks=masks,
        faults=_in_effect(faults, devices),
    )


def _answer(backend: Backend, future: Future[Machine], deadline: float) -> Machine:
    vendor = VENDORS[backend][0]
    try:
        return future.result(max(0, deadline - time.monotonic()))
    except TimeoutError:
        return failed(backend, ToolHungError(f"{vendor}'s driver gave no answer in {_TIME_LIMIT_SECONDS:g} s."))
    except ToolError as error:
        return failed(backend, error)
    except Exception as error:  # One vendor's trouble must not hide another's GPUs, or the CPU.
        return failed(backend, ToolError(f"{vendor}'s GPUs could not be read: {first_line(error)}"))


def _faults(backend: Backend, answer: Machine, built_for: Backend | None) -> tuple[DriverFault, ...]:
    """The vendor's own, or else that of a card that has no driver.

    AMD's and Intel's graphics often only drive a screen, so they count only if torch or a tool is there for them.
    """
    is_wanted = backend in ("cuda", built_for) or bool(answer.notes)
    if answer.devices or answer.faults or not is_wanted:
        return answer.faults
    fault = driverless(backend, VENDORS[backend][0], _PCI_DEVICES)
    return (fault,) if fault else ()


def _in_effect(faults: Sequence[DriverFault], devices: Sequence[Device]) -> tuple[DriverFault, ...]:
    """Without the faults of GPUs that a mask hides."""
    shown = {(device.backend, device.index) for device in devices}
    return tuple(
        fault
        for fault in faults
        if not asks_for_cpu(fault.backend, os.environ)
        and (fault.index is None or (fault.backend, fault.index) in shown)
    )


def _passed_over(other: Backend, chosen: Backend) -> str:
    return f"{VENDORS[other][0]}'s GPU is left out: torch drives one vendor's, and here that is {VENDORS[chosen][0]}'s."


def _with_numa_node(card: Device) -> Device:
    node = integer(read_kernel_file(_PCI_DEVICES / card.pci_address / "numa_node")) if card.pci_address else None
    parts = card.mig_instances and tuple(map(_with_numa_node, card.mig_instances))
    return replace(card, numa_node=first(card.numa_node, node), mig_instances=parts)
