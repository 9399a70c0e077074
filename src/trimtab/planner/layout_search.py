"""Searches for the layout: the number of workers, how they split the model, and the samplers' devices.

There can be thousands of layouts, so they are ranked with an optimistic formula, and only the best are traced.
"""

import heapq
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from itertools import product
from typing import Any

from trimtab.core.errors import InputError
from trimtab.core.settings import PARALLEL_KEYS, ExecutionSettings, ParallelDims
from trimtab.core.text import plural
from trimtab.planner.batch_search import BatchSearch
from trimtab.planner.prediction import Predictor
from trimtab.planner.workload import even_splits

SPEEDUP_TO_DOUBLE = 1.5
"""Twice as many devices are used only if a step is then this many times as fast."""
_SPEEDUP_TO_SPLIT = 1.05
"""The same holds for sharding, and for each of sequence, tensor and expert parallelism."""
_SPEEDUP_TO_TRACE = 1.1
"""Once a layout fits, another is traced only if it promises this much."""
_MAX_FITTING_LAYOUTS = 3
_MAX_PARALLEL_SIZE = 8
"""This limits sequence parallelism, tensor parallelism and a vLLM engine, unless the recipe pins more."""


class LayoutSearch:
    """The search over all the layouts of a job. Making one raises `InputError` if the pinned keys allow none."""

    def __init__(self, predictor: Predictor) -> None:
        self._predictor, self._optimistic = predictor, predictor.optimistic()
        self._smallest = _smallest_layout(predictor)
        # Within a node, any number of devices can be used. Beyond that, only whole nodes are.
        budget, least = predictor.job.budget, self._smallest.devices
        per_node = len(budget.node_devices)
        counts = {*range(1, per_node + 1), *(nodes * per_node for nodes in even_splits(budget.nodes))}
        self.device_counts = sorted({least, *(count for count in counts if least < count <= budget.usable_count)})
        self._layouts_on = cache(self._list_layouts)
        self._learning_bound = cache(self._fastest_learning_seconds)
        self._sampling_bound = cache(self._fastest_sampling_seconds)
        self._estimate = cache(lambda dims: _search_batches(self._optimistic.on(dims)))

    def best(self) -> ExecutionSettings:
        """Return the settings with the lowest cost that fit, or the tightest if none do."""
        layouts = self._layouts(self.device_counts)
        costs: dict[ExecutionSettings, float] = {}
        for dims, estimated_seconds in self._ranked(layouts) if len(layouts) > 1 else ():
            could_win = _cost(dims, estimated_seconds) * _SPEEDUP_TO_TRACE <= min(costs.values(), default=math.inf)
            if not could_win or len(costs) == _MAX_FITTING_LAYOUTS:
                break
            if traced := _search_batches(self._predictor.on(dims)):
                settings, seconds = traced
                costs[settings] = _cost(dims, seconds)
        return min(costs, key=costs.__getitem__) if costs else BatchSearch(self.tightest()).best()

    def tightest(self, devices: int | None = None) -> Predictor:
        """Return the predictor for the layout that should leave the most memory free, on `devices` if that is given."""

        def fullness(dims: ParallelDims) -> tuple[float, int]:
            predictor = self._optimistic.on(dims)
            peaks = [phase.total for phase in predictor.memory.phases(BatchSearch(predictor).tightest()).values()]
            # If the highest phase is the same in every layout, the other phases break the tie.
            size = (max(peaks) + 0.05 * sum(peaks)) * math.sqrt(_complexity(dims))
            return size / max(1, predictor.budget.capacity), dims.devices

        layouts = self._layouts([devices] if devices else self._largest_counts())
        # Of those that differ only in the vLLM engine's size, keep the last, whose engine is the largest.
        layouts = list({replace(dims, sampler_parallel=1): dims for dims in layouts}.values())
        return self._predictor.on(min(layouts, key=fullness) if len(layouts) > 1 else layouts[0])

    def fastest_on(self, counts: Iterable[int]) -> tuple[ParallelDims, float] | None:
        """Return the formula's best layout on any of these numbers of devices, and its seconds per step."""
        return next(self._ranked(self._layouts(counts)), None)

    def _layouts(self, counts: Iterable[int]) -> list[ParallelDims]:
        return [dims for count in counts for dims in self._layouts_on(count)]

    def _list_layouts(self, devices: int) -> list[ParallelDims]:
        pinned = self._predictor.job.recipe.resources
        if not self._predictor.work.sample or pinned.sampler_devices is not None:
            sampler_counts = {self._smallest.sampler_devices}
        elif pinned.workers:
            sampler_counts = {devices - pinned.workers}
        else:
            sampler_counts = {0, 1, *(devices * eighths // 8 for eighths in (1, 2, 4, 6))}
        layouts = [self._smallest] if devices == self._smallest.devices else []
        for samplers in sorted(sampler_counts):
            if 0 <= samplers < devices and pinned.workers in (None, devices - samplers):
                layouts += _parallel_layouts(self._predictor, devices - samplers, samplers)
        return list(dict.fromkeys(layouts))

    def _largest_counts(self) -> set[int]:
        """Return the numbers of devices that could leave the most memory free on each.

        More devices never need more of each. But the next one may have less free memory, and a number that is not a
        power of two may divide nothing. So this is the largest number for each capacity, of both sorts.
        """
        budget = self._predictor.job.budget
        counts = (count for count in self.device_counts if self._layouts_on(count))
        return set({(budget.using(count).capacity, count.bit_count() == 1): count for count in counts}.values())

    def _ranked(self, layouts: list[ParallelDims]) -> Iterator[tuple[ParallelDims, float]]:
        """Yield the layouts that fit by the formula, with their seconds per step, in the order of their cost.

        This is a best-first search. A layout is queued at its cost with unlimited memory, which is a lower bound,
        and its batch sizes are searched only if it reaches the front.
        """
        queue = [(_cost(dims, self._seconds_bound(dims)), index, 0.0) for index, dims in enumerate(layouts)]
        heapq.heapify(queue)
        while queue:
            _, index, seconds = heapq.heappop(queue)
            if seconds:
                yield layouts[index], seconds
            elif estimate := self._estimate(layouts[index]):
                _, seconds = estimate
                heapq.heappush(queue, (_cost(layouts[index], seconds), index, seconds))

    def _seconds_bound(self, dims: ParallelDims) -> float:
        sampling = self._sampling_bound(dims.samplers, dims.sampler_parallel)
        learning = self._learning_bound(replace(dims, sampler_devices=0, sampler_parallel=1))
        return self._optimistic.on(dims).combine_seconds(sampling, learning)

    def _fastest_learning_seconds(self, dims: ParallelDims) -> float:
        predictor = self._optimistic.on(dims)
        return predictor.learning_seconds(BatchSearch(predictor).fastest_learning())

    def _fastest_sampling_seconds(self, samplers: int, size: int) -> float:
        search = BatchSearch(self._optimistic.on(ParallelDims(samplers * size, sampler_parallel=size)))
        return search.sampling_seconds(search.fastest())


def _search_batches(predictor: Predictor) -> tuple[ExecutionSettings, float] | None:
    """Return the best settings in the predictor's layout and their seconds per step, or None if none fit."""
    search = BatchSearch(predictor)
    if not search.might_fit() or not predictor.fits(settings := search.best()):
        return None
    return settings, predictor.combine_seconds(search.sampling_seconds(settings), predictor.learning_seconds(settings))


def _cost(dims: ParallelDims, seconds: float) -> float:
    return seconds * _complexity(dims) * SPEEDUP_TO_DOUBLE ** math.log2(dims.devices)


def _complexity(dims: ParallelDims) -> float:
    sizes = dims.sequence_parallel, dims.tensor_parallel, dims.expert_parallel
    return _SPEEDUP_TO_SPLIT ** (dims.sharding + sum(size > 1 for size in sizes))


def _smallest_layout(predictor: Predictor) -> ParallelDims:
    """Return the layout with the fewest devices that the pinned keys allow, or raise `InputError`."""
    pinned = predictor.job.recipe.resources
    dims = ParallelDims(**{key: value for key in PARALLEL_KEYS if (value := getattr(pinned, key)) is not None})
    engine_size = 1 if dims.sampler_devices else dims.sampler_parallel
    workers = pinned.workers or math.lcm(dims.model_parallel_size, dims.expert_parallel, engine_size)
    has_spare_device = predictor.job.budget.usable_count > dims.sampler_devices + 1
    if dims.sharding and workers == 1 and not pinned.workers and has_spare_device:
        workers = 2
    dims = replace(dims, workers=workers, sharding=dims.sharding and workers > 1)
    separate = replace(dims, sampler_devices=dims.sampler_parallel)
    if pinned.sampler_devices is None and workers % dims.sampler_parallel and can_run(predictor, separate):
        return separate
    _check_layout(predictor, dims)
    return dims


def _parallel_layouts(predictor: Predictor, workers: int, sampler_devices: int) -> Iterator[ParallelDims]:
    """Yield every layout with these numbers of devices that can run."""
    job, capabilities = predictor.job, predictor.stats.capabilities
    per_node = job.budget.using(workers + sampler_devices).per_node

    def divisors(total: int, *, allowed: bool) -> list[int]:
        return [size for size in range(1, _MAX_PARALLEL_SIZE + 1) if total % size == 0] if allowed else [1]

    # Tensor parallelism all-reduces twice per layer, which is too slow between nodes.
    within_node = math.gcd(workers, per_node) if workers > per_node else workers
    experts = max(1, predictor.stats.routed.experts)
    is_vllm_on_gpu = job.recipe.uses_vllm and job.budget.device is not None
    choices: dict[str, list[Any]] = {
        "sharding": [False, True],
        "sequence_parallel": divisors(workers, allowed=capabilities.sequence_parallel),
        "tensor_parallel": divisors(within_node, allowed=capabilities.tensor_parallel),
        "expert_parallel": [size for size in range(1, experts + 1) if experts % size == workers % size == 0],
        "sampler_parallel": divisors(sampler_devices or workers, allowed=is_vllm_on_gpu),
    }
    choices |= {key: [value] for key, value in job.recipe.resources if key in choices and value is not None}
    for values in product(*choices.values()):
        dims = ParallelDims(workers, sampler_devices=sampler_devices, **dict(zip(choices, values, strict=True)))
        if dims.sharding == dims.is_sharded and can_run(predictor, dims):
            yield dims


def can_run(predictor: Predictor, dims: ParallelDims) -> bool:
    """Return whether the models, the sampler and the machine allow a layout, regardless of memory."""
    try:
        _check_layout(predictor, dims)
    except InputError:
        return False
    return True


def _check_layout(predictor: Predictor, dims: ParallelDims) -> None:
    dims.check()
    predictor.models.check_layout(dims)
    if dims.sampler_parallel > 1:
        _check_vllm_engine(predictor, dims)
    _check_device_count(predictor, dims)


def _check_vllm_engine(predictor: Predictor, dims: ParallelDims) -> None:
    job, stats, size = predictor.job, predictor.stats, dims.sampler_parallel
    per_node = job.budget.using(dims.devices).per_node
    if not job.recipe.uses_vllm:
        problem, remedy = "needs sampling.engine: vllm", "The built-in sampler has a whole model on each device."
    elif job.recipe.tuning.method == "qlora":
        problem = "would quantize each part of a matrix by itself, and so differently from the learner"
        remedy = "Remove it, or set tuning.method to lora."
    elif stats.heads % size or max(size, stats.kv_heads) % min(size, stats.kv_heads):
        problem = f"does not divide the model's {stats.heads} heads and {stats.kv_heads} key-value heads"
        remedy = "Change it."
    elif (devices := dims.sampler_devices or dims.workers) % size:
        problem, remedy = f"does not divide the {plural(devices, 'device')} for sampling", "Change one of the two."
    elif job.budget.nodes > 1 and dims.devices > per_node and (per_node % size or dims.workers % size):
        problem = f"would spread an engine over two nodes, which have {plural(per_node, 'device')} each"
        remedy = "Lower it."
    else:
        return
    raise InputError(f"{size} {problem}.", key="resources.sampler_parallel", remedy=remedy)


def _check_device_count(predictor: Predictor, dims: ParallelDims) -> None:
    job, budget = predictor.job, predictor.job.budget
    available, unit = (budget.count, "GPU") if budget.device else (budget.nodes * (budget.host.threads or 1), "CPU")
    is_local_cpu = not (budget.device or job.joins_cluster)  # Any number of workers can share it.
    if dims.devices <= available or is_local_cpu:
        return
    wanted = plural(dims.workers, "worker")
    if dims.sampler_devices:
        wanted += f" and {plural(dims.sampler_devices, 'sampler device')}"
    owner = "the cluster has" if job.joins_cluster else "the run may choose from"
    pinned = [key for key in (*PARALLEL_KEYS, "devices") if key != "sharding" and getattr(job.recipe.resources, key)]
    raise InputError(
        f"{wanted} need {plural(dims.devices, unit)}, and {owner} {available:,}.",
        key="resources",
        remedy=f"Change or remove {', '.join(f'resources.{key}' for key in pinned)}.",
    )
