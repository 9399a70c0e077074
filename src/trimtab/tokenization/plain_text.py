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


class PlainTextTokenizer:
    def __init__(self, tokenizer: "ChatTokenizer") -> None:
        self._tokenizer = tokenizer
        first = tokenizer.hf_tokenizer.encode("a")[:1]
        self.bos_ids: list[int] = first if first == [tokenizer.hf_tokenizer.bos_token_id] else []
        """BOS, if the tokenizer puts it before a text."""

    def document(self, text: str) -> Ids:
        """The whole text and EOS. A special token's text stays text, since source code may well mention one.

        A text that is already in the model's chat format keeps its special tokens.
        """
        if self._tokenizer.is_formatted(text):
            return self._as_written(text)
        first, *later = _blocks(text)
        parts = chain(
            [self.bos_ids + self._tokenizer.encode_literal(first)],
            map(self._tokenizer.continuation, later),
            [[self._tokenizer.end_of_text()]],
        )
        return np.concatenate([self._tokenizer.checked(part) for part in parts])

    def prompt_and_completion(self, prompt: str, completion: str) -> Sample:
        """The prompt's tokens are those that it will be served with, even where they could merge with what follows."""
        if self._tokenizer.is_formatted(prompt):
            return self._completed_as_written(prompt, completion)
        asked = self._tokenizer.encode_raw(prompt).tolist()
        answer = self._tokenizer.raw_answer(
            prompt, completion.removesuffix(self._tokenizer.decode([self._tokenizer.end_of_text()]))
        )
        if (
            len(asked) > 1
            and asked[-1] == self._tokenizer.end_of_text()
            and not prompt.endswith(self._tokenizer.decode(asked[-1:]))
        ):
            del asked[-1]  # This tokenizer ends every text.
        ids = self._tokenizer.checked([*asked, *answer, self._tokenizer.end_of_text()])
        return Sample(ids, np.arange(len(ids)) >= len(asked))

    def _as_written(self, text: str) -> Ids:
        """A text in the model's chat format has its own start and end tokens."""
        tokenizer = self._tokenizer
        parts = [tokenizer.checked(tokenizer.as_written(block)) for block in _blocks(tokenizer.markup.whole(text))]
        return np.concatenate([*parts, *([] if self._has_ended(text) else [[tokenizer.end_of_answer()]])])

    def _completed_as_written(self, prompt: str, completion: str) -> Sample:
        tokenizer = self._tokenizer
        asked = tokenizer.encode(prompt).tolist()
        completion = (
            completion.rstrip()
            if self._has_ended(completion)
            else completion + tokenizer.decode([tokenizer.end_of_answer()])
        )
        joined = tokenizer.as_written(tokenizer.markup.as_prompt(prompt) + completion)
        answer = joined[len(asked) :] if joined[: len(asked)] == asked else tokenizer.as_written(completion)
        ids = tokenizer.checked(asked + answer)
        return Sample(ids, np.arange(len(ids)) >= len(asked))

    def _has_ended(self, text: str) -> bool:
        ends = (self._tokenizer.decode([token]) for token in self._tokenizer.end_ids)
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


def exceeds_token_limit(tokenizer: Any, texts: Iterable[str], limit: int) -> bool:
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
