"""The settings that the planner chooses. They change a run's speed and memory, never its objective.

Field names are also the keys of `resources` in a recipe and in plan.json, so renaming one changes a file format.
"""

from dataclasses import dataclass, fields
from typing import Any, Self

from trimtab.core.errors import InputError


@dataclass(frozen=True, kw_only=True)
class LearnerSettings:
    """How a learner or a teacher keeps its forward and backward passes within memory."""

    micro_batch_tokens: int
    attended_tokens: int | None = None
    """The limit on a micro-batch's tokens when shared prefixes count once per sample, as they do in attention."""
    checkpointing: bool = False
    offload: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class SamplerSettings:
    """How much a sampler generates at once, and from which weights."""

    micro_batch_tokens: int
    """The most tokens in one prefill pass. The same key of `resources` sets the learner's limit."""
    parallel_episodes: int = 1
    cache_tokens: int | None = None
    sampling_copy: bool = False


@dataclass(frozen=True)
class ParallelDims:
    """How a run is spread over devices."""

    workers: int = 1
    """The learner ranks, each with one device: `data_parallel_size` × `sequence_parallel` × `tensor_parallel`."""
    sharding: bool = False
    sequence_parallel: int = 1
    tensor_parallel: int = 1
    expert_parallel: int = 1
    """How many workers divide the routed experts. It takes no more workers, since each still has its own tokens."""
    sampler_devices: int = 0
    """The devices that only sample. With none, every worker also samples."""
    sampler_parallel: int = 1
    """The tensor-parallel size of one vLLM engine."""

    @property
    def devices(self) -> int:
        return self.workers + self.sampler_devices

    @property
    def model_parallel_size(self) -> int:
        """The number of workers that compute one micro-batch together."""
        return self.sequence_parallel * self.tensor_parallel

    @property
    def data_parallel_size(self) -> int:
        return self.workers // self.model_parallel_size

    @property
    def samplers(self) -> int:
        return (self.sampler_devices or self.workers) // self.sampler_parallel

    @property
    def is_sharded(self) -> bool:
        return self.sharding and self.workers > 1

    @property
    def is_replicated(self) -> bool:
        """Whether each worker holds the whole model."""
        return not self.is_sharded and self.tensor_parallel == 1 and self.expert_parallel == 1

    def shards_experts(self, *, offloaded: bool) -> bool:
        """Return whether FSDP2 manages the routed experts. Those that one worker has alone need it only to offload."""
        return self.sharding and (self.workers > self.expert_parallel or offloaded)

    def check(self) -> None:
        """Raise `InputError` unless the workers divide into whole model-parallel and expert-parallel groups."""
        if self.workers % (size := self.model_parallel_size):
            problem = f"{self.workers} is not a multiple of sequence_parallel × tensor_parallel, which is {size}."
            raise InputError(problem, key="resources.workers", remedy="Change one of the three.")
        if self.workers % self.expert_parallel:
            problem = f"{self.workers} is not a multiple of expert_parallel, which is {self.expert_parallel}."
            raise InputError(problem, key="resources.workers", remedy="Change one of the two.")

    def per_rank(self, non_layer: int, total: int, routed: int) -> int:
        """Return one rank's part of a model's bytes or parameters. Of `total`, `routed` is in the routed experts."""
        if self.is_sharded:
            return total // self.workers
        in_layers = total - non_layer - routed + routed // self.expert_parallel
        return non_layer + in_layers // self.tensor_parallel


_KEYS_BY_PART = {
    part: tuple(field.name for field in fields(part)) for part in (LearnerSettings, SamplerSettings, ParallelDims)
}
BATCH_KEYS = ("micro_batch_tokens", "checkpointing", "offload", "parallel_episodes", "cache_tokens", "sampling_copy")
PARALLEL_KEYS = _KEYS_BY_PART[ParallelDims]
FLAT_KEYS = frozenset({"device"}.union(*_KEYS_BY_PART.values()))


@dataclass(frozen=True)
class ExecutionSettings:
    """All the settings of a run. The planner, the OOM retry and plan.json address them by flat key."""

    device: str
    learner: LearnerSettings
    sampler: SamplerSettings
    dims: ParallelDims

    @classmethod
    def from_flat(cls, device: str, **keys: Any) -> Self:
        """Make settings from flat keys. Each goes to every part that has a field of that name."""
        if unknown := keys.keys() - FLAT_KEYS:
            raise TypeError(f"Unknown settings: {unknown}")
        parts: list[Any] = [part(**{k: keys[k] for k in names if k in keys}) for part, names in _KEYS_BY_PART.items()]
        return cls(device, *parts)

    def to_flat(self) -> dict[str, Any]:
        return {"device": self.device} | vars(self.learner) | vars(self.sampler) | vars(self.dims)

    def with_changes(self, **keys: Any) -> Self:
        return self.from_flat(**self.to_flat() | keys)
