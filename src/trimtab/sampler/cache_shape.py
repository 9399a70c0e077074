"""How large the sampler's cache is. The planner asks too, so this imports no torch."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Extent:
    """The size of a cache, or of the part that one decoding step reads."""

    prefixes: int
    prefix_tokens: int
    rows: int
    row_tokens: int
    seats: int
    """The most rows that share one prefix."""

    @property
    def tokens(self) -> int:
        return self.prefixes * self.prefix_tokens + self.rows * self.row_tokens


def capacity_for(wanted: Extent, smallest_group: int, most_rows: int, most_tokens: int | None) -> Extent:
    """As much of `wanted` as the limits allow, and one row at least."""
    for rows in range(min(most_rows, wanted.rows), 0, -1):
        # Room for stragglers of earlier groups beside the groups that fill the batch; failing that, for one.
        filling = -(-rows // smallest_group)
        for prefixes in (4 * filling, filling + 1):
            extent = replace(
                wanted, prefixes=min(wanted.prefixes, rows, prefixes), rows=rows, seats=min(rows, wanted.seats)
            )
            if extent.tokens <= (most_tokens or extent.tokens):
                return extent
    return extent


def grown(
    present: Extent, needed: Extent, wanted: Extent, most_rows: int, most_tokens: int | None, longest: int
) -> Extent:
    """At least `needed`. Each change copies the cache, so it takes `wanted` and more if the limits allow."""
    rows = min(most_rows, max(present.rows, power_of_two(wanted.rows)))
    longer = min(wanted.row_tokens * 3 // 2, max(longest, wanted.row_tokens))
    roomy = Extent(
        prefixes=min(rows, max(present.prefixes, power_of_two(wanted.prefixes))),
        prefix_tokens=max(present.prefix_tokens, wanted.prefix_tokens),
        rows=rows,
        row_tokens=present.row_tokens if wanted.row_tokens <= present.row_tokens else longer,
        seats=min(rows, max(present.seats, power_of_two(wanted.seats))),
    )
    if most_tokens is None or roomy.tokens <= most_tokens:
        return roomy
    spare = max(0, most_tokens - needed.tokens) // needed.rows
    return replace(needed, row_tokens=min(roomy.row_tokens, needed.row_tokens + spare))


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def padded_rows(row_tokens: int, most_rows: int, most_tokens: int | None) -> int:
    """On the slow path, where each row has its own copy of its prompt."""
    return most_rows if most_tokens is None else max(1, min(most_rows, most_tokens // row_tokens))
