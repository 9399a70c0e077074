"""Reads the cells of a row that mean the same to every algorithm: its prompt, history, images and tools."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeGuard

from trimtab.core.records import Message, Prompt, Row
from trimtab.data.columns import IMAGE_NAMES, ColumnMap, is_chat_column
from trimtab.data.errors import RowError, or_ignore
from trimtab.data.images import ImageLoader
from trimtab.data.message_formats import (
    ParseOptions,
    drop_reasoning,
    is_blank,
    is_empty,
    read_flag,
    read_messages,
    read_tools,
)
from trimtab.data.messages import as_messages, attach_images, text_or_messages
from trimtab.data.unmapped_columns import appears_in


@dataclass(slots=True)
class Cells:
    """One row that is being parsed, with its values by role."""

    row_id: str
    row: Row
    columns: ColumnMap
    values: Mapping[str, Any]
    image_loader: ImageLoader
    options: ParseOptions

    def get(self, role: str) -> Any:
        return self.values.get(role)

    def images(self) -> list[Any]:
        """Return the entries of the image column, such as paths, without loading them."""
        if "image" not in self.columns and "images" not in self.columns:
            return []
        lists = {self.columns[role]: _image_list(self.values[role]) for role in IMAGE_NAMES if role in self.columns}
        filled = [column for column, images in lists.items() if images]
        if len(filled) > 1:
            problem = f"the images could be {' or '.join(filled)}."
            raise RowError(problem, remedy="Set data.columns.image.", unclear_role="image")
        return lists[filled[0]] if filled else []

    def tools(self) -> list[Any] | None:
        if _is_openai_request(request := self.values.get("prompt")) and not is_empty(request.get("tools")):
            return read_tools(request["tools"], self.columns["prompt"])
        return None if is_blank(tools := self.values.get("tools")) else read_tools(tools, self.columns["tools"])

    def template_args(self) -> dict[str, Any]:
        """Return the row's own variables for the chat template."""
        args = self.values.get("chat_template_kwargs")
        if args is None and "enable_thinking" not in self.values:
            return {}
        if is_blank(args := _parse_if_json(args)):
            args = {}
        if not isinstance(args, Mapping):
            column = self.columns["chat_template_kwargs"]
            raise RowError(f'the column "{column}" is not a JSON object.', remedy=or_ignore("Write one", column))
        args = {"enable_thinking": read_flag(self.values.get("enable_thinking")), **args}
        return {str(name): value for name, value in args.items() if value is not None}

    def prompt(self) -> Prompt | None:
        """Return the prompt with its suffix, or None if it is empty."""
        value, is_strict = self.values.get("prompt"), self.options.is_strict
        is_chat = is_chat_column(self.columns["prompt"]) or (is_strict and _is_json_chat(value))
        if _is_openai_request(value):
            value = value["messages"]
        prompt = text_or_messages(value, "prompt", self.options, is_chat=is_chat)
        if prompt is None and is_strict and isinstance(suffix := self.values.get("prompt_suffix"), str):
            return text_or_messages(suffix, "prompt")
        return prompt and self.with_suffix(prompt)

    def with_suffix(self, prompt: Any) -> Any:
        """Append Alpaca's `input`, or another column with the role `prompt_suffix`, to the last user message."""
        if is_empty(suffix := self.values.get("prompt_suffix")):
            return prompt
        if isinstance(suffix, list | tuple) and self.options.is_strict:
            suffix = "\n".join(map(str, suffix))
        if isinstance(prompt, str):
            return text_or_messages(f"{prompt}\n\n{suffix}", "prompt")
        last_user = max((i for i, message in enumerate(prompt) if message["role"] == "user"), default=None)
        if last_user is None or not isinstance(prompt[last_user]["content"], str):
            column = self.columns["prompt_suffix"]
            problem = f'the column "{column}" is added to the last user message, and the row has none that is text.'
            raise RowError(problem, remedy=f"Set data.ignore: [{column}].")
        extended = prompt[last_user] | {"content": self.with_suffix(prompt[last_user]["content"])}
        return [*prompt[:last_user], extended, *prompt[last_user + 1 :]]

    def answer(self, role: str, label: str, *, is_chat: bool = False) -> Prompt | None:
        """Return an answer or a document, or None if it is empty. `label` is what an error calls the cell."""
        value = self.values.get(role)
        if isinstance(value, int | float) and not is_blank(value):
            value = json.dumps(value)
        elif isinstance(value, Mapping) and ("role" in value or "from" in value):
            value = [value]
        elif isinstance(value, str) and _is_json_chat(value):
            is_chat = is_chat or '"assistant"' in value or '"gpt"' in value
        elif isinstance(value, str) and role != "text" and "reasoning" in self.options.ignored and not is_chat:
            value = drop_reasoning(value)
        return text_or_messages(value, label, self.options, is_chat=is_chat)

    def with_context(self, messages: list[Message], *, load_images: bool = True) -> list[Message]:
        """Put the row's system prompt and history before the messages. Returns the same list if it has neither."""

        def loaded(context: list[Message]) -> list[Message]:
            return attach_images(context, [], self.image_loader) if load_images else context

        if not is_empty(self.values.get("history")) and (history := self._history()):
            start = 1 if messages[0]["role"] == "system" else 0
            messages = messages[:start] + loaded(history) + messages[start:]
        if is_empty(system := self.values.get("system")) or "system_messages" in self.options.ignored:
            return messages
        if isinstance(system, list | tuple) and self.options.is_strict:
            system_messages = read_messages(system, "system prompt", self.options)
        else:  # Version 1 takes a list of only system messages for an empty conversation.
            system_messages = as_messages(text_or_messages(system, "system prompt", self.options) or [], "system")
        if messages[0]["role"] != "system":
            return loaded(system_messages) + messages
        if self.options.is_strict and not appears_in([m["content"] for m in system_messages], messages[:1]):
            column = self.columns["system"]
            problem = f'the row has a system message, and another in the column "{column}".'
            raise RowError(problem, remedy=or_ignore("Keep one", column))
        return messages

    def _history(self) -> list[Message]:
        column, history = self.columns["history"], _parse_if_json(self.values.get("history"))
        messages: list[Any] = []
        for item in history if isinstance(history, list | tuple) else [None]:
            if isinstance(item, list | tuple) and len(item) == 2:
                messages += [{"role": "user", "content": item[0]}, {"role": "assistant", "content": item[1]}]
            elif isinstance(item, Mapping):
                messages.append(item)
            else:
                problem = f'the column "{column}" is not a list of [question, answer] pairs or of messages.'
                raise RowError(problem, remedy=or_ignore("Write one", column))
        return as_messages(text_or_messages(messages, "history", self.options) or [], "user")


def _is_openai_request(prompt: Any) -> TypeGuard[dict[str, Any]]:
    """OpenAI's preference format holds the messages and the tools in one object."""
    return isinstance(prompt, dict) and "messages" in prompt


def _is_json_chat(value: Any) -> bool:
    """Whether a cell holds messages as JSON text, which is the only way that a spreadsheet can hold them."""
    return isinstance(value, str) and value.startswith(('[{"role":', '[{"from":', '[{"content":')) and value[-1] == "]"


def _parse_if_json(value: Any) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(value) if isinstance(value, str) else value
    return value


def _image_list(cell: Any) -> list[Any]:
    if isinstance(cell, str) and cell.lstrip().startswith("["):  # A spreadsheet holds a list as JSON or as Python.
        with suppress(ValueError, RecursionError):
            cell = json.loads(cell if '"' in cell else cell.replace("'", '"'))
    return [image for image in (cell if isinstance(cell, list | tuple) else [cell]) if not is_blank(image)]
