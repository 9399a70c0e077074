"""The devices that a run may use, and how much of their memory it may take."""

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
"""This is roughly the share of a Mac's memory that Metal lets one process use."""
_TYPICAL_GPUS_PER_NODE = 8
_GPU_KINDS = {
    "cuda": "an NVIDIA GPU other than a single H100",
    "rocm": "an AMD GPU",
    "xpu": "an Intel GPU",
    "mps": "an Apple GPU",
}


@dataclass(frozen=True)
class _DeviceMemory:
    device: Device | None
    free: int | None
    source: str


@dataclass(frozen=True)
class DeviceBudget:
    """The devices that a run may choose from. Its properties describe the fullest of those that are `in_use`."""

    node_devices: tuple[_DeviceMemory, ...]
    """The devices of one node, those with the most free memory first. A node without a GPU has one, its CPU."""
    host: Host
    limit: int | None = None
    resident_bytes: int = 0
    """The host memory that the run's processes already hold."""
    nodes: int = 1
    has_ray: bool = True
    in_use: int = 1
    torch_threads: int | None = None
    """The threads that torch has in this process. None for a cluster, and for any machine but this one."""

    def using(self, devices: int) -> Self:
        return replace(self, in_use=devices)

    def scaled_to(self, gpus: int) -> Self:
        """Return the budget of an imagined machine that has this many copies of the best GPU."""
        per_node = len(self.node_devices)
        if self.nodes == 1 and not self.shares_host_memory:
            per_node = max(per_node, _TYPICAL_GPUS_PER_NODE)
        devices = self.node_devices[:1] * min(gpus, per_node)
        return replace(self, node_devices=devices, nodes=-(-gpus // len(devices)), has_ray=True, in_use=1)

    @property
    def count(self) -> int:
        return len(self.node_devices) * self.nodes

    @property
    def usable_count(self) -> int:
        return self.count if self.has_ray else 1

    @property
    def gpus(self) -> tuple[Device, ...]:
        """The GPUs in use on one node."""
        return tuple(memory.device for memory in self.node_devices[: self.in_use] if memory.device)

    @property
    def per_node(self) -> int:
        """The most workers and samplers that run on one node."""
        if self.device or self.nodes == 1:
            return len(self.gpus) or self.in_use
        return min(self.in_use, max(1, (self.host.threads or 1) // self.threads))

    @property
    def threads(self) -> int:
        """The threads of each worker and sampler: its share of the cores, but no more than this process has."""
        share = max(1, (self.host.threads or 4) // (len(self.gpus) or -(-self.in_use // self.nodes)))
        return min(share, self.torch_threads or share)

    @property
    def device(self) -> Device | None:
        """The GPU, or None for the CPU."""
        return self._fullest.device

    @property
    def free(self) -> int | None:
        """The capacity that the device would have without `resources.memory_limit`."""
        return self._fullest.free

    @property
    def capacity(self) -> int:
        return min(size for size in (self.limit, self.free) if size is not None)

    @property
    def capacity_source(self) -> str:
        """A phrase that says what sets the capacity."""
        return "resources.memory_limit" if self.capacity == self.limit else self._fullest.source

    @property
    def kind(self) -> str:
        """torch's device type, which is `cuda` for AMD's GPUs too. `backend` tells the two apart."""
        return self.device.torch_type if self.device else "cpu"

    @property
    def backend(self) -> str:
        return self.device.backend if self.device else "cpu"

    @property
    def name(self) -> str:
        if self.device:
            return self.device.name or f"GPU {self.device.index}"
        if self.in_use == 1 and self.torch_threads:
            return f"CPU, {plural(self.torch_threads, 'thread')}"
        return f"CPU, {plural(self.threads * self.in_use, 'thread')}" if self.host.threads else "CPU"

    @property
    def unchecked_kind(self) -> str | None:
        """A phrase for this kind of device, if no prediction has ever been compared with a run on one."""
        if self.device:
            is_one_h100 = "H100" in (self.device.name or "") and self.in_use == 1
            return None if is_one_h100 else _GPU_KINDS[self.device.backend]
        is_x86 = any(name.startswith("avx") for name in self.host.instructions)
        return None if self.host.system == "Linux" and is_x86 else "a CPU other than x86 under Linux"

    @property
    def shares_host_memory(self) -> bool:
        return self.device is None or self.device.shared_memory

    def supports(self, dtype: str | None) -> bool:
        """Whether `choose_dtype` accepts it. GPUs before Ampere (T4, V100) only emulate bfloat16."""
        return dtype != "bfloat16" or self.device is None or self.kind == "mps" or _supports(self.device, dtype)

    def choose_dtype(self, wanted: str) -> str:
        """Return the dtype that `tuning.dtype` means on this device, whatever the model."""
        device = self.device
        if device is None or self.kind == "mps":
            # On a Mac, bfloat16 also needs macOS 14, but so does every version of torch that trimtab supports.
            has_bfloat16 = device and "bfloat16" in (device.precisions or ())
            best = "bfloat16" if has_bfloat16 else "float32"
        elif not self.supports(wanted):
            remedy = "Use auto, float16 or float32."
            raise InputError(f"the {self.name} has no bfloat16.", key="tuning.dtype", remedy=remedy)
        else:
            best = next((dtype for dtype in ("bfloat16", "float16") if _supports(device, dtype)), "float32")
        return best if wanted == "auto" else wanted

    @property
    def _fullest(self) -> _DeviceMemory:
        return self.node_devices[: self.in_use][-1]


def device_budget(machine: Machine, pinned: ResourcesConfig, *, is_here: bool, resident_bytes: int = 0) -> DeviceBudget:
    """Return the GPUs that the recipe allows, or else the CPU. With `is_here`, torch must support them too."""
    gpus = select_gpus(machine, pinned.device, pinned.devices)
    if is_here:
        usable = tuple(gpu for gpu in gpus if torch_supports(machine, gpu.backend))
        if usable or not (pinned.device or pinned.devices):  # The pre-flight check explains an unusable pinned GPU.
            gpus = usable
    # An integrated GPU may see more memory than a discrete one beside it, but it is far slower.
    gpus = tuple(gpu for gpu in gpus if not gpu.shared_memory) or gpus
    memories = [_device_memory(gpu, machine.host, resident_bytes) for gpu in gpus or (None,)]
    best, *others = sorted(memories, key=lambda memory: -(memory.free or 0))
    if best.free is None and not pinned.memory_limit:
        name = (best.device.name or "the GPU") if best.device else "this machine"
        remedy = "Give it as resources.memory_limit, such as resources.memory_limit=24GiB."
        raise InputError(f"The memory of {name} is not known.", remedy=remedy)
    peers = [other for other in others if _can_join(best.device, other.device) and (other.free or pinned.memory_limit)]
    has_ray = not is_here or find_spec("ray") is not None
    return DeviceBudget((best, *peers), machine.host, pinned.memory_limit, resident_bytes, machine.nodes, has_ray)


def _supports(gpu: Device, dtype: str) -> bool:
    """A GPU that does not report its dtypes is assumed to be a recent one."""
    return not gpu.precisions or dtype in gpu.precisions


def _can_join(first: Device | None, other: Device | None) -> bool:
    """Return whether a run on the `first` GPU can use the `other` too."""
    if not (first and other) or first.backend != other.backend or first.shared_memory:
        return False
    return all(_supports(other, dtype) for dtype in {"bfloat16", "float16"} & set(first.precisions or ()))


def _device_memory(gpu: Device | None, host: Host, resident_bytes: int) -> _DeviceMemory:
    total, free = (gpu or host).memory_bytes, (gpu or host).free_bytes
    if free is not None and (gpu is None or gpu.shared_memory):
        free += resident_bytes  # A prediction counts this process too.
    if gpu and gpu.backend == "mps" and total and total * _METAL_SHARE <= (free or total):
        return _DeviceMemory(gpu, int(total * _METAL_SHARE), "what macOS lets the GPU use")
    if free is None or (total and free >= total):
        return _DeviceMemory(gpu, total, f"all of the {'GPU' if gpu else 'machine'}'s memory")
    return _DeviceMemory(gpu, free, "the free memory")
