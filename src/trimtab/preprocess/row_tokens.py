"""From a row to its tokens: a prompt for RL, and the samples that are learned from for SFT and DPO."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from trimtab.core.records import Row, Sample, Task
from trimtab.data.errors import RowError
from trimtab.data.messages import images_in, text_of
from trimtab.data.parsed_rows import ChatRow, Conversation, Document, ParsedRow, conversations_of
from trimtab.models.packing import common_prefix_length
from trimtab.recipe.data import DataConfig
from trimtab.tokenization.loss_masks import ConversationTokenizer
from trimtab.tokenization.plain_text import PlainTextTokenizer, exceeds_token_limit

if TYPE_CHECKING:
    from trimtab.tokenization.chat_tokenizer import ChatTokenizer

_MOST_TEMPLATE_VARIANTS = 64


@dataclass(frozen=True)
class Encoded:
    """A row's samples. A prompt for RL has none, only a length."""

    samples: list[Sample]
    shared: int = 0
    """The tokens of a prompt for RL, or of the prompt of a pair."""

    @property
    def size(self) -> tuple[int, int]:
        return self.shared, max((len(sample.ids) - self.shared for sample in self.samples), default=0)


class Encoder:
    """Tokenizes rows, and refuses those of which some part would not reach the model."""

    def __init__(self, tokenizer: "ChatTokenizer", data: DataConfig) -> None:
        self._tokenizer, self._train_on, self._is_strict = tokenizer, data.train_on, data.reader_version > 1
        self._transcripts: dict[str, ConversationTokenizer] = {}
        self.plain = PlainTextTokenizer(tokenizer)

    def encode(self, item: ParsedRow) -> Encoded:
        if isinstance(item, Task):
            return Encoded([], self._prompt_length(item))
        if isinstance(item, Document):
            ids = self.plain.document(item.text)
            return Encoded([Sample(ids, np.arange(len(ids)) > 0)])
        sides = [self._conversation(side) for side in item.sides]
        return Encoded(sides[0]) if len(sides) == 1 else _pair(*sides)

    def surely_exceeds(self, item: ParsedRow, limit: int) -> bool:
        """Whether a huge row has more than `limit` tokens, found without tokenizing all of it."""
        if isinstance(item, Document):
            return exceeds_token_limit(self._tokenizer.hf_tokenizer, [item.text], limit)
        sides = (_texts(side, whole=self._train_on == "all") for side in conversations_of(item))
        return any(exceeds_token_limit(self._tokenizer.hf_tokenizer, texts, limit) for texts in sides)

    def with_images(self, samples: list[Sample], item: ParsedRow) -> list[Sample]:
        if not isinstance(item, ChatRow):
            return samples
        sides = item.sides if len(item.sides) > 1 else item.sides * len(samples)
        return [
            replace(sample, images=self._tokenizer.images(sample.ids, images_in(side.messages)))
            for sample, side in zip(samples, sides, strict=True)
        ]

    def _prompt_length(self, task: Task) -> int:
        """An empty prompt is one that an environment will make."""
        if not task.prompt:
            return 1
        ids = self._tokenizer.encode_task(task)
        (side,) = conversations_of(task)
        if self._tokenizer.has_template and not self._is_formatted(side):
            self._transcripts_for(task.template_args).check_prompt(side.messages, side.tools)
        return len(ids)

    def _conversation(self, side: Conversation) -> list[Sample]:
        if self._tokenizer.has_template and not side.is_raw and not self._is_formatted(side):
            transcripts, messages = self._transcripts_for(side.template_args), side.messages
            if not self._is_strict and self._tokenizer.reasoning.field is None:  # Version 1 added no <think> tags.
                messages = [{key: m[key] for key in m if key != "reasoning_content"} for m in messages]
            if self._train_on == "all":
                return [transcripts.with_loss_on_all(messages, side.tools)]
            turns = side.answers[-1:] if self._train_on == "last" else side.answers
            return transcripts.with_loss_on_turns(messages, turns, side.tools, side.opening)
        if images_in(side.messages):
            self._tokenizer.require_vision()
        if not side.was_text:
            raise RowError(
                "the row has messages, a system prompt, images or tools, but no chat template is in use. "
                "Set chat.template."
            )
        sample = self.plain.prompt_and_completion(*(message["content"] for message in side.messages))
        return [Sample(sample.ids, np.arange(len(sample.ids)) > 0) if self._train_on == "all" else sample]

    def _is_formatted(self, side: Conversation) -> bool:
        """Whether the prompt is a text that is already in the model's chat format."""
        if side.text_prompt is None or not self._tokenizer.is_formatted(side.text_prompt):
            return False
        if self._is_strict and (not side.was_text or side.template_args):
            raise RowError(
                "the prompt is already in the model's chat format, so the row's system prompt, history, tools or "
                "template variables cannot be added. Write it as messages, or name those columns in data.ignore."
            )
        return side.was_text

    def _transcripts_for(self, template_args: Row) -> ConversationTokenizer:
        if (key := repr(template_args)) not in self._transcripts:
            if len(self._transcripts) >= _MOST_TEMPLATE_VARIANTS:
                self._transcripts.clear()
            self._transcripts[key] = ConversationTokenizer(
                self._tokenizer.for_row(template_args), is_strict=self._is_strict
            )
        return self._transcripts[key]


def _texts(side: Conversation, *, whole: bool) -> Iterator[str]:
    """The texts of a conversation's longest sequence. A template may show only one turn's reasoning at a time."""
    messages = side.messages if whole or not side.answers else side.messages[: side.answers[-1] + 1]
    longest_reasoning = ""
    for message in messages:
        text = text_of(message["content"])
        in_tags, _, text = text.rpartition("</think>") if message["role"] == "assistant" else ("", "", text)
        longest_reasoning = max(longest_reasoning, in_tags, message.get("reasoning_content", ""), key=len)
        yield text
        yield from (str(call["function"]["arguments"]) for call in message.get("tool_calls", ()))
    yield longest_reasoning
    yield from map(str, [*(side.tools or ()), *side.template_args.values()])


def _pair(chosen: list[Sample], rejected: list[Sample]) -> Encoded:
    if len(chosen) > 1 or len(rejected) > 1:
        raise RowError(
            "an answer has several turns, and the chat template rewrites earlier ones, so it is not one sequence. "
            "End both answers after their first turn."
        )
    samples = [chosen[0], rejected[0]]
    starts = [int(sample.loss_mask.argmax()) for sample in samples]
    # An answer's first token may swallow the end of the prompt. Then both are scored from there, or they would be
    # probabilities of different things.
    shared = min(starts)
    if common_prefix_length(samples[0].ids, samples[1].ids) < shared:
        raise RowError(
            "the chat template writes the prompt differently for the two answers. Set another chat.template."
        )
    for sample, start in zip(samples, starts, strict=True):
        sample.loss_mask[shared:start] = True
    return Encoded(samples, shared)
