"""The limits that a container or a job scheduler puts on this process, under either version of Linux's cgroups."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from trimtab.hardware.parsing import first, integer, pairs, read_kernel_file

PROCESS = Path("/proc/self")


def memory_within_limits(total: int, free: int) -> tuple[int, int]:
    for group in _groups("memory"):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            if (limit := integer(read_kernel_file(group / name))) is not None:
                total, free = min(total, limit), min(free, max(0, limit - _memory_used(group)))
    return total, free


def _memory_used(group: Path) -> int:
    """Without cached files, which the kernel gives up on demand."""
    used = (
        first(*(integer(read_kernel_file(group / name)) for name in ("memory.current", "memory.usage_in_bytes"))) or 0
    )
    counts = pairs(read_kernel_file(group / "memory.stat"))
    cached = (integer(counts.get(f"total_{kind}", counts.get(kind))) or 0 for kind in ("active_file", "inactive_file"))
    return max(0, used - sum(cached))


def cpu_quota() -> float | None:
    """In cores."""
    quotas = []
    for group in _groups("cpu"):
        words = read_kernel_file(group / "cpu.max").split() or [
            read_kernel_file(group / f"cpu.cfs_{name}_us") for name in ("quota", "period")
        ]
        if (quota := integer(words[0])) and (period := integer(words[-1])):
            quotas.append(quota / period)
    return min(quotas, default=None)


def _groups(controller: str) -> Iterator[Path]:
    """This process's group and those above it, since a limit on any of them binds."""
    paths = {}
    for line in read_kernel_file(PROCESS / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in read_kernel_file(PROCESS / "mountinfo").splitlines():
        place, _, source = (part.split(" ") for part in line.partition(" - "))
        kind = source[0]
        if kind in paths and (kind == "cgroup2" or controller in source[-1].split(",")):
            root, mount = place[3:5]
            # A container often has only its own group mounted, and is still told the host's path to it.
            inner = paths[kind].relative_to(root) if paths[kind].is_relative_to(root) else PurePosixPath()
            yield from (Path(mount, level) for level in (inner, *inner.parents))
