"""AMD's GPUs as the Linux kernel shows them. It needs no tool, and has the order in which ROCm numbers them."""

from pathlib import Path

from trimtab.hardware.holders import is_namesake
from trimtab.hardware.machine import Device, GpuProcess, Machine
from trimtab.hardware.parsing import first, integer, number, pairs, read_kernel_file, scaled
from trimtab.hardware.vendors.amd_cards import uuid_of, with_shared_pool

SYS = Path("/sys")
DEV = Path("/dev")


def read() -> Machine:
    cards: list[Device] = []
    for node in sorted(SYS.glob("class/kfd/kfd/topology/nodes/[0-9]*"), key=lambda node: int(node.name)):
        facts = {
            key: int(value) for key, value in pairs(read_kernel_file(node / "properties")).items() if value.isdecimal()
        }
        render = f"renderD{facts.get('drm_render_minor')}"
        # Processors are nodes too, and a container sees the nodes of GPUs that it was not given.
        if facts.get("simd_count") and (DEV / "dri" / render).exists():
            cards.append(_card(len(cards), node, facts, SYS / "class/drm" / render / "device"))
    return Machine(devices=tuple(cards), versions={"driver": read_kernel_file(SYS / "module/amdgpu/version") or None})


def _card(index: int, node: Path, facts: dict[str, int], folder: Path) -> Device:
    def count(name: str) -> int | None:
        return integer(read_kernel_file(folder / name))

    def sensor(*names: str) -> float | None:
        return first(*(number(read_kernel_file(path)) for name in names for path in folder.glob(f"hwmon/*/{name}")))

    version, place = facts.get("gfx_target_version"), facts.get("location_id", 0)
    card = Device(
        backend="rocm",
        index=index,
        name=read_kernel_file(folder / "product_name") or None,
        uuid=uuid_of(hex(facts.get("unique_id", 0))),
        memory_bytes=count("mem_info_vram_total"),
        used_bytes=count("mem_info_vram_used"),
        compute_capability=f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}" if version else None,
        holders=tuple(
            GpuProcess(pid=int(path.parent.name), memory_bytes=held)
            for path in SYS.glob(f"class/kfd/kfd/proc/[0-9]*/vram_{integer(read_kernel_file(node / 'gpu_id'))}")
            if (held := integer(read_kernel_file(path))) and not is_namesake(int(path.parent.name))
        ),
        load_percent=count("gpu_busy_percent"),
        temperature_celsius=scaled(sensor("temp1_input", "temp2_input"), 1e3),
        power_watts=scaled(sensor("power1_average", "power1_input"), 1e6),
        power_limit_watts=scaled(sensor("power1_cap"), 1e6),
        pci_address=f"{facts.get('domain', 0):04x}:{place >> 8:02x}:{place >> 3 & 31:02x}.{place & 7}",
        numa_node=count("numa_node"),
    )
    return with_shared_pool(card, count("mem_info_gtt_total"), count("mem_info_gtt_used"))
