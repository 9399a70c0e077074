"""A cell that holds text or chat messages, in the spellings that data sets use."""

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from trimtab.core.records import Message, Prompt
from trimtab.core.text import plural
from trimtab.data.pictures import Album
from trimtab.data.table import RowError

_SPEAKERS = {"human": "user", "gpt": "assistant", "observation": "tool", "function": "tool", "ipython": "tool"}
_ROLES = ("system", "developer", "user", "assistant", "tool")
_IMAGE_TYPES = ("image", "image_url", "input_image")
_IMAGE_KEYS = ("image", "image_url", "url", "path", "bytes")
_MARK = "<image>"

Part = dict[str, Any]
Content = str | list[Part]
"""A list only where there is an image: of `{"type": "text", "text": str}` and `{"type": "image", "image": bytes}`."""


def text_or_messages(value: Any, name: str, *, is_chat: bool = False) -> Prompt | None:
    """None if the cell is empty. `name` is what an error calls it. In a chat column, messages may be JSON text.

    Image parts hold what the row gave, if anything, until `with_pictures` has read them.
    """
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


def read_content(value: Any, name: str) -> Prompt | None:
    """Text or messages from a user's code, with their pictures read and checked."""
    content = text_or_messages(value, name)
    return content and with_pictures(content, [], Album())


def says_something(message: Message) -> bool:
    return bool(not isinstance(message["content"], str) or message["content"].strip() or message.get("tool_calls"))


def parts_of(content: Content) -> list[Part]:
    return [{"type": "text", "text": content}] * bool(content) if isinstance(content, str) else content


def text_of(content: Content) -> str:
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def pictures_in(prompt: Prompt) -> list[bytes]:
    return [part["image"] for part in _image_parts(prompt)]


def with_image_parts(prompt: Prompt, change: Callable[[Part], Part]) -> Any:
    """A copy in which each image part is replaced, in order."""
    if isinstance(prompt, str):
        return prompt
    return [
        message | {"content": [change(part) if part["type"] == "image" else part for part in message["content"]]}
        if isinstance(message.get("content"), list)
        else message
        for message in prompt
    ]


def hollow(prompt: Prompt) -> Any:
    """Without the pictures' bytes, to be kept or measured."""
    return with_image_parts(prompt, lambda part: {"type": "image", "image": b""})


def with_pictures(prompt: Prompt, beside: Sequence[Any], album: Album) -> Any:
    """Read every picture. Those `beside` the prompt go where it leaves places, or else before the user's words."""
    if beside and not any(_image_parts(prompt)):
        prompt = _with_places([{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt, len(beside))
    if not (parts := list(_image_parts(prompt))):
        return prompt
    if (places := sum("image" not in part for part in parts)) != len(beside):
        raise RowError(
            f"the messages leave {plural(places, 'place')} for images, and the row has {len(beside)} beside them. "
            f'Give one in its image column for each {_MARK} or {{"type": "image"}}.'
        )
    for message in prompt:
        if isinstance(message, dict) and message["role"] == "assistant" and any(_image_parts([message])):
            raise RowError("an assistant's message has an image, which no model can write. Move it to the user's.")
    waiting = iter(range(places))

    def read(part: Part) -> Part:
        if "image" in part:
            return {"type": "image", "image": album.read(part["image"])}
        if (index := part.get("index", next(waiting))) not in range(places):
            raise RowError(f"an image part has the index {index!r}, and the row has {plural(places, 'image')}.")
        return {"type": "image", "image": album.read(beside[int(index)])}

    return with_image_parts(prompt, read)


def _image_parts(prompt: Prompt) -> Iterator[Part]:
    for message in () if isinstance(prompt, str) else prompt:
        if isinstance(content := message.get("content"), list):
            yield from (part for part in content if part["type"] == "image")


def _with_places(messages: list[Message], count: int) -> list[Message]:
    """LLaVA's data sets, and verl's after them, write `<image>` in the text."""
    marked = [message["role"] != "assistant" and _MARK in message["content"] for message in messages]
    if any(marked):
        return [m | {"content": _split(m["content"])} if has else m for m, has in zip(messages, marked, strict=True)]
    if (first := next((i for i, message in enumerate(messages) if message["role"] == "user"), None)) is None:
        raise RowError("the row has an image, and no user's message to put it in. Add one.")
    content = [{"type": "image"}] * count + parts_of(messages[first]["content"])
    return [*messages[:first], messages[first] | {"content": content}, *messages[first + 1 :]]


def _split(text: str) -> list[Part]:
    return [part for piece in text.split(_MARK) for part in ({"type": "image"}, *parts_of(piece))][1:]


def _message(item: Any, number: int, name: str) -> Message:
    if not isinstance(item, Mapping):
        raise RowError(f"message {number} of the {name} is not an object. Give it a role and a content.")
    message = {str(key).lower(): value for key, value in item.items() if value is not None}
    speaker = str(message.pop("role", None) or message.pop("from", "")).strip().lower()
    if speaker == "function_call":  # ShareGPT's way to write a call.
        call = _json(message.pop("value", None) or message.pop("content", None), number)
        speaker, message["tool_calls"] = "assistant", call if isinstance(call, list) else [call]
    if (role := _SPEAKERS.get(speaker, speaker)) not in _ROLES:
        raise RowError(f"message {number} has the role {speaker!r}. Use one of {', '.join(_ROLES)}.")
    if not {"content", "value", "tool_calls"} & {str(key).lower() for key in item}:
        raise RowError(f'message {number} has no "content" (found: {", ".join(map(str, item))}). Add it.')
    content = message.pop("content", None) or message.pop("value", "")
    return {"role": role, "content": _content(content, role, number, name)} | message


def _content(content: Any, role: str, number: int, name: str) -> Content:
    if isinstance(content, str):
        return _checked(content, name)
    parts = [_part(item, name) for item in content] if isinstance(content, list | tuple) else [None]
    if None not in parts:
        known = [part for part in parts if part]
        return known if any(part["type"] == "image" for part in known) else text_of(known)
    if role == "tool" and all(part is None for part in parts):  # A result that was saved as the value that it is.
        with suppress(TypeError):
            return _checked(json.dumps(content, ensure_ascii=False), name)
    raise RowError(f"the content of message {number} is not text or images. Nothing else can be trained on.")


def _part(item: Any, name: str) -> Part | None:
    """Parquet gives every part every other part's keys, as nulls."""
    given = {key: value for key, value in item.items() if value is not None} if isinstance(item, Mapping) else {}
    if given.get("type", "image" if "image" in given else None) in _IMAGE_TYPES:
        sources = [{"image": given[key]} for key in _IMAGE_KEYS if key in given and not is_blank(given[key])]
        return {"type": "image"} | (sources[0] if sources else {"index": given["index"]} if "index" in given else {})
    return {"type": "text", "text": _checked(given["text"], name)} if isinstance(given.get("text"), str) else None


def is_blank(value: Any) -> bool:
    if isinstance(value, Mapping):
        return all(item is None for item in value.values())
    return (
        value is None
        or (isinstance(value, float) and math.isnan(value))
        or (isinstance(value, str) and not value.strip())
    )


def _json(value: Any, number: int) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise RowError(f"a tool call in message {number} is not valid JSON. Mend or delete the row.") from None


def _checked(text: str, name: str) -> str:
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError as error:
        raise RowError(f"the {name} holds half a character ({text[error.start]!a}). Remove it.") from None
    return text
