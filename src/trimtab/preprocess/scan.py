"""The first pass over a job's rows. It needs no tokenizer, so a bad row is reported at once.

Tokenizing every row of a large file would be slow. So the scan records each row's shape and its size in bytes, which
bound its tokens.
"""

import heapq
import logging
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, Self

from trimtab.core.errors import InputError
from trimtab.core.records import Task
from trimtab.data.columns import suggest_algorithm
from trimtab.data.errors import RowError
from trimtab.data.index import RowIndex
from trimtab.data.messages import strip_image_bytes
from trimtab.data.mixture import spread_over_sources
from trimtab.data.parsed_rows import ChatRow, ParsedRow
from trimtab.data.rows import RowParser
from trimtab.data.trained_columns import TrainedColumns
from trimtab.preprocess.chosen_rows import ChosenRowIndex, ChosenRows
from trimtab.preprocess.row_shapes import DOCUMENT_SHAPE, RowShape, RowSize, byte_size, images_of, max_size, shape_of
from trimtab.preprocess.scored_rows import ScoredRow, ScoredRowParser
from trimtab.recipe.algorithm_specs import RowFormat
from trimtab.recipe.data import CONTEXT_ROLES, DEFAULT_CHUNK_TOKENS, DataConfig, SourceConfig
from trimtab.rewards.scorer import Scorer

log = logging.getLogger(__name__)

_FIRST_ROWS = {RowFormat.PROMPTS: 2000, RowFormat.EXAMPLES: 256, RowFormat.PAIRS: 256}
_FIRST_ROWS_BYTES = {RowFormat.PROMPTS: 4 * 2**20, RowFormat.EXAMPLES: 2**19, RowFormat.PAIRS: 2**19}
_LARGEST_ROWS = {RowFormat.PROMPTS: 32, RowFormat.EXAMPLES: 2000, RowFormat.PAIRS: 2000}
_LARGEST_ROWS_BYTES = 4 * 2**20
_TYPICAL_ROWS = 256
_MAX_SHAPES = 256
_MAX_SHAPE_EXAMPLE_BYTES = 2**17
_TYPICAL_BYTES_PER_TOKEN = 4
_PROMPT_ROLES = ("prompt", "messages", "id", *CONTEXT_ROLES)


class RowScan:
    """An index of the rows under one recipe key, with what is needed to bound their lengths in tokens.

    Without `needs_prompt`, a user's environment makes the prompt, from any columns. `check` sees each task, and may
    raise `RowError`. `default_system` is `chat.system`. SFT and DPO give a `scorer` only if they have a reward.
    """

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
        trained: TrainedColumns | None = None,
    ) -> None:
        own_columns = {f"{key}.{n}.columns": data.for_source(s) for n, s in enumerate(sources) if s.columns}
        by_columns_key = {"data.columns": data} | own_columns
        if row_format == RowFormat.PROMPTS and needs_prompt:
            for columns_key, settings in by_columns_key.items():
                _check_configured_roles(settings, scorer, columns_key)
        self.key, self.row_format = key, row_format
        self._sources, self._data, self._scorer, self._check = sources, data, scorer, check
        is_scored_example = scorer is not None and row_format != RowFormat.PROMPTS
        if scorer and is_scored_example:
            for columns_key, settings in by_columns_key.items():
                _check_reward_roles(settings.reward_columns(row_format), row_format, scorer, columns_key)

        def make_parser(source: SourceConfig, reward_key: str) -> RowParser:
            shared: dict[str, Any] = {"default_system": default_system, "trained": trained}
            shared |= {"source": source.name, "reward_key": reward_key}
            own_data = _without_roles_of_other_rewards(data, row_format, scorer, reward_key) if scorer else data
            own_data = own_data.for_source(source)
            is_for_reward = partial(scorer.accepts_role, reward_key=reward_key) if scorer else None
            if is_for_reward and is_scored_example:
                may_be_held_out = key == "data.eval" or isinstance(data.eval, float)
                shared["may_be_held_out"] = may_be_held_out and bool(scorer and scorer.has_rewards(reward_key))
                shared["skips_text"] = len(sources) > 1 and not source.reward  # The reward may be meant for the others.
                return ScoredRowParser(own_data, row_format, reward_takes=is_for_reward, **shared)
            return RowParser(own_data, row_format, needs_prompt=needs_prompt, is_for_reward=is_for_reward, **shared)

        reward_keys = data.reward_keys(key) if data.own_rewards else ["reward"] * len(sources)
        self._parsers = list(map(make_parser, sources, reward_keys))
        self.parser = self._parsers[0]
        """Its `unused_columns` and `column_roles` cover all of the sources."""
        for parser in self._parsers:
            parser.unused_columns, parser.column_roles = self.parser.unused_columns, self.parser.column_roles
        self._chosen: ChosenRows | None = None
        self._read()
        if warning := self.index.describe_error_texts():
            log.warning("%s", warning)
        if key == "data.train" and row_format != RowFormat.PROMPTS:
            self._check_keys_have_effect()

    def of_held_out(self, chosen: ChosenRows) -> Self:
        """Return the scan of some of these rows, as if `data.eval` had named only them."""
        scan = copy(self)
        scan.key, scan._chosen = "data.eval", chosen
        scan._read()
        return scan

    def _read(self) -> None:
        self.first_rows: list[ParsedRow] = []
        """Here and in the other rows that the scan keeps, images have no bytes."""
        self.max_sizes: dict[RowShape | None, RowSize] = {}
        """The most bytes among the rows of each shape. The key None is for rows that have no known shape."""
        self.max_sizes_of_rest: dict[RowShape | None, RowSize] = {}
        """The same, without `largest_rows`."""
        self.shape_examples: dict[RowShape, ParsedRow] = {}
        """One row of each shape, on which the chat template is tried."""
        self.max_images = 0
        self._heap: list[tuple[int, int, RowShape | None, RowSize, ParsedRow]] = []
        self._count = self._first_rows_bytes = self._heap_bytes = 0
        self.index: RowIndex[Any] = self._open_index(self._record, verify_images=True)
        self.largest_rows = [entry[-1] for entry in sorted(self._heap, reverse=True)]
        self.has_documents = self.row_format == RowFormat.EXAMPLES and DOCUMENT_SHAPE in self.max_sizes

    @property
    def byte_sizes(self) -> list[RowSize]:
        """The sizes of some rows and of the largest. A document that will be split counts as one typical chunk."""
        rows = self.typical_rows(self.index) or self.first_rows
        sizes = [(shape_of(row), byte_size(row)) for row in rows] + list(self.max_sizes.items())
        chunk = _TYPICAL_BYTES_PER_TOKEN * (self._data.max_tokens or DEFAULT_CHUNK_TOKENS)
        is_split = self._data.splits_text and self.has_documents
        return [(0, min(size[1], chunk)) if is_split and shape == DOCUMENT_SHAPE else size for shape, size in sizes]

    def typical_rows(self, index: RowIndex[Any]) -> list[ParsedRow]:
        """Return rows from all over a curriculum, or a mixture in its proportions. Other data gives none."""
        if self.key != "data.train" or not (self._data.is_mixture or self._data.order == "file"):
            return []
        return [index[number] for number in spread_over_sources(index.source_ends, self._data.weights, _TYPICAL_ROWS)]

    def read_again(self, inspect: Callable[[ParsedRow], str | None]) -> RowIndex[Any]:
        """Index the rows again, without those for which `inspect` returns a reason to drop them."""
        return self._open_index(inspect, verify_images=False)

    def known_shape(self, row: ParsedRow) -> RowShape | None:
        """Return the row's shape, or None if the scan has kept no row of that shape to try the template on."""
        shape = shape_of(row)
        return shape if shape == DOCUMENT_SHAPE or shape in self.shape_examples else None

    def _open_index(self, inspect: Callable[[ParsedRow], str | None], *, verify_images: bool) -> RowIndex[Any]:
        def drop_reason(row: ParsedRow) -> str | None:
            task = row.task if isinstance(row, ScoredRow) else row
            return (self._scorer.drop_reason(task) if self._scorer and isinstance(task, Task) else None) or inspect(row)

        if self._chosen:
            return ChosenRowIndex(self._chosen, self.key, drop_reason, self.parser)
        return RowIndex(self._sources, self._data, self.key, drop_reason, self._parsers, verify_images=verify_images)

    def _record(self, row: ParsedRow) -> None:
        if isinstance(row, Task):
            self._check(row)
            if self._scorer and (problem := self._scorer.check_columns(row)):
                raise RowError(problem, remedy=suggest_algorithm(row.row, RowFormat.PROMPTS) or None)
        elif isinstance(row, ScoredRow):
            if self._scorer and (problem := self._scorer.check_columns(row.task)):
                raise RowError(problem)
            row = ChatRow(row.id, row.conversations)  # The task has the row's other columns, which may be large.
        shape = shape_of(row)
        if shape is None and (images := images_of(row)):
            self.max_images = max(self.max_images, len(images))
            row = _without_image_bytes(row)
        size = byte_size(row)
        if shape is not None and shape not in self.shape_examples and shape != DOCUMENT_SHAPE:
            if len(self.shape_examples) < _MAX_SHAPES and sum(size) <= _MAX_SHAPE_EXAMPLE_BYTES:
                self.shape_examples[shape] = _without_other_columns(row)
            else:
                shape = None
        has_room = len(self.first_rows) < _FIRST_ROWS[self.row_format]
        if has_room and self._first_rows_bytes < _FIRST_ROWS_BYTES[self.row_format]:
            self.first_rows.append(_without_other_columns(row))
            self._first_rows_bytes += sum(size)
        self.max_sizes[shape] = max_size(self.max_sizes.get(shape, size), size)
        self._keep_if_large(row, shape, size)

    def _keep_if_large(self, row: ParsedRow, shape: RowShape | None, size: RowSize) -> None:
        heap, capacity, rest = self._heap, _LARGEST_ROWS[self.row_format], self.max_sizes_of_rest
        self._count += 1
        if len(heap) == capacity and sum(size) < heap[0][0]:
            rest[shape] = max_size(rest.get(shape, size), size)
            return
        heapq.heappush(heap, (sum(size), self._count, shape, size, _without_other_columns(row)))
        self._heap_bytes += sum(size)
        while len(heap) > capacity or (self._heap_bytes > _LARGEST_ROWS_BYTES and len(heap) > 1):
            total, _, shape, size, _ = heapq.heappop(heap)
            self._heap_bytes -= total
            rest[shape] = max_size(rest.get(shape, size), size)

    def _check_keys_have_effect(self) -> None:
        if self._data.overlong == "split" and not self.has_documents:
            problem = "only plain text can be split, and data.train has none."
            raise InputError(problem, key="data.overlong", remedy="Use drop or error.")
        if self._data.train_on in ("assistant", "last") and self.max_sizes.keys() == {DOCUMENT_SHAPE}:
            problem = "data.train is plain text, which has no turns."
            raise InputError(problem, key="data.train_on", remedy="Remove the key.")


def _without_roles_of_other_rewards(data: DataConfig, rows: RowFormat, scorer: Scorer, reward_key: str) -> DataConfig:
    """Leave out the entries of `data.columns` that only the rewards of other sources take."""
    if not data.own_rewards:
        return data
    for_rewards = data.columns.keys() - {*_PROMPT_ROLES} if rows == RowFormat.PROMPTS else data.reward_columns(rows)
    unused = {role for role in for_rewards if scorer.accepts_role(role) and not scorer.accepts_role(role, reward_key)}
    return data.model_copy(update={"columns": {role: c for role, c in data.columns.items() if role not in unused}})


def _check_configured_roles(data: DataConfig, scorer: Scorer | None, key: str) -> None:
    roles = _PROMPT_ROLES
    for role in data.columns:
        if role not in roles and not (scorer and scorer.accepts_role(role)):
            problem = f"a role is {', '.join(roles)}, or a parameter of a reward, and no reward takes {role}."
            raise InputError(problem, key=f"{key}.{role}", remedy="Remove it, or correct its name.")


def _check_reward_roles(roles: Iterable[str], row_format: RowFormat, scorer: Scorer, key: str) -> None:
    for role in roles:
        if not scorer.accepts_role(role):
            problem = f"{row_format} has no such role, and no reward takes {role}."
            raise InputError(problem, key=f"{key}.{role}", remedy="Remove it, or correct its name.")


def _without_other_columns(row: ParsedRow) -> ParsedRow:
    """Keep only what is needed to measure a task's prompt, since its other columns may be large."""
    if not isinstance(row, Task):
        return row
    roles = {"prompt": text} if isinstance(text := row.roles.get("prompt"), str) else {}
    return Task(row.id, row.prompt, {}, roles, row.tools, row.template_args)


def _without_image_bytes(row: ParsedRow) -> ParsedRow:
    if isinstance(row, ChatRow):
        chats = (replace(chat, messages=strip_image_bytes(chat.messages)) for chat in row.conversations)
        return ChatRow(row.id, tuple(chats))
    return replace(row, prompt=strip_image_bytes(row.prompt)) if isinstance(row, Task) else row
