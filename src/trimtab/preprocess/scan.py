"""The first pass over the rows of any job. It needs no tokenizer, and so reports a bad row at once."""

import heapq
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from trimtab.core.errors import InputError
from trimtab.core.records import Message, Task
from trimtab.data.columns import other_algorithm
from trimtab.data.errors import RowError
from trimtab.data.index import RowIndex
from trimtab.data.messages import hollow, images_in
from trimtab.data.parsed_rows import ChatRow, Conversation, Document, ParsedRow, conversations_of
from trimtab.data.rows import RowReader
from trimtab.recipe.algorithm_specs import RowFormat
from trimtab.recipe.data import CONTEXT_ROLES, DEFAULT_CHUNK_TOKENS, DataConfig, SourceConfig
from trimtab.rewards.scorer import Scorer

_SAMPLE_ROWS = {RowFormat.PROMPTS: 2000, RowFormat.EXAMPLES: 256, RowFormat.PAIRS: 256}
_SAMPLE_BYTES = {RowFormat.PROMPTS: 4 * 2**20, RowFormat.EXAMPLES: 2**19, RowFormat.PAIRS: 2**19}
_LARGEST_ROWS = {RowFormat.PROMPTS: 32, RowFormat.EXAMPLES: 2000, RowFormat.PAIRS: 2000}
_LARGEST_BYTES = 4 * 2**20
_MOST_SHAPES, _MOST_BYTES_OF_A_SPECIMEN = 256, 2**17
_BYTES_PER_TOKEN = 4
_LEADING_TAG = re.compile(r"\s{0,100}(<[^<>\s]{1,40}>|\[\w{1,40}\])")
_THINK_TAGS = re.compile("(</?think>)")

Size = tuple[int, int]
"""Of a prompt, and of the rest. RL has no rest, SFT counts all as the rest, and DPO the longer answer."""


class Shape(NamedTuple):
    """Rows of one shape get the same wrapping from a chat template. A document has no sides."""

    sides: tuple[tuple[tuple[tuple[str, str], ...], tuple[int, ...], bool], ...] = ()
    """Each conversation's messages as roles with outlines of their texts, its answers, and whether it was text."""
    template_args: tuple[tuple[str, Any], ...] = ()


DOCUMENT = Shape()
_TEXT_PROMPT = Shape((((("user", "x"),), (), True),))
_TEXT_EXCHANGE = ((("user", "x"), ("assistant", "x")), (1,), True)


class RowScan:
    """Indexes the rows, and keeps the first and the largest, from which the others' token counts can be bounded."""

    def __init__(
        self,
        sources: Sequence[SourceConfig],
        data: DataConfig,
        key: str,
        row_format: RowFormat = RowFormat.PROMPTS,
        scorer: Scorer | None = None,
        *,
        needs_prompt: bool = True,
        check: Callable[[Task], None] = lambda task: None,
        default_system: str | None = None,
    ) -> None:
        """Without `needs_prompt`, a user's environment makes the prompt, of whatever columns it likes.

        `check` sees each task, and may raise RowError. `default_system` is `chat.system`.
        """
        if row_format == RowFormat.PROMPTS and needs_prompt:
            _check_roles(data, scorer)
        self.key, self.row_format = key, row_format
        self._sources, self._data, self._scorer, self._check = sources, data, scorer, check
        self.reader = RowReader(
            data,
            row_format,
            needs_prompt=needs_prompt,
            is_for_reward=scorer.accepts_role if scorer else None,
            default_system=default_system,
        )
        self.sample: list[ParsedRow] = []
        """The first rows. Here and in `largest`, pictures are left empty."""
        self.sizes: dict[Shape | None, Size] = {}
        """The most bytes among the rows of each shape. Under None are rows whose wrapping cannot be foreseen."""
        self.other_sizes: dict[Shape | None, Size] = {}
        """The same, without the rows in `largest`."""
        self.specimens: dict[Shape, ParsedRow] = {}
        """One row of each shape, on which the chat template is tried."""
        self.max_images = 0
        self._heap: list[tuple[int, int, Shape | None, Size, ParsedRow]] = []
        self._rows = self._sample_bytes = self._heap_bytes = 0
        self.index: RowIndex[Any] = RowIndex(sources, data, key, self._note, self.reader)
        self.largest = [entry[-1] for entry in sorted(self._heap, reverse=True)]
        self.has_documents = row_format == RowFormat.EXAMPLES and DOCUMENT in self.sizes
        if key == "data.train" and row_format != RowFormat.PROMPTS:
            self._refuse_idle_keys()

    @property
    def byte_sizes(self) -> list[Size]:
        """Of the first rows and the longest. Text that will be split counts as one piece of typical density."""
        found = [(shape_of(item), size_of(item)) for item in self.sample] + list(self.sizes.items())
        piece = _BYTES_PER_TOKEN * (self._data.max_tokens or DEFAULT_CHUNK_TOKENS)
        is_split = self._data.splits_text and self.has_documents
        return [(0, min(size[1], piece)) if is_split and shape == DOCUMENT else size for shape, size in found]

    def read_again(self, inspect: Callable[[ParsedRow], str | None]) -> RowIndex[Any]:
        """Index the rows anew, without those for which `inspect` gives a reason."""
        return RowIndex(self._sources, self._data, self.key, inspect, self.reader, again=True)

    def known_shape(self, item: ParsedRow) -> Shape | None:
        """The row's shape, if the template is tried on a row of that shape."""
        shape = shape_of(item)
        return shape if shape == DOCUMENT or shape in self.specimens else None

    def _note(self, item: ParsedRow) -> None:
        if isinstance(item, Task):
            self._check(item)
            if self._scorer and (problem := self._scorer.check_columns(item)):
                raise RowError(problem + other_algorithm(item.row, RowFormat.PROMPTS))
        shape = shape_of(item)
        if shape is None and (images := images_of(item)):
            self.max_images = max(self.max_images, len(images))
            item = _without_image_bytes(item)
        size = size_of(item)
        if shape is not None and shape not in self.specimens and shape != DOCUMENT:
            if len(self.specimens) < _MOST_SHAPES and sum(size) <= _MOST_BYTES_OF_A_SPECIMEN:
                self.specimens[shape] = _to_keep(item)
            else:
                shape = None
        if len(self.sample) < _SAMPLE_ROWS[self.row_format] and self._sample_bytes < _SAMPLE_BYTES[self.row_format]:
            self.sample.append(_to_keep(item))
            self._sample_bytes += sum(size)
        self.sizes[shape] = larger(self.sizes.get(shape, size), size)
        self._keep_if_large(item, shape, size)

    def _keep_if_large(self, item: ParsedRow, shape: Shape | None, size: Size) -> None:
        self._rows += 1
        if len(self._heap) == _LARGEST_ROWS[self.row_format] and sum(size) < self._heap[0][0]:
            self.other_sizes[shape] = larger(self.other_sizes.get(shape, size), size)
            return
        heapq.heappush(self._heap, (sum(size), self._rows, shape, size, _to_keep(item)))
        self._heap_bytes += sum(size)
        while len(self._heap) > _LARGEST_ROWS[self.row_format] or (
            self._heap_bytes > _LARGEST_BYTES and len(self._heap) > 1
        ):
            total, _, shape, size, _ = heapq.heappop(self._heap)
            self._heap_bytes -= total
            self.other_sizes[shape] = larger(self.other_sizes.get(shape, size), size)

    def _refuse_idle_keys(self) -> None:
        if self._data.overlong == "split" and not self.has_documents:
            raise InputError("data.overlong: only plain text can be split, and data.train has none. Use drop or error.")
        if self._data.train_on in ("assistant", "last") and self.sizes.keys() == {DOCUMENT}:
            raise InputError("data.train_on: data.train is plain text, which has no turns. Remove the key.")


def shape_of(item: ParsedRow) -> Shape | None:
    """None if the row holds pictures, tools, tool calls or other fields, which a template may write at any length."""
    if isinstance(item, Task) and _is_untagged(item.prompt) and not (item.tools or item.template_args):
        return _TEXT_PROMPT
    sides = conversations_of(item)
    if not sides:
        return DOCUMENT
    args = sides[0].template_args
    if args and not all(isinstance(value, str | int | float) for value in args.values()):
        return None
    outlines: list[Any] = []
    for side in sides:
        if side.tools or side.is_raw:
            return None
        if (
            side.was_text
            and side.answers
            and _is_untagged(side.text_prompt)
            and "think>" not in side.messages[1]["content"]
        ):
            outlines.append(_TEXT_EXCHANGE)
            continue
        if not all(map(_is_plain, side.messages)):
            return None
        outlines.append((tuple(map(_outline, side.messages)), side.answers, side.was_text))
    return Shape(tuple(outlines), tuple(args.items()))


def skeleton_of(shape: Shape, row_format: RowFormat) -> ParsedRow:
    """Return the smallest row of a shape. Its tokens bound those that the template adds to any other."""
    args = dict(shape.template_args)
    sides = [
        Conversation([{"role": role, "content": text} for role, text in messages], answers, was_text, None, args)
        for messages, answers, was_text in shape.sides
    ]
    if row_format != RowFormat.PROMPTS:
        return ChatRow("", tuple(sides)) if sides else Document("", "x")
    prompt = sides[0].messages[0]["content"] if sides and sides[0].was_text else sides[0].messages if sides else ""
    return Task("", prompt, {}, {}, None, args)


def size_of(item: ParsedRow) -> Size:
    """In bytes. No tokenizer makes more tokens of a text than that."""
    if isinstance(item, Document):
        return 0, _utf8_length(item.text)
    if isinstance(item, Task):
        size = _utf8_length(item.prompt) if isinstance(item.prompt, str) else _bytes(item.prompt)
        return size + (len(repr(item.tools)) if item.tools else 0), 0
    if len(item.sides) == 1:
        return 0, _bytes(item.sides[0].messages)
    fork = min(side.answers[0] for side in item.sides)
    return _bytes(item.sides[0].messages[:fork]), max(_bytes(side.messages[fork:]) for side in item.sides)


def images_of(item: ParsedRow) -> list[bytes]:
    """Of a pair, those of the side with more."""
    return max((images_in(side.messages) for side in conversations_of(item)), key=len, default=[])


def larger(one: Size, other: Size) -> Size:
    return one if one[0] >= other[0] and one[1] >= other[1] else (max(one[0], other[0]), max(one[1], other[1]))


def _check_roles(data: DataConfig, scorer: Scorer | None) -> None:
    for role in data.columns:
        if role not in ("prompt", "messages", "id", *CONTEXT_ROLES) and not (scorer and scorer.accepts_role(role)):
            raise InputError(
                f"data.columns.{role}: a role is prompt, messages, id, {', '.join(CONTEXT_ROLES)}, or a parameter of a "
                f"reward, and no reward takes {role}. Remove it, or correct its name."
            )


def _to_keep(item: ParsedRow) -> ParsedRow:
    """A task's other columns may be large, and only its prompt is measured."""
    if not isinstance(item, Task):
        return item
    own_text = {"prompt": text} if isinstance(text := item.roles.get("prompt"), str) else {}
    return Task(item.id, item.prompt, {}, own_text, item.tools, item.template_args)


def _without_image_bytes(item: ParsedRow) -> ParsedRow:
    if isinstance(item, ChatRow):
        return replace(item, sides=tuple(replace(side, messages=hollow(side.messages)) for side in item.sides))
    return replace(item, prompt=hollow(item.prompt)) if isinstance(item, Task) else item


def _is_untagged(prompt: Any) -> bool:
    """A quick test that passes most text prompts, and none with a leading tag."""
    return isinstance(prompt, str) and prompt[:1].isalnum()


def _outline(message: Message) -> tuple[str, str]:
    """A message's role, and what in its text may change how it is wrapped: `<think>` tags, or a leading tag."""
    role, text = message["role"], message["content"]
    if role == "assistant" and "think>" in text:
        pieces = enumerate(_THINK_TAGS.split(text))
        return role, "".join(piece if number % 2 else "x" * bool(piece.strip()) for number, piece in pieces)
    if not text or text.isspace():
        return role, ""
    tag = _LEADING_TAG.match(text) if role == "user" else None
    return role, f"{tag[1]}x" if tag else "x"


def _bytes(messages: Sequence[Message]) -> int:
    total = 0
    for message in messages:
        total += _utf8_length(message["content"] if _is_plain(message) else repr(hollow([message])))
    return total


def _utf8_length(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="replace"))


def _is_plain(message: Message) -> bool:
    has_two_keys = len(message) == 2 + ("weight" in message)
    return has_two_keys and isinstance(message["content"], str) and message["role"] != "tool"
