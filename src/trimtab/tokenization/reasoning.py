"""Gives a chat template an assistant's reasoning where it expects it: in a field of the message, or in tags."""

import re
from functools import cached_property

from trimtab.core.records import Message
from trimtab.tokenization.chat_template import ANSWER_TEXT, PROBE_ANSWER, PROBE_QUESTION, ChatTemplate

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
_FIELDS = ("reasoning_content", "thinking", "reasoning")
_REASONING_TEXT = "probe_reasoning"


class ReasoningFormat:
    """The way in which one chat template takes reasoning."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template

    @cached_property
    def field(self) -> str | None:
        """The key of a message from which the template takes reasoning, if it has one."""
        mentioned = [name for name in _FIELDS if self._template.reads_key(name)]
        if shown := [name for name in mentioned if _REASONING_TEXT in self._probe(name)]:
            return shown[0]
        # Some templates show their field only beside a tool call, or only when thinking is enabled.
        return "reasoning_content" if "reasoning_content" in mentioned else None

    @property
    def separator(self) -> str:
        """What the template writes between the reasoning in its field and the answer."""
        return self._probe(self.field).partition(_REASONING_TEXT)[2].partition(ANSWER_TEXT)[0] if self.field else ""

    def for_template(self, message: Message) -> Message:
        """Move `reasoning_content` to where the template looks for it."""
        if "reasoning_content" not in message or self.field == "reasoning_content":
            return message
        message = dict(message)
        reasoning = message.pop("reasoning_content")
        if self.field:
            return message | {self.field: reasoning}
        return message | {"content": f"{THINK_OPEN}\n{reasoning.strip()}\n{THINK_CLOSE}\n\n{message['content']}"}

    def from_tags(self, message: Message) -> Message:
        """If the template has a field for reasoning, move a leading `<think>` block of an answer there."""
        content = message["content"]
        if message["role"] != "assistant" or "reasoning_content" in message or not isinstance(content, str):
            return message
        if content.count(THINK_CLOSE) != 1 or not content.lstrip().startswith(THINK_OPEN) or not self.field:
            return message
        reasoning, _, answer = content.lstrip().removeprefix(THINK_OPEN).partition(THINK_CLOSE)
        if not reasoning.strip():
            return message | {"content": answer.lstrip("\n")}
        return message | {"reasoning_content": reasoning.strip("\n"), "content": answer.lstrip("\n")}

    def _probe(self, field: str) -> str:
        answer = PROBE_ANSWER | {field: _REASONING_TEXT}
        return self._template.probe([PROBE_QUESTION, answer], add_generation_prompt=False)


def continue_prompt(prompt: str, answer: str) -> str:
    """Append an answer to a rendered prompt. If both open the reasoning, it is opened once."""
    if prompt.rstrip().endswith(THINK_OPEN):
        answer = re.sub(rf"\A\s*{THINK_OPEN}\n?", "", answer)
    return prompt + answer
