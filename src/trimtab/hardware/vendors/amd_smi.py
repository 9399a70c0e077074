"""The JSON of amd-smi's static, metric and process commands."""

import re
from typing import Any

from trimtab.hardware.machine import Device, GpuProcess, Machine
from trimtab.hardware.parsing import first, get_nested, integer, json_in, number, pci_address, size, text
from trimtab.hardware.vendors.amd_cards import target_of, uuid_of, with_shared_pool

Entries = dict[int, dict[str, Any]]


def parse(output: str) -> Machine | None:
    return machine_of(entries_in(output)) if re.search(r'"gpu"\s*:\s*\d', output) else None


def entries_in(output: str) -> Entries:
    """What it says of each GPU. ROCm 6 prints a list, which ROCm 7 puts under gpu_data."""
    found = json_in(output)
    entries = found.get("gpu_data", [found]) if isinstance(found, dict) else found
    return {int(entry["gpu"]): entry for entry in entries}


def machine_of(entries: Entries) -> Machine:
    # A driver that is built into the kernel gives the kernel's whole banner.
    driver = next((get_nested(entry, "driver") for entry in entries.values()), None)
    version = re.search(r"\d+(\.\d+)+", str(first(get_nested(driver, "version"), get_nested(driver, "driver_version"))))
    cards = tuple(_card(index, entry) for index, entry in entries.items())
    return Machine(devices=cards, versions={"driver": version[0] if version else None})


def _card(index: int, entry: dict[str, Any]) -> Device:
    def memory(*path: str) -> int | None:
        return size(get_nested(entry, *path), "mb")

    def reading(section: str, *paths: str) -> float | None:
        return first(*(number(get_nested(entry, section, *path.split("/"))) for path in paths))

    card = Device(
        backend="rocm",
        index=index,
        name=first(text(get_nested(entry, "asic", "market_name")), text(get_nested(entry, "board", "product_name"))),
        uuid=uuid_of(get_nested(entry, "asic", "asic_serial")),
        memory_bytes=first(memory("vram", "size"), memory("vram", "vram_size_mb"), memory("mem_usage", "total_vram")),
        used_bytes=memory("mem_usage", "used_vram"),
        free_bytes=memory("mem_usage", "free_vram"),
        compute_capability=target_of(get_nested(entry, "asic", "target_graphics_version")),
        holders=tuple(
            GpuProcess(pid=pid, memory_bytes=size(get_nested(process, "process_info", "memory_usage", "vram_mem")))
            for process in entry.get("process_list") or ()
            if (pid := integer(get_nested(process, "process_info", "pid")))
        ),
        load_percent=reading("usage", "gfx_activity", "gfx_usage"),
        temperature_celsius=reading("temperature", "edge", "hotspot"),
        power_watts=reading("power", "socket_power", "current_socket_power", "average_socket_power"),
        power_limit_watts=reading("limit", "socket_power", "ppt0/socket_power_limit", "max_power"),
        pci_address=pci_address(first(get_nested(entry, "bus", "bdf"), entry.get("bdf"))),
        numa_node=integer(get_nested(entry, "numa", "node")),
    )
    return with_shared_pool(card, memory("mem_usage", "total_gtt"), memory("mem_usage", "used_gtt"))
