"""A child process for whatever needs torch or the user's code, so that neither can block or crash the studio."""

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


class TaskWorker:
    """Runs the functions of `tasks.py` in a process that starts at the first call, and exits after a long idle time."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._child: tuple[BaseProcess, Any] | None = None
        self._idle_timer: asyncio.TimerHandle | None = None

    async def call(self, task: str, *arguments: Any, on_update: Callable[[Any], None] | None = None) -> Any:
        """Return the result of the function named `task`. Canceling the call kills the process.

        With `on_update`, the function gets one more argument: a callback whose values are passed to `on_update`.
        """
        async with self._lock:
            if self._idle_timer:
                self._idle_timer.cancel()
            pipe = self._ensure_started()
            try:
                pipe.send((task, arguments, on_update is not None))
                status, value = await asyncio.to_thread(pipe.recv)
                while on_update and status == "update":
                    on_update(value)
                    status, value = await asyncio.to_thread(pipe.recv)
            except (EOFError, OSError):
                self.kill()
                raise TrimtabError("The worker process died. It may have run out of memory.") from None
            except BaseException:
                self.kill()
                raise
            self._idle_timer = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self.kill)
        if status == "error":
            raise value
        return value

    def kill(self) -> None:
        if self._child:
            self._child[0].kill()
            self._child[0].join()
            self._child = None

    def _ensure_started(self) -> Any:
        if not self._child or not self._child[0].is_alive():
            context = multiprocessing.get_context("spawn")
            parent_end, child_end = context.Pipe()
            process = context.Process(target=_serve_tasks, args=[child_end])
            process.start()
            child_end.close()
            self._child = process, parent_end
        return self._child[1]


def kill_task_workers() -> None:
    for process in multiprocessing.active_children():
        process.kill()


def _serve_tasks(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the studio.
    with suppress(EOFError, OSError):
        while True:
            task, arguments, sends_updates = pipe.recv()
            if sends_updates:
                arguments = (*arguments, lambda update: pipe.send(("update", update)))
            pipe.send(_run_task(task, arguments))


def _run_task(task: str, arguments: tuple[Any, ...]) -> tuple[str, Any]:
    try:
        return "result", pkgutil.resolve_name(task if ":" in task else f"trimtab.studio.tasks:{task}")(*arguments)
    except TrimtabError as error:  # Unpickling a subclass could import torch into the studio.
        return "error", TrimtabError(error.problem, key=error.key, remedy=error.remedy)
    except Exception as error:
        traceback.print_exc()
        remedy = "The studio's terminal shows the traceback."
        return "error", TrimtabError(f"{type(error).__name__}: {first_line(error)}.", remedy=remedy)
