"""The datasets that a run trains and evaluates on, and the batches of SFT and DPO. Importing this needs no torch."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np

from trimtab.core.errors import InputError
from trimtab.core.records import Batch, Group, Metrics, Sample, Task
from trimtab.data.index import Indexable, RowIndex, Tasks
from trimtab.data.input_hashes import InputHashes
from trimtab.data.mixture import DataMixture, RowOrder
from trimtab.data.parsed_rows import ParsedRow
from trimtab.data.splits import SHARES_HELD_OUT_INPUT, Selection, source_label, split_rows
from trimtab.preprocess.length_limits import FittedRows, ImageStats
from trimtab.preprocess.row_shapes import RowSize, max_size
from trimtab.preprocess.row_tokens import RowTokenizer
from trimtab.preprocess.scan import RowScan
from trimtab.preprocess.scored_rows import ScoredRow
from trimtab.recipe.algorithm_specs import RowFormat
from trimtab.recipe.data import DataConfig, SourceConfig

if TYPE_CHECKING:
    from trimtab.tokenization.chat_tokenizer import ChatTokenizer

RowsT = TypeVar("RowsT", bound=Indexable[Any])


@dataclass(frozen=True)
class Example:
    """One training example of SFT or DPO, which is a tokenized row or a chunk of a long document."""

    id: str
    samples: Sequence[Sample]
    """For DPO, chosen and rejected. For SFT one, or several if the chat template rewrites earlier turns."""


class Examples:
    """The examples of the rows with these numbers, each tokenized when it is asked for."""

    def __init__(self, rows: FittedRows, row_numbers: Indexable[int]) -> None:
        self._rows, self._row_numbers = rows, row_numbers
        counts = (rows.chunks.count(row_numbers[position]) for position in range(len(row_numbers)))
        self._chunk_ends = np.fromiter(counts, np.int64, len(row_numbers)).cumsum() if rows.chunks.any_split else None
        """The number of examples up to the end of each row, or None if each row is one example."""

    def __len__(self) -> int:
        return len(self._row_numbers) if self._chunk_ends is None else int(self._chunk_ends[-1])

    def __getitem__(self, number: int) -> Example:
        return self._example(number, pixels=True)

    def without_pixels(self, number: int) -> Example:
        """Return an example with its tokens only, which saves the work of decoding its images."""
        return self._example(number, pixels=False)

    def count_in_first(self, rows: int) -> int:
        """Return the number of examples that the first `rows` rows make."""
        return rows if self._chunk_ends is None or not rows else int(self._chunk_ends[rows - 1])

    def task(self, number: int) -> Task:
        """Return the task of writing the answer of an example that is among `with_tasks`."""
        row = self._rows.index[self._row_numbers[self._position(number)]]
        assert isinstance(row, ScoredRow)
        return row.task

    def with_tasks(self, limit: int | None) -> list[int]:
        """Return the examples among the first `limit` that a reward scores. A source may have no reward."""
        numbers = range(len(self))[:limit]
        return [n for n in numbers if isinstance(self._rows.index[self._row_numbers[self._position(n)]], ScoredRow)]

    def _position(self, number: int) -> int:
        return number if self._chunk_ends is None else int(self._chunk_ends.searchsorted(number, side="right"))

    def _example(self, number: int, *, pixels: bool) -> Example:
        if not 0 <= number < len(self):
            raise IndexError(number)
        position = self._position(number)
        row_number = self._row_numbers[position]
        row, chunks = self._rows.index[row_number], self._rows.chunks.count(row_number)
        if self._chunk_ends is None or chunks == 1:
            return Example(row.id, tuple(self._rows.samples(row, pixels=pixels)))
        chunk = number - int(self._chunk_ends[position]) + chunks
        return Example(f"{row.id}#{chunk + 1}", (self._rows.chunks.sample(row_number, chunk),))


@dataclass(frozen=True)
class ExampleTasks:
    """A view of examples as the tasks of writing their answers."""

    examples: Examples

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, number: int) -> Task:
        return self.examples.task(number)


class ExampleBatches:
    """The `BatchSource` of SFT and DPO. Each step takes the next examples in the mixture's order."""

    def __init__(
        self, examples: Indexable[Example], rows_per_step: int, seed: int, mixture: DataMixture | None = None
    ) -> None:
        self._examples, self._rows_per_step = examples, rows_per_step
        self._mixture = mixture or DataMixture([len(examples)])
        self._order = RowOrder(self._mixture, rows_per_step, seed)

    def next_batch(self, step: int) -> Batch:
        numbers = self._order.rows((step - 1) * self._rows_per_step)
        examples = [self._examples[number] for number in numbers]
        sources = [self._mixture.names[self._mixture.source_of(number)] for number in numbers]
        masks = [sample.loss_mask for example in examples for sample in example.samples]
        metrics: Metrics = {"tokens": sum(map(len, masks)), "trained_tokens": sum(int(mask.sum()) for mask in masks)}
        metrics |= {f"source/{name}/rows": sources.count(name) for name in self._mixture.names if name}
        groups = [Group((), example.samples, source) for example, source in zip(examples, sources, strict=True)]
        return Batch(groups, metrics)

    def save(self, folder: Path) -> None:
        """There is nothing to save, because the step's number determines the batch."""

    def load(self, folder: Path) -> None:
        """See `save`."""


@dataclass(frozen=True)
class SplitDataset(Generic[RowsT]):
    """A run's training rows and held-out rows, with their statistics."""

    train: RowsT
    mixture: DataMixture
    held_out: RowsT | None
    held_out_sources: Sequence[str | None]
    """The name of the source of each entry in `held_out`."""
    held_out_is_trained_on: bool
    """Whether some held-out row's input is also trained on, so that a score says nothing about unseen rows."""
    held_out_inputs: Sequence[int]
    """A hash of each held-out row's input. Rows that share one are not independent evidence."""
    held_out_rows: Indexable[ParsedRow]
    """The held-out rows before they are tokenized, and before any is split into chunks."""
    held_out_row_sources: Sequence[str | None]
    """The same for each of `held_out_rows`."""
    training_hashes: Callable[[], InputHashes]
    """Returns the hashes of the inputs of the rows in `train`."""
    split_warning: str | None
    fingerprints: dict[str, str]
    """By recipe key, a hash of the rows' content."""
    dropped: dict[str, Counter[str]]
    """By recipe key, how many rows were dropped for each reason."""
    lengths: list[RowSize]
    """The tokens of some rows and of the longest. For SFT and DPO, the last is an upper bound for all rows."""
    image_stats: ImageStats
    unused_columns: Sequence[str]
    """The columns that were treated as metadata. They reach neither the model nor a reward."""

    def counts(self) -> dict[str, int]:
        dropped = sum(reasons.total() for reasons in self.dropped.values())
        return {"train": len(self.train), "eval": len(self.held_out or ()), "dropped": dropped}


class PromptDataset(SplitDataset[Tasks]):
    """The dataset of an algorithm that samples its completions."""

    @property
    def prompt_lengths(self) -> list[int]:
        return [prompt for prompt, _ in self.lengths]


class ExampleDataset(SplitDataset[Examples]):
    """The dataset of SFT or DPO."""


def build_dataset(
    scans: Sequence[RowScan], data: DataConfig, tokenizer: "ChatTokenizer", context: int | None
) -> PromptDataset | ExampleDataset:
    """Fit the scanned rows to the limits on tokens, and divide them into training rows and held-out rows.

    A job that only scores may have no scan of `data.train`. Its held-out rows then stand in for the training rows.
    """
    row_tokenizer, image_stats = RowTokenizer(tokenizer, data), ImageStats(tokenizer)
    fitted = {scan.key: FittedRows(scan, data, row_tokenizer, context, image_stats) for scan in scans}
    train_rows, eval_rows = fitted[scans[0].key], fitted.get("data.eval")
    eval_sources = data.sources.get("data.eval", ())
    has_mixed_eval = data.has_mixed_eval
    is_mixture = data.is_mixture and train_rows is not eval_rows
    if train_rows is eval_rows:  # They may be a share that has been split off already.
        data = data.model_copy(update={"eval": None})
    split = split_rows(
        data,
        train_rows.index.input_hashes,
        eval_rows.index.input_hashes if eval_rows else None,
        train_ends=train_rows.index.source_ends if is_mixture else (),
        eval_ends=eval_rows.index.source_ends if eval_rows and has_mixed_eval else (),
    )
    dropped = {key: rows.index.dropped.copy() for key, rows in fitted.items()}
    if split.left_out:
        dropped["data.train"][SHARES_HELD_OUT_INPUT] = split.left_out
    is_rl = scans[0].row_format == RowFormat.PROMPTS

    def select(rows: FittedRows, numbers: Indexable[int]) -> Any:
        return Selection(rows.index, numbers) if is_rl else Examples(rows, numbers)

    train, is_shuffled = select(train_rows, split.train), data.order == "shuffle"
    mixture = DataMixture([len(train)], [data.train[0].name], is_shuffled=is_shuffled)
    if is_mixture:
        ends = _training_ends(data, train_rows.index, split.train)
        ends = ends if is_rl else [train.count_in_first(end) for end in ends]
        mixture = DataMixture(ends, [source.name for source in data.train], data.weights, is_shuffled)
    if eval_rows and has_mixed_eval:
        _refuse_empty_sources(eval_rows.index.source_ends, eval_sources, "data.eval", "has no usable row.")
    scored_rows, scored = eval_rows or train_rows, split.held_out or ()
    numbers = [scored[position] for position in range(len(scored))]
    names = {number: scored_rows.index.source_name(number) for number in numbers}

    return (PromptDataset if is_rl else ExampleDataset)(
        train=train,
        mixture=mixture,
        held_out=None if split.held_out is None else select(scored_rows, split.held_out),
        held_out_sources=[names[number] for number in numbers for _ in range(scored_rows.chunks.count(number))],
        held_out_is_trained_on=split.held_out_is_trained_on and train_rows is not eval_rows,
        held_out_inputs=split.held_out_inputs,
        held_out_rows=Selection(scored_rows.index, numbers),
        held_out_row_sources=[names[number] for number in numbers],
        training_hashes=lambda: train_rows.index.input_hashes.select([split.train[n] for n in range(len(split.train))]),
        split_warning=split.warning,
        fingerprints={key: rows.index.fingerprint for key, rows in fitted.items()},
        dropped={key: reasons for key, reasons in dropped.items() if reasons},
        lengths=_lengths(list(fitted.values()), is_mixture=is_mixture),
        image_stats=image_stats,
        unused_columns=list(scans[0].parser.unused_columns),
    )


def _training_ends(data: DataConfig, index: RowIndex[Any], train: Indexable[int]) -> list[int]:
    """Return the number of training rows up to the end of each source. `train` is in ascending order."""
    _refuse_empty_sources(index.source_ends, data.train, "data.train", "has no usable row.")
    ends = [bisect_left(train, end) for end in index.source_ends]
    problem = "has no row left to train on, because each has the same input as a held-out row."
    _refuse_empty_sources(ends, data.train, "data.train", problem)
    return ends


def _refuse_empty_sources(ends: Sequence[int], sources: Sequence[SourceConfig], key: str, problem: str) -> None:
    for number, rows in enumerate(DataMixture(ends).sources):
        if not rows:
            raise InputError(
                f"{source_label(sources, number, key)} {problem}", key=key, remedy="Add rows, or remove it."
            )


def _lengths(parts: Sequence[FittedRows], *, is_mixture: bool) -> list[RowSize]:
    """The lengths of a mixture stay in its proportions, so only the longest of any other rows joins them."""
    if is_mixture:
        return [*parts[0].lengths, *(reduce(max_size, rows.lengths) for rows in parts[1:])]
    return [length for rows in parts for length in rows.lengths]
