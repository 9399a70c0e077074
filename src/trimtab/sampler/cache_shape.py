"""The size of the built-in sampler's KV cache. The planner uses this too, so it imports no torch."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class CacheShape:
    """The size of a KV cache, or of the part that one decode step reads.

    The cache has `prefixes` slots for prompts, which a group's sequences share, and `sequences` slots for what follows.
    """

    prefixes: int
    prefix_tokens: int
    sequences: int
    sequence_tokens: int
    max_seqs_per_prefix: int

    @property
    def tokens(self) -> int:
        return self.prefixes * self.prefix_tokens + self.sequences * self.sequence_tokens

    def covers(self, other: "CacheShape") -> bool:
        return all(size >= getattr(other, name) for name, size in vars(self).items())


def initial_capacity(wanted: CacheShape, smallest_group: int, max_seqs: int, max_tokens: int | None) -> CacheShape:
    """Return as much of `wanted` as the limits allow, and at least room for one sequence."""
    for sequences in range(min(max_seqs, wanted.sequences), 0, -1):
        groups = -(-sequences // smallest_group)
        # Beside the groups that fill the batch, leave room for stragglers of earlier groups, or else for just one.
        for prefixes in (4 * groups, groups + 1):
            shape = replace(
                wanted,
                prefixes=min(wanted.prefixes, sequences, prefixes),
                sequences=sequences,
                max_seqs_per_prefix=min(sequences, wanted.max_seqs_per_prefix),
            )
            if not max_tokens or shape.tokens <= max_tokens:
                return shape
    return shape


def grow_capacity(
    current: CacheShape, needed: CacheShape, wanted: CacheShape, *, max_seqs: int, max_tokens: int | None, max_len: int
) -> CacheShape:
    """Return at least `needed`. Each resize copies the cache, so this takes `wanted` and more if the limits allow."""
    sequences = min(max_seqs, max(current.sequences, next_power_of_two(wanted.sequences)))
    sequence_tokens = current.sequence_tokens
    if wanted.sequence_tokens > sequence_tokens:
        sequence_tokens = min(wanted.sequence_tokens * 3 // 2, max(max_len, wanted.sequence_tokens))
    per_prefix = max(current.max_seqs_per_prefix, next_power_of_two(wanted.max_seqs_per_prefix))
    generous = CacheShape(
        prefixes=min(sequences, max(current.prefixes, next_power_of_two(wanted.prefixes))),
        prefix_tokens=max(current.prefix_tokens, wanted.prefix_tokens),
        sequences=sequences,
        sequence_tokens=sequence_tokens,
        max_seqs_per_prefix=min(sequences, per_prefix),
    )
    if max_tokens is None or generous.tokens <= max_tokens:
        return generous
    spare_tokens = max(0, max_tokens - needed.tokens) // needed.sequences
    return replace(needed, sequence_tokens=min(sequence_tokens, needed.sequence_tokens + spare_tokens))


def max_padded_batch_size(sequence_tokens: int, max_seqs: int, max_tokens: int | None) -> int:
    """Return the batch size of `HFEngine`, in which each sequence has its own copy of its prompt."""
    return max_seqs if max_tokens is None else max(1, min(max_seqs, max_tokens // sequence_tokens))


def next_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()
