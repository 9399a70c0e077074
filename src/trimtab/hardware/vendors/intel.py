"""Reads Intel's GPUs from the JSON of xpu-smi."""

import re
from dataclasses import replace
from statistics import fmean
from typing import Any

from trimtab.core.runtime import in_background
from trimtab.hardware.gpu_processes import identify_holders
from trimtab.hardware.machine import Device, GpuProcess, Machine
from trimtab.hardware.parsing import MIB, as_bytes, as_int, as_number, as_pci_address, as_text, coalesce, find_json
from trimtab.hardware.vendor_tools import ToolError, is_installed, query_tool


def read_intel() -> Machine:
    if not is_installed("xpu-smi"):
        return Machine()
    listed = query_tool(["xpu-smi", "discovery", "-j"], parse_xpu_smi)
    reports = [report.result() for report in [in_background(_query_device, gpu) for gpu in listed.devices]]
    return Machine(
        devices=tuple(identify_holders(report.devices[0]) for report in reports),
        versions=reports[0].versions if reports else {},
        notes=tuple(dict.fromkeys(note for report in reports for note in report.notes)),
    )


def _query_device(gpu: Device) -> Machine:
    """Query one GPU, since the list of all GPUs has neither their memory sizes nor their usage."""
    details, options = Machine(devices=(gpu,)), ["-d", str(gpu.index), "-j"]
    try:
        details = query_tool(["xpu-smi", "discovery", *options], parse_xpu_smi)
        gpu = replace(details.devices[0], index=gpu.index, pci_address=gpu.pci_address)
        gpu = query_tool(["xpu-smi", "stats", *options], lambda output: _with_usage(gpu, find_json(output)))
        gpu = query_tool(["xpu-smi", "ps", *options], lambda output: _with_holders(gpu, find_json(output)))
    except ToolError as error:
        details = replace(details, notes=(str(error),))
    return replace(details, devices=(gpu,))


def parse_xpu_smi(output: str) -> Machine | None:
    """Parse the output of `xpu-smi discovery`, for all devices or for one."""
    if not re.search(r'"device_(name|list)"\s*:', output):
        return None
    report = find_json(output)
    entries = (report.get("device_list", [report]) or []) if isinstance(report, dict) else report
    entries = [entry for entry in entries if "GPU" in entry.get("device_type", "GPU").upper()]
    driver = coalesce(*(as_text(entry.get("driver_version")) for entry in entries))
    return Machine(devices=tuple(map(_device, entries)), versions={"driver": driver})


def _device(entry: dict[str, Any]) -> Device:
    total, free = (
        coalesce(as_bytes(entry.get(f"memory_{kind}_size_byte")), as_bytes(entry.get(f"memory_{kind}_size"), "mib"))
        for kind in ("physical", "free")
    )
    return Device(
        backend="xpu",
        index=int(entry["device_id"]),
        name=as_text(entry.get("device_name")),
        uuid=as_text(entry.get("uuid")),
        memory_bytes=total or None,
        free_bytes=free if total else None,
        shared_memory=total == 0,
        pci_address=as_pci_address(entry.get("pci_bdf_address")),
    )


def _with_usage(gpu: Device, report: dict[str, Any]) -> Device:
    def values(name: str) -> list[float]:
        """Return the whole GPU's value of a metric, or else one per tile."""
        tiles = [metric for tile in report.get("tile_level", ()) for metric in tile["data_list"]]
        for metrics in (report.get("device_level", ()), tiles):
            numbers = [as_number(item.get("value")) for item in metrics if item["metrics_type"] == f"XPUM_STATS_{name}"]
            if known := [value for value in numbers if value is not None]:
                return known
        return []

    load, power, used = values("GPU_UTILIZATION"), values("POWER"), values("MEMORY_USED")
    return replace(
        gpu,
        used_bytes=round(sum(used) * MIB) if used else None,
        free_bytes=None if used else gpu.free_bytes,
        load_percent=fmean(load) if load else None,
        temperature_celsius=max(values("GPU_CORE_TEMPERATURE"), default=None),
        power_watts=sum(power) if power else None,
    )


def _with_holders(gpu: Device, report: dict[str, Any]) -> Device:
    holders = tuple(
        GpuProcess(pid=pid, name=as_text(entry.get("process_name")), memory_bytes=as_bytes(entry.get("mem_size"), "kb"))
        for entry in report["device_util_by_proc_list"] or ()
        if (pid := as_int(entry.get("process_id")))
        and as_int(entry.get("device_id")) == gpu.index
        and entry.get("process_name") != "xpu-smi"
    )
    return replace(gpu, holders=holders)
