"""The one device that a plan is for, and how much of its memory the run may take."""

from dataclasses import dataclass

from trimtab.core.errors import InputError
from trimtab.core.text import format_bytes, plural
from trimtab.hardware.machine import Device, Host, Machine
from trimtab.hardware.selection import candidates
from trimtab.hardware.versions import torch_supports
from trimtab.recipe.resource_keys import Resources

_METAL_SHARE = 0.75
"""Of a Mac's memory, roughly what Metal lets one process use."""


@dataclass(frozen=True)
class Target:
    device: Device | None
    """None is the CPU."""
    host: Host
    capacity: int
    bound_by: str
    """What sets the capacity, in words."""
    free: int | None
    """The capacity without `resources.memory_limit`."""
    reason: str | None = None
    resident: int = 0
    """What the run's processes hold of the host's memory already."""
    gpus: tuple[Device, ...] = ()
    """Those of one node that the run may take, emptiest first. `device` is the first."""
    nodes: int = 1

    @property
    def kind(self) -> str:
        return self.device.torch_type if self.device else "cpu"

    @property
    def name(self) -> str:
        if self.device:
            return self.device.name or f"GPU {self.device.index}"
        return f"CPU, {plural(self.host.threads, 'thread')}" if self.host.threads else "CPU"

    @property
    def shares_host_memory(self) -> bool:
        return self.device is None or self.device.shared_memory

    @property
    def flash(self) -> bool:
        return self.device is not None and self.device.backend == "cuda" and self._has("bfloat16")

    @property
    def packs_weights(self) -> bool:
        return self.device is None and any(name.startswith("avx2") for name in self.host.instructions)

    def settle_dtype(self, wanted: str) -> str:
        if self.kind in ("cpu", "mps"):
            return "float32" if wanted == "auto" else wanted
        if wanted == "bfloat16" and not self._has("bfloat16"):  # Cards before Ampere (T4, V100) only emulate it.
            raise InputError(f"tuning.dtype: the {self.name} has no bfloat16. Use float16 or auto.")
        return wanted if wanted != "auto" else next(filter(self._has, ("bfloat16", "float16")), "float32")

    def _has(self, precision: str) -> bool:
        """A card that does not say is taken to be a recent one."""
        return self.device is not None and precision in (self.device.precisions or (precision,))


def choose_target(machine: Machine, pinned: Resources, *, is_here: bool, resident: int = 0) -> Target:
    """The emptiest GPU that the recipe allows and, on this machine, torch can use. Failing that, the CPU."""
    gpus = candidates(machine, pinned.device, pinned.devices)
    if is_here:
        usable = tuple(gpu for gpu in gpus if torch_supports(machine, gpu.backend))
        gpus = usable or (gpus if pinned.device or pinned.devices else ())  # The pre-flight check explains the rest.
    # A processor's own GPU may see more memory than a card beside it, and is far slower.
    cards = tuple(gpu for gpu in gpus if not gpu.shared_memory) or gpus
    rooms = [(_room(gpu, machine.host, resident), gpu) for gpu in cards or (None,)]
    rooms.sort(key=lambda pair: -(pair[0][0] or 0))
    (capacity, bound_by), device = rooms[0]
    free = capacity
    if pinned.memory_limit and pinned.memory_limit <= (capacity or pinned.memory_limit):
        capacity, bound_by = pinned.memory_limit, "resources.memory_limit"
    if capacity is None:
        raise InputError(
            f"The memory of {device.name or 'the GPU' if device else 'this machine'} is not known. "
            "Give it as resources.memory_limit, such as resources.memory_limit=24GiB."
        )
    reason = None
    if device and len(gpus) * machine.nodes > 1:
        reason = (
            f"One GPU of {len(gpus) * machine.nodes:,}, since a run uses only one: number {device.index}, "
            f"which has the most free memory ({format_bytes(free or capacity)})."
        )
    alike = tuple(gpu for _, gpu in rooms if gpu and device and gpu.backend == device.backend)
    return Target(device, machine.host, capacity, bound_by, free, reason, resident, alike, machine.nodes)


def _room(device: Device | None, host: Host, resident: int) -> tuple[int | None, str]:
    total, free = (device.memory_bytes, device.free_bytes) if device else (host.memory_bytes, host.free_bytes)
    if free is not None and (device is None or device.shared_memory):
        free += resident  # A prediction counts this process too.
    if device and device.backend == "mps" and total and total * _METAL_SHARE <= (free or total):
        return int(total * _METAL_SHARE), "what macOS lets the GPU use"
    return (total, "the whole memory") if free is None or free >= (total or free + 1) else (free, "the free memory")
