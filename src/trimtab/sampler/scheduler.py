"""Continuous batching: which sequences run now, and how large the KV cache is for them."""

import time
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import methodcaller

from trimtab.core.records import SamplingParams
from trimtab.sampler.cache_shape import CacheShape, grow_capacity, initial_capacity
from trimtab.sampler.sequence import SequenceState
from trimtab.sampler.slot_manager import PrefixSlot, SequenceSlot, SlotManager

EVICT_AFTER_SECONDS = 2.0
"""How long an episode may wait for its tools before it loses its KV cache to one that has not begun."""
_PREFILLS_PER_BATCH = 8


@dataclass
class Admission:
    """The sequences that the scheduler has just started or resumed, and what must be prefilled for them."""

    slots: list[SequenceSlot] = field(default_factory=list)
    prefixes: list[PrefixSlot] = field(default_factory=list)
    """The prompts that are not in the KV cache yet."""
    resumed: list[tuple[SequenceSlot, int]] = field(default_factory=list)
    """The later turns of episodes, each with the number of its prompt's tokens that are cached already."""
    chunk: tuple[PrefixSlot, int, int] | None = None
    """A long prompt that is prefilled over several steps, with the start and the end of this step's part."""


class BaseScheduler(ABC):
    """Decides which sequences have the slots of one KV cache. A `ModelRunner` carries out what it decides."""

    capacity: CacheShape
    sampling_params: SamplingParams | None = None
    """The parameters that all the running sequences share, or None if each may have its own."""

    def __init__(self, max_seqs: int, max_tokens: int | None) -> None:
        self._max_seqs, self._max_tokens = max_seqs, max_tokens
        self.slots = SlotManager()

    @property
    def running(self) -> list[SequenceState]:
        return [slot.sequence for slot in self.slots.running]

    @abstractmethod
    def admit(self, waiting: deque[SequenceState]) -> Admission:
        """Start the waiting sequences for which there is room. This is called before each decode step."""

    def has_room_for_step(self) -> bool:
        """Whether the KV cache can take one more token of each running sequence."""
        return True

    def retire_finished(self) -> None:
        """Free the slots of finished sequences, or park them if their episode may have another turn."""
        for slot in reversed(self.slots.running):
            if not slot.sequence.finish_reason:
                continue
            if slot.episode is not None and slot.episode not in self.slots.parked:
                self.slots.park(slot)
            else:
                self.slots.free(slot)

    def end_episode(self, episode: tuple[int, ...]) -> None:
        if slot := self.slots.parked.get(episode):
            self.slots.free(slot)
        for slot in self.slots.sequences:
            if slot.episode == episode:
                slot.episode = None

    def _start(self, sequence: SequenceState, admission: Admission) -> None:
        slot = self.slots.start(sequence)
        admission.slots.append(slot)
        if slot.prefix.ref_count == 1:
            admission.prefixes.append(slot.prefix)


class Scheduler(BaseScheduler):
    """Admits waiting sequences into the slots of one KV cache, which is sized for the requests that wait at first.

    For multi-turn episodes the cache grows within the limits. Any other request that needs a larger cache, or has other
    sampling parameters, waits until the running ones are done.
    """

    def __init__(
        self, waiting: deque[SequenceState], max_seqs: int, max_tokens: int | None = None, *, can_rewind: bool = True
    ) -> None:
        """Without `can_rewind`, a turn reuses either all of its episode's cached tokens or only the first prompt."""
        super().__init__(max_seqs, max_tokens)
        self._can_rewind = can_rewind
        self.sampling_params = _batch_params(waiting[0])
        compatible = [sequence for sequence in waiting if _batch_params(sequence) == self.sampling_params]
        smallest_group = min(Counter(sequence.prefix_key for sequence in compatible).values())
        self.capacity = initial_capacity(self._shape_with(compatible), smallest_group, max_seqs, max_tokens)

    def admit(self, waiting: deque[SequenceState]) -> Admission:
        """Start sequences while there is room. Later turns go first, since they could otherwise lose their KV cache."""
        admission = Admission()
        if self.slots.parked and not self._resume_all(waiting, admission):
            return admission
        if self._waits_for_more_slots(waiting):
            return admission
        while waiting and self._make_room(waiting[0], waiting):
            self._start(waiting.popleft(), admission)
        return admission

    def _waits_for_more_slots(self, waiting: deque[SequenceState]) -> bool:
        """Whether to leave a few slots empty. A prefill pass has no CUDA graph, so it costs many decode steps."""
        if not waiting or not self.slots.num_running or waiting[0].request.episode is not None:
            return False
        needs_prefill = waiting[0].prefix_key not in self.slots.prefixes
        free = self.capacity.sequences - len(self.slots.sequences)
        return needs_prefill and free < min(len(waiting), self.capacity.sequences // _PREFILLS_PER_BATCH)

    def _resume_all(self, waiting: deque[SequenceState], admission: Admission) -> bool:
        """Resume the waiting sequences whose episodes are parked, and return whether all of those were handled."""
        for sequence in list(waiting):
            if not (slot := self.slots.parked.get(sequence.request.episode)):
                continue
            num_reused = slot.num_reusable_tokens(sequence)
            if num_reused < len(slot.prefix):  # The chat template has rewritten the first prompt.
                self.slots.free(slot)
            elif self._make_room(sequence, waiting):
                if not self._can_rewind and num_reused < len(slot.prefix) + slot.num_cached_tokens:
                    num_reused = len(slot.prefix)
                waiting.remove(sequence)
                self.slots.resume(slot, sequence)
                admission.slots.append(slot)
                admission.resumed.append((slot, num_reused))
        return not any(sequence.request.episode in self.slots.parked for sequence in waiting)

    def _make_room(self, sequence: SequenceState, waiting: deque[SequenceState]) -> bool:
        """Return whether the sequence can run now, after growing the cache or evicting parked episodes if need be."""
        slots = self.slots
        if slots.parked and not slots.num_running:
            self.sampling_params = _batch_params(sequence)
        if _batch_params(sequence) != self.sampling_params:
            return False
        if sequence.request.episode is None and not slots.parked:
            return self._fits(sequence)
        while not self._fits(sequence) and not self._grow(sequence, waiting):
            if not (victim := self._choose_victim(sequence, waiting)):
                return False
            slots.free(victim)
        return True

    def _fits(self, sequence: SequenceState) -> bool:
        slots, capacity = self.slots, self.capacity
        if slot := slots.parked.get(sequence.request.episode):
            return _slot_tokens(sequence, len(slot.prefix)) <= capacity.sequence_tokens
        prefix_length = sequence.num_prefill_tokens
        is_full = len(slots.sequences) == capacity.sequences
        if is_full or _slot_tokens(sequence, prefix_length) > capacity.sequence_tokens:
            return False
        if (prefix := slots.prefixes.get(sequence.prefix_key)) is not None:
            return prefix.ref_count < capacity.max_seqs_per_prefix
        return prefix_length <= capacity.prefix_tokens and len(slots.prefixes) < capacity.prefixes

    def _grow(self, sequence: SequenceState, waiting: deque[SequenceState]) -> bool:
        """Grow the KV cache to hold the sequence, and return whether the limits allowed that."""
        if sequence.request.episode not in self.slots.parked and len(self.slots.sequences) == self._max_seqs:
            return False
        needed = self._shape_with([sequence])
        if needed.sequences > 1 and self._max_tokens and needed.tokens > self._max_tokens:
            return False
        self.capacity = grow_capacity(
            self.capacity,
            needed,
            wanted=self._shape_with(waiting),
            max_seqs=self._max_seqs,
            max_tokens=self._max_tokens,
            max_len=sequence.request.episode_tokens,
        )
        self.slots.pending_cache_ops.append(methodcaller("resize", self.capacity))
        return True

    def _choose_victim(self, sequence: SequenceState, waiting: deque[SequenceState]) -> SequenceSlot | None:
        """Choose a parked episode to evict so that the sequence can run. Its next turn then recomputes its history."""
        parked, episode = self.slots.parked, sequence.request.episode
        if episode not in parked:
            oldest = next(iter(parked.values()), None)
            return oldest if oldest and time.monotonic() - oldest.parked_at > EVICT_AFTER_SECONDS else None
        if self.slots.num_running:
            return None
        ready = {other.request.episode for other in waiting}  # Those that still wait for their tools are evicted first.
        return min((slot for key, slot in parked.items() if key != episode), key=lambda slot: slot.episode in ready)

    def _shape_with(self, sequences: Iterable[SequenceState]) -> CacheShape:
        """Return the smallest KV cache that holds the current slots and these sequences too."""
        slots = self.slots
        ref_counts = Counter({key: prefix.ref_count for key, prefix in slots.prefixes.items()})
        prefix_lengths = [len(prefix) for prefix in slots.prefixes.values()]
        slot_lengths = [_slot_tokens(slot.sequence, len(slot.prefix)) for slot in slots.sequences]
        for sequence in sequences:
            if slot := slots.parked.get(sequence.request.episode):
                prefix_lengths.append(len(slot.prefix))
            else:
                prefix_lengths.append(sequence.num_prefill_tokens)
                ref_counts[sequence.prefix_key] += 1
            slot_lengths.append(_slot_tokens(sequence, prefix_lengths[-1]))
        return CacheShape(
            prefixes=len(ref_counts),
            prefix_tokens=max(1, *prefix_lengths),
            sequences=ref_counts.total(),
            sequence_tokens=max(slot_lengths),
            max_seqs_per_prefix=max(ref_counts.values()),
        )


def _slot_tokens(sequence: SequenceState, prefix_length: int) -> int:
    """Return how many tokens the sequence's own slot must hold. If it may be parked, padding writes to a spare one."""
    spare = 0 if sequence.request.episode is None else 1
    return sequence.num_prefill_tokens - prefix_length + sequence.request.sampling_params.max_new_tokens + spare


def _batch_params(sequence: SequenceState) -> SamplingParams:
    """Return the sampling parameters that all the sequences of a batch must share."""
    return sequence.request.sampling_params.without_limits()
