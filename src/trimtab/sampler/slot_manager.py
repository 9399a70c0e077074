"""Where in the cache each sequence sits.

Running lines fill the first slots without gaps, so a step computes nothing for finished ones. Lines that are
parked between an episode's turns follow them.
"""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from operator import methodcaller
from typing import Any

import numpy as np

from trimtab.core.records import Ids, ModelInput
from trimtab.models.packing import common_prefix_length
from trimtab.sampler.cache_shape import CacheShape
from trimtab.sampler.sequence import SequenceState


@dataclass(eq=False)
class PrefixSlot:
    """A first prompt without its last token, which each line feeds in as its own first."""

    key: bytes
    tokens: ModelInput
    slot: int
    lines: int = 0

    def __len__(self) -> int:
        return len(self.tokens.ids)


@dataclass(eq=False)
class SequenceSlot:
    """All of a sequence that follows its prefix."""

    generation: SequenceState
    prefix: PrefixSlot
    episode: tuple[int, ...] | None
    shift: int = 0
    """A token's position less its index. Images make the two differ in some models."""
    parked_at: float = 0.0

    @property
    def age(self) -> int:
        """How many of its tokens the cache holds."""
        return len(self.generation.keys) - 1 - len(self.prefix) + len(self.generation.ids)

    def reusable_by(self, later: SequenceState) -> int:
        """How many of the first tokens of a later prompt need no computing."""
        held = np.concatenate([self.generation.keys, self.generation.ids])[:-1]
        return common_prefix_length(held, later.keys[:-1])


class SlotManager:
    def __init__(self) -> None:
        self.lines: list[SequenceSlot] = []
        self.running = 0
        self.prefixes: dict[bytes, PrefixSlot] = {}
        self.parked: dict[tuple[int, ...] | None, SequenceSlot] = {}
        """By episode, the longest parked first."""
        self.changes: list[Callable[[Any], None]] = []
        """Calls that the cache has yet to be given, in order."""

    def start(self, generation: SequenceState) -> SequenceSlot:
        key, request = generation.prefix_key, generation.request
        if key not in self.prefixes:
            self.prefixes[key] = PrefixSlot(key, ModelInput(request.prompt[:-1], request.images), len(self.prefixes))
        line = SequenceSlot(generation, self.prefixes[key], request.episode)
        line.prefix.lines += 1
        self.lines.append(line)
        self._move(self.running, len(self.lines) - 1)
        self.lines[self.running] = line
        self.running += 1
        return line

    def park(self, line: SequenceSlot) -> None:
        self.running -= 1
        self._swap(self.lines.index(line), self.running)
        self.parked[line.episode], line.parked_at = line, time.monotonic()

    def resume(self, line: SequenceSlot, generation: SequenceState) -> None:
        del self.parked[line.episode]
        self._swap(self.lines.index(line), self.running)
        self.running += 1
        line.generation = generation

    def remove(self, line: SequenceSlot) -> None:
        slot = self.lines.index(line)
        if slot < self.running:
            self.running -= 1
            self._move(self.running, slot)
            slot = self.running
        else:
            del self.parked[line.episode]
        self._move(len(self.lines) - 1, slot)
        self.lines.pop()
        line.prefix.lines -= 1
        if not line.prefix.lines:
            highest = max(self.prefixes.values(), key=lambda other: other.slot)
            del self.prefixes[line.prefix.key]
            if highest is not line.prefix:
                self.changes.append(methodcaller("move_prefix", highest.slot, line.prefix.slot, len(highest)))
                highest.slot = line.prefix.slot

    def extent(self) -> CacheShape:
        """The least that covers the running lines."""
        lines = self.lines[: self.running]
        return CacheShape(
            prefixes=max(line.prefix.slot for line in lines) + 1,
            prefix_tokens=max(1, *(len(line.prefix) for line in lines)),
            sequences=len(lines),
            sequence_tokens=max(line.age for line in lines) + 1,
            max_seqs_per_prefix=max(Counter(line.prefix for line in lines).values()),
        )

    def inputs(self, extent: CacheShape) -> Ids:
        """One array, to be copied to the device at once: tokens, prefix lengths, ages, seats, shifts, occupants.

        Rows beyond the running ones are padding. They write where nothing is held, and their output is not read.
        """
        by_row = np.zeros((5, extent.sequences), dtype=np.int64)
        occupants = np.zeros(extent.prefixes * extent.max_seqs_per_prefix, dtype=np.int64)
        taken: Counter[PrefixSlot] = Counter()
        for slot, line in enumerate(self.lines[: self.running]):
            seat = line.prefix.slot * extent.max_seqs_per_prefix + taken[line.prefix]
            taken[line.prefix] += 1
            by_row[:, slot] = line.generation.last_token, len(line.prefix), line.age, seat, line.shift
            occupants[seat] = slot
        for slot, line in enumerate(self.lines[self.running : extent.sequences], self.running):
            by_row[2, slot], by_row[4, slot] = line.age, -line.age
        return np.concatenate([by_row.ravel(), occupants])

    def _move(self, source: int, target: int) -> None:
        if source != target:
            self.lines[target] = self.lines[source]
            self.changes.append(methodcaller("move_sequence", source, target, self.lines[target].age))

    def _swap(self, first: int, second: int) -> None:
        if first != second:
            one, other = self.lines[first], self.lines[second]
            self.lines[first], self.lines[second] = other, one
            self.changes.append(methodcaller("swap_rows", first, second, max(one.age, other.age)))
