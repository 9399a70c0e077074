"""Chat messages, from the spellings that datasets use to one form.

A message that has been read has a `role` (system, user, assistant or tool) and a `content`. It may also have
`tool_calls`, `reasoning_content`, and `"weight": 0` if it is not to be learned. Any other key stays as it is, for the
chat template; `models/omissions.py` refuses those that the template does not read.
"""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from trimtab.core.records import Message
from trimtab.data.errors import RowError
from trimtab.data.tool_calls import read_calls

Part = dict[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool")
_SPEAKERS = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("observation", "function", "ipython", "tool_response", "function_response"), "tool"),
}
_CALLERS = ("function_call", "tool_call")
"""Roles by which ShareGPT and ms-swift write an assistant's call."""

_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_CONTENT_KEYS = {"content", "value", "tool_calls", "function_call", "refusal", *_REASONING_KEYS}
_TEXT_TYPES = (None, "text", "input_text", "output_text", "refusal")
_IMAGE_TYPES = ("image", "image_url", "input_image", "image_path")
_IMAGE_KEYS = ("image", "image_url", "url", "path", "bytes", "value", "content")

_LEARN_FLAGS = ("weight", "loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask", "train", "training")
_MAY_BE_A_FLAG = re.compile(r"loss|train|weight|mask|learn|label|skip|ignore|exclude")
_FLAG_VALUES = {
    "true": True,
    "yes": True,
    "1": True,
    "1.0": True,
    "false": False,
    "no": False,
    "0": False,
    "0.0": False,
}


@dataclass(frozen=True)
class MessageRules:
    """What a job needs of the messages that it reads."""

    ignored: frozenset[str] = frozenset()
    """The names in `data.ignore`, in lower case."""
    learned: Literal["none", "assistant", "all"] = "none"
    """Whose messages are in the loss. A flag that this contradicts is refused."""


def read_messages(items: Sequence[Any], name: str, rules: MessageRules) -> list[Message]:
    """Read the list in a cell. `name` is what an error calls that cell."""
    messages: list[Message] = []
    has_developer = False
    for number, item in enumerate(items, start=1):
        if not isinstance(item, (dict, Mapping)):
            raise RowError(f"message {number} of the {name} is not an object. Give it a role and a content.")
        if (
            len(item) == 2
            and item.get("role") in ("system", "user", "assistant")
            and isinstance(item.get("content"), str)
        ):
            messages.append({"role": item["role"], "content": check_text(item["content"], name)})
            continue
        for fields in _turns_in(item, rules):
            _append(messages, fields, number, name, rules)
            has_developer = has_developer or (bool(messages) and messages[-1]["role"] == "developer")
    messages = _with_developer_as_system(messages) if has_developer else messages
    return _without_ignored(messages, rules.ignored) if rules.ignored else messages


def read_flag(value: Any) -> bool | None:
    """Return what a flag says, also as a spreadsheet spells it, or None if it is neither true nor false."""
    return _FLAG_VALUES.get(str(value).strip().lower()) if isinstance(value, int | float | str) else None


def is_blank(value: Any) -> bool:
    """Whether a cell holds nothing. Parquet spells that as a struct of nulls, and pandas as NaN."""
    if isinstance(value, str):
        return not value or value.isspace()
    if value is None or isinstance(value, list):
        return value is None
    if isinstance(value, Mapping):
        return all(item is None for item in value.values())
    return isinstance(value, float) and math.isnan(value)


def is_empty(value: Any) -> bool:
    """Like `is_blank`, and true of an empty list too."""
    return value is None or is_blank(value) or (isinstance(value, list | tuple) and not value)


def check_text(text: str, name: str) -> str:
    """Return the text, unless it has a lone surrogate, which no tokenizer takes."""
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError as error:
        raise RowError(f"the {name} holds half a character ({text[error.start]!a}). Remove it.") from None
    return text


def _turns_in(item: Mapping[Any, Any], rules: MessageRules) -> Iterator[dict[str, Any]]:
    """The fields of a message, with keys in lower case. ms-swift also writes a whole exchange as one object."""
    fields = {str(key).strip().lower(): value for key, value in item.items()}
    if fields and all(_SPEAKERS.get(key, key) in _ROLES for key in fields):
        speakers = sorted(fields, key=lambda key: _ROLES.index(_SPEAKERS.get(key, key)))
        yield from ({"role": key, "content": fields[key]} for key in speakers if fields[key] is not None)
    else:
        yield {key: value for key, value in fields.items() if key not in rules.ignored}


def _append(messages: list[Message], fields: dict[str, Any], number: int, name: str, rules: MessageRules) -> None:
    found = ", ".join(fields)
    has_content = not _CONTENT_KEYS.isdisjoint(fields)
    fields = {key: value for key, value in fields.items() if isinstance(value, str | Mapping) or not is_blank(value)}
    speaker = str(_take(fields, "role", "from") or "").strip().lower()
    role = "assistant" if speaker in _CALLERS else _SPEAKERS.get(speaker, speaker)
    if role not in _ROLES:
        raise RowError(f"message {number} has the role {speaker!r}. Use one of {', '.join(_ROLES)}.")
    if not has_content:
        raise RowError(f'message {number} has no "content" (found: {found}). Add it.')

    content = _take(fields, "content", "value", "refusal")
    calls = read_calls(fields.pop("tool_calls", None), number) + read_calls(fields.pop("function_call", None), number)
    if speaker in _CALLERS:
        calls, content = calls + read_calls(content, number), None
    parts = _parts(content, role, number, name)
    calls += [call for part in parts if part["type"] == "call" for call in read_calls(part["call"], number)]
    thoughts = [part["text"] for part in parts if part["type"] == "reasoning"]
    thoughts += [fields.pop(key) for key in _REASONING_KEYS if isinstance(fields.get(key), str)]
    if not is_empty(fields.pop("reasoning_content", None)):
        raise RowError(f"the reasoning_content of message {number} is not text. Write it as text.")
    reasoning = "\n\n".join(dict.fromkeys(check_text(text, name) for text in thoughts if text.strip()))
    if role != "assistant" and (calls or reasoning):
        raise RowError(f"message {number} has tool calls or reasoning, and is not the assistant's. Correct its role.")

    is_learned = _is_learned(fields, role, number, rules)
    message = {"role": role, "content": _content(parts)} | fields
    message |= {"tool_calls": calls} if calls else {}
    message |= {"reasoning_content": reasoning} if reasoning else {}
    message |= {} if is_learned else {"weight": 0}

    results = [_tool_result(part, number, name) for part in parts if part["type"] == "result"]
    messages += results
    if speaker in _CALLERS and messages and messages[-1]["role"] == "assistant":
        _join_calls(messages[-1], message, number)
    elif message["content"] or not results:
        messages.append(message)


def _take(fields: dict[str, Any], *keys: str) -> Any:
    """Remove and return the first of these fields that is filled. A second one that differs stays in `fields`."""
    value = next((fields[key] for key in keys if fields.get(key, "") != ""), None)
    for key in keys:
        if fields.get(key, "") in ("", value):
            fields.pop(key, None)
    return value


def _join_calls(turn: Message, calling: Message, number: int) -> None:
    """Add a call that was written as a message of its own to the assistant's turn before it."""
    if turn.get("weight") != calling.get("weight"):
        raise RowError(
            f"message {number} is part of the assistant's turn before it, and only one of them is to be learned. "
            "Mark both alike, or name the flag in data.ignore."
        )
    turn |= {key: value for key, value in calling.items() if key not in turn} | {
        "tool_calls": [*turn.get("tool_calls", ()), *calling.get("tool_calls", ())]
    }


def _is_learned(fields: dict[str, Any], role: str, number: int, rules: MessageRules) -> bool:
    """Remove a message's training flags from `fields`, and return False if they keep it out of the loss."""
    if rules.learned == "none":
        flags = {key: fields.pop(key, None) for key in (*_LEARN_FLAGS, "masked")}
        return flags["weight"] != 0
    flags = {key: fields.pop(key) for key in list(fields) if _MAY_BE_A_FLAG.search(key)}
    is_learned = True
    for key, value in flags.items():
        if is_empty(value):
            continue
        remedy = f"or set data.ignore: [{key}]."
        says = read_flag(value)
        if says is None or key not in (*_LEARN_FLAGS, "masked"):
            raise RowError(
                f'message {number} has "{key}": {str(value)[:40]}, which may say how to learn it. A turn is learned '
                f'whole or not at all: write "weight": 0 or 1, {remedy}'
            )
        says = not says if key == "masked" else says
        if says and role != "assistant" and rules.learned != "all":
            raise RowError(
                f'message {number} is marked to be learned ("{key}"), and is not the assistant\'s. '
                f"Set data.train_on: all, {remedy}"
            )
        if not says and rules.learned == "all":
            raise RowError(
                f'message {number} is marked not to be learned ("{key}"), and data.train_on is all. '
                f"Remove data.train_on, {remedy}"
            )
        is_learned &= says
    return is_learned or role != "assistant"


def _parts(content: Any, role: str, number: int, name: str) -> list[Part]:
    """The content as parts of the types text, image, reasoning, call and result."""
    if isinstance(content, int | float):
        content = None if is_blank(content) else json.dumps(content)
    if isinstance(content, str | None):
        return [{"type": "text", "text": check_text(content or "", name)}]
    parts = [_part(item, number, name) for item in content] if isinstance(content, list | tuple) else [None]
    if None not in parts:
        return [part for part in parts if part]
    if role == "tool" and all(part is None for part in parts):  # A result that was saved as the value that it is.
        with suppress(TypeError):
            return _parts(json.dumps(content, ensure_ascii=False), role, number, name)
    raise RowError(f"the content of message {number} is not text or images. Nothing else can be trained on.")


def _part(item: Any, number: int, name: str) -> Part | None:
    """Return None for what is no known part. Parquet gives every part the keys of all others, as nulls."""
    given = {key: value for key, value in item.items() if value is not None} if isinstance(item, Mapping) else {}
    kind = given.get("type", "image" if "image" in given else None)
    if kind in _IMAGE_TYPES:
        return _image_part(given)
    if kind in ("tool_call", "tool_use"):
        return {"type": "call", "call": given.get("value") or given.get("tool_call") or given}
    if kind == "tool_result":
        return {"type": "result", "id": given.get("tool_use_id"), "content": given.get("content")}
    keys = ("text", "value", "content", "refusal", *_REASONING_KEYS) if kind else ("text",)
    texts = [given[key] for key in keys if isinstance(given.get(key), str)]
    if not texts or kind not in (*_TEXT_TYPES, *_REASONING_KEYS):
        return None
    for flag in (key for key in given if _MAY_BE_A_FLAG.search(str(key).lower())):
        if flag not in _LEARN_FLAGS or not read_flag(given[flag]):
            raise RowError(
                f'a part of message {number} has "{flag}", and a turn is learned whole or not at all. '
                'With data.map, move it to the message as "weight": 0 or 1.'
            )
    text = check_text(next(filter(None, texts), ""), name)
    return {"type": "text" if kind in _TEXT_TYPES else "reasoning", "text": text}


def _image_part(given: Mapping[str, Any]) -> Part:
    if isinstance(source := given.get("source"), Mapping):  # Anthropic's form.
        inline = f"data:{source.get('media_type')};base64,{source.get('data')}"
        return {"type": "image", "image": source.get("url") or inline}
    for key in _IMAGE_KEYS:
        if not is_blank(given.get(key)):
            return {"type": "image", "image": given[key]}
    return {"type": "image"} | ({"index": given["index"]} if "index" in given else {})


def _content(parts: list[Part]) -> str | list[Part]:
    shown = [part for part in parts if part["type"] in ("text", "image")]
    return shown if any(part["type"] == "image" for part in shown) else "".join(part["text"] for part in shown)


def _tool_result(part: Part, number: int, name: str) -> Message:
    """Anthropic's transcripts hold a tool's result as a part of the user's message."""
    message = {"role": "tool", "content": _content(_parts(part["content"], "tool", number, name))}
    return message | ({"tool_call_id": part["id"]} if part["id"] else {})


def _with_developer_as_system(messages: list[Message]) -> list[Message]:
    """Most templates have no developer role, and show one system message. So the two are joined where both occur."""
    result: list[Message] = []
    previous = None
    for message in messages:
        role, content = message["role"], message["content"]
        if {previous, role} == {"system", "developer"} and {type(content), type(result[-1]["content"])} == {str}:
            result[-1] = message | result[-1] | {"content": f"{result[-1]['content']}\n\n{content}"}
        else:
            result.append(message | {"role": "system"} if role == "developer" else message)
        previous = role
    return result


def _without_ignored(messages: list[Message], ignored: frozenset[str]) -> list[Message]:
    """Apply the names in `data.ignore` that stand for a kind of content, and not for one key."""
    kept = [message for message in messages if message["role"] != "system" or "system_messages" not in ignored]
    for message in kept:
        if message["role"] != "assistant" or not isinstance(message["content"], str):
            continue
        if "reasoning" in ignored:
            message.pop("reasoning_content", None)
            message["content"] = without_reasoning(message["content"])
        if "text_beside_calls" in ignored and "tool_calls" in message:
            message["content"] = ""
    return kept


def without_reasoning(answer: str) -> str:
    """Return what follows an answer's `</think>`, or all of it if it has none."""
    _, tag, rest = answer.rpartition("</think>")
    return rest.lstrip() if tag else answer
