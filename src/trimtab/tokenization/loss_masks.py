"""Conversations to token ids, with the loss on the assistant's turns.

Stock chat templates do not mark those turns. So each is found as the model meets it in use: it is what the template
writes after the prompt that asks for it, up to the first token that ends a completion. A conversation of which the
template would leave something out is refused.
"""

import re
from collections.abc import Collection, Sequence
from os.path import commonprefix
from typing import TYPE_CHECKING, Any

import numpy as np

from trimtab.core.records import Ids, Message, Sample
from trimtab.data.errors import RowError
from trimtab.data.messages import images_in
from trimtab.models.packing import common_prefix_length
from trimtab.tokenization.omissions import MarkedConversation, check_keys, structure_of
from trimtab.tokenization.reasoning import CLOSE, OPEN, continue_prompt

if TYPE_CHECKING:
    from trimtab.tokenization.chat_tokenizer import ChatTokenizer

# These are non-characters, which Unicode sets aside for a program's internal use.
_OTHER_ANSWER = {"role": "assistant", "content": "\ufdd2"}
_END_OF_OPENING, _HIDDEN_CLOSE = "\ufdd3", "\ufdd4"
_NOTHING_TO_LEARN = (
    "the chat template leaves out the assistant's message, so no token would be learned. Set another chat.template."
)
_MOST_STRUCTURES = 512

Tools = list[Any] | None


class ConversationTokenizer:
    """Tokenizes the conversations of SFT and DPO, and checks that no part of one, or of a prompt for RL, is lost."""

    def __init__(self, tokenizer: "ChatTokenizer", *, is_strict: bool = True) -> None:
        """Without `is_strict`, the template's text is taken as it is, whatever it lacks."""
        self._tokenizer, self._is_strict = tokenizer, is_strict
        self._end_ids = list(tokenizer.end_ids)
        self._is_spliced: dict[tuple[str, ...], bool] = {}
        """For each structure that has been found whole: whether its last turn has to be appended to its prompt."""

    def check_prompt(self, messages: list[Message], tools: Tools) -> None:
        """Refuse a prompt for RL that the model would not see whole."""
        if self._is_strict:
            check_keys(self._tokenizer, messages)
            if (key := ("prompt", structure_of(messages, tools))) not in self._is_spliced:
                marked = MarkedConversation(self._tokenizer.messages(messages), tools)
                text = self._tokenizer.render_prompt(marked.messages, marked.tools)
                if missing := marked.first_missing(text, reasoning_from=len(marked.messages) - 1):
                    raise missing.refusal()
                self._remember(key, is_spliced=False)

    def with_loss_on_all(self, messages: list[Message], tools: Tools) -> Sample:
        """Return the whole conversation, with the loss on every token."""
        messages = self._tokenizer.messages(messages)
        ids = self._tokenizer.tokenize(
            self._render(messages, tools, add_generation_prompt=False), images := images_in(messages)
        )
        if len(ids) < 2:
            raise RowError(_NOTHING_TO_LEARN)
        if self._is_strict:
            check_keys(self._tokenizer, messages)
            if (key := ("all", structure_of(messages, tools))) not in self._is_spliced:
                marked = MarkedConversation(messages, tools)
                text = self._render(marked.messages, marked.tools, add_generation_prompt=False)
                if missing := marked.first_missing(text, reasoning_from=0):
                    raise RowError(f"with data.train_on: all, {missing.refusal()}")
                self._remember(key, is_spliced=False)
        mask = np.arange(len(ids)) > 0
        return Sample(ids, mask & (ids != self._tokenizer.require_vision().token_id) if images else mask)

    def with_loss_on_turns(
        self, messages: list[Message], turns: Sequence[int], tools: Tools, opening: tuple[int, int] | None = None
    ) -> list[Sample]:
        """Turns share a sequence while its tokens extend theirs. If the template rewrites one, a new one starts.

        `opening` names a turn, and how many of its first characters are given to the model and not learned.
        """
        if self._is_strict:
            check_keys(self._tokenizer, messages)
        whole = self._tokenizer.messages(messages)
        added = len(whole) - len(messages)
        samples: list[Sample] = []
        learned_until = 0
        for count, turn in enumerate(turns):
            given = opening[1] if opening and opening[0] == turn else 0
            earlier_turns = [earlier + added for earlier in turns[:count]]
            ids, start, end = self._last_turn(whole[: turn + added + 1], tools, earlier_turns, given)
            mask = np.zeros(len(ids), dtype=np.bool_)
            if samples and common_prefix_length(samples[-1].ids, ids) >= learned_until:
                mask[:learned_until] = samples.pop().loss_mask[:learned_until]
            mask[start:end], learned_until = True, end
            samples.append(Sample(ids, mask))
        return samples

    def _last_turn(
        self, messages: list[Message], tools: Tools, earlier_turns: Collection[int], given: int
    ) -> tuple[Ids, int, int]:
        """The conversation's tokens, and where the learned part of its last turn starts and ends."""
        text, before = self._as_recorded(messages, tools)
        render = self._as_recorded
        if self._is_strict and self._needs_splicing(messages, tools, earlier_turns):
            render = self._as_served
            text, before = render(messages, tools)
        if given:
            content = messages[-1]["content"]
            divided = messages[-1] | {"content": content[:given] + _END_OF_OPENING + content[given:]}
            before = render([*messages[:-1], divided], tools)[0].rpartition(_END_OF_OPENING)[0]
        ids = self._tokenizer.tokenize(text, images := images_in(messages))
        start = max(1, common_prefix_length(ids, self._tokenizer.tokenize(before, images)) if before else 0)
        if len(ends := np.flatnonzero(np.isin(ids[start:], self._end_ids))):
            return ids, start, start + int(ends[0]) + 1
        ids = np.append(ids, self._end_of_open_turn(messages[-1]))
        return ids, start, len(ids)

    def _needs_splicing(self, messages: list[Message], tools: Tools, earlier_turns: Collection[int]) -> bool:
        """Whether only `_as_served` shows the whole conversation. If that does not either, it is refused."""
        if (key := ("answer", structure_of(messages, tools), repr(earlier_turns))) not in self._is_spliced:
            marked = MarkedConversation(messages, tools)
            last = len(messages) - 1
            text = self._until_end_of_turn(*self._as_recorded(marked.messages, marked.tools))
            if missing := marked.first_missing(text, reasoning_from=last, exempt=earlier_turns):
                text = self._until_end_of_turn(*self._as_served(marked.messages, marked.tools))
                if marked.first_missing(text, reasoning_from=last, exempt=earlier_turns):
                    raise missing.refusal()
            self._remember(key, is_spliced=missing is not None)
        return self._is_spliced[key]

    def _until_end_of_turn(self, text: str, before: str) -> str:
        """Whatever a template writes after the turn's first end token is not learned."""
        places = (text.find(self._tokenizer.decode([token]), len(before)) for token in self._end_ids)
        return text[: min((place for place in places if place > len(before)), default=len(text))]

    def _as_recorded(self, messages: list[Message], tools: Tools) -> tuple[str, str]:
        """The template's text of the conversation, and the part of it that comes before the last turn's answer."""
        history = messages[:-1]
        text = self._render(messages, tools, add_generation_prompt=False)
        other = self._render([*history, _OTHER_ANSWER], tools, add_generation_prompt=False)
        if text == other:
            raise RowError(_NOTHING_TO_LEARN)
        prompt = self._render(history, tools, add_generation_prompt=True)
        if text.startswith(prompt):
            return text, prompt
        # The template asks in one way and records in another: it opens a reasoning block, or moves the system prompt.
        before_content = _shared_text(text, other)
        agreed = _shared_text(prompt, before_content)
        past = _shared_text(prompt, self._render(history, tools, add_generation_prompt=False))
        return text, agreed if len(agreed) > len(past) else before_content

    def _as_served(self, messages: list[Message], tools: Tools) -> tuple[str, str]:
        """The prompt with which the model is served, followed by the last turn; and that prompt.

        This keeps what a template drops only from a finished conversation: DeepSeek-R1's drops the reasoning, and
        Mistral's the system prompt. Both texts are empty if the turn does not fit onto the prompt.
        """
        history, answer = messages[:-1], messages[-1]
        if self._tokenizer.reasoning.field is None:
            answer = self._tokenizer.reasoning.for_template(answer)
            answer = answer | {"content": answer["content"].replace(CLOSE, _HIDDEN_CLOSE)}
        text = self._render([*history, answer], tools, add_generation_prompt=False)
        header = _shared_text(text, self._render([*history, _OTHER_ANSWER], tools, add_generation_prompt=False))
        written = text[len(header) :].replace(_HIDDEN_CLOSE, CLOSE)
        prompt = self._render(history, tools, add_generation_prompt=True)

        has_reasoning = _HIDDEN_CLOSE in text
        is_closed, is_open = prompt.rstrip().endswith(CLOSE), prompt.rstrip().endswith(OPEN)
        same_header = _without_think_tags(prompt)[-8:] == _without_think_tags(header)[-8:]
        if not same_header or (is_closed and has_reasoning) or (is_open and not has_reasoning):
            return "", ""
        space = " " if header.endswith(" ") and not prompt[-1].isspace() else ""
        return continue_prompt(prompt, space + written), prompt

    def _end_of_open_turn(self, answer: Message) -> int:
        """Some templates close no turn: the model stops by writing the token that opens the next one."""
        role = "tool" if "tool_calls" in answer else "user"
        opening = self._tokenizer.opening_token(role)
        return opening if opening is not None and opening in self._end_ids else self._tokenizer.end_of_text()

    def _render(self, messages: list[Message], tools: Tools, *, add_generation_prompt: bool) -> str:
        if self._is_strict:
            messages = [self._tokenizer.reasoning.from_tags(message) for message in messages]
        return self._tokenizer.render(messages, add_generation_prompt=add_generation_prompt, tools=tools)

    def _remember(self, key: tuple[str, ...], *, is_spliced: bool) -> None:
        if len(self._is_spliced) >= _MOST_STRUCTURES:
            self._is_spliced.clear()
        self._is_spliced[key] = is_spliced


def _without_think_tags(text: str) -> str:
    """The end of a text, without white space and `<think>` tags."""
    return re.sub(rf"\s|{OPEN}|{CLOSE}", "", text[-100:])


def _shared_text(one: str, other: str) -> str:
    return commonprefix([one, other])  # noqa: RUF071 (these are not paths)
