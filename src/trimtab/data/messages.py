"""A cell that holds text or chat messages, and the images in those messages."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from trimtab.core.records import Message, Prompt
from trimtab.core.text import plural
from trimtab.data.errors import RowError
from trimtab.data.images import ImageLoader
from trimtab.data.message_formats import MessageRules, check_text, is_blank, read_messages

_MARK = "<image>"
_AS_GIVEN = MessageRules()

ContentPart = dict[str, Any]
MessageContent = str | list[ContentPart]
"""A list only where there is an image: of `{"type": "text", "text": str}` and `{"type": "image", "image": bytes}`."""


def text_or_messages(value: Any, name: str, rules: MessageRules = _AS_GIVEN, *, is_chat: bool = False) -> Prompt | None:
    """None if the cell is empty. `name` is what an error calls it. In a chat column, messages may be JSON text.

    Image parts hold what the row gave, if anything, until `with_pictures` has read them.
    """
    if is_blank(value):
        return None
    if isinstance(value, str) and is_chat and value.lstrip().startswith("["):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise RowError("the messages are not valid JSON. Write a list of {role, content} objects.") from None
    if isinstance(value, str):
        return check_text(value, name)
    if not isinstance(value, list | tuple):
        raise RowError(f"the {name} is a {type(value).__name__}. Write it as text, or as a list of chat messages.")
    messages = read_messages(value, name, rules)
    return messages if any(says_something(m) for m in messages if m["role"] != "system") else None


def read_content(value: Any, name: str) -> Prompt | None:
    """Text or messages from a user's code, with their pictures read and checked."""
    content = text_or_messages(value, name)
    return content and attach_images(content, [], ImageLoader())


def says_something(message: Message) -> bool:
    return not is_blank(message["content"]) or "tool_calls" in message or "reasoning_content" in message


def as_messages(value: Prompt, role: str) -> list[Message]:
    """Return messages as they are, and text as one message of this role."""
    return [{"role": role, "content": value}] if isinstance(value, str) else value


def content_parts(content: MessageContent) -> list[ContentPart]:
    return [{"type": "text", "text": content}] * bool(content) if isinstance(content, str) else content


def text_of(content: MessageContent) -> str:
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def images_in(prompt: Prompt) -> list[bytes]:
    return [part["image"] for part in _image_parts(prompt)]


def map_image_parts(prompt: Prompt, change: Callable[[ContentPart], ContentPart]) -> Any:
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
    return map_image_parts(prompt, lambda part: {"type": "image", "image": b""})


def attach_images(prompt: Prompt, beside: Sequence[Any], image_loader: ImageLoader) -> Any:
    """Read every picture. Those `beside` the prompt go where it leaves places, or else before the user's words."""
    if not beside and (isinstance(prompt, str) or all(isinstance(message["content"], str) for message in prompt)):
        return prompt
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

    def read(part: ContentPart) -> ContentPart:
        if "image" in part:
            return {"type": "image", "image": image_loader.read(part["image"])}
        if (index := part.get("index", next(waiting))) not in range(places):
            raise RowError(f"an image part has the index {index!r}, and the row has {plural(places, 'image')}.")
        return {"type": "image", "image": image_loader.read(beside[int(index)])}

    return map_image_parts(prompt, read)


def _image_parts(prompt: Prompt) -> Iterator[ContentPart]:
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
    content = [{"type": "image"}] * count + content_parts(messages[first]["content"])
    return [*messages[:first], messages[first] | {"content": content}, *messages[first + 1 :]]


def _split(text: str) -> list[ContentPart]:
    return [part for piece in text.split(_MARK) for part in ({"type": "image"}, *content_parts(piece))][1:]
