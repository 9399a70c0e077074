"""Continuous batching: which generations run now, and how large the cache is for them."""

import time
from collections import Counter, deque
from dataclasses import dataclass, field, replace
from operator import methodcaller

from trimtab.core.records import SamplingParams
from trimtab.sampler.cache_shape import CacheShape, grown, initial_capacity
from trimtab.sampler.sequence import SequenceState
from trimtab.sampler.slot_manager import PrefixSlot, SequenceSlot, SlotManager

EVICT_AFTER_SECONDS = 2.0
"""How long an episode may be with its tools before it loses its cache to one that has not begun."""


@dataclass
class Admission:
    lines: list[SequenceSlot] = field(default_factory=list)
    prefixes: list[PrefixSlot] = field(default_factory=list)
    """Those that need computing."""
    resumed: list[tuple[SequenceSlot, int]] = field(default_factory=list)
    """Each with the number of its prompt's tokens that the cache holds already."""


class Scheduler:
    def __init__(self, waiting: deque[SequenceState], most_rows: int, most_tokens: int | None = None) -> None:
        """Sized for what is waiting now.

        For episodes of several turns the cache grows within the limits. Any other request that needs more waits
        until these are done.
        """
        self.sampling_params = _drawing(waiting[0])
        self._most_rows, self._most_tokens = most_rows, most_tokens
        alike = [generation for generation in waiting if _drawing(generation) == self.sampling_params]
        smallest_group = min(Counter(generation.prefix_key for generation in alike).values())
        self.slots = SlotManager()
        self.capacity = initial_capacity(self._needed(alike), smallest_group, most_rows, most_tokens)

    @property
    def running(self) -> list[SequenceState]:
        return [line.generation for line in self.slots.lines[: self.slots.running]]

    def admit(self, waiting: deque[SequenceState]) -> Admission:
        """Start generations while there is room: later turns first, which would otherwise lose their cache."""
        admitted, slots = Admission(), self.slots
        if slots.parked and not self._resume_all(waiting, admitted):
            return admitted
        while waiting and self._make_room(waiting[0], waiting):
            line = slots.start(waiting.popleft())
            admitted.lines.append(line)
            if line.prefix.lines == 1:
                admitted.prefixes.append(line.prefix)
        return admitted

    def retire(self) -> None:
        for line in reversed(self.slots.lines[: self.slots.running]):
            if line.generation.finish_reason:
                goes_on = line.episode is not None and line.episode not in self.slots.parked
                (self.slots.park if goes_on else self.slots.remove)(line)

    def end_episode(self, episode: tuple[int, ...]) -> None:
        if line := self.slots.parked.get(episode):
            self.slots.remove(line)
        for line in self.slots.lines:
            if line.episode == episode:
                line.episode = None

    def _resume_all(self, waiting: deque[SequenceState], admitted: Admission) -> bool:
        """Whether none is left waiting."""
        for generation in list(waiting):
            if not (line := self.slots.parked.get(generation.request.episode)):
                continue
            held = line.reusable_by(generation)
            if held < len(line.prefix):  # The template has rewritten the first prompt.
                self.slots.remove(line)
            elif self._make_room(generation, waiting):
                waiting.remove(generation)
                self.slots.resume(line, generation)
                admitted.lines.append(line)
                admitted.resumed.append((line, held))
        return not any(generation.request.episode in self.slots.parked for generation in waiting)

    def _make_room(self, generation: SequenceState, waiting: deque[SequenceState]) -> bool:
        slots = self.slots
        if slots.parked and not slots.running:
            self.sampling_params = _drawing(generation)
        if _drawing(generation) != self.sampling_params:
            return False
        if generation.request.episode is None and not slots.parked:
            return self._fits(generation)
        while not self._fits(generation) and not self._grow(generation, waiting):
            if not (victim := self._victim(generation, waiting)):
                return False
            slots.remove(victim)
        return True

    def _fits(self, generation: SequenceState) -> bool:
        slots, capacity = self.slots, self.capacity
        if line := slots.parked.get(generation.request.episode):
            return _row_tokens(generation, len(line.prefix)) <= capacity.sequence_tokens
        length = len(generation.keys) - 1
        if len(slots.lines) == capacity.sequences or _row_tokens(generation, length) > capacity.sequence_tokens:
            return False
        if (prefix := slots.prefixes.get(generation.prefix_key)) is not None:
            return prefix.lines < capacity.max_seqs_per_prefix
        return length <= capacity.prefix_tokens and len(slots.prefixes) < capacity.prefixes

    def _grow(self, generation: SequenceState, waiting: deque[SequenceState]) -> bool:
        if generation.request.episode not in self.slots.parked and len(self.slots.lines) == self._most_rows:
            return False
        needed = self._needed([generation])
        if needed.sequences > 1 and needed.tokens > (self._most_tokens or needed.tokens):
            return False
        wanted = self._needed(list(waiting))
        limits = self._most_rows, self._most_tokens, generation.request.episode_tokens
        self.capacity = grown(self.capacity, needed, wanted, *limits)
        self.slots.changes.append(methodcaller("resize", self.capacity))
        return True

    def _victim(self, generation: SequenceState, waiting: deque[SequenceState]) -> SequenceSlot | None:
        """A parked line to drop, so that the generation can run. Its episode's next turn computes it again."""
        parked, episode = self.slots.parked, generation.request.episode
        if episode not in parked:
            line = next(iter(parked.values()), None)
            return line if line and time.monotonic() - line.parked_at > EVICT_AFTER_SECONDS else None
        if self.slots.running:
            return None
        back = {other.request.episode for other in waiting}
        return min((line for key, line in parked.items() if key != episode), key=lambda line: line.episode in back)

    def _needed(self, generations: list[SequenceState]) -> CacheShape:
        """The least that holds the present lines and these too."""
        slots = self.slots
        sharing = Counter({key: prefix.lines for key, prefix in slots.prefixes.items()})
        prefixes = [len(prefix) for prefix in slots.prefixes.values()]
        rows = [_row_tokens(line.generation, len(line.prefix)) for line in slots.lines]
        for generation in generations:
            line = slots.parked.get(generation.request.episode)
            prefixes.append(len(line.prefix) if line else len(generation.keys) - 1)
            rows.append(_row_tokens(generation, prefixes[-1]))
            sharing.update(() if line else [generation.prefix_key])
        return CacheShape(len(sharing), max(1, *prefixes), sharing.total(), max(rows), max(sharing.values()))


def _row_tokens(generation: SequenceState, prefix_tokens: int) -> int:
    """A line that may be parked has one to spare, which padding writes to."""
    request = generation.request
    return (
        len(request.prompt) - 1 - prefix_tokens + request.sampling_params.max_new_tokens + (request.episode is not None)
    )


def _drawing(generation: SequenceState) -> SamplingParams:
    """The settings that rows of one batch must share."""
    return replace(generation.request.sampling_params, max_new_tokens=0, stop=())
