"""Which chat template a recipe means. It needs a tokenizer, and no torch."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from os.path import commonprefix
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trimtab.core.errors import InputError
from trimtab.data.errors import RowError
from trimtab.recipe.fields import is_jinja
from trimtab.recipe.schema import ChatConfig

if TYPE_CHECKING:
    from trimtab.tokenization.chat_tokenizer import ChatTokenizer


def choose_template(tokenizer: Any, chat: ChatConfig) -> str | None:
    if chat.template is None:
        template = tokenizer.get_chat_template() if tokenizer.chat_template else None
    elif chat.template == "none" or is_jinja(chat.template):
        template = None if chat.template == "none" else chat.template
    else:
        try:
            template = Path(chat.template).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise InputError(f"chat.template: give Jinja text, a UTF-8 file of it, or none. ({error})") from None
    if template is None and (chat.system is not None or chat.template_args):
        key = "chat.system" if chat.system is not None else "chat.template_args"
        raise InputError(f"{key}: needs a chat template, and none is in use. Remove it, or set chat.template.")
    for name in chat.template_args:
        if not name.isidentifier() or not re.search(rf"\b{name}\b", template or ""):
            raise InputError(f"chat.template_args: the chat template has no variable {name}. Remove it.")
    return template


TAG = re.compile(r"<[^<>\s]{1,40}>|\[/?\w{1,40}\]")
_PAIRS = ((r"<(\w+)>", r"</\1>"), (r"\[(\w+)\]", r"[/\1]"), (r"<\|(\w+)_start\|>", r"<|\1_end|>"))
_WRITTEN_BY_THE_MODEL = re.compile("think|thought|reason|tool_call", re.IGNORECASE)
_STRUCTURE = re.compile(r"s|im|inst|turn|system\w*|vision|image|img|audio|video|tool_res\w+", re.IGNORECASE)
"""Names of pairs that are never an answer's text, even under a template that does not use them."""
_QUESTION, _ANSWER = "probe_question", "probe_answer"


def answer_tokens(specials: Collection[str], reserved: Collection[str], template: str) -> set[str]:
    """Return the special tokens that belong to an answer's text, such as `<think>` and `</think>`.

    They are pairs of tags, apart from those that start or end a text (`reserved`) or give a template its structure.
    """
    found = set()
    for opening in specials:
        for pattern, closing in _PAIRS:
            if not (match := re.fullmatch(pattern, opening)):
                continue
            pair = {opening, match.expand(closing)}
            is_in_template = opening in template and not _WRITTEN_BY_THE_MODEL.search(opening)
            is_structure = is_in_template or _STRUCTURE.fullmatch(match[1])
            if all(token in specials and token not in reserved for token in pair) and not is_structure:
                found |= pair
    return found


@dataclass(frozen=True)
class ChatMarkup:
    """What a template writes around messages. With no `openings`, no text counts as being in the chat format."""

    openings: tuple[str, ...] = ()
    """The tags with which a conversation can begin."""
    bos: str = ""
    """The start token, if the template writes it."""
    after_question: str = ""
    """What follows a user's message, up to where the assistant's words begin."""
    end_of_question: str = ""
    generation_prompt: str = ""

    @classmethod
    def of(cls, tokenizer: "ChatTokenizer") -> "ChatMarkup":
        question = [{"role": "user", "content": _QUESTION}]
        try:
            asking = tokenizer.render_as_given(question, add_generation_prompt=True)
            recorded = tokenizer.render_as_given(question, add_generation_prompt=False)
            answered = tokenizer.render_as_given(
                [*question, {"role": "assistant", "content": _ANSWER}], add_generation_prompt=False
            )
        except RowError:
            return cls()
        before, _, after = asking.partition(_QUESTION)
        bos = (
            tokenizer.hf_tokenizer.bos_token
            if tokenizer.hf_tokenizer.bos_token and before.startswith(tokenizer.hf_tokenizer.bos_token)
            else ""
        )
        shared = commonprefix([after, answered.partition(_QUESTION)[2]])  # noqa: RUF071 (these are not paths)
        end = commonprefix([after, recorded.partition(_QUESTION)[2]])  # noqa: RUF071
        openings = tuple(dict.fromkeys([*TAG.findall(before), *(["<|system|>"] if "<|user|>" in before else [])]))
        # A start token that also opens each turn, as ChatML's may, is not something to add.
        bos = "" if bos in after else bos
        return cls(openings, bos, shared.partition("<think>")[0].strip(), end.strip(), after[len(end) :])

    def is_formatted(self, text: str) -> bool:
        """Whether a text begins as a conversation does, and has a user's whole turn."""
        if not text[:100].lstrip().startswith(self.openings) or not self.after_question:
            return False
        return self.after_question in text or self._awaits_generation_prompt(text)

    def whole(self, text: str) -> str:
        """Return a formatted text with the start token that the template would have written."""
        return text if text.lstrip().startswith(self.bos) else self.bos + text

    def as_prompt(self, text: str) -> str:
        """Like `whole`, with the generation prompt if the text stops short of it."""
        return self.whole(text) + (self.generation_prompt if self._awaits_generation_prompt(text) else "")

    def _awaits_generation_prompt(self, text: str) -> bool:
        return bool(self.end_of_question) and text[-200:].rstrip().endswith(self.end_of_question)
