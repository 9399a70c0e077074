"""AMD: amd-smi, else rocm-smi, with the kernel's files for whatever they leave out."""

from dataclasses import fields, replace

from trimtab.core.runtime import in_background
from trimtab.hardware import vendor_tools
from trimtab.hardware.faults import failed
from trimtab.hardware.holders import is_namesake, with_owners
from trimtab.hardware.machine import Device, Machine
from trimtab.hardware.vendors import amd_smi, amd_sysfs, rocm_smi

_ROCM_SMI = (
    "rocm-smi --showproductname --showuniqueid --showbus --showdriverversion --showuse --showtemp --showpower "
    "--showmaxpower --showmeminfo vram gtt --json"
)


def read() -> Machine:
    kernel = amd_sysfs.read()
    found, errors = kernel, []
    for tool, ask in (("amd-smi", _amd_smi), ("rocm-smi", _rocm_smi)):
        try:
            if vendor_tools.installed(tool) and (answer := ask()).devices:
                found = replace(answer, devices=_joined(answer.devices, kernel.devices))
                break
        except vendor_tools.ToolError as error:
            errors.append(error)
    if not found.devices:
        return failed("rocm", *errors)
    return replace(found, devices=tuple(map(with_owners, found.devices)), notes=(*map(str, errors), *found.notes))


def _rocm_smi() -> Machine:
    return vendor_tools.query_tool(_ROCM_SMI.split(), rocm_smi.parse)


def _amd_smi() -> Machine:
    static, *others = (
        in_background(vendor_tools.query_tool, ["amd-smi", command, "--json"], amd_smi.entries_in)
        for command in ("static", "metric", "process")
    )
    notes = dict.fromkeys(str(other.exception()) for other in others if other.exception())
    entries: amd_smi.Entries = static.result()
    answers: list[amd_smi.Entries] = [other.result() for other in others if not other.exception()]
    for answer in answers:
        entries = {index: answer.get(index, {}) | entry for index, entry in entries.items()}
    return replace(amd_smi.machine_of(entries), notes=tuple(notes))


def _joined(listed: tuple[Device, ...], kernel: tuple[Device, ...]) -> tuple[Device, ...]:
    """The tool's cards in the kernel's order, which is the one that masks count in."""
    by_address = {card.pci_address: card for card in listed}
    if len(by_address) != len(listed) or not kernel or any(card.pci_address not in by_address for card in kernel):
        return listed
    return tuple(_filled(by_address[card.pci_address], card) for card in kernel)


def _filled(card: Device, other: Device) -> Device:
    gaps = (field.name for field in fields(card) if getattr(card, field.name) in (None, ()))
    card = replace(card, **{name: getattr(other, name) for name in gaps})
    card = replace(card, holders=tuple(holder for holder in card.holders if not is_namesake(holder.pid)))
    if other.shared_memory:
        return replace(
            card, shared_memory=True, memory_bytes=other.memory_bytes, used_bytes=other.used_bytes, free_bytes=None
        )
    return card
