"""Reads a cell that holds text or chat messages, and works with the text and the images in messages."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from trimtab.core.records import Message, Prompt
from trimtab.core.text import plural
from trimtab.data.errors import RowError
from trimtab.data.images import ImageLoader
from trimtab.data.message_formats import ParseOptions, check_text, is_blank, read_messages

_IMAGE_TAG = "<image>"
_DEFAULTS = ParseOptions()

ContentPart = dict[str, Any]
"""Either `{"type": "text", "text": str}` or `{"type": "image", "image": bytes}`."""
MessageContent = str | list[ContentPart]
"""The content of a message, which is a list only if it has an image."""


def text_or_messages(
    value: Any, label: str, options: ParseOptions = _DEFAULTS, *, is_chat: bool = False
) -> Prompt | None:
    """Return a cell as text or as normalized messages, or None if it is empty. Images are not loaded yet.

    `label` is what an error calls the cell. With `is_chat`, the messages may be JSON text.
    """
    if is_blank(value):
        return None
    if isinstance(value, str) and is_chat and value.lstrip().startswith("["):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            remedy = "Write a list of {role, content} objects."
            raise RowError("the messages are not valid JSON.", remedy=remedy) from None
    if isinstance(value, str):
        return check_text(value, label)
    if not isinstance(value, list | tuple):
        remedy = "Write it as text, or as a list of chat messages."
        raise RowError(f"the {label} is a {type(value).__name__}.", remedy=remedy)
    messages = read_messages(value, label, options)
    return messages if any(has_content(m) for m in messages if m["role"] != "system") else None


def read_content(messages: Sequence[Any], label: str) -> list[Message]:
    """Normalize the messages that a user's code gave, and load their images. Unlike a row's, they may all be empty."""
    return attach_images(read_messages(messages, label, _DEFAULTS), [], ImageLoader())


def has_content(message: Message) -> bool:
    return not is_blank(message["content"]) or "tool_calls" in message or "reasoning_content" in message


def as_messages(value: Prompt, role: str) -> list[Message]:
    """Return messages as they are, and text as one message of this role."""
    return [{"role": role, "content": value}] if isinstance(value, str) else value


def content_parts(content: MessageContent) -> list[ContentPart]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}] if content else []
    return content


def shown_text(content: MessageContent) -> str:
    """Return the text of a message for a person to read, with `[image]` in place of each image."""
    return " ".join(part.get("text", "[image]") for part in content_parts(content))


def text_of(content: MessageContent) -> str:
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def images_in(prompt: Prompt) -> list[bytes]:
    return [part["image"] for part in _image_parts(prompt)]


def map_image_parts(prompt: Prompt, change: Callable[[ContentPart], ContentPart]) -> Any:
    """Return a copy of the prompt in which `change` has been applied to each image part, in order."""
    if isinstance(prompt, str):
        return prompt
    return [
        message | {"content": [change(part) if part["type"] == "image" else part for part in message["content"]]}
        if isinstance(message.get("content"), list)
        else message
        for message in prompt
    ]


def strip_image_bytes(prompt: Prompt) -> Any:
    return map_image_parts(prompt, lambda part: {"type": "image", "image": b""})


def attach_images(prompt: Prompt, column_images: Sequence[Any], loader: ImageLoader) -> Any:
    """Load every image into the prompt.

    Those from the row's image column fill the prompt's placeholders, or else go before the first user message's text.
    """
    if not column_images and (isinstance(prompt, str) or all(isinstance(m["content"], str) for m in prompt)):
        return prompt
    messages = as_messages(prompt, "user")
    if column_images and not any(_image_parts(messages)):
        messages = _with_placeholders(messages, len(column_images))
    if not (parts := list(_image_parts(messages))):
        return messages
    if (count := sum("image" not in part for part in parts)) != len(column_images):
        problem = f"the messages leave {plural(count, 'place')} for images, and the row has {len(column_images)}."
        raise RowError(problem, remedy=f'Give one image in its image column per {_IMAGE_TAG} or {{"type": "image"}}.')
    if any(_image_parts([message for message in messages if message["role"] == "assistant"])):
        problem = "an assistant's message has an image, which no model can write."
        raise RowError(problem, remedy="Move it to the user's.")
    default_indexes = iter(range(count))

    def load(part: ContentPart) -> ContentPart:
        if "image" in part:
            return {"type": "image", "image": loader.load(part["image"])}
        if (index := part.get("index", next(default_indexes))) not in range(count):
            raise RowError(f"an image part has the index {index!r}, and the row has {plural(count, 'image')}.")
        return {"type": "image", "image": loader.load(column_images[int(index)])}

    return map_image_parts(messages, load)


def _image_parts(prompt: Prompt) -> Iterator[ContentPart]:
    for message in () if isinstance(prompt, str) else prompt:
        if isinstance(content := message.get("content"), list):
            yield from (part for part in content if part["type"] == "image")


def _with_placeholders(messages: list[Message], count: int) -> list[Message]:
    """Turn each `<image>` tag, as in LLaVA's and verl's datasets, into a placeholder. Without tags, add `count`."""
    messages = list(messages)
    tagged = [i for i, m in enumerate(messages) if m["role"] != "assistant" and _IMAGE_TAG in m["content"]]
    for i in tagged:
        texts = messages[i]["content"].split(_IMAGE_TAG)
        parts = [part for text in texts for part in ({"type": "image"}, *content_parts(text))]
        messages[i] = messages[i] | {"content": parts[1:]}
    if not tagged:
        if (i := next((i for i, message in enumerate(messages) if message["role"] == "user"), -1)) < 0:
            raise RowError("the row has an image, and no user's message to put it in.", remedy="Add one.")
        messages[i] = messages[i] | {"content": [{"type": "image"}] * count + content_parts(messages[i]["content"])}
    return messages
