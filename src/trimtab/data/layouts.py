"""Finding the prompt and the answer in a row, whatever its columns are called."""

import json
import math
from collections.abc import Collection, Mapping
from typing import Any

from trimtab.core.records import Message, Prompt, Row
from trimtab.data.table import RowError

_PROMPTS = ("prompt", "question", "problem")
_OTHER_PROMPTS = ("messages", "conversations", "instruction")
_ANSWERS = ("answer", "solution", "ground_truth", "output")
_SPEAKERS = {"human": "user", "gpt": "assistant"}
_ROLES = ("system", "developer", "user", "assistant", "tool")


def prompt_columns(columns: Mapping[str, str]) -> Collection[str]:
    """Lower-case names under which a prompt is looked for."""
    return [columns["prompt"].strip().lower()] if "prompt" in columns else _PROMPTS + _OTHER_PROMPTS


def find_column(row: Row, name: str) -> str | None:
    """The column with this name; failing that, with this name in another letter case or with spaces around it."""
    if name in row:
        return name
    matches = [column for column in row if column.strip().lower() == name.strip().lower()]
    if len(matches) > 1:
        raise RowError(f"the columns {', '.join(matches)} differ only in case or spacing. Rename one.")
    return matches[0] if matches else None


def missing_column(row: Row, name: str, role: str) -> RowError:
    return RowError(f'no "{name}" column (found: {", ".join(row) or "none"}). Set data.columns.{role}.')


class Layouts:
    """Reads roles out of rows. Rows of one file mostly share their columns, so each set is worked out once."""

    def __init__(self, columns: Mapping[str, str]) -> None:
        self._columns = columns
        self._known: dict[tuple[str, ...], dict[str, str]] = {}

    def roles(self, row: Row) -> dict[str, Any]:
        """Values by role. `prompt` is text, messages, or None if it is empty."""
        names = tuple(row)
        if names not in self._known:
            if len(self._known) > 1000:
                self._known.clear()
            self._known[names] = self._assign(row)
        layout = self._known[names]
        roles = {role: row[column] for role, column in layout.items()}
        column = layout["prompt"].strip().lower()
        roles["prompt"] = prompt = _prompt(roles["prompt"], is_chat=column in ("messages", "conversations"))
        if isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
            # A finished conversation: the model is to write its last turn.
            roles["prompt"] = _prompt(prompt[:-1], is_chat=True)
            roles.setdefault("answer", prompt[-1]["content"])
        if column == "instruction" and isinstance(prompt, str) and (extra := row.get(find_column(row, "input") or "")):
            roles["prompt"] = f"{prompt}\n\n{extra}"
        if isinstance(verl := row.get("reward_model"), Mapping) and "ground_truth" in verl:
            roles["answer"] = roles["answer"] if "answer" in self._columns else verl["ground_truth"]
        return roles

    def _assign(self, row: Row) -> dict[str, str]:
        if not all(isinstance(name, str) for name in row):
            raise RowError("column names must be text.")
        layout = {}
        for role, name in self._columns.items():
            if (column := find_column(row, name)) is None:
                raise missing_column(row, name, role)
            layout[role] = column
        if "prompt" not in layout:
            layout["prompt"] = _prompt_column(row)
        if "answer" not in layout and (column := next(filter(None, (find_column(row, n) for n in _ANSWERS)), None)):
            layout["answer"] = column
        return layout


def _prompt_column(row: Row) -> str:
    if "reward_model" in row and "prompt" in row:
        return "prompt"
    for names in (_PROMPTS, _OTHER_PROMPTS):
        found = [column for column in row if column.strip().lower() in names]
        if len(found) > 1:
            raise RowError(
                f"the prompt could be {' or '.join(found)} (columns: {', '.join(row)}). Set data.columns.prompt."
            )
        if found:
            return found[0]
    raise missing_column(row, "prompt", "prompt")


def _prompt(value: Any, *, is_chat: bool) -> Prompt | None:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    if isinstance(value, str) and is_chat and value.lstrip().startswith("["):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise RowError("the messages are not valid JSON. Write a list of {role, content} objects.") from None
    if isinstance(value, str):
        return _checked(value) if value.strip() else None
    if not isinstance(value, list | tuple):
        raise RowError(f"the prompt is a {type(value).__name__}. Write it as text, or as a list of chat messages.")
    messages = [_message(item, number) for number, item in enumerate(value, start=1)]
    return messages if any(m["content"].strip() for m in messages if m["role"] != "system") else None


def _message(item: Any, number: int) -> Message:
    if not isinstance(item, Mapping):
        raise RowError(f"message {number} of the prompt is not an object. Give it a role and a content.")
    message = {str(key).lower(): value for key, value in item.items() if value is not None}
    speaker = str(message.pop("role", None) or message.pop("from", "")).strip().lower()
    if (role := _SPEAKERS.get(speaker, speaker)) not in _ROLES:
        raise RowError(f"message {number} has the role {speaker!r}. Use one of {', '.join(_ROLES)}.")
    if not {"content", "value", "tool_calls"} & {str(key).lower() for key in item}:
        raise RowError(f'message {number} has no "content" (found: {", ".join(map(str, item))}). Add it.')
    content = message.pop("content", None) or message.pop("value", "")
    if isinstance(content, list) and all(isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise RowError(f"the content of message {number} is not text. Only text can be trained on.")
    return {"role": role, "content": _checked(content)} | message


def _checked(text: str) -> str:
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError as error:
        raise RowError(f"the prompt holds half a character ({text[error.start]!a}). Remove it.") from None
    return text
