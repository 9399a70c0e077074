"""The driver's side of sampling: requests are dealt evenly to the workers, and travel in bursts."""

import asyncio
import math
from collections.abc import Mapping, Sequence
from datetime import timedelta
from itertools import count
from typing import TYPE_CHECKING

from trimtab.cluster.rpc import WorkerHandle
from trimtab.core.records import Completion, GenerationRequest

if TYPE_CHECKING:
    from torch import Tensor

_Promise = asyncio.Future[Completion]


class ClusterSampler:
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

    def forget(self, episode: tuple[int, ...]) -> None:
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
            group, line = request.noise_key[:3], self._of_episode.get(request.episode or ())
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
