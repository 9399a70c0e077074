"""The thread that environments run on.

The sampler computes on the main loop, where one step can take seconds. Each hop of a server's answer would wait for
one, and time limits would measure the sampler.
"""

import asyncio
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Generic, Protocol, TypeVar

from trimtab.core.errors import TrimtabError
from trimtab.envs.tools import EpisodeError

T = TypeVar("T")

_BEAT_SECONDS = 0.5
_CLOSE_SECONDS = 12
_SPARE_SECONDS = 5


class Closable(Protocol):
    async def close(self) -> None: ...


C = TypeVar("C", bound=Closable)


class AsyncThread:
    def __init__(self, time_limit: float) -> None:
        self._patience, self._beats, self._is_blocked = time_limit + _SPARE_SECONDS, 0, False
        self.loop = asyncio.new_event_loop()
        self.loop.call_soon(self._beat)
        self._thread = threading.Thread(target=self.loop.run_forever, name="environments", daemon=True)
        self._thread.start()

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self.loop)

    async def result(self, future: Future[T]) -> T:
        """Code that blocks the loop cannot be stopped, and no time limit on that loop would fire."""
        waiting, beats, silence = asyncio.wrap_future(future), self._beats, 0.0
        waiting.add_done_callback(lambda done: done.cancelled() or done.exception())  # Its caller may have left.
        while not self._is_blocked and not (await asyncio.wait([waiting], timeout=2 * _BEAT_SECONDS))[0]:
            beats, silence = self._beats, silence + 2 * _BEAT_SECONDS if beats == self._beats else 0
            self._is_blocked |= silence >= self._patience
        if not waiting.done():
            where = "".join(traceback.format_stack(sys._current_frames().get(self._thread.ident or 0), limit=1))
            raise TrimtabError(
                "An Env or an async tool has blocked every episode for longer than env.timeout_seconds. Await slow "
                f"work, as in `await asyncio.to_thread(...)`, or make it a plain function.\n{where.rstrip()}"
            )
        return waiting.result()

    def close(self, last: Callable[[], Awaitable[None]]) -> None:
        """Episodes that an interruption left open get time to close."""

        async def wind_down() -> None:
            if hosts := [task for task in asyncio.all_tasks() if task.get_name() == TaskProxy.__name__]:
                await asyncio.wait(hosts, timeout=_CLOSE_SECONDS / 2)
            await last()

        if not self._is_blocked:
            with suppress(TimeoutError):
                self.submit(wind_down()).result(_CLOSE_SECONDS)
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join(_BEAT_SECONDS)
        if not self._thread.is_alive():
            self.loop.close()

    def _beat(self) -> None:
        self._beats += 1
        self.loop.call_later(_BEAT_SECONDS, self._beat)


class TaskProxy(Generic[C]):
    """Makes, calls and closes one object in one task of the side loop, as async clients need."""

    def __init__(self, side: AsyncThread, make: Callable[[], C]) -> None:
        self._side, self._make = side, make
        self._requests: asyncio.Queue[tuple[Callable[[C], Awaitable[Any]], Future[Any]] | None] = asyncio.Queue()
        self._task: asyncio.Task[None] | None = None
        self._is_busy = False
        self._life = side.submit(self._serve())

    async def ask(self, call: Callable[[C], Awaitable[T]]) -> T:
        answer: Future[T] = Future()
        self._side.loop.call_soon_threadsafe(self._requests.put_nowait, (call, answer))
        return await self._side.result(answer)

    async def close(self) -> None:
        self._side.loop.call_soon_threadsafe(self._stop)
        await self._side.result(self._life)

    def _stop(self) -> None:
        self._requests.put_nowait(None)
        if self._is_busy and self._task:
            self._task.cancel()

    async def _serve(self) -> None:
        task = self._task = asyncio.current_task()
        assert task
        task.set_name(TaskProxy.__name__)
        hosted: C | None = None
        while request := await self._requests.get():
            (call, answer), self._is_busy = request, True
            try:
                hosted = hosted or self._make()
                answer.set_result(await call(hosted))
            except asyncio.CancelledError:
                task.uncancel()
                answer.set_exception(EpisodeError("The environment was cancelled from within."))
            except BaseException as error:
                answer.set_exception(error)
            self._is_busy = False
        if hosted:
            await hosted.close()
