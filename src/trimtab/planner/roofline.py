"""Rough times, from a device's arithmetic rate and memory bandwidth. Nothing is measured, so a plan is repeatable."""

import math
from dataclasses import dataclass
from typing import Self

from trimtab.core.settings import ExecutionSettings, ParallelDims
from trimtab.hardware.catalog import peak_speed
from trimtab.job.device_budget import DeviceBudget
from trimtab.planner.trace.queries import ModelStats
from trimtab.planner.workload import Draws, Workload
from trimtab.recipe.schema import TuningConfig

_UNLISTED_BANDWIDTH = 500e9
_FLOPS_A_BYTE = 100
"""For a card whose rate is not listed."""
_COPY_GAIN = 0.72
_WAITING = 0.08
"""What a pass loses by stopping for each copy of an activation, beyond the copy's own time."""
_LINKS = {"NVLink": (200e9, 50e9), "PCIe": (12e9, 3e9), "CPU": (1e9, 0.3e9)}
"""Bytes a second between workers, within a node and between nodes. No tool reports them, so they are assumed."""
_NVLINK_BANDWIDTH = 2e12
_COLLECTIVE_SECONDS = 20e-6
_CPU_COLLECTIVE_SECONDS = 500e-6
_HOST_BANDWIDTH = 10e9
"""For each worker that updates its shards on the host."""
_RAY_SECONDS = 0.3
"""The calls of one step."""


@dataclass(frozen=True)
class Rates:
    """What a run reaches, which is well below the peak."""

    flops: float
    bandwidth: float
    offload_bandwidth: float
    layer_seconds: float
    """Python's time for one pass through a layer."""
    is_asynchronous: bool
    """Whether Python runs ahead of the device."""
    item: int
    unpacks: bool
    links: tuple[float, float]
    per_node: int

    @classmethod
    def of(cls, target: DeviceBudget, tuning: TuningConfig) -> Self:
        dtype, unpacks = tuning.dtype, tuning.method == "qlora"
        item, link = 4 if dtype == "float32" else 2, 1e9 if target.shares_host_memory else 8e9
        if target.device is None:
            threads, instructions = (
                min(target.threads, (target.host.threads or 4) / target.per_node),
                set(target.host.instructions),
            )
            rate = threads**0.9 * (80e9 if "avx512f" in instructions else 50e9)
            if item == 2:
                rate *= 2 if dtype == "bfloat16" and instructions & {"avx512_bf16", "amx_bf16"} else 1 / 16
            bandwidth = min(7e9 * threads, 50e9 / target.per_node)
            return cls(rate, bandwidth, link, 1.3e-3, False, item, unpacks, _LINKS["CPU"], target.per_node)
        speed = peak_speed(target.device)
        bandwidth = speed.bytes_per_second if speed else _UNLISTED_BANDWIDTH
        peak = (speed and speed.flops) or bandwidth * _FLOPS_A_BYTE
        peak /= 1 if item == 2 or target.kind == "mps" else 8
        is_linked = "SXM" in target.name or (bandwidth >= _NVLINK_BANDWIDTH and "PCIe" not in target.name)
        links = _LINKS["NVLink" if is_linked else "PCIe"]
        return cls(0.4 * peak, 0.7 * bandwidth, link, 0.8e-3, True, item, unpacks, links, target.per_node)

    def talking(self, size: float, calls: float, *, among: int, span: int | None = None) -> float:
        """To move so many bytes around a ring of workers, which lie within `span` neighbouring ranks."""
        link = self.links[(span or among) > self.per_node]
        wait = _COLLECTIVE_SECONDS if self.is_asynchronous else _CPU_COLLECTIVE_SECONDS
        return size * (1 - 1 / among) / link + calls * wait * math.log2(among)

    def of_pass(self, flops: float, traffic: float, layers: float) -> float:
        parts = flops / self.flops + traffic / self.bandwidth, layers * self.layer_seconds
        return max(parts) if self.is_asynchronous else sum(parts)


def learning_seconds(
    work: Workload, facts: ModelStats, rates: Rates, settings: ExecutionSettings, scorings: float, *, trains: bool
) -> float:
    """Of one model in one step, on the team whose share `work` is. `scorings` counts its passes without a gradient."""
    prompt, new, size = work.typical_prompt, work.typical_completion, work.group_size
    learner, layout = settings.learner, settings.dims
    budget = max(learner.micro_batch_tokens, prompt + new)
    if not facts.capabilities.prefix_tree:
        parts, tokens = work.groups * size / (budget // (prompt + new)), work.groups * size * (prompt + new)
    elif (whole := (budget - work.common) // (prompt - work.common + size * new)) >= 1:
        parts = math.ceil(work.groups / whole)
        tokens = parts * work.common + work.groups * (prompt - work.common + size * new)
    else:
        cuts = math.ceil(size / ((budget - prompt) // new))
        parts, tokens = work.groups * cuts, work.groups * (cuts * prompt + size * new)
    parts = math.ceil(parts)
    head = facts.vocabulary * facts.width
    in_layers = 2 * tokens * (facts.active - head + facts.layers * facts.width * (2 * prompt + new))
    in_head = 2 * work.groups * size * new * head
    trains_all = trains and facts.trainable > facts.parameters / 2
    passes = 2 * trains + trains_all + scorings
    through_layers = passes + (trains and learner.checkpointing)
    flops = through_layers * in_layers + (passes + trains_all) * in_head
    weights, trained = (
        layout.per_rank(facts.outer_bytes, facts.weight_bytes),
        layout.per_rank(facts.outer_trainable, facts.trainable),
    )
    traffic = through_layers * _weight_traffic(facts, rates) / layout.tensor_parallel + 12 * trained * trains
    one = rates.of_pass(
        flops / parts / layout.model_parallel_size, traffic, through_layers * facts.layers * (1 + layout.is_sharded / 2)
    )
    one += through_layers * _team_seconds(tokens / parts, facts, rates, layout)
    is_away = layout.is_sharded and "weights" in learner.offload and rates.is_asynchronous
    if layout.is_sharded:
        gathers = 2 * trains + scorings
        gathered = (gathers * facts.weight_bytes + 4 * facts.trainable * trains) / layout.tensor_parallel
        gathering = rates.talking(gathered, gathers * facts.layers, among=layout.workers)
        gathering += is_away * (gathers * weights + 4 * trained * trains) / rates.offload_bandwidth
        one = max(one, gathering) + min(one, gathering) * (_WAITING if rates.is_asynchronous else 1)
    if not trains:
        return parts * one + weights * ("weights" in learner.offload) / rates.offload_bandwidth
    saved = (
        tokens
        * facts.layers
        * facts.width
        * rates.item
        * (1 if learner.checkpointing else 25)
        / layout.sequence_parallel
    )
    moved = {"activations": 2 * saved, "optimizer": 20 * trained * (not is_away), "weights": rates.item * trained}
    offloading = sum(moved[part] for part in learner.offload) / rates.offload_bandwidth
    seconds = parts * one * (1 + _WAITING * ("activations" in learner.offload))
    if not layout.is_sharded:
        seconds += rates.talking(8 * trained, 2, among=layout.workers // layout.tensor_parallel, span=layout.workers)
    return work.updates * (seconds + offloading + 40 * trained / (_HOST_BANDWIDTH if is_away else rates.bandwidth))


def _team_seconds(tokens: float, facts: ModelStats, rates: Rates, layout: ParallelDims) -> float:
    """Of one pass. In each layer, tensor parallelism adds the states up twice, and Ulysses trades them twice."""
    states, calls = facts.layers * tokens * facts.width * rates.item / layout.sequence_parallel, 2 * facts.layers
    trading = rates.talking(
        3 * states / layout.tensor_parallel, calls, among=layout.sequence_parallel, span=layout.model_parallel_size
    )
    return trading + rates.talking(4 * states, calls, among=layout.tensor_parallel)


def handover_seconds(facts: ModelStats, rates: Rates, layout: ParallelDims, *, has_own_weights: bool) -> float:
    """Each step, to wake a sampler that has weights of its own, and to bring it up to date."""
    seconds = _RAY_SECONDS * (layout.devices > 1)
    if has_own_weights:
        seconds += rates.talking(2 * rates.item * facts.trainable, 1, among=layout.devices)
        if rates.is_asynchronous and not layout.sampler_devices:
            seconds += facts.frozen_bytes / layout.sampler_parallel / rates.offload_bandwidth
    return seconds


def _weight_traffic(facts: ModelStats, rates: Rates) -> float:
    """A weight in 4 bits is unpacked for each product: written, and read again."""
    return facts.weight_bytes + 2 * rates.item * facts.in_linear_layers * rates.unpacks


def sampling_seconds(
    draws: Draws, rows: int, facts: ModelStats, rates: Rates, settings: ExecutionSettings, *, graphs: bool
) -> float:
    """If every completion runs to its limit, `rows` of them at a time."""
    episodes = draws.groups * draws.group_size
    has_kv_cache = facts.capabilities.kv_cache
    sharing = min(rows, draws.group_size) if has_kv_cache else 1
    size, given = settings.dims.sampler_parallel, draws.typical_prompt / sharing + draws.new - draws.drawn
    prefill = 2 * facts.active * given * episodes / rates.flops / size
    # A CUDA graph leaves only the kernels' own small fixed cost.
    layers = facts.layers * (0.15 if graphs and settings.device == "cuda" and has_kv_cache else 1)

    def decoding(count: int) -> float:
        weights = facts.copy_bytes if settings.sampler.sampling_copy else _weight_traffic(facts, rates)
        weights *= min(1, count * facts.active / facts.parameters)  # Not every expert is read.
        cache = count * facts.cache_bytes * (draws.typical_prompt / sharing + draws.new / 2)
        cache *= 1 if has_kv_cache else 3
        traffic = (weights + cache) / size + 40 * count * facts.vocabulary
        talking = rates.talking(4 * count * facts.layers * facts.width * rates.item, facts.layers / 2, among=size)
        return draws.drawn * (rates.of_pass(2 * facts.active * count / size, traffic, layers) + talking)

    waves, rest = divmod(episodes, rows)
    seconds = prefill + waves * decoding(rows) + (decoding(rest) if rest else 0)
    return seconds * _COPY_GAIN + 8 * facts.copy_bytes / rates.bandwidth if settings.sampler.sampling_copy else seconds
