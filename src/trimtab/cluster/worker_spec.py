"""What the driver tells a worker: its resources, its ranks, and how to build its models. It imports no Ray."""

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
    """torch's device type, such as cuda."""
    device: Device | None
    """It is None on a CPU, and where Ray assigns the GPUs."""
    threads: int
    cap: int | None
    """The bytes that torch may allocate on a GPU."""
    ceiling: int | None
    limit: int | None
    """`ceiling` and `limit` are passed to `MemoryMonitor`."""


@dataclass(frozen=True, kw_only=True)
class WorkerRole:
    """A worker's ranks in the two process groups, and the devices that it samples on."""

    rank: int | None
    """Its rank among the learners, or None if it only samples."""
    world_size: int
    sync_rank: int | None
    """Its rank in the weight sync group, which holds the first learner and the split samplers."""
    sync_world_size: int
    engine_devices: Sequence[Device | None]
    """The devices of its sampler. It is empty if the worker has none."""


@dataclass(frozen=True)
class DeviceContext:
    """The device that a process builds its models on, with the monitor of its memory."""

    device: str
    memory: MemoryMonitor
    stack: ExitStack
    """It is closed when the run is over."""
    engine_devices: Sequence[Device | None]

    def watch_memory(self, model: Policy) -> Policy:
        """On a CPU, check the memory limit before each layer, since no allocator would stop a pass that exceeds it."""
        if self.device == "cpu":
            for layer in transformer_layers(model.model) or [model.model]:
                layer.register_forward_pre_hook(self.memory.check)
        return model


class ModelBuilder(Protocol):
    """Builds a worker's models. `training/model_factory.py` implements it."""

    @property
    def uses_vllm(self) -> bool: ...

    def check_paths(self, machine: Machine, device: Device | None, cap: int | None, /) -> SelfCheckVerdict:
        """Run the self-check on this device, on which torch may allocate `cap` bytes."""

    def build_standalone_sampler(self, role: WorkerRole, context: DeviceContext, /) -> Sampler | None:
        """Build a sampler with weights of its own, if the role needs one. Beside a learner it starts asleep."""

    def build_distributed_learners(
        self, context: DeviceContext, /, *, samples: bool
    ) -> tuple[Learners, Sampler | None]:
        """Build this rank's learners, and with `samples` also a sampler that shares the policy's weights."""
