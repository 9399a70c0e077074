"""The thread, with an event loop of its own, from which a reward is called while the sampler is still working.

The built-in sampler computes on the main event loop, where one prefill can take seconds. If rewards shared that loop,
every await of theirs would wait for a decode step, and their time limits would measure the sampler.
"""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

_CANCEL_SECONDS = 4


class LoopThread:
    """An event loop on a daemon thread. The thread starts when it first gets work."""

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._tasks: set[asyncio.Task[Any]] = set()

    def submit(self, work: Callable[[], Awaitable[T]]) -> Future[T]:
        """Start `work` on the thread, after everything that was submitted before it has started."""
        if self._loop is None:
            loop = asyncio.new_event_loop()
            threading.Thread(target=_serve, args=[loop], name="rewards", daemon=True).start()
            self._loop = loop
        return asyncio.run_coroutine_threadsafe(self._track(work), self._loop)

    def cancel(self) -> None:
        """Cancel all the submitted work, and wait for it to clean up."""
        if self._loop:
            asyncio.run_coroutine_threadsafe(self._cancel_tasks(), self._loop).result()

    def stop(self) -> None:
        if self._loop:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._loop = None

    async def _track(self, work: Callable[[], Awaitable[T]]) -> T:
        task = asyncio.current_task()
        assert task
        self._tasks.add(task)
        try:
            return await work()
        finally:
            self._tasks.remove(task)

    async def _cancel_tasks(self) -> None:
        for task in self._tasks:
            if not task.cancelling():  # A second cancellation would interrupt its cleanup.
                task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=_CANCEL_SECONDS)


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    with asyncio.Runner(loop_factory=lambda: loop):  # At the end, it cancels any tasks that remain and closes the loop.
        loop.run_forever()
