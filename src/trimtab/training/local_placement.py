"""One process and one device: the learner and the sampler take turns."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from trimtab.core.protocols import Learners, Sampler
from trimtab.learner.learner import LocalLearner


class LocalPlacement:
    def __init__(self, learners: Learners, sampler: Sampler) -> None:
        assert isinstance(learners.policy, LocalLearner)
        self.learners, self._sampler = learners, sampler
        self._policy: LocalLearner = learners.policy

    @contextmanager
    def sampling(self) -> Iterator[Sampler]:
        self._policy.sleep()
        self._sampler.wake()
        try:
            self._sampler.load_weights(self._policy.weights())
            yield self._sampler
        finally:
            self._sampler.sleep()
            self._policy.wake()

    def overlapping(self) -> AbstractContextManager[bool]:
        return nullcontext(False)

    def close(self) -> None:
        self._sampler.sleep()
        for learner in self.learners.trained:
            learner.sleep()
