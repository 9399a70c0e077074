"""A planned job with its models loaded, ready to play episodes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from trimtab.api.job import Job
from trimtab.api.placing import placed
from trimtab.core.protocols import Placement
from trimtab.envs.one_turn import OneTurn
from trimtab.hardware.memory import MemoryWatch
from trimtab.planner.planning import Planned
from trimtab.rollout.episodes import Rollouts


@dataclass(frozen=True)
class Loaded:
    placement: Placement
    rollouts: Rollouts
    memory: MemoryWatch


@contextmanager
def loaded(job: Job, planned: Planned, scratch: Path | None = None) -> Iterator[Loaded]:
    """`scratch` is the folder for what is offloaded to disk."""
    with placed(job, planned, scratch) as (placement, memory):
        inputs, context, seed = job.inputs, job.architecture.context, job.recipe.run.seed
        rollouts = Rollouts(placement, job.codec, inputs.scorer, OneTurn, inputs.loop, context, seed, job.steps)
        yield Loaded(placement, rollouts, memory)
