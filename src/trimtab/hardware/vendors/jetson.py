"""NVIDIA's Jetson boards, whose GPU uses the host's memory. The older ones have no NVML."""

import re
from pathlib import Path

from trimtab.hardware.machine import Device, Host, Machine
from trimtab.hardware.parsing import MIB, read_kernel_file

_DEVICE_TREE = Path("/proc/device-tree")
_CAPABILITIES = {"tegra210": "5.3", "tegra186": "6.2", "tegra194": "7.2", "tegra234": "8.7", "tegra264": "11.0"}


def read() -> Machine | None:
    chip = re.search(r"nvidia,(tegra\d+)", read_kernel_file(_DEVICE_TREE / "compatible"))
    if not chip or chip[1] not in _CAPABILITIES:
        return None
    name = read_kernel_file(_DEVICE_TREE / "model") or None
    gpu = Device(backend="cuda", index=0, name=name, shared_memory=True, compute_capability=_CAPABILITIES[chip[1]])
    return Machine(devices=(gpu,))


def parse(output: str) -> Machine | None:
    """The last line of tegrastats."""
    lines = list(re.finditer(r"\bRAM (\d+)/(\d+)MB.*", output))
    if not lines:
        return None
    used, total = (int(count) * MIB for count in lines[-1].groups())
    load = re.search(r"GR3D(?:_FREQ)? (\d+)%", lines[-1][0])
    heat = re.search(r"\bgpu@(\d+(?:\.\d+)?)C", lines[-1][0], re.IGNORECASE)
    gpu = Device(
        backend="cuda",
        index=0,
        name="NVIDIA Jetson",
        memory_bytes=total,
        used_bytes=used,
        shared_memory=True,
        load_percent=float(load[1]) if load else None,
        temperature_celsius=float(heat[1]) if heat else None,
    )
    return Machine(host=Host(system="Linux", memory_bytes=total, free_bytes=total - used), devices=(gpu,))
