"""Ollama ignores a Jinja chat template, so a Go one is derived from what the Jinja one puts between messages."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

from jinja2 import TemplateError

from trimtab.core.errors import InputError
from trimtab.core.records import Message

Render = Callable[[list[Message]], str]
"""The Jinja template: messages to the prompt for an answer."""

_MARKS = ("SYSTEM7f3a", "FIRST7f3a", "ANSWER7f3a", "SECOND7f3a")


@dataclass(frozen=True, kw_only=True)
class Joints:
    """The text around the messages of a conversation."""

    opening: str
    """Before the first message when no system prompt is given. It holds the default one."""
    around_system: tuple[str, str] | None
    """Stands in for `opening`. None if the template takes no system prompt."""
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
        """What `go` gives for turns that start and end with the user's."""
        text = system.join(self.around_system) if system and self.around_system else self.opening
        for number, turn in enumerate(turns):
            text += (self.before_answer if number % 2 else self.after_answer if number else "") + turn
        return text + self.closing

    def go(self) -> str:
        """All text is in string literals, where it can neither open an action nor end the Modelfile's quotes."""
        before, after = self.around_system or (self.opening, "\n\n")
        return "\n".join(
            [
                "{{- if .System }}" + _literal(before) + "{{ .System }}" + _literal(after),
                "{{- else }}" + _literal(self.opening) + "{{ end }}",
                '{{- $last := "none" }}',
                '{{- range .Messages }}{{ if ne .Role "system" }}',
                '{{- if eq .Role "assistant" }}' + _literal(self.before_answer),
                '{{- else if ne $last "none" }}' + _literal(self.after_answer) + "{{ end }}",
                "{{- .Content }}{{ $last = .Role }}",
                "{{- end }}{{ end }}",
                '{{- if ne $last "assistant" }}' + _literal(self.closing) + "{{ end }}",
            ]
        )


def derive_joints(render: Render) -> tuple[Joints, list[str]]:
    """Also gives warnings, for conversations on which the result differs from the Jinja template."""
    system, first, answer, second = _MARKS
    single = _split(_jinja(render, None, [first]), first)
    if single is None:
        raise InputError(
            "--to ollama: the chat template rewrites or drops a user's message, which Ollama's cannot. Use --to hf."
        )
    with_system = _split(_jinja(render, system, [first]), system, first)
    longer = _split(_jinja(render, None, [first, answer, second]), first, answer, second)
    joints = Joints(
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
        if _jinja(render, prompt, turns[:count]) not in (None, joints.render(prompt, turns[:count]))
    ]
    if (None, 1) in differing:
        raise InputError(
            "--to ollama: the chat template depends on what a message says, which Ollama's cannot. Use --to hf."
        )
    if not differing:
        return joints, []
    prompt, count = differing[0]
    case = " and ".join(["several turns"] * (count > 1) + ["a system prompt of the caller's"] * bool(prompt))
    return joints, [f"With {case}, Ollama's prompt differs from the chat template's. Check TEMPLATE in the Modelfile."]


def _jinja(render: Render, system: str | None, turns: list[str]) -> str | None:
    """None if the template refuses such a conversation."""
    messages: list[Message] = [{"role": "system", "content": system}] if system else []
    messages += [{"role": "assistant" if number % 2 else "user", "content": turn} for number, turn in enumerate(turns)]
    try:
        return render(messages)
    except (TemplateError, TypeError):
        return None


def _split(text: str | None, *marks: str) -> list[str] | None:
    """The text around the marks, if each comes once and in order."""
    if text is None or any(text.count(mark) != 1 for mark in marks):
        return None
    pieces = []
    for mark in marks:
        piece, found, text = text.partition(mark)
        if not found:
            return None
        pieces.append(piece)
    return [*pieces, text]


def _literal(text: str) -> str:
    escapes = {"\n": r"\n", "\t": r"\t", "\\": r"\\", '"': r"\x22"}
    body = "".join(escapes.get(c) or (c if c.isprintable() else f"\\U{ord(c):08x}") for c in text)
    return '{{ "' + body + '" }}' if text else ""
