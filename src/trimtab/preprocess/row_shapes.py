"""Bounds a row's tokens without a tokenizer, by its shape and its size in bytes.

A row has no more tokens than its bytes, plus those that the chat template adds to any row of that shape.
"""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from trimtab.core.records import Message, Task
from trimtab.data.messages import images_in, strip_image_bytes
from trimtab.data.parsed_rows import ChatRow, Conversation, Document, ParsedRow, conversations_of
from trimtab.recipe.algorithm_specs import RowFormat

_LEADING_TAG = re.compile(r"\s{0,100}(<[^<>\s]{1,40}>|\[\w{1,40}\])")
_THINK_TAGS = re.compile("(</?think>)")

RowSize = tuple[int, int]
"""The lengths of a prompt and of the rest. RL has no rest, SFT counts all as the rest, and DPO the longer answer."""


class RowShape(NamedTuple):
    """The structure of a row without its text. A chat template adds the same tokens to all rows of one shape."""

    conversations: tuple[tuple[tuple[tuple[str, str], ...], tuple[int, ...], bool], ...] = ()
    """For each conversation: the role and the outline of each message, its `answer_turns` and its `is_text_only`."""
    template_args: tuple[tuple[str, Any], ...] = ()


DOCUMENT_SHAPE = RowShape()
_TEXT_PROMPT_SHAPE = RowShape((((("user", "x"),), (), True),))
_TEXT_EXCHANGE = ((("user", "x"), ("assistant", "x")), (1,), True)


def shape_of(row: ParsedRow) -> RowShape | None:
    """Return a row's shape, or None if it has images, tools or other fields that a template may write at any length."""
    if isinstance(row, Task) and _is_untagged(row.prompt) and not (row.tools or row.template_args):
        return _TEXT_PROMPT_SHAPE
    if not (conversations := conversations_of(row)):
        return DOCUMENT_SHAPE
    args = conversations[0].template_args
    if args and not all(isinstance(value, str | int | float) for value in args.values()):
        return None
    outlines: list[Any] = []
    for chat in conversations:
        if chat.tools or chat.is_raw:
            return None
        is_text_exchange = chat.is_text_only and chat.answer_turns and _is_untagged(chat.text_prompt)
        if is_text_exchange and "think>" not in chat.messages[1]["content"]:
            outlines.append(_TEXT_EXCHANGE)
        elif all(map(_is_plain, chat.messages)):
            outlines.append((tuple(map(_outline, chat.messages)), chat.answer_turns, chat.is_text_only))
        else:
            return None
    return RowShape(tuple(outlines), tuple(args.items()))


def minimal_row(shape: RowShape, row_format: RowFormat) -> ParsedRow:
    """Return the smallest row of a shape. Its tokens bound those that the template adds to any row of that shape."""
    if shape == DOCUMENT_SHAPE:
        return Task("", "", {}, {}) if row_format == RowFormat.PROMPTS else Document("", "x")
    args, conversations = dict(shape.template_args), []
    for outlines, answer_turns, is_text_only in shape.conversations:
        messages = [{"role": role, "content": text} for role, text in outlines]
        conversations.append(Conversation(messages, answer_turns, is_text_only, template_args=args))
    if row_format != RowFormat.PROMPTS:
        return ChatRow("", tuple(conversations))
    (chat,) = conversations
    return Task("", chat.messages[0]["content"] if chat.is_text_only else chat.messages, {}, {}, template_args=args)


def byte_size(row: ParsedRow) -> RowSize:
    """Return a row's size in UTF-8 bytes. No tokenizer makes more tokens of a text than that."""
    if isinstance(row, Document):
        return 0, _utf8_length(row.text)
    if isinstance(row, Task):
        size = _utf8_length(row.prompt) if isinstance(row.prompt, str) else _message_bytes(row.prompt)
        return size + (len(repr(row.tools)) if row.tools else 0), 0
    if len(row.conversations) == 1:
        return 0, _message_bytes(row.conversations[0].messages)
    fork = min(chat.answer_turns[0] for chat in row.conversations)
    longer_answer = max(_message_bytes(chat.messages[fork:]) for chat in row.conversations)
    return _message_bytes(row.conversations[0].messages[:fork]), longer_answer


def images_of(row: ParsedRow) -> list[bytes]:
    """Return a row's images. For a pair, they are those of the conversation that has more."""
    return max((images_in(chat.messages) for chat in conversations_of(row)), key=len, default=[])


def max_size(a: RowSize, b: RowSize) -> RowSize:
    """Return the elementwise maximum of two sizes."""
    return a if a[0] >= b[0] and a[1] >= b[1] else (max(a[0], b[0]), max(a[1], b[1]))


def _is_untagged(prompt: Any) -> bool:
    """A quick test that most text prompts pass, and none that starts with a tag."""
    return isinstance(prompt, str) and prompt[:1].isalnum()


def _outline(message: Message) -> tuple[str, str]:
    """Return a message's role, and its text as "x" around the tags that may change how a template renders it."""
    role, text = message["role"], message["content"]
    if role == "assistant" and "think>" in text:
        parts = _THINK_TAGS.split(text)
        parts[::2] = ["x" if between_tags.strip() else "" for between_tags in parts[::2]]
        return role, "".join(parts)
    if not text or text.isspace():
        return role, ""
    tag = _LEADING_TAG.match(text) if role == "user" else None
    return role, f"{tag[1]}x" if tag else "x"


def _message_bytes(messages: Sequence[Message]) -> int:
    texts = (message["content"] if _is_plain(message) else repr(strip_image_bytes([message])) for message in messages)
    return sum(map(_utf8_length, texts))


def _utf8_length(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="replace"))


def _is_plain(message: Message) -> bool:
    """Whether a message has only a role, a text and perhaps a weight, and is not a tool's result."""
    has_no_other_keys = len(message) == (3 if "weight" in message else 2)
    return has_no_other_keys and isinstance(message["content"], str) and message["role"] != "tool"
