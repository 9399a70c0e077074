"""The layouts that a machine, a model and the recipe's pins allow."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from trimtab.core.errors import InputError
from trimtab.core.settings import PARALLEL_KEYS, ParallelDims
from trimtab.core.text import plural
from trimtab.planner.prediction import Predictor
from trimtab.planner.workload import parts_of

_LARGEST_GROUP = 8
"""Of sequence or tensor parallelism, or of an engine, unless the recipe asks for more."""


def smallest(predictor: Predictor) -> ParallelDims:
    """Raises InputError if the pins allow none."""
    pinned = predictor.job.recipe.resources
    layout = ParallelDims(**{name: value for name in PARALLEL_KEYS if (value := getattr(pinned, name)) is not None})
    workers = pinned.workers or math.lcm(
        layout.model_parallel_size, 1 if layout.sampler_devices else layout.sampler_parallel
    )
    if layout.sharding and workers == 1 and not pinned.workers and _most(predictor) > layout.sampler_devices + 1:
        workers = 2
    layout = replace(layout, workers=workers, sharding=layout.sharding and workers > 1)
    apart = replace(layout, sampler_devices=layout.sampler_parallel)
    if pinned.sampler_devices is None and workers % layout.sampler_parallel and not refusal(predictor, apart):
        return apart
    if reason := refusal(predictor, layout):
        raise InputError(reason)
    return layout


def counts(predictor: Predictor) -> list[int]:
    """Of devices: any number within a node, and beyond that, whole nodes."""
    target, least = predictor.job.budget, smallest(predictor).devices
    per_node = len(target.node_devices)
    found = {*range(1, per_node + 1), *(nodes * per_node for nodes in parts_of(target.nodes))}
    return sorted({least, *(count for count in found if least < count <= _most(predictor))})


def layouts(predictor: Predictor, devices: int) -> list[ParallelDims]:
    pinned, least = predictor.job.recipe.resources, smallest(predictor)
    if not predictor.work.sample or pinned.sampler_devices is not None:
        apart = {least.sampler_devices}
    else:
        apart = {devices - pinned.workers} if pinned.workers else {0, 1, *(devices * n // 8 for n in (1, 2, 4, 6))}
    found = [least] * (devices == least.devices)
    for sampling in sorted(apart):
        if 0 <= sampling < devices and pinned.workers in (None, devices - sampling):
            found += _arrangements(predictor, devices - sampling, sampling)
    return list(dict.fromkeys(found))


def _most(predictor: Predictor) -> int:
    return predictor.job.budget.count if predictor.job.budget.may_spread else 1


def _arrangements(predictor: Predictor, workers: int, sampler_devices: int) -> Iterator[ParallelDims]:
    job = predictor.job
    pinned, per_node = job.recipe.resources, job.budget.taking(workers + sampler_devices).per_node

    def sizes(total: int, *, allowed: bool) -> list[int]:
        return [size for size in range(1, _LARGEST_GROUP + 1) if total % size == 0] if allowed else [1]

    capabilities = predictor.stats.capabilities
    choices = {
        "sharding": (False, True)[: 1 + (workers > 1)],
        "sequence_parallel": sizes(workers, allowed=capabilities.sequence_parallel),
        # Its workers add up their results twice in every layer, which only a node's own links can bear.
        "tensor_parallel": sizes(
            math.gcd(workers, per_node) if workers > per_node else workers, allowed=capabilities.tensor_parallel
        ),
        "sampler_parallel": sizes(sampler_devices or workers, allowed=job.recipe.uses_vllm and bool(job.budget.device)),
    }
    options = (each if getattr(pinned, name) is None else [getattr(pinned, name)] for name, each in choices.items())
    for sharding, sequence, tensor, engine in product(*options):
        layout = ParallelDims(workers, bool(sharding), sequence, tensor, sampler_devices, engine)
        if (
            workers % layout.model_parallel_size == 0
            and sharding == layout.is_sharded
            and not refusal(predictor, layout)
        ):
            yield layout


def refusal(predictor: Predictor, layout: ParallelDims) -> str | None:
    """Why the layout cannot run."""
    try:
        layout.check()
    except InputError as error:
        return str(error)
    return predictor.models.refusal(layout) or _engine_refusal(predictor, layout) or _shortage(predictor, layout)


def _shortage(predictor: Predictor, layout: ParallelDims) -> str | None:
    """This machine's own processors may be shared by any number of workers."""
    job, target = predictor.job, predictor.job.budget
    available, unit = (target.count, "GPU") if target.device else (target.nodes * (target.host.threads or 1), "CPU")
    if layout.devices <= available or not (target.device or job.joins_cluster):
        return None
    wanted = plural(layout.workers, "worker")
    wanted += f" and {plural(layout.sampler_devices, 'sampler device')}" * bool(layout.sampler_devices)
    keys = [key for key in (*PARALLEL_KEYS, "devices") if key != "sharding" and getattr(job.recipe.resources, key)]
    place = "the cluster has" if job.joins_cluster else "the run may choose from"
    return (
        f"resources: {wanted} need {plural(layout.devices, unit)}, and {place} {available:,}. "
        f"Change or remove {', '.join(f'resources.{key}' for key in keys)}."
    )


def _engine_refusal(predictor: Predictor, layout: ParallelDims) -> str | None:
    if (size := layout.sampler_parallel) == 1:
        return None
    facts, per_node = predictor.stats, predictor.job.budget.taking(layout.devices).per_node
    key, sampling = f"resources.sampler_parallel: {size}", layout.sampler_devices or layout.workers
    if not predictor.job.recipe.uses_vllm:
        return f"{key} needs sampling.engine: vllm. The built-in sampler has a whole model on each device."
    if facts.heads % size or max(size, facts.key_heads) % min(size, facts.key_heads):
        return (
            f"{key} does not divide the model's {facts.heads} heads and {facts.key_heads} key-value heads. Change it."
        )
    if sampling % size:
        return f"{key} does not divide the {plural(sampling, 'device')} for sampling. Change one of the two."
    if predictor.job.budget.nodes > 1 and layout.devices > per_node and (per_node % size or layout.workers % size):
        return f"{key} would spread an engine over two nodes, which have {plural(per_node, 'device')} each. Lower it."
    return None
