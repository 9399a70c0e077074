"""Keeps the text of a special token in a message, such as `<|im_end|>`, from being tokenized as that token.

Such text is escaped before the chat template renders the message, and is encoded as ordinary text afterwards. Special
tokens then come only from the template, so a message or a tool's result cannot end a turn. The exception is tokens
such as `<think>` in an assistant's message, which belong to its answer.
"""

import re
from collections.abc import Collection
from typing import Any

from trimtab.core.text import pattern_of_any

# An escape is the text in hex, between two Unicode non-characters, which are set aside for a program's internal use.
ESCAPE = re.compile("\ufdd0([0-9a-f]+)\ufdd1")
END_OF_PREFILL = "\ufdd3"
"""Another non-character, which shows where the given start of an answer ends in a template's text."""

_TAG_PAIRS = ((r"<(\w+)>", r"</\1>"), (r"\[(\w+)\]", r"[/\1]"), (r"<\|(\w+)_start\|>", r"<|\1_end|>"))
_WRITTEN_BY_MODEL = re.compile("think|thought|reason|tool_call", re.IGNORECASE)
_STRUCTURAL = re.compile(r"s|im|inst|turn|system\w*|vision|image|img|audio|video|tool_res\w+", re.IGNORECASE)
"""The names of tag pairs that are never part of an answer, even under a template that does not use them."""


class SpecialTokens:
    """The texts of a tokenizer's special tokens. `reserved` are those that start or end a sequence."""

    def __init__(self, tokens: set[str], reserved: Collection[str], template: str) -> None:
        self.in_answers = _answer_tokens(tokens, reserved, template)
        """Those that are part of an answer's text, such as `<think>` and `</think>`."""
        self.pattern = re.compile(f"({pattern_of_any(tokens)})")
        self.answer_pattern = re.compile(f"({pattern_of_any(self.in_answers)})")
        self._to_escape = re.compile(f"{pattern_of_any(tokens)}|\ufdd0")
        self._to_escape_in_answer = re.compile(f"{pattern_of_any(tokens - self.in_answers)}|\ufdd0")

    def escape(self, value: Any, is_answer: bool = False) -> Any:
        """Escape the special tokens in a string, or in all the strings within a list or a dict."""
        if isinstance(value, str):
            pattern = self._to_escape_in_answer if is_answer else self._to_escape
            return pattern.sub(lambda match: f"\ufdd0{match[0].encode().hex()}\ufdd1", value)
        if isinstance(value, dict):
            return {self.escape(key, is_answer): self.escape(item, is_answer) for key, item in value.items()}
        return [self.escape(item, is_answer) for item in value] if isinstance(value, list) else value


def unescape(text: str) -> str:
    return ESCAPE.sub(lambda match: bytes.fromhex(match[1]).decode(), text)


def _answer_tokens(tokens: Collection[str], reserved: Collection[str], template: str) -> set[str]:
    """Return the pairs of opening and closing tags that are not reserved, and do not structure a conversation."""
    answer_tokens = set()
    for opening in tokens:
        for pattern, closing in _TAG_PAIRS:
            if not (match := re.fullmatch(pattern, opening)):
                continue
            pair = {opening, match.expand(closing)}
            is_written_by_template = opening in template and not _WRITTEN_BY_MODEL.search(opening)
            is_structural = is_written_by_template or _STRUCTURAL.fullmatch(match[1])
            if not is_structural and all(tag in tokens and tag not in reserved for tag in pair):
                answer_tokens |= pair
    return answer_tokens
