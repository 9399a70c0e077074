"""Telling that a huge text has too many tokens, without the memory that tokenizing all of it would take."""

from collections.abc import Iterable
from typing import Any

# A tokenizer needs some hundred times a text's size in memory.
_BLOCK_CHARACTERS = 2**16
_TOKENS_ADDED_BY_A_CUT = 32


def surely_exceeds(tokenizer: Any, texts: Iterable[str], limit: int) -> bool:
    """Whether the texts together have more than `limit` tokens. False also if they are short enough to tokenize whole.

    They are counted a block at a time, and only until the limit is passed.
    """
    texts = list(texts)
    if sum(map(len, texts)) <= _BLOCK_CHARACTERS:
        return False
    count = 0
    for text in texts:
        for start in range(0, len(text), _BLOCK_CHARACTERS):
            block = text[start : start + _BLOCK_CHARACTERS]
            count += max(
                0, len(tokenizer.encode(block, add_special_tokens=False, verbose=False)) - _TOKENS_ADDED_BY_A_CUT
            )
            if count > limit:
                return True
    return False
