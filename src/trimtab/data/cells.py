"""The cells of one row, read by role. These parts of a row mean the same to every algorithm."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from trimtab.core.records import Message, Prompt, Row
from trimtab.data import columns as c
from trimtab.data import unmapped_columns
from trimtab.data.errors import RowError
from trimtab.data.images import ImageLoader
from trimtab.data.message_formats import MessageRules, is_blank, is_empty, read_flag, without_reasoning
from trimtab.data.messages import as_messages, text_or_messages
from trimtab.data.tool_calls import read_tools


@dataclass(slots=True)
class Cells:
    """One row, with its cells by role."""

    row: Row
    layout: c.Layout
    values: Mapping[str, Any]
    image_loader: ImageLoader
    rules: MessageRules
    is_strict: bool
    """False for a stored run that keeps the first version's reading."""

    def get(self, role: str) -> Any:
        return self.values.get(role)

    def images(self) -> list[Any]:
        has_column = "image" in self.layout or "images" in self.layout
        return c.images_beside(self.row, self.layout) if has_column else []

    def request(self) -> Mapping[str, Any] | None:
        """OpenAI's preference layout holds the messages and the tools in one object."""
        prompt = self.values.get("prompt")
        return prompt if isinstance(prompt, dict) and "messages" in prompt else None

    def tools(self) -> list[Any] | None:
        if (request := self.request()) and not is_empty(request.get("tools")):
            return read_tools(request["tools"], self.layout["prompt"])
        return None if is_blank(tools := self.get("tools")) else read_tools(tools, self.layout["tools"])

    def template_args(self) -> dict[str, Any]:
        args = self.get("chat_template_kwargs")
        if args is None and "enable_thinking" not in self.values:
            return {}
        with suppress(ValueError, RecursionError):
            args = json.loads(args) if isinstance(args, str) else args
        if not is_blank(args) and not isinstance(args, Mapping):
            column = self.layout["chat_template_kwargs"]
            raise RowError(f'the column "{column}" is not a JSON object. Write one, or set data.ignore: [{column}].')
        args = {"enable_thinking": read_flag(self.get("enable_thinking"))} | ({} if is_blank(args) else dict(args))
        return {str(name): value for name, value in args.items() if value is not None}

    def prompt(self) -> Prompt | None:
        """Read the prompt with its suffix. None if it is empty."""
        value = self.get("prompt")
        is_chat = is_chat_column(self.layout["prompt"]) or (self.is_strict and _is_json_chat(value))
        if self.request() is not None:
            value = value["messages"]
        prompt = text_or_messages(value, "prompt", self.rules, is_chat=is_chat)
        if prompt is None and self.is_strict and isinstance(suffix := self.get("prompt_suffix"), str):
            return text_or_messages(suffix, "prompt")
        return prompt and self.with_suffix(prompt)

    def with_suffix(self, prompt: Any) -> Any:
        """Add Alpaca's `input`, or another column with the role `prompt_suffix`, to the user's last words."""
        if is_empty(suffix := self.get("prompt_suffix")):
            return prompt
        if isinstance(suffix, list | tuple) and self.is_strict:
            suffix = "\n".join(map(str, suffix))
        if isinstance(prompt, str):
            return text_or_messages(f"{prompt}\n\n{suffix}", "prompt")
        asked = max((i for i, message in enumerate(prompt) if message["role"] == "user"), default=None)
        if asked is None or not isinstance(prompt[asked]["content"], str):
            column = self.layout["prompt_suffix"]
            raise RowError(f'the column "{column}" has no user\'s text to follow. Set data.ignore: [{column}].')
        longer = prompt[asked] | {"content": self.with_suffix(prompt[asked]["content"])}
        return [*prompt[:asked], longer, *prompt[asked + 1 :]]

    def answer(self, role: str, name: str, *, is_chat: bool = False) -> Prompt | None:
        """Read the cell of an answer or a text. `name` is what an error calls it."""
        value = self.get(role)
        if isinstance(value, int | float) and not is_blank(value):
            value = json.dumps(value)
        elif isinstance(value, Mapping) and ("role" in value or "from" in value):
            value = [value]
        elif isinstance(value, str) and _is_json_chat(value):
            is_chat = is_chat or '"assistant"' in value or '"gpt"' in value
        elif isinstance(value, str) and name != "text" and "reasoning" in self.rules.ignored and not is_chat:
            value = without_reasoning(value)
        return text_or_messages(value, name, self.rules, is_chat=is_chat)

    def with_context(self, messages: list[Message]) -> list[Message]:
        """Put the row's system prompt and history before its messages. Returns the same list if it has neither."""
        if not is_empty(self.get("history")) and (history := self._history()):
            start = int(messages[0]["role"] == "system")
            messages = messages[:start] + history + messages[start:]
        if is_empty(system := self.get("system")) or "system_messages" in self.rules.ignored:
            return messages
        if isinstance(system, list | tuple):  # Alone, a system message would count as an empty conversation.
            system = [*system, {"role": "user", "content": "."}]
        read = text_or_messages(system, "system prompt", self.rules)
        opening = read[:-1] if isinstance(read, list) else as_messages(read or "", "system")
        if messages[0]["role"] != "system":
            return opening + messages
        if self.is_strict and not unmapped_columns.is_within([m["content"] for m in opening], messages[:1]):
            column = self.layout["system"]
            raise RowError(
                f'the row has a system message, and another in the column "{column}". '
                f"Keep one, or set data.ignore: [{column}]."
            )
        return messages

    def _history(self) -> list[Message]:
        column, history = self.layout["history"], self.get("history")
        with suppress(ValueError, RecursionError):
            history = json.loads(history) if isinstance(history, str) else history
        items: list[Any] = []
        for item in history if isinstance(history, list | tuple) else [None]:
            if isinstance(item, list | tuple) and len(item) == 2:
                items += [{"role": "user", "content": item[0]}, {"role": "assistant", "content": item[1]}]
            elif isinstance(item, Mapping):
                items.append(item)
            else:
                raise RowError(
                    f'the column "{column}" is not a list of [question, answer] pairs or of messages. '
                    f"Write one, or set data.ignore: [{column}]."
                )
        return as_messages(text_or_messages(items, "history", self.rules) or [], "user")


def is_chat_column(column: str) -> bool:
    return column.strip().lower() in (*c.CHATS, "conversation")


def _is_json_chat(value: Any) -> bool:
    """A spreadsheet can hold messages only as JSON text."""
    return isinstance(value, str) and value.startswith(('[{"role":', '[{"from":', '[{"content":')) and value[-1] == "]"
