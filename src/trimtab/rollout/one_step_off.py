"""`staleness: 1`: a step's batch is sampled with the weights that the step before began with.

That is so under every plan. Where samplers have devices of their own, it happens while the step before learns.
"""

import time
from concurrent.futures import Future, wait
from dataclasses import replace
from pathlib import Path

from trimtab.core.errors import WorkerLostError, is_out_of_memory
from trimtab.core.protocols import Algorithm, BatchSource, Learners, Placement, Writing
from trimtab.core.records import Batch, Report
from trimtab.hardware.background import in_background
from trimtab.runs.batch_io import read_records, write_records

_PARTING_SECONDS = 5


class AheadSource:
    def __init__(self, source: BatchSource, steps: int) -> None:
        self._source, self._steps = source, steps
        self._batches: dict[int, Batch] = {}
        """By step: sampled, and not yet learned from."""
        self._step = 0
        self.failure: BaseException | None = None
        """What stopped the sampling ahead. It is raised once the step that went on meanwhile is recorded."""

    def next_batch(self, step: int) -> Batch:
        if self.failure:
            raise self.failure
        self._step = step
        return self._sampled(step)

    def sample_ahead(self) -> None:
        if self._step < self._steps:
            self._sampled(self._step + 1)

    def drop_learned(self) -> None:
        del self._batches[self._step]

    def save(self, folder: Path) -> Writing | None:
        write_records(folder / "ahead", list(self._batches.items()))
        return self._source.save(folder)

    def load(self, folder: Path) -> None:
        self._batches = dict(read_records(folder / "ahead"))
        self._source.load(folder)

    def _sampled(self, step: int) -> Batch:
        if step not in self._batches:
            self._batches[step] = self._source.next_batch(step)
        return self._batches[step]


class Overlapped:
    """An algorithm whose every update also samples the next batch."""

    def __init__(self, algorithm: Algorithm, source: AheadSource, placement: Placement) -> None:
        self._algorithm, self._source, self._placement = algorithm, source, placement

    def update(self, batch: Batch, learners: Learners) -> Report:
        learning: Future[Report] | None = None
        try:
            with self._placement.overlapping() as overlaps:
                if overlaps:
                    # Rewards and tools keep the main thread, which they have in any other run.
                    learning = in_background(self._learn, batch, learners)
                    report = self._sample_during(learning)
                else:
                    self._source.sample_ahead()
                    report = self._learn(batch, learners)
        finally:
            wait([learning] if learning else [], _PARTING_SECONDS)
        self._source.drop_learned()
        return report

    def save(self, folder: Path) -> Writing | None:
        return self._algorithm.save(folder)

    def load(self, folder: Path) -> None:
        self._algorithm.load(folder)

    def _learn(self, batch: Batch, learners: Learners) -> Report:
        start = time.perf_counter()
        report = self._algorithm.update(batch, learners)
        return replace(report, metrics=report.metrics | {"seconds/learn": time.perf_counter() - start})

    def _sample_during(self, learning: Future[Report]) -> Report:
        """The weights are changing, so only a finished step can be saved. Otherwise the last checkpoint stands."""
        try:
            self._source.sample_ahead()
        except (Exception, KeyboardInterrupt) as error:
            tries_again = isinstance(error, WorkerLostError) or is_out_of_memory(error)
            if tries_again or (isinstance(error, KeyboardInterrupt) and not learning.done()):
                raise
            self._source.failure = error
        return learning.result()
