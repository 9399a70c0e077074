"""A worker's side of sampling. It runs in slices of time, between which requests and completions change hands."""

import asyncio
import time
from collections.abc import Mapping, Sequence

from torch import Tensor

from trimtab.core.protocols import Sampler
from trimtab.core.records import Completion, GenerationRequest

_SLICE_SECONDS = 1.0
"""Short enough for an interrupt, and long enough that the pause between two slices does not count."""
_TURN_SECONDS = 0.05
"""While tools are waiting for turns, and turns for the sampler."""


class Serving:
    def __init__(self, sampler: Sampler) -> None:
        self._sampler, self._is_awake = sampler, False
        self._loop = asyncio.new_event_loop()
        self._running: dict[int, asyncio.Task[Completion]] = {}

    def exchange(
        self, new: Mapping[int, GenerationRequest], over: Sequence[tuple[int, ...]], *, more_to_come: bool
    ) -> dict[int, Completion]:
        """The sampler sees all that is `new` before it starts on any. `over` are episodes to forget."""
        for episode in over:
            self._sampler.forget(episode)
        self._running |= {number: self._loop.create_task(self._sampler.generate(r)) for number, r in new.items()}
        if self._running:
            seconds = _TURN_SECONDS if more_to_come else _SLICE_SECONDS
            self._loop.run_until_complete(self._slice(time.monotonic() + seconds))
        finished = [number for number, task in self._running.items() if task.done()]
        return {number: self._running.pop(number).result() for number in finished}

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        if not self._is_awake:
            self._sampler.wake()
            self._is_awake = True
        self._sampler.load_weights(weights)

    def stop(self, *, sleep: bool) -> None:
        """Whatever is still running is dropped, the sampler's own task included."""
        if tasks := asyncio.all_tasks(self._loop):
            for task in tasks:
                task.cancel()
            self._loop.run_until_complete(asyncio.wait(tasks))
        self._running.clear()
        if sleep:
            self._sampler.sleep()
            self._is_awake = False

    def close(self) -> None:
        self.stop(sleep=False)
        self._loop.close()

    async def _slice(self, end: float) -> None:
        await asyncio.wait(self._running.values(), timeout=end - time.monotonic(), return_when=asyncio.FIRST_EXCEPTION)
