"""Reads a completion token by token, and splits it into reasoning, content and tool calls as early as that is safe.

Text is held back while it may be the beginning of a character, a tag, a tool call or a stop string. So what has been
given out is never taken back, and a streamed answer equals one that is sent whole.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from trimtab.core.reasoning_tags import with_plain_calls
from trimtab.core.records import FinishReason, Ids, SampledToken
from trimtab.core.text import cut_after_first, find_partial
from trimtab.tokenization.chat_tokenizer import ChatTokenizer
from trimtab.tokenization.tool_parsers import Call, MalformedCallError

_CONTEXT_TOKENS = 8


@dataclass(frozen=True, kw_only=True)
class AnswerFormat:
    """What the prompt and the request say about how to read a completion."""

    tools: Sequence[Any] = ()
    stop: Sequence[str] = ()
    """The content ends before any of these. They do not apply in the reasoning, or inside a tool call."""
    last_strings: Sequence[str] = ()
    """The completion ends with any of these, as it does with a recipe's `sampling.stop`."""
    starts_in_reasoning: bool = False
    forced: str = ""
    """The start of the answer that the prompt holds in order to force a tool call."""
    continues: Ids | None = None
    """The prompt, if it ends in the middle of the answer."""


@dataclass
class AnswerDelta:
    """What one token adds to an answer. Tool calls come with the last, because only then are they known to be whole."""

    reasoning: str = ""
    content: str = ""
    calls: list[Call] = field(default_factory=list)
    finish_reason: FinishReason | None = None


class _Part(Enum):
    START = auto()
    REASONING = auto()
    CONTENT = auto()
    CALLS = auto()


class AnswerReader:
    """Reads one completion. After a delta with a `finish_reason`, it takes no more tokens."""

    def __init__(self, tokenizer: ChatTokenizer, answer_format: AnswerFormat) -> None:
        self.tokenizer, self._format = tokenizer, answer_format
        self._hidden = tokenizer.hidden_ids(with_calls=bool(answer_format.tools)) | tokenizer.end_ids
        prompt = answer_format.continues
        self._window: list[int] = [] if prompt is None else prompt[-_CONTEXT_TOKENS:].tolist()
        """The tokens that are not text yet, after a few that are. Alone, they could lose a leading space."""
        self._num_decoded = len(self._window)
        self._raw = answer_format.forced
        self._num_read = 0
        self._pending = ""
        self._closing = tokenizer.reasoning.tag_pairs[tokenizer.reasoning.opening_tag]
        self._part = _Part.REASONING if answer_format.starts_in_reasoning else _Part.START
        self._is_block_empty = True
        self._has_block = answer_format.starts_in_reasoning
        self._has_reasoning = self._has_content = False

    def read(self, token: SampledToken) -> AnswerDelta:
        delta = AnswerDelta(finish_reason=token.finish_reason)
        self._raw += self._decode(token)
        self._pending += self._newly_readable(is_last=token.finish_reason is not None)
        readers = {
            _Part.START: self._read_start,
            _Part.REASONING: self._read_reasoning,
            _Part.CONTENT: self._read_content,
            _Part.CALLS: self._read_calls,
        }
        part = None
        while part is not self._part:
            part = self._part
            readers[part](delta)
        return delta

    def token_text(self, token: int) -> str:
        """Return one token's text, with the leading space that some tokenizers drop at the start of a text."""
        once = self.tokenizer.decode([token])
        return once if "\ufffd" in once else self.tokenizer.decode([token, token])[len(once) :]

    def _decode(self, token: SampledToken) -> str:
        if token.id not in self._hidden:
            self._window.append(token.id)
        text = self.tokenizer.decode(self._window)
        if len(self._window) == self._num_decoded or (text.endswith("\ufffd") and not token.finish_reason):
            return ""  # The rest of a character's bytes may be in the next token.
        known = self.tokenizer.decode(self._window[: self._num_decoded])
        del self._window[: self._num_decoded]
        self._num_decoded = len(self._window)
        return text[len(known) :].rstrip("\ufffd")

    def _newly_readable(self, *, is_last: bool) -> str:
        raw, reasoning = self._raw, self.tokenizer.reasoning
        if is_last:
            raw = cut_after_first(raw, self._format.last_strings)
        elif reasoning.is_channel and "to=".startswith(raw.lstrip()):  # This may become the header of gpt-oss's call.
            return ""
        text = reasoning.readable(raw)
        if reasoning.is_channel and not self._format.tools:
            text = with_plain_calls(text)
        new, self._num_read = text[self._num_read :], max(self._num_read, len(text))
        return new

    def _read_start(self, delta: AnswerDelta) -> None:
        text, tag_pairs = self._pending.lstrip(), self.tokenizer.reasoning.tag_pairs
        if opening := next((tag for tag in tag_pairs if text.startswith(tag)), None):
            self._pending, self._closing = text[len(opening) :], tag_pairs[opening]
            self._part, self._has_block, self._is_block_empty = _Part.REASONING, True, True
        elif delta.finish_reason or not any(tag.startswith(text) for tag in tag_pairs):
            self._part = _Part.CONTENT
            if self._has_block:
                self._pending = text
            elif self._format.continues is None:
                self._pending = self._pending.removeprefix(self.tokenizer.answer_prefix)

    def _read_reasoning(self, delta: AnswerDelta) -> None:
        text, closing, rest = self._pending.partition(self._closing)
        if closing:
            self._pending, self._part = rest, _Part.START
        elif not delta.finish_reason:
            text = self._take(len(text[: find_partial(text, [self._closing])].rstrip()))
        if text := text.strip() if self._is_block_empty else text.rstrip():
            delta.reasoning += "\n" + text if self._is_block_empty and self._has_reasoning else text
            self._is_block_empty, self._has_reasoning = False, True

    def _read_content(self, delta: AnswerDelta) -> None:
        text, tool_format = self._pending, self.tokenizer.tool_format
        call_at = tool_format.call_start(text, is_whole=not self._has_content) if self._format.tools else len(text)
        has_call = call_at < len(text) and bool(delta.finish_reason or self._opens_call(text))
        if has_call and self._find_stop(text) > call_at:
            self._part = _Part.CALLS
        elif delta.finish_reason or self._find_stop(text) < min(len(text), call_at + 1):
            self._end_with(text, delta)
        else:
            safe = text[: min(call_at, find_partial(text, self._format.stop))]
            # The white space before a call belongs to the call.
            delta.content = self._take(len(safe.rstrip() if self._format.tools else safe))
            self._has_content |= bool(delta.content)

    def _opens_call(self, text: str) -> bool:
        return bool(self.tokenizer.tool_format.select_parser().opening.search(text))

    def _read_calls(self, delta: AnswerDelta) -> None:
        """Parse the calls at the end. If one is malformed or cut off, the client gets them as the text they are."""
        if not delta.finish_reason:
            return
        schemas = {tool["function"]["name"]: tool["function"].get("parameters", {}) for tool in self._format.tools}
        try:
            around, delta.calls = self.tokenizer.tool_format.select_parser().parse(self._pending, schemas)
        except MalformedCallError:
            around = ""
        if not delta.calls:
            around = self._pending
        elif around and self._has_content:  # The parser strips what separates this from the content before it.
            around = self._pending[: len(self._pending) - len(self._pending.lstrip())] + around
        self._end_with(around, delta)

    def _end_with(self, text: str, delta: AnswerDelta) -> None:
        delta.content = text[: self._find_stop(text)]
        if delta.content != text:
            delta.finish_reason = "stop"

    def _find_stop(self, text: str) -> int:
        return min((text.index(string) for string in self._format.stop if string in text), default=len(text))

    def _take(self, length: int) -> str:
        taken, self._pending = self._pending[:length], self._pending[length:]
        return taken
