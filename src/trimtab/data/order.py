"""Shuffling that needs no memory, however many rows there are."""

from hashlib import blake2b


def shuffled(index: int, count: int, key: str) -> int:
    """Where a permutation of `range(count)`, fixed by `key`, sends `index`.

    A Feistel network over the next even power of two, walked until it lands in range (Black and Rogaway, 2002).
    """
    half = max(2, ((count - 1).bit_length() + 1) // 2)
    mask = (1 << half) - 1
    while True:
        left, right = index >> half, index & mask
        for turn in range(6):
            noise = blake2b(f"{key}/{turn}/{right}".encode(), digest_size=8).digest()
            left, right = right, left ^ (int.from_bytes(noise) & mask)
        index = left << half | right
        if index < count:
            return index


def row_at(cursor: int, count: int, seed: int) -> int:
    """The row that a run meets after `cursor` others. Each epoch is its own shuffle, and no row is left over."""
    epoch, place = divmod(cursor, count)
    return shuffled(place, count, f"{seed}/{epoch}")
