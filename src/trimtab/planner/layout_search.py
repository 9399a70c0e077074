"""The choice of a layout. There may be thousands, so each is weighed by a formula, and only the best are traced."""

import heapq
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache

from trimtab.core.settings import ExecutionSettings, ParallelDims
from trimtab.planner import candidates
from trimtab.planner.batch_search import BatchSearch
from trimtab.planner.prediction import Predictor

WORTH_DOUBLING = 1.5
"""How many times as fast a step must be, for twice the devices."""
_WORTH_SPLITTING = 1.05
"""The same, for each way of splitting the model or a micro-batch."""
_AS_GOOD = 1.1
_MOST_FOUND = 3
_OTHER_PHASES = 0.05


class Spreading:
    """Raises InputError if the recipe pins a layout that cannot run."""

    def __init__(self, predictor: Predictor) -> None:
        self._predictor, self._sketch = predictor, predictor.sketched()
        self.counts = candidates.counts(predictor)
        self._layouts = cache(lambda devices: candidates.layouts(predictor, devices))
        self._learning, self._sampling = cache(self._least_learning), cache(self._least_sampling)
        self._sketched = cache(lambda layout: _searched(self._sketch.on(layout)))

    def best(self) -> ExecutionSettings:
        """The tightest, if nothing fits."""
        layouts = [layout for count in self.counts for layout in self._layouts(count)]
        found: dict[ExecutionSettings, float] = {}
        for layout, seconds in self._promising(layouts) if len(layouts) > 1 else ():
            if len(found) == _MOST_FOUND or _cost(layout, seconds) * _AS_GOOD > min(found.values(), default=math.inf):
                break
            if traced := _searched(self._predictor.on(layout)):
                found[traced[0]] = _cost(layout, traced[1])
        return min(found, key=found.__getitem__) if found else BatchSearch(self.tightest()).best()

    def tightest(self, devices: int | None = None) -> Predictor:
        """On the layout that should leave the most room: of so many devices, if that is given."""

        def lack(layout: ParallelDims) -> tuple[float, ...]:
            sketch = self._sketch.on(layout)
            sizes = [phase.total for phase in sketch.footprint.phases(BatchSearch(sketch).tightest()).values()]
            # Where one phase is as full on every layout, the others decide.
            size = (max(sizes) + _OTHER_PHASES * sum(sizes)) * math.sqrt(_complexity(layout))
            return size / max(1, sketch.target.capacity), layout.devices

        among = [layout for count in ([devices] if devices else self._roomiest()) for layout in self._layouts(count)]
        # The last has the largest engine, which leaves the most room.
        among = list({replace(layout, sampler_parallel=1): layout for layout in among}.values())
        return self._predictor.on(min(among, key=lack) if len(among) > 1 else among[0])

    def fastest_on(self, counts: Iterable[int]) -> tuple[ParallelDims, float] | None:
        """By the formula alone, with its seconds. None if nothing would fit on any of these numbers of devices."""
        return next(self._promising([layout for count in counts for layout in self._layouts(count)]), None)

    def _roomiest(self) -> set[int]:
        """More devices never need more of each, but the next one may be fuller, or their number may divide nothing."""
        target, counts = self._predictor.job.budget, [count for count in self.counts if self._layouts(count)]
        most = {(target.taking(count).capacity, count.bit_count() == 1): count for count in counts}
        return set(most.values())

    def _promising(self, layouts: list[ParallelDims]) -> Iterator[tuple[ParallelDims, float]]:
        """Those that the formula says would fit, cheapest first. Each waits under its cost without a memory limit."""
        queue = [(_cost(layout, self._hope(layout)), number, 0.0) for number, layout in enumerate(layouts)]
        heapq.heapify(queue)
        while queue:
            _, number, seconds = heapq.heappop(queue)
            if seconds:
                yield layouts[number], seconds
            elif found := self._sketched(layouts[number]):
                heapq.heappush(queue, (_cost(layouts[number], found[1]), number, found[1]))

    def _hope(self, layout: ParallelDims) -> float:
        learning = self._learning(replace(layout, sampler_devices=0, sampler_parallel=1))
        return self._sketch.on(layout).together(self._sampling(layout.samplers, layout.sampler_parallel), learning)

    def _least_learning(self, layout: ParallelDims) -> float:
        sketch = self._sketch.on(layout)
        return sketch.learning_seconds(BatchSearch(sketch).fastest_learning())

    def _least_sampling(self, samplers: int, size: int) -> float:
        search = BatchSearch(self._sketch.on(ParallelDims(samplers * size, sampler_parallel=size)))
        return search.sampling_seconds(search.fastest())


def _searched(predictor: Predictor) -> tuple[ExecutionSettings, float] | None:
    search = BatchSearch(predictor)
    if not search.might_fit() or not predictor.fits(settings := search.best()):
        return None
    return settings, predictor.together(search.sampling_seconds(settings), predictor.learning_seconds(settings))


def _cost(layout: ParallelDims, seconds: float) -> float:
    return seconds * _complexity(layout) * WORTH_DOUBLING ** math.log2(layout.devices)


def _complexity(layout: ParallelDims) -> float:
    return _WORTH_SPLITTING ** (layout.sharding + (layout.sequence_parallel > 1) + (layout.tensor_parallel > 1))
