"""One process and one device: the learner and the sampler share a policy, and take turns."""

from collections.abc import Iterator
from contextlib import contextmanager

from trimtab.core.protocols import Learners, Sampler


class LocalPlacement:
    def __init__(self, learners: Learners, sampler: Sampler) -> None:
        self.learners = learners
        self._sampler = sampler

    @contextmanager
    def sampling(self) -> Iterator[Sampler]:
        learner = self.learners.policy
        learner.sleep()
        self._sampler.wake()
        try:
            self._sampler.load_weights(learner.weights())
            yield self._sampler
        finally:
            self._sampler.sleep()
            learner.wake()

    def close(self) -> None:
        self._sampler.sleep()
        for learner in self.learners.trained:
            learner.sleep()
