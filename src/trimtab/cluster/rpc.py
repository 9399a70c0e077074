"""The driver's calls to its workers.

When one worker fails, the others may wait for it in a collective forever. So a call does not wait for the rest, and all
its workers become unusable.
"""

import asyncio
import logging
import math
import pickle
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import ray
from ray import cloudpickle  # Only Ray's own copy can pickle a reference into its object store.

from trimtab.cluster.actor import RpcResponse
from trimtab.cluster.worker import ClusterWorker
from trimtab.core.errors import WorkerLostError

log = logging.getLogger(__name__)

T = TypeVar("T")

_POLL_SECONDS = 0.5
_ROOT_CAUSE_SECONDS = 2.0
"""How long to wait after a broken collective, which is often only the first sign of another worker's death."""
_MAX_INLINE_BYTES = 2**16


@dataclass(eq=False)
class WorkerHandle:
    """The driver's handle to one worker's actor, with what the driver knows about that worker."""

    actor: Any
    node: str
    address: str
    name: str = "a worker"
    peak_bytes: int = 0
    usable: bool = True
    failure: str | None = None
    """How this worker was lost, for the errors of any later calls to it or to its peers."""
    seen_logs: set[str] = field(default_factory=set)
    """The messages logged so far. All handles share the set, so that what every rank says is logged once."""

    async def call_async(self, function: Callable[[ClusterWorker], T], seconds: float) -> T:
        """Make a call that has no collective in it. If it raises, the worker can still save a checkpoint."""
        _check_usable([self])
        try:
            async with asyncio.timeout(seconds):
                response = await self.actor.call.remote(cloudpickle.dumps(function))
        except TimeoutError:
            self.usable = False
            self.failure = f"{self.name} gave no answer in {seconds:g} s (resources.collective_timeout_minutes)"
            raise WorkerLostError(self.failure) from None
        except ray.exceptions.RayError as error:
            raise self.mark_lost(error) from None
        return self.unpack(response)

    def shares_file(self, file: Path) -> bool:
        try:
            return ray.get(self.actor.shares_file.remote(file, file.read_bytes()))
        except ray.exceptions.RayError as error:
            raise self.mark_lost(error) from None

    def unpack(self, pickled: bytes) -> Any:
        """Record a response's memory peak and logs, and then return its value or raise its error."""
        response: RpcResponse = pickle.loads(pickled)
        self.peak_bytes = max(self.peak_bytes, response.peak_bytes)
        for level, text in response.logs:
            if text not in self.seen_logs:
                self.seen_logs.add(text)
                log.log(level, "%s", text)
        if response.error:
            raise response.error.to_exception(self.name)
        return response.value

    def mark_lost(self, error: Exception) -> Exception:
        """Record that Ray has lost this worker, and return the exception to raise."""
        self.usable = False
        if isinstance(error, ray.exceptions.OutOfMemoryError) or "running low on memory" in str(error):
            self.failure = f"Ray stopped {self.name}, whose node was running out of memory"
            return MemoryError(self.failure)
        if isinstance(error, ray.exceptions.ActorUnavailableError) or "node has died" in str(error):
            self.failure = f"{self.name} cannot be reached"
        elif isinstance(error, ray.exceptions.RayActorError):
            self.failure = f"{self.name} has died"
        else:
            self.failure = f"{self.name} is lost: {str(error).strip().splitlines()[-1][:200]}"
        return WorkerLostError(self.failure)


def call_all(
    workers: Sequence[WorkerHandle], function: Callable[[ClusterWorker], T], seconds: float | None = None
) -> list[T]:
    """Call one function on all the workers, and return their results in order. After `seconds` they count as lost."""
    payload: Any = cloudpickle.dumps(function)
    if len(payload) > _MAX_INLINE_BYTES and len(workers) > 1:
        payload = ray.put(payload)
    return _call(dict.fromkeys(workers, payload), seconds)


def call_each(functions: Mapping[WorkerHandle, Callable[[ClusterWorker], T]]) -> list[T]:
    """Call a different function on each worker, and return their results in order."""
    return _call({worker: cloudpickle.dumps(function) for worker, function in functions.items()}, None)


def mark_unusable(workers: Iterable[WorkerHandle]) -> None:
    for worker in workers:
        worker.usable = False


def _call(payloads: Mapping[WorkerHandle, Any], seconds: float | None) -> list[Any]:
    _check_usable(payloads)
    try:
        pending = {worker.actor.call.remote(payload): worker for worker, payload in payloads.items()}
    except BaseException:  # After an interrupt here, only some of the workers are on their way into a collective.
        mark_unusable(payloads)
        raise
    try:
        results = _wait_for_results(pending, seconds)
    except Exception:
        mark_unusable(payloads)
        raise
    return [results[worker] for worker in payloads]


def _wait_for_results(pending: dict[Any, WorkerHandle], seconds: float | None) -> dict[WorkerHandle, Any]:
    results: dict[WorkerHandle, Any] = {}
    deadline = time.monotonic() + seconds if seconds else math.inf
    collective_error: WorkerLostError | None = None
    while pending and time.monotonic() < deadline:
        ready, _ = ray.wait(list(pending), num_returns=len(pending), timeout=_POLL_SECONDS)
        for ref in ready:
            worker = pending.pop(ref)
            try:
                results[worker] = worker.unpack(ray.get(ref))
            except ray.exceptions.RayError as error:
                raise worker.mark_lost(error) from None
            except WorkerLostError as error:
                collective_error = collective_error or error
                deadline = min(deadline, time.monotonic() + _ROOT_CAUSE_SECONDS)
        _check_usable(pending.values())  # Another thread's call may have failed.
    if collective_error:
        raise collective_error
    if pending:
        raise WorkerLostError(f"{next(iter(pending.values())).name} gave no answer in {seconds:g} s")
    return results


def _check_usable(workers: Collection[WorkerHandle]) -> None:
    if not all(worker.usable for worker in workers):
        raise WorkerLostError(next((w.failure for w in workers if w.failure), "an earlier call to the workers failed"))
