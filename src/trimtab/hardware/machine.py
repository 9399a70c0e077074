"""The records that describe a machine at one moment. A field that could not be read is None.

Their field names are public, through `trimtab.detect()` and `trimtab doctor --json`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NoReturn

Backend = Literal["cuda", "rocm", "xpu", "mps"]


@dataclass(frozen=True, kw_only=True)
class GpuProcess:
    """A process that holds some of a GPU's memory."""

    pid: int
    name: str | None = None
    user: str | None = None
    memory_bytes: int | None = None
    graphics: bool = False
    """Whether it draws with the device, as a desktop or a browser does."""


@dataclass(frozen=True, kw_only=True)
class Device:
    """One GPU, or one MIG instance of a GPU."""

    backend: Backend
    index: int
    """The physical index, which the vendor's tool shows and `resources.devices` takes."""
    position: int | None = None
    """The index among the visible GPUs, after a mask such as `CUDA_VISIBLE_DEVICES`."""
    name: str | None = None
    uuid: str | None = None
    memory_bytes: int | None = None
    used_bytes: int | None = None
    free_bytes: int | None = None
    shared_memory: bool = False
    """Whether its memory is the host's own."""
    compute_capability: str | None = None
    precisions: tuple[str, ...] | None = None
    """Which of float32, bfloat16 and float16 it computes in natively."""
    holders: tuple[GpuProcess, ...] = ()
    load_percent: float | None = None
    temperature_celsius: float | None = None
    power_watts: float | None = None
    power_limit_watts: float | None = None
    pci_address: str | None = None
    numa_node: int | None = None
    mig_instances: "tuple[Device, ...] | None" = None
    """With MIG on, the GPU's instances. They share its index, and a process gets one of them."""

    @property
    def torch_type(self) -> str:
        """The value of `resources.device` that selects this GPU. torch calls AMD's GPUs cuda too."""
        return "cuda" if self.backend == "rocm" else self.backend

    @property
    def has_flash_attention(self) -> bool:
        """Whether this is an NVIDIA GPU, Ampere or later. One that lists no precisions is assumed to be."""
        return self.backend == "cuda" and "bfloat16" in (self.precisions or ("bfloat16",))


@dataclass(frozen=True, kw_only=True)
class Host:
    """The CPU, memory and disk of a machine."""

    system: str | None = None
    """Linux, macOS, Windows or WSL."""
    memory_bytes: int | None = None
    """This respects any container's limit, as `free_bytes` and `threads` do."""
    free_bytes: int | None = None
    threads: int | None = None
    """The physical cores that this process may use, given its affinity mask and CPU quota."""
    instructions: tuple[str, ...] = ()
    """Vector instruction sets, such as avx2, avx512f, avx512_bf16, amx_bf16 and neon."""
    free_disk_bytes: int | None = None
    processor: str | None = None
    physical_cores: int | None = None
    """This covers the whole machine regardless of limits, as `logical_cores` and `load_percent` do."""
    logical_cores: int | None = None
    load_percent: float | None = None
    """The last minute's load average, as a share of the logical cores."""

    @property
    def has_avx2(self) -> bool:
        return any(name.startswith("avx2") for name in self.instructions)

    @property
    def has_wide_vectors(self) -> bool:
        """Whether the compiled CPU kernels are written for this processor."""
        return self.has_avx2 or "neon" in self.instructions


@dataclass(frozen=True, kw_only=True)
class DriverFault:
    """A GPU driver that fails or hangs, or a GPU that its driver cannot reach."""

    backend: Backend
    text: str
    remedy: str
    index: int | None = None
    """The GPU's physical index, or None if the whole driver has failed."""


@dataclass(frozen=True, kw_only=True)
class Machine:
    """A machine's host, GPUs and library versions."""

    host: Host = Host()
    devices: tuple[Device, ...] = ()
    """The GPUs that a program started now could use."""
    nodes: int = 1
    """How many such machines there are."""
    versions: Mapping[str, str | None] = field(default_factory=dict, hash=False)
    notes: tuple[str, ...] = ()
    """A line for each thing that could not be read, saying why."""
    hidden_devices: tuple[Device, ...] = ()
    """The GPUs that a visibility mask leaves out."""
    masks: Mapping[str, str] = field(default_factory=dict, hash=False)
    """The variables that decide which GPUs are visible, where they are set."""
    faults: tuple[DriverFault, ...] = ()
    """The failures that keep a run from a GPU that it would otherwise use."""

    def __post_init__(self) -> None:
        for name in ("versions", "masks"):
            object.__setattr__(self, name, _ReadOnly(getattr(self, name)))


class _ReadOnly(dict[str, str | None]):
    """A read-only dict. Unlike a mapping proxy, it can be pickled, copied and written as JSON."""

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("A Machine cannot be changed.")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), (dict(self),)
