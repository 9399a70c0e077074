"""Splits a mini-batch into micro-batches, and balances its tokens over data-parallel ranks.

Results are lists of indices into the samples. With `packed`, a micro-batch is one prefix tree, in which a shared prefix
counts once. With `pairs`, samples 2i and 2i + 1 stay together and in order. Without it, samples that have no
loss are dropped.
"""

import heapq
from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise

from trimtab.core.records import Ids, Sample
from trimtab.core.settings import LearnerSettings
from trimtab.models.packing import build_prefix_tree, split_by_token_budget, with_image_hashes

Batches = list[list[int]]


def split_micro_batches(
    samples: Sequence[Sample], settings: LearnerSettings, *, packed: bool, pairs: bool = False
) -> Batches:
    """Split samples into micro-batches of at most `micro_batch_tokens`. A longer sample gets one to itself."""
    if pairs:
        return _split_pairs([_input_ids(sample) for sample in samples], settings, packed=packed)
    indices = [index for index, sample in enumerate(samples) if sample.loss_mask.any()]
    inputs = [_input_ids(samples[index]) for index in indices]
    if packed:
        batches = split_by_token_budget(inputs, settings.micro_batch_tokens, settings.attended_tokens)
    else:
        batches = _split_padded(inputs, settings.micro_batch_tokens)
    return [[indices[i] for i in batch] for batch in batches]


def micro_batches_for_rank(
    samples: Sequence[Sample],
    settings: LearnerSettings,
    dp_size: int,
    dp_rank: int,
    *,
    packed: bool,
    pairs: bool,
    sharding: bool,
) -> Batches:
    """Return one data-parallel rank's micro-batches. With sharding, empty ones pad all ranks to the same count."""

    def split(indices: list[int]) -> Batches:
        batches = split_micro_batches([samples[index] for index in indices], settings, packed=packed, pairs=pairs)
        return [[indices[i] for i in batch] for batch in batches]

    indices_by_rank = partition(samples, dp_size, packed=packed, pairs=pairs)
    if not sharding:
        return split(indices_by_rank[dp_rank])
    batches_by_rank = [split(indices) for indices in indices_by_rank]
    # FSDP2's ranks wait for each other at every layer, so they all run their largest micro-batches first.
    own = sorted(
        batches_by_rank[dp_rank], key=lambda batch: -_num_tokens([_input_ids(samples[i]) for i in batch], packed=packed)
    )
    return own + [[] for _ in range(max(map(len, batches_by_rank)) - len(own))]


def partition(samples: Sequence[Sample], dp_size: int, *, packed: bool, pairs: bool) -> Batches:
    """Assign samples to data-parallel ranks so that the busiest rank has as few tokens as possible.

    It takes the better of two heuristics. Contiguous runs of the sorted samples keep shared prefixes on one rank, and
    longest-first is more even where little is shared.
    """
    inputs = [_input_ids(sample) for sample in samples]
    if pairs:
        units = [[index, index + 1] for index in range(0, len(samples), 2)]
    else:
        units = [[index] for index, sample in enumerate(samples) if sample.loss_mask.any()]

    def num_tokens(indices: Sequence[int]) -> int:
        return _num_tokens([inputs[index] for index in indices], packed=packed)

    units.sort(key=lambda unit: inputs[unit[0]].tobytes())
    sizes = [num_tokens(unit) for unit in units]
    increments = [0] + [num_tokens(before + unit) - sizes[i] for i, (before, unit) in enumerate(pairwise(units))]
    candidates = [
        [sorted(index for i in rank_units for index in units[i]) for rank_units in units_by_rank]
        for units_by_rank in (_contiguous_runs(sizes, increments, dp_size), _longest_first(sizes, dp_size))
    ]
    return min(candidates, key=lambda candidate: max(map(num_tokens, candidate)))


def _split_pairs(inputs: Sequence[Ids], settings: LearnerSettings, *, packed: bool) -> Batches:
    def fits(indices: list[int]) -> bool:
        sequences = [inputs[index] for index in indices]
        if not packed:
            return len(sequences) * max(map(len, sequences)) <= settings.micro_batch_tokens
        if settings.attended_tokens and sum(map(len, sequences)) > settings.attended_tokens:
            return False
        return _num_tokens(sequences, packed=True) <= settings.micro_batch_tokens

    batches: Batches = []
    for first in sorted(range(0, len(inputs), 2), key=lambda i: -max(len(inputs[i]), len(inputs[i + 1]))):
        pair = [first, first + 1]
        if batches and fits(batches[-1] + pair):
            batches[-1] += pair
        else:
            batches.append(pair)
    return batches


def _split_padded(inputs: Sequence[Ids], max_tokens: int) -> Batches:
    """Batch the sequences from the longest down, so that little of each batch is padding."""
    remaining = sorted(range(len(inputs)), key=lambda index: -len(inputs[index]))
    batches = []
    while remaining:
        batch_size = max(1, max_tokens // len(inputs[remaining[0]]))
        batches.append(remaining[:batch_size])
        del remaining[:batch_size]
    return batches


def _contiguous_runs(sizes: Sequence[int], increments: Sequence[int], dp_size: int) -> Batches:
    """Cut the units into runs. Unit i costs `sizes[i]` at the start of a run, and `increments[i]` after unit i − 1."""

    def runs_within(limit: int) -> Batches:
        runs: Batches = []
        load = 0
        for i, size in enumerate(sizes):
            if runs and load + increments[i] <= limit:
                runs[-1].append(i)
                load += increments[i]
            else:
                runs.append([i])
                load = size
        return runs

    lowest_limit = bisect_left(range(sum(sizes) + 1), True, key=lambda limit: len(runs_within(limit)) <= dp_size)
    runs = runs_within(lowest_limit)
    return runs + [[] for _ in range(dp_size - len(runs))]


def _longest_first(sizes: Sequence[int], dp_size: int) -> Batches:
    units_by_rank: Batches = [[] for _ in range(dp_size)]
    loads = [(0, rank) for rank in range(dp_size)]
    for i in sorted(range(len(sizes)), key=lambda i: -sizes[i]):
        load, rank = loads[0]
        units_by_rank[rank].append(i)
        heapq.heapreplace(loads, (load + sizes[i], rank))
    return units_by_rank


def _input_ids(sample: Sample) -> Ids:
    return with_image_hashes(sample.ids[:-1], sample.images)


def _num_tokens(sequences: Sequence[Ids], *, packed: bool) -> int:
    return len(build_prefix_tree(sequences).ids) if packed and sequences else sum(map(len, sequences))
