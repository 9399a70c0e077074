"""Finding what a chat template leaves out of a conversation.

A template may escape, trim or move a text, so the text itself cannot be looked for. Instead the template is given a
conversation of the same structure, with a unique marker in each field. Most rows of a file share a few structures.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from trimtab.core.records import Message
from trimtab.data.errors import RowError
from trimtab.tokenization.reasoning import CLOSE, OPEN

if TYPE_CHECKING:
    from trimtab.tokenization.chat_tokenizer import ChatTokenizer

_READ_KEYS = ("role", "content", "tool_calls", "reasoning_content", "weight", "prefix")
_METADATA_KEYS = (
    *("name", "id", "uuid", "index", "turn", "source", "metadata", "meta", "annotations", "eot", "ipython"),
    *("timestamp", "time", "date", "created", "language", "lang", "country", "state", "header", "hashed_ip"),
    *("redacted", "toxic", "model", "temperature", "top_p", "seed", "usage", "token_counter", "system_fingerprint"),
    *("finish_reason", "stop_reason", "logprobs", "num_tokens"),
)
_METADATA_ENDINGS = ("_id", "_identifier", "_at", "_time", "_timestamp", "_count", "_moderation")
_THINK_TAGS = re.compile(f"({OPEN}|{CLOSE})")
_REMEDIES = {
    "reasoning": (
        "If the template has a variable that turns thinking on, set it in chat.template_args. "
        "Otherwise set another chat.template, or data.ignore: [reasoning] to train without it."
    ),
    "system": "Set another chat.template, or remove chat.system and set data.ignore: [system_messages].",
    "beside": "Set another chat.template, or data.ignore: [text_beside_calls] to train without it.",
    "tools": "Set another chat.template, or data.ignore: [tools] to train without them.",
    "other": "Set another chat.template, or change the row with data.map.",
}


@dataclass(frozen=True)
class Field:
    """A field of a conversation, and the marker that stands in for its text."""

    marker: str
    message: int | None
    """The index of its message, or None for a tool's schema."""
    description: str
    kind: str

    def refusal(self) -> RowError:
        return RowError(f"the chat template leaves out {self.description}. {_REMEDIES[self.kind]}")


class MarkedConversation:
    """A copy of a conversation in which each text is a unique marker."""

    def __init__(self, messages: list[Message], tools: list[Any] | None) -> None:
        self.fields: list[Field] = []
        self._names: dict[str, str] = {}
        self._ids: dict[str, str] = {}
        self.tools = [self._tool(tool["function"], n) for n, tool in enumerate(tools or (), start=1)] or None
        self.messages = [self._message(message, index) for index, message in enumerate(messages)]

    def first_missing(self, text: str, *, reasoning_from: int, exempt: Collection[int] = ()) -> Field | None:
        """Return the first field that the rendered `text` lacks, apart from those of the `exempt` messages.

        A model is served without the reasoning of its earlier turns if its template says so. Reasoning is therefore
        required only from the message `reasoning_from` on.
        """
        for field in self.fields:
            is_past_reasoning = field.kind == "reasoning" and (field.message or 0) < reasoning_from
            if field.marker not in text and field.message not in exempt and not is_past_reasoning:
                return field
        return None

    def _mark(self, message: int | None, description: str, kind: str = "other") -> str:
        self.fields.append(Field(f"zq{len(self.fields)}qz", message, description, kind))
        return self.fields[-1].marker

    def _name(self, name: str) -> str:
        return self._names.setdefault(name, f"tool{len(self._names)}")

    def _id(self, call_id: Any) -> str:
        return self._ids.setdefault(str(call_id), f"call{len(self._ids):05}")

    def _tool(self, function: dict[str, Any], number: int) -> dict[str, Any]:
        description = self._mark(None, f"the schema of tool {number}", "tools")
        parameters = {"type": "object", "properties": {"a": {"type": "string", "description": "A."}}, "required": []}
        marked = {"name": self._name(function["name"]), "description": description, "parameters": parameters}
        return {"type": "function", "function": marked}

    def _message(self, message: Message, index: int) -> Message:
        role, content = message["role"], message["content"]
        place = f"message {index + 1} ({role})"
        marked: Message = {"role": role}
        if "reasoning_content" in message:
            marked["reasoning_content"] = self._mark(index, f"the reasoning of {place}", "reasoning")
        kind = "system" if role == "system" else "beside" if "tool_calls" in message else "other"
        if isinstance(content, str):
            marked["content"] = self._text(content, index, place, kind, can_reason=role == "assistant")
        else:
            marked["content"] = [
                {"type": "image"}
                if part["type"] == "image"
                else {"type": "text", "text": self._text(part["text"], index, place, kind, can_reason=False)}
                for part in content
            ]
        for number, call in enumerate(message.get("tool_calls", ()), start=1):
            arguments = {"a": self._mark(index, f"tool call {number} of {place}")}
            copy = {
                "type": "function",
                "function": {"name": self._name(call["function"]["name"]), "arguments": arguments},
            }
            marked.setdefault("tool_calls", []).append({"id": self._id(call["id"])} | copy if "id" in call else copy)
        if "tool_call_id" in message:
            marked["tool_call_id"] = self._id(message["tool_call_id"])
        if role == "tool" and "name" in message:
            marked["name"] = self._name(str(message["name"]))
        return marked

    def _text(self, text: str, index: int, place: str, kind: str, *, can_reason: bool) -> str:
        """Templates cut an answer at its `<think>` tags, so these stay, with a marker for each stretch between them."""
        pieces = _THINK_TAGS.split(text) if can_reason and "think>" in text else [text]
        end_of_reasoning = max((number for number, piece in enumerate(pieces) if piece == CLOSE), default=0)
        marked = []
        for number, piece in enumerate(pieces):
            if number % 2 or not piece or piece.isspace():
                marked.append(piece)
            elif number < end_of_reasoning:
                marked.append(self._mark(index, f"the reasoning of {place}", "reasoning"))
            else:
                marked.append(self._mark(index, f"the text of {place}", kind))
        return "".join(marked)


def structure_of(messages: list[Message], tools: list[Any] | None) -> str:
    """Return a key that is the same for conversations that a template treats alike."""
    if not tools and all(map(_is_only_text, messages)):
        return " ".join([message["role"] for message in messages])
    marked = MarkedConversation(messages, tools)
    return repr((marked.messages, marked.tools))


def _is_only_text(message: Message) -> bool:
    text = message["content"]
    return len(message) == 2 and isinstance(text, str) and bool(text) and not text.isspace() and "think>" not in text


def check_keys(tokenizer: "ChatTokenizer", messages: list[Message]) -> None:
    """Refuse the keys of a message that neither trimtab nor the chat template reads."""
    for number, message in enumerate(messages, start=1):
        if len(message) == 2:
            continue
        unread = [
            key
            for key, value in message.items()
            if key not in _READ_KEYS and key not in _METADATA_KEYS and value not in (None, "", [], {})
            if not key.endswith(_METADATA_ENDINGS) and not tokenizer.template_reads(key)
        ]
        if unread:
            raise RowError(
                f"message {number} ({message['role']}) has {', '.join(unread)}, which the chat template does not read. "
                f"Move that into the content, or set data.ignore: [{', '.join(unread)}]."
            )
