"""Reads Apple silicon with sysctl, for the chip and its unified memory, and ioreg, for its use. Neither needs root."""

import platform
import re
from dataclasses import replace

from trimtab.hardware.machine import Device, Host, Machine
from trimtab.hardware.parsing import as_bytes, as_int, as_text, coalesce, find_json, parse_pairs
from trimtab.hardware.vendor_tools import ToolError, query_tool

_IOREG = ("ioreg", "-r", "-d", "1", "-w", "0", "-c", "IOAccelerator")
_INSTRUCTIONS = {"avx1_0": "avx", "avx2_0": "avx2", "avx512f": "avx512f", "neon": "neon", "arm.FEAT_BF16": "bf16"}


def read_apple() -> Machine:
    if platform.system() != "Darwin":
        return Machine()
    gpus = read_sysctl().devices
    if not gpus:
        return Machine(notes=("No GPU: this Mac has no Apple silicon.",))
    try:
        gpu = query_tool(_IOREG, lambda output: _with_usage(gpus[0], output))
    except ToolError as error:
        return Machine(devices=gpus, notes=(str(error),))
    return Machine(devices=(gpu,))


def read_sysctl() -> Machine:
    return query_tool(["sysctl", "hw", "machdep.cpu"], _parse_sysctl)


def _with_usage(gpu: Device, output: str) -> Device | None:
    counts = {name: int(count) for name, count in re.findall(r'"([^"]+)"=(\d+)', output)}
    used, load = counts.get("In use system memory"), counts.get("Device Utilization %")
    return None if coalesce(used, load) is None else replace(gpu, used_bytes=used, load_percent=load)


def parse_macos(output: str) -> Machine | None:
    return _parse_system_profiler(output) or _parse_sysctl(output)


def _parse_sysctl(output: str) -> Machine | None:
    values = parse_pairs(output, "[:=]")
    if "hw.memsize" not in values:
        return None
    chip, memory = as_text(values.get("machdep.cpu.brand_string")), as_bytes(values["hw.memsize"])
    host = Host(
        system="macOS",
        memory_bytes=memory,
        threads=as_int(values.get("hw.physicalcpu")),
        instructions=tuple(name for key, name in _INSTRUCTIONS.items() if values.get(f"hw.optional.{key}") == "1"),
        processor=chip,
        physical_cores=as_int(values.get("hw.physicalcpu")),
        logical_cores=as_int(values.get("hw.logicalcpu")),
    )
    is_apple = "Apple" in (chip or "") or values.get("hw.optional.arm64") == "1"
    return Machine(host=host, devices=(_gpu(chip, memory),) if is_apple else ())


def _parse_system_profiler(output: str) -> Machine | None:
    if not re.search(r'"SP(Displays|Hardware)DataType"', output):
        return None
    report = find_json(output)
    hardware = report.get("SPHardwareDataType", [{}])[0]
    names = [hardware.get("chip_type"), *(card.get("sppci_model") for card in report.get("SPDisplaysDataType", ()))]
    chip = next((name for name in names if name and name.startswith("Apple")), None)
    memory = as_bytes(hardware.get("physical_memory"))
    host = Host(system="macOS", memory_bytes=memory, processor=chip)
    return Machine(host=host, devices=(_gpu(chip, memory),) if chip else ())


def _gpu(chip: str | None, memory: int | None) -> Device:
    return Device(backend="mps", index=0, name=chip, memory_bytes=memory, shared_memory=True)
