"""Loading a planned job onto its devices, within its memory limit."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from datetime import timedelta
from pathlib import Path

import torch

from trimtab.cluster.connection import joined, require_ray
from trimtab.cluster.worker_spec import Seat, Site
from trimtab.core.fast_paths import require_agreement
from trimtab.core.protocols import Placement
from trimtab.hardware.devices import bound_to
from trimtab.hardware.memory import MemoryWatch
from trimtab.planner.memory.overheads import CONTEXT, ceiling
from trimtab.planner.plan import Planned
from trimtab.recipe.variables import expand
from trimtab.selfcheck.verdicts import SelfCheck
from trimtab.training.local_placement import LocalPlacement
from trimtab.training.model_factory import Blueprint, without_progress_bars
from trimtab.training.planning import Job
from trimtab.training.rotary_length import rotary_length

_COLLECTIVE_MINUTES = 10


@contextmanager
def placed(job: Job, planned: Planned, scratch: Path | None) -> Iterator[tuple[Placement, MemoryWatch]]:
    """`scratch` is the run's folder, which also takes what is offloaded to disk.

    Raises PathsFailedError, before any weight is loaded, if the plan uses a path that fails the self-check.
    """
    recipe, subjects = job.recipe, job.problem.subjects()
    for subject in () if _address(job) else subjects.values():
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
        rotary_length=rotary_length(job, planned.longest),
        offloads_to_disk=job.problem.target.shares_host_memory,
        scratch=scratch,
        timeout=_patience(job),
        self_check=SelfCheck.of(job.problem),
    )
    place = _on_ray if planned.uses_ray else _here
    with without_progress_bars(), place(job, planned, blueprint) as held:
        yield held


def wait_for_room(job: Job, planned: Planned) -> bool:
    """Whether the plan's workers can be reserved again, within the time that they would wait for each other."""
    if not (address := _address(job)):
        return True
    from trimtab.cluster.placement_group import has_room, share_of

    with joined(address):
        each = share_of(job.problem.target.kind, planned.threads)
        return has_room(_count(planned), each, _patience(job).total_seconds())


def _address(job: Job) -> str | None:
    address = job.recipe.resources.ray_address
    return expand(address, "resources.ray_address") if address else None


@contextmanager
def _here(job: Job, planned: Planned, blueprint: Blueprint) -> Iterator[tuple[Placement, MemoryWatch]]:
    target, limit = job.problem.target, job.recipe.resources.memory_limit
    with MemoryWatch("cpu", ceiling(planned.plan)):  # It gives freed memory back, as it does during the run.
        require_agreement([blueprint.check_paths(job.machine, target.device, _cap(job, planned))])
    with (
        bound_to(target.device, _cap(job, planned)) as device,
        MemoryWatch(target.kind, ceiling(planned.plan), limit or target.host.memory_bytes) as memory,
        ExitStack() as stack,
        closing(LocalPlacement(*blueprint.here(job.codec, Site(device, memory, stack, [target.device])))) as placement,
    ):
        yield placement, memory


def _on_ray(job: Job, planned: Planned, blueprint: Blueprint) -> AbstractContextManager[tuple[Placement, MemoryWatch]]:
    require_ray(address := _address(job))
    from trimtab.cluster.launch import Order, staffed
    from trimtab.cluster.process_groups import transport_for

    target, resources, plan, count = job.problem.target, job.recipe.resources, planned.plan, _count(planned)
    limit = resources.memory_limit or target.host.memory_bytes

    def seat(number: int) -> Seat:
        role = "learner" if number < planned.knobs.workers else "sampler"
        return Seat(
            kind=target.kind,
            device=planned.devices[number] if planned.devices else None,
            threads=planned.threads if address else min(planned.threads, torch.get_num_threads()),
            cap=_cap(job, planned),
            ceiling=ceiling(plan, role),
            # On a CPU the limit is for all the processes, and each may go over its prediction by the same factor.
            limit=limit and limit * plan.process_bytes[role] // plan.peak_bytes,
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


def _patience(job: Job) -> timedelta:
    return timedelta(minutes=job.recipe.resources.collective_timeout_minutes or _COLLECTIVE_MINUTES)


def _count(planned: Planned) -> int:
    return planned.knobs.workers + planned.knobs.sampler_devices


def _cap(job: Job, planned: Planned) -> int | None:
    """What torch may take of a GPU."""
    limit = job.recipe.resources.memory_limit
    return limit and max(1, limit - planned.plan.phases["load"]["overheads"].get(CONTEXT, 0))
