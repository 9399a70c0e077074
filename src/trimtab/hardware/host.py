"""The processor, memory and disk, as far as this process may use them."""

import ctypes
import os
import platform
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from trimtab.hardware import cgroups
from trimtab.hardware.machine import Host
from trimtab.hardware.parsing import pairs, read_kernel_file
from trimtab.hardware.vendor_tools import ToolError
from trimtab.hardware.vendors import apple

_CPUINFO = Path("/proc/cpuinfo")
_CPUS = Path("/sys/devices/system/cpu")
_LINUX_FLAGS = ("avx", "avx2", "avx512f", "avx512_bf16", "amx_bf16", "asimd", "sve", "sve2", "bf16")
_WINDOWS_FEATURES = {"avx": 39, "avx2": 40, "avx512f": 41, "neon": 19}


def read_host(folder: Path = Path()) -> Host:
    total, free = host_memory()
    logical, physical = psutil.cpu_count(), psutil.cpu_count(logical=False)
    processor, instructions = _processor()
    return Host(
        system=system_name(),
        memory_bytes=total,
        free_bytes=free,
        threads=_threads(physical, logical),
        instructions=instructions,
        free_disk_bytes=free_disk(folder),
        processor=processor,
        physical_cores=physical,
        logical_cores=logical,
        load_percent=_load_percent(logical),
    )


def system_name() -> str:
    if platform.system() == "Linux" and "microsoft" in platform.release().lower():
        return "WSL"
    return "macOS" if platform.system() == "Darwin" else platform.system()


def host_memory() -> tuple[int, int]:
    """Total and free bytes."""
    memory = psutil.virtual_memory()
    return cgroups.memory_within_limits(memory.total, memory.available)


def free_disk(folder: Path) -> int | None:
    """The folder need not exist yet."""
    with suppress(OSError):
        folder = folder.absolute()
        return shutil.disk_usage(next((path for path in (folder, *folder.parents) if path.exists()), folder)).free
    return None


def _threads(physical: int | None, logical: int | None) -> int | None:
    limits = [physical or logical]
    if hasattr(os, "sched_getaffinity"):
        allowed = os.sched_getaffinity(0)
        limits.append(len({read_kernel_file(_CPUS / f"cpu{n}/topology/thread_siblings_list") or n for n in allowed}))
    elif hasattr(psutil.Process, "cpu_affinity"):
        limits.append(len(psutil.Process().cpu_affinity()))
    if quota := cgroups.cpu_quota():
        limits.append(max(1, int(quota)))
    return min(filter(None, limits), default=None)


def _load_percent(logical: int | None) -> float | None:
    if logical and hasattr(os, "getloadavg"):
        with suppress(OSError):
            return round(100 * os.getloadavg()[0] / logical, 1)
    return None


def _processor() -> tuple[str | None, tuple[str, ...]]:
    """Its name and vector instructions."""
    if sys.platform == "win32":
        present = ctypes.windll.kernel32.IsProcessorFeaturePresent
        return platform.processor() or None, tuple(name for name, code in _WINDOWS_FEATURES.items() if present(code))
    if platform.system() == "Darwin":
        with suppress(ToolError):  # The search for a GPU reports it.
            host = apple.ask_sysctl().host
            return host.processor, host.instructions
    facts = pairs(read_kernel_file(_CPUINFO).partition("\n\n")[0], ":")
    flags = facts.get("flags", facts.get("Features", "")).split()
    return facts.get("model name"), tuple(flag.replace("asimd", "neon") for flag in _LINUX_FLAGS if flag in flags)
