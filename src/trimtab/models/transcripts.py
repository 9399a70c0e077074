"""Conversations to token ids, with the loss on the assistant's turns.

Stock chat templates do not mark those turns. So each is found as the model meets it in use: it is what the template
writes after the prompt that asks for it, up to the first token that ends a completion.
"""

import logging
from collections.abc import Sequence
from os.path import commonprefix
from typing import TYPE_CHECKING, Any

import numpy as np

from trimtab.core.records import Ids, Message, Sample
from trimtab.data.messages import pictures_in, text_of
from trimtab.data.table import RowError

if TYPE_CHECKING:
    from trimtab.models.codec import Codec

log = logging.getLogger(__name__)

_OTHER_ANSWER = {"role": "assistant", "content": "\ufdd2"}
_NOTHING_TO_LEARN = (
    "the chat template leaves out the assistant's message, so no token would be learned. Set another chat.template."
)

Tools = list[Any] | None


class Transcripts:
    def __init__(self, codec: "Codec") -> None:
        self._codec = codec
        self._end_ids = list(codec.end_ids)
        self._warned: set[str] = set()

    def everything(self, messages: list[Message], tools: Tools) -> Sample:
        ids = self._codec.tokenise(self._render(messages, tools, ask=False), pictures := pictures_in(messages))
        if len(ids) < 2:
            raise RowError(_NOTHING_TO_LEARN)
        mask = np.arange(len(ids)) > 0
        return Sample(ids, mask & (ids != self._codec.seeing().token_id) if pictures else mask)

    def answers(self, messages: list[Message], turns: Sequence[int], tools: Tools) -> list[Sample]:
        """Turns share a sequence while its tokens extend theirs. If the template rewrites one, a new one starts."""
        samples: list[Sample] = []
        learned_until = 0
        for turn in turns:
            ids, start, end = self._last_turn(messages[: turn + 1], tools)
            mask = np.zeros(len(ids), dtype=np.bool_)
            if samples and shared_length(samples[-1].ids, ids) >= learned_until:
                mask[:learned_until] = samples.pop().loss_mask[:learned_until]
            mask[start:end], learned_until = True, end
            samples.append(Sample(ids, mask))
        return samples

    def _last_turn(self, messages: list[Message], tools: Tools) -> tuple[Ids, int, int]:
        """The conversation's tokens, and where its last turn starts and ends."""
        text = self._render(messages, tools, ask=False)
        other = self._render([*messages[:-1], _OTHER_ANSWER], tools, ask=False)
        if text == other:
            raise RowError(_NOTHING_TO_LEARN)
        before = self._text_before_answer(messages[:-1], tools, text, _shared_text(text, other))
        ids = self._codec.tokenise(text, pictures := pictures_in(messages))
        start = max(1, shared_length(ids, self._codec.tokenise(before, pictures)) if before else 0)
        self._warn_of_omissions(messages, text)
        if len(ends := np.flatnonzero(np.isin(ids[start:], self._end_ids))):
            return ids, start, start + int(ends[0]) + 1
        ids = np.concatenate([ids, self._opening_of_next_turn(messages, tools)])
        if start >= len(ids):
            raise RowError(_NOTHING_TO_LEARN)
        return ids, start, len(ids)

    def _text_before_answer(self, history: list[Message], tools: Tools, text: str, before_content: str) -> str:
        prompt = self._render(history, tools, ask=True)
        if text.startswith(prompt):
            return prompt
        # The template asks in one way and records in another: it opens a reasoning block, or moves the system prompt.
        agreed = _shared_text(prompt, before_content)
        past = _shared_text(prompt, self._render(history, tools, ask=False))
        return agreed if len(agreed) > len(past) else before_content

    def _opening_of_next_turn(self, messages: list[Message], tools: Tools) -> Ids:
        """Some templates close no turn: the model stops by writing the token that opens the user's."""
        longer = self._render([*messages[:-1], _OTHER_ANSWER, {"role": "user", "content": "?"}], tools, ask=False)
        after = longer.rpartition(_OTHER_ANSWER["content"])[2].lstrip()
        opening = self._codec.tokenise(after)[:1] if after else None
        if opening is not None and opening[0] in self._end_ids:
            return opening
        self._warn("The chat template puts no end token after an answer, so the model will not learn to stop.")
        return np.zeros(0, dtype=np.int64)

    def _warn_of_omissions(self, messages: list[Message], text: str) -> None:
        for message in (self._codec.messages(messages)[0], messages[-1]):
            words = (word for word in text_of(message["content"])[:200].split()[:-1] if word.isalpha())
            if not all(word in text for word in words):
                self._warn(
                    f"The chat template leaves out some of a row's {message['role']} message, so the model does not "
                    "see it. To keep it, set another chat.template."
                )

    def _render(self, messages: list[Message], tools: Tools, *, ask: bool) -> str:
        return self._codec.render(self._codec.messages(messages), ask=ask, tools=tools)

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning("%s", message)


def _shared_text(one: str, other: str) -> str:
    return commonprefix([one, other])  # noqa: RUF071 (these are not paths)


def shared_length(one: Ids, other: Ids) -> int:
    """How many tokens two sequences begin alike with."""
    size = min(len(one), len(other))
    differences = np.flatnonzero(one[:size] != other[:size])
    return int(differences[0]) if len(differences) else size
