"""Encodes prompts and messages, and decodes completions. What the model sampled is never encoded again."""

import re
import zlib
from collections.abc import Sequence
from copy import copy, deepcopy
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any, Self

import numpy as np
from transformers import AutoTokenizer

from trimtab.core.errors import InputError
from trimtab.core.reasoning_tags import with_plain_calls
from trimtab.core.records import Ids, Image, Message, ModelInput, Prompt, Row, Task
from trimtab.core.text import cut_after_first
from trimtab.data.errors import RowError
from trimtab.data.messages import as_messages, images_in, text_of
from trimtab.models.files import ModelFiles, read_json
from trimtab.models.spec import ModelSpec, explain_load_errors
from trimtab.recipe.schema import ChatConfig
from trimtab.rewards.final_answer import is_all_reasoning
from trimtab.tokenization.chat_template import (
    ANSWER_TEXT,
    PROBE_ANSWER,
    PROBE_QUESTION,
    ChatMarkup,
    ChatTemplate,
    Tools,
    choose_template,
)
from trimtab.tokenization.image_tokens import VisionProcessor, load_vision_processor, no_vision_reason
from trimtab.tokenization.reasoning import ReasoningFormat
from trimtab.tokenization.special_tokens import END_OF_PREFILL, ESCAPE, SpecialTokens, unescape
from trimtab.tokenization.tool_calls import PROBE_TOOL_USE, ToolFormat

_TAG_TOKENS = 24
"""This many tokens hold any tag that opens reasoning, even if each of its characters is a token."""


class ChatTokenizer:
    """A model's tokenizer, together with its chat template, its image processor and the recipe's `chat` settings."""

    def __init__(self, files: ModelFiles, spec: ModelSpec, chat: ChatConfig) -> None:
        self.format_version = format_version = chat.format_version
        with explain_load_errors(files):
            folder = files.tokenizer_folder
            hf_tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=spec.trust_remote_code)
        self.hf_tokenizer = hf_tokenizer
        self._chat = chat
        self._vocab_size = spec.text_config.vocab_size

        self.vision = load_vision_processor(files, spec, hf_tokenizer, chat.max_pixels)
        self._no_vision_reason = no_vision_reason(files, spec.config)
        if self.vision is None and chat.max_pixels is not None:
            reason, remedy = self._no_vision_reason
            remedy += " If there are no images, remove it."
            raise InputError(f"it limits images, and {reason}", key="chat.max_pixels", remedy=remedy)
        if self.vision and (legacy := folder / "chat_template.json").is_file():
            hf_tokenizer.chat_template = read_json(legacy).get("chat_template")  # The processor's own comes first.

        source = choose_template(hf_tokenizer, chat)
        eos_ids = _declared_eos_ids(files, spec, hf_tokenizer)
        added = {i: token.content for i, token in hf_tokenizer.added_tokens_decoder.items() if token.special}
        special = {*added.values(), *hf_tokenizer.all_special_tokens}
        if self.vision:
            special |= {self.vision.placeholder, self.vision.token}
        reserved = {hf_tokenizer.bos_token, *hf_tokenizer.convert_ids_to_tokens(eos_ids)}
        self._special = SpecialTokens(special, reserved, source or "")

        self.template = ChatTemplate(hf_tokenizer, source, dict(chat.template_args), self._special, self.require_vision)
        self.answer_prefix = self.template.answer_prefix() if self.has_template else ""
        self.reasoning = ReasoningFormat(self.template, format_version)
        self._kept_tokens = self._special.in_answers | set(self.reasoning.markup.channel_tokens)
        self._skipped_ids = {i for i, token in added.items() if token not in self._kept_tokens}
        self.tool_format = ToolFormat(self.template, self.reasoning, self.end_texts, format_version)
        self._opening_tokens: dict[str, int | None] = {}
        self._end_of_turn_ids = self._find_end_of_turn_ids() if self.has_template else []
        end_of_call = self.tool_format.end_of_call_token()
        self.end_of_call_ids = [i for i, token in added.items() if token == end_of_call]
        """The token that ends a turn with tool calls, if the format has its own."""
        self.end_ids = frozenset(eos_ids + self._end_of_turn_ids + self.end_of_call_ids)
        """The tokens that end a completion."""

    @property
    def has_template(self) -> bool:
        return self.template.source is not None

    @cached_property
    def markup(self) -> ChatMarkup:
        return ChatMarkup.of(self.template, self.hf_tokenizer.bos_token) if self.has_template else ChatMarkup()

    def fingerprint(self) -> str:
        """Return a checksum of the chat template. Run folders store it, so its formula must not change."""
        return f"{zlib.crc32((self.template.source or '').encode()):08x}"

    def for_row(self, template_args: Row) -> Self:
        """Return a tokenizer that gives the template a row's own variables, over those of `chat.template_args`."""
        if not template_args:
            return self
        tokenizer = copy(self)
        tokenizer.template = self.template.with_variables(template_args)
        tokenizer.reasoning = ReasoningFormat(tokenizer.template, self.format_version)
        return tokenizer

    def require_vision(self) -> VisionProcessor:
        """Return the image processor, or raise a `RowError` that says why the model takes no images."""
        if self.vision is None:
            reason, remedy = self._no_vision_reason
            raise RowError(f"it has an image, and {reason}", remedy=remedy)
        return self.vision

    def save(self, folder: Path) -> None:
        """Write the tokenizer and the image processor, with the recipe's `chat` settings as their defaults."""
        hf_tokenizer = deepcopy(self.hf_tokenizer)
        if not self.has_template or self._chat != ChatConfig(format_version=self.format_version):
            hf_tokenizer.chat_template = self.template.source_with_defaults(self._chat.system)
        hf_tokenizer.save_pretrained(folder)
        if self.vision:
            self.vision.save(folder)

    # Prompts.

    def messages(self, prompt: Prompt) -> list[Message]:
        """Return a prompt as messages, which begin with `chat.system` unless they have their own system prompt."""
        messages = list(as_messages(prompt, "user"))
        if self._chat.system is not None and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": self._chat.system})
        return messages

    def encode(self, prompt: Prompt, tools: Tools = None) -> Ids:
        """Return the tokens after which the model writes its answer. Images get their tokens, but are not decoded."""
        if isinstance(prompt, str) and self.is_formatted(prompt):
            if tools or self._chat.system is not None:
                raise RowError(
                    "the prompt is already in the model's chat format, so neither tools nor chat.system can be added.",
                    remedy="Write it as messages, or remove those.",
                )
            return self.to_array(self.encode_formatted(self.markup.as_prompt(prompt)))
        if self.has_template:
            messages = self.messages(prompt)
            return self.tokenize(self.render_prompt(messages, tools), images_in(messages))
        if tools or not isinstance(prompt, str):
            extras = "messages, a system prompt or tools"
            if images_in(prompt):
                self.require_vision()
                extras = "an image"
            raise RowError(f"the prompt has {extras}, but no chat template is in use.", remedy="Set chat.template.")
        return self.encode_raw(prompt)

    def encode_task(self, task: Task) -> Ids:
        """Like `encode`, with the row's own tools and template variables."""
        return self.for_row(task.template_args).encode(task.prompt, task.tools)

    def encode_with_images(self, prompt: Prompt, tools: Tools = None) -> ModelInput:
        """Like `encode`, with the images prepared for the vision encoder."""
        ids = self.encode(prompt, tools)
        return ModelInput(ids, self.images(ids, images_in(prompt)))

    def images(self, ids: Ids, image_files: Sequence[bytes]) -> tuple[Image, ...]:
        """Prepare those of a conversation's images that have tokens in `ids`, which are a prefix of its tokens."""
        return self.require_vision().prepare_images(ids, image_files) if image_files else ()

    def is_formatted(self, text: str) -> bool:
        """Whether a text has been through the chat template already. The content of a message never counts as such."""
        return text[:100].lstrip().startswith(("<", "[")) and self.markup.is_formatted(text)

    # From messages to text, and from that text to tokens.

    def render(self, messages: list[Message], tools: Tools = None, *, add_generation_prompt: bool) -> str:
        """Return the text to give to `tokenize`, with tool calls and reasoning in the form that the template takes."""
        messages, tools = self.tool_format.for_template(messages, tools)
        messages = [self.reasoning.for_template(message) for message in messages]
        return self.template.render(messages, tools, add_generation_prompt=add_generation_prompt)

    def render_prompt(self, messages: list[Message], tools: Tools = None) -> str:
        """Return the text after which the model writes. If the last message is the assistant's, it continues that."""
        *history, last = messages
        if last["role"] != "assistant" or "tool_calls" in last or not history:
            return self.render(messages, tools, add_generation_prompt=True)
        prefill = text_of(last["content"])
        if "reasoning_content" not in last and (not prefill or self.reasoning.is_unfinished(last)):
            prompt = self.render(history, tools, add_generation_prompt=True)
            return self.reasoning.continue_prompt(prompt, self._special.escape(prefill, is_answer=True))
        unfinished = self.reasoning.from_tags(last | {"content": prefill + END_OF_PREFILL})
        return self.render([*history, unfinished], tools, add_generation_prompt=False).rpartition(END_OF_PREFILL)[0]

    def tokenize(self, rendered: str, image_files: Sequence[bytes] = ()) -> Ids:
        """Tokenize what `render` gave, or a part of it, with the images that have placeholders in that text."""
        if image_files:
            rendered = self.require_vision().expand_placeholders(rendered, image_files)
        ids: list[int] = []
        parts = self._special.pattern.split(rendered) if ESCAPE.search(rendered) else [rendered]
        for has_escape, group in groupby(parts, lambda part: bool(ESCAPE.search(part))):
            text = unescape("".join(group))
            if not has_escape:
                ids += self.hf_tokenizer.encode(text, add_special_tokens=False, verbose=False)
            elif not ids or self._restarts_after(ids[-1]):
                ids += self.encode_literal(text)
            else:
                ids += self.encode_continuation(text)
        return self.to_array(ids)

    def _restarts_after(self, special: int) -> bool:
        """Whether text after this special token is tokenized as it would be at the start of a sequence."""
        ids = self.hf_tokenizer.encode(self.decode([special]) + "a", add_special_tokens=False)
        return ids[1:] == self.encode_literal("a")

    # Text that no template wraps.

    def encode_raw(self, prompt: str) -> Ids:
        """Encode a raw prompt, with the special tokens that the tokenizer adds, such as BOS."""
        ids = self.hf_tokenizer.encode(prompt, verbose=False)
        if ids[:2] == [self.hf_tokenizer.bos_token_id] * 2:
            del ids[0]  # The text had its own.
        return self.to_array(ids)

    def encode_raw_answer(self, prompt: str, answer: str) -> list[int]:
        """Encode the answer to a raw prompt. Tags such as `<think>` become their special tokens."""
        first, *rest = self._special.answer_pattern.split(answer)
        head, joined = self.encode_literal(prompt), self.encode_literal(prompt + first)
        ids = joined[len(head) :] if joined[: len(head)] == head else self.encode_continuation(first)
        for tag, text in zip(rest[::2], rest[1::2], strict=True):
            ids += [self.hf_tokenizer.convert_tokens_to_ids(tag), *self.encode_continuation(text)]
        return ids

    def encode_formatted(self, text: str) -> list[int]:
        """Encode a text that is already in the model's chat format, with the special tokens in it."""
        if self.vision and self.vision.placeholder in text:
            remedy = "Write it as messages, with the images in the row."
            raise RowError(f"the text has {self.vision.placeholder}.", remedy=remedy)
        return self.hf_tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def encode_literal(self, text: str) -> list[int]:
        """Encode a text without any special token, even where it spells one."""
        return self.hf_tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)

    def encode_continuation(self, text: str) -> list[int]:
        """Like `encode_literal`, without the space that some tokenizers put at the start of a sequence."""
        for context in ("a", "\n"):
            head, ids = self.encode_literal(context), self.encode_literal(context + text)
            if ids[: len(head)] == head:
                return ids[len(head) :]
        return self.encode_literal(text)

    def to_array(self, ids: list[int]) -> Ids:
        """Return the ids as an array. Raise `RowError` if there are none, or the model has no embedding for one."""
        if not ids:
            raise RowError("the text comes to no tokens.", remedy="Check the model's tokenizer and chat.template.")
        if max(ids) >= self._vocab_size:
            problem = f"the model has no embedding for the token {self.decode([max(ids)])!r}."
            raise RowError(problem, remedy="Use its own tokenizer.")
        return np.array(ids, dtype=np.int64)

    # Decoding.

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of all the tokens, including special ones."""
        return self.hf_tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def display(self, ids: Sequence[int]) -> str:
        """Like `decode`, with each run of image tokens counted instead of spelled out."""
        text = self.decode(ids)
        if self.vision is None:
            return text
        token = self.vision.token
        return re.sub(f"(?:{re.escape(token)}){{2,}}", lambda run: f"{token}×{len(run[0]) // len(token)}", text)

    def completion_text(self, ids: Ids, stop: Sequence[str]) -> str:
        """Return what a reward sees: no special tokens but those like `<think>`, and nothing after a stop string.

        A reasoning channel is shown in `<think>` tags.
        """
        kept = (ids[:-1] if ids[-1] in self.end_ids else ids).tolist()
        if self._kept_tokens:
            text = self.reasoning.readable(self.decode([token for token in kept if token not in self._skipped_ids]))
            if self.reasoning.is_channel:
                text = with_plain_calls(text)
        else:
            text = self.hf_tokenizer.decode(kept, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return cut_after_first(text, stop)

    def hidden_ids(self, *, with_calls: bool) -> set[int]:
        """Return the special tokens that are no part of an answer's text, or of its tool calls."""
        if not with_calls:
            return self._skipped_ids
        return {token for token in self._skipped_ids if not self.tool_format.is_call_token(self.decode([token]))}

    def stays_in_reasoning(self, prompt: Ids, completion: Ids) -> bool:
        """Whether the prompt opens a block of reasoning that the completion never closes."""
        ending, text = self.decode(prompt[-_TAG_TOKENS:].tolist()), self.decode(completion.tolist())
        if self.reasoning.is_channel:
            return self.reasoning.is_opened_by(ending) and self.reasoning.markup.closing not in text
        return is_all_reasoning(ending, text)

    # The tokens that end a document or a turn.

    def end_texts(self) -> tuple[str, ...]:
        """Return the texts of `end_ids`, leaving out any that is empty."""
        return tuple(filter(None, (self.decode([token]) for token in self.end_ids)))

    def end_of_text(self) -> int:
        """Return the token that ends a document."""
        eos = self.hf_tokenizer.eos_token_id
        if eos is None and not self.end_ids:
            remedy = "Set eos_token in its tokenizer_config.json."
            raise InputError("it has no token that ends a text.", key="model", remedy=remedy)
        return min(self.end_ids) if eos is None else eos

    def end_of_turn(self) -> int:
        """Return the token that ends an assistant's turn in the chat format."""
        return self._end_of_turn_ids[0] if self._end_of_turn_ids else self.end_of_text()

    def opening_token(self, role: str) -> int | None:
        """Return the special token, if any, with which the template opens a message of this role after an answer."""
        if role not in self._opening_tokens:
            messages = PROBE_TOOL_USE if role == "tool" else [PROBE_QUESTION, PROBE_ANSWER, PROBE_QUESTION]
            try:
                before = self.render(messages[:-1], add_generation_prompt=False).rstrip()
                after = self.render(messages, add_generation_prompt=False)
            except RowError:
                before = after = ""
            match = self._special.pattern.match(after[len(before) :].lstrip()) if after.startswith(before) else None
            self._opening_tokens[role] = self.hf_tokenizer.convert_tokens_to_ids(match[0]) if match else None
        return self._opening_tokens[role]

    def _find_end_of_turn_ids(self) -> list[int]:
        """Return the special tokens that the template puts after an answer, which base models seldom list as EOS."""
        # If the template fails here and on real rows too, that is reported with the row.
        text = self.template.probe([PROBE_QUESTION, PROBE_ANSWER], add_generation_prompt=False)
        _, is_shown, after = text.rpartition(ANSWER_TEXT)
        if is_shown and not after.strip():  # It closes no turn, so the model stops by opening the next.
            roles = ("user", "tool") if self.template.reads_key("tool_calls") else ("user",)
            return [token for token in map(self.opening_token, roles) if token is not None]
        if not is_shown or not self._special.pattern.match(after.lstrip()):
            return []
        token, *later = self._special.pattern.findall(after)
        if later and token in self.reasoning.separator:  # It ends each part of a turn, and a later token the turn.
            token = later[-1]
        return [self.hf_tokenizer.convert_tokens_to_ids(token)]


def _declared_eos_ids(files: ModelFiles, spec: ModelSpec, hf_tokenizer: Any) -> list[int]:
    """Return the EOS tokens of generation_config.json, or else of config.json, and the tokenizer's own."""
    path = files.root.folder / "generation_config.json"
    declared = read_json(path).get("eos_token_id") if path.is_file() else None
    if declared is None:
        declared = getattr(spec.text_config, "eos_token_id", None)
    ids = declared if isinstance(declared, list) else [declared]
    return [token for token in (*ids, hf_tokenizer.eos_token_id) if token is not None]
