"""Apple silicon: sysctl for the chip and its one pool of memory, and ioreg for readings. Neither needs root."""

import platform
import re
from dataclasses import replace

from trimtab.hardware import vendor_tools
from trimtab.hardware.machine import Device, Host, Machine
from trimtab.hardware.parsing import first, integer, json_in, pairs, size, text

_INSTRUCTIONS = {"avx1_0": "avx", "avx2_0": "avx2", "avx512f": "avx512f", "neon": "neon", "arm.FEAT_BF16": "bf16"}


def read() -> Machine:
    if platform.system() != "Darwin":
        return Machine()
    gpus = ask_sysctl().devices
    if not gpus:
        return Machine(notes=("No GPU: this Mac has no Apple silicon.",))
    try:
        gpu = vendor_tools.query_tool(
            ["ioreg", "-r", "-d", "1", "-w", "0", "-c", "IOAccelerator"], lambda out: _read(gpus[0], out)
        )
    except vendor_tools.ToolError as error:
        return Machine(devices=gpus, notes=(str(error),))
    return Machine(devices=(gpu,))


def ask_sysctl() -> Machine:
    return vendor_tools.query_tool(["sysctl", "hw", "machdep.cpu"], _sysctl)


def _read(gpu: Device, output: str) -> Device | None:
    counts = {name: int(count) for name, count in re.findall(r'"([^"]+)"=(\d+)', output)}
    used, load = counts.get("In use system memory"), counts.get("Device Utilization %")
    return None if first(used, load) is None else replace(gpu, used_bytes=used, load_percent=load)


def parse(output: str) -> Machine | None:
    return _system_profiler(output) or _sysctl(output)


def _sysctl(output: str) -> Machine | None:
    facts = pairs(output, "[:=]")
    if "hw.memsize" not in facts:
        return None
    chip, memory = text(facts.get("machdep.cpu.brand_string")), size(facts["hw.memsize"])
    host = Host(
        system="macOS",
        memory_bytes=memory,
        threads=integer(facts.get("hw.physicalcpu")),
        instructions=tuple(name for key, name in _INSTRUCTIONS.items() if facts.get(f"hw.optional.{key}") == "1"),
        processor=chip,
        physical_cores=integer(facts.get("hw.physicalcpu")),
        logical_cores=integer(facts.get("hw.logicalcpu")),
    )
    is_apple = "Apple" in (chip or "") or facts.get("hw.optional.arm64") == "1"
    return Machine(host=host, devices=(_gpu(chip, memory),) if is_apple else ())


def _system_profiler(output: str) -> Machine | None:
    if not re.search(r'"SP(Displays|Hardware)DataType"', output):
        return None
    report = json_in(output)
    hardware = report.get("SPHardwareDataType", [{}])[0]
    names = [hardware.get("chip_type"), *(card.get("sppci_model") for card in report.get("SPDisplaysDataType", ()))]
    chip = next((name for name in names if name and name.startswith("Apple")), None)
    memory = size(hardware.get("physical_memory"))
    host = Host(system="macOS", memory_bytes=memory, processor=chip)
    return Machine(host=host, devices=(_gpu(chip, memory),) if chip else ())


def _gpu(chip: str | None, memory: int | None) -> Device:
    return Device(backend="mps", index=0, name=chip, memory_bytes=memory, shared_memory=True)
