"""Reads AMD's GPUs with amd-smi, or else rocm-smi. Linux's sysfs gives their order, and what the tool leaves out."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from trimtab.core.nested import get_nested
from trimtab.core.runtime import in_background
from trimtab.hardware.faults import report_errors
from trimtab.hardware.gpu_processes import identify_holders, is_unrelated_pid
from trimtab.hardware.machine import Device, GpuProcess, Machine
from trimtab.hardware.parsing import (
    as_bytes,
    as_int,
    as_number,
    as_pci_address,
    as_text,
    coalesce,
    find_json,
    parse_pairs,
    read_kernel_file,
    scaled,
)
from trimtab.hardware.vendor_tools import ToolError, is_installed, query_tool

_ROCM_SMI = (
    "rocm-smi --showproductname --showuniqueid --showbus --showdriverversion --showuse --showtemp --showpower "
    "--showmaxpower --showmeminfo vram gtt --json"
)
_Entries = dict[int, dict[str, Any]]
_SYS = Path("/sys")
_DEV = Path("/dev")
_APU_TARGETS = re.compile(r"gfx(902|909|90c|1013|103[3567]|1103|115.)")
_APU_NAMES = re.compile(r"MI300A|Radeon(\(TM\))? (\d{3}M|80\d0S|Graphics)\b")


def read_amd() -> Machine:
    kernel = _read_sysfs()
    report, errors = kernel, []
    read_rocm_smi = partial(query_tool, _ROCM_SMI.split(), parse_rocm_smi)
    for tool, read in (("amd-smi", _read_amd_smi), ("rocm-smi", read_rocm_smi)):
        try:
            if is_installed(tool) and (answer := read()).devices:
                report = replace(answer, devices=_in_kernel_order(answer.devices, kernel.devices))
                break
        except ToolError as error:
            errors.append(error)
    if not report.devices:
        return report_errors("rocm", *errors)
    gpus = tuple(map(identify_holders, report.devices))
    return replace(report, devices=gpus, notes=(*map(str, errors), *report.notes))


def _read_amd_smi() -> Machine:
    static, *others = (
        in_background(query_tool, ["amd-smi", command, "--json"], _amd_smi_entries)
        for command in ("static", "metric", "process")
    )
    notes = dict.fromkeys(str(other.exception()) for other in others if other.exception())
    entries = static.result()
    for other in others:
        if not other.exception():
            entries = {index: other.result().get(index, {}) | entry for index, entry in entries.items()}
    return replace(_amd_smi_machine(entries), notes=tuple(notes))


def _in_kernel_order(listed: tuple[Device, ...], kernel: tuple[Device, ...]) -> tuple[Device, ...]:
    """Put the tool's GPUs in the kernel's order, which is the one that masks count in."""
    by_address = {gpu.pci_address: gpu for gpu in listed}
    if len(by_address) != len(listed) or not kernel or any(gpu.pci_address not in by_address for gpu in kernel):
        return listed
    return tuple(_fill_from_sysfs(by_address[gpu.pci_address], gpu) for gpu in kernel)


def _fill_from_sysfs(gpu: Device, other: Device) -> Device:
    missing = [name for name, value in vars(gpu).items() if value in (None, ())]
    gpu = replace(gpu, **{name: getattr(other, name) for name in missing})
    gpu = replace(gpu, holders=tuple(holder for holder in gpu.holders if not is_unrelated_pid(holder.pid)))
    return _with_host_memory(gpu, other.memory_bytes, other.used_bytes) if other.shared_memory else gpu


def parse_amd_smi(output: str) -> Machine | None:
    return _amd_smi_machine(_amd_smi_entries(output)) if re.search(r'"gpu"\s*:\s*\d', output) else None


def _amd_smi_entries(output: str) -> _Entries:
    """Return amd-smi's entry for each GPU. ROCm 6 prints a list, which ROCm 7 puts under `gpu_data`."""
    report = find_json(output)
    entries = report.get("gpu_data", [report]) if isinstance(report, dict) else report
    return {int(entry["gpu"]): entry for entry in entries}


def _amd_smi_machine(entries: _Entries) -> Machine:
    # A driver that is built into the kernel gives the kernel's whole banner.
    driver = next((get_nested(entry, "driver") for entry in entries.values()), None)
    banner = coalesce(get_nested(driver, "version"), get_nested(driver, "driver_version"))
    version = re.search(r"\d+(\.\d+)+", str(banner))
    gpus = tuple(_amd_smi_device(index, entry) for index, entry in entries.items())
    return Machine(devices=gpus, versions={"driver": version[0] if version else None})


def _amd_smi_device(index: int, entry: dict[str, Any]) -> Device:
    def field(parse: Callable[[Any], Any], *paths: str) -> Any:
        """Return the first of the paths that has a value, since they change between versions."""
        return coalesce(*(parse(get_nested(entry, *path.split("/"))) for path in paths))

    memory = partial(field, partial(as_bytes, unit="mb"))
    gpu = Device(
        backend="rocm",
        index=index,
        name=field(as_text, "asic/market_name", "board/product_name"),
        uuid=field(_uuid, "asic/asic_serial"),
        memory_bytes=memory("vram/size", "vram/vram_size_mb", "mem_usage/total_vram"),
        used_bytes=memory("mem_usage/used_vram"),
        free_bytes=memory("mem_usage/free_vram"),
        compute_capability=field(_gfx_target, "asic/target_graphics_version"),
        holders=tuple(
            GpuProcess(pid=pid, memory_bytes=as_bytes(get_nested(process, "process_info", "memory_usage", "vram_mem")))
            for process in entry.get("process_list") or ()
            if (pid := as_int(get_nested(process, "process_info", "pid")))
        ),
        load_percent=field(as_number, "usage/gfx_activity", "usage/gfx_usage"),
        temperature_celsius=field(as_number, "temperature/edge", "temperature/hotspot"),
        power_watts=field(as_number, "power/socket_power", "power/current_socket_power", "power/average_socket_power"),
        power_limit_watts=field(as_number, "limit/socket_power", "limit/ppt0/socket_power_limit", "limit/max_power"),
        pci_address=field(as_pci_address, "bus/bdf", "bdf"),
        numa_node=field(as_int, "numa/node"),
    )
    return with_shared_pool(gpu, memory("mem_usage/total_gtt"), memory("mem_usage/used_gtt"))


def parse_rocm_smi(output: str) -> Machine | None:
    """Parse rocm-smi's JSON, whose keys change their case and wording between versions."""
    if not re.search(r'"card\d+"\s*:', output):
        return None
    report = find_json(output)
    gpus = [_rocm_smi_device(int(key[4:]), values) for key, values in report.items() if re.fullmatch(r"card\d+", key)]
    driver = as_text(get_nested(report, "system", "Driver version"))
    return Machine(devices=tuple(sorted(gpus, key=lambda gpu: gpu.index)), versions={"driver": driver})


def _rocm_smi_device(index: int, entry: dict[str, Any]) -> Device:
    values = {key.lower(): value for key, value in entry.items()}

    def reading(*keys: str) -> float | None:
        return coalesce(*(as_number(values.get(key)) for key in keys))

    names = [as_text(values.get(key)) for key in ("card series", "device name", "card model")]
    gpu = Device(
        backend="rocm",
        index=index,
        # Without a table of PCI names, rocm-smi gives only numbers.
        name=next((name for name in names if name and not name.startswith("0x")), names[0]),
        uuid=_uuid(values.get("unique id")),
        memory_bytes=as_bytes(values.get("vram total memory (b)")),
        used_bytes=as_bytes(values.get("vram total used memory (b)")),
        compute_capability=_gfx_target(values.get("gfx version")),
        load_percent=reading("gpu use (%)"),
        temperature_celsius=reading("temperature (sensor edge) (c)", "temperature (sensor junction) (c)"),
        power_watts=reading("average graphics package power (w)", "current socket graphics package power (w)"),
        power_limit_watts=reading("max graphics package power (w)"),
        pci_address=as_pci_address(values.get("pci bus")),
        numa_node=as_int(values.get("(topology) numa node")),
    )
    pool, used = (as_bytes(values.get(key)) for key in ("gtt total memory (b)", "gtt total used memory (b)"))
    return with_shared_pool(gpu, pool, used)


def _read_sysfs() -> Machine:
    """Read the GPUs from the Linux kernel. This needs no tool, and gives the order in which ROCm numbers them."""
    gpus: list[Device] = []
    for node in sorted(_SYS.glob("class/kfd/kfd/topology/nodes/[0-9]*"), key=lambda node: int(node.name)):
        properties = parse_pairs(read_kernel_file(node / "properties"))
        values = {key: int(value) for key, value in properties.items() if value.isdecimal()}
        render = f"renderD{values.get('drm_render_minor')}"
        # Processors are nodes too, and a container sees the nodes of GPUs that it was not given.
        if values.get("simd_count") and (_DEV / "dri" / render).exists():
            gpus.append(_sysfs_device(len(gpus), node, values, _SYS / "class/drm" / render / "device"))
    return Machine(devices=tuple(gpus), versions={"driver": read_kernel_file(_SYS / "module/amdgpu/version") or None})


def _sysfs_device(index: int, node: Path, values: dict[str, int], folder: Path) -> Device:
    def count(name: str) -> int | None:
        return as_int(read_kernel_file(folder / name))

    def sensor(*names: str) -> float | None:
        paths = (path for name in names for path in folder.glob(f"hwmon/*/{name}"))
        return coalesce(*(as_number(read_kernel_file(path)) for path in paths))

    version, location = values.get("gfx_target_version"), values.get("location_id", 0)
    gpu = Device(
        backend="rocm",
        index=index,
        name=read_kernel_file(folder / "product_name") or None,
        uuid=_uuid(hex(values.get("unique_id", 0))),
        memory_bytes=count("mem_info_vram_total"),
        used_bytes=count("mem_info_vram_used"),
        compute_capability=f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}" if version else None,
        holders=tuple(
            GpuProcess(pid=int(path.parent.name), memory_bytes=used)
            for path in _SYS.glob(f"class/kfd/kfd/proc/[0-9]*/vram_{as_int(read_kernel_file(node / 'gpu_id'))}")
            if (used := as_int(read_kernel_file(path))) and not is_unrelated_pid(int(path.parent.name))
        ),
        load_percent=count("gpu_busy_percent"),
        temperature_celsius=scaled(sensor("temp1_input", "temp2_input"), 1e3),
        power_watts=scaled(sensor("power1_average", "power1_input"), 1e6),
        power_limit_watts=scaled(sensor("power1_cap"), 1e6),
        pci_address=f"{values.get('domain', 0):04x}:{location >> 8:02x}:{location >> 3 & 31:02x}.{location & 7}",
        numa_node=count("numa_node"),
    )
    return with_shared_pool(gpu, count("mem_info_gtt_total"), count("mem_info_gtt_used"))


def _uuid(serial: object) -> str | None:
    """Return a serial number as ROCR_VISIBLE_DEVICES spells it."""
    digits = re.fullmatch(r"0x([0-9a-f]{1,16})", str(serial).lower())
    return f"GPU-{digits[1]:0>16}" if digits and int(digits[1], 16) else None


def _gfx_target(version: object) -> str | None:
    """Return the architecture's name. Some tools write gfx90a as gfx9010, with the last digit in decimal."""
    target = as_text(version)
    return {"gfx9010": "gfx90a", "gfx9012": "gfx90c"}.get(target or "", target)


def with_shared_pool(gpu: Device, pool: int | None, used: int | None) -> Device:
    """Give an APU the host memory that it computes in (GTT), unless the firmware has set more aside for it."""
    target, name = gpu.compute_capability, gpu.name or ""
    if not ("MI300A" in name or (_APU_TARGETS.fullmatch(target) if target else _APU_NAMES.search(name))):
        return gpu
    if pool is None or "MI300A" in name:
        return replace(gpu, shared_memory=True)
    return _with_host_memory(gpu, pool, used) if pool > (gpu.memory_bytes or 0) else gpu


def _with_host_memory(gpu: Device, total: int | None, used: int | None) -> Device:
    return replace(gpu, shared_memory=True, memory_bytes=total, used_bytes=used, free_bytes=None)
