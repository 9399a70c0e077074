"""Calling workers. When one fails, the others may wait for it in a collective for ever, so nobody waits for them."""

import asyncio
import logging
import pickle
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import ray
from ray import cloudpickle  # Only this one can send a reference into Ray's store.

from trimtab.cluster.actor import RpcResponse
from trimtab.core.errors import WorkerLostError

if TYPE_CHECKING:
    from trimtab.cluster.worker import Worker

log = logging.getLogger(__name__)

T = TypeVar("T")
Call = Callable[["Worker"], T]

_GLANCE_SECONDS = 0.5
_INQUEST_SECONDS = 2.0
"""A broken collective is often only the first sign of another worker's death."""
_LARGEST_INLINE_BYTES = 2**16


@dataclass(eq=False)
class WorkerHandle:
    """The driver's side of one worker."""

    actor: Any
    node: str
    address: str
    name: str = "a worker"
    peak_bytes: int = 0
    usable: bool = True
    fate: str | None = None
    """How it was lost, for the other threads that were calling it or its fellows."""
    told: set[str] = field(default_factory=set)
    """What the crew has logged. Every rank has the same to say, and it is said once."""

    async def ask_alone(self, call: "Call[T]", seconds: float) -> T:
        """For a call with no collective in it. Its failure leaves the worker fit to save a checkpoint."""
        _check([self])
        try:
            async with asyncio.timeout(seconds):
                answer = await self.actor.call.remote(cloudpickle.dumps(call))
        except TimeoutError:
            self.usable = False
            self.fate = f"{self.name} gave no answer in {seconds:g} s (resources.collective_timeout_minutes)"
            raise WorkerLostError(self.fate) from None
        except ray.exceptions.RayError as error:
            raise self.lost(error) from None
        return self.opened(answer)

    def shares(self, file: Path) -> bool:
        try:
            return ray.get(self.actor.shares.remote(file, file.read_bytes()))
        except ray.exceptions.RayError as error:
            raise self.lost(error) from None

    def opened(self, sealed: bytes) -> Any:
        answer: RpcResponse = pickle.loads(sealed)
        self.peak_bytes = max(self.peak_bytes, answer.peak_bytes)
        for level, text in answer.logged:
            if text not in self.told:
                self.told.add(text)
                log.log(level, "%s", text)
        if answer.fault:
            raise answer.fault.raised_in(self.name)
        return answer.value

    def lost(self, error: Exception) -> Exception:
        kind: type[Exception] = WorkerLostError
        if isinstance(error, ray.exceptions.OutOfMemoryError) or "running low on memory" in str(error):
            kind, self.fate = MemoryError, f"Ray stopped {self.name}, whose node was running out"
        elif isinstance(error, ray.exceptions.ActorUnavailableError) or "node has died" in str(error):
            self.fate = f"{self.name} cannot be reached"
        elif isinstance(error, ray.exceptions.RayActorError):
            self.fate = f"{self.name} has died"
        else:
            self.fate = f"{self.name} is lost: {str(error).strip().splitlines()[-1][:200]}"
        self.usable = False
        return kind(self.fate)


def call_all(members: Sequence[WorkerHandle], call: "Call[T]", seconds: float | None = None) -> list[T]:
    """The same of each. Within `seconds`, or they count as lost."""
    payload: Any = cloudpickle.dumps(call)
    payload = ray.put(payload) if len(payload) > _LARGEST_INLINE_BYTES and len(members) > 1 else payload
    return _answers(dict.fromkeys(members, payload), seconds)


def call_each(calls: Mapping[WorkerHandle, "Call[T]"], seconds: float | None = None) -> list[T]:
    return _answers({member: cloudpickle.dumps(call) for member, call in calls.items()}, seconds)


def _answers(payloads: Mapping[WorkerHandle, Any], seconds: float | None) -> list[Any]:
    _check(payloads)
    waiting: dict[Any, WorkerHandle] = {}
    try:
        for member, payload in payloads.items():
            waiting[member.actor.call.remote(payload)] = member
    except BaseException:  # An interrupt, with only some of them on their way into a collective.
        retire(payloads)
        raise
    try:
        values = _gathered(waiting, seconds)
    except Exception:
        retire(payloads)
        raise
    return [values[member] for member in payloads]


def _gathered(waiting: dict[Any, WorkerHandle], seconds: float | None) -> dict[WorkerHandle, Any]:
    values: dict[WorkerHandle, Any] = {}
    deadline = time.monotonic() + seconds if seconds else float("inf")
    symptom: WorkerLostError | None = None
    while waiting and time.monotonic() < deadline:
        for reference in ray.wait(list(waiting), num_returns=len(waiting), timeout=_GLANCE_SECONDS)[0]:
            member = waiting.pop(reference)
            try:
                values[member] = member.opened(ray.get(reference))
            except ray.exceptions.RayError as error:
                raise member.lost(error) from None
            except WorkerLostError as error:
                symptom, deadline = symptom or error, min(deadline, time.monotonic() + _INQUEST_SECONDS)
        _check(waiting.values())  # Another thread's call may have failed.
    if symptom or waiting:
        raise symptom or WorkerLostError(f"{next(iter(waiting.values())).name} gave no answer in {seconds:g} s")
    return values


def _check(members: Collection[WorkerHandle]) -> None:
    if not all(member.usable for member in members):
        raise WorkerLostError(next((m.fate for m in members if m.fate), "the workers were given up"))


def retire(members: Iterable[WorkerHandle]) -> None:
    for member in members:
        member.usable = False
