"""Loading a planned job onto its device, within its memory limit."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

from transformers.utils import logging as transformers_output

from trimtab.api.job import Job
from trimtab.core.protocols import Learners, Placement
from trimtab.hardware.devices import bound_to
from trimtab.hardware.memory import MemoryWatch
from trimtab.learner.local import LocalLearner
from trimtab.learner.offload import Shelves, in_host_memory, on_disk
from trimtab.learner.schedule import Schedule
from trimtab.learner.scoring import Teacher
from trimtab.models.architecture import read_architecture
from trimtab.models.critic import twin_of
from trimtab.models.loading import load_policy
from trimtab.models.policy import Policy, layers_of
from trimtab.placement.local import LocalPlacement
from trimtab.planner.overheads import CONTEXT, ceiling
from trimtab.planner.planning import Planned
from trimtab.sampler.builtin import BuiltinSampler
from trimtab.sampler.generation import Endings


@contextmanager
def placed(job: Job, planned: Planned, scratch: Path | None) -> Iterator[tuple[Placement, MemoryWatch]]:
    """`scratch` is the folder for what is offloaded to disk."""
    recipe, target, plan = job.recipe, job.problem.target, planned.plan
    for subject in job.problem.subjects().values():
        subject.files.fetch_weights()
    limit = recipe.resources.memory_limit
    outside_torch = plan.phases["load"]["overheads"].get(CONTEXT, 0)
    shelves = partial(on_disk, scratch) if target.shares_host_memory else in_host_memory
    with (
        _without_progress_bars(),
        bound_to(target.device, limit and max(1, limit - outside_torch)) as device,
        MemoryWatch(target.kind, ceiling(plan), limit or target.host.memory_bytes) as memory,
        closing(_here(job, planned, device, shelves, memory)) as placement,
    ):
        yield placement, memory


def _here(job: Job, planned: Planned, device: str, shelves: Shelves, memory: MemoryWatch) -> LocalPlacement:
    algorithm, knobs, subjects = job.recipe.algorithm, planned.knobs, job.problem.subjects()
    models: dict[str, Policy] = {}

    def load(role: str) -> Policy:
        subject = subjects[role]
        architecture = (
            job.architecture if role == "policy" else read_architecture(subject.files, subject.trust_remote_code)
        )
        longest = min(planned.longest, architecture.context or planned.longest)
        options = {"device": device, "seed": job.recipe.run.seed, "longest": longest, "role": role}
        models[role] = load_policy(subject.files, architecture, subject.tuning, **options)  # type: ignore[arg-type]
        return models[role]

    def learner(role: str, steps: int) -> LocalLearner:
        schedule = Schedule(subjects[role].optimizer, steps, algorithm.updates_per_step * algorithm.passes)
        return LocalLearner(models[role], schedule, knobs, subjects[role].duties, shelves)

    teacher = critic = None
    if "teacher" in subjects:
        teacher = Teacher(load("teacher"), knobs, temperature=subjects["teacher"].duties.temperature, shelves=shelves)
    policy = load("policy")
    if algorithm.critic:
        models["critic"] = load("critic") if algorithm.critic.model else twin_of(policy)
        critic = learner("critic", job.steps)
    learners = Learners(
        learner("policy", job.steps - (algorithm.critic.warmup_steps if algorithm.critic else 0)), critic, teacher
    )
    for model in models.values() if device == "cpu" else ():
        for layer in layers_of(model.model) or [model.model]:
            layer.register_forward_pre_hook(memory.check)
    return LocalPlacement(learners, BuiltinSampler(policy, Endings(job.codec.end_ids, job.codec.decode), knobs))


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
