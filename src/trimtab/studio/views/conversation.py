"""Recorded messages, with their tool calls and images."""

import json
from collections.abc import Mapping
from typing import Any

from trimtab.studio.views.elements import address, box, link, text

_MOST_PARTS = 200


def conversation(run: str, messages: list[Any], most: int = 20_000) -> None:
    for message in messages[: _MOST_PARTS * 2]:
        message = message if isinstance(message, Mapping) else {"content": message}
        role = str(message.get("role", "user"))
        with box(f"message {role if role in ('assistant', 'tool') else ''}"):
            text(f"{role} · {message['name']}" if message.get("name") else role, "label", 80)
            with box("stack tight"):
                if message.get("reasoning_content"):
                    text(message["reasoning_content"], "lines muted", most)
                content(run, message.get("content"), most)
                for call in calls_of(message)[:_MOST_PARTS]:
                    text(_call(call), "code call", most)


def content(run: str, value: Any, most: int) -> None:
    for part in (value if isinstance(value, list) else [value])[:_MOST_PARTS]:
        if isinstance(part, Mapping) and part.get("type") == "image" and isinstance(part.get("path"), str):
            source = address("/image", run=run, path=part["path"])
            with link("", source, "picture").props("target=_blank"):
                box(tag="img").props.update(src=source, alt="An image in the conversation", loading="lazy")
        elif isinstance(part, Mapping):
            text(part.get("text", f"[{part.get('type', 'unknown')}]"), "lines", most)
        elif part:
            text(part, "lines", most)


def calls_of(message: Mapping[str, Any]) -> list[Any]:
    return calls if isinstance(calls := message.get("tool_calls"), list) else []


def _call(call: Any) -> str:
    function = call.get("function", call) if isinstance(call, Mapping) else call
    if not isinstance(function, Mapping):
        return str(function)
    arguments = function.get("arguments", {})
    spelt = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return f"{function.get('name')}({spelt})"
