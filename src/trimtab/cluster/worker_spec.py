"""What a worker is told of its place in the run, and what it builds its models with. It needs no Ray."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Protocol

from trimtab.core.fast_paths import SelfCheckVerdict
from trimtab.core.protocols import Learners, Sampler
from trimtab.hardware.machine import Device, Machine
from trimtab.hardware.memory import MemoryMonitor
from trimtab.models.policy import Policy
from trimtab.models.submodules import transformer_layers


@dataclass(frozen=True, kw_only=True)
class WorkerResources:
    """A worker's share of its machine."""

    kind: str
    """torch's name for the kind of device."""
    device: Device | None
    """None on a CPU, and where Ray gives out the GPUs."""
    threads: int
    cap: int | None
    """Bytes that torch may take of a GPU."""
    ceiling: int | None
    limit: int | None
    """These two are `MemoryMonitor`'s."""


@dataclass(frozen=True, kw_only=True)
class WorkerRole:
    """A worker's duties."""

    rank: int | None
    """Among the learners. None if it only samples."""
    learners: int
    link_rank: int | None
    """Among the first learner and the samplers on devices of their own."""
    linked: int
    engine_devices: Sequence[Device | None]
    """What its sampler runs on. Empty if it has none."""


@dataclass(frozen=True)
class DeviceContext:
    device: str
    memory: MemoryMonitor
    stack: ExitStack
    """Closed when the run is over."""
    engine_devices: Sequence[Device | None]

    def watch_memory(self, model: Policy) -> Policy:
        """On a CPU nothing else would stop a pass that goes over the limit."""
        for layer in (transformer_layers(model.model) or [model.model]) if self.device == "cpu" else ():
            layer.register_forward_pre_hook(self.memory.check)
        return model


class ModelBuilder(Protocol):
    @property
    def uses_vllm(self) -> bool: ...

    def check_paths(self, machine: Machine, device: Device | None, cap: int | None) -> SelfCheckVerdict:
        """Run the self-check on this device, of which torch may take `cap` bytes."""

    def build_standalone_sampler(self, post: WorkerRole, site: DeviceContext) -> Sampler | None:
        """One with weights of its own, if the post needs that. Beside a learner it starts asleep."""

    def build_distributed_learners(self, site: DeviceContext, *, samples: bool) -> tuple[Learners, Sampler | None]:
        """With `samples`, also a sampler on the policy's own weights."""
