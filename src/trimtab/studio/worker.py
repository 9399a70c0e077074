"""A process that does what needs torch or the user's code, so that neither can stall or end the studio."""

import asyncio
import multiprocessing
import pkgutil
import signal
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

from trimtab.core.errors import TrimtabError, first_line

_IDLE_SECONDS = 300


class Worker:
    """It starts at its first call, and gives its memory back when it has long been idle."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._child: tuple[BaseProcess, Any] | None = None
        self._idle: asyncio.TimerHandle | None = None

    async def call(self, task: str, *arguments: Any, listen: Callable[[Any], None] | None = None) -> Any:
        """A function of `tasks`. With `listen`, its last argument sends to that. Cancelling ends the process."""
        async with self._lock:
            if self._idle:
                self._idle.cancel()
            pipe = self._started()
            try:
                pipe.send((task, arguments, listen is not None))
                while (message := await asyncio.to_thread(pipe.recv))[0] == "told" and listen:
                    listen(message[1])
            except (EOFError, OSError):
                self.end()
                raise TrimtabError("The process that did this work ended. Memory may have run out.") from None
            except BaseException:
                self.end()
                raise
            self._idle = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self.end)
        if message[0] == "failed":
            raise TrimtabError(message[1])
        return message[1]

    def end(self) -> None:
        if self._child:
            self._child[0].kill()
            self._child[0].join()
            self._child = None

    def _started(self) -> Any:
        if not self._child or not self._child[0].is_alive():
            context = multiprocessing.get_context("spawn")
            ours, theirs = context.Pipe()
            process = context.Process(target=_work, args=[theirs])
            process.start()
            theirs.close()
            self._child = process, ours
        return self._child[1]


def end_workers() -> None:
    for process in multiprocessing.active_children():
        process.kill()


def _work(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the studio.
    with suppress(EOFError, OSError):
        while True:
            task, arguments, tells = pipe.recv()
            try:
                function = pkgutil.resolve_name(f"trimtab.studio.tasks:{task}")
                outcome = "done", function(*arguments, *[lambda news: pipe.send(("told", news))] * tells)
            except TrimtabError as error:
                outcome = "failed", str(error)
            except Exception as error:
                traceback.print_exc()
                outcome = "failed", f"{type(error).__name__}: {first_line(error)}. The studio's terminal has more."
            pipe.send(outcome)
