"""The driver's side of learning. Every worker is given the whole call, and they share out its samples themselves."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import ray

from trimtab.cluster.rpc import WorkerHandle, call_all
from trimtab.core.protocols import Loss, Writing
from trimtab.core.records import Floats, Sample, UpdateResult

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")

_POLL_SECONDS = 0.1


class _ClusterModel:
    """One model of a run, as all of its workers hold it."""

    def __init__(self, members: Sequence[WorkerHandle], role: str) -> None:
        self._members, self._role = members, role

    def _all(self, call: Callable[[Any], T]) -> T:
        role = self._role
        return call_all(self._members, lambda worker: worker.as_learner(role, call))[0]


class ClusterTeacher(_ClusterModel):
    def score(self, samples: Sequence[Sample], *, temperature: float | None = None) -> list[Floats]:
        return self._all(lambda teacher: teacher.score(samples, temperature=temperature))


class ClusterLearner(_ClusterModel):
    def __init__(self, members: Sequence[WorkerHandle], role: str) -> None:
        super().__init__(members, role)
        self.updates = 0
        self.version = 0
        """Rises whenever the weights may have changed."""

    def score(self, samples: Sequence[Sample], *, reference: bool = False) -> list[Floats]:
        return self._all(lambda learner: learner.score(samples, reference=reference))

    def step(self, samples: Sequence[Sample], loss: Loss) -> UpdateResult:
        self.updates += 1  # The driver cannot tell when the workers go from the gradient on to the weights.
        self.version += 1
        return self._all(lambda learner: learner.step(samples, loss))

    def assign(self, weights: Mapping[str, Callable[[], "Tensor"]]) -> None:
        """By way of Ray's store, so that no process holds them all."""
        stored = {name: ray.put(read()) for name, read in weights.items()}
        self._restore(lambda learner: learner.assign({name: partial(ray.get, each) for name, each in stored.items()}))

    def save(self, folder: Path) -> Writing:
        role = self._role
        call_all(self._members, lambda worker: worker.begin_saving(role, folder))
        return self._wait_until_written

    def load(self, folder: Path) -> None:
        self._restore(lambda learner: learner.load(folder))

    def export(self, folder: Path) -> None:
        self._all(lambda learner: learner.export(folder))

    def sleep(self) -> None:
        if all(member.usable for member in self._members):  # Others are about to be ended, which frees more.
            self._all(lambda learner: learner.sleep())

    def wake(self) -> None:
        self._all(lambda learner: learner.wake())

    def _restore(self, call: Callable[[Any], None]) -> None:
        role = self._role
        self.version += 1
        call_all(self._members, lambda worker: worker.restore(role, call))

    def _wait_until_written(self) -> None:
        """It asks and asks again, because a call that waited would hold up the next step's."""
        role = self._role
        while None in (failures := call_all(self._members, lambda worker: worker.saving_failure(role))):
            time.sleep(_POLL_SECONDS)
        for member, failure in zip(self._members, failures, strict=True):
            if failure:
                raise OSError(f"{failure}, in {member.name}")
