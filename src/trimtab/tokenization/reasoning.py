"""Gives a chat template an assistant's reasoning where it expects it, and finds the reasoning in a completion."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from trimtab.core.reasoning_tags import THINK_CLOSE, THINK_OPEN, from_gemma_channel, from_harmony
from trimtab.core.records import Message
from trimtab.data.messages import text_of
from trimtab.tokenization.chat_template import ANSWER_TEXT, PROBE_ANSWER, PROBE_QUESTION, ChatTemplate

_FIELDS = ("reasoning_content", "thinking", "reasoning")
_REASONING_TEXT = "probe_reasoning"


@dataclass(frozen=True)
class ReasoningMarkup:
    """What a model writes around its reasoning."""

    opening: str
    closing: str
    block: str
    """How the model opens and closes its reasoning, with `{}` in place of the text."""
    to_think_tags: Callable[[str], str] | None = None
    """For a channel, it converts a completion. Tags need no conversion."""
    channel_tokens: tuple[str, ...] = ()
    """The special tokens that `to_think_tags` reads."""


_THINK_TAGS = ReasoningMarkup(THINK_OPEN, THINK_CLOSE, "<think>\n{}\n</think>\n\n")
_OTHER_MARKUP = (
    ReasoningMarkup(
        "<|channel|>analysis<|message|>",
        "<|end|>",
        "<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
        from_harmony,
        ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"),
    ),
    ReasoningMarkup(
        "<|channel>thought",
        "<channel|>",
        "<|channel>thought\n{}<channel|>",
        from_gemma_channel,
        ("<|channel>", "<channel|>"),
    ),
    ReasoningMarkup("[THINK]", "[/THINK]", "[THINK]{}[/THINK]"),
)


class ReasoningFormat:
    """The way in which one chat template takes reasoning. Version 1 of the chat formats knew only `<think>` tags."""

    def __init__(self, template: ChatTemplate, format_version: int) -> None:
        self._template = template
        self._format_version = format_version
        source = (template.source or "") if format_version > 1 else ""
        self.markup = next((m for m in _OTHER_MARKUP if _is_written_by(m, source)), _THINK_TAGS)
        self.is_channel = self.markup.to_think_tags is not None
        self._tags = _THINK_TAGS if self.is_channel else self.markup
        """The tags in a message's content, and in the text that `readable` returns."""
        self.opening_tag = self._tags.opening
        self.tag_pairs = {tags.opening: tags.closing for tags in (self._tags, _THINK_TAGS)}
        """The closing tag of each opening tag that a readable text may have."""

    @cached_property
    def field(self) -> str | None:
        """The key of a message from which the template takes reasoning, if it has one."""
        mentioned = [name for name in _FIELDS if self._template.reads_key(name)]
        if shown := [name for name in mentioned if _REASONING_TEXT in self._probe({name: _REASONING_TEXT})]:
            return shown[0]
        # Some templates show their field only beside a tool call, or only when thinking is enabled.
        return "reasoning_content" if "reasoning_content" in mentioned else None

    @cached_property
    def separator(self) -> str:
        """What the template writes between the reasoning in its field and the answer."""
        text = self._probe({self.field: _REASONING_TEXT}) if self.field else ""
        return text.partition(_REASONING_TEXT)[2].partition(ANSWER_TEXT)[0]

    # From messages to the template.

    def for_template(self, message: Message) -> Message:
        """Move an answer's reasoning to where the template looks for it."""
        message = self.from_completion(message)
        if "reasoning_content" not in message or self.field == "reasoning_content":
            return message
        message = dict(message)
        reasoning = message.pop("reasoning_content")
        if self.field:
            return message | {self.field: reasoning}
        if self.is_channel:  # The first template of Gemma 4 has no field, and removes a channel from the content.
            return message
        return message | {"content": self._tags.block.format(reasoning.strip()) + message["content"]}

    def from_tags(self, message: Message) -> Message:
        """Move a row's leading `<think>` block to `reasoning_content`, unless the template takes it as it is."""
        if not _is_unsplit_answer(message) or not (self.field or self._tags is not _THINK_TAGS):
            return message
        content = message["content"]
        is_leading_block = content.count(THINK_CLOSE) == 1 and content.lstrip().startswith(THINK_OPEN)
        return _split_reasoning(message) if is_leading_block else message

    def from_completion(self, message: Message) -> Message:
        """Mend an answer whose content is a completion's text, if the template would misread the reasoning in it."""
        if not _is_unsplit_answer(message):
            return message
        content = message["content"]
        if self.is_channel:
            has_reasoning = THINK_CLOSE in content or content.lstrip().startswith(THINK_OPEN)
            return _split_reasoning(message) if has_reasoning else message
        if not _lacks_opening_tag(message) or not self._opening_to_restore:
            return message
        return _split_reasoning(message) if self.field else message | {"content": self._opening_to_restore + content}

    @cached_property
    def _opening_to_restore(self) -> str:
        """The `<think>` that ends the generation prompt, if the template does not write it before a past completion."""
        prompt = self._template.probe([PROBE_QUESTION], add_generation_prompt=True)
        answered = self._probe({"content": f"{_REASONING_TEXT}{THINK_CLOSE}{ANSWER_TEXT}"})
        before, is_shown, _ = answered.partition(_REASONING_TEXT)
        if not is_shown or self.is_opened_by(before) or not self.is_opened_by(prompt):
            return ""
        return prompt[len(self.before_opening(prompt)) :]

    def _probe(self, fields: Message) -> str:
        return self._template.probe([PROBE_QUESTION, PROBE_ANSWER | fields], add_generation_prompt=False)

    # Prompts.

    def is_opened_by(self, prompt: str) -> bool:
        """Whether a rendered prompt ends by opening the reasoning. Version 1 of the chat formats did not ask."""
        return self._format_version > 1 and prompt.rstrip().endswith(self.markup.opening)

    def is_unfinished(self, message: Message) -> bool:
        """Whether a message is the start of an answer that stops in the middle of its reasoning."""
        text = text_of(message["content"]) if message["role"] == "assistant" and "tool_calls" not in message else ""
        return THINK_OPEN in text and THINK_CLOSE not in text

    def before_opening(self, prompt: str) -> str:
        """Return a rendered prompt without the opening of the reasoning at its end."""
        return prompt.rstrip().removesuffix(self.markup.opening) if self.is_opened_by(prompt) else prompt

    def continue_prompt(self, prompt: str, answer: str) -> str:
        """Append an answer to a rendered prompt. If both open the reasoning, it is opened once."""
        opening = re.match(rf"\s*{THINK_OPEN}\n?", answer)
        if opening and prompt.rstrip().endswith(self.markup.opening):
            return prompt + answer[opening.end() :]
        if opening and self.markup is not _THINK_TAGS:
            return prompt + self.markup.block.partition("{}")[0] + answer[opening.end() :]
        return prompt + answer

    def without_reasoning(self, prompt: str, turn: str) -> str:
        """Adapt the start of a turn that has no reasoning to this prompt, which may or may not have opened one."""
        if self._format_version == 1:
            return turn
        before, closing, after = turn.partition(self.markup.closing)
        if self.is_opened_by(prompt):
            if closing and not before.strip():
                return turn
            ending = self.separator if self.markup.closing in self.separator else self.markup.block.partition("{}")[2]
            return ending + (after.lstrip() if closing else turn)
        is_closed_twice = closing and (not before.strip() or prompt.rstrip().endswith(closing))
        return after.lstrip() if is_closed_twice else turn

    # Completions.

    def readable(self, completion: str) -> str:
        """Return a completion that was decoded with its special tokens, with any reasoning channel in tags."""
        return self.markup.to_think_tags(completion) if self.markup.to_think_tags else completion

    def split(self, text: str, *, is_opened: bool) -> tuple[str, str | None]:
        """Split a readable text after its reasoning's closing tag. If the reasoning never ends, the rest is None."""
        if self._format_version == 1:
            reasoning, closing, rest = text.rpartition(THINK_CLOSE)
            return reasoning + closing, rest if closing or not text.lstrip().startswith(THINK_OPEN) else None
        end = 0
        for tags in dict.fromkeys((self._tags, _THINK_TAGS)):
            while is_opened or text[end:].lstrip().startswith(tags.opening):
                if (closing_at := text.find(tags.closing, end)) < 0:
                    return text, None
                end, is_opened = closing_at + len(tags.closing), False
        return text[:end], text[end:]

    def text_inside(self, reasoning: str) -> str:
        """Return the first part of `split`'s result without its tags and outer white space."""
        return _join_blocks(reasoning).strip().removeprefix(self._tags.opening).removesuffix(self._tags.closing).strip()


def _join_blocks(text: str) -> str:
    """gpt-oss may send several messages in a row to its analysis channel, and its template takes one."""
    return text.replace(THINK_CLOSE + THINK_OPEN, "\n")


def _is_written_by(markup: ReasoningMarkup, source: str) -> bool:
    """Whether a template's source has the markup's tokens. It may join a channel's name to them at run time."""
    return re.split(r"(?<=[>\]])", markup.opening)[0] in source and markup.closing in source


def _is_unsplit_answer(message: Message) -> bool:
    is_text = isinstance(message.get("content"), str)
    return is_text and message["role"] == "assistant" and "reasoning_content" not in message


def _lacks_opening_tag(message: Message) -> bool:
    """Whether an answer closes reasoning that it did not open, as a completion does if its prompt opened it."""
    if not _is_unsplit_answer(message):
        return False
    return THINK_CLOSE in message["content"] and THINK_OPEN not in message["content"].partition(THINK_CLOSE)[0]


def _split_reasoning(message: Message) -> Message:
    reasoning, _, answer = _join_blocks(message["content"]).lstrip().removeprefix(THINK_OPEN).partition(THINK_CLOSE)
    message = message | {"content": answer.lstrip("\n")}
    return message | {"reasoning_content": reasoning.strip("\n")} if reasoning.strip() else message
