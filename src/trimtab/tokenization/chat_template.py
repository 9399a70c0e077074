"""Chooses a recipe's chat template, and renders messages with it. This module imports no torch.

What a template does is found by rendering probe messages, never from the model's name.
"""

import json
import re
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from os.path import commonprefix
from pathlib import Path
from typing import Any, Self

from trimtab.core.errors import InputError, first_line
from trimtab.core.records import Message, Row
from trimtab.data.errors import RowError
from trimtab.data.messages import content_parts, text_of
from trimtab.recipe.fields import is_jinja
from trimtab.recipe.schema import ChatConfig
from trimtab.tokenization.special_tokens import SpecialTokens

Tools = list[Any] | None

TAG = re.compile(r"<[^<>\s]{1,40}>|\[/?\w{1,40}\]")
QUESTION_TEXT, ANSWER_TEXT = "probe_question", "probe_answer"
PROBE_QUESTION = {"role": "user", "content": QUESTION_TEXT}
PROBE_ANSWER = {"role": "assistant", "content": ANSWER_TEXT}
_RESERVED_NAMES = ("messages", "tools", "add_generation_prompt", "chat_template", "tokenize", "conversation")


def choose_template(hf_tokenizer: Any, chat: ChatConfig) -> str | None:
    """Return the Jinja source of the template that the recipe asks for, or None if prompts are to be raw text."""
    if chat.template is None:
        source = hf_tokenizer.get_chat_template() if hf_tokenizer.chat_template else None
    elif chat.template == "none" or is_jinja(chat.template):
        source = None if chat.template == "none" else chat.template
    else:
        try:
            source = Path(chat.template).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise InputError(f"give Jinja text, a UTF-8 file of it, or none. ({error})", key="chat.template") from None
    if source is None and (chat.system is not None or chat.template_args):
        key = "chat.system" if chat.system is not None else "chat.template_args"
        remedy = "Remove it, or set chat.template."
        raise InputError("needs a chat template, and none is in use.", key=key, remedy=remedy)
    for name in chat.template_args:
        if not _has_variable(source, name):
            problem = f"the chat template has no variable {name}."
            raise InputError(problem, key="chat.template_args", remedy="Remove it.")
    return source


@dataclass
class ChatTemplate:
    """A Jinja chat template with the values of its variables. `source` is None if no template is in use."""

    hf_tokenizer: Any
    source: str | None
    variables: dict[str, Any]
    special_tokens: SpecialTokens
    require_vision: Callable[[], object]
    """Called for each message that has an image. It raises `RowError` if the model takes none."""

    def __post_init__(self) -> None:
        rejects_text = self.source and not self._shows(QUESTION_TEXT)
        self._needs_parts = rejects_text and self._shows(content_parts(QUESTION_TEXT))

    def with_variables(self, variables: Row) -> Self:
        """Return a copy in which a row's own variables override those of `chat.template_args`."""
        for name in variables:
            if name in _RESERVED_NAMES or not _has_variable(self.source, name):
                raise RowError(
                    f"the row sets the template variable {name}, and no chat template with that variable is in use.",
                    remedy="Set chat.template, or name the row's column in data.ignore, as in [chat_template_kwargs].",
                )
        template = copy(self)
        template.variables = self.variables | self.special_tokens.escape(dict(variables))
        return template

    def reads_key(self, key: str) -> bool:
        """Whether the template's source looks up this key of an object, such as a message."""
        name = re.escape(key)
        return bool(re.search(rf"""\w\.{name}\b|(\[|\.get\()\s*['"]{name}['"]""", self.source or ""))

    def render(self, messages: list[Message], tools: Tools = None, *, add_generation_prompt: bool) -> str:
        """Render the messages, with the special tokens in their text escaped. Raise `RowError` if that fails."""
        messages = [message | {"content": self._convert_content(message.get("content") or "")} for message in messages]
        return self._apply(messages, tools, add_generation_prompt)

    def probe(self, messages: list[Message], tools: Tools = None, *, add_generation_prompt: bool) -> str:
        """Like `render`, but return an empty string if the template rejects the messages."""
        try:
            return self.render(messages, tools, add_generation_prompt=add_generation_prompt)
        except RowError:
            return ""

    def answer_prefix(self) -> str:
        """Return the white space that the template puts before an answer, which the model therefore writes itself."""
        prompt = self.probe([PROBE_QUESTION], add_generation_prompt=True)
        answered = self.probe([PROBE_QUESTION, PROBE_ANSWER], add_generation_prompt=False)
        prefix = answered.removeprefix(prompt).partition(ANSWER_TEXT)[0]
        return prefix if prefix.isspace() else ""

    def source_with_defaults(self, system: str | None) -> str | None:
        """Return the source, after Jinja that supplies the variables and the system prompt if a caller gives none."""
        lines = [
            f"{{%- if {name} is not defined %}}{{%- set {name} = {_jinja_literal(value)} %}}{{%- endif %}}\n"
            for name, value in self.variables.items()
        ]
        if system is not None:
            content = content_parts(system) if self._needs_parts else system
            first = _jinja_literal([{"role": "system", "content": content}])
            lines.append(
                f"{{%- if messages[0]['role'] != 'system' %}}{{%- set messages = {first} + messages %}}{{%- endif %}}\n"
            )
        return self.source and "".join(lines) + self.source

    def _convert_content(self, content: Any) -> Any:
        """Some templates take only a string, and some only a list of parts. None of them needs an image's bytes."""
        if any(part["type"] == "image" for part in content_parts(content)):
            self.require_vision()
            return [{"type": "image"} if part["type"] == "image" else part for part in content]
        return [{"type": "text", "text": text_of(content)}] if self._needs_parts else text_of(content)

    def _shows(self, content: Any) -> bool:
        try:
            return text_of(content) in self._apply([{"role": "user", "content": content}], None, True)
        except RowError:
            return False

    def _apply(self, messages: list[Message], tools: Tools, add_generation_prompt: bool) -> str:
        escape = self.special_tokens.escape
        options = {"chat_template": self.source, "add_generation_prompt": add_generation_prompt, "tokenize": False}
        options |= self.variables | ({"tools": escape(tools)} if tools else {})
        escaped = [
            {key: value if key == "role" else escape(value, m["role"] == "assistant") for key, value in m.items()}
            for m in messages
        ]
        try:
            return self.hf_tokenizer.apply_chat_template(escaped, **options)
        except Exception as error:
            roles = ", ".join(message["role"] for message in messages)
            problem = f"the chat template fails on messages by {roles}: {first_line(error)}."
            raise RowError(problem, remedy="Change the messages, chat.system or chat.template.") from None


@dataclass(frozen=True)
class ChatMarkup:
    """The text that a template writes around messages, by which to recognize a text that it has already rendered."""

    openings: tuple[str, ...] = ()
    """The tags with which a conversation can begin. If there are none, no text counts as rendered."""
    bos: str = ""
    """The BOS token, if the template writes it."""
    after_question: str = ""
    """What follows a user's message, up to where the assistant's words begin."""
    end_of_question: str = ""
    generation_prompt: str = ""

    @classmethod
    def of(cls, template: ChatTemplate, bos_token: str | None) -> Self:
        prompt = template.probe([PROBE_QUESTION], add_generation_prompt=True)
        question = template.probe([PROBE_QUESTION], add_generation_prompt=False)
        answered = template.probe([PROBE_QUESTION, PROBE_ANSWER], add_generation_prompt=False)
        if not (prompt and question and answered):
            return cls()
        before, _, after = prompt.partition(QUESTION_TEXT)
        openings = TAG.findall(before)
        if "<|user|>" in before:
            openings.append("<|system|>")
        end = shared_prefix(after, question.partition(QUESTION_TEXT)[2])
        return cls(
            openings=tuple(openings),
            # A BOS token that also opens each turn, as ChatML's may, is not something to add.
            bos=bos_token if bos_token and before.startswith(bos_token) and bos_token not in after else "",
            after_question=shared_prefix(after, answered.partition(QUESTION_TEXT)[2]).partition("<think>")[0].strip(),
            end_of_question=end.strip(),
            generation_prompt=after[len(end) :],
        )

    def is_formatted(self, text: str) -> bool:
        """Whether a text begins as a conversation does, and has a user's whole turn."""
        if not text[:100].lstrip().startswith(self.openings) or not self.after_question:
            return False
        return self.after_question in text or self._lacks_generation_prompt(text)

    def with_bos(self, text: str) -> str:
        return text if text.lstrip().startswith(self.bos) else self.bos + text

    def as_prompt(self, text: str) -> str:
        """Return a formatted text with the BOS token and the generation prompt, if it lacks them."""
        return self.with_bos(text) + (self.generation_prompt if self._lacks_generation_prompt(text) else "")

    def _lacks_generation_prompt(self, text: str) -> bool:
        return bool(self.end_of_question) and text[-200:].rstrip().endswith(self.end_of_question)


def shared_prefix(first: str, second: str) -> str:
    return commonprefix([first, second])  # noqa: RUF071 (these are not paths)


def _has_variable(source: str | None, name: str) -> bool:
    return name.isidentifier() and bool(re.search(rf"\b{name}\b", source or ""))


def _jinja_literal(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_jinja_literal(key)}: {_jinja_literal(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list):
        return f"[{', '.join(map(_jinja_literal, value))}]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)
