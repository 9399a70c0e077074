"""The one reader of rows, for RL, SFT and DPO.

A row's prompt, with its system prompt, history, tools and template variables, is read the same way for all three. They
differ only in what follows it: nothing, an answer to learn, or a pair of answers.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from os.path import commonprefix
from typing import Any

from trimtab.core.records import Message, Prompt, Row, Task
from trimtab.data import columns as c
from trimtab.data import unmapped_columns
from trimtab.data.cells import Cells, is_chat_column
from trimtab.data.column_roles import column_hints, find_layout
from trimtab.data.errors import RowError
from trimtab.data.images import ImageLoader
from trimtab.data.input_hashes import Turn, hash_turns, only_turn
from trimtab.data.message_formats import MessageRules, is_blank, is_empty, read_flag
from trimtab.data.messages import as_messages, attach_images, says_something, text_of, text_or_messages
from trimtab.data.parsed_rows import ChatRow, Conversation, Document, ParsedRow, conversations_of
from trimtab.recipe.algorithm_specs import RowFormat
from trimtab.recipe.data import DataConfig

_UNREAD_BY_VERSION_1 = (
    *("system_prompt", "history", "context", "functions", "function_call"),
    *("chat_template_kwargs", "enable_thinking", "label", "kto_tag"),
)
_BAD_ANSWER = 'a bad answer ("{}" is false)'
_ROLES_FOR_REWARDS = ("prompt", "answer", *c.IMAGES)
_SIMPLE_ROLES = {
    RowFormat.PROMPTS: {"prompt"},
    RowFormat.EXAMPLES: {"prompt", "completion"},
    RowFormat.PAIRS: {"prompt", "chosen", "rejected"},
}
_SURROGATE = re.compile("[\ud800-\udfff]")
_MOST_LAYOUTS = 1000
_LONGEST_WORD = 30


class RowReader:
    """Turns a row into what a job of one kind trains on."""

    def __init__(
        self,
        data: DataConfig,
        row_format: RowFormat,
        *,
        needs_prompt: bool = True,
        is_for_reward: Callable[[str], bool] | None = None,
        default_system: str | None = None,
    ) -> None:
        """Without `needs_prompt`, a user's environment makes the prompt, of whatever columns it likes.

        `is_for_reward` says whether a reward reads a column, which then need not reach the model.
        `default_system` is the system prompt of a row that has none.
        """
        self.column_hints = column_hints(row_format, data.columns)
        self.takes_text_files = row_format == RowFormat.EXAMPLES
        self.unused_columns: dict[str, None] = {}
        """The columns that were taken for metadata, in the order in which they were met."""
        self._data, self._row_format, self._needs_prompt, self._is_for_reward = (
            data,
            row_format,
            needs_prompt,
            is_for_reward,
        )
        self._default_system = default_system
        self._is_strict = data.reader_version > 1
        ignored = {name.strip().lower() for name in data.ignore}
        if not self._is_strict:
            ignored |= {*_UNREAD_BY_VERSION_1, *(("system", "tools") if row_format == RowFormat.PROMPTS else ())}
        self._rules = MessageRules(frozenset(ignored))
        if self._is_strict and row_format != RowFormat.PROMPTS:
            self._rules = replace(self._rules, learned="all" if data.train_on == "all" else "assistant")
        self._layouts: dict[tuple[str, ...], tuple[c.Layout, list[str], bool]] = {}

    def read(self, row: Row, number: int, image_loader: ImageLoader) -> ParsedRow | str:
        """Return the row's meaning, or the reason to drop it. Raises RowError."""
        layout, unread, is_simple = self._layout(row)
        cells = {role: row[column] for role, column in layout.items()}
        name = str(number if "id" not in cells or is_blank(cells["id"]) else cells["id"])
        if is_simple and (simple := self._simple_row(name, row, cells)):
            return simple
        read = (
            self._task
            if self._row_format == RowFormat.PROMPTS
            else self._sft_row
            if self._row_format == RowFormat.EXAMPLES
            else self._dpo_row
        )
        item = read(name, Cells(row, layout, cells, image_loader, self._rules, self._is_strict))
        if unread and isinstance(item, Document):
            for column in unread:
                unmapped_columns.check_flag(column, row[column])
        elif unread and not isinstance(item, str):
            messages = [message for side in conversations_of(item) for message in side.messages]
            for column in unread:
                unmapped_columns.check_unread(column, row[column], messages)
        return item

    def input_hashes(self, item: ParsedRow) -> list[Turn]:
        """Hash what the model is given before each answer, up to the last that it learns or writes."""
        if isinstance(item, Task) and (not self._needs_prompt or not is_blank(item.row.get("mcp_config"))):
            # What an environment shows the model may depend on any column.
            cells = {column: value for column, value in item.row.items() if column.strip().lower() != "id"}
            return only_turn(hash(repr(sorted(cells.items()))))
        return hash_turns(item, self._default_system, learns_last_only=self._data.train_on == "last")

    def _layout(self, row: Row) -> tuple[c.Layout, list[str], bool]:
        """The row's layout, its columns without a role that must be checked, and whether it may be a `_simple_row`.

        Most rows of a file share these.
        """
        names = tuple(row)
        if names in self._layouts:
            return self._layouts[names]
        layout = find_layout(row, self._row_format, self._data.columns, self._rules.ignored)
        if not self._needs_prompt:
            kept = ("id", "prompt", "answer", "reward_model", "chat_template_kwargs", *c.IMAGES, *self._data.columns)
            layout = {role: column for role, column in layout.items() if role in kept}
        elif self._row_format == RowFormat.PROMPTS and "prompt" not in layout:
            raise c.missing_column(row, "prompt", "prompt", c.other_algorithm(row, RowFormat.PROMPTS))
        elif "mcp_config" in row and layout.get("system") == "system_prompt":
            del layout["system"]  # The environment of a hud task adds it.
        others = [
            name for name in names if name not in layout.values() and name.strip().lower() not in self._rules.ignored
        ]
        if takes := self._is_for_reward:
            others = [name for name in others if not (takes(name) or takes(name.strip().lower()))]
        is_for_environment = self._row_format == RowFormat.PROMPTS and (not self._needs_prompt or "mcp_config" in row)
        if not is_for_environment and len(self.unused_columns) < _MOST_LAYOUTS:
            self.unused_columns |= dict.fromkeys(name for name in others if name != "path")
        unread = [name for name in others if unmapped_columns.matters(name, self._row_format)]
        if self._row_format == RowFormat.PROMPTS and "mcp_config" in row:
            unread = [name for name in unread if name != "system_prompt"]
        if "prompt" in self._data.columns:  # The user has chosen it over any conversation.
            unread = [name for name in unread if not is_chat_column(name)]
        if len(self._layouts) > _MOST_LAYOUTS:
            self._layouts.clear()
        unread = unread if self._is_strict and self._needs_prompt else []
        is_simple = (
            layout.keys() - {"id", "answer"} == _SIMPLE_ROLES[self._row_format]
            and not is_chat_column(layout["prompt"])
            and not (unread or "id" in self._data.columns or self._data.ignore)
        )
        self._layouts[names] = layout, unread, is_simple
        return self._layouts[names]

    def _simple_row(self, name: str, row: Row, cells: dict[str, Any]) -> Task | ChatRow | None:
        """A shortcut for the commonest rows, which have only a prompt and its answers, all as ordinary text."""
        prompt = cells["prompt"]
        if not _is_ordinary_text(prompt):
            return None
        if self._row_format == RowFormat.PROMPTS:
            return Task(name, prompt, row, {role: value for role, value in cells.items() if role != "id"})
        answers = (
            [cells["completion"]] if self._row_format == RowFormat.EXAMPLES else [cells["chosen"], cells["rejected"]]
        )
        if not all(map(_is_ordinary_text, answers)) or (len(answers) == 2 and answers[0].strip() == answers[1].strip()):
            return None
        asked = {"role": "user", "content": prompt}
        sides = [
            Conversation([asked, {"role": "assistant", "content": answer}], (1,), was_text=True, text_prompt=prompt)
            for answer in answers
        ]
        return ChatRow(name, tuple(sides))

    def _task(self, name: str, cells: Cells) -> Task | str:
        roles = {
            role: value
            for role, value in cells.values.items()
            if role in _ROLES_FOR_REWARDS or role in self._data.columns
        }
        if isinstance(verl := cells.get("reward_model"), Mapping) and "ground_truth" in verl:
            roles["answer"] = verl["ground_truth"]
        can_read = self._needs_prompt or isinstance(roles.get("prompt"), str | list | tuple)
        prompt = cells.prompt() if can_read else None
        prompt = prompt and attach_images(prompt, cells.images(), cells.image_loader)
        if isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
            if self._is_finished(cells, prompt[-1], roles.get("answer")):
                if "answer" not in roles and str(cells.get("label")).strip().lower() == "false":
                    return _BAD_ANSWER.format(cells.layout["label"])
                # An empty completion must not match a turn that is only a tool call.
                roles.setdefault("answer", prompt[-1]["content"] or None)
                prompt = prompt[:-1] if any(says_something(m) for m in prompt[:-1] if m["role"] != "system") else None
            elif not says_something(prompt[-1]):
                prompt = prompt[:-1]
        if prompt is None:
            roles.pop("prompt", None)
            return "an empty prompt" if self._needs_prompt else Task(name, "", cells.row, roles)
        roles["prompt"] = prompt
        if not self._needs_prompt:
            return Task(name, prompt, cells.row, roles, template_args=cells.template_args())
        messages = as_messages(prompt, "user")
        whole = cells.with_context(messages)
        if not is_empty(cells.get("history")):  # Without the earlier turns, a judge could not follow the last.
            roles["prompt"] = whole
        return Task(
            name, prompt if whole is messages else whole, cells.row, roles, cells.tools(), cells.template_args()
        )

    def _is_finished(self, cells: Cells, last: Message, answer: Any) -> bool:
        """Whether the assistant's turn that ends a prompt for RL is a reference answer, and not words to continue."""
        column = cells.layout["prompt"]
        if not self._is_strict or "messages" in self._data.columns:
            return True
        if "tool_calls" not in last:
            if last.get("prefix"):
                return False
            if "prompt" in self._data.columns or not is_chat_column(column):
                if _ends_with_answer(last, answer):
                    raise RowError(
                        f'the column "{column}" ends with an assistant\'s turn that gives the answer away. Set '
                        f'data.columns.messages: {column} to let the model write that turn, or give it "prefix": true.'
                    )
                return False
            if is_blank(answer) or not says_something(last) or unmapped_columns.is_within(answer, [last]):
                return True
        elif is_chat_column(column):
            return True
        continued = "" if "tool_calls" in last else f"data.columns.prompt: {column} to let the model continue it, or "
        raise RowError(
            f'the column "{column}" ends with an assistant\'s turn. '
            f"Set {continued}data.columns.messages: {column} to let the model write that turn anew."
        )

    def _sft_row(self, name: str, cells: Cells) -> Document | ChatRow | str:
        layout = cells.layout
        if self._is_marked_bad(cells):
            return _BAD_ANSWER.format(layout["label"])
        if "text" in layout:
            text = cells.answer("text", "text")
            if isinstance(text, list):
                raise RowError("the text is a list of messages. Name its column in data.columns.messages.")
            if text and cells.images():  # A caption.
                return _chat_row(name, [self._conversation(cells, "", text)])
            if text and self._is_strict:
                _check_bare_text(cells, text)
            return Document(name, text) if text else "an empty text"
        if "messages" in layout:
            prompt = text_or_messages(cells.get("messages"), "conversation", self._rules, is_chat=True)
            if isinstance(prompt, str):
                raise RowError("the conversation is text. Write a list of messages, or set data.columns.text.")
            if prompt is None:
                return "an empty conversation"
            prompt = cells.with_suffix(prompt)
            if "completion" not in layout or (prompt[-1]["role"] == "assistant" and not self._goes_on(cells, prompt)):
                return _chat_row(name, [self._conversation(cells, [], prompt)])
        elif (prompt := cells.prompt()) is None:
            return "an empty prompt"
        if (completion := cells.answer("completion", "completion")) is None:
            return "an empty completion"
        if _is_whole(completion):
            raise RowError("the completion is a whole conversation. Name its column in data.columns.messages.")
        return _chat_row(name, [self._conversation(cells, prompt, completion)])

    def _goes_on(self, cells: Cells, messages: list[Message]) -> bool:
        """Whether the completion continues the last of the messages. An answer column only sums that turn up."""
        is_completion = cells.layout["completion"].strip().lower() == "completion" or "completion" in self._data.columns
        return (
            self._is_strict and is_completion and not unmapped_columns.is_within(cells.get("completion"), messages[-1:])
        )

    def _is_marked_bad(self, cells: Cells) -> bool:
        """Whether the row has KTO's mark of an answer to avoid. A label of 0 could just as well be a class."""
        if read_flag(label := cells.get("label")) is not False:
            return False
        column = cells.layout["label"]
        if str(label).strip().lower() == "false" or "label" in self._data.columns or column.lower() != "label":
            return "text" not in cells.layout or "label" in self._data.columns
        if "text" in cells.layout:
            return False
        raise RowError(
            f'the column "{column}" is {label}, which may mark a bad answer. '
            f"Set data.columns.label: {column} to leave such rows out, or data.ignore: [{column}] to learn them."
        )

    def _dpo_row(self, name: str, cells: Cells) -> ChatRow | str:
        is_chat = is_chat_column(cells.layout["chosen"])
        chosen = cells.answer("chosen", "chosen answer", is_chat=is_chat)
        rejected = cells.answer("rejected", "rejected answer")
        if chosen is None or rejected is None:
            return "an empty answer"
        if is_chat and isinstance(chosen, list) and not _is_whole(rejected):  # It takes the place of the last turn.
            rejected = chosen[:-1] + as_messages(rejected, "assistant")
        if _trimmed(chosen) == _trimmed(rejected):
            return "a chosen answer that equals the rejected one"
        prompt: Prompt | None
        if _is_whole(chosen) or _is_whole(rejected):
            prompt, chosen, rejected = _split_conversations(chosen, rejected)
            self._check_repeated_prompt(cells, prompt)
            prompt = cells.with_suffix(prompt)
        elif "prompt" not in cells.layout:
            return ChatRow(name, self._split_texts(cells, chosen, rejected))
        elif (prompt := cells.prompt()) is None:
            return "an empty prompt"
        return _chat_row(name, [self._conversation(cells, prompt, answer) for answer in (chosen, rejected)])

    def _check_repeated_prompt(self, cells: Cells, shared: list[Message]) -> None:
        """A prompt column beside two whole conversations must say nothing that they do not."""
        if self._is_strict and "prompt" in cells.layout and not is_chat_column(column := cells.layout["prompt"]):
            texts = [text_of(message["content"]) for message in as_messages(cells.prompt() or [], "user")]
            if "prompt_suffix" not in cells.layout and not unmapped_columns.is_within(texts, shared):
                raise RowError(
                    f'chosen and rejected are whole conversations, which lack the text of the column "{column}". '
                    f"Add it to both, or set data.ignore: [{column}]."
                )

    def _split_texts(self, cells: Cells, chosen: Prompt, rejected: Prompt) -> tuple[Conversation, ...]:
        """Read two whole texts. Their prompt is the words with which both begin."""
        hint = " Or write both answers whole, as messages or as texts that begin with the prompt."
        if not isinstance(chosen, str) or not isinstance(rejected, str):
            raise c.missing_column(cells.row, "prompt", "prompt", hint)
        # Answers to a prompt under an unknown name often begin alike too.
        pair = [cells.layout.get(role) for role in ("chosen", "rejected", "id")]
        others = [
            column
            for column, value in cells.row.items()
            if column not in pair and column.strip().lower() not in self._rules.ignored
            if isinstance(value, str | list | tuple | Mapping) and not is_empty(value)
        ]
        shared = commonprefix([chosen, rejected])  # noqa: RUF071 (these are not paths)
        last_space = max(shared.rfind(space, max(0, len(shared) - _LONGEST_WORD)) for space in " \n")
        prompt = shared[:last_space].rstrip(" ") if last_space > 0 else shared
        if not prompt.strip():
            raise c.missing_column(cells.row, "prompt", "prompt", hint)
        if others:
            hint = f" If both answers begin with their prompt, set data.ignore: [{', '.join(others)}]."
            raise c.missing_column(cells.row, "prompt", "prompt", hint)
        asked = {"role": "user", "content": prompt}
        return tuple(
            Conversation([asked, {"role": "assistant", "content": text[len(prompt) :]}], (1,), True, is_raw=True)
            for text in (chosen, rejected)
        )

    def _conversation(self, cells: Cells, prompt: Prompt, rest: Prompt) -> Conversation:
        """Join a prompt and what follows it. The assistant's messages in `rest` are the answers."""
        before, after = as_messages(prompt, "user"), as_messages(rest, "assistant")
        opening = None
        if self._is_strict and before and before[-1]["role"] == after[0]["role"] == "assistant":
            opening = len(text_of(before[-1]["content"]))
            before, after = before[:-1], [_continued(before[-1], after[0]), *after[1:]]
        if not is_blank(reasoning := cells.get("reasoning")) and "reasoning" not in self._rules.ignored:
            after = [*after[:-1], _with_reasoning(after[-1], str(reasoning), cells.layout["reasoning"])]
        own = before + after
        images = cells.images()
        messages = cells.with_context(attach_images(own, images, cells.image_loader))

        first_of_rest = len(messages) - len(after)
        candidates = list(range(first_of_rest, len(messages)))
        if self._row_format == RowFormat.EXAMPLES and not is_empty(
            cells.get("history")
        ):  # As LLaMA-Factory and ms-swift learn it.
            candidates[:0] = range(min(first_of_rest, len(messages) - len(own) + (own[0]["role"] == "system")))
        # A greeting that opens a conversation answers nothing.
        asked = next((i for i, message in enumerate(messages) if message["role"] == "user"), len(messages))
        answers = tuple(i for i in candidates if i > asked and _is_answer(messages[i]))
        tools, template_args = cells.tools(), cells.template_args()
        is_bare = len(messages) == 2 and not (tools or images or template_args or "reasoning_content" in after[-1])
        was_text = isinstance(prompt, str) and isinstance(rest, str) and is_bare
        return Conversation(
            messages,
            answers,
            was_text,
            tools,
            template_args,
            opening=(first_of_rest, opening) if opening else None,
            text_prompt=prompt if isinstance(prompt, str) else None,
        )


def _is_ordinary_text(value: Any) -> bool:
    """Whether a cell is text that is neither empty, nor possibly JSON, nor possibly malformed."""
    if not isinstance(value, str) or not value or value[0] == "[" or value.isspace():
        return False
    return value.isascii() or not _SURROGATE.search(value)


def _check_bare_text(cells: Cells, text: str) -> None:
    """Plain text goes through no chat template, so a system prompt or tools beside it would be lost."""
    for role in ("system", "history", "tools"):
        if not is_empty(value := cells.get(role)) and not unmapped_columns.is_within(value, as_messages(text, "user")):
            column = cells.layout[role]
            raise RowError(
                f'the row is plain text, to which the column "{column}" cannot be added. '
                f"Write the row as messages, or set data.ignore: [{column}]."
            )


def _chat_row(name: str, sides: Sequence[Conversation]) -> ChatRow | str:
    return ChatRow(name, tuple(sides)) if all(side.answers for side in sides) else "having no assistant's answer"


def _is_answer(message: Message) -> bool:
    return message["role"] == "assistant" and says_something(message) and message.get("weight") != 0


def _ends_with_answer(turn: Message, answer: Any) -> bool:
    ending = text_of(turn["content"]).rstrip(" \n.$}*")
    answer = "" if is_blank(answer) else str(answer).rstrip(" \n.$}*")
    return bool(answer) and ending.endswith(answer) and not re.search(r"\w\Z", ending[: -len(answer)][-1:])


def _is_whole(answer: Prompt) -> bool:
    return not isinstance(answer, str) and answer[0]["role"] != "assistant"


def _trimmed(answer: Prompt) -> list[Message]:
    return [message | {"content": text_of(message["content"]).strip()} for message in as_messages(answer, "assistant")]


def _continued(opening: Message, rest: Message) -> Message:
    """Join the assistant's opening words, which end a prompt, and the answer that continues them."""
    if "tool_calls" in opening or (opening["content"] and "reasoning_content" in rest):
        raise RowError(
            "the prompt ends with an assistant's turn that the answer cannot continue, since it has a call or the "
            "answer has reasoning. Write the row as one conversation, in the column messages."
        )
    given = {key: value for key, value in opening.items() if key != "weight"}
    return given | rest | {"content": text_of(opening["content"]) + text_of(rest["content"])}


def _with_reasoning(answer: Message, reasoning: str, column: str) -> Message:
    if unmapped_columns.is_within(reasoning, [answer]):
        return answer
    if answer["role"] != "assistant" or "reasoning_content" in answer:
        raise RowError(
            f'the column "{column}" needs a last turn by the assistant that has no reasoning of its own. '
            f"Set data.ignore: [{column}]."
        )
    return answer | {"reasoning_content": reasoning}


def _split_conversations(chosen: Prompt, rejected: Prompt) -> tuple[list[Message], list[Message], list[Message]]:
    """Return the messages that two whole conversations share, and how each goes on."""
    one, other = as_messages(chosen, "assistant"), as_messages(rejected, "assistant")
    fork = next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), 0)
    if not fork or not one[fork]["role"] == other[fork]["role"] == "assistant":
        raise RowError(
            "chosen and rejected do not answer the same prompt. Make them the same up to an assistant's message."
        )
    return one[:fork], one[fork:], other[fork:]
