"""The thread, with an event loop of its own, that environments run on.

The sampler computes on the main event loop, where one decode step can take seconds. If environments shared that loop,
every await of theirs would wait for a decode step, and their time limits would measure the sampler.
"""

import asyncio
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from trimtab.core.errors import TrimtabError
from trimtab.envs.episode_env import EpisodeEnv
from trimtab.envs.tools import EpisodeError

T = TypeVar("T")

_HEARTBEAT_SECONDS = 0.5
_POLL_SECONDS = 2 * _HEARTBEAT_SECONDS
_CLOSE_SECONDS = 12
_GRACE_SECONDS = 5
_EPISODE_TASK = "episode"


class AsyncThread:
    """An event loop on a daemon thread, with a heartbeat that shows whether user code has blocked it."""

    def __init__(self, time_limit: float) -> None:
        self._stall_limit = time_limit + _GRACE_SECONDS
        self._heartbeats = 0
        self._is_blocked = False
        self.loop = asyncio.new_event_loop()
        self.loop.call_soon(self._heartbeat)
        self._thread = threading.Thread(target=self.loop.run_forever, name="environments", daemon=True)
        self._thread.start()

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self.loop)

    async def result(self, future: Future[T]) -> T:
        """Await a result from the thread. Stop the run if its loop is blocked, since no timeout on it could fire."""
        waiting = asyncio.wrap_future(future)
        # Retrieve the exception even if the caller has been cancelled, or asyncio would log it.
        waiting.add_done_callback(lambda done: done.cancelled() or done.exception())
        stalled_seconds = 0.0
        while not (self._is_blocked or waiting.done()):
            heartbeats = self._heartbeats
            await asyncio.wait([waiting], timeout=_POLL_SECONDS)
            is_stalled = heartbeats == self._heartbeats and not waiting.done()
            stalled_seconds = stalled_seconds + _POLL_SECONDS if is_stalled else 0
            self._is_blocked |= stalled_seconds >= self._stall_limit
        if not waiting.done():
            where = "".join(traceback.format_stack(sys._current_frames().get(self._thread.ident or 0), limit=1))
            raise TrimtabError(
                f"An Env or an async tool has blocked every episode for longer than env.timeout_seconds:\n{where[:-1]}",
                remedy="Await slow work, as in `await asyncio.to_thread(...)`, or make the tool a plain function.",
            )
        return waiting.result()

    def close(self, cleanup: Callable[[], Awaitable[None]]) -> None:
        """Give episodes that an interrupt left open some time to close, then run `cleanup` and stop the thread."""

        async def shut_down() -> None:
            if episodes := [task for task in asyncio.all_tasks() if task.get_name() == _EPISODE_TASK]:
                await asyncio.wait(episodes, timeout=_CLOSE_SECONDS / 2)
            await cleanup()

        if not self._is_blocked:
            with suppress(TimeoutError):
                self.submit(shut_down()).result(_CLOSE_SECONDS)
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join(_HEARTBEAT_SECONDS)
        if not self._thread.is_alive():
            self.loop.close()

    def _heartbeat(self) -> None:
        self._heartbeats += 1
        self.loop.call_later(_HEARTBEAT_SECONDS, self._heartbeat)


class EnvProxy:
    """The main loop's handle on an episode's environment, which lives on the `AsyncThread`.

    One asyncio task creates, calls and closes the environment, because async clients require that.
    """

    def __init__(self, thread: AsyncThread, make_env: Callable[[], EpisodeEnv]) -> None:
        self._thread, self._make_env = thread, make_env
        self._requests: asyncio.Queue[tuple[Callable[..., Awaitable[Any]], Future[Any]] | None] = asyncio.Queue()
        self._busy_task: asyncio.Task[None] | None = None
        self._served = thread.submit(self._serve())

    async def call(self, method: Callable[[EpisodeEnv], Awaitable[T]]) -> T:
        result: Future[T] = Future()
        self._thread.loop.call_soon_threadsafe(self._requests.put_nowait, (method, result))
        return await self._thread.result(result)

    async def close(self) -> None:
        self._thread.loop.call_soon_threadsafe(self._stop)
        await self._thread.result(self._served)

    def _stop(self) -> None:
        self._requests.put_nowait(None)
        if self._busy_task:
            self._busy_task.cancel()

    async def _serve(self) -> None:
        task = asyncio.current_task()
        assert task
        task.set_name(_EPISODE_TASK)
        env = None
        while request := await self._requests.get():
            method, result = request
            self._busy_task = task
            try:
                env = env or self._make_env()
                result.set_result(await method(env))
            except asyncio.CancelledError:
                task.uncancel()
                result.set_exception(EpisodeError("The environment raised CancelledError."))
            except BaseException as error:
                result.set_exception(error)
            self._busy_task = None
        if env:
            await env.close()
