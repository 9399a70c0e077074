"""Tokenizes text that no chat template wraps: documents, and raw prompts with their completions.

A tokenizer needs a few hundred times a text's size in memory, so long texts are handled in blocks.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from trimtab.core.records import Ids, Sample

if TYPE_CHECKING:  # It imports torch.
    from trimtab.tokenization.chat_tokenizer import ChatTokenizer

_BLOCK = 2**18
_COUNTING_BLOCK = 2**16
_TOKENS_ADDED_BY_A_CUT = 32
_UP_TO_LAST_WORD_END = re.compile(r".*[^\W_](?=\s)", re.DOTALL)


class PlainTextTokenizer:
    """Makes the samples of SFT and DPO from plain text, or from text that is already in the model's chat format."""

    def __init__(self, tokenizer: "ChatTokenizer") -> None:
        self._tokenizer = tokenizer
        first = tokenizer.hf_tokenizer.encode("a")[:1]
        self.bos_ids: list[int] = first if first == [tokenizer.hf_tokenizer.bos_token_id] else []
        """BOS, if the tokenizer puts it before a text."""

    def document(self, text: str) -> Ids:
        """Return the tokens of the whole text, and EOS.

        A special token's text stays text, since source code may mention one, unless the text is in the chat format.
        """
        tokenizer = self._tokenizer
        parts: Iterable[list[int]]
        if tokenizer.is_formatted(text):
            end = [] if self._has_ended(text) else [[tokenizer.end_of_turn()]]
            parts = chain(map(tokenizer.encode_formatted, _split_blocks(tokenizer.markup.with_bos(text))), end)
        else:
            first, *later = _split_blocks(text)
            start = self.bos_ids + tokenizer.encode_literal(first)
            parts = chain([start], map(tokenizer.encode_continuation, later), [[tokenizer.end_of_text()]])
        return np.concatenate([tokenizer.to_array(part) for part in parts])

    def prompt_and_completion(self, prompt: str, completion: str) -> Sample:
        """Return a sample with the loss on the completion.

        The prompt gets the tokens that it will be served with, even where they could merge with what follows.
        """
        encode = self._encode_formatted if self._tokenizer.is_formatted(prompt) else self._encode_raw
        prompt_ids, completion_ids = encode(prompt, completion)
        ids = self._tokenizer.to_array(prompt_ids + completion_ids)
        return Sample(ids, np.arange(len(ids)) >= len(prompt_ids))

    def _encode_raw(self, prompt: str, completion: str) -> tuple[list[int], list[int]]:
        prompt_ids = self._tokenizer.encode_raw(prompt).tolist()
        eos = self._tokenizer.end_of_text()
        eos_text = self._tokenizer.decode([eos])
        if len(prompt_ids) > 1 and prompt_ids[-1] == eos and not prompt.endswith(eos_text):
            del prompt_ids[-1]  # This tokenizer appends EOS to every text.
        return prompt_ids, [*self._tokenizer.encode_raw_answer(prompt, completion.removesuffix(eos_text)), eos]

    def _encode_formatted(self, prompt: str, completion: str) -> tuple[list[int], list[int]]:
        tokenizer = self._tokenizer
        prompt_ids = tokenizer.encode(prompt).tolist()
        if self._has_ended(completion):
            completion = completion.rstrip()
        else:
            completion += tokenizer.decode([tokenizer.end_of_turn()])
        joined = tokenizer.encode_formatted(tokenizer.markup.as_prompt(prompt) + completion)
        if joined[: len(prompt_ids)] == prompt_ids:
            return prompt_ids, joined[len(prompt_ids) :]
        return prompt_ids, tokenizer.encode_formatted(completion)

    def _has_ended(self, text: str) -> bool:
        return text[-200:].rstrip().endswith(self._tokenizer.end_texts())


def exceeds_token_limit(hf_tokenizer: Any, texts: Iterable[str], limit: int) -> bool:
    """Whether huge texts certainly have more than `limit` tokens in all, counting only until the limit is passed.

    It returns False for texts that are short enough to tokenize whole.
    """
    texts = list(texts)
    if sum(map(len, texts)) <= _COUNTING_BLOCK:
        return False
    count = 0
    for text in texts:
        for start in range(0, len(text), _COUNTING_BLOCK):
            ids = hf_tokenizer.encode(text[start : start + _COUNTING_BLOCK], add_special_tokens=False, verbose=False)
            count += max(0, len(ids) - _TOKENS_ADDED_BY_A_CUT)
            if count > limit:
                return True
    return False


def _split_blocks(text: str) -> Iterator[str]:
    """Split a long text between a word and the space after it, which no token spans."""
    start = 0
    while len(text) - start > _BLOCK:
        match = _UP_TO_LAST_WORD_END.match(text, start, start + _BLOCK)
        end = match.end() if match else start + _BLOCK
        yield text[start:end]
        start = end
    yield text[start:]
