"""Tokenizes a parsed row: its prompt for RL, and its samples with their loss masks for SFT and DPO."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from trimtab.core.records import Sample, Task
from trimtab.data.errors import RowError
from trimtab.data.messages import images_in, text_of
from trimtab.data.parsed_rows import ChatRow, Conversation, Document, ParsedRow, conversations_of
from trimtab.models.packing import common_prefix_length
from trimtab.recipe.data import DataConfig
from trimtab.tokenization.loss_masks import ConversationTokenizer
from trimtab.tokenization.plain_text import PlainTextTokenizer, exceeds_token_limit

if TYPE_CHECKING:
    from trimtab.tokenization.chat_tokenizer import ChatTokenizer

_MAX_TEMPLATE_VARIANTS = 64


@dataclass(frozen=True)
class TokenizedRow:
    """A row's samples. A prompt for RL has none, only a length."""

    samples: list[Sample]
    prompt_tokens: int = 0
    """The length of a prompt for RL, or of the prompt that a pair shares."""

    @property
    def length(self) -> tuple[int, int]:
        """The tokens of the prompt and of the longest rest."""
        return self.prompt_tokens, max((len(sample.ids) - self.prompt_tokens for sample in self.samples), default=0)


class RowTokenizer:
    """Tokenizes rows, and refuses any row of which some part would not reach the model."""

    def __init__(self, tokenizer: "ChatTokenizer", data: DataConfig) -> None:
        self._tokenizer, self._train_on = tokenizer, data.train_on
        self._is_strict = data.reader_version > 1
        self._by_template_args: dict[str, ConversationTokenizer] = {}
        self.plain_text = PlainTextTokenizer(tokenizer)

    def tokenize(self, row: ParsedRow) -> TokenizedRow:
        if isinstance(row, Task):
            return TokenizedRow([], self._prompt_length(row))
        if isinstance(row, Document):
            ids = self.plain_text.document(row.text)
            return TokenizedRow([Sample(ids, np.arange(len(ids)) > 0)])
        samples = [self._tokenize_conversation(chat) for chat in row.conversations]
        return TokenizedRow(samples[0]) if len(samples) == 1 else _align_pair(*samples)

    def surely_exceeds(self, row: ParsedRow, limit: int) -> bool:
        """Whether a huge row has more than `limit` tokens, found without tokenizing all of it."""
        if isinstance(row, Document):
            return exceeds_token_limit(self._tokenizer.hf_tokenizer, [row.text], limit)
        all_texts = (_texts_of_longest_sample(chat, self._train_on == "all") for chat in conversations_of(row))
        return any(exceeds_token_limit(self._tokenizer.hf_tokenizer, texts, limit) for texts in all_texts)

    def with_images(self, samples: list[Sample], row: ParsedRow) -> list[Sample]:
        """Return a row's samples with their images attached."""
        if not isinstance(row, ChatRow):
            return samples
        chats = row.conversations if len(row.conversations) > 1 else row.conversations * len(samples)
        return [
            replace(sample, images=self._tokenizer.images(sample.ids, images_in(chat.messages)))
            for sample, chat in zip(samples, chats, strict=True)
        ]

    def _prompt_length(self, task: Task) -> int:
        if not task.prompt:  # An environment will make the prompt.
            return 1
        ids = self._tokenizer.encode_task(task)
        (chat,) = conversations_of(task)
        if self._tokenizer.has_template and not self._is_formatted(chat):
            self._tokenizer_for(chat).check_prompt(chat.messages, chat.tools)
        return len(ids)

    def _tokenize_conversation(self, chat: Conversation) -> list[Sample]:
        if self._tokenizer.has_template and not chat.is_raw and not self._is_formatted(chat):
            tokenizer, messages = self._tokenizer_for(chat), chat.messages
            if not self._is_strict and self._tokenizer.reasoning.field is None:  # Version 1 added no <think> tags.
                messages = [{key: m[key] for key in m if key != "reasoning_content"} for m in messages]
            if self._train_on == "all":
                return [tokenizer.with_loss_on_all(messages, chat.tools)]
            turns = chat.answer_turns[-1:] if self._train_on == "last" else chat.answer_turns
            return tokenizer.with_loss_on_turns(messages, turns, chat.tools, chat.assistant_prefix)
        if images_in(chat.messages):
            self._tokenizer.require_vision()
        if not chat.is_text_only:
            problem = "the row has messages, a system prompt, images or tools, but no chat template is in use."
            raise RowError(problem, remedy="Set chat.template.")
        sample = self.plain_text.prompt_and_completion(*(message["content"] for message in chat.messages))
        return [Sample(sample.ids, np.arange(len(sample.ids)) > 0) if self._train_on == "all" else sample]

    def _is_formatted(self, chat: Conversation) -> bool:
        """Whether the prompt is a text that is already in the model's chat format."""
        if chat.text_prompt is None or not self._tokenizer.is_formatted(chat.text_prompt):
            return False
        if self._is_strict and (not chat.is_text_only or chat.template_args):
            raise RowError(
                "the prompt is already in the model's chat format, so the row's system prompt, history, tools or "
                "template variables cannot be added.",
                remedy="Write it as messages, or name those columns in data.ignore.",
            )
        return chat.is_text_only

    def _tokenizer_for(self, chat: Conversation) -> ConversationTokenizer:
        """Return the tokenizer for a conversation's template variables. Those are not hashable, hence the repr."""
        if (key := repr(chat.template_args)) not in self._by_template_args:
            if len(self._by_template_args) >= _MAX_TEMPLATE_VARIANTS:
                self._by_template_args.clear()
            tokenizer = self._tokenizer.for_row(chat.template_args)
            self._by_template_args[key] = ConversationTokenizer(tokenizer, is_strict=self._is_strict)
        return self._by_template_args[key]


def _texts_of_longest_sample(chat: Conversation, trains_on_all: bool) -> Iterator[str]:
    """Yield the texts that are surely in a conversation's longest sample. A template may show only one reasoning."""
    messages = chat.messages if trains_on_all or not chat.answer_turns else chat.messages[: chat.answer_turns[-1] + 1]
    longest_reasoning = ""
    for message in messages:
        tagged_reasoning, text = "", text_of(message["content"])
        if message["role"] == "assistant":
            tagged_reasoning, _, text = text.rpartition("</think>")
        longest_reasoning = max(longest_reasoning, tagged_reasoning, message.get("reasoning_content", ""), key=len)
        yield text
        yield from (str(call["function"]["arguments"]) for call in message.get("tool_calls", ()))
    yield longest_reasoning
    yield from map(str, [*(chat.tools or ()), *chat.template_args.values()])


def _align_pair(chosen: list[Sample], rejected: list[Sample]) -> TokenizedRow:
    """Make the loss masks of a pair start at the same token, so that both answers are scored given the same prompt."""
    if len(chosen) > 1 or len(rejected) > 1:
        problem = "an answer has several turns, and the chat template rewrites earlier ones, so it is not one sequence."
        raise RowError(problem, remedy="End both answers after their first turn.")
    samples = [chosen[0], rejected[0]]
    starts = [int(sample.loss_mask.argmax()) for sample in samples]
    prompt_tokens = min(starts)  # They differ if an answer's first token merges with the end of the prompt.
    if common_prefix_length(samples[0].ids, samples[1].ids) < prompt_tokens:
        problem = "the chat template writes the prompt differently for the two answers."
        raise RowError(problem, remedy="Set another chat.template.")
    for sample, start in zip(samples, starts, strict=True):
        sample.loss_mask[prompt_tokens:start] = True
    return TokenizedRow(samples, prompt_tokens)
