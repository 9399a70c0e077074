"""The engines for requests that come at any time, each with its own length and sampling parameters.

Training knows its requests ahead, and reserves each one's `max_new_tokens`. A server's clients often allow the whole
context and use little of it. So here the KV cache follows the tokens that exist. When it reaches its limit, the newest
sequence is preempted: it waits at the head of the queue, and is prefilled again with the tokens that it has.

A long prompt is prefilled one chunk per step, which bounds the memory of a prefill and lets the others go on decoding.
Shorter prompts that come later start between its chunks.
"""

from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import count
from operator import methodcaller

import numpy as np

from trimtab.core.settings import SamplerSettings
from trimtab.models.packing import to_packed
from trimtab.models.policy import Policy
from trimtab.sampler.cache_shape import CacheShape, max_padded_batch_size, next_power_of_two
from trimtab.sampler.engine import ContinuousBatchingEngine
from trimtab.sampler.hf_engine import HFEngine
from trimtab.sampler.kv_cache import ChunkAttention
from trimtab.sampler.model_runner import ModelRunner, SamplingModel
from trimtab.sampler.scheduler import Admission, BaseScheduler
from trimtab.sampler.sequence import SequenceState
from trimtab.sampler.slot_manager import PrefixSlot
from trimtab.sampler.state_cache import PrefillRecurrence

_MIN_SLOT_TOKENS = 64
_HEADROOM_TOKENS = 128
"""A sequence is admitted only if all that run could then grow by this much, so that it is not preempted at once."""
_MAX_OVERSIZE = 8
"""The KV cache shrinks when it is this many times as large as a new one would be."""
_BUSY_CHUNK_DIVISOR = 4
"""While other sequences wait for their next token, a chunk is this much smaller than the largest prefill."""
_CPU_CHUNK_TOKENS = 128
"""A chunk delays every other request and every cancellation, and on a CPU a larger one is little more efficient."""
_MIN_CHUNKS = 4
"""A prompt of fewer such chunks is prefilled whole, which computes a start that it shares with others only once."""
_HF_MIN_STEPS, _HF_MAX_STEPS = 16, 512


@dataclass(eq=False)
class _ChunkedPrefill:
    """The prefill of a long prompt. Its sequence stays in the queue until that is done."""

    sequence: SequenceState
    prefix: PrefixSlot
    num_done: int = 0

    @property
    def tokens_left(self) -> int:
        return len(self.prefix) - self.num_done


class OnlineScheduler(BaseScheduler):
    """Admits sequences as they come, and resizes the KV cache as they grow and go.

    A sequence that lacks room holds up those behind it. One that only waits for a prefill in chunks does not.
    """

    def __init__(self, max_seqs: int, max_tokens: int | None, max_prefill_tokens: int, max_chunk_tokens: int) -> None:
        super().__init__(max_seqs, max_tokens)
        self._max_prefill_tokens, self._max_chunk_tokens = max_prefill_tokens, max_chunk_tokens
        self._chunked: list[_ChunkedPrefill] = []
        """The prefills that are under way, in the order in which they began."""
        self._num_chunks = 0
        self.capacity = CacheShape(1, 1, 1, 1, 1)
        self._by_age: list[SequenceState] = []

    def admit(self, waiting: deque[SequenceState]) -> Admission:
        self.retire_finished()  # These were aborted since the last step.
        self._by_age = [sequence for sequence in self._by_age if not sequence.finish_reason]
        for chunked in [each for each in self._chunked if each.sequence not in waiting]:
            self._end_chunked(chunked)
        while self._chunked and self._num_admitted > 1 and not self._is_allowed(self._shape()):
            self._end_chunked(self._chunked[-1])
        admission = Admission()
        while len(self._by_age) > 1 and not self._is_allowed(self._shape()):
            if any(sequence.num_in_flight for sequence in self._by_age):
                return admission  # That step is read first. For lack of room, no other is launched ahead.
            waiting.appendleft(self._preempt_newest())
        self._admit_waiting(waiting, admission)
        if self._chunked:
            self._add_chunk(waiting, admission)
        if self.slots.prefixes:
            self._fit_capacity()
        return admission

    def has_room_for_step(self) -> bool:
        return all(slot.num_cached_tokens < self.capacity.sequence_tokens for slot in self.slots.running)

    @property
    def partly_prefilled(self) -> list[SequenceState]:
        return [chunked.sequence for chunked in self._chunked]

    @property
    def _num_admitted(self) -> int:
        return len(self._by_age) + len(self._chunked)

    @property
    def _pass_tokens(self) -> int:
        return max(1, self._max_prefill_tokens // (_BUSY_CHUNK_DIVISOR if self._by_age else 1))

    def _admit_waiting(self, waiting: deque[SequenceState], admission: Admission) -> None:
        """Start each sequence that has room, or begin its prefill in chunks."""
        for sequence in list(waiting):
            if any(sequence.prefix_key == chunked.prefix.key for chunked in self._chunked):
                continue
            needs_chunks = self._needs_chunks(sequence)
            # Only a much shorter prompt gains by overtaking. This also keeps the half-filled slots few.
            if needs_chunks and any(2 * sequence.num_prefill_tokens > each.tokens_left for each in self._chunked):
                continue
            if not self._has_room_for(sequence):
                return
            if needs_chunks:
                self._chunked.append(_ChunkedPrefill(sequence, self.slots.hold_prefix(sequence)))
            else:
                self._start_waiting(sequence, waiting, admission)

    def _start_waiting(self, sequence: SequenceState, waiting: deque[SequenceState], admission: Admission) -> None:
        waiting.remove(sequence)
        self._by_age.append(sequence)
        self._start(sequence, admission)

    def _needs_chunks(self, sequence: SequenceState) -> bool:
        """A prompt with images is prefilled whole, since an image's tokens may attend to one another."""
        is_cached = sequence.prefix_key in self.slots.prefixes
        is_long = sequence.num_prefill_tokens > min(self._pass_tokens, _MIN_CHUNKS * self._max_chunk_tokens)
        return is_long and not is_cached and not sequence.request.images

    def _add_chunk(self, waiting: deque[SequenceState], admission: Admission) -> None:
        """Add this step's chunk. The oldest prefill and the newest take turns, so that the oldest always advances."""
        chunked = self._chunked[-(self._num_chunks % 2)]
        self._num_chunks += 1
        start = chunked.num_done
        chunked.num_done += min(chunked.tokens_left, self._pass_tokens, self._max_chunk_tokens)
        admission.chunk = chunked.prefix, start, chunked.num_done
        if not chunked.tokens_left:
            self._start_waiting(chunked.sequence, waiting, admission)
            self._end_chunked(chunked)
            self._admit_waiting(waiting, admission)  # Others may have the same prompt.

    def _end_chunked(self, chunked: _ChunkedPrefill) -> None:
        self._chunked.remove(chunked)
        self.slots.release_prefix(chunked.prefix)

    def _has_room_for(self, sequence: SequenceState) -> bool:
        if self._num_admitted >= self._max_seqs:
            return False
        return not self._num_admitted or self._is_allowed(self._shape([sequence], _HEADROOM_TOKENS))

    def _is_allowed(self, shape: CacheShape) -> bool:
        return self._max_tokens is None or shape.tokens <= self._max_tokens

    def _preempt_newest(self) -> SequenceState:
        sequence = self._by_age.pop()
        self.slots.free(next(slot for slot in self.slots.running if slot.sequence is sequence))
        sequence.preempt()
        return sequence

    def _shape(self, joining: Sequence[SequenceState] = (), steps: int = 1) -> CacheShape:
        """Return the smallest KV cache in which the admitted and the joining sequences can take so many steps."""
        lengths = [(slot.sequence, slot.num_cached_tokens) for slot in self.slots.running]
        lengths += [(sequence, 0) for sequence in (*self.partly_prefilled, *joining)]
        sharing = Counter(sequence.prefix_key for sequence, _ in lengths)
        return CacheShape(
            prefixes=len(sharing),
            prefix_tokens=max(1, *(sequence.num_prefill_tokens for sequence, _ in lengths)),
            sequences=len(lengths),
            sequence_tokens=max(cached + min(steps, sequence.tokens_left) for sequence, cached in lengths),
            max_seqs_per_prefix=max(sharing.values()),
        )

    def _fit_capacity(self) -> None:
        """Resize the KV cache if need be. That copies it, so the new one has room to spare where the limit allows."""
        needed = self._shape()
        sequences = min(self._max_seqs, next_power_of_two(needed.sequences))
        rounded = CacheShape(
            prefixes=min(sequences, next_power_of_two(needed.prefixes)),
            prefix_tokens=_round_up_tokens(needed.prefix_tokens),
            sequences=sequences,
            sequence_tokens=_round_up_tokens(needed.sequence_tokens),
            max_seqs_per_prefix=min(sequences, next_power_of_two(needed.max_seqs_per_prefix)),
        )
        if self.capacity.covers(needed) and self.capacity.tokens < _MAX_OVERSIZE * rounded.tokens:
            return
        if not self._is_allowed(rounded):
            assert self._max_tokens is not None
            spare = (self._max_tokens - needed.tokens) // needed.sequences
            # A sequence that is over the limit by itself still runs, alone.
            tokens = rounded.sequence_tokens if spare < 0 else needed.sequence_tokens + spare
            rounded = replace(needed, sequence_tokens=min(tokens, rounded.sequence_tokens))
        self.capacity = rounded
        self.slots.pending_cache_ops.append(methodcaller("resize", rounded))


def _round_up_tokens(tokens: int) -> int:
    """Round up by at most a quarter, or to the smallest slot."""
    step = max(_MIN_SLOT_TOKENS, next_power_of_two(tokens) // 8)
    return -(-tokens // step) * step


class OnlineRunner(ModelRunner):
    """A `ModelRunner` that also prefills a chunk of a long prompt."""

    def prefill(self, admission: Admission, max_tokens: int) -> None:
        if admission.chunk:
            super().prefill(Admission(), max_tokens)  # This moves the slots and resizes the KV cache.
            prefix, start, end = admission.chunk
            packed = to_packed(prefix.tokens, self._policy.image_rules).take(np.arange(start, end))
            attention = ChunkAttention(prefix.index, start, end, self.cache, self._policy.kernels)
            states = self.cache.states
            recurrence = PrefillRecurrence.of_chunk(prefix.index, start, end, states) if states else None
            self._run_prefill(packed, attention, recurrence)
        super().prefill(admission, max_tokens)


class OnlineEngine(ContinuousBatchingEngine):
    """The fast path under an `OnlineScheduler`."""

    def _new_runner(self, model: SamplingModel, waiting: deque[SequenceState]) -> ModelRunner:
        settings = self._settings
        prefill_tokens = settings.micro_batch_tokens
        chunk_tokens = _CPU_CHUNK_TOKENS if self._policy.device.type == "cpu" else prefill_tokens
        scheduler = OnlineScheduler(settings.parallel_episodes, settings.cache_tokens, prefill_tokens, chunk_tokens)
        return OnlineRunner(self._policy, model, scheduler, graphs=self._use_graphs)

    @property
    def partly_prefilled(self) -> Sequence[SequenceState]:
        """The sequences that are still in the queue, and yet take part in the steps."""
        scheduler = self._runner.scheduler if self._runner else None
        return scheduler.partly_prefilled if isinstance(scheduler, OnlineScheduler) else ()

    def drop_cache(self) -> None:
        """Forget the running sequences, whose KV cache a failed step may have left half written."""
        self._runner = None


class OnlineHFEngine(HFEngine):
    """The slow path. Nothing can join a batch of `generate`, so the batch is ended and prefilled again with them.

    `after_token` is called after each decode step, and may change the queue.
    """

    partly_prefilled: Sequence[SequenceState] = ()

    def __init__(self, policy: Policy, settings: SamplerSettings, after_token: Callable[[], None]) -> None:
        super().__init__(policy, settings)
        self._after_token = after_token

    def step(self, waiting: deque[SequenceState]) -> list[SequenceState]:
        batch = [waiting.popleft()]
        while waiting and self._can_join(batch, waiting[0]):
            batch.append(waiting.popleft())
        steps = count(1)

        def pause() -> bool:
            self._after_token()
            running = [sequence for sequence in batch if not sequence.finish_reason]
            is_due = next(steps) >= _HF_MIN_STEPS
            return is_due and bool(waiting) and self._can_join(running, waiting[0])

        # Every row takes each step, so none may go past the end of the longest request, which is within the context.
        longest = max(len(sequence.prompt) for sequence in batch)
        steps_left = max(len(sequence.prompt) + sequence.tokens_left for sequence in batch) - longest
        self._generate(batch, min(_HF_MAX_STEPS, steps_left), pause)
        for sequence in reversed(batch):
            if not sequence.finish_reason:
                sequence.preempt()
                waiting.appendleft(sequence)
        return [sequence for sequence in batch if sequence.finish_reason]

    def drop_cache(self) -> None:
        """Do nothing, since the engine holds nothing between batches."""

    def _can_join(self, batch: list[SequenceState], sequence: SequenceState) -> bool:
        joined = [*batch, sequence]
        length = max(len(each.prompt) for each in joined) + min(_HF_MAX_STEPS, max(each.tokens_left for each in joined))
        limit = max_padded_batch_size(length, self._settings.parallel_episodes, self._settings.cache_tokens)
        return len(joined) <= limit and not any(each.request.images for each in joined)
