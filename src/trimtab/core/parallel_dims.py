"""How a run is spread over devices."""

from dataclasses import dataclass, fields
from typing import Self

from trimtab.core.records import Knobs


@dataclass(frozen=True)
class ParallelDims:
    """The fields are those of `Knobs`, and keys of `resources`."""

    workers: int = 1
    sharding: bool = False
    sequence_parallel: int = 1
    tensor_parallel: int = 1
    sampler_devices: int = 0
    sampler_parallel: int = 1

    @classmethod
    def of(cls, knobs: Knobs) -> Self:
        return cls(*(getattr(knobs, name) for name in KEYS))

    @property
    def devices(self) -> int:
        return self.workers + self.sampler_devices

    @property
    def team(self) -> int:
        """Workers that compute one micro-batch together."""
        return self.sequence_parallel * self.tensor_parallel

    @property
    def replicas(self) -> int:
        """Teams, each with its own part of the batch."""
        return self.workers // self.team

    @property
    def samplers(self) -> int:
        return (self.sampler_devices or self.workers) // self.sampler_parallel

    @property
    def is_sharded(self) -> bool:
        return self.sharding and self.workers > 1

    @property
    def is_whole(self) -> bool:
        """Whether each worker holds the whole model."""
        return not self.is_sharded and self.tensor_parallel == 1

    def held(self, outer: int, whole: int) -> int:
        """A worker's part of something that is as large as the weights, of which `outer` is outside the layers."""
        return whole // self.workers if self.is_sharded else outer + (whole - outer) // self.tensor_parallel


KEYS = tuple(field.name for field in fields(ParallelDims))
