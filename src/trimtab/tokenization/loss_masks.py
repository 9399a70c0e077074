"""Tokenizes conversations for SFT and DPO, with the loss on the assistant's turns.

Stock chat templates do not mark those turns. So each is found as the model meets it when it is served: it is what the
template writes after the generation prompt, up to the first token that ends a completion. A conversation of which
the template would leave something out is refused.
"""

import re
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

import numpy as np

from trimtab.core.reasoning_tags import THINK_CLOSE, THINK_OPEN
from trimtab.core.records import Ids, Message, Sample
from trimtab.data.errors import RowError
from trimtab.data.messages import images_in
from trimtab.models.packing import common_prefix_length
from trimtab.tokenization.chat_template import Tools, shared_prefix
from trimtab.tokenization.omissions import MarkedConversation, check_message_keys, structure_key
from trimtab.tokenization.special_tokens import END_OF_PREFILL

if TYPE_CHECKING:  # It imports torch.
    from trimtab.tokenization.chat_tokenizer import ChatTokenizer

# These are Unicode non-characters, which are set aside for a program's internal use.
_OTHER_ANSWER = {"role": "assistant", "content": "\ufdd2"}
_HIDDEN_THINK_CLOSE = "\ufdd4"
_MAX_CACHED_STRUCTURES = 512


class ConversationTokenizer:
    """Makes samples from conversations, and checks that the template drops no part of one, or of a prompt for RL.

    Without `is_strict`, nothing is checked, and the template's text is taken as it is.
    """

    def __init__(self, tokenizer: "ChatTokenizer", *, is_strict: bool = True) -> None:
        self._tokenizer = tokenizer
        self._is_strict = is_strict
        self._end_ids = list(tokenizer.end_ids)
        self._checked: dict[tuple[str, ...], bool] = {}
        """The structures that have passed the check, and whether each one needs `_render_as_served`."""

    def check_prompt(self, messages: list[Message], tools: Tools) -> None:
        """Raise `RowError` if the model would not see all of a prompt for RL."""
        if not self._is_strict:
            return
        check_message_keys(self._tokenizer.template, messages)
        if (key := ("prompt", structure_key(messages, tools))) not in self._checked:
            marked = MarkedConversation(self._tokenizer.messages(messages), tools)
            text = self._tokenizer.render_prompt(marked.messages, marked.tools)
            if missing := marked.first_missing(text, reasoning_from=len(marked.messages) - 1):
                raise missing.error()
            self._remember(key)

    def with_loss_on_all(self, messages: list[Message], tools: Tools) -> Sample:
        """Return the whole conversation, with the loss on every token but the first and those of images."""
        messages = self._tokenizer.messages(messages)
        image_files = images_in(messages)
        ids = self._tokenizer.tokenize(self._render(messages, tools), image_files)
        if len(ids) < 2:
            raise _nothing_to_learn()
        if self._is_strict:
            check_message_keys(self._tokenizer.template, messages)
            if (key := ("all", structure_key(messages, tools))) not in self._checked:
                marked = MarkedConversation(messages, tools)
                if missing := marked.first_missing(self._render(marked.messages, marked.tools), reasoning_from=0):
                    raise missing.error(context="with data.train_on: all, ")
                self._remember(key)
        mask = np.arange(len(ids)) > 0
        if image_files:
            mask &= ids != self._tokenizer.require_vision().token_id
        return Sample(ids, mask)

    def with_loss_on_turns(
        self, messages: list[Message], turns: Sequence[int], tools: Tools, prefill: tuple[int, int] | None = None
    ) -> list[Sample]:
        """Return samples with the loss on the messages whose indices are in `turns`.

        Turns share a sample, until the template rewrites an earlier one. `prefill` is a turn's index, and the number
        of its first characters that are given to the model and left out of the loss.
        """
        if self._is_strict:
            check_message_keys(self._tokenizer.template, messages)
        with_system = self._tokenizer.messages(messages)
        offset = len(with_system) - len(messages)
        samples: list[Sample] = []
        previous_end = 0
        for count, turn in enumerate(turns):
            prefilled = prefill[1] if prefill and prefill[0] == turn else 0
            earlier_turns = [earlier + offset for earlier in turns[:count]]
            up_to_turn = with_system[: turn + offset + 1]
            ids, start, end = self._tokenize_last_turn(up_to_turn, tools, earlier_turns, prefilled)
            mask = np.zeros(len(ids), dtype=np.bool_)
            if samples and common_prefix_length(samples[-1].ids, ids) >= previous_end:
                mask[:previous_end] = samples.pop().loss_mask[:previous_end]
            mask[start:end] = True
            previous_end = end
            samples.append(Sample(ids, mask))
        return samples

    def _tokenize_last_turn(
        self, messages: list[Message], tools: Tools, earlier_turns: Collection[int], prefilled: int
    ) -> tuple[Ids, int, int]:
        """Return the conversation's tokens, and where the loss on its last turn starts and ends."""
        render = self._render_finished
        text, prompt = render(messages, tools)
        if self._is_strict and self._needs_served_form(messages, tools, earlier_turns):
            render = self._render_as_served
            text, prompt = render(messages, tools)
        if prefilled:
            content = messages[-1]["content"]
            marked = messages[-1] | {"content": content[:prefilled] + END_OF_PREFILL + content[prefilled:]}
            prompt = render([*messages[:-1], marked], tools)[0].rpartition(END_OF_PREFILL)[0]
        image_files = images_in(messages)
        ids = self._tokenizer.tokenize(text, image_files)
        start = max(1, common_prefix_length(ids, self._tokenizer.tokenize(prompt, image_files)) if prompt else 0)
        if len(ends := np.flatnonzero(np.isin(ids[start:], self._end_ids))):
            end = start + int(ends[0])
            is_eos = ids[end] == self._tokenizer.hf_tokenizer.eos_token_id
            if is_eos and "tool_calls" in messages[-1] and self._tokenizer.end_of_call_ids:
                ids[end] = self._tokenizer.end_of_call_ids[0]  # Olmo 3's template ends any last turn with EOS.
            return ids, start, end + 1
        # Some templates close no turn. The model then stops by writing the token that opens the next one.
        opening = self._tokenizer.opening_token("tool" if "tool_calls" in messages[-1] else "user")
        if opening is None or opening not in self._end_ids:
            opening = self._tokenizer.end_of_text()
        ids = np.append(ids, opening)
        return ids, start, len(ids)

    def _needs_served_form(self, messages: list[Message], tools: Tools, earlier_turns: Collection[int]) -> bool:
        """Whether only `_render_as_served` shows the whole conversation. Raise `RowError` if that does not either."""
        if (key := ("answer", structure_key(messages, tools), repr(earlier_turns))) not in self._checked:
            marked = MarkedConversation(messages, tools)
            last = len(messages) - 1
            text = self._until_end_of_turn(*self._render_finished(marked.messages, marked.tools))
            if missing := marked.first_missing(text, reasoning_from=last, exempt=earlier_turns):
                text = self._until_end_of_turn(*self._render_as_served(marked.messages, marked.tools))
                if marked.first_missing(text, reasoning_from=last, exempt=earlier_turns):
                    raise missing.error()
            self._remember(key, needs_served_form=missing is not None)
        return self._checked[key]

    def _until_end_of_turn(self, text: str, prompt: str) -> str:
        """Cut off whatever the template writes after the turn's first end token, since that gets no loss."""
        ends = (text.find(end, len(prompt)) for end in self._tokenizer.end_texts())
        return text[: min((end for end in ends if end > len(prompt)), default=len(text))]

    def _render_finished(self, messages: list[Message], tools: Tools) -> tuple[str, str]:
        """Return the template's text of the conversation, and the part of it that comes before the last answer."""
        history = messages[:-1]
        text = self._render(messages, tools)
        other = self._render([*history, _OTHER_ANSWER], tools)
        if text == other:
            raise _nothing_to_learn()
        prompt = self._render(history, tools, add_generation_prompt=True)
        if text.startswith(prompt):
            return text, prompt
        if self._tokenizer.reasoning.is_channel and (turn := self._turn_in_channels(messages, tools, text, prompt)):
            return prompt + turn, prompt
        # The prompt is not a prefix of the finished text: it opens a reasoning block, or the system prompt has moved.
        before_content = shared_prefix(text, other)
        matching = shared_prefix(prompt, before_content)
        history_text = shared_prefix(prompt, self._render(history, tools))
        return text, matching if len(matching) > len(history_text) else before_content

    def _turn_in_channels(self, messages: list[Message], tools: Tools, text: str, prompt: str) -> str | None:
        """Return the last turn of `text` as it continues `prompt`, which has reasoning channels that `text` lacks.

        Gemma 4's prompt may end with an open or an empty channel. gpt-oss's has the reasoning before each tool call,
        which its template drops once there is a final answer.
        """
        reasoning = self._tokenizer.reasoning
        head = reasoning.before_opening(prompt.removesuffix(reasoning.markup.closing))
        if text.startswith(head):
            turn = text[len(head) :]
            return None if turn.startswith(reasoning.markup.opening) else reasoning.without_reasoning(prompt, turn)
        history = [
            {"role": message["role"], "content": "", "tool_calls": message["tool_calls"]}
            if "tool_calls" in message
            else message
            for message in messages[:-1]
        ]
        head = self._render(history, tools, add_generation_prompt=True)
        shows_only_calls = self._render([*history, messages[-1]], tools) == text
        return text[len(head) :] if shows_only_calls and text.startswith(head) else None

    def _render_as_served(self, messages: list[Message], tools: Tools) -> tuple[str, str]:
        """Return the prompt with which the model is served, followed by the last turn; and that prompt alone.

        This keeps what a template drops only from a finished conversation: DeepSeek-R1's drops the reasoning, and
        Mistral's the system prompt. Both texts are empty if the turn cannot follow the prompt.
        """
        *history, answer = messages
        if self._tokenizer.reasoning.field is None:
            answer = self._tokenizer.reasoning.for_template(answer)
            answer = answer | {"content": answer["content"].replace(THINK_CLOSE, _HIDDEN_THINK_CLOSE)}
        text = self._render([*history, answer], tools)
        header = shared_prefix(text, self._render([*history, _OTHER_ANSWER], tools))
        turn = text[len(header) :].replace(_HIDDEN_THINK_CLOSE, THINK_CLOSE)
        prompt = self._render(history, tools, add_generation_prompt=True)

        # A prompt that closes the reasoning block allows no reasoning, and one that opens it requires some.
        contradicts_prompt = prompt.rstrip().endswith(THINK_CLOSE if _HIDDEN_THINK_CLOSE in text else THINK_OPEN)
        if contradicts_prompt or _header_ending(prompt) != _header_ending(header):
            return "", ""
        space = " " if header.endswith(" ") and not prompt[-1].isspace() else ""
        return self._tokenizer.reasoning.continue_prompt(prompt, space + turn), prompt

    def _render(self, messages: list[Message], tools: Tools, *, add_generation_prompt: bool = False) -> str:
        if self._is_strict:
            messages = [self._tokenizer.reasoning.from_tags(message) for message in messages]
        return self._tokenizer.render(messages, tools, add_generation_prompt=add_generation_prompt)

    def _remember(self, key: tuple[str, ...], *, needs_served_form: bool = False) -> None:
        if len(self._checked) >= _MAX_CACHED_STRUCTURES:
            self._checked.clear()
        self._checked[key] = needs_served_form


def _header_ending(text: str) -> str:
    """Return the last few characters of a text, ignoring white space and `<think>` tags."""
    return re.sub(rf"\s|{THINK_OPEN}|{THINK_CLOSE}", "", text[-100:])[-8:]


def _nothing_to_learn() -> RowError:
    problem = "the chat template leaves out the assistant's message, so no token would be learned."
    return RowError(problem, remedy="Set another chat.template.")
