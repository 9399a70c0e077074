"""Intel, through the JSON of xpu-smi."""

import re
from dataclasses import replace
from statistics import fmean
from typing import Any

from trimtab.core.runtime import in_background
from trimtab.hardware import vendor_tools
from trimtab.hardware.holders import with_owners
from trimtab.hardware.machine import Device, GpuProcess, Machine
from trimtab.hardware.parsing import MIB, first, integer, json_in, number, pci_address, remainder, size, text


def read() -> Machine:
    if not vendor_tools.installed("xpu-smi"):
        return Machine()
    listed = vendor_tools.query_tool(["xpu-smi", "discovery", "-j"], parse)
    answers = [answer.result() for answer in [in_background(_examine, card) for card in listed.devices]]
    return Machine(
        devices=tuple(with_owners(answer.devices[0]) for answer in answers),
        versions=answers[0].versions if answers else {},
        notes=tuple(dict.fromkeys(note for answer in answers for note in answer.notes)),
    )


def _examine(card: Device) -> Machine:
    """The list has no memory size, and no readings."""
    found, choice = Machine(devices=(card,)), ["-d", str(card.index), "-j"]
    try:
        found = vendor_tools.query_tool(["xpu-smi", "discovery", *choice], parse)
        card = replace(found.devices[0], index=card.index, pci_address=card.pci_address)
        card = vendor_tools.query_tool(
            ["xpu-smi", "stats", *choice], lambda output: _with_readings(card, json_in(output))
        )
        card = vendor_tools.query_tool(["xpu-smi", "ps", *choice], lambda output: _with_holders(card, json_in(output)))
    except vendor_tools.ToolError as error:
        found = replace(found, notes=(str(error),))
    return replace(found, devices=(card,))


def parse(output: str) -> Machine | None:
    """`discovery`, for all devices or for one."""
    if not re.search(r'"device_(name|list)"\s*:', output):
        return None
    report = json_in(output)
    entries = (report.get("device_list", [report]) or []) if isinstance(report, dict) else report
    entries = [entry for entry in entries if "GPU" in entry.get("device_type", "GPU").upper()]
    driver = first(*(text(entry.get("driver_version")) for entry in entries))
    return Machine(devices=tuple(map(_card, entries)), versions={"driver": driver})


def _card(entry: dict[str, Any]) -> Device:
    total, free = (
        first(size(entry.get(f"memory_{kind}_size_byte")), size(entry.get(f"memory_{kind}_size"), "mib"))
        for kind in ("physical", "free")
    )
    return Device(
        backend="xpu",
        index=int(entry["device_id"]),
        name=text(entry.get("device_name")),
        uuid=text(entry.get("uuid")),
        memory_bytes=total or None,
        used_bytes=remainder(total or None, free),
        free_bytes=free if total else None,
        shared_memory=total == 0,
        pci_address=pci_address(entry.get("pci_bdf_address")),
    )


def _with_readings(card: Device, report: dict[str, Any]) -> Device:
    def values(name: str) -> list[float]:
        """The card's own, or else one for each tile."""
        tiles = [metric for tile in report.get("tile_level", ()) for metric in tile["data_list"]]
        for metrics in (report.get("device_level", ()), tiles):
            found = [number(one.get("value")) for one in metrics if one["metrics_type"] == f"XPUM_STATS_{name}"]
            if known := [value for value in found if value is not None]:
                return known
        return []

    load, power, used = values("GPU_UTILIZATION"), values("POWER"), values("MEMORY_USED")
    return replace(
        card,
        used_bytes=round(sum(used) * MIB) if used else card.used_bytes,
        free_bytes=None if used else card.free_bytes,
        load_percent=fmean(load) if load else None,
        temperature_celsius=max(values("GPU_CORE_TEMPERATURE"), default=None),
        power_watts=sum(power) if power else None,
    )


def _with_holders(card: Device, report: dict[str, Any]) -> Device:
    holders = tuple(
        GpuProcess(pid=pid, name=text(entry.get("process_name")), memory_bytes=size(entry.get("mem_size"), "kb"))
        for entry in report["device_util_by_proc_list"] or ()
        if (pid := integer(entry.get("process_id")))
        and integer(entry.get("device_id")) == card.index
        and entry.get("process_name") != "xpu-smi"
    )
    return replace(card, holders=holders)
