"""A cell that holds text or chat messages, in the spellings that data sets use."""

import json
import math
from collections.abc import Mapping
from typing import Any

from trimtab.core.records import Message, Prompt
from trimtab.data.table import RowError

_SPEAKERS = {"human": "user", "gpt": "assistant"}
_ROLES = ("system", "developer", "user", "assistant", "tool")


def text_or_messages(value: Any, name: str, *, is_chat: bool = False) -> Prompt | None:
    """None if the cell is empty. `name` is what an error calls it. In a chat column, messages may be JSON text."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    if isinstance(value, str) and is_chat and value.lstrip().startswith("["):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise RowError("the messages are not valid JSON. Write a list of {role, content} objects.") from None
    if isinstance(value, str):
        return _checked(value, name) if value.strip() else None
    if not isinstance(value, list | tuple):
        raise RowError(f"the {name} is a {type(value).__name__}. Write it as text, or as a list of chat messages.")
    messages = [_message(item, number, name) for number, item in enumerate(value, start=1)]
    return messages if any(says_something(m) for m in messages if m["role"] != "system") else None


def says_something(message: Message) -> bool:
    return bool(message["content"].strip() or message.get("tool_calls"))


def _message(item: Any, number: int, name: str) -> Message:
    if not isinstance(item, Mapping):
        raise RowError(f"message {number} of the {name} is not an object. Give it a role and a content.")
    message = {str(key).lower(): value for key, value in item.items() if value is not None}
    speaker = str(message.pop("role", None) or message.pop("from", "")).strip().lower()
    if (role := _SPEAKERS.get(speaker, speaker)) not in _ROLES:
        raise RowError(f"message {number} has the role {speaker!r}. Use one of {', '.join(_ROLES)}.")
    if not {"content", "value", "tool_calls"} & {str(key).lower() for key in item}:
        raise RowError(f'message {number} has no "content" (found: {", ".join(map(str, item))}). Add it.')
    content = message.pop("content", None) or message.pop("value", "")
    if isinstance(content, list) and all(isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise RowError(f"the content of message {number} is not text. Only text can be trained on.")
    return {"role": role, "content": _checked(content, name)} | message


def _checked(text: str, name: str) -> str:
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError as error:
        raise RowError(f"the {name} holds half a character ({text[error.start]!a}). Remove it.") from None
    return text


def pictures_in(messages: list[Message]) -> list[bytes]:
    """The files' bytes, from parts like `{"type": "image", "image": bytes}`."""
    parts = [part for message in messages if isinstance(message.get("content"), list) for part in message["content"]]
    return [part["image"] for part in parts if part["type"] == "image"]
