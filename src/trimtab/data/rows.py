"""Parses rows for RL, SFT and DPO.

A row's prompt, with its system prompt, history, tools and template variables, is read the same way for all three
(`cells.py`). They differ in what follows it: nothing for RL, and an answer or a pair of answers (`sft_dpo_rows.py`).
"""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from trimtab.core.records import Message, Row, Task
from trimtab.data.cells import Cells
from trimtab.data.columns import (
    IMAGE_NAMES,
    ColumnMap,
    columns_named,
    header_hints,
    is_chat_column,
    map_columns,
    missing_column,
    refuse_two_prompt_roles,
    suggest_algorithm,
)
from trimtab.data.errors import RowError
from trimtab.data.images import ImageLoader
from trimtab.data.input_hashes import TurnHashes, hash_turns, single_turn
from trimtab.data.message_formats import ParseOptions, is_blank, is_empty
from trimtab.data.messages import as_messages, attach_images, has_content, text_of
from trimtab.data.parsed_rows import ChatRow, Conversation, Document, ParsedRow, conversations_of
from trimtab.data.sft_dpo_rows import BAD_ANSWER, parse_dpo_row, parse_sft_row
from trimtab.data.trained_columns import ColumnRoles, TrainedColumns
from trimtab.data.unmapped_columns import appears_in, check_skip_flag, check_unmapped, must_be_checked
from trimtab.recipe.algorithm_specs import RowFormat
from trimtab.recipe.data import DataConfig

_IGNORED_BY_VERSION_1 = (
    *("system_prompt", "history", "context", "functions", "function_call"),
    *("chat_template_kwargs", "enable_thinking", "label", "kto_tag"),
)
_ROLES_FOR_REWARDS = ("prompt", "answer", *IMAGE_NAMES)
_SIMPLE_ROLES = {
    RowFormat.PROMPTS: {"prompt"},
    RowFormat.EXAMPLES: {"prompt", "completion"},
    RowFormat.PAIRS: {"prompt", "chosen", "rejected"},
}
_SURROGATE = re.compile("[\ud800-\udfff]")
_MAX_CACHED_SCHEMAS = 1000


class _Schema(NamedTuple):
    """What follows from a row's column names alone. Most rows of a file share it."""

    columns: ColumnMap
    to_check: list[str]
    """The columns that have no role, and must not be left out silently."""
    is_simple: bool
    """Whether the row has only a prompt and its answers, so that the fast path may apply."""
    unused: list[str]
    """The columns that are only metadata."""


class RowParser:
    """Turns rows into what an algorithm with this `row_format` trains on.

    Without `needs_prompt`, a user's environment makes the prompt, from any columns. `is_for_reward` tells whether a
    reward reads a column, which then need not reach the model. `default_system` is `chat.system`. `trained` is
    given if the rows are new to a run, and keeps its prompt to the parts that it had in training. Each task
    gets `source` and `reward_key`.
    """

    def __init__(
        self,
        data: DataConfig,
        row_format: RowFormat,
        *,
        needs_prompt: bool = True,
        is_for_reward: Callable[[str], bool] | None = None,
        default_system: str | None = None,
        trained: TrainedColumns | None = None,
        source: str | None = None,
        reward_key: str = "reward",
    ) -> None:
        self.source, self.reward_key = source, reward_key
        self.row_format = row_format
        self.header_hints = header_hints(row_format, data.columns)
        self.unused_columns: dict[str, None] = {}
        """The columns that were treated as metadata, in the order in which they were first seen."""
        self.column_roles: ColumnRoles = {}
        self._data, self._needs_prompt, self._trained = data, needs_prompt, trained
        self._is_for_reward, self._default_system = is_for_reward, default_system
        self._options = _parse_options(data, row_format)
        self._schemas: dict[tuple[str, ...], _Schema] = {}

    def parse(self, row: Row, number: int, image_loader: ImageLoader) -> ParsedRow | str:
        """Return the parsed row, or the reason to drop it. `number` is the id of a row that has none of its own."""
        columns, to_check, is_simple, _ = self.schema_of(tuple(row))
        values = {role: row[column] for role, column in columns.items()}
        row_id = str(number if "id" not in values or is_blank(values["id"]) else values["id"])
        if is_simple and (simple := self._parse_simple(row_id, row, values)):
            return simple

        cells = Cells(row_id, row, columns, values, image_loader, self._options)
        parsed: ParsedRow | str
        if self.row_format == RowFormat.PROMPTS:
            parsed = _parse_rl_row(cells, needs_prompt=self._needs_prompt)
            if isinstance(parsed, Task):
                parsed = replace(parsed, source=self.source, reward_key=self.reward_key)
        else:
            parsed = parse_sft_row(cells) if self.row_format == RowFormat.EXAMPLES else parse_dpo_row(cells)
        if to_check and isinstance(parsed, Document):
            for column in to_check:
                check_skip_flag(column, row[column])
        elif to_check and not isinstance(parsed, str):
            messages = [message for conversation in conversations_of(parsed) for message in conversation.messages]
            for column in to_check:
                check_unmapped(column, row[column], messages)
        return parsed

    def schema_of(self, names: tuple[str, ...]) -> _Schema:
        """Return how a row with these columns is read, and note their roles in `column_roles`."""
        if names not in self._schemas:
            if len(self._schemas) > _MAX_CACHED_SCHEMAS:
                self._schemas.clear()
            self._schemas[names] = self._schema(names)
            for role, column in self._schemas[names].columns.items():
                if column not in self.column_roles.setdefault(role, []):
                    self.column_roles[role].append(column)
        return self._schemas[names]

    def needed(self, columns: Collection[str], row: Row) -> list[str]:
        """Return those of these columns of an unmapped row that the model, a reward or the user's code may read."""
        ignored = columns_named(columns, self._data.ignore)
        if self._data.map is not None:
            return [column for column in columns if column not in ignored]
        schema = self.schema_of(tuple(row))
        unread = {*schema.unused, *ignored} - {*schema.columns.values()}
        return [column for column in columns if column not in unread]

    def hash_inputs(self, parsed: ParsedRow) -> list[TurnHashes]:
        """Hash what the model is given before each answer, up to the last one that it learns or writes."""
        if isinstance(parsed, Task) and (not self._needs_prompt or not is_blank(parsed.row.get("mcp_config"))):
            # What an environment shows the model may depend on any column.
            values = {column: value for column, value in parsed.row.items() if column.strip().lower() != "id"}
            return single_turn(hash(repr(sorted(values.items()))))
        return hash_turns(parsed, self._default_system, learns_last_only=self._data.train_on == "last")

    def _schema(self, names: tuple[str, ...]) -> _Schema:
        data, ignored, is_rl = self._data, self._options.ignored, self.row_format == RowFormat.PROMPTS
        if self._trained and self._needs_prompt and "mcp_config" not in names and all(type(n) is str for n in names):
            names = self._trained.visible(names, data.columns, ignored)
        configured = data.columns
        if not self._needs_prompt and "prompt" in names and "prompt" not in ignored and "messages" not in configured:
            configured = {"prompt": "prompt"} | configured  # Beside it, a column such as `question` is for `reset`.
        columns = map_columns(names, self.row_format, configured, ignored)
        if self._options.is_strict:
            refuse_two_prompt_roles({role: column for role, column in columns.items() if role in data.columns})
        if not self._needs_prompt:
            kept_roles = ("id", "prompt", "answer", "reward_model", "chat_template_kwargs", *IMAGE_NAMES, *data.columns)
            columns = {role: column for role, column in columns.items() if role in kept_roles}
            if {"env", "id", "slug"} <= set(names) and "id" not in data.columns:
                columns["id"] = "slug"  # A task of hud 0.6 has the name of its template in `id`.
        elif is_rl and "prompt" not in columns:
            if {"env", "id"} <= set(names):
                raise RowError("this is a task of hud 0.6.", remedy="Set env.hud to the Python that has hud installed.")
            raise missing_column(names, "prompt", suggest_algorithm(names, RowFormat.PROMPTS))
        elif "mcp_config" in names and columns.get("system") == "system_prompt":
            del columns["system"]  # The environment of a hud task adds it.

        unmapped = [name for name in names if name not in columns.values() and name.strip().lower() not in ignored]
        if is_for_reward := self._is_for_reward:
            unmapped = [name for name in unmapped if not (is_for_reward(name) or is_for_reward(name.strip().lower()))]
        is_hud_task = is_rl and "mcp_config" in names
        has_environment = is_hud_task or (is_rl and not self._needs_prompt)
        if not has_environment and len(self.unused_columns) < _MAX_CACHED_SCHEMAS:
            self.unused_columns |= dict.fromkeys(name for name in unmapped if name != "path")

        to_check = []
        if self._options.is_strict and self._needs_prompt:
            to_check = [name for name in unmapped if must_be_checked(name, self.row_format)]
        if is_hud_task:
            to_check = [name for name in to_check if name != "system_prompt"]
        if "prompt" in data.columns:  # The user has chosen it over any conversation.
            to_check = [name for name in to_check if not is_chat_column(name)]
        is_simple = (
            columns.keys() - {"id", "answer"} == _SIMPLE_ROLES[self.row_format]
            and not is_chat_column(columns["prompt"])
            and not (to_check or "id" in data.columns or data.ignore)
        )
        return _Schema(columns, to_check, is_simple, [] if has_environment else unmapped)

    def _parse_simple(self, row_id: str, row: Row, values: dict[str, Any]) -> Task | ChatRow | None:
        """The fast path for the commonest rows. Returns None unless the prompt and the answers are ordinary text."""
        prompt = values["prompt"]
        if not _is_ordinary_text(prompt):
            return None
        if self.row_format == RowFormat.PROMPTS:
            roles = {role: value for role, value in values.items() if role != "id"}
            return Task(row_id, prompt, row, roles, source=self.source, reward_key=self.reward_key)
        is_pair = self.row_format == RowFormat.PAIRS
        answers = [values["chosen"], values["rejected"]] if is_pair else [values["completion"]]
        if not all(map(_is_ordinary_text, answers)) or (is_pair and answers[0].strip() == answers[1].strip()):
            return None
        user = {"role": "user", "content": prompt}
        conversations = [
            Conversation([user, {"role": "assistant", "content": answer}], (1,), is_text_only=True, text_prompt=prompt)
            for answer in answers
        ]
        return ChatRow(row_id, tuple(conversations))


def _parse_options(data: DataConfig, row_format: RowFormat) -> ParseOptions:
    is_strict = data.reader_version > 1
    ignored = {name.strip().lower() for name in data.ignore}
    learned: Literal["none", "assistant", "all"] = "none"
    if not is_strict:
        ignored.update(_IGNORED_BY_VERSION_1, ("system", "tools") if row_format == RowFormat.PROMPTS else ())
    elif row_format != RowFormat.PROMPTS:
        learned = "all" if data.train_on == "all" else "assistant"
    return ParseOptions(frozenset(ignored), frozenset(data.columns), learned, is_strict)


def _is_ordinary_text(value: Any) -> bool:
    """Whether a cell is text that is not empty, cannot be a JSON list, and has no lone surrogate."""
    if not isinstance(value, str) or not value or value[0] == "[" or value.isspace():
        return False
    return value.isascii() or not _SURROGATE.search(value)


def _parse_rl_row(cells: Cells, *, needs_prompt: bool) -> Task | str:
    """Return the row as a task, or the reason to drop it."""
    configured = cells.options.configured_roles
    roles = {role: value for role, value in cells.values.items() if role in _ROLES_FOR_REWARDS or role in configured}
    if isinstance(verl_reward := cells.get("reward_model"), Mapping) and "ground_truth" in verl_reward:
        roles["answer"] = verl_reward["ground_truth"]
    has_prompt = needs_prompt or isinstance(roles.get("prompt"), str | list | tuple)
    prompt = cells.prompt() if has_prompt else None
    prompt = prompt and attach_images(prompt, cells.images(), cells.image_loader)
    if isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
        *earlier, last = prompt
        if _is_reference_answer(cells, last, roles.get("answer")):
            if "answer" not in roles and str(cells.get("label")).strip().lower() == "false":
                return BAD_ANSWER.format(cells.columns["label"])
            # An empty completion must not match a turn that is only a tool call.
            roles.setdefault("answer", last["content"] or None)
            prompt = earlier if any(has_content(m) for m in earlier if m["role"] != "system") else None
        elif not has_content(last):
            prompt = earlier
    if prompt is None:
        roles.pop("prompt", None)
        return "an empty prompt" if needs_prompt else Task(cells.row_id, "", cells.row, roles)
    roles["prompt"] = prompt
    if not needs_prompt:
        return Task(cells.row_id, prompt, cells.row, roles, template_args=cells.template_args())
    messages = as_messages(prompt, "user")
    if (with_context := cells.with_context(messages)) is not messages:
        prompt = with_context
    if not is_empty(cells.get("history")):  # Without the earlier turns, a judge could not follow the last one.
        roles["prompt"] = with_context
    return Task(cells.row_id, prompt, cells.row, roles, tools=cells.tools(), template_args=cells.template_args())


def _is_reference_answer(cells: Cells, last: Message, answer: Any) -> bool:
    """Whether the assistant turn that ends an RL prompt is a reference answer, and not a prefix to continue."""
    column, configured = cells.columns["prompt"], cells.options.configured_roles
    if not cells.options.is_strict or "messages" in configured:
        return True
    problem = f'the column "{column}" ends with an assistant\'s turn'
    regenerate = f"data.columns.messages: {column} to let the model write that turn"
    if "tool_calls" in last:
        if is_chat_column(column):
            return True
        raise RowError(f"{problem}.", remedy=f"Set {regenerate} anew.")
    if last.get("prefix"):
        return False
    if "prompt" in configured or not is_chat_column(column):
        if _ends_with_answer(last, answer):
            remedy = f'Set {regenerate}, or give it "prefix": true.'
            raise RowError(f"{problem} that gives the answer away.", remedy=remedy)
        return False
    if is_blank(answer) or not has_content(last) or appears_in(answer, [last]):
        return True
    remedy = f"Set data.columns.prompt: {column} to let the model continue it, or {regenerate} anew."
    raise RowError(f"{problem}.", remedy=remedy)


def _ends_with_answer(message: Message, answer: Any) -> bool:
    """Whether a message ends with the answer as a whole word, apart from closing punctuation."""
    text = text_of(message["content"]).rstrip(" \n.$}*")
    answer = "" if is_blank(answer) else str(answer).rstrip(" \n.$}*")
    return bool(answer) and text.endswith(answer) and not re.search(r"\w\Z", text[: -len(answer)][-1:])
