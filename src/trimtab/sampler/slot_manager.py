"""Assigns the slots of the KV cache to prompts and sequences. It plays the part of vLLM's block manager.

Running sequences fill the first slots without gaps, so a decode step computes nothing for finished ones. After them
come the parked sequences, whose episodes wait for a tool between two turns.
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
    """The slot of a first turn's prompt, without its last token. `ref_count` sequences share it."""

    key: bytes
    tokens: ModelInput
    index: int
    ref_count: int = 0

    def __len__(self) -> int:
        return len(self.tokens.ids)


@dataclass(eq=False)
class SequenceSlot:
    """The slot of everything that follows a prefix in one sequence, later turns included."""

    sequence: SequenceState
    prefix: PrefixSlot
    episode: tuple[int, ...] | None
    position_offset: int = 0
    """A new token's position id minus its index. Images make the two differ in some models."""
    parked_at: float = 0.0

    @property
    def num_cached_tokens(self) -> int:
        """The number of tokens in this slot, which does not count the prefix."""
        return len(self.sequence.request.prompt) - 1 + self.sequence.num_launched - len(self.prefix)

    def num_reusable_tokens(self, next_turn: SequenceState) -> int:
        """Return how many leading tokens of the next turn's prompt are cached already, the prefix included."""
        cached = np.concatenate([self.sequence.hashed_prompt, self.sequence.ids])[:-1]
        return common_prefix_length(cached, next_turn.hashed_prompt[:-1])


class SlotManager:
    """Tracks the slots in use. It touches no tensor, and queues the copies that keep the KV cache without gaps."""

    def __init__(self) -> None:
        self.sequences: list[SequenceSlot] = []
        """The running slots and then the parked ones. A slot's index here is its index in the KV cache."""
        self.num_running = 0
        self.prefixes: dict[bytes, PrefixSlot] = {}
        self.parked: dict[tuple[int, ...] | None, SequenceSlot] = {}
        """The parked slots by episode, from the oldest to the newest."""
        self.pending_cache_ops: list[Callable[[Any], None]] = []
        """Calls of `KVCache` methods, which the model runner makes in order before its next step."""

    @property
    def running(self) -> list[SequenceSlot]:
        return self.sequences[: self.num_running]

    def hold_prefix(self, sequence: SequenceState) -> PrefixSlot:
        """Return the slot of the sequence's prompt, which stays in use until `release_prefix`."""
        key, request = sequence.prefix_key, sequence.request
        if key not in self.prefixes:
            self.prefixes[key] = PrefixSlot(key, ModelInput(sequence.prompt[:-1], request.images), len(self.prefixes))
        self.prefixes[key].ref_count += 1
        return self.prefixes[key]

    def start(self, sequence: SequenceState) -> SequenceSlot:
        slot = SequenceSlot(sequence, self.hold_prefix(sequence), sequence.request.episode)
        self.sequences.append(slot)
        self._move(self.num_running, len(self.sequences) - 1)  # The first parked slot makes way.
        self.sequences[self.num_running] = slot
        self.num_running += 1
        return slot

    def park(self, slot: SequenceSlot) -> None:
        self.num_running -= 1
        self._swap(self.sequences.index(slot), self.num_running)
        self.parked[slot.episode] = slot
        slot.parked_at = time.monotonic()

    def resume(self, slot: SequenceSlot, next_turn: SequenceState) -> None:
        del self.parked[slot.episode]
        self._swap(self.sequences.index(slot), self.num_running)
        self.num_running += 1
        slot.sequence = next_turn

    def free(self, slot: SequenceSlot) -> None:
        """Free a running or parked slot, and its prefix if no other sequence shares it."""
        gap = self.sequences.index(slot)
        if gap < self.num_running:
            self.num_running -= 1
            self._move(self.num_running, gap)
            gap = self.num_running
        else:
            del self.parked[slot.episode]
        self._move(len(self.sequences) - 1, gap)
        self.sequences.pop()
        self.release_prefix(slot.prefix)

    def release_prefix(self, prefix: PrefixSlot) -> None:
        prefix.ref_count -= 1
        if not prefix.ref_count:
            last = max(self.prefixes.values(), key=lambda other: other.index)
            del self.prefixes[prefix.key]
            if last is not prefix:
                self.pending_cache_ops.append(methodcaller("move_prefix", last.index, prefix.index, len(last)))
                last.index = prefix.index

    def running_shape(self) -> CacheShape:
        """Return the smallest part of the KV cache that covers the running sequences and their next tokens."""
        running = self.running
        return CacheShape(
            prefixes=max(slot.prefix.index for slot in running) + 1,
            prefix_tokens=max(1, *(len(slot.prefix) for slot in running)),
            sequences=len(running),
            sequence_tokens=max(slot.num_cached_tokens for slot in running) + 1,
            max_seqs_per_prefix=max(Counter(slot.prefix for slot in running).values()),
        )

    def decode_inputs(self, shape: CacheShape) -> Ids:
        """Return the fields of `kv_cache.DecodeInputs` end to end, so that they reach the device in one copy.

        Entries beyond the running sequences are padding. They write where nothing is cached, and nothing reads them.
        """
        fields = np.zeros((5, shape.sequences), dtype=np.int64)
        grid = np.zeros(shape.prefixes * shape.max_seqs_per_prefix, dtype=np.int64)
        num_placed: Counter[PrefixSlot] = Counter()
        for index, slot in enumerate(self.running):
            prefix = slot.prefix
            place = prefix.index * shape.max_seqs_per_prefix + num_placed[prefix]
            num_placed[prefix] += 1
            token = slot.sequence.last_token
            fields[:, index] = token, len(prefix), slot.num_cached_tokens, place, slot.position_offset
            grid[place] = index
        for index, slot in enumerate(self.sequences[self.num_running : shape.sequences], self.num_running):
            # In a parked slot, padding writes after the cached tokens, with position id 0.
            fields[:, index] = 0, 0, slot.num_cached_tokens, 0, -slot.num_cached_tokens
        return np.concatenate([fields.ravel(), grid, [self.num_running]])

    def _move(self, source: int, target: int) -> None:
        if source != target:
            slot = self.sequences[target] = self.sequences[source]
            self.pending_cache_ops.append(methodcaller("move_sequence", source, target, slot.num_cached_tokens))

    def _swap(self, first: int, second: int) -> None:
        if first != second:
            slots = self.sequences
            slots[first], slots[second] = slots[second], slots[first]
            tokens = max(slots[first].num_cached_tokens, slots[second].num_cached_tokens)
            self.pending_cache_ops.append(methodcaller("swap_sequences", first, second, tokens))
