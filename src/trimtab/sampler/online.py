"""The sampler of a server. One thread runs the model, and event loops on other threads stream its tokens."""

import asyncio
import logging
from collections import defaultdict, deque
from collections.abc import AsyncGenerator
from contextlib import suppress
from queue import Empty, SimpleQueue

import torch

from trimtab.core.errors import DoesNotFitError, TrimtabError, first_line, is_out_of_memory
from trimtab.core.records import GenerationRequest, SampledToken
from trimtab.core.settings import SamplerSettings
from trimtab.hardware.devices import release_cached_memory
from trimtab.models.policy import Policy
from trimtab.sampler.online_engines import OnlineEngine, OnlineHFEngine
from trimtab.sampler.sequence import SequenceState, StopCriteria

log = logging.getLogger(__name__)

_IDLE_SECONDS = 0.2
"""On Windows, Ctrl-C does not interrupt a wait that has no timeout."""


class SamplerStoppedError(Exception):
    """The sampler has stopped, so a completion will never be finished."""


class _Stream(SequenceState):
    """A sequence whose tokens a coroutine is waiting for."""

    def __init__(self, request: GenerationRequest, stop_criteria: StopCriteria) -> None:
        super().__init__(request, stop_criteria)
        self.loop = asyncio.get_running_loop()
        self.outbox: asyncio.Queue[SampledToken | Exception] = asyncio.Queue()
        self.num_sent = 0


_Delivery = tuple[_Stream, SampledToken | Exception]


class OnlineSampler:
    """Batches requests continuously, whenever they come and whatever their sampling parameters.

    If a step fails, as with an OOM, its sequences go on in a batch of half the size. Only a sequence that fails alone
    gets the error.
    """

    def __init__(
        self, policy: Policy, stop_criteria: StopCriteria, settings: SamplerSettings, *, graphs: bool | None = None
    ) -> None:
        self._device, self._stop_criteria = policy.device, stop_criteria
        self._engine: OnlineEngine | OnlineHFEngine
        if policy.capabilities.kv_cache:
            self._engine = OnlineEngine(policy, settings, graphs=policy.use_graphs if graphs is None else graphs)
        else:
            self._engine = OnlineHFEngine(policy, settings, self._exchange)
        self._engine.refresh()
        self._inbox: SimpleQueue[_Stream | None] = SimpleQueue()
        """All that other threads touch. A stream is put here when it begins, and again when it is closed."""
        self._is_stopped = False
        self._streams: dict[_Stream, None] = {}
        """The unfinished streams, from the oldest to the newest."""
        self._waiting: deque[SequenceState] = deque()
        self._retried: set[_Stream] = set()
        """The streams of the last failed step. Until they end, only `_retry_limit` sequences run at once."""
        self._retry_limit = 0

    async def stream(self, request: GenerationRequest) -> AsyncGenerator[SampledToken]:
        """Yield a completion's tokens as they are sampled. Closing the generator frees its place at the next step."""
        stream = _Stream(request, self._stop_criteria)
        self._inbox.put(stream)
        try:
            if self._is_stopped:
                raise SamplerStoppedError
            while True:
                if isinstance(item := await stream.outbox.get(), Exception):
                    raise item
                yield item
                if item.finish_reason:
                    return
        finally:
            self._inbox.put(stream)

    def run(self) -> None:
        """Run the model on this thread, until `stop` or Ctrl-C. The streams that are open then get an error."""
        try:
            with torch.accelerator.device_index(None if self._device.type == "mps" else self._device.index):
                while not self._is_stopped:
                    if self._streams:
                        self._step()
                    else:
                        self._engine.drop_cache()
                        with suppress(Empty):
                            self._receive(self._inbox.get(timeout=_IDLE_SECONDS))
                    self._exchange()
        finally:
            self._is_stopped = True
            self._exchange()
            _deliver([(stream, SamplerStoppedError()) for stream in self._streams])
            self._engine.release()

    def stop(self) -> None:
        """Make `run` return after the current step. Any thread may call this."""
        self._is_stopped = True
        self._inbox.put(None)

    def _step(self) -> None:
        held_back: list[SequenceState] = []
        if self._retried:
            while self._waiting and len(self._streams) - len(held_back) > self._retry_limit:
                held_back.append(self._waiting.pop())
        try:
            self._engine.step(self._waiting)
            failure = None
        except Exception as error:
            log.debug("A step of the sampler failed.", exc_info=True)
            failure = _without_tensors(error)
        self._waiting.extend(sequence for sequence in reversed(held_back) if not sequence.finish_reason)
        if failure:
            self._recover(failure)

    def _recover(self, failure: Exception) -> None:
        in_chunks = self._engine.partly_prefilled
        self._waiting = deque(sequence for sequence in self._waiting if sequence not in in_chunks)
        self._engine.drop_cache()
        release_cached_memory(self._device.type)
        unfinished = [stream for stream in self._streams if not stream.finish_reason]
        waiting = set(self._waiting)
        batch = [stream for stream in unfinished if stream not in waiting] or unfinished[:1]
        if len(batch) == 1:
            _deliver([(batch[0], failure)])
            self._close(batch[0])
            self._retried.clear()
        elif batch:
            self._retried, self._retry_limit = set(batch), len(batch) // 2
            log.warning("%s Retrying its %d sequences, %d at a time.", failure, len(batch), self._retry_limit)
            for stream in reversed(batch):
                stream.preempt()
                self._waiting.appendleft(stream)

    def _exchange(self) -> None:
        """Send out the new tokens, and take in the streams that have begun or been closed."""
        deliveries: list[_Delivery] = []
        for stream in list(self._streams):
            deliveries += [(stream, token) for token in stream.tokens_from(stream.num_sent)]
            stream.num_sent = len(stream.ids)
            if stream.finish_reason:
                self._forget(stream)
        _deliver(deliveries)
        while not self._inbox.empty():
            self._receive(self._inbox.get())

    def _receive(self, stream: _Stream | None) -> None:
        if stream in self._streams:
            self._close(stream)
        elif stream and not stream.finish_reason:
            self._streams[stream] = None
            self._waiting.append(stream)

    def _close(self, stream: _Stream) -> None:
        stream.abort()
        with suppress(ValueError):
            self._waiting.remove(stream)
        self._forget(stream)

    def _forget(self, stream: _Stream) -> None:
        del self._streams[stream]
        self._retried.discard(stream)


def _deliver(deliveries: list[_Delivery]) -> None:
    """Hand tokens and errors to the coroutines that wait for them. Each event loop is woken once."""

    def put(items: list[_Delivery]) -> None:
        for stream, item in items:
            stream.outbox.put_nowait(item)

    by_loop: dict[asyncio.AbstractEventLoop, list[_Delivery]] = defaultdict(list)
    for delivery in deliveries:
        by_loop[delivery[0].loop].append(delivery)
    for loop, items in by_loop.items():
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(put, items)


def _without_tensors(error: Exception) -> TrimtabError:
    """Describe a step's error in a new one. The old one's traceback would keep the step's memory in use."""
    if is_out_of_memory(error):
        return DoesNotFitError("The model ran out of memory.")
    if isinstance(error, TrimtabError):
        return TrimtabError(error.problem)
    return TrimtabError(f"The model failed with {type(error).__name__}: {first_line(error)}")
