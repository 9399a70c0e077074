"""Text to token ids without a chat template: documents, and prompts with their completions."""

import re
from collections.abc import Iterator
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np

from trimtab.core.errors import InputError
from trimtab.core.records import Ids, Sample

if TYPE_CHECKING:
    from trimtab.models.codec import Codec

# A tokenizer needs some hundred times a text's size in memory, so a long text goes in blocks.
_BLOCK = 2**18
_UP_TO_A_WORDS_END = re.compile(r".*[^\W_](?=\s)", re.DOTALL)


class PlainText:
    def __init__(self, codec: "Codec") -> None:
        self._codec = codec
        first = codec.tokenizer.encode("a")[:1]
        self.start: list[int] = first if first == [codec.tokenizer.bos_token_id] else []
        """BOS, if the tokenizer puts it before a text."""

    def document(self, text: str) -> Ids:
        """The whole text and EOS. A special token's text stays text, since source code may well mention one."""
        first, *later = _blocks(text)
        parts = chain([self.start + self._codec.literal(first)], map(self._codec.continuation, later), [[self._end()]])
        return np.concatenate([self._codec.checked(part) for part in parts])

    def completed(self, prompt: str, completion: str) -> Sample:
        """The prompt's tokens are those that it will be served with, even where they could merge with what follows."""
        asked = self._codec.encode(prompt).tolist()
        completion = completion.removesuffix(self._codec.decode([self._end()]))
        head, joined = self._codec.literal(prompt), self._codec.literal(prompt + completion)
        answer = joined[len(head) :] if joined[: len(head)] == head else self._codec.continuation(completion)
        if len(asked) > 1 and asked[-1] == self._end() and not prompt.endswith(self._codec.decode(asked[-1:])):
            del asked[-1]  # This tokenizer ends every text.
        ids = self._codec.checked([*asked, *answer, self._end()])
        return Sample(ids, np.arange(len(ids)) >= len(asked))

    def _end(self) -> int:
        end = self._codec.tokenizer.eos_token_id
        if end is None and not self._codec.end_ids:
            raise InputError("model: it has no token that ends a text. Set eos_token in its tokenizer_config.json.")
        return min(self._codec.end_ids) if end is None else end


def _blocks(text: str) -> Iterator[str]:
    """Cut between a word and the space after it, which no token spans."""
    start = 0
    while len(text) - start > _BLOCK:
        found = _UP_TO_A_WORDS_END.match(text, start, start + _BLOCK)
        end = found.end() if found else start + _BLOCK
        yield text[start:end]
        start = end
    yield text[start:]
