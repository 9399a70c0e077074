"""Continuous batching: which generations are running, and where in the cache each one sits."""

from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from trimtab.core.records import Decoding, Ids
from trimtab.sampler.extent import Extent, capacity_for
from trimtab.sampler.generation import Generation

Move = tuple[Literal["rows", "prefixes"], int, int, int]
"""Which store, from which slot, to which, and how many tokens."""


@dataclass(eq=False)
class Prefix:
    """A prompt without its last token, which each row feeds in as its own first."""

    ids: Ids
    slot: int
    members: list[Generation] = field(default_factory=list)


class Scheduler:
    """Running rows and prefixes fill the first slots without gaps, so a step computes nothing for finished ones."""

    def __init__(self, waiting: deque[Generation], most_rows: int, most_tokens: int | None = None) -> None:
        """Sized for what is waiting now. A later request that needs more waits until these are done."""
        self.decoding = _drawing(waiting[0])
        alike = [generation for generation in waiting if _drawing(generation) == self.decoding]
        sharing = Counter(map(_prefix_key, alike))
        wanted = Extent(
            prefixes=len(sharing),
            prefix_tokens=max(1, *(len(generation.request.prompt) - 1 for generation in alike)),
            rows=len(alike),
            row_tokens=max(generation.request.decoding.max_new_tokens for generation in alike),
            seats=max(sharing.values()),
        )
        self.capacity = capacity_for(wanted, min(sharing.values()), most_rows, most_tokens)
        self.rows: list[Generation] = []
        self._prefixes: dict[bytes, Prefix] = {}
        self._prefix_of: dict[Generation, Prefix] = {}

    def admit(self, waiting: deque[Generation]) -> list[Prefix]:
        """Start generations in order while there is room, and give the prefixes that need computing."""
        new = []
        while waiting and self._has_room(waiting[0]):
            generation = waiting.popleft()
            if (key := _prefix_key(generation)) not in self._prefixes:
                self._prefixes[key] = Prefix(generation.request.prompt[:-1], len(self._prefixes))
                new.append(self._prefixes[key])
            self._prefix_of[generation] = self._prefixes[key]
            self._prefixes[key].members.append(generation)
            self.rows.append(generation)
        return new

    def retire(self) -> Iterator[Move]:
        """Drop the finished rows, and give the moves that close the gaps."""
        for slot in reversed(range(len(self.rows))):
            if (generation := self.rows[slot]).finish_reason is None:
                continue
            last = self.rows.pop()
            if last is not generation:
                self.rows[slot] = last
                yield "rows", len(self.rows), slot, len(last.ids)
            prefix = self._prefix_of.pop(generation)
            prefix.members.remove(generation)
            if not prefix.members:
                highest = max(self._prefixes.values(), key=lambda other: other.slot)
                del self._prefixes[_prefix_key(generation)]
                if highest is not prefix:
                    yield "prefixes", highest.slot, prefix.slot, len(highest.ids)
                    highest.slot = prefix.slot

    def extent(self) -> Extent:
        """The least that covers the running rows."""
        prefixes = self._prefixes.values()
        return Extent(
            prefixes=len(prefixes),
            prefix_tokens=max(1, *(len(prefix.ids) for prefix in prefixes)),
            rows=len(self.rows),
            row_tokens=max(len(generation.ids) for generation in self.rows) + 1,
            seats=max(len(prefix.members) for prefix in prefixes),
        )

    def inputs(self, extent: Extent) -> Ids:
        """One array, to be copied to the device at once: tokens, prefix lengths, ages, seats, then occupants.

        Rows beyond the running ones are padding. They write to free slots, and their output is not read.
        """
        by_row = np.zeros((4, extent.rows), dtype=np.int64)
        occupants = np.zeros(extent.prefixes * extent.seats, dtype=np.int64)
        for slot, generation in enumerate(self.rows):
            prefix = self._prefix_of[generation]
            seat = prefix.slot * extent.seats + prefix.members.index(generation)
            by_row[:, slot] = generation.last_token, len(prefix.ids), len(generation.ids), seat
            occupants[seat] = slot
        return np.concatenate([by_row.ravel(), occupants])

    def _has_room(self, generation: Generation) -> bool:
        if len(self.rows) == self.capacity.rows or _drawing(generation) != self.decoding:
            return False
        if generation.request.decoding.max_new_tokens > self.capacity.row_tokens:
            return False
        if prefix := self._prefixes.get(_prefix_key(generation)):
            return len(prefix.members) < self.capacity.seats
        fits = len(generation.request.prompt) - 1 <= self.capacity.prefix_tokens
        return fits and len(self._prefixes) < self.capacity.prefixes


def _prefix_key(generation: Generation) -> bytes:
    return generation.request.prompt[:-1].tobytes()


def _drawing(generation: Generation) -> Decoding:
    """The settings that rows of one batch must share."""
    return replace(generation.request.decoding, max_new_tokens=0, stop=())
