"""Rows that carry what is to be learned: documents and conversations for SFT, and pairs for DPO."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trimtab.core.records import Message, Prompt, Row
from trimtab.data import columns as c
from trimtab.data.layouts import prompt_column, read_prompt
from trimtab.data.messages import says_something, text_of, text_or_messages, with_pictures
from trimtab.data.pictures import Album
from trimtab.data.table import RowError


@dataclass(frozen=True)
class Document:
    id: str
    text: str


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    answers: tuple[int, ...]
    """Which messages the model is to learn to write."""
    was_text: bool = False
    """The row gave a prompt and an answer as text, so it makes sense without a chat template too."""
    tools: list[Any] | None = None


@dataclass(frozen=True)
class Dialogue:
    """One conversation to imitate, or a chosen and a rejected one that begin alike."""

    id: str
    sides: tuple[Conversation, ...]


Lesson = Document | Dialogue

_BESIDE = ("tools", *c.IMAGES)
"""Roles that go with any way to read a row."""


class SftReading:
    takes_text_files = True

    def __init__(self, columns: Mapping[str, str]) -> None:
        named = {"completion" if role == "answer" else role: name for role, name in columns.items()}
        self._layouts = c.KnownLayouts(named, _sft_layout)
        self.column_hints = _hints(columns, (*c.PROMPTS, *c.CHATS, "instruction", "text"))

    def read(self, row: Row, name: str, album: Album) -> Lesson | str:
        layout = self._layouts.of(row)
        if "text" in layout:
            text = _answer(row[layout["text"]], "text")
            if isinstance(text, list):
                raise RowError("the text is a list of messages. Name its column in data.columns.messages.")
            if text and c.images_beside(row, layout):  # A caption.
                return _dialogue(name, [_conversation(row, layout, album, "", text)])
            return Document(name, text) if text else "an empty text"
        if "messages" in layout:
            prompt = text_or_messages(row[layout["messages"]], "conversation", is_chat=True)
            if isinstance(prompt, str):
                raise RowError("the conversation is text. Write a list of messages, or set data.columns.text.")
            if prompt is None:
                return "an empty conversation"
            if "completion" not in layout or prompt[-1]["role"] == "assistant":
                return _dialogue(name, [_conversation(row, layout, album, [], prompt)])
        elif (prompt := read_prompt(row, layout["prompt"])) is None:
            return "an empty prompt"
        if (completion := _answer(row[layout["completion"]], "completion")) is None:
            return "an empty completion"
        if _is_whole(completion):
            raise RowError("the completion is a whole conversation. Name its column in data.columns.messages.")
        return _dialogue(name, [_conversation(row, layout, album, prompt, completion)])


class DpoReading:
    takes_text_files = False

    def __init__(self, columns: Mapping[str, str]) -> None:
        self._layouts = c.KnownLayouts(columns, _dpo_layout)
        self.column_hints = _hints(columns, ("chosen", "rejected"))

    def read(self, row: Row, name: str, album: Album) -> Lesson | str:
        layout = self._layouts.of(row)
        chosen, rejected = (_answer(row[layout[role]], f"{role} answer") for role in ("chosen", "rejected"))
        if chosen is None or rejected is None:
            return "an empty answer"
        if _trimmed(chosen) == _trimmed(rejected):
            return "a chosen answer that equals the rejected one"
        prompt: Prompt | None
        if _is_whole(chosen) or _is_whole(rejected):
            prompt, chosen, rejected = _part_ways(chosen, rejected)
        elif "prompt" not in layout:
            raise c.missing_column(row, "prompt", "prompt", " Or write both answers as whole lists of messages.")
        elif (prompt := read_prompt(row, layout["prompt"])) is None:
            return "an empty prompt"
        return _dialogue(name, [_conversation(row, layout, album, prompt, answer) for answer in (chosen, rejected)])


def _hints(columns: Mapping[str, str], usual: Sequence[str]) -> Sequence[str]:
    return [name.strip().lower() for name in columns.values()] or usual


def _sft_layout(row: Row, named: c.Layout) -> c.Layout:
    given = {role: column for role, column in named.items() if role not in _BESIDE}
    if "text" in given or "messages" in given:
        return given | _surroundings(row, named)
    others = {column: value for column, value in row.items() if column not in named.values()}
    text = None if given else c.find_column(row, "text")
    prompt = given.get("prompt") or c.only_column(others, "prompt", c.PROMPTS, ["instruction"])
    chat = None if given and prompt else c.only_column(others, "messages", c.CHATS)
    completion = given.get("completion")
    if completion is None and (prompt or chat):
        completion = c.only_column(others, "completion", c.COMPLETIONS[:1], c.COMPLETIONS)
    readings = []
    if prompt and completion:
        readings.append({"prompt": prompt, "completion": completion})
    if chat:
        readings.append({"messages": chat} | ({"completion": completion} if completion else {}))
    # Alpaca's own file repeats each row, ready formatted, as `text`.
    if text and not (completion and c.find_column(row, "instruction")):
        readings.append({"text": text})
    if len(readings) > 1:
        keys = " or ".join(
            f"data.columns.{role}: {column}" for role, column in (next(iter(r.items())) for r in readings)
        )
        raise RowError(f"the row can be read in more than one way (columns: {', '.join(row)}). Set {keys}.")
    if readings:
        return readings[0] | _surroundings(row, named)
    hint = c.other_algorithm(row, "sft")
    if prompt or completion:
        role = "completion" if prompt else "prompt"
        raise c.missing_column(row, role, role, hint)
    raise RowError(
        f"SFT needs messages, text, or prompt and completion (found: {', '.join(row) or 'none'}). "
        f"Name yours in data.columns, under those roles.{hint}"
    )


def _dpo_layout(row: Row, given: c.Layout) -> c.Layout:
    layout = given | _surroundings(row, given)
    for role in ("chosen", "rejected"):
        if (column := given.get(role) or c.find_column(row, role)) is None:
            raise c.missing_column(row, role, role, c.other_algorithm(row, "dpo"))
        layout[role] = column
    prompt = given.get("prompt") or prompt_column({name: None for name in row if name not in layout.values()})
    return layout | ({"prompt": prompt} if prompt else {})


def _surroundings(row: Row, given: c.Layout) -> c.Layout:
    usual = {role: column for role in ("system", "tools") if role not in given and (column := c.find_column(row, role))}
    return usual | c.image_columns(row, given) | {role: given[role] for role in _BESIDE if role in given}


def _answer(value: Any, name: str) -> Prompt | None:
    if isinstance(value, int | float) and not (isinstance(value, float) and math.isnan(value)):
        value = json.dumps(value)
    is_one_message = isinstance(value, Mapping) and ("role" in value or "from" in value)
    # A spreadsheet can hold messages only as JSON text.
    is_json_chat = isinstance(value, str) and value.startswith(('[{"role":', '[{"from":')) and '"assistant"' in value
    return text_or_messages([value] if is_one_message else value, name, is_chat=is_json_chat)


def _as_messages(value: Prompt, role: str) -> list[Message]:
    return [{"role": role, "content": value}] if isinstance(value, str) else value


def _trimmed(answer: Prompt) -> list[Message]:
    return [message | {"content": text_of(message["content"]).strip()} for message in _as_messages(answer, "assistant")]


def _is_whole(answer: Prompt) -> bool:
    return not isinstance(answer, str) and answer[0]["role"] != "assistant"


def _part_ways(chosen: Prompt, rejected: Prompt) -> tuple[list[Message], list[Message], list[Message]]:
    """The messages that two whole conversations share, and how each goes on."""
    one, other = _as_messages(chosen, "assistant"), _as_messages(rejected, "assistant")
    fork = next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), 0)
    if not fork or not one[fork]["role"] == other[fork]["role"] == "assistant":
        raise RowError(
            "chosen and rejected do not answer the same prompt. Make them the same up to an assistant's message."
        )
    return one[:fork], one[fork:], other[fork:]


def _conversation(row: Row, layout: c.Layout, album: Album, prompt: Prompt, rest: Prompt) -> Conversation:
    """The assistant's messages in `rest` are the answers."""
    before, after = _as_messages(prompt, "user"), _as_messages(rest, "assistant")
    system = text_or_messages(row[layout["system"]], "system prompt") if "system" in layout else None
    if system and (before or after)[0]["role"] != "system":
        before = _as_messages(system, "system") + before
    messages = with_pictures(before + after, beside := c.images_beside(row, layout), album)
    # A greeting that opens a conversation answers nothing, and a weight of 0 marks a turn as context only.
    asked = next((i for i, message in enumerate(messages) if message["role"] == "user"), len(messages))
    answers = tuple(
        i
        for i in range(max(asked, len(before)), len(messages))
        if messages[i]["role"] == "assistant" and says_something(messages[i]) and messages[i].get("weight") != 0
    )
    tools = _tools(row[layout["tools"]]) if "tools" in layout else None
    was_text = isinstance(prompt, str) and isinstance(rest, str) and not (system or tools or beside)
    return Conversation(messages, answers, was_text, tools)


def _dialogue(name: str, sides: Sequence[Conversation]) -> Dialogue | str:
    return Dialogue(name, tuple(sides)) if all(side.answers for side in sides) else "having no assistant's answer"


def _tools(value: Any) -> list[Any] | None:
    try:
        tools = json.loads(value) if isinstance(value, str) and value.strip() else value
    except (ValueError, RecursionError):
        tools = value
    if tools and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise RowError("the tools are not a list of JSON schemas. Write one, or rename the column.")
    return tools or None
