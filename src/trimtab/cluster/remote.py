"""The driver's side of sampling: requests are dealt evenly to the workers, and travel in bursts."""

import asyncio
import math
import time
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from functools import partial
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import ray

from trimtab.cluster.rpc import WorkerHandle, call_all
from trimtab.core.protocols import Loss, PendingWrite
from trimtab.core.records import Completion, Floats, GenerationRequest, Sample, UpdateResult

if TYPE_CHECKING:
    from torch import Tensor


T = TypeVar("T")

_POLL_SECONDS = 0.1


class _ClusterModel:
    """One model of a run, as all of its workers hold it."""

    def __init__(self, members: Sequence[WorkerHandle], role: str) -> None:
        self._workers, self._role = members, role

    def _all(self, call: Callable[[Any], T]) -> T:
        role = self._role
        return call_all(self._workers, lambda worker: worker.as_learner(role, call))[0]


class RemoteTeacher(_ClusterModel):
    def score(self, samples: Sequence[Sample], *, temperature: float | None = None) -> list[Floats]:
        return self._all(lambda teacher: teacher.score(samples, temperature=temperature))


class RemoteLearner(_ClusterModel):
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

    def set_weights(self, weights: Mapping[str, Callable[[], "Tensor"]]) -> None:
        """By way of Ray's store, so that no process holds them all."""
        stored = {name: ray.put(read()) for name, read in weights.items()}
        self._restore(
            lambda learner: learner.set_weights({name: partial(ray.get, each) for name, each in stored.items()})
        )

    def save(self, folder: Path) -> PendingWrite:
        role = self._role
        call_all(self._workers, lambda worker: worker.begin_saving(role, folder))
        return self._wait_until_written

    def load(self, folder: Path) -> None:
        self._restore(lambda learner: learner.load(folder))

    def export(self, folder: Path) -> None:
        self._all(lambda learner: learner.export(folder))

    def sleep(self) -> None:
        if all(member.usable for member in self._workers):  # Others are about to be ended, which frees more.
            self._all(lambda learner: learner.sleep())

    def wake(self) -> None:
        self._all(lambda learner: learner.wake())

    def _restore(self, call: Callable[[Any], None]) -> None:
        role = self._role
        self.version += 1
        call_all(self._workers, lambda worker: worker.restore(role, call))

    def _wait_until_written(self) -> None:
        """It asks and asks again, because a call that waited would hold up the next step's."""
        role = self._role
        while None in (failures := call_all(self._workers, lambda worker: worker.saving_failure(role))):
            time.sleep(_POLL_SECONDS)
        for member, failure in zip(self._workers, failures, strict=True):
            if failure:
                raise OSError(f"{failure}, in {member.name}")


_Promise = asyncio.Future[Completion]


class RemoteSampler:
    """For one stretch of sampling. The placement moves the weights, and wakes the workers' own samplers."""

    def __init__(self, members: Sequence[WorkerHandle], patience: timedelta) -> None:
        self._lines = [_Line(member, patience.total_seconds()) for member in members]
        self._burst: list[tuple[GenerationRequest, _Promise]] = []
        self._of_group: dict[tuple[int, ...], _Line] = {}
        self._of_episode: dict[tuple[int, ...], _Line] = {}

    async def generate(self, request: GenerationRequest) -> Completion:
        loop = asyncio.get_running_loop()
        if not self._burst:
            loop.call_soon(self._deal)  # After the tasks that are ready now, which bring the rest of the burst.
        self._burst.append((request, promise := loop.create_future()))
        return await promise

    def end_episode(self, episode: tuple[int, ...]) -> None:
        if line := self._of_episode.pop(episode, None):
            line.episodes.discard(episode)
            line.over.append(episode)

    def load_weights(self, weights: Mapping[str, "Tensor"]) -> None:
        raise TypeError("Weights go from worker to worker, and never through the driver.")

    def sleep(self) -> None:
        """See the class."""

    def wake(self) -> None:
        """See the class."""

    def _deal(self) -> None:
        """An episode stays with its cache. A group shares its prompt's, so it is parted only to even out the load."""
        burst, self._burst = self._burst, []
        new = sum(request.episode not in self._of_episode for request, _ in burst)
        fair = math.ceil((new + sum(line.load for line in self._lines)) / len(self._lines))
        for request, promise in burst:
            group, line = request.rng_key[:3], self._of_episode.get(request.episode or ())
            if line is None:
                line = self._of_group.get(group)
                if line is None or line.load >= fair:
                    line = self._of_group[group] = min(self._lines, key=lambda each: each.load)
            if request.episode is not None:
                self._of_episode[request.episode] = line
            line.send(request, promise)


class _Line:
    """To one worker."""

    def __init__(self, member: WorkerHandle, patience: float) -> None:
        self._member, self._patience, self._numbers = member, patience, count()
        self._unsent: dict[int, GenerationRequest] = {}
        self._carrier: asyncio.Task[None] | None = None
        self._promised: dict[int, _Promise] = {}
        self._single: set[int] = set()
        """The promised requests that no turn follows."""
        self.episodes: set[tuple[int, ...]] = set()
        self.over: list[tuple[int, ...]] = []

    @property
    def load(self) -> int:
        return len(self._single) + len(self.episodes)

    def send(self, request: GenerationRequest, promise: _Promise) -> None:
        number = next(self._numbers)
        self._unsent[number], self._promised[number] = request, promise
        if request.episode is None:
            self._single.add(number)
        else:
            self.episodes.add(request.episode)
        if self._carrier is None or self._carrier.done():
            self._carrier = asyncio.create_task(self._carry())

    async def _carry(self) -> None:
        try:
            while not all(promise.done() for promise in self._promised.values()):
                for number, completion in (await self._exchange()).items():
                    self._single.discard(number)
                    if not (promise := self._promised.pop(number)).done():
                        promise.set_result(completion)
        except Exception as error:
            for promise in self._promised.values():
                if not promise.done():
                    promise.set_exception(error)

    async def _exchange(self) -> dict[int, Completion]:
        new, over, has_turns = self._unsent, self.over, bool(self.episodes)
        self._unsent, self.over = {}, []
        return await self._member.ask_alone(
            lambda worker: worker.serving.exchange(new, over, more_to_come=has_turns), self._patience
        )
