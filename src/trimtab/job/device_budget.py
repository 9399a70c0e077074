"""The devices that a plan is for, and how much of their memory the run may take."""

from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Self

from trimtab.core.errors import InputError
from trimtab.core.text import plural
from trimtab.hardware.machine import Device, Host, Machine
from trimtab.hardware.selection import select_gpus
from trimtab.hardware.versions import torch_supports
from trimtab.recipe.resources import ResourcesConfig

_METAL_SHARE = 0.75
"""Of a Mac's memory, roughly what Metal lets one process use."""
_USUAL_NODE = 8
_GPU_KINDS = {"cuda": "an NVIDIA GPU", "rocm": "an AMD GPU", "xpu": "an Intel GPU", "mps": "an Apple GPU"}


@dataclass(frozen=True)
class _Room:
    device: Device | None
    free: int | None
    bound_by: str


@dataclass(frozen=True)
class DeviceBudget:
    node_devices: tuple[_Room, ...]
    """The devices of one node that the run may take, emptiest first."""
    host: Host
    limit: int | None = None
    resident_bytes: int = 0
    """What the run's processes hold of the host's memory already."""
    nodes: int = 1
    may_spread: bool = True
    """False where Ray is not installed."""
    taken: int = 1
    """How many devices the run has. The properties describe the fullest of them."""
    torch_threads: int | None = None
    """How many threads torch has in this process. None for a cluster, and for a machine that is not this one."""

    def taking(self, devices: int) -> Self:
        return replace(self, taken=devices)

    def grown_to(self, gpus: int) -> Self:
        """So many like its emptiest GPU, in nodes as large as its own, or as usual."""
        most = (
            len(self.node_devices)
            if self.nodes > 1 or self.shares_host_memory
            else max(len(self.node_devices), _USUAL_NODE)
        )
        rooms = self.node_devices[:1] * min(gpus, most)
        return replace(self, node_devices=rooms, nodes=-(-gpus // len(rooms)), may_spread=True, taken=1)

    @property
    def count(self) -> int:
        """Of GPUs. A node without one counts as one device."""
        return len(self.node_devices) * self.nodes

    @property
    def gpus(self) -> tuple[Device, ...]:
        """Those taken of one node."""
        return tuple(room.device for room in self.node_devices[: self.taken] if room.device)

    @property
    def per_node(self) -> int:
        """The most of the run's workers and samplers on one node."""
        if self.device or self.nodes == 1:
            return len(self.gpus) or self.taken
        return min(self.taken, max(1, (self.host.threads or 1) // self.threads))

    @property
    def threads(self) -> int:
        """How many threads each worker and sampler gets: its share of the cores, and no more than this process has."""
        share = max(1, (self.host.threads or 4) // (len(self.gpus) or -(-self.taken // self.nodes)))
        return min(share, self.torch_threads or share)

    @property
    def device(self) -> Device | None:
        """None is the CPU."""
        return self._room.device

    @property
    def free(self) -> int | None:
        """The capacity without `resources.memory_limit`."""
        return self._room.free

    @property
    def capacity(self) -> int:
        return min(size for size in (self.limit, self.free) if size is not None)

    @property
    def bound_by(self) -> str:
        """What sets the capacity, in words."""
        return "resources.memory_limit" if self.capacity == self.limit else self._room.bound_by

    @property
    def _room(self) -> _Room:
        return self.node_devices[min(self.taken, len(self.node_devices)) - 1]

    @property
    def kind(self) -> str:
        return self.device.torch_type if self.device else "cpu"

    @property
    def backend(self) -> str:
        """Unlike `kind`, it tells AMD's cards from NVIDIA's."""
        return self.device.backend if self.device else "cpu"

    @property
    def name(self) -> str:
        if self.device:
            return self.device.name or f"GPU {self.device.index}"
        if self.taken == 1 and self.torch_threads:
            return f"CPU, {plural(self.torch_threads, 'thread')}"
        return f"CPU, {plural(self.threads * self.taken, 'thread')}" if self.host.threads else "CPU"

    @property
    def unchecked_kind(self) -> str | None:
        """Names this kind of device if no prediction was ever compared with a run on one."""
        if self.device:
            return _GPU_KINDS[self.device.backend]
        is_x86 = any(name.startswith("avx") for name in self.host.instructions)
        return None if self.host.system == "Linux" and is_x86 else "a CPU other than x86 under Linux"

    @property
    def shares_host_memory(self) -> bool:
        return self.device is None or self.device.shared_memory

    @property
    def flash(self) -> bool:
        return self.device is not None and self.device.has_flash_attention

    @property
    def packs_weights(self) -> bool:
        return self.device is None and self.host.has_avx2

    def settle_dtype(self, wanted: str) -> str:
        """Return the dtype that `tuning.dtype` means on this device, whatever the model."""
        # bfloat16 also needs macOS 14, without which no torch that we support uses the GPU at all.
        if wanted == "auto" and self.kind == "mps" and self.device and "bfloat16" in (self.device.precisions or ()):
            return "bfloat16"
        if self.kind in ("cpu", "mps"):
            return "float32" if wanted == "auto" else wanted
        if wanted == "bfloat16" and not self._has("bfloat16"):  # Cards before Ampere (T4, V100) only emulate it.
            raise InputError(f"tuning.dtype: the {self.name} has no bfloat16. Use auto, float16 or float32.")
        return wanted if wanted != "auto" else next(filter(self._has, ("bfloat16", "float16")), "float32")

    def _has(self, precision: str) -> bool:
        """A card that does not say is taken to be a recent one."""
        return self.device is not None and precision in (self.device.precisions or (precision,))


def device_budget(machine: Machine, pinned: ResourcesConfig, *, is_here: bool, resident_bytes: int = 0) -> DeviceBudget:
    """The GPUs that the recipe allows and, on this machine, torch can use. Failing those, the CPU."""
    gpus = select_gpus(machine, pinned.device, pinned.devices)
    if is_here:
        usable = tuple(gpu for gpu in gpus if torch_supports(machine, gpu.backend))
        gpus = usable or (gpus if pinned.device or pinned.devices else ())  # The pre-flight check explains the rest.
    # A processor's own GPU may see more memory than a card beside it, and is far slower.
    cards = tuple(gpu for gpu in gpus if not gpu.shared_memory) or gpus
    rooms = [_Room(gpu, *_room(gpu, machine.host, resident_bytes)) for gpu in cards or (None,)]
    first, *others = sorted(rooms, key=lambda room: -(room.free or 0))
    if first.free is None and not pinned.memory_limit:
        raise InputError(
            f"The memory of {first.device.name or 'the GPU' if first.device else 'this machine'} is not known. "
            "Give it as resources.memory_limit, such as resources.memory_limit=24GiB."
        )
    alike = (room for room in others if _can_work_together(first, room) and (room.free or pinned.memory_limit))
    may_spread = not is_here or find_spec("ray") is not None
    return DeviceBudget((first, *alike), machine.host, pinned.memory_limit, resident_bytes, machine.nodes, may_spread)


def _can_work_together(first: _Room, second: _Room) -> bool:
    one, other = first.device, second.device
    if not (one and other) or one.backend != other.backend or one.shared_memory:
        return False
    return all(each in (other.precisions or (each,)) for each in {"bfloat16", "float16"} & set(one.precisions or ()))


def _room(device: Device | None, host: Host, resident_bytes: int) -> tuple[int | None, str]:
    total, free = (device.memory_bytes, device.free_bytes) if device else (host.memory_bytes, host.free_bytes)
    if free is not None and (device is None or device.shared_memory):
        free += resident_bytes  # A prediction counts this process too.
    if device and device.backend == "mps" and total and total * _METAL_SHARE <= (free or total):
        return int(total * _METAL_SHARE), "what macOS lets the GPU use"
    return (total, "the whole memory") if free is None or free >= (total or free + 1) else (free, "the free memory")
