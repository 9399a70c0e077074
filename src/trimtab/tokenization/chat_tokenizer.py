"""Text and messages to token ids and back. Only text from outside is ever encoded, never what the model wrote."""

import json
import re
import zlib
from collections.abc import Collection, Sequence
from copy import copy, deepcopy
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from transformers import AutoTokenizer

from trimtab.core.errors import InputError, first_line
from trimtab.core.records import Ids, Image, Message, ModelInput, Prompt, Row, Task
from trimtab.data.errors import RowError
from trimtab.data.messages import content_parts, images_in, text_of
from trimtab.models.files import ModelFiles, read_json
from trimtab.models.spec import ModelSpec, unloadable
from trimtab.recipe.schema import ChatConfig
from trimtab.tokenization.chat_template import ChatMarkup, answer_tokens, choose_template
from trimtab.tokenization.image_tokens import VisionProcessor, no_vision_reason, open_vision
from trimtab.tokenization.reasoning import CLOSE, OPEN, ReasoningFormat, continue_prompt
from trimtab.tokenization.tool_calls import ToolFormat, probe_exchange

# U+FDD0 and U+FDD1 are non-characters, set aside for a program's internal use.
_STAND_IN = re.compile("\ufdd0([0-9a-f]+)\ufdd1")
_END_OF_OPENING = "\ufdd3"
_EXCHANGE = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Farewell"}]
_NOT_VARIABLES = ("messages", "tools", "add_generation_prompt", "chat_template", "tokenize", "conversation")


class ChatTokenizer:
    def __init__(self, files: ModelFiles, spec: ModelSpec, chat: ChatConfig) -> None:
        try:
            self.hf_tokenizer = AutoTokenizer.from_pretrained(
                files.tokenizer_folder, trust_remote_code=spec.trust_remote_code
            )
        except Exception as error:
            raise unloadable(files, error) from None
        self._chat = chat
        self._vocabulary = spec.text_config.vocab_size
        self.vision = open_vision(files, spec, self.hf_tokenizer, chat.max_pixels)
        self._why_blind = no_vision_reason(files, spec.config)
        if self.vision is None and chat.max_pixels is not None:
            raise InputError(
                f"chat.max_pixels: it limits images, and {self._why_blind} If there are no images, remove it."
            )
        if self.vision and (older := files.tokenizer_folder / "chat_template.json").is_file():
            self.hf_tokenizer.chat_template = read_json(older).get("chat_template")  # The processor's own comes first.
        self._template = choose_template(self.hf_tokenizer, chat)
        added = self.hf_tokenizer.added_tokens_decoder.values()
        specials = {token.content for token in added if token.special} | set(self.hf_tokenizer.all_special_tokens)
        specials |= {self.vision.mark, self.vision.token} if self.vision else set()
        declared_ends = _declared_end_ids(files, spec, self.hf_tokenizer)
        reserved = {self.hf_tokenizer.bos_token, *self.hf_tokenizer.convert_ids_to_tokens(declared_ends)}
        in_answers = answer_tokens(specials, reserved, self._template or "")
        self._special = re.compile(f"({_any_of(specials)})")
        self._answer_token = re.compile(f"({_any_of(in_answers)})")
        self._needs_stand_in = re.compile(f"{_any_of(specials)}|\ufdd0")
        self._needs_stand_in_answer = re.compile(f"{_any_of(specials - in_answers)}|\ufdd0")
        hidden = {number for number, token in self.hf_tokenizer.added_tokens_decoder.items() if token.special}
        self._hidden_ids = (
            hidden - set(self.hf_tokenizer.convert_tokens_to_ids(list(in_answers))) if in_answers else None
        )
        self._needs_parts = self.has_template and not self._shows("Farewell") and self._shows(content_parts("Farewell"))
        self.tool_format = ToolFormat(self)
        self.reasoning = ReasoningFormat(self)
        self._opening_tokens: dict[str, int | None] = {}
        self._turn_ends = self._end_of_turn()
        self.end_ids = frozenset(declared_ends + self._turn_ends)

    @property
    def has_template(self) -> bool:
        return self._template is not None

    @cached_property
    def markup(self) -> ChatMarkup:
        return ChatMarkup.of(self) if self.has_template else ChatMarkup()

    def template_reads(self, key: str) -> bool:
        """Whether the template's source looks up this key of an object, such as a message."""
        name = re.escape(key)
        return bool(re.search(rf"""\w\.{name}\b|(\[|\.get\()\s*['"]{name}['"]""", self._template or ""))

    def for_row(self, template_args: Row) -> "ChatTokenizer":
        """Return a codec that gives the template a row's own variables, over those of `chat.template_args`."""
        if not template_args:
            return self
        for name in template_args:
            if name in _NOT_VARIABLES or not name.isidentifier() or not re.search(rf"\b{name}\b", self._template or ""):
                raise RowError(
                    f"the row sets the template variable {name}, and no chat template with that variable is in use. "
                    "Set chat.template, or name the row's column in data.ignore, as in [chat_template_kwargs]."
                )
        tokenizer = copy(self)
        args = self._chat.template_args | self._disarm(dict(template_args), self._needs_stand_in)
        tokenizer._chat = self._chat.model_copy(update={"template_args": args})
        tokenizer.reasoning = ReasoningFormat(tokenizer)
        return tokenizer

    def fingerprint(self) -> str:
        return f"{zlib.crc32((self._template or '').encode()):08x}"

    def messages(self, prompt: Prompt) -> list[Message]:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        if self._chat.system is not None and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": self._chat.system})
        return messages

    def encode(self, prompt: Prompt, tools: list[Any] | None = None) -> Ids:
        """The tokens after which the model writes its answer. No picture is decoded."""
        if isinstance(prompt, str) and self.is_formatted(prompt):
            if tools or self._chat.system is not None:
                raise RowError(
                    "the prompt is already in the model's chat format, so neither tools nor chat.system can be added. "
                    "Write it as messages, or remove those."
                )
            return self.checked(self.as_written(self.markup.as_prompt(prompt)))
        if self.has_template:
            messages = self.messages(prompt)
            return self.tokenize(self.render_prompt(messages, tools), images_in(messages))
        if tools or not isinstance(prompt, str):
            fact = (
                "has an image"
                if images_in(prompt) and self.require_vision()
                else "has messages, a system prompt or tools"
            )
            raise RowError(f"the prompt {fact}, but no chat template is in use. Set chat.template.")
        return self.encode_raw(prompt)

    def encode_task(self, task: Task) -> Ids:
        """Like `encode`, with the row's own tools and template variables."""
        return self.for_row(task.template_args).encode(task.prompt, task.tools)

    def encode_raw(self, prompt: str) -> Ids:
        """The tokens of a prompt that no template wraps."""
        ids = self.hf_tokenizer.encode(prompt, verbose=False)
        if ids[:2] == [self.hf_tokenizer.bos_token_id] * 2:
            del ids[0]  # The text brought its own.
        return self.checked(ids)

    def is_formatted(self, text: str) -> bool:
        """Whether a text has been through the chat template already. The content of a message never counts as such."""
        return text[:100].lstrip().startswith(("<", "[")) and self.markup.is_formatted(text)

    def as_written(self, text: str) -> list[int]:
        """The tokens of a text in the model's own format, special ones included."""
        if self.vision and self.vision.mark in text:
            raise RowError(f"the text has {self.vision.mark}. Write it as messages, with the images in the row.")
        return self.hf_tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def render_prompt(self, messages: list[Message], tools: list[Any] | None = None) -> str:
        """The text after which the model writes. If the last message is the assistant's, it continues that one."""
        *history, last = messages
        if last["role"] != "assistant" or "tool_calls" in last or not history:
            return self.render(messages, add_generation_prompt=True, tools=tools)
        opening = text_of(last["content"])
        if "reasoning_content" not in last and (not opening or (OPEN in opening and CLOSE not in opening)):
            prompt = self.render(history, add_generation_prompt=True, tools=tools)
            return continue_prompt(prompt, self._disarm(opening, self._needs_stand_in_answer))
        unfinished = self.reasoning.from_tags(last | {"content": opening + _END_OF_OPENING})
        return self.render([*history, unfinished], add_generation_prompt=False, tools=tools).rpartition(
            _END_OF_OPENING
        )[0]

    def render(self, messages: list[Message], *, add_generation_prompt: bool, tools: list[Any] | None = None) -> str:
        """The template's text, for `tokenize`. `ask` adds what prompts the assistant's turn."""
        messages, tools = self.tool_format.prepared(messages, tools)
        messages = [self.reasoning.for_template(message) for message in messages]
        return self.render_as_given(messages, add_generation_prompt=add_generation_prompt, tools=tools)

    def render_as_given(
        self, messages: list[Message], *, add_generation_prompt: bool, tools: list[Any] | None = None
    ) -> str:
        shown = [message | {"content": self._as_template_takes(message.get("content") or "")} for message in messages]
        return self._apply_template(shown, add_generation_prompt=add_generation_prompt, tools=tools)

    def _apply_template(
        self, messages: list[Message], *, add_generation_prompt: bool, tools: list[Any] | None = None
    ) -> str:
        options = {"chat_template": self._template, "add_generation_prompt": add_generation_prompt, "tokenize": False}
        options |= self._chat.template_args | ({"tools": self._disarm(tools, self._needs_stand_in)} if tools else {})
        disarmed = list(map(self._disarm_message, messages))
        try:
            return self.hf_tokenizer.apply_chat_template(disarmed, **options)
        except Exception as error:
            roles = ", ".join(message["role"] for message in messages)
            raise RowError(
                f"the chat template fails on messages by {roles}: {first_line(error)}. "
                "Change the messages, chat.system or chat.template."
            ) from None

    def tokenize(self, rendered: str, images: Sequence[bytes] = ()) -> Ids:
        """Special tokens come only from the template. Their text in a message stays text, and cannot end a turn.

        The exception is an assistant's use of tokens such as `<think>`.
        `rendered` is a template's text, or a part of it, and `images` are those that stand in that text.
        """
        rendered = self.require_vision().expanded(rendered, images) if images else rendered
        ids: list[int] = []
        pieces = self._special.split(rendered) if _STAND_IN.search(rendered) else [rendered]
        for has_stand_in, run in groupby(pieces, lambda piece: bool(_STAND_IN.search(piece))):
            text = _STAND_IN.sub(lambda found: bytes.fromhex(found[1]).decode(), "".join(run))
            if not has_stand_in:
                ids += self.hf_tokenizer.encode(text, add_special_tokens=False, verbose=False)
            else:
                ids += (
                    self.continuation(text)
                    if ids and not self._starts_anew_after(ids[-1])
                    else self.encode_literal(text)
                )
        return self.checked(ids)

    def tokens(self, rendered: str, images: Sequence[bytes] = ()) -> ModelInput:
        """Like `tokenize`, with the pictures made ready for the model."""
        ids = self.tokenize(rendered, images)
        return ModelInput(ids, self.images(ids, images))

    def encode_with_images(self, prompt: Prompt, tools: list[Any] | None = None) -> ModelInput:
        """Like `encode`, with the pictures made ready for the model."""
        ids = self.encode(prompt, tools)
        return ModelInput(ids, self.images(ids, images_in(prompt)))

    def images(self, ids: Ids, images: Sequence[bytes]) -> tuple[Image, ...]:
        """Those of a conversation's pictures that stand in `ids`, which begin where it does."""
        return self.require_vision().images(ids, images) if images else ()

    def require_vision(self) -> VisionProcessor:
        if self.vision is None:
            raise RowError(f"it has an image, and {self._why_blind}")
        return self.vision

    def encode_literal(self, text: str) -> list[int]:
        """The text alone, with no special token, whatever it spells."""
        return self.hf_tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)

    def continuation(self, text: str) -> list[int]:
        """Like `literal`, without the space that some tokenizers put at the start of a text."""
        for lead in ("a", "\n"):
            head, ids = self.encode_literal(lead), self.encode_literal(lead + text)
            if ids[: len(head)] == head:
                return ids[len(head) :]
        return self.encode_literal(text)

    def raw_answer(self, prompt: str, answer: str) -> list[int]:
        """The tokens of an answer that follows a prompt with no template. Tags such as `<think>` are single tokens."""
        first, *pieces = self._answer_token.split(answer)
        head, joined = self.encode_literal(prompt), self.encode_literal(prompt + first)
        ids = joined[len(head) :] if joined[: len(head)] == head else self.continuation(first)
        for number, piece in enumerate(pieces):
            ids += self.continuation(piece) if number % 2 else [self.hf_tokenizer.convert_tokens_to_ids(piece)]
        return ids

    def end_of_text(self) -> int:
        """The token that ends a document."""
        end = self.hf_tokenizer.eos_token_id
        if end is None and not self.end_ids:
            raise InputError("model: it has no token that ends a text. Set eos_token in its tokenizer_config.json.")
        return min(self.end_ids) if end is None else end

    def end_of_answer(self) -> int:
        """The token that ends an assistant's turn in the chat format."""
        return self._turn_ends[0] if self._turn_ends else self.end_of_text()

    def opening_token(self, role: str) -> int | None:
        """The special token with which the template follows an answer, if the next message has this role."""
        if role not in self._opening_tokens:
            exchange = probe_exchange() if role == "tool" else [*_EXCHANGE, _EXCHANGE[0]]
            try:
                before, after = (self.render(exchange[:count], add_generation_prompt=False) for count in (2, 3))
            except RowError:
                before, after = "", ""
            token = self._special.match(after.removeprefix(before.rstrip()).lstrip())
            is_found = token and after.startswith(before.rstrip())
            self._opening_tokens[role] = (
                self.hf_tokenizer.convert_tokens_to_ids(token[0]) if token and is_found else None
            )
        return self._opening_tokens[role]

    def checked(self, ids: list[int]) -> Ids:
        if not ids:
            raise RowError("the text comes to no tokens. Check the model's tokenizer and chat.template.")
        if max(ids) >= self._vocabulary:
            raise RowError(
                f"the model has no embedding for the token {self.decode([max(ids)])!r}. Use its own tokenizer."
            )
        return np.array(ids, dtype=np.int64)

    def decode(self, ids: Sequence[int]) -> str:
        """Every token as text, special ones too."""
        return self.hf_tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def display(self, ids: Sequence[int]) -> str:
        """Like `decode`, with each run of image tokens counted instead of spelled out."""
        text = self.decode(ids)
        if self.vision is None:
            return text
        token = self.vision.token
        return re.sub(f"(?:{re.escape(token)}){{2,}}", lambda run: f"{token}×{len(run[0]) // len(token)}", text)

    def completion_text(self, ids: Ids, stop: Sequence[str]) -> str:
        """What a reward sees: no special tokens but those like `<think>`, and nothing after a stop string."""
        kept = (ids[:-1] if ids[-1] in self.end_ids else ids).tolist()
        text: str
        if self._hidden_ids is None:
            text = self.hf_tokenizer.decode(kept, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        else:
            text = self.decode([token for token in kept if token not in self._hidden_ids])
        return text[: min((text.index(string) + len(string) for string in stop if string in text), default=len(text))]

    def save(self, folder: Path) -> None:
        """Write the tokenizer and the image processor, with the recipe's `chat` settings as their defaults."""
        tokenizer = deepcopy(self.hf_tokenizer)
        if self._template is None or self._chat != ChatConfig():
            tokenizer.chat_template = self._template and _defaults(self._chat, self._needs_parts) + self._template
        tokenizer.save_pretrained(folder)
        if self.vision:
            self.vision.save(folder)

    def _as_template_takes(self, content: Any) -> Any:
        """Some templates show only text, and some only parts. None needs a picture's bytes."""
        if any(part["type"] == "image" for part in content_parts(content)):
            self.require_vision()
            return [{"type": "image"} if part["type"] == "image" else part for part in content]
        return [{"type": "text", "text": text_of(content)}] if self._needs_parts else text_of(content)

    def _shows(self, content: Any) -> bool:
        try:
            return text_of(content) in self._apply_template(
                [{"role": "user", "content": content}], add_generation_prompt=True
            )
        except RowError:
            return False

    def _starts_anew_after(self, special: int) -> bool:
        """Whether text after this token is tokenized as at the start of a text."""
        return self.hf_tokenizer.encode(self.decode([special]) + "a", add_special_tokens=False)[
            1:
        ] == self.encode_literal("a")

    def _disarm_message(self, message: Message) -> Message:
        tokens = self._needs_stand_in_answer if message["role"] == "assistant" else self._needs_stand_in
        return {key: value if key == "role" else self._disarm(value, tokens) for key, value in message.items()}

    def _disarm(self, value: Any, tokens: re.Pattern[str]) -> Any:
        """Replace the text of these special tokens with stand-ins, which `tokenize` turns into ordinary text."""
        if isinstance(value, str):
            return tokens.sub(lambda found: f"\ufdd0{found[0].encode().hex()}\ufdd1", value)
        if isinstance(value, dict):
            return {self._disarm(key, tokens): self._disarm(item, tokens) for key, item in value.items()}
        return [self._disarm(item, tokens) for item in value] if isinstance(value, list) else value

    def _end_of_turn(self) -> list[int]:
        """The special token that the template puts after an answer, which base models seldom list as an end."""
        if not self.has_template:
            return []
        try:
            _, found, after = self.render(_EXCHANGE, add_generation_prompt=False).rpartition("Farewell")
        except RowError:
            return []  # If it fails on real rows too, that is reported with the row.
        if found and not after.strip():  # It closes no turn, so the model stops by opening the next.
            roles = ("user", "tool") if self.template_reads("tool_calls") else ("user",)
            return [token for token in map(self.opening_token, roles) if token is not None]
        if not found or not self._special.match(after.lstrip()):
            return []
        token, *later = self._special.findall(after)
        if later and token in self.reasoning.separator:  # It ends each part of a turn, and a later token the turn.
            token = later[-1]
        return [self.hf_tokenizer.convert_tokens_to_ids(token)]


def _any_of(tokens: Collection[str]) -> str:
    """A pattern that matches the longest of these texts."""
    return "|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)"


def _defaults(chat: ChatConfig, needs_parts: bool) -> str:
    """Jinja that supplies the system prompt and the arguments wherever a caller gives none."""
    lines = [
        f"{{%- if {name} is not defined %}}{{%- set {name} = {_literal(value)} %}}{{%- endif %}}"
        for name, value in chat.template_args.items()
    ]
    if chat.system is not None:
        system = _literal([{"role": "system", "content": content_parts(chat.system) if needs_parts else chat.system}])
        lines.append(
            f"{{%- if messages[0]['role'] != 'system' %}}{{%- set messages = {system} + messages %}}{{%- endif %}}"
        )
    return "".join(f"{line}\n" for line in lines)


def _literal(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)


def _declared_end_ids(files: ModelFiles, spec: ModelSpec, tokenizer: Any) -> list[int]:
    path = files.root.folder / "generation_config.json"
    generation = read_json(path) if path.is_file() else {}
    declared = generation.get("eos_token_id")
    declared = getattr(spec.text_config, "eos_token_id", None) if declared is None else declared
    return [
        i for i in (*(declared if isinstance(declared, list) else [declared]), tokenizer.eos_token_id) if i is not None
    ]
