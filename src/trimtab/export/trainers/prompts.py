"""The rows of an RL job, as the other trainer will tokenize them. Those too long for it are dropped here."""

import json
from array import array
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from trimtab.core.errors import InputError, first_line
from trimtab.core.records import NO_LIMIT, Message, Prompt, Task
from trimtab.core.text import plural
from trimtab.data.index import RowIndex, Tasks, describe_dropped
from trimtab.data.messages import as_messages, text_of
from trimtab.data.splits import SHARES_HELD_OUT_INPUT, Selection, split_rows
from trimtab.export.trainers.compatibility import CompatibilityReport
from trimtab.models.files import ModelFiles
from trimtab.tokenization.chat_template import TAG, choose_template
from trimtab.tokenization.plain_text import exceeds_token_limit

_SLACK_TOKENS = 16
"""A trainer may tokenize a little differently, as by adding a second start token."""
_TEMPLATE_BYTES = 256


@dataclass(frozen=True)
class Row:
    messages: list[Message]
    answer: str
    task: str
    """JSON of all that a reward may ask for. As text it passes unchanged through any trainer's tables."""


class Prompts:
    def __init__(
        self, review: CompatibilityReport, files: ModelFiles, indexes: Mapping[str, RowIndex[Task]], context: int
    ) -> None:
        self._recipe = recipe = review.recipe
        self._tokenizer: Any = _tokenizer(files, recipe.trust_remote_code) if files.has_tokenizer else None
        if self._tokenizer is None and recipe.chat.template:
            raise InputError(f"model: {files.name} has no tokenizer, which chat.template needs. Add its files.")
        self.template = self._tokenizer and choose_template(self._tokenizer, recipe.chat)
        self.are_counted = self._tokenizer is not None
        self.is_raw = self.are_counted and self.template is None
        self._new, self._context = recipe.sampling.max_new_tokens, context or NO_LIMIT
        if self._new >= self._context:
            raise InputError(
                f"sampling.max_new_tokens: {review.trainer} needs room for it after each prompt, and the model's "
                f"context is {context:,} tokens. Lower it."
            )
        self._longest, self._cramped = 0, 0
        self._lost_fields, self._lost_types = set[str](), set[str]()
        self._lost_parts = set[str]()
        self.dropped: Counter[str] = Counter()
        kept = {key: self._fitting(key, tasks) for key, tasks in indexes.items()}
        inputs = {key: index.input_hashes.select(kept[key]) for key, index in indexes.items()}
        usable = {key: Selection(index, kept[key]) for key, index in indexes.items()}
        split = split_rows(recipe.data, inputs["data.train"], inputs.get("data.eval"))
        self.train: Tasks = Selection(usable["data.train"], split.train)
        self.held_out: Tasks = Selection(usable.get("data.eval", usable["data.train"]), split.held_out or range(0))
        if split.left_out:
            self.dropped[SHARES_HELD_OUT_INPUT] = split.left_out
        self.limit = min(self._longest + _SLACK_TOKENS, self._context - self._new)
        """No prompt has more tokens."""
        self._report(review)

    @property
    def counts(self) -> tuple[int, int]:
        return len(self.train), min(len(self.held_out), self._recipe.eval.limit or len(self.held_out))

    @property
    def start(self) -> str:
        """What the tokenizer puts before raw text."""
        ids, plain = (self._tokenizer.encode("a", add_special_tokens=adds) for adds in (True, False))
        return self._tokenizer.decode(ids[: ids.index(plain[0])])

    def rows(self, part: str) -> Iterator[Row]:
        """Of `train` or `eval`. Trainers drop an epoch's last partial batch, so a few rows are repeated to fill one."""
        train, held_out = self.counts
        tasks, repeats = (self.train, -(-self._recipe.algorithm.rows_per_step // train))
        for number in range(train * repeats if part == "train" else held_out):
            task = tasks[number % train] if part == "train" else self.held_out[number]
            answer = task.roles.get("answer")
            yield Row(self._messages(task.prompt), "" if answer is None else str(answer), self._json(task, part))

    def text(self, messages: list[Message]) -> str:
        """What the model reads, special tokens included."""
        if self.is_raw:
            return self.start + messages[0]["content"].removeprefix(self.start)
        options = {"chat_template": self.template, "add_generation_prompt": True, "tokenize": False}
        return self._tokenizer.apply_chat_template(messages, **options | self._recipe.chat.template_args)

    def _fitting(self, key: str, tasks: Tasks) -> "array[int]":
        data, numbers = self._recipe.data, array("q")
        limit = min(data.max_prompt_tokens or NO_LIMIT, self._context - 1)
        for number in range(len(tasks)):
            task = tasks[number]
            length = self._length(key, task, limit)
            self._json(task, key)
            if length > limit and data.overlong == "error":
                raise InputError(
                    f"{key}: the prompt of task {task.id} has at least {length} tokens and the limit is {limit}. "
                    "Shorten it, or set data.overlong to drop."
                )
            if length > limit:
                self.dropped[f"a prompt of more than {limit} tokens"] += 1
            elif length + self._new > self._context:
                self._cramped += 1
            else:
                numbers.append(number)
                self._longest = max(self._longest, length)
        if not numbers:
            cause = describe_dropped(self.dropped) or "Lower sampling.max_new_tokens: no prompt leaves room for it."
            raise InputError(f"{key}: no usable row. {cause}")
        return numbers

    def _length(self, key: str, task: Task, limit: int) -> int:
        """A huge prompt is counted only until it passes the limit."""
        self._note_lost_parts(task)
        messages = self._messages(task.prompt)
        if self._tokenizer is None:  # No text has more tokens than bytes. The trainer drops what is too long.
            size = _TEMPLATE_BYTES + sum(len(message["content"].encode(errors="replace")) for message in messages)
            return min(size, self._recipe.data.max_prompt_tokens or size, self._context - self._new)
        if self.is_raw and not isinstance(task.prompt, str):
            raise InputError(f"{key}: task {task.id} is messages, but no chat template is in use. Set chat.template.")
        if exceeds_token_limit(self._tokenizer, (message["content"] for message in messages), limit):
            return limit + 1
        try:
            return len(self._tokenizer.encode(self.text(messages), add_special_tokens=False, verbose=False))
        except Exception as error:
            raise InputError(
                f"{key}: the chat template fails on task {task.id}: {first_line(error)}. "
                "Change the messages, chat.system or chat.template."
            ) from None

    def _note_lost_parts(self, task: Task) -> None:
        """Another trainer gets plain messages, to which it applies the template and its generation prompt."""
        tag = TAG.match(task.prompt[:100].lstrip()) if isinstance(task.prompt, str) and self.template else None
        parts = {
            "does not show a row's tools": task.tools,
            "does not apply a row's chat_template_kwargs": task.template_args,
            "starts a new turn after an assistant's opening words": as_messages(task.prompt, "user")[-1]["role"]
            == "assistant",
            "applies the chat template to prompts that are already in the chat format": tag
            and tag[0] in self.text([{"role": "user", "content": "Hello"}]),
        }
        self._lost_parts.update(fact for fact, applies in parts.items() if applies)

    def _messages(self, prompt: Prompt) -> list[Message]:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        self._lost_fields.update(name for m in messages for name in m if name not in ("role", "content") and m[name])
        if self._recipe.chat.system is not None and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self._recipe.chat.system}, *messages]
        return [{"role": message["role"], "content": text_of(message["content"] or "")} for message in messages]

    def _json(self, task: Task, part: str) -> str:
        def as_text(value: Any) -> str:
            self._lost_types.add(type(value).__name__)
            return str(value)

        fields = {"id": task.id, "prompt": task.roles["prompt"], "row": dict(task.row), "held_out": part == "eval"}
        roles = {role: value for role, value in task.roles.items() if role != "prompt"}
        return json.dumps(fields | {"roles": roles}, default=as_text)

    def _report(self, review: CompatibilityReport) -> None:
        if self._cramped:
            fact = f"needs room for it after each prompt, so the export drops {plural(self._cramped, 'row')}"
            review.change("sampling.max_new_tokens", fact)
        if self._lost_fields:
            review.change("data", f"gets each message's role and text, without {', '.join(sorted(self._lost_fields))}")
        for fact in sorted(self._lost_parts):
            review.change("data", fact)
        kinds = ", ".join(sorted(self._lost_types))
        review.note("data", f"hands values of type {kinds} to the reward as text", kinds)
        fact = "drops long prompts by itself, since the model has no tokenizer here to count them with"
        review.note("data", fact, not self.are_counted)


def _tokenizer(files: ModelFiles, trust_remote_code: bool) -> Any:
    import transformers

    # AutoTokenizer imports torch, and is needed only for a tokenizer that is not in one file.
    is_whole = (files.tokenizer_folder / "tokenizer.json").is_file()
    loader = transformers.PreTrainedTokenizerFast if is_whole else transformers.AutoTokenizer
    try:
        return loader.from_pretrained(files.tokenizer_folder, trust_remote_code=trust_remote_code)
    except Exception as error:
        raise InputError(f"model: the tokenizer of {files.name} cannot be loaded: {first_line(error)[:300]}") from None
