"""The one reader of rows, for RL, SFT and DPO.

A row's prompt, with its system prompt, history, tools and template variables, is read the same way for all three. They
differ only in what follows it: nothing, an answer to learn, or a pair of answers.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from hashlib import blake2b
from os.path import commonprefix
from typing import Any

from trimtab.core.records import Message, Prompt, Row, Task
from trimtab.data import columns as c
from trimtab.data import unread_columns
from trimtab.data.layouts import Kind, column_hints, find_layout
from trimtab.data.message_formats import MessageRules, is_blank, is_empty, read_flag, without_reasoning
from trimtab.data.messages import as_messages, pictures_in, says_something, text_of, text_or_messages, with_pictures
from trimtab.data.pictures import Album
from trimtab.data.table import RowError
from trimtab.data.tool_calls import read_tools
from trimtab.recipe.data_keys import Data

_UNREAD_BY_VERSION_1 = (
    *("system_prompt", "history", "context", "functions", "function_call"),
    *("chat_template_kwargs", "enable_thinking", "label", "kto_tag"),
)
_MOST_LAYOUTS = 1000
_LONGEST_WORD = 30


@dataclass(frozen=True)
class Document:
    """A row of plain text, all of which is learned."""

    id: str
    text: str


@dataclass(frozen=True)
class Conversation:
    """Messages with all that the chat template needs to render them."""

    messages: list[Message]
    answers: tuple[int, ...] = ()
    """The indexes of the messages that the model is to learn to write."""
    was_text: bool = False
    """The row gave nothing but a prompt and an answer as text, so it makes sense without a chat template too."""
    tools: list[Any] | None = None
    template_args: Row = field(default_factory=dict)
    opening: tuple[int, int] | None = None
    """The index of a message whose first words belong to the prompt, and their length in characters."""
    is_raw: bool = False
    """The prompt and the answer are two halves of one text, which no chat template is to wrap."""
    text_prompt: str | None = field(default=None, compare=False)
    """The prompt, if the row gave it as text. Only such a prompt can already be in the model's chat format."""


@dataclass(frozen=True)
class ChatRow:
    """One conversation to imitate, or a chosen and a rejected one that begin alike."""

    id: str
    sides: tuple[Conversation, ...]


ParsedRow = Task | Document | ChatRow


def conversations_of(item: ParsedRow) -> tuple[Conversation, ...]:
    """Return a row's conversations. That of a task is its prompt; a document has none."""
    if isinstance(item, ChatRow):
        return item.sides
    if isinstance(item, Document) or not item.prompt:
        return ()
    own = item.prompt if isinstance(item.prompt, str) else item.roles.get("prompt")
    side = Conversation(
        as_messages(item.prompt, "user"),
        was_text=isinstance(item.prompt, str),
        tools=item.tools,
        template_args=item.template_args,
        text_prompt=own if isinstance(own, str) else None,
    )
    return (side,)


class RowReader:
    """Turns a row into what a job of one kind trains on."""

    def __init__(
        self, data: Data, kind: Kind, *, needs_prompt: bool = True, is_for_reward: Callable[[str], bool] | None = None
    ) -> None:
        """Without `needs_prompt`, a user's environment makes the prompt, of whatever columns it likes.

        `is_for_reward` says whether a reward reads a column, which then need not reach the model.
        """
        self.column_hints = column_hints(kind, data.columns)
        self.takes_text_files = kind == "sft"
        self.unused_columns: dict[str, None] = {}
        """For SFT and DPO, the columns that were taken for metadata, in the order in which they were met."""
        self._data, self._kind, self._needs_prompt, self._is_for_reward = data, kind, needs_prompt, is_for_reward
        self._is_strict = data.reader_version > 1
        ignored = {name.strip().lower() for name in data.ignore}
        if not self._is_strict:
            ignored |= {*_UNREAD_BY_VERSION_1, *(("system", "tools") if kind == "rl" else ())}
        self._rules = MessageRules(frozenset(ignored))
        if self._is_strict and kind != "rl":
            self._rules = replace(self._rules, learned="all" if data.train_on == "all" else "assistant")
        self._layouts: dict[tuple[str, ...], tuple[c.Layout, list[str]]] = {}

    def read(self, row: Row, number: int, album: Album) -> ParsedRow | str:
        """Return the row's meaning, or the reason to drop it. Raises RowError."""
        layout, unread = self._layout(row)
        cells = {role: row[column] for role, column in layout.items()}
        name = str(number if is_blank(cells.get("id")) else cells["id"])
        read = self._task if self._kind == "rl" else self._sft_row if self._kind == "sft" else self._dpo_row
        item = read(name, _Cells(row, layout, cells, album))
        if unread and not isinstance(item, str | Document):
            messages = [message for side in conversations_of(item) for message in side.messages]
            for column in unread:
                unread_columns.check_unread(column, row[column], messages)
        return item

    def input_hashes(self, item: ParsedRow) -> tuple[int, int]:
        """Hash what the model is given before the first answer that it learns or writes, and before the last."""
        if isinstance(item, Document):
            return (_hash(item.text.strip()),) * 2
        if isinstance(item, Task) and (not self._needs_prompt or not is_blank(item.row.get("mcp_config"))):
            # What an environment shows the model may depend on any column.
            cells = {column: value for column, value in item.row.items() if column.strip().lower() != "id"}
            return (_hash(repr(sorted(cells.items()))),) * 2
        side = conversations_of(item)[0]
        ends = side.answers or (len(side.messages),)
        first = _hash_of_input(side, ends[-1] if self._data.train_on == "last" else ends[0])
        return first, first if len(ends) == 1 else _hash_of_input(side, ends[-1])

    def _layout(self, row: Row) -> tuple[c.Layout, list[str]]:
        """The row's layout, and its columns without a role that must be checked. Most rows of a file share them."""
        names = tuple(row)
        if names in self._layouts:
            return self._layouts[names]
        layout = find_layout(row, self._kind, self._data.columns, self._rules.ignored)
        if not self._needs_prompt:
            kept = ("id", "prompt", "answer", "reward_model", "chat_template_kwargs", *c.IMAGES, *self._data.columns)
            layout = {role: column for role, column in layout.items() if role in kept}
        elif self._kind == "rl" and "prompt" not in layout:
            raise c.missing_column(row, "prompt", "prompt", c.other_algorithm(row, "rl"))
        elif "mcp_config" in row and layout.get("system") == "system_prompt":
            del layout["system"]  # The environment of a hud task adds it.
        others = [
            name for name in names if name not in layout.values() and name.strip().lower() not in self._rules.ignored
        ]
        if self._kind != "rl" and len(self.unused_columns) < _MOST_LAYOUTS:
            self.unused_columns |= dict.fromkeys(name for name in others if name != "path")
        unread = [name for name in others if unread_columns.matters(name, self._kind)]
        if self._kind == "rl" and "mcp_config" in row:
            unread = [name for name in unread if name != "system_prompt"]
        if self._is_for_reward:
            unread = [name for name in unread if not self._is_for_reward(name.strip().lower())]
        if len(self._layouts) > _MOST_LAYOUTS:
            self._layouts.clear()
        self._layouts[names] = layout, unread if self._is_strict and self._needs_prompt else []
        return self._layouts[names]

    def _task(self, name: str, cells: "_Cells") -> Task | str:
        roles = {
            role: value
            for role, value in cells.values.items()
            if role in ("prompt", "answer", *c.IMAGES) or role in self._data.columns
        }
        if isinstance(verl := cells.get("reward_model"), Mapping) and "ground_truth" in verl:
            roles["answer"] = verl["ground_truth"]
        can_read = self._needs_prompt or isinstance(roles.get("prompt"), str | list | tuple)
        prompt = self._prompt(cells) if can_read else None
        prompt = prompt and with_pictures(prompt, cells.images(), cells.album)
        if isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
            if self._is_finished(cells, prompt[-1], roles.get("answer")):
                roles.setdefault("answer", prompt[-1]["content"])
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
        whole = self._with_context(cells, messages)
        return Task(
            name, prompt if whole is messages else whole, cells.row, roles, cells.tools(), cells.template_args()
        )

    def _is_finished(self, cells: "_Cells", last: Message, answer: Any) -> bool:
        """Whether the assistant's turn that ends a prompt for RL is a reference answer, and not words to continue."""
        column = cells.layout["prompt"]
        if not self._is_strict or "messages" in self._data.columns:
            return True
        if "tool_calls" not in last:
            if last.get("prefix") or "prompt" in self._data.columns or not _is_chat_column(column):
                return False
            if is_blank(answer) or not says_something(last) or unread_columns.is_within(answer, [last]):
                return True
        elif _is_chat_column(column):
            return True
        continued = "" if "tool_calls" in last else f"data.columns.prompt: {column} to let the model continue it, or "
        raise RowError(
            f'the column "{column}" ends with an assistant\'s turn. '
            f"Set {continued}data.columns.messages: {column} to let the model write that turn anew."
        )

    def _sft_row(self, name: str, cells: "_Cells") -> Document | ChatRow | str:
        layout = cells.layout
        if self._is_marked_bad(cells):
            return f'a bad answer ("{layout["label"]}" is false)'
        if "text" in layout:
            text = self._answer(cells.get("text"), "text")
            if isinstance(text, list):
                raise RowError("the text is a list of messages. Name its column in data.columns.messages.")
            if text and cells.images():  # A caption.
                return _chat_row(name, [self._conversation(cells, "", text)])
            return Document(name, text) if text else "an empty text"
        if "messages" in layout:
            prompt = text_or_messages(cells.get("messages"), "conversation", self._rules, is_chat=True)
            if isinstance(prompt, str):
                raise RowError("the conversation is text. Write a list of messages, or set data.columns.text.")
            if prompt is None:
                return "an empty conversation"
            prompt = self._with_suffix(cells, prompt)
            if "completion" not in layout or (prompt[-1]["role"] == "assistant" and not self._goes_on(cells, prompt)):
                return _chat_row(name, [self._conversation(cells, [], prompt)])
        elif (prompt := self._prompt(cells)) is None:
            return "an empty prompt"
        if (completion := self._answer(cells.get("completion"), "completion")) is None:
            return "an empty completion"
        if _is_whole(completion):
            raise RowError("the completion is a whole conversation. Name its column in data.columns.messages.")
        return _chat_row(name, [self._conversation(cells, prompt, completion)])

    def _goes_on(self, cells: "_Cells", messages: list[Message]) -> bool:
        """Whether the completion continues the last of the messages. An answer column only sums that turn up."""
        is_completion = cells.layout["completion"].strip().lower() == "completion" or "completion" in self._data.columns
        return (
            self._is_strict and is_completion and not unread_columns.is_within(cells.get("completion"), messages[-1:])
        )

    def _is_marked_bad(self, cells: "_Cells") -> bool:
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

    def _dpo_row(self, name: str, cells: "_Cells") -> ChatRow | str:
        is_chat = _is_chat_column(cells.layout["chosen"])
        chosen = self._answer(cells.get("chosen"), "chosen answer", is_chat=is_chat)
        rejected = self._answer(cells.get("rejected"), "rejected answer")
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
            prompt = self._with_suffix(cells, prompt)
        elif "prompt" not in cells.layout:
            return ChatRow(name, self._split_texts(cells, chosen, rejected))
        elif (prompt := self._prompt(cells)) is None:
            return "an empty prompt"
        return _chat_row(name, [self._conversation(cells, prompt, answer) for answer in (chosen, rejected)])

    def _check_repeated_prompt(self, cells: "_Cells", shared: list[Message]) -> None:
        """A prompt column beside two whole conversations must say nothing that they do not."""
        if self._is_strict and "prompt" in cells.layout and not _is_chat_column(column := cells.layout["prompt"]):
            texts = [text_of(message["content"]) for message in as_messages(self._prompt(cells) or [], "user")]
            if "prompt_suffix" not in cells.layout and not unread_columns.is_within(texts, shared):
                raise RowError(
                    f'chosen and rejected are whole conversations, which lack the text of the column "{column}". '
                    f"Add it to both, or set data.ignore: [{column}]."
                )

    def _split_texts(self, cells: "_Cells", chosen: Prompt, rejected: Prompt) -> tuple[Conversation, ...]:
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

    def _prompt(self, cells: "_Cells") -> Prompt | None:
        value = cells.get("prompt")
        is_chat = _is_chat_column(cells.layout["prompt"]) or (self._is_strict and _is_json_chat(value))
        if cells.request() is not None:
            value = value["messages"]
        prompt = text_or_messages(value, "prompt", self._rules, is_chat=is_chat)
        if prompt is None and self._is_strict and isinstance(suffix := cells.get("prompt_suffix"), str):
            return text_or_messages(suffix, "prompt")
        return prompt and self._with_suffix(cells, prompt)

    def _with_suffix(self, cells: "_Cells", prompt: Any) -> Any:
        """Add Alpaca's `input`, or another column with the role `prompt_suffix`, to the user's last words."""
        if is_empty(suffix := cells.get("prompt_suffix")):
            return prompt
        if isinstance(suffix, list | tuple) and self._is_strict:
            suffix = "\n".join(map(str, suffix))
        if isinstance(prompt, str):
            return text_or_messages(f"{prompt}\n\n{suffix}", "prompt")
        asked = max((i for i, message in enumerate(prompt) if message["role"] == "user"), default=None)
        if asked is None or not isinstance(prompt[asked]["content"], str):
            column = cells.layout["prompt_suffix"]
            raise RowError(f'the column "{column}" has no user\'s text to follow. Set data.ignore: [{column}].')
        longer = prompt[asked] | {"content": self._with_suffix(cells, prompt[asked]["content"])}
        return [*prompt[:asked], longer, *prompt[asked + 1 :]]

    def _answer(self, value: Any, name: str, *, is_chat: bool = False) -> Prompt | None:
        if isinstance(value, int | float) and not is_blank(value):
            value = json.dumps(value)
        elif isinstance(value, Mapping) and ("role" in value or "from" in value):
            value = [value]
        elif isinstance(value, str) and _is_json_chat(value):
            is_chat = is_chat or '"assistant"' in value or '"gpt"' in value
        elif isinstance(value, str) and name != "text" and "reasoning" in self._rules.ignored and not is_chat:
            value = without_reasoning(value)
        return text_or_messages(value, name, self._rules, is_chat=is_chat)

    def _with_context(self, cells: "_Cells", messages: list[Message]) -> list[Message]:
        """Put the row's system prompt and history before its messages. Returns the same list if it has neither."""
        if not is_empty(cells.get("history")) and (history := self._history(cells)):
            start = int(messages[0]["role"] == "system")
            messages = messages[:start] + history + messages[start:]
        if is_empty(system := cells.get("system")) or "system_messages" in self._rules.ignored:
            return messages
        if isinstance(system, list | tuple):  # Alone, a system message would count as an empty conversation.
            system = [*system, {"role": "user", "content": "."}]
        read = text_or_messages(system, "system prompt", self._rules)
        opening = read[:-1] if isinstance(read, list) else as_messages(read or "", "system")
        if messages[0]["role"] != "system":
            return opening + messages
        if self._is_strict and not unread_columns.is_within([m["content"] for m in opening], messages[:1]):
            column = cells.layout["system"]
            raise RowError(
                f'the row has a system message, and another in the column "{column}". '
                f"Keep one, or set data.ignore: [{column}]."
            )
        return messages

    def _history(self, cells: "_Cells") -> list[Message]:
        column, history = cells.layout["history"], cells.get("history")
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
        return as_messages(text_or_messages(items, "history", self._rules) or [], "user")

    def _conversation(self, cells: "_Cells", prompt: Prompt, rest: Prompt) -> Conversation:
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
        messages = self._with_context(cells, with_pictures(own, images, cells.album))

        first_of_rest = len(messages) - len(after)
        candidates = list(range(first_of_rest, len(messages)))
        if self._kind == "sft" and not is_empty(cells.get("history")):  # As LLaMA-Factory and ms-swift learn it.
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


@dataclass(frozen=True)
class _Cells:
    """One row, with its cells by role."""

    row: Row
    layout: c.Layout
    values: Mapping[str, Any]
    album: Album

    def get(self, role: str) -> Any:
        return self.values.get(role)

    def images(self) -> list[Any]:
        return c.images_beside(self.row, self.layout)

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


def _chat_row(name: str, sides: Sequence[Conversation]) -> ChatRow | str:
    return ChatRow(name, tuple(sides)) if all(side.answers for side in sides) else "having no assistant's answer"


def _is_answer(message: Message) -> bool:
    return message["role"] == "assistant" and says_something(message) and message.get("weight") != 0


def _is_chat_column(column: str) -> bool:
    return column.strip().lower() in (*c.CHATS, "conversation")


def _is_json_chat(value: Any) -> bool:
    """A spreadsheet can hold messages only as JSON text."""
    return isinstance(value, str) and value.startswith(('[{"role":', '[{"from":', '[{"content":')) and value[-1] == "]"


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
    if unread_columns.is_within(reasoning, [answer]):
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


def _hash_of_input(side: Conversation, end: int) -> int:
    """Hash the tools and the first `end` messages, whatever their spelling, ids and outer white space."""
    messages = side.messages[:end]
    texts: list[str | bytes] = [json.dumps(side.tools, sort_keys=True, default=str)] if side.tools else []
    for message in messages:
        texts += [message["role"], text_of(message["content"]).strip()]
        texts += [json.dumps(call["function"], sort_keys=True, default=str) for call in message.get("tool_calls", ())]
    return _hash(*texts, *pictures_in(messages))


def _hash(*texts: str | bytes) -> int:
    digest = blake2b(digest_size=8)
    for text in texts:
        digest.update(text if isinstance(text, bytes) else text.encode(errors="replace"))
        digest.update(b"\0")
    return int.from_bytes(digest.digest(), signed=True)
