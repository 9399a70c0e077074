"""Loading a planned job onto its device, within its memory limit."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from transformers.utils import logging as transformers_output

from trimtab.api.job import Job
from trimtab.envs.one_turn import OneTurn
from trimtab.hardware.devices import bound_to
from trimtab.hardware.memory import MemoryWatch
from trimtab.learner.local import LocalLearner
from trimtab.learner.offload import in_host_memory, on_disk
from trimtab.models.loading import load_policy
from trimtab.models.policy import layers_of
from trimtab.placement.local import LocalPlacement
from trimtab.planner.overheads import CONTEXT, GIVE_BACK_MARGIN
from trimtab.planner.planning import Planned
from trimtab.rollout.episodes import Rollouts
from trimtab.sampler.builtin import BuiltinSampler
from trimtab.sampler.generation import Endings


@dataclass(frozen=True)
class Loaded:
    rollouts: Rollouts
    memory: MemoryWatch


@contextmanager
def loaded(job: Job, planned: Planned, scratch: Path | None = None) -> Iterator[Loaded]:
    """`scratch` is the folder for what is offloaded to disk."""
    recipe, target, plan, knobs = job.recipe, job.problem.target, planned.plan, planned.knobs
    job.problem.files.fetch_weights()
    longest, context = planned.longest, job.architecture.context
    limit = recipe.resources.memory_limit
    outside_torch = plan.phases["load"]["overheads"].get(CONTEXT, 0)
    ceiling = min(plan.peak_bytes, plan.capacity_bytes) - GIVE_BACK_MARGIN
    with (
        _without_progress_bars(),
        bound_to(target.device, limit and max(1, limit - outside_torch)) as device,
        MemoryWatch(target.kind, ceiling, limit or target.host.memory_bytes) as memory,
    ):
        policy = load_policy(
            job.problem.files,
            job.architecture,
            recipe.tuning,
            device=device,
            seed=recipe.run.seed,
            longest=min(longest, context or longest),
        )
        for layer in layers_of(policy.model) or [policy.model] if target.device is None else ():
            layer.register_forward_pre_hook(memory.check)
        learner = LocalLearner(
            policy,
            recipe.optimizer,
            knobs,
            temperature=recipe.sampling.temperature,
            keep_reference=job.problem.keeps_reference,
            shelves=partial(on_disk, scratch) if target.shares_host_memory else in_host_memory,
        )
        sampler = BuiltinSampler(policy, Endings(job.codec.end_ids, job.codec.decode), knobs)
        with closing(LocalPlacement(learner, sampler)) as placement:
            inputs, seed = job.inputs, recipe.run.seed
            yield Loaded(
                Rollouts(placement, job.codec, inputs.scorer, OneTurn, inputs.loop, context, seed, job.steps), memory
            )


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    """Downloads are over by now. The bars for loading and saving would only break up our own display."""
    were_on = transformers_output.is_progress_bar_enabled()
    transformers_output.disable_progress_bar()
    try:
        yield
    finally:
        if were_on:
            transformers_output.enable_progress_bar()
