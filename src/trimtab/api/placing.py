"""Loading a planned job onto its devices, within its memory limit."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from datetime import timedelta
from pathlib import Path

import torch

from trimtab.api.building import Blueprint, without_progress_bars
from trimtab.api.job import Job
from trimtab.cluster.connection import joined, require_ray
from trimtab.cluster.posts import Seat, Site
from trimtab.core.protocols import Placement
from trimtab.hardware.devices import bound_to
from trimtab.hardware.machine import Device
from trimtab.hardware.memory import MemoryWatch
from trimtab.placement.local import LocalPlacement
from trimtab.planner.overheads import CONTEXT, ceiling
from trimtab.planner.planning import Planned
from trimtab.recipe.variables import expand

_COLLECTIVE_MINUTES = 10


@contextmanager
def placed(job: Job, planned: Planned, scratch: Path | None) -> Iterator[tuple[Placement, MemoryWatch]]:
    """`scratch` is the run's folder, which also takes what is offloaded to disk."""
    recipe, subjects = job.recipe, job.problem.subjects()
    for subject in () if address_of(job) else subjects.values():
        subject.files.fetch_weights()
    blueprint = Blueprint(
        subjects=subjects,
        algorithm=recipe.algorithm,
        knobs=planned.knobs,
        uses_vllm=recipe.algorithm.samples and recipe.sampling.engine == "vllm",
        end_ids=job.codec.end_ids,
        seed=recipe.run.seed,
        steps=job.steps,
        longest=planned.longest,
        offloads_to_disk=job.problem.target.shares_host_memory,
        scratch=scratch,
        timeout=_patience(job),
    )
    place = _on_ray if address_of(job) or _count(planned) > 1 else _here
    with without_progress_bars(), place(job, planned, blueprint) as held:
        yield held


def wait_for_room(job: Job, planned: Planned) -> bool:
    """Whether the plan's workers can be reserved again, within the time that they would wait for each other."""
    if not (address := address_of(job)):
        return True
    from trimtab.cluster.crew import has_room, share_of

    with joined(address):
        each = share_of(job.problem.target.kind, _threads(job, planned))
        return has_room(_count(planned), each, _patience(job).total_seconds())


def address_of(job: Job) -> str | None:
    address = job.recipe.resources.ray_address
    return expand(address, "resources.ray_address") if address else None


def own_gpus(job: Job, planned: Planned) -> tuple[Device, ...]:
    """Those of this machine that the run takes, the learners' first. On a joined cluster Ray gives them out."""
    return () if address_of(job) else job.problem.target.gpus[: _count(planned)]


@contextmanager
def _here(job: Job, planned: Planned, blueprint: Blueprint) -> Iterator[tuple[Placement, MemoryWatch]]:
    target, limit = job.problem.target, job.recipe.resources.memory_limit
    with (
        bound_to(target.device, _cap(job, planned)) as device,
        MemoryWatch(target.kind, ceiling(planned.plan), limit or target.host.memory_bytes) as memory,
        ExitStack() as stack,
        closing(LocalPlacement(*blueprint.here(job.codec, Site(device, memory, stack, [target.device])))) as placement,
    ):
        yield placement, memory


def _on_ray(job: Job, planned: Planned, blueprint: Blueprint) -> AbstractContextManager[tuple[Placement, MemoryWatch]]:
    require_ray(address := address_of(job))
    from trimtab.cluster.collectives import transport_for
    from trimtab.placement.staffing import Order, staffed

    target, resources, plan, count = job.problem.target, job.recipe.resources, planned.plan, _count(planned)
    gpus, limit = own_gpus(job, planned), resources.memory_limit or target.host.memory_bytes

    def seat(number: int) -> Seat:
        share = 1.0
        return Seat(
            kind=target.kind,
            device=gpus[number] if gpus else None,
            threads=_threads(job, planned),
            cap=_cap(job, planned),
            ceiling=int(ceiling(plan) * share),
            limit=limit and int(limit * share),
        )

    order = Order(
        address=address,
        knobs=planned.knobs,
        seats=[seat(number) for number in range(count)],
        transport=transport_for(target.kind, resources.collective_backend, blueprint.timeout),
        roles=list(blueprint.subjects),
        samples=job.recipe.algorithm.samples,
        folder=blueprint.scratch,
    )
    return staffed(order, blueprint)


def _threads(job, planned):
    target = job.problem.target
    threads = (target.host.threads or 1) if address_of(job) else torch.get_num_threads()
    return max(1, threads // math.ceil(_count(planned) / target.nodes))


def _patience(job: Job) -> timedelta:
    return timedelta(minutes=job.recipe.resources.collective_timeout_minutes or _COLLECTIVE_MINUTES)


def _count(planned: Planned) -> int:
    return planned.knobs.workers + planned.knobs.sampler_devices


def _cap(job: Job, planned: Planned) -> int | None:
    """What torch may take of a GPU."""
    limit = job.recipe.resources.memory_limit
    return limit and max(1, limit - planned.plan.phases["load"]["overheads"].get(CONTEXT, 0))
