"""A planned job with its models loaded, ready to play episodes."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from trimtab.core.fast_paths import PathsFailedError
from trimtab.core.protocols import Placement
from trimtab.hardware.memory import MemoryWatch
from trimtab.planner.plan import Planned
from trimtab.rollout.agent_loop import Actor
from trimtab.rollout.runner import Rollouts
from trimtab.training.placement import placed
from trimtab.training.planning import Job, replanned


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


@contextmanager
def planned_and_loaded(job: Job, planned: Planned, plan: Callable[[Job], Planned]) -> Iterator[Loaded]:
    """As `loaded`, for a command that keeps no plan. If the self-check turns a path off, `plan` makes a new one."""
    with ExitStack() as stack:
        while True:
            try:
                held = stack.enter_context(loaded(job, planned))
                break
            except PathsFailedError as failure:
                job, planned = replanned(job, failure, plan)
        yield held


def _actor(job: Job, planned: Planned) -> Actor | None:
    if (acting := job.inputs.acting) is None:
        return None
    knobs, longest = planned.knobs, acting.longest(max(job.problem.rows.prompts), job.architecture.context)
    samplers = (knobs.sampler_devices or knobs.workers) // knobs.sampler_parallel
    at_once = acting.at_once(knobs.parallel_episodes * samplers)
    return Actor(job.inputs.environments, job.codec, longest=longest, at_once=at_once)
