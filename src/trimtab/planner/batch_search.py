"""Searches one layout for the fastest batch sizes, checkpointing and offloading that fit.

Traces are slow, so only a few options are traced, and the memory of the sizes between them is interpolated.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from itertools import product
from operator import attrgetter

import numpy as np

from trimtab.core.settings import ExecutionSettings, SamplerSettings
from trimtab.planner.prediction import Predictor
from trimtab.planner.workload import even_splits
from trimtab.sampler.cache_shape import initial_capacity

_AS_FAST = 1.05
"""Among the options within this factor of the fastest, the one with the least memory is taken."""
_USABLE_SHARE = 0.97
_WORTH_OFFLOADING = 0.05
"""If offloading everything frees less than this share of the memory, it is tried only as a last resort."""
_MAX_MICRO_BATCH_TOKENS = 20480
_MAX_SEQUENCES = 512
_STEPS_PER_EVALUATION = 10
"""This is fixed, so that the plan does not depend on the run's length."""

_Cost = Callable[[ExecutionSettings], float]


class BatchSearch:
    """The search for the learner's and the sampler's settings in a predictor's layout. Pinned keys are kept."""

    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor
        self._pinned = predictor.job.recipe.resources

    def best(self) -> ExecutionSettings:
        """Return the fastest settings that fit, or the tightest if none do."""
        predictor, fastest = self._predictor, self.fastest()
        limit = int(predictor.budget.capacity * _USABLE_SHARE)
        if (  # Each test needs more traces than the one before.
            predictor.memory.lower_bound(fastest.learner.offload) <= limit
            and predictor.memory.learning_peak(fastest) <= limit
            and predictor.peak_bytes(fastest) <= limit
        ):
            return fastest
        tightest = self.tightest()
        if predictor.peak_bytes(tightest) > limit:
            return tightest
        fitting = [tightest]
        is_worth_offloading = predictor.offloaded_bytes(tightest) > _WORTH_OFFLOADING * limit
        for offload in self._state_offloads():
            if len(fitting) > 1 and not is_worth_offloading:
                break
            options = self._learner_options(offload)
            best_case = min(map(predictor.learning_seconds, options)) + self.sampling_seconds(fastest)
            could_win = best_case * _AS_FAST < min(map(self._seconds, fitting))
            if could_win and predictor.memory.lower_bound(offload) <= limit and (best := self._fit(options, limit)):
                fitting.append(best)
        return self._with_least_offload(min(fitting, key=self._seconds), limit)

    def fastest(self) -> ExecutionSettings:
        """Return the fastest settings, whatever memory they need."""
        return _pick_fastest(self._sampler_options(self.fastest_learning()), self.sampling_seconds)

    def fastest_learning(self) -> ExecutionSettings:
        return _pick_fastest(self._learner_options(self._state_offloads()[0]), self._predictor.learning_seconds)

    def tightest(self) -> ExecutionSettings:
        """Return the settings that need the least memory."""
        learning = self._learner_options(self._state_offloads()[-1])[0]
        return self._sampler_options(learning, max_sequences=1)[0]

    def might_fit(self) -> bool:
        """Return False if it is clear without a trace that nothing fits."""
        return self._predictor.memory.lower_bound(self._state_offloads()[-1]) <= self._predictor.budget.capacity

    def sampling_seconds(self, settings: ExecutionSettings) -> float:
        """Return the sampling time per step, including a share of evaluation's."""
        work, seconds = self._predictor.work, self._predictor.sampling_seconds
        return seconds(work.sample, settings) + seconds(work.evaluate, settings) / _STEPS_PER_EVALUATION

    def _seconds(self, settings: ExecutionSettings) -> float:
        return self._predictor.learning_seconds(settings) + self.sampling_seconds(settings)

    def _with_least_offload(self, settings: ExecutionSettings, limit: int) -> ExecutionSettings:
        """Return the same batch sizes with the least offloading that fits.

        Each choice of offloading gets batch sizes that are only nearly the fastest, so a needless one can win.
        """
        predictor = self._predictor
        activations = ("activations",) if "activations" in settings.learner.offload else ()
        for offload in self._state_offloads():
            option = settings.with_changes(offload=activations + offload)
            if option == settings:
                break
            if predictor.memory.lower_bound(offload) <= limit and predictor.peak_bytes(option) <= limit:
                return option
        return settings

    def _fit(self, options: list[ExecutionSettings], limit: int) -> ExecutionSettings | None:
        """Return the fastest of the learner's options within the limit, with the fastest sampling that fits too."""
        predictor = self._predictor
        learning = _fastest_within(
            options,
            limit,
            seconds=predictor.learning_seconds,
            memory=predictor.memory.learning_peak,
            series=attrgetter("learner.checkpointing", "learner.offload"),
            size=attrgetter("learner.micro_batch_tokens"),
        )
        if learning is None:
            return None
        has_env = predictor.job.episode_limits is not None  # Each episode's tools then take memory too.
        return _fastest_within(
            self._sampler_options(learning),
            limit,
            seconds=self.sampling_seconds,
            memory=predictor.peak_bytes,
            series=lambda option: (option.sampler.sampling_copy, has_env and option.sampler.parallel_episodes),
            size=lambda option: option.sampler.cache_tokens or 0,
        )

    def _state_offloads(self) -> list[tuple[str, ...]]:
        """Return the choices of what to offload apart from activations, from the least to the most."""
        predictor = self._predictor
        if (pinned := self._pinned.offloaded_parts()) is not None:
            return [tuple(part for part in pinned if part != "activations")]
        if predictor.job.offloads_shards(predictor.dims):
            return [(), ("optimizer",), ("optimizer", "weights")]
        if predictor.models.offloaded_table_bytes(predictor.dims, ("weights",)):
            return [(), ("optimizer",), ("weights",), ("optimizer", "weights")]
        return [(), ("weights",), ("optimizer", "weights")] if predictor.job.has_idle_weights else [(), ("optimizer",)]

    def _learner_options(self, state_offload: tuple[str, ...]) -> list[ExecutionSettings]:
        """Return the learner's options, those with the least memory first."""
        predictor, pinned = self._predictor, self._pinned
        with_activations = ("activations", *state_offload)
        checkpointing = [True, False] if pinned.checkpointing is None else [pinned.checkpointing]
        offloads = [with_activations, state_offload]
        if (parts := pinned.offloaded_parts()) is not None:
            offloads = [with_activations if "activations" in parts else state_offload]
        modes = list(product(checkpointing, offloads))
        if len(modes) == 4:  # Offloading all that a layer saves is never faster than recomputing it.
            modes.remove((False, with_activations))
        sizes = [pinned.micro_batch_tokens] if pinned.micro_batch_tokens else self._micro_batch_sizes()
        kind, dims = predictor.budget.kind, vars(predictor.dims)
        return [
            ExecutionSettings.from_flat(kind, micro_batch_tokens=size, checkpointing=recompute, offload=offload, **dims)
            for (recompute, offload), size in product(modes, sizes)
        ]

    def _micro_batch_sizes(self) -> list[int]:
        """Return the sizes in tokens that split a group, or an update's groups, into equal parts."""
        work, packed = self._predictor.work, self._predictor.stats.capabilities.prefix_tree
        counts = even_splits(work.group_size) | {groups * work.group_size for groups in even_splits(work.groups)}
        sizes = sorted({work.tokens(count, packed=packed) for count in counts if count >= work.min_samples})
        largest = max(sizes[0], _MAX_MICRO_BATCH_TOKENS * self._predictor.dims.model_parallel_size, 2 * work.prompt)
        return [size for size in sizes if size <= largest]

    def _sampler_options(
        self, learning: ExecutionSettings, max_sequences: int = _MAX_SEQUENCES
    ) -> list[ExecutionSettings]:
        """Return `learning` with each of the sampler's options, those with the least memory first."""
        pinned, calls = self._pinned, self._predictor.work.sampling_calls().values()
        if not calls:
            return [learning]
        counts = {count for call in calls for count in even_splits(min(call.sequences, max_sequences))}
        copies = [False, True] if pinned.sampling_copy is None else [pinned.sampling_copy]
        options = []
        for count in [pinned.parallel_episodes] if pinned.parallel_episodes else counts:
            sampler = replace(learning.sampler, parallel_episodes=count)
            sizes = {pinned.cache_tokens} if pinned.cache_tokens else self._cache_sizes(sampler)
            for size, copy in product(sizes, copies if self._predictor.can_use_sampling_copy else [False]):
                options.append(replace(learning, sampler=replace(sampler, cache_tokens=size, sampling_copy=copy)))
        by_memory = attrgetter("sampler.sampling_copy", "sampler.cache_tokens", "sampler.parallel_episodes")
        return sorted(options, key=by_memory)

    def _cache_sizes(self, settings: SamplerSettings) -> set[int]:
        """Return the KV cache sizes to try with `settings.parallel_episodes`. Each holds any one sequence."""
        predictor, count = self._predictor, settings.parallel_episodes
        training, *_ = calls = predictor.work.sampling_calls().values()
        smallest = max(predictor.sampler.capacity(call, replace(settings, parallel_episodes=1))[1] for call in calls)
        # Held-out rows share no prompts, so evaluation may need a larger cache than training for as many sequences.
        needs = [predictor.sampler.capacity(call, settings)[1] for call in calls]
        sizes = {needs[0], max(needs)}
        if training.max_turns:  # Few episodes reach their limit, and the sampler evicts some when they do.
            sizes |= {needs[0] // 2, needs[0] // 4, needs[0] // 8}
        elif predictor.stats.capabilities.kv_cache and not predictor.job.recipe.uses_vllm:
            # A cache with fewer spare prefix slots may still run as many sequences.
            smaller = initial_capacity(training.cache_shape, training.group_size, count, needs[0] - 1)
            if smaller.sequences == min(count, training.sequences):
                sizes.add(smaller.tokens)
        return {max(smallest, size) for size in sizes}


def _pick_fastest(options: Sequence[ExecutionSettings], seconds: _Cost) -> ExecutionSettings:
    """Return the first option that is nearly as fast as the fastest."""
    limit = _AS_FAST * min(map(seconds, options))
    return next(option for option in options if seconds(option) <= limit)


def _fastest_within(
    options: Sequence[ExecutionSettings],
    limit: int,
    *,
    seconds: _Cost,
    memory: _Cost,
    series: Callable[[ExecutionSettings], Hashable],
    size: _Cost,
) -> ExecutionSettings | None:
    """Return the fastest option whose `memory` is within the limit, and call `memory` as seldom as possible.

    Among the options of one `series`, memory grows about linearly with `size`, so it is interpolated.
    """
    traced: dict[ExecutionSettings, float] = {}
    points: dict[Hashable, dict[float, float]] = defaultdict(dict)

    def trace(option: ExecutionSettings) -> float:
        traced[option] = points[series(option)][size(option)] = memory(option)
        return traced[option]

    def estimate(option: ExecutionSettings) -> float:
        if option in traced or not (known := points[series(option)]):
            return traced.get(option, 0)
        sizes = sorted(known)
        return float(np.interp(size(option), sizes, [known[at] for at in sizes]))

    while promising := [option for option in options if estimate(option) <= limit]:
        choice = _pick_fastest(promising, seconds)
        if trace(choice) <= limit:
            return choice
        trace(next(option for option in options if series(option) == series(choice)))
    return None
