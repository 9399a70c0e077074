"""Text to token ids without a chat template: documents, and prompts with their completions."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from trimtab.core.records import Ids, Sample

if TYPE_CHECKING:
    from trimtab.tokenization.chat_tokenizer import ChatTokenizer


# A tokenizer needs some hundred times a text's size in memory, so a long text goes in blocks.
_BLOCK = 2**18
_UP_TO_A_WORDS_END = re.compile(r".*[^\W_](?=\s)", re.DOTALL)


class PlainText:
    def __init__(self, codec: "ChatTokenizer") -> None:
        self._codec = codec
        first = codec.tokenizer.encode("a")[:1]
        self.start: list[int] = first if first == [codec.tokenizer.bos_token_id] else []
        """BOS, if the tokenizer puts it before a text."""

    def document(self, text: str) -> Ids:
        """The whole text and EOS. A special token's text stays text, since source code may well mention one.

        A text that is already in the model's chat format keeps its special tokens.
        """
        if self._codec.is_formatted(text):
            return self._as_written(text)
        first, *later = _blocks(text)
        parts = chain(
            [self.start + self._codec.literal(first)],
            map(self._codec.continuation, later),
            [[self._codec.end_of_text()]],
        )
        return np.concatenate([self._codec.checked(part) for part in parts])

    def completed(self, prompt: str, completion: str) -> Sample:
        """The prompt's tokens are those that it will be served with, even where they could merge with what follows."""
        if self._codec.is_formatted(prompt):
            return self._completed_as_written(prompt, completion)
        asked = self._codec.encode_raw(prompt).tolist()
        answer = self._codec.raw_answer(
            prompt, completion.removesuffix(self._codec.decode([self._codec.end_of_text()]))
        )
        if (
            len(asked) > 1
            and asked[-1] == self._codec.end_of_text()
            and not prompt.endswith(self._codec.decode(asked[-1:]))
        ):
            del asked[-1]  # This tokenizer ends every text.
        ids = self._codec.checked([*asked, *answer, self._codec.end_of_text()])
        return Sample(ids, np.arange(len(ids)) >= len(asked))

    def _as_written(self, text: str) -> Ids:
        """A text in the model's chat format has its own start and end tokens."""
        codec = self._codec
        parts = [codec.checked(codec.as_written(block)) for block in _blocks(codec.markup.whole(text))]
        return np.concatenate([*parts, *([] if self._has_ended(text) else [[codec.end_of_answer()]])])

    def _completed_as_written(self, prompt: str, completion: str) -> Sample:
        codec = self._codec
        asked = codec.encode(prompt).tolist()
        completion = (
            completion.rstrip() if self._has_ended(completion) else completion + codec.decode([codec.end_of_answer()])
        )
        joined = codec.as_written(codec.markup.as_prompt(prompt) + completion)
        answer = joined[len(asked) :] if joined[: len(asked)] == asked else codec.as_written(completion)
        ids = codec.checked(asked + answer)
        return Sample(ids, np.arange(len(ids)) >= len(asked))

    def _has_ended(self, text: str) -> bool:
        ends = (self._codec.decode([token]) for token in self._codec.end_ids)
        return text[-200:].rstrip().endswith(tuple(filter(None, ends)))


def _blocks(text: str) -> Iterator[str]:
    """Cut between a word and the space after it, which no token spans."""
    start = 0
    while len(text) - start > _BLOCK:
        found = _UP_TO_A_WORDS_END.match(text, start, start + _BLOCK)
        end = found.end() if found else start + _BLOCK
        yield text[start:end]
        start = end
    yield text[start:]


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
