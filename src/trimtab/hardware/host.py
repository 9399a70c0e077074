"""Reads the CPU, memory and disk that this process may use, within the cgroup limits of a container or a job."""

import ctypes
import os
import platform
import shutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

from trimtab.hardware.machine import Host
from trimtab.hardware.parsing import as_int, parse_pairs, read_kernel_file
from trimtab.hardware.vendor_tools import ToolError
from trimtab.hardware.vendors import apple

_CPUINFO = Path("/proc/cpuinfo")
_CPUS = Path("/sys/devices/system/cpu")
_LINUX_FLAGS = ("avx", "avx2", "avx512f", "avx512_bf16", "amx_bf16", "asimd", "sve", "sve2", "bf16")
_WINDOWS_FEATURES = {"avx": 39, "avx2": 40, "avx512f": 41, "neon": 19}
_PROC_SELF = Path("/proc/self")


def read_host() -> Host:
    total, free = host_memory()
    logical, physical = psutil.cpu_count(), psutil.cpu_count(logical=False)
    processor, instructions = _processor()
    return Host(
        system=_system_name(),
        memory_bytes=total,
        free_bytes=free,
        threads=_usable_cores(physical, logical),
        instructions=instructions,
        free_disk_bytes=free_disk(Path()),
        processor=processor,
        physical_cores=physical,
        logical_cores=logical,
        load_percent=_load_percent(logical),
    )


def _system_name() -> str:
    if platform.system() == "Linux" and "microsoft" in platform.release().lower():
        return "WSL"
    return "macOS" if platform.system() == "Darwin" else platform.system()


def host_memory() -> tuple[int, int]:
    """Return the total and the free bytes."""
    memory = psutil.virtual_memory()
    total, free = memory.total, memory.available
    for group in _cgroups("memory"):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            if (limit := as_int(read_kernel_file(group / name))) is not None:
                total, free = min(total, limit), min(free, max(0, limit - _memory_used(group)))
    return total, free


def free_disk(folder: Path) -> int | None:
    """Return the free bytes on a folder's disk. The folder need not exist yet."""
    with suppress(OSError):
        folder = folder.absolute()
        return shutil.disk_usage(next((path for path in (folder, *folder.parents) if path.exists()), folder)).free
    return None


def _usable_cores(physical: int | None, logical: int | None) -> int | None:
    limits = [physical or logical]
    if hasattr(os, "sched_getaffinity"):
        allowed = os.sched_getaffinity(0)
        limits.append(len({read_kernel_file(_CPUS / f"cpu{n}/topology/thread_siblings_list") or n for n in allowed}))
    elif hasattr(psutil.Process, "cpu_affinity"):
        limits.append(len(psutil.Process().cpu_affinity()))
    if quota := _cpu_quota():
        limits.append(max(1, int(quota)))
    return min(filter(None, limits), default=None)


def _load_percent(logical: int | None) -> float | None:
    if logical and hasattr(os, "getloadavg"):
        with suppress(OSError):
            return round(100 * os.getloadavg()[0] / logical, 1)
    return None


def _processor() -> tuple[str | None, tuple[str, ...]]:
    """Return the processor's name and its vector instruction sets."""
    if sys.platform == "win32":
        present = ctypes.windll.kernel32.IsProcessorFeaturePresent
        return platform.processor() or None, tuple(name for name, code in _WINDOWS_FEATURES.items() if present(code))
    if platform.system() == "Darwin":
        with suppress(ToolError):  # `read_apple` reports the error.
            host = apple.read_sysctl().host
            return host.processor, host.instructions
    fields = parse_pairs(read_kernel_file(_CPUINFO).partition("\n\n")[0], ":")
    flags = fields.get("flags", fields.get("Features", "")).split()
    return fields.get("model name"), tuple(flag.replace("asimd", "neon") for flag in _LINUX_FLAGS if flag in flags)


def _memory_used(group: Path) -> int:
    """Return a cgroup's memory use without the page cache, which the kernel frees on demand."""
    used = as_int(read_kernel_file(group / "memory.current") or read_kernel_file(group / "memory.usage_in_bytes")) or 0
    counts = parse_pairs(read_kernel_file(group / "memory.stat"))
    cached = (as_int(counts.get(f"total_{kind}", counts.get(kind))) or 0 for kind in ("active_file", "inactive_file"))
    return max(0, used - sum(cached))


def _cpu_quota() -> float | None:
    """Return the tightest CPU quota, in cores."""
    quotas = []
    for group in _cgroups("cpu"):
        values = read_kernel_file(group / "cpu.max").split()
        values = values or [read_kernel_file(group / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
        if (quota := as_int(values[0])) and (period := as_int(values[-1])):
            quotas.append(quota / period)
    return min(quotas, default=None)


def _cgroups(controller: str) -> Iterator[Path]:
    """Yield this process's cgroup and its ancestors, under cgroups v1 or v2. A limit on any of them applies."""
    paths = {}
    for line in read_kernel_file(_PROC_SELF / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in read_kernel_file(_PROC_SELF / "mountinfo").splitlines():
        mount_fields, _, source = (part.split(" ") for part in line.partition(" - "))
        kind = source[0]
        if kind in paths and (kind == "cgroup2" or controller in source[-1].split(",")):
            root, mount = mount_fields[3:5]
            # A container often has only its own group mounted, and is still told the host's path to it.
            inner = paths[kind].relative_to(root) if paths[kind].is_relative_to(root) else PurePosixPath()
            yield from (Path(mount, level) for level in (inner, *inner.parents))
