"""Derives a Go chat template for Ollama, which cannot run a Jinja one.

The Jinja template is rendered with markers as its messages, to find the text that it puts between them.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

from jinja2 import TemplateError

from trimtab.core.errors import InputError
from trimtab.core.records import Message

Render = Callable[[list[Message]], str]
"""Applies the Jinja template to messages, and adds the generation prompt."""

_MARKERS = ("SYSTEM7f3a", "FIRST7f3a", "ANSWER7f3a", "SECOND7f3a")


@dataclass(frozen=True, kw_only=True)
class ChatFormat:
    """The text that a chat template puts around the messages of a conversation."""

    opening: str
    """What precedes the first message if no system prompt is given. It includes any default system prompt."""
    around_system: tuple[str, str] | None
    """What replaces `opening` around a given system prompt, or None if the template takes no system prompt."""
    before_answer: str
    after_answer: str
    closing: str

    @property
    def default_system(self) -> str | None:
        if self.around_system is None:
            return None
        before, after = self.around_system
        text = self.opening.removeprefix(before).removesuffix(after)
        return text if text and before + text + after == self.opening else None

    def render(self, system: str | None, turns: list[str]) -> str:
        """Return the prompt that the Go template gives, for turns that start and end with the user's."""
        text = system.join(self.around_system) if system and self.around_system else self.opening
        text += turns[0]
        for answer, question in zip(turns[1::2], turns[2::2], strict=True):
            text += self.before_answer + answer + self.after_answer + question
        return text + self.closing

    def go_template(self) -> str:
        """Return the template. Its text is in string literals, which can neither open an action nor end a quote."""
        before, after = self.around_system or (self.opening, "\n\n")
        return "\n".join(
            [
                "{{- if .System }}" + _go_string(before) + "{{ .System }}" + _go_string(after),
                "{{- else }}" + _go_string(self.opening) + "{{ end }}",
                '{{- $last := "none" }}',
                '{{- range .Messages }}{{ if ne .Role "system" }}',
                '{{- if eq .Role "assistant" }}' + _go_string(self.before_answer),
                '{{- else if ne $last "none" }}' + _go_string(self.after_answer) + "{{ end }}",
                "{{- .Content }}{{ $last = .Role }}",
                "{{- end }}{{ end }}",
                '{{- if ne $last "assistant" }}' + _go_string(self.closing) + "{{ end }}",
            ]
        )


def derive_chat_format(render: Render) -> tuple[ChatFormat, list[str]]:
    """Return a Jinja template's format, with a warning if the two differ on a longer conversation."""
    system, first, answer, second = _MARKERS
    single = _split(_try_render(render, None, [first]), first)
    if single is None:
        problem = "the chat template rewrites or drops a user's message, which Ollama's templates cannot do."
        raise InputError(problem, key="--to ollama", remedy="Use --to hf.")
    with_system = _split(_try_render(render, system, [first]), system, first)
    longer = _split(_try_render(render, None, [first, answer, second]), first, answer, second)
    chat = ChatFormat(
        opening=single[0],
        around_system=(with_system[0], with_system[1]) if with_system else None,
        before_answer=longer[1] if longer else single[1],
        after_answer=longer[2] if longer else single[0],
        closing=single[1],
    )
    turns = ["What is 2 + 2?", "It is 4.", "And in words,\nplease?", "Four.", "Thank you: é, 好"]
    differing = [
        (prompt, count)
        for prompt, count in product((None, "Be brief.\nBe kind."), (1, 3, 5))
        if _try_render(render, prompt, turns[:count]) not in (None, chat.render(prompt, turns[:count]))
    ]
    if (None, 1) in differing:
        problem = "the chat template depends on what a message says, which Ollama's templates cannot do."
        raise InputError(problem, key="--to ollama", remedy="Use --to hf.")
    if not differing:
        return chat, []
    prompt, count = differing[0]
    causes = {"several turns": count > 1, "a custom system prompt": prompt}
    case = " and ".join(cause for cause, applies in causes.items() if applies)
    return chat, [f"With {case}, Ollama's prompt differs from the chat template's. Check TEMPLATE in the Modelfile."]


def _try_render(render: Render, system: str | None, turns: list[str]) -> str | None:
    """Render a conversation with the Jinja template, or return None if the template refuses it."""
    messages: list[Message] = [{"role": "system", "content": system}] if system else []
    messages += [{"role": "assistant" if number % 2 else "user", "content": turn} for number, turn in enumerate(turns)]
    try:
        return render(messages)
    except (TemplateError, TypeError):
        return None


def _split(text: str | None, *markers: str) -> list[str] | None:
    """Return the text around the markers, if each occurs once and they are in order."""
    if text is None or any(text.count(marker) != 1 for marker in markers):
        return None
    match = re.fullmatch("(.*)".join(["", *markers, ""]), text, re.DOTALL)
    return list(match.groups()) if match else None


def _go_string(text: str) -> str:
    escapes = {"\n": r"\n", "\t": r"\t", "\\": r"\\", '"': r"\x22"}
    body = "".join(escapes.get(char) or (char if char.isprintable() else f"\\U{ord(char):08x}") for char in text)
    return '{{ "' + body + '" }}' if text else ""
