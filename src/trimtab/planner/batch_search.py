"""The fastest settings that fit. Traces are slow, so few are made, and the sizes between them are interpolated."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from itertools import product
from operator import attrgetter

import numpy as np

from trimtab.core.settings import ExecutionSettings
from trimtab.planner.memory.phases import peak
from trimtab.planner.prediction import Predictor
from trimtab.planner.workload import parts_of
from trimtab.sampler.cache_shape import initial_capacity

_AS_FAST = 1.05
"""Of the choices within this factor of the fastest, the smallest is taken."""
_FILL = 0.97
_WORTH_MOVING = 0.05
"""If all that could be offloaded is less than this share of the room, it is tried only as a last resort."""
_LARGEST_MICRO_BATCH = 16384
_MOST_ROWS = 512
_STEPS_AN_EVALUATION = 10


class BatchSearch:
    """On the predictor's layout."""

    def __init__(self, predictor: Predictor) -> None:
        self._predictor, self._pinned = predictor, predictor.job.recipe.resources

    def best(self) -> ExecutionSettings:
        """The tightest, if nothing fits."""
        room, fastest = int(self._predictor.target.capacity * _FILL), self.fastest()
        floor = self._predictor.footprint.floor(fastest.learner.offload)
        if floor <= room and self._predictor.peak_bytes(fastest) <= room:
            return fastest
        tightest = self.tightest()
        if self._predictor.peak_bytes(tightest) > room:
            return tightest
        found = [tightest]
        worth_moving = self._predictor.learned(tightest).offloaded_bytes > _WORTH_MOVING * room
        for resting in self._resting_offloads():
            if len(found) > 1 and not worth_moving:
                break
            options = self._learning_options(resting)
            could_win = min(map(self._predictor.learning_seconds, options)) + self.sampling_seconds(fastest)
            if self._predictor.footprint.floor(resting) <= room and could_win * _AS_FAST < min(
                map(self._seconds, found)
            ):
                found += filter(None, [self._within(options, room)])
        return min(found, key=self._seconds)

    def fastest(self) -> ExecutionSettings:
        """As if memory had no end."""
        return _pick(self._sampling_options(self.fastest_learning()), self.sampling_seconds)

    def fastest_learning(self) -> ExecutionSettings:
        return _pick(self._learning_options(self._resting_offloads()[0]), self._predictor.learning_seconds)

    def might_fit(self) -> bool:
        return self._predictor.footprint.floor(self._resting_offloads()[-1]) <= self._predictor.target.capacity

    def tightest(self) -> ExecutionSettings:
        return self._sampling_options(self._learning_options(self._resting_offloads()[-1])[0], fewest=True)[0]

    def _within(self, options: list[ExecutionSettings], room: int) -> ExecutionSettings | None:
        predictor, acts = self._predictor, self._predictor.job.episode_limits is not None
        learning = _fastest_within(
            options,
            room,
            seconds=predictor.learning_seconds,
            memory=lambda settings: peak(predictor.footprint.learning_phases(settings)),
            place=lambda each: ((each.learner.checkpointing, each.learner.offload), each.learner.micro_batch_tokens),
        )
        if learning is None:
            return None
        return _fastest_within(
            self._sampling_options(learning),
            room,
            seconds=self.sampling_seconds,
            memory=self._predictor.peak_bytes,
            place=lambda each: (
                (each.sampler.sampling_copy, acts and each.sampler.parallel_episodes),
                each.sampler.cache_tokens or 0,
            ),
        )

    def _resting_offloads(self) -> list[tuple[str, ...]]:
        """What may wait off the device between steps, from least to most."""
        if (pinned := self._pinned.offloaded_parts()) is not None:
            return [tuple(part for part in pinned if part != "activations")]
        job = self._predictor.job
        if job.offloads_shards(self._predictor.layout):
            return [(), ("optimizer",), ("optimizer", "weights")]
        if self._predictor.models.table_on_host(self._predictor.layout, ("weights",)):
            return [(), ("optimizer",), ("weights",), ("optimizer", "weights")]
        return [(), ("weights",), ("optimizer", "weights")] if job.has_idle_weights else [(), ("optimizer",)]

    def _learning_options(self, resting: tuple[str, ...]) -> list[ExecutionSettings]:
        """Smallest first."""
        work, pinned, offloaded = self._predictor.work, self._pinned, self._pinned.offloaded_parts()
        counts = {*parts_of(work.group_size), *(groups * work.group_size for groups in parts_of(work.groups))}
        packed = self._predictor.stats.capabilities.prefix_tree
        sizes = sorted({work.tokens(count, packed=packed) for count in counts if count >= work.fewest})
        layout, kind = self._predictor.layout, self._predictor.target.kind
        sizes = [
            size
            for size in sizes
            if size <= max(sizes[0], _LARGEST_MICRO_BATCH * layout.model_parallel_size, work.prompt * 2)
        ]
        recomputing = (True, False) if pinned.checkpointing is None else (pinned.checkpointing,)
        moving = (True, False) if offloaded is None else ("activations" in offloaded,)
        modes = list(product(recomputing, moving))
        if len(modes) == 4:  # Moving all that a layer saves is never quicker than computing it again.
            modes.remove((False, True))
        return [
            ExecutionSettings.from_flat(
                kind,
                micro_batch_tokens=size,
                checkpointing=checkpointing,
                offload=("activations",) * moves + resting,
                **vars(layout),
            )
            for checkpointing, moves in modes
            for size in ([pinned.micro_batch_tokens] if pinned.micro_batch_tokens else sizes)
        ]

    def _sampling_options(self, learning: ExecutionSettings, *, fewest: bool = False) -> list[ExecutionSettings]:
        """Smallest first."""
        predictor, pinned = self._predictor, self._pinned
        if not (calls := list(predictor.work.draws().values())):
            return [learning]
        counts = {count for draws in calls for count in parts_of(min(draws.extent.sequences, _MOST_ROWS))}
        copies = (False, True) if pinned.sampling_copy is None else (pinned.sampling_copy,)
        options = []
        for rows in [pinned.parallel_episodes] if pinned.parallel_episodes else [1] if fewest else sorted(counts):
            settings = learning.with_changes(parallel_episodes=rows)
            # A held-out row has its prompt to itself, so with a cache sized for training fewer run at once.
            needs = [predictor.sampler.in_use(draws, settings.sampler)[1] for draws in calls]
            one_row = replace(settings.sampler, parallel_episodes=1)
            least = max(predictor.sampler.in_use(draws, one_row)[1] for draws in calls)
            sizes = {max(least, needs[0]), max(needs)}
            if calls[0].turns:  # Few episodes reach their limit, and the sampler makes room when they do.
                sizes |= {max(least, needs[0] >> shift) for shift in (1, 2, 3)}
            elif predictor.stats.capabilities.kv_cache and not predictor.job.recipe.uses_vllm:
                lean = initial_capacity(calls[0].extent, calls[0].group_size, rows, needs[0] - 1)
                sizes |= {max(least, lean.tokens)} if lean.sequences == min(rows, calls[0].extent.sequences) else set()
            options += [
                settings.with_changes(cache_tokens=size, sampling_copy=copy)
                for size in ([pinned.cache_tokens] if pinned.cache_tokens else sizes)
                for copy in (copies if predictor.can_copy else (False,))
            ]
        by_size = attrgetter("sampler.sampling_copy", "sampler.cache_tokens", "sampler.parallel_episodes")
        return sorted(options, key=by_size)

    def _seconds(self, settings: ExecutionSettings) -> float:
        return self._predictor.learning_seconds(settings) + self.sampling_seconds(settings)

    def sampling_seconds(self, settings: ExecutionSettings) -> float:
        """Evaluation has a fixed weight, so that the plan does not depend on the run's length."""
        work, seconds = self._predictor.work, self._predictor.sampling_seconds
        return seconds(work.sample, settings) + seconds(work.evaluate, settings) / _STEPS_AN_EVALUATION


def _pick(options: Sequence[ExecutionSettings], seconds: Callable[[ExecutionSettings], float]) -> ExecutionSettings:
    limit = _AS_FAST * min(map(seconds, options))
    return next(option for option in options if seconds(option) <= limit)


def _fastest_within(
    options: Sequence[ExecutionSettings],
    room: int,
    *,
    seconds: Callable[[ExecutionSettings], float],
    memory: Callable[[ExecutionSettings], int],
    place: Callable[[ExecutionSettings], tuple[Hashable, int]],
) -> ExecutionSettings | None:
    """`place` gives an option's family, and a size with which the family's memory grows about linearly."""
    traced: dict[ExecutionSettings, int] = {}
    points: dict[Hashable, dict[int, int]] = defaultdict(dict)

    def trace(option: ExecutionSettings) -> int:
        family, size = place(option)
        traced[option] = points[family][size] = memory(option)
        return traced[option]

    def guess(option: ExecutionSettings) -> float:
        family, size = place(option)
        sizes = sorted(known := points[family])
        return traced.get(option) or (float(np.interp(size, sizes, [known[at] for at in sizes])) if known else 0)

    while hopeful := [option for option in options if guess(option) <= room]:
        if trace(choice := _pick(hopeful, seconds)) <= room:
            return choice
        trace(next(option for option in options if place(option)[0] == place(choice)[0]))
    return None
