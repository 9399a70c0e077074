"""A machine as it was at one moment. Whatever could not be read is None."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

Backend = Literal["cuda", "rocm", "xpu", "mps"]


@dataclass(frozen=True, kw_only=True)
class Holder:
    """A process that holds a device's memory."""

    pid: int
    name: str | None = None
    user: str | None = None
    memory_bytes: int | None = None


@dataclass(frozen=True, kw_only=True)
class Device:
    """A GPU."""

    backend: Backend
    index: int
    """Its physical number, which the vendor's tool shows and `resources.devices` takes."""
    position: int | None = None
    """Its place among the devices that a visibility mask leaves."""
    name: str | None = None
    uuid: str | None = None
    memory_bytes: int | None = None
    used_bytes: int | None = None
    free_bytes: int | None = None
    shared_memory: bool = False
    """Whether its memory is the host's own."""
    compute_capability: str | None = None
    precisions: tuple[str, ...] | None = None
    """Those of float32, bfloat16 and float16 that it computes natively."""
    holders: tuple[Holder, ...] = ()

    @property
    def torch_type(self) -> str:
        """The value of `resources.device` that means it. torch calls AMD's cards cuda too."""
        return "cuda" if self.backend == "rocm" else self.backend


@dataclass(frozen=True, kw_only=True)
class Host:
    system: str | None = None
    """Linux, macOS, Windows or WSL."""
    memory_bytes: int | None = None
    """Within any container's limit, like `free_bytes` and `threads`."""
    free_bytes: int | None = None
    threads: int | None = None
    """How many can compute at once: physical cores, within the affinity mask and the CPU quota."""
    instructions: tuple[str, ...] = ()
    """Vector instruction sets, such as avx2, avx512f, avx512_bf16, amx_bf16 and neon."""
    free_disk_bytes: int | None = None


@dataclass(frozen=True, kw_only=True)
class Machine:
    host: Host = Host()
    devices: tuple[Device, ...] = ()
    """The GPUs that a program started now could use."""
    nodes: int = 1
    """How many such machines there are."""
    versions: Mapping[str, str | None] = field(default_factory=dict, hash=False)
    notes: tuple[str, ...] = ()
    """A line for each thing that could not be read, saying why."""
