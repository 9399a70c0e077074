"""Finds what a chat template leaves out of a conversation.

A template may escape, trim or move a text, so the text itself cannot be looked for. Instead the template is given a
conversation of the same structure, with a unique marker in each field. Most rows of a file share a few structures.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from trimtab.core.reasoning_tags import THINK_CLOSE, THINK_OPEN
from trimtab.core.records import Message
from trimtab.data.errors import RowError
from trimtab.tokenization.chat_template import ChatTemplate, Tools

_READ_KEYS = ("role", "content", "tool_calls", "reasoning_content", "weight", "prefix")
_METADATA_KEYS = (
    *("name", "id", "uuid", "index", "turn", "source", "metadata", "meta", "annotations", "eot", "ipython"),
    *("timestamp", "time", "date", "created", "language", "lang", "country", "state", "header", "hashed_ip"),
    *("redacted", "toxic", "model", "temperature", "top_p", "seed", "usage", "token_counter", "system_fingerprint"),
    *("finish_reason", "stop_reason", "logprobs", "num_tokens"),
)
_METADATA_ENDINGS = ("_id", "_identifier", "_at", "_time", "_timestamp", "_count", "_moderation")
_THINK_TAGS = re.compile(f"({THINK_OPEN}|{THINK_CLOSE})")
_REMEDIES = {
    "reasoning": (
        "If the template has a variable that turns thinking on, set it in chat.template_args. "
        "Otherwise set another chat.template, or data.ignore: [reasoning] to train without it."
    ),
    "system": "Set another chat.template, or remove chat.system and set data.ignore: [system_messages].",
    "beside_calls": "Set another chat.template, or data.ignore: [text_beside_calls] to train without it.",
    "tools": "Set another chat.template, or data.ignore: [tools] to train without them.",
    "other": "Set another chat.template, or change the row with data.map.",
}


@dataclass(frozen=True)
class MarkedField:
    """A field of a conversation, and the marker that replaces its text."""

    marker: str
    message: int | None
    """The index of its message, or None for a tool's schema."""
    description: str
    kind: str
    """A key of `_REMEDIES`."""

    def error(self, context: str = "") -> RowError:
        return RowError(f"{context}the chat template leaves out {self.description}.", remedy=_REMEDIES[self.kind])


class MarkedConversation:
    """A copy of a conversation in which each text is a unique marker."""

    def __init__(self, messages: list[Message], tools: Tools) -> None:
        self.fields: list[MarkedField] = []
        self._names: dict[str, str] = {}
        self._ids: dict[str, str] = {}
        self.tools = [self._mark_tool(tool["function"], n) for n, tool in enumerate(tools or (), start=1)] or None
        self.messages = [self._mark_message(message, index) for index, message in enumerate(messages)]

    def first_missing(self, text: str, *, reasoning_from: int, exempt: Collection[int] = ()) -> MarkedField | None:
        """Return the first field that the rendered `text` lacks, apart from those of the `exempt` messages.

        A model is served without the reasoning of its earlier turns if its template says so. Reasoning is therefore
        required only from the message `reasoning_from` on.
        """
        for field in self.fields:
            is_past_reasoning = field.kind == "reasoning" and (field.message or 0) < reasoning_from
            if field.marker not in text and field.message not in exempt and not is_past_reasoning:
                return field
        return None

    def _new_marker(self, message: int | None, description: str, kind: str = "other") -> str:
        self.fields.append(MarkedField(f"zq{len(self.fields)}qz", message, description, kind))
        return self.fields[-1].marker

    def _tool_name(self, name: str) -> str:
        return self._names.setdefault(name, f"tool{len(self._names)}")

    def _call_id(self, call_id: Any) -> str:
        return self._ids.setdefault(str(call_id), f"call{len(self._ids):05}")

    def _mark_tool(self, function: dict[str, Any], number: int) -> dict[str, Any]:
        description = self._new_marker(None, f"the schema of tool {number}", "tools")
        parameters = {"type": "object", "properties": {"a": {"type": "string", "description": "A."}}, "required": []}
        marked = {"name": self._tool_name(function["name"]), "description": description, "parameters": parameters}
        return {"type": "function", "function": marked}

    def _mark_message(self, message: Message, index: int) -> Message:
        role, content = message["role"], message["content"]
        where = f"message {index + 1} ({role})"
        marked: Message = {"role": role}
        if "reasoning_content" in message:
            marked["reasoning_content"] = self._new_marker(index, f"the reasoning of {where}", "reasoning")
        kind = "beside_calls" if "tool_calls" in message else "other"
        if role == "system":
            kind = "system"
        if isinstance(content, str):
            marked["content"] = self._mark_text(content, index, where, kind, can_reason=role == "assistant")
        else:
            marked["content"] = [
                {"type": "image"}
                if part["type"] == "image"
                else {"type": "text", "text": self._mark_text(part["text"], index, where, kind, can_reason=False)}
                for part in content
            ]
        for number, call in enumerate(message.get("tool_calls", ()), start=1):
            arguments = {"a": self._new_marker(index, f"tool call {number} of {where}")}
            function = {"name": self._tool_name(call["function"]["name"]), "arguments": arguments}
            call_id = {"id": self._call_id(call["id"])} if "id" in call else {}
            marked.setdefault("tool_calls", []).append(call_id | {"type": "function", "function": function})
        if "tool_call_id" in message:
            marked["tool_call_id"] = self._call_id(message["tool_call_id"])
        if role == "tool" and "name" in message:
            marked["name"] = self._tool_name(str(message["name"]))
        return marked

    def _mark_text(self, text: str, index: int, where: str, kind: str, *, can_reason: bool) -> str:
        """Mark a text. Templates split an answer at its `<think>` tags, so those stay, with markers between them."""
        parts = _THINK_TAGS.split(text) if can_reason and "think>" in text else [text]
        end_of_reasoning = max((number for number, part in enumerate(parts) if part == THINK_CLOSE), default=0)
        marked = []
        for number, part in enumerate(parts):
            if number % 2 or not part or part.isspace():
                marked.append(part)
            elif number < end_of_reasoning:
                marked.append(self._new_marker(index, f"the reasoning of {where}", "reasoning"))
            else:
                marked.append(self._new_marker(index, f"the text of {where}", kind))
        return "".join(marked)


def structure_key(messages: list[Message], tools: Tools) -> str:
    """Return a key that is the same for conversations that a template treats alike."""
    if not tools and all(map(_is_only_text, messages)):
        return " ".join([message["role"] for message in messages])
    marked = MarkedConversation(messages, tools)
    return repr((marked.messages, marked.tools))


def _is_only_text(message: Message) -> bool:
    text = message["content"]
    return len(message) == 2 and isinstance(text, str) and bool(text) and not text.isspace() and "think>" not in text


def check_message_keys(template: ChatTemplate, messages: list[Message]) -> None:
    """Raise `RowError` if a message has data under a key that neither trimtab nor the chat template reads."""
    for number, message in enumerate(messages, start=1):
        if len(message) == 2:
            continue
        unread = [
            key
            for key, value in message.items()
            if key not in _READ_KEYS and key not in _METADATA_KEYS and value not in (None, "", [], {})
            if not key.endswith(_METADATA_ENDINGS) and not template.reads_key(key)
        ]
        if unread:
            raise RowError(
                f"message {number} ({message['role']}) has {', '.join(unread)}, which the chat template does not read.",
                remedy=f"Move that into the content, or set data.ignore: [{', '.join(unread)}].",
            )
