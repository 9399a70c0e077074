"""Normalizes chat messages, tool calls and tool schemas from the formats of OpenAI, Anthropic, ShareGPT and ms-swift.

A normalized message has a `role` (system, user, assistant or tool) and a `content`. It may also have `tool_calls`,
`reasoning_content`, and `"weight": 0` if it is kept out of the loss. Any other key is passed on to the chat template,
and `tokenization/` refuses those that the template does not read.

In this module, `label` is what an error calls the cell, and `number` is a message's position in it, from 1.
"""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from trimtab.core.records import Message
from trimtab.data.errors import RowError, or_ignore

_Part = dict[str, Any]
"""A part of a message's content, of the type text, image, reasoning, call or result."""

_ROLES = ("system", "developer", "user", "assistant", "tool")
_ROLE_ALIASES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("observation", "function", "ipython", "tool_response", "function_response"), "tool"),
}
_CALL_ROLES = ("function_call", "tool_call")
"""The roles under which ShareGPT and ms-swift write an assistant's tool call."""

_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_CONTENT_KEYS = {"content", "value", "tool_calls", "function_call", "refusal", *_REASONING_KEYS}
_TEXT_TYPES = (None, "text", "input_text", "output_text", "refusal")
_IMAGE_TYPES = ("image", "image_url", "input_image", "image_path")
_IMAGE_KEYS = ("image", "image_url", "url", "path", "bytes", "value", "content")
_ARGUMENT_KEYS = ("arguments", "parameters", "input", "args")

_LOSS_FLAGS = ("weight", "loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask", "train", "training")
_POSSIBLE_LOSS_FLAG = re.compile(r"loss|train|weight|mask|learn|label|skip|ignore|exclude")
_FLAG_VALUES = dict.fromkeys(("true", "yes", "1", "1.0"), True) | dict.fromkeys(("false", "no", "0", "0.0"), False)


@dataclass(frozen=True)
class ParseOptions:
    """The settings of a job that affect how its rows are parsed."""

    ignored: frozenset[str] = frozenset()
    """The names in `data.ignore`, in lower case."""
    configured_roles: frozenset[str] = frozenset()
    """The roles that `data.columns` names."""
    learned: Literal["none", "assistant", "all"] = "none"
    """Whose messages are in the loss. A message's flag that contradicts this is refused."""
    is_strict: bool = True
    """False with `data.reader_version: 1`, under which a stored run keeps the rows that it began with."""


def read_messages(items: Sequence[Any], label: str, options: ParseOptions) -> list[Message]:
    """Normalize the list of messages in a cell."""
    messages: list[Message] = []
    has_developer = False
    for number, item in enumerate(items, start=1):
        if not isinstance(item, (dict, Mapping)):  # Testing for a dict first is faster.
            raise RowError(f"message {number} of the {label} is not an object.", remedy="Give it a role and a content.")
        role, content = item.get("role"), item.get("content")
        if len(item) == 2 and role in ("system", "user", "assistant") and isinstance(content, str):
            messages.append({"role": role, "content": check_text(content, label)})
            continue
        for fields in _split_turns(item, options):
            _append_message(messages, fields, number, label, options)
            has_developer = has_developer or (bool(messages) and messages[-1]["role"] == "developer")
    messages = _with_developer_as_system(messages) if has_developer else messages
    return _without_ignored(messages, options.ignored) if options.ignored else messages


def read_tools(value: Any, column: str) -> list[dict[str, Any]] | None:
    """Return each tool's schema as `{"type": "function", "function": {...}}`, or None if the cell lists no tool."""
    try:
        return [_read_tool(schema) for schema in _decode_list(value)] or None
    except (ValueError, RecursionError):
        problem = f'the tools in the column "{column}" are not a list of JSON schemas with names.'
        raise RowError(problem, remedy=or_ignore("Write one", column)) from None


def read_flag(value: Any) -> bool | None:
    """Return a flag's value, however a spreadsheet spells it, or None if it is neither true nor false."""
    return _FLAG_VALUES.get(str(value).strip().lower()) if isinstance(value, int | float | str) else None


def is_blank(value: Any) -> bool:
    """Whether a cell has no value. Parquet writes that as a struct of nulls, and pandas as NaN."""
    if isinstance(value, str):
        return not value or value.isspace()
    if value is None or isinstance(value, list):
        return value is None
    if isinstance(value, Mapping):
        return all(item is None for item in value.values())
    return isinstance(value, float) and math.isnan(value)


def is_empty(value: Any) -> bool:
    """Whether a cell is blank or an empty list."""
    return value is None or is_blank(value) or (isinstance(value, list | tuple) and not value)


def check_text(text: str, label: str) -> str:
    """Return the text, after checking that it has no lone surrogate, which no tokenizer accepts."""
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError as error:
        raise RowError(f"the {label} holds half a character ({text[error.start]!a}).", remedy="Remove it.") from None
    return text


def drop_reasoning(answer: str) -> str:
    """Return what follows an answer's `</think>`, or all of it if it has none."""
    _, tag, rest = answer.rpartition("</think>")
    return rest.lstrip() if tag else answer


def _split_turns(item: Mapping[Any, Any], options: ParseOptions) -> Iterator[dict[str, Any]]:
    """Yield the fields of each turn in an item, with lower-case keys. ms-swift can write a whole exchange as one."""
    fields = {str(key).strip().lower(): value for key, value in item.items()}
    if fields and all(_ROLE_ALIASES.get(key, key) in _ROLES for key in fields):
        speakers = sorted(fields, key=lambda key: _ROLES.index(_ROLE_ALIASES.get(key, key)))
        yield from ({"role": key, "content": fields[key]} for key in speakers if fields[key] is not None)
    else:
        yield {key: value for key, value in fields.items() if key not in options.ignored}


def _append_message(
    messages: list[Message], raw: dict[str, Any], number: int, label: str, options: ParseOptions
) -> None:
    """Normalize one message and add it. It may become several messages, or part of the one before it."""
    fields = {key: value for key, value in raw.items() if isinstance(value, str | Mapping) or not is_blank(value)}
    speaker = str(_pop_first(fields, "role", "from") or "").strip().lower()
    role = "assistant" if speaker in _CALL_ROLES else _ROLE_ALIASES.get(speaker, speaker)
    if role not in _ROLES:
        raise RowError(f"message {number} has the role {speaker!r}.", remedy=f"Use one of {', '.join(_ROLES)}.")
    if _CONTENT_KEYS.isdisjoint(raw):
        raise RowError(f'message {number} has no "content" (found: {", ".join(raw)}).', remedy="Add it.")

    content = _pop_first(fields, "content", "value", "refusal")
    calls = _read_calls(fields.pop("tool_calls", None), number) + _read_calls(fields.pop("function_call", None), number)
    if speaker in _CALL_ROLES:
        calls += _read_calls(content, number)
        content = None
    parts = _read_parts(content, role, number, label)
    calls += [call for part in parts if part["type"] == "call" for call in _read_calls(part["call"], number)]
    thoughts = [part["text"] for part in parts if part["type"] == "reasoning"]
    thoughts += [fields.pop(key) for key in _REASONING_KEYS if isinstance(fields.get(key), str)]
    if not is_empty(fields.pop("reasoning_content", None)):
        raise RowError(f"the reasoning_content of message {number} is not text.", remedy="Write it as text.")
    reasoning = "\n\n".join(dict.fromkeys(check_text(text, label) for text in thoughts if text.strip()))
    if role != "assistant" and (calls or reasoning):
        problem = f"message {number} has tool calls or reasoning, and is not the assistant's."
        raise RowError(problem, remedy="Correct its role.")

    is_learned = _pop_loss_flags(fields, role, number, options)
    message = {"role": role, "content": _join_parts(parts)} | fields
    if calls:
        message["tool_calls"] = calls
    if reasoning:
        message["reasoning_content"] = reasoning
    if not is_learned:
        message["weight"] = 0

    results = [_tool_message(part, number, label) for part in parts if part["type"] == "result"]
    messages += results
    if speaker in _CALL_ROLES and messages and messages[-1]["role"] == "assistant":
        _merge_calls(messages[-1], message, number)
    elif message["content"] or not results:
        messages.append(message)


def _pop_first(fields: dict[str, Any], *keys: str) -> Any:
    """Remove and return the first of these fields that is filled. A second one that differs stays in `fields`."""
    value = next((fields[key] for key in keys if fields.get(key, "") != ""), None)
    for key in keys:
        if fields.get(key, "") in ("", value):
            fields.pop(key, None)
    return value


def _merge_calls(turn: Message, call_message: Message, number: int) -> None:
    """Add a tool call that was written as a message of its own to the assistant turn before it."""
    if turn.get("weight") != call_message.get("weight"):
        problem = f"message {number} is part of the assistant's turn before it, and only one of them is to be learned."
        raise RowError(problem, remedy="Mark both alike, or name the flag in data.ignore.")
    calls = [*turn.get("tool_calls", ()), *call_message.get("tool_calls", ())]
    turn |= {key: value for key, value in call_message.items() if key not in turn}
    turn["tool_calls"] = calls


def _pop_loss_flags(fields: dict[str, Any], role: str, number: int, options: ParseOptions) -> bool:
    """Remove a message's loss flags from `fields`, and return False if they keep it out of the loss."""
    if options.learned == "none":
        flags = {key: fields.pop(key, None) for key in (*_LOSS_FLAGS, "masked")}
        return flags["weight"] != 0
    is_learned = True
    for key in list(filter(_POSSIBLE_LOSS_FLAG.search, fields)):
        if is_empty(value := fields.pop(key)):
            continue
        flag = read_flag(value)
        if flag is None or key not in (*_LOSS_FLAGS, "masked"):
            problem = f'message {number} has "{key}": {str(value)[:40]}, which may say how to learn it.'
            fix = 'A turn is learned whole or not at all: write "weight": 0 or 1'
            raise RowError(problem, remedy=or_ignore(fix, key))
        wants_loss = not flag if key == "masked" else flag
        if wants_loss and role != "assistant" and options.learned != "all":
            problem = f'message {number} is marked to be learned ("{key}"), and is not the assistant\'s.'
            raise RowError(problem, remedy=or_ignore("Set data.train_on: all", key))
        if not wants_loss and options.learned == "all":
            problem = f'message {number} is marked not to be learned ("{key}"), and data.train_on is all.'
            raise RowError(problem, remedy=or_ignore("Remove data.train_on", key))
        is_learned &= wants_loss
    return is_learned or role != "assistant"


def _read_parts(content: Any, role: str, number: int, label: str) -> list[_Part]:
    if isinstance(content, int | float):
        content = None if is_blank(content) else json.dumps(content)
    if isinstance(content, str | None):
        return [{"type": "text", "text": check_text(content or "", label)}]
    parts = [_read_part(item, number, label) for item in content] if isinstance(content, list | tuple) else [None]
    if None not in parts:
        return [part for part in parts if part]
    if role == "tool" and all(part is None for part in parts):  # The tool's result was saved as a value, not as text.
        with suppress(TypeError):
            return _read_parts(json.dumps(content, ensure_ascii=False), role, number, label)
    raise RowError(f"the content of message {number} is not text or images. Nothing else can be trained on.")


def _read_part(item: Any, number: int, label: str) -> _Part | None:
    """Normalize one part of a message's content, or return None if it is of no known type."""
    # Parquet gives every part the keys of all the others, as nulls.
    fields = {key: value for key, value in item.items() if value is not None} if isinstance(item, Mapping) else {}
    part_type = fields.get("type", "image" if "image" in fields else None)
    if part_type in _IMAGE_TYPES:
        return _read_image_part(fields)
    if part_type in ("tool_call", "tool_use"):
        return {"type": "call", "call": fields.get("value") or fields.get("tool_call") or fields}
    if part_type == "tool_result":
        return {"type": "result", "id": fields.get("tool_use_id"), "content": fields.get("content")}
    keys = ("text", "value", "content", "refusal", *_REASONING_KEYS) if part_type else ("text",)
    texts = [fields[key] for key in keys if isinstance(fields.get(key), str)]
    if not texts or part_type not in (*_TEXT_TYPES, *_REASONING_KEYS):
        return None
    for key in fields:
        if _POSSIBLE_LOSS_FLAG.search(str(key).lower()) and not (key in _LOSS_FLAGS and read_flag(fields[key])):
            problem = f'a part of message {number} has "{key}", and a turn is learned whole or not at all.'
            raise RowError(problem, remedy='With data.map, move it to the message as "weight": 0 or 1.')
    text = check_text(next(filter(None, texts), ""), label)
    return {"type": "text" if part_type in _TEXT_TYPES else "reasoning", "text": text}


def _read_image_part(fields: Mapping[str, Any]) -> _Part:
    """A part without an `image` is a placeholder for an image in the row's image column."""
    if isinstance(source := fields.get("source"), Mapping):  # Anthropic's format.
        data_url = f"data:{source.get('media_type')};base64,{source.get('data')}"
        return {"type": "image", "image": source.get("url") or data_url}
    for key in _IMAGE_KEYS:
        if not is_blank(fields.get(key)):
            return {"type": "image", "image": fields[key]}
    return {"type": "image", "index": fields["index"]} if "index" in fields else {"type": "image"}


def _join_parts(parts: list[_Part]) -> str | list[_Part]:
    """Return the text and image parts as a message's content, which is a list only if there is an image."""
    shown = [part for part in parts if part["type"] in ("text", "image")]
    return shown if any(part["type"] == "image" for part in shown) else "".join(part["text"] for part in shown)


def _tool_message(result: _Part, number: int, label: str) -> Message:
    """Make a message of a tool's result, which Anthropic's format holds as a part of the user's message."""
    message = {"role": "tool", "content": _join_parts(_read_parts(result["content"], "tool", number, label))}
    return message | {"tool_call_id": result["id"]} if result["id"] else message


def _with_developer_as_system(messages: list[Message]) -> list[Message]:
    """Make developer messages system messages. Most templates show only one of those, so neighbors are joined."""
    result: list[Message] = []
    previous_role = None
    for message in messages:
        role, content = message["role"], message["content"]
        if {previous_role, role} == {"system", "developer"} and {type(content), type(result[-1]["content"])} == {str}:
            result[-1] = message | result[-1] | {"content": f"{result[-1]['content']}\n\n{content}"}
        else:
            result.append(message | {"role": "system"} if role == "developer" else message)
        previous_role = role
    return result


def _without_ignored(messages: list[Message], ignored: frozenset[str]) -> list[Message]:
    """Apply the names in `data.ignore` that stand for a kind of content, and not for one key."""
    kept = [message for message in messages if message["role"] != "system" or "system_messages" not in ignored]
    for message in kept:
        if message["role"] != "assistant" or not isinstance(message["content"], str):
            continue
        if "reasoning" in ignored:
            message.pop("reasoning_content", None)
            message["content"] = drop_reasoning(message["content"])
        if "text_beside_calls" in ignored and "tool_calls" in message:
            message["content"] = ""
    return kept


def _read_calls(value: Any, number: int) -> list[dict[str, Any]]:
    """Return tool calls in OpenAI's current format, but with the arguments as an object."""
    try:
        return [_read_call(call) for call in _decode_list(value)]
    except (ValueError, RecursionError):
        remedy = 'Write tool_calls as a list of {"function": {"name": ..., "arguments": {...}}}, in valid JSON.'
        raise RowError(f"a tool call in message {number} cannot be read.", remedy=remedy) from None


def _read_call(call: Any) -> dict[str, Any]:
    function = _unwrap_function(call)
    arguments = next((_decode(function[key]) for key in _ARGUMENT_KEYS if function.get(key) is not None), None)
    if arguments is None and function.keys() - {"name", "id", "type", "index", *_ARGUMENT_KEYS}:
        raise ValueError("the arguments are under an unknown key")
    if not isinstance(arguments, Mapping | None):
        raise ValueError("the arguments are not an object")
    normalized = {"type": "function", "function": {"name": function["name"], "arguments": dict(arguments or {})}}
    return {"id": call["id"]} | normalized if call.get("id") else normalized


def _read_tool(schema: Any) -> dict[str, Any]:
    function = _unwrap_function(schema)
    if function is schema:  # OpenAI's older `functions`, ShareGPT and Anthropic have no wrapper.
        function = {"parameters" if key == "input_schema" else key: schema[key] for key in schema if key != "type"}
        schema = {}
    if isinstance(function.get("parameters"), str):
        function = {**function, "parameters": _decode(function["parameters"]) or {}}
    return {**schema, "function": function} if "type" in schema else {"type": "function", "function": function}


def _unwrap_function(wrapped: Any) -> Mapping[str, Any]:
    function = (_decode(wrapped.get("function")) or wrapped) if isinstance(wrapped, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ValueError("it has no name")
    return function


def _decode(value: Any) -> Any:
    """Parse JSON text, as many times as it was encoded."""
    while isinstance(value, str):
        value = json.loads(value) if value.strip() else None
    return value


def _decode_list(value: Any) -> list[Any]:
    """Parse a list of objects, or a single one. The list and each object may be JSON text."""
    if (value := _decode(value)) is None:
        return []
    return [_decode(item) for item in value] if isinstance(value, list | tuple) else [value]
