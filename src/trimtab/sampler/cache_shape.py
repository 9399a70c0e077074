"""How large the sampler's cache is. The planner asks too, so this imports no torch."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class CacheShape:
    """The size of a cache, or of the part that one decoding step reads."""

    prefixes: int
    prefix_tokens: int
    sequences: int
    sequence_tokens: int
    max_seqs_per_prefix: int
    """The most rows that share one prefix."""

    @property
    def tokens(self) -> int:
        return self.prefixes * self.prefix_tokens + self.sequences * self.sequence_tokens


def initial_capacity(wanted: CacheShape, smallest_group: int, most_rows: int, most_tokens: int | None) -> CacheShape:
    """As much of `wanted` as the limits allow, and one row at least."""
    for rows in range(min(most_rows, wanted.sequences), 0, -1):
        # Room for stragglers of earlier groups beside the groups that fill the batch; failing that, for one.
        filling = -(-rows // smallest_group)
        for prefixes in (4 * filling, filling + 1):
            extent = replace(
                wanted,
                prefixes=min(wanted.prefixes, rows, prefixes),
                sequences=rows,
                max_seqs_per_prefix=min(rows, wanted.max_seqs_per_prefix),
            )
            if extent.tokens <= (most_tokens or extent.tokens):
                return extent
    return extent


def grown(
    present: CacheShape, needed: CacheShape, wanted: CacheShape, most_rows: int, most_tokens: int | None, longest: int
) -> CacheShape:
    """At least `needed`. Each change copies the cache, so it takes `wanted` and more if the limits allow."""
    rows = min(most_rows, max(present.sequences, power_of_two(wanted.sequences)))
    longer = min(wanted.sequence_tokens * 3 // 2, max(longest, wanted.sequence_tokens))
    roomy = CacheShape(
        prefixes=min(rows, max(present.prefixes, power_of_two(wanted.prefixes))),
        prefix_tokens=max(present.prefix_tokens, wanted.prefix_tokens),
        sequences=rows,
        sequence_tokens=present.sequence_tokens if wanted.sequence_tokens <= present.sequence_tokens else longer,
        max_seqs_per_prefix=min(rows, max(present.max_seqs_per_prefix, power_of_two(wanted.max_seqs_per_prefix))),
    )
    if most_tokens is None or roomy.tokens <= most_tokens:
        return roomy
    spare = max(0, most_tokens - needed.tokens) // needed.sequences
    return replace(needed, sequence_tokens=min(roomy.sequence_tokens, needed.sequence_tokens + spare))


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def max_padded_batch_size(sequence_tokens: int, most_rows: int, most_tokens: int | None) -> int:
    """On the slow path, where each row has its own copy of its prompt."""
    return most_rows if most_tokens is None else max(1, min(most_rows, most_tokens // sequence_tokens))
