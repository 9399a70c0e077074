"""Finding out what this machine has."""

import os
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path

from trimtab.core.errors import first_line
from trimtab.hardware.background import in_background
from trimtab.hardware.completion import completed
from trimtab.hardware.fields import contents, first, integer
from trimtab.hardware.host import read_host
from trimtab.hardware.machine import Backend, Device, Machine
from trimtab.hardware.tools import ToolError
from trimtab.hardware.vendors import amd, apple, intel, nvidia, through_torch
from trimtab.hardware.versions import installed_versions
from trimtab.hardware.visibility import masks_for, visible

VENDORS: dict[Backend, tuple[str, Callable[[], Machine]]] = {
    "cuda": ("NVIDIA", nvidia.read),
    "rocm": ("AMD", amd.read),
    "xpu": ("Intel", intel.read),
    "mps": ("Apple", apple.read),
}
"""In order of preference."""

_TIME_LIMIT_SECONDS = 20.0
_PCI_DEVICES = Path("/sys/bus/pci/devices")


def detect() -> Machine:
    """This machine as it is now: its GPUs, its host and the versions that it has. It imports no torch.

    Whatever cannot be read is None, and `notes` says why.
    """
    return survey(Path())


def survey(folder: Path) -> Machine:
    """As `detect`, with the free disk of `folder`."""
    deadline = time.monotonic() + _TIME_LIMIT_SECONDS
    asked = {backend: in_background(read) for backend, (_, read) in VENDORS.items()}
    host, versions = read_host(folder), installed_versions()
    answers = {backend: _answer(VENDORS[backend][0], future, deadline) for backend, future in asked.items()}
    notes = [note for answer in answers.values() for note in answer.notes]

    # A build of torch drives one vendor's GPUs, so a machine is that vendor's if it has any.
    built_for = next((backend for backend in VENDORS if versions.get(backend)), None)
    only_torch = built_for in ("rocm", "xpu") and not answers[built_for].devices
    if built_for and only_torch:
        answers[built_for] = through_torch.read(built_for)
        notes += answers[built_for].notes
    present = [backend for backend, answer in answers.items() if answer.devices]
    if not present:
        return Machine(host=host, versions=versions, notes=tuple(notes or [_why_no_gpu()]))
    backend = built_for if built_for in present else present[0]
    notes += [_passed_over(other, backend) for other in present if other != backend]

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
    )


def _answer(vendor: str, future: Future[Machine], deadline: float) -> Machine:
    try:
        return future.result(max(0, deadline - time.monotonic()))
    except TimeoutError:
        note = f"{vendor}'s driver gave no answer in {_TIME_LIMIT_SECONDS:g} s."
    except ToolError as error:
        note = str(error)
    except Exception as error:  # One vendor's trouble must not hide another's GPUs, or the CPU.
        note = f"{vendor}'s GPUs could not be read: {first_line(error)}"
    return Machine(notes=(note,))


def _passed_over(other: Backend, chosen: Backend) -> str:
    return f"{VENDORS[other][0]}'s GPU is left out: torch drives one vendor's, and here that is {VENDORS[chosen][0]}'s."


def _with_numa_node(card: Device) -> Device:
    node = integer(contents(_PCI_DEVICES / card.pci_address / "numa_node")) if card.pci_address else None
    parts = card.mig_instances and tuple(map(_with_numa_node, card.mig_instances))
    return replace(card, numa_node=first(card.numa_node, node), mig_instances=parts)


def _why_no_gpu() -> str:
    for path in _PCI_DEVICES.glob("*"):
        if contents(path / "vendor") == "0x10de" and contents(path / "class").startswith("0x03"):
            return "An NVIDIA GPU is fitted, but its driver is missing. Install it, or give the container --gpus all."
    return "No GPU: nvidia-smi, amd-smi, rocm-smi and xpu-smi are missing or list none."
