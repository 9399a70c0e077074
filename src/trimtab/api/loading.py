"""A planned job with its models loaded, ready to play episodes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from trimtab.api.job import Job
from trimtab.api.placing import placed
from trimtab.core.protocols import Placement
from trimtab.hardware.memory import MemoryWatch
from trimtab.planner.planning import Planned
from trimtab.rollout.acting import Actor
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
        rollouts = Rollouts(
            placement, job.codec, inputs.scorer, _actor(job, planned), inputs.loop, context, seed, job.steps
        )
        yield Loaded(placement, rollouts, memory)


def _actor(job: Job, planned: Planned) -> Actor | None:
    if (acting := job.inputs.acting) is None:
        return None
    knobs, longest = planned.knobs, acting.longest(max(job.problem.rows.prompts), job.architecture.context)
    samplers = (knobs.sampler_devices or knobs.workers) // knobs.sampler_parallel
    at_once = acting.at_once(knobs.parallel_episodes * samplers)
    return Actor(job.inputs.environments, job.codec, longest=longest, at_once=at_once)
