"""Runs a user's function under a time limit: in worker processes, which can be killed, or in this process."""

import asyncio
import inspect
import logging
import pickle
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Protocol, TypeVar

import cloudpickle
import psutil

from trimtab.core.errors import InputError
from trimtab.recipe.fingerprints import local_modules
from trimtab.recipe.user_code import is_async, loaded_files, pickle_by_value
from trimtab.rewards.calls import RewardCall, RewardResult
from trimtab.rewards.worker import HEADER, with_length_prefix

log = logging.getLogger(__name__)

_START_SECONDS = 300

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class WorkerCall(Protocol[T_co]):
    """A call that can be sent to a worker process. `failed` builds its result if the worker could not make it."""

    def run_sync(self, function: Any, /) -> T_co: ...

    def failed(self, error: str, /) -> T_co: ...


async def in_thread(work: Callable[[], T]) -> T:
    """Run `work` on a daemon thread. A thread cannot be killed, so one that times out must not block the exit."""
    result: Future[T] = Future()
    result.set_running_or_notify_cancel()
    threading.Thread(target=lambda: result.set_result(work()), daemon=True).start()
    return await asyncio.wrap_future(result)


class InProcessRunner:
    """Runs a reward in this process: on the event loop if it is async, and otherwise on a thread."""

    def __init__(self, function: Callable[..., Any], time_limit: float) -> None:
        self._function, self._time_limit = function, time_limit

    async def start(self) -> None:
        getattr(self._function, "warm_up", lambda: None)()

    async def run(self, call: RewardCall) -> list[RewardResult]:
        async with asyncio.timeout(self._time_limit):
            if is_async(self._function):
                return await call.run_async(self._function)
            return await in_thread(lambda: call.run_sync(self._function))

    async def close(self) -> None:
        pass


class WorkerPool:
    """A pool of worker processes that grows to the number of concurrent calls."""

    def __init__(self, source: Any, time_limit: float, key: str, remedy: str, wait_seconds: float = 0) -> None:
        """A call waits up to `wait_seconds` for a busy worker before it starts a new one."""
        self._source = source if isinstance(source, str) else pickle_function(source, key, remedy)
        # Every worker runs the code as it is now, even one that starts after the files have been edited.
        self._code = (loaded_files(), {} if isinstance(source, str) else local_modules(source))
        self._time_limit, self._wait_seconds = time_limit, wait_seconds
        self._key, self._remedy = key, remedy
        self._idle: asyncio.LifoQueue[_Worker] = asyncio.LifoQueue()

    async def start(self) -> None:
        self._idle.put_nowait(await self._start_worker())

    async def run(self, call: WorkerCall[T]) -> T:
        """Make the call in a worker. At the time limit, kill the worker and raise TimeoutError."""
        try:
            request = cloudpickle.dumps(call)
        except Exception as error:
            return call.failed(f"Its arguments cannot be sent to a worker process ({error}). {self._remedy}")
        worker = await self._acquire_worker()
        try:
            result: T = await worker.request(request, self._time_limit)
        except (asyncio.IncompleteReadError, ConnectionError):
            return call.failed(f"Its process died (exit status {await worker.kill()}).")
        except BaseException:
            await worker.kill()
            raise
        self._idle.put_nowait(worker)
        return result

    async def close(self) -> None:
        await asyncio.gather(*(self._idle.get_nowait().kill() for _ in range(self._idle.qsize())))

    async def _acquire_worker(self) -> "_Worker":
        if self._wait_seconds or not self._idle.empty():
            with suppress(TimeoutError):
                async with asyncio.timeout(self._wait_seconds):
                    return await self._idle.get()
        return await self._start_worker()

    async def _start_worker(self) -> "_Worker":
        pipe = asyncio.subprocess.PIPE
        # -P keeps a user's math.py or json.py in the working folder from shadowing the standard library.
        command = [sys.executable, "-P", "-m", "trimtab.rewards.worker"]
        process = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe, stderr=pipe)
        worker = _Worker(process, self._key)
        try:
            setup = pickle.dumps((sys.path, self._source, self._code, self._time_limit))
            problem = await worker.request(setup, _START_SECONDS)
        except (asyncio.IncompleteReadError, ConnectionError, TimeoutError):
            problem = "The process died or hung."
        except BaseException:
            await worker.kill()
            raise
        if problem:
            await worker.kill()
            problem = f"could not be loaded in a worker process:\n{problem}"
            raise InputError(problem, key=self._key, remedy=self._remedy)
        return worker


def pickle_function(function: Any, key: str, remedy: str) -> bytes:
    try:
        return _pickle_with_its_module(function)
    except Exception as error:
        raise InputError(f"cannot be sent to a worker process ({error}).", key=key, remedy=remedy) from None


def _pickle_with_its_module(function: Callable[..., Any]) -> bytes:
    """Pickle by value where possible, because the module that defines a reward often imports torch too."""
    module = inspect.getmodule(getattr(function, "func", function))
    if module and not module.__name__.startswith("trimtab."):
        with suppress(TypeError, pickle.PicklingError):
            return pickle_by_value(function, [module.__name__])
    return cloudpickle.dumps(function)


class _Worker:
    def __init__(self, process: Any, key: str) -> None:
        self._process, self._key = process, key
        self._log_task = asyncio.create_task(self._log_output())

    async def request(self, payload: bytes, time_limit: float) -> Any:
        async with asyncio.timeout(time_limit):
            self._process.stdin.write(with_length_prefix(payload))
            await self._process.stdin.drain()
            (size,) = HEADER.unpack(await self._process.stdout.readexactly(HEADER.size))
            return pickle.loads(await self._process.stdout.readexactly(size))

    async def kill(self) -> int | None:
        """Kill the process and its descendants, and return its exit status."""
        with suppress(psutil.NoSuchProcess):
            parent = psutil.Process(self._process.pid)
            for process in [*parent.children(recursive=True), parent] if self._process.returncode is None else []:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        self._process.stdin.close()
        with suppress(TimeoutError):  # Something that it left behind may hold the pipes open.
            await asyncio.wait_for(self._process.wait(), 2)
        self._log_task.cancel()
        return self._process.returncode

    async def _log_output(self) -> None:
        while output := await self._process.stderr.read(2**16):
            log.info("%s printed: %s", self._key, output.decode(errors="replace").rstrip())
