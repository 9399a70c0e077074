"""How a chat template takes an assistant's reasoning: in a field of the message, or in `<think>` tags in its text."""

import re
from functools import cached_property
from typing import TYPE_CHECKING

from trimtab.core.records import Message
from trimtab.data.errors import RowError

if TYPE_CHECKING:
    from trimtab.tokenization.chat_tokenizer import ChatTokenizer

OPEN, CLOSE = "<think>", "</think>"
_FIELDS = ("reasoning_content", "thinking", "reasoning")
_PROBE = "probe_reasoning"


class ReasoningFormat:
    """Asks the template which field it reads, never the model's name."""

    def __init__(self, tokenizer: "ChatTokenizer") -> None:
        self._tokenizer = tokenizer

    @cached_property
    def field(self) -> str | None:
        """The key of a message from which the template takes reasoning, if it has one."""
        mentioned = [name for name in _FIELDS if self._tokenizer.template_reads(name)]
        shown = [name for name in mentioned if _PROBE in self._rendered(name)]
        # Some templates show their field only beside a tool call, or only when thinking is enabled.
        return shown[0] if shown else "reasoning_content" if "reasoning_content" in mentioned else None

    @property
    def separator(self) -> str:
        """What the template writes between the reasoning in its field and the answer."""
        return self._rendered(self.field).partition(_PROBE)[2].partition("Farewell")[0] if self.field else ""

    def for_template(self, message: Message) -> Message:
        """Move `reasoning_content` to where the template looks for it."""
        if "reasoning_content" not in message or self.field == "reasoning_content":
            return message
        message = dict(message)
        reasoning = message.pop("reasoning_content")
        if self.field:
            return message | {self.field: reasoning}
        return message | {"content": f"{OPEN}\n{reasoning.strip()}\n{CLOSE}\n\n{message['content']}"}

    def from_tags(self, message: Message) -> Message:
        """If the template has a field for reasoning, move a leading `<think>` block of an answer there."""
        content = message["content"]
        if message["role"] != "assistant" or "reasoning_content" in message or not isinstance(content, str):
            return message
        if content.count(CLOSE) != 1 or not content.lstrip().startswith(OPEN) or not self.field:
            return message
        reasoning, _, answer = content.lstrip().removeprefix(OPEN).partition(CLOSE)
        if not reasoning.strip():
            return message | {"content": answer.lstrip("\n")}
        return message | {"reasoning_content": reasoning.strip("\n"), "content": answer.lstrip("\n")}

    def _rendered(self, field: str) -> str:
        exchange = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Farewell", field: _PROBE}]
        try:
            return self._tokenizer.render_as_given(exchange, add_generation_prompt=False)
        except RowError:
            return ""


def continue_prompt(prompt: str, answer: str) -> str:
    """Append an answer to a rendered prompt. If both open the reasoning, it is opened once."""
    if prompt.rstrip().endswith(OPEN):
        answer = re.sub(rf"\A\s*{OPEN}\n?", "", answer)
    return prompt + answer
