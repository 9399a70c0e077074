"""Rough times, from a device's arithmetic rate and memory bandwidth. Nothing is measured, so a plan is repeatable."""

import math
from dataclasses import dataclass
from typing import Self

from trimtab.core.records import Knobs
from trimtab.hardware.catalogue import speed_of
from trimtab.planner.questions import Facts
from trimtab.planner.target import Target
from trimtab.planner.workload import Draws, Workload
from trimtab.recipe.schema import Tuning

_UNLISTED_BANDWIDTH = 500e9
_FLOPS_A_BYTE = 100
"""For a card whose rate is not listed."""
_COPY_GAIN = 0.72
_WAITING = 0.08
"""What a pass loses by stopping for each copy of an activation, beyond the copy's own time."""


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

    @classmethod
    def of(cls, target: Target, tuning: Tuning) -> Self:
        dtype, unpacks = tuning.dtype, tuning.method == "qlora"
        item, link = 4 if dtype == "float32" else 2, 1e9 if target.shares_host_memory else 8e9
        if target.device is None:
            threads, instructions = target.host.threads or 4, set(target.host.instructions)
            rate = threads**0.9 * (80e9 if "avx512f" in instructions else 50e9)
            if item == 2:
                rate *= 2 if dtype == "bfloat16" and instructions & {"avx512_bf16", "amx_bf16"} else 1 / 16
            return cls(rate, min(7e9 * threads, 50e9), link, 1.3e-3, False, item, unpacks)
        speed = speed_of(target.device)
        bandwidth = speed.bytes_per_second if speed else _UNLISTED_BANDWIDTH
        peak = (speed and speed.flops) or bandwidth * _FLOPS_A_BYTE
        peak /= 1 if item == 2 or target.kind == "mps" else 8
        return cls(0.4 * peak, 0.7 * bandwidth, link, 0.8e-3, True, item, unpacks)

    def of_pass(self, flops: float, traffic: float, layers: float) -> float:
        parts = flops / self.flops + traffic / self.bandwidth, layers * self.layer_seconds
        return max(parts) if self.is_asynchronous else sum(parts)


def learning_seconds(
    work: Workload, facts: Facts, rates: Rates, knobs: Knobs, scorings: float, *, trains: bool
) -> float:
    """Of one model in one step. `scorings` counts its passes without a gradient."""
    prompt, new, size = work.typical_prompt, work.typical_completion, work.group_size
    budget = max(knobs.micro_batch_tokens, prompt + new)
    if not facts.fast:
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
    through_layers = passes + (trains and knobs.checkpointing)
    flops = through_layers * in_layers + (passes + trains_all) * in_head
    traffic = through_layers * _weight_traffic(facts, rates) + 12 * facts.trainable * trains
    seconds = parts * rates.of_pass(flops / parts, traffic, through_layers * facts.layers)
    if not trains:
        return seconds + facts.weight_bytes * ("weights" in knobs.offload) / rates.offload_bandwidth
    saved = tokens * facts.layers * facts.width * rates.item * (1 if knobs.checkpointing else 25)
    moved = {"activations": 2 * saved, "optimizer": 20 * facts.trainable, "weights": rates.item * facts.trainable}
    offloading = sum(moved[part] for part in knobs.offload) / rates.offload_bandwidth
    seconds *= 1 + _WAITING * ("activations" in knobs.offload)
    return work.updates * (seconds + offloading + 40 * facts.trainable / rates.bandwidth)


def _weight_traffic(facts: Facts, rates: Rates) -> float:
    """A weight in 4 bits is unpacked for each product: written, and read again."""
    return facts.weight_bytes + 2 * rates.item * facts.in_linear_layers * rates.unpacks


def sampling_seconds(draws: Draws, rows: int, facts: Facts, rates: Rates, knobs: Knobs) -> float:
    """If every completion runs to its limit, `rows` of them at a time."""
    episodes = draws.groups * draws.group_size
    sharing = min(rows, draws.group_size) if facts.fast else 1
    prefill = 2 * facts.active * draws.typical_prompt * episodes / sharing / rates.flops
    # A CUDA graph leaves only the kernels' own small fixed cost.
    layers = facts.layers * (0.15 if knobs.device == "cuda" and facts.fast else 1)

    def decoding(count: int) -> float:
        weights = facts.copy_bytes if knobs.sampling_copy else _weight_traffic(facts, rates)
        weights *= min(1, count * facts.active / facts.parameters)  # Not every expert is read.
        cache = count * facts.cache_bytes * (draws.typical_prompt / sharing + draws.new / 2) * (1 if facts.fast else 3)
        return draws.new * rates.of_pass(
            2 * facts.active * count, weights + cache + 40 * count * facts.vocabulary, layers
        )

    waves, rest = divmod(episodes, rows)
    seconds = prefill + waves * decoding(rows) + (decoding(rest) if rest else 0)
    return seconds * _COPY_GAIN + 8 * facts.copy_bytes / rates.bandwidth if knobs.sampling_copy else seconds
