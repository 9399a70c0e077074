"""NVIDIA: NVML, else nvidia-smi, else a Jetson's device tree."""

import functools
import os
import re
import sys
from contextlib import suppress
from dataclasses import replace

from trimtab.hardware import vendor_tools
from trimtab.hardware.faults import failed, remedy_for
from trimtab.hardware.holders import with_owners
from trimtab.hardware.machine import Device, DriverFault, Machine
from trimtab.hardware.selection import names_uuids
from trimtab.hardware.vendors import cuda_order, jetson, nvidia_smi, nvml

START_LIMIT_SECONDS = 60.0
"""For CUDA to start. Without persistence mode, each GPU adds seconds."""
_QUERY = (
    "--query-gpu=index,name,uuid,pci.bus_id,driver_version,compute_cap,memory.total,memory.used,memory.free,"
    "utilization.gpu,temperature.gpu,power.draw,power.limit"
)


def read() -> Machine:
    errors = []
    for source in (nvml.read, _through_tool) if vendor_tools.installed("nvidia-smi") else (nvml.read,):
        try:
            if (found := source()).devices:
                return found
        except vendor_tools.ToolError as error:
            errors.append(error)
    return jetson.read() or failed("cuda", *errors)


def cuda_fault() -> DriverFault | None:
    """Start CUDA in a child process, without torch. It can fail or hang while NVML and nvidia-smi still answer."""
    try:
        _start_cuda(cuda_order.__file__)
    except vendor_tools.ToolHungError:
        text = f"NVIDIA's driver did not start CUDA in {START_LIMIT_SECONDS:g} s."
    except vendor_tools.ToolError as error:
        # If libcuda is not found here, torch may still find it through a search path of its own.
        if not (status := re.search(r"CUDA error \d+", error.output)):
            return None
        text = f"NVIDIA's driver cannot start CUDA: {status[0]}."
    else:
        return None
    return DriverFault(backend="cuda", text=text, remedy=remedy_for(text))


@functools.cache
def _start_cuda(program: str) -> None:
    """Only a success is remembered, so that a command which checks twice waits once."""
    vendor_tools.run_tool([sys.executable, "-I", program], START_LIMIT_SECONDS)


def _ask(*options: str) -> Machine:
    return vendor_tools.query_tool(["nvidia-smi", *options], nvidia_smi.parse)


def _through_tool() -> Machine:
    """XML has the processes and the MIG instances, CSV the compute capability, and the list the instances' UUIDs."""
    try:
        found = _ask("-q", "-x")
    except vendor_tools.ToolHungError:
        raise
    except vendor_tools.ToolError:
        return _ask(_QUERY, "--format=csv")
    cards = [with_owners(card) for card in found.devices]
    with suppress(vendor_tools.ToolError):  # Drivers before 510 do not know compute_cap.
        capabilities = {card.index: card.compute_capability for card in _ask(_QUERY, "--format=csv").devices}
        cards = [replace(card, compute_capability=capabilities.get(card.index)) for card in cards]
    if any(card.mig_instances for card in cards):
        with suppress(vendor_tools.ToolError):
            listed = {card.uuid: card.mig_instances or () for card in _ask("-L").devices}
            cards = [_with_instances_named(card, listed.get(card.uuid, ())) for card in cards]
    return replace(found, devices=tuple(cards))


def _with_instances_named(card: Device, listed: tuple[Device, ...]) -> Device:
    if not card.mig_instances or len(listed) != len(card.mig_instances):
        return card
    both = zip(card.mig_instances, listed, strict=True)
    return replace(card, mig_instances=tuple(replace(part, name=named.name, uuid=named.uuid) for part, named in both))


def in_cuda_order(found: Machine) -> Machine:
    """The numbers in a mask are CUDA's. It puts the fastest card first, where NVML goes by PCI address."""
    environment = dict(os.environ)
    mask = environment.pop("CUDA_VISIBLE_DEVICES", "")
    alike = len({card.name for card in found.devices if card.name}) < 2
    if alike or mask in ("", "-1") or names_uuids(mask) or environment.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID":
        return found
    try:
        order = vendor_tools.run_tool(
            [sys.executable, "-I", cuda_order.__file__], vendor_tools.TIME_LIMIT_SECONDS, environment
        ).split()
    except vendor_tools.ToolError:
        note = "CUDA may number these unlike GPUs otherwise than nvidia-smi does. Set CUDA_DEVICE_ORDER=PCI_BUS_ID."
        return replace(found, notes=(*found.notes, note))
    cards = sorted(found.devices, key=lambda card: order.index(card.uuid) if card.uuid in order else len(order))
    return replace(found, devices=tuple(cards))
