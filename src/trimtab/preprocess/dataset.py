"""The rows that a run trains on and holds out, once those too long for the model are dealt with."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np

from trimtab.core.records import Batch, Group, Sample
from trimtab.data.index import Numbered, Tasks
from trimtab.data.splits import SHARES_HELD_OUT_INPUT, Selection, row_at, split_rows
from trimtab.preprocess.length_limits import FittedRows, ImageStats
from trimtab.preprocess.row_tokens import Encoder
from trimtab.preprocess.scan import RowScan, Size
from trimtab.recipe.algorithm_specs import RowFormat
from trimtab.recipe.data import DataConfig

if TYPE_CHECKING:
    from trimtab.tokenization.chat_tokenizer import ChatTokenizer


@dataclass(frozen=True)
class Example:
    """A row, or a piece of a long document."""

    id: str
    samples: Sequence[Sample]
    """For DPO, chosen and rejected. For SFT one, or several if the chat template rewrites earlier turns."""


class Examples:
    """Some of the rows, each tokenized when it is asked for."""

    def __init__(self, fitted: FittedRows, rows: Numbered[int]) -> None:
        self._fitted, self._rows = fitted, rows
        counts = (fitted.pieces.count(rows[place]) for place in range(len(rows)))
        self._ends = np.fromiter(counts, np.int64, len(rows)).cumsum() if fitted.pieces.any_split else None

    def __len__(self) -> int:
        return len(self._rows) if self._ends is None else int(self._ends[-1])

    def __getitem__(self, number: int) -> Example:
        return self._example(number, pixels=True)

    def without_pixels(self, number: int) -> Example:
        """Its tokens, without the work of decoding its pictures."""
        return self._example(number, pixels=False)

    def _example(self, number: int, *, pixels: bool) -> Example:
        if not 0 <= number < len(self):
            raise IndexError(number)
        place = number if self._ends is None else int(self._ends.searchsorted(number, side="right"))
        row = self._rows[place]
        item, count = self._fitted.index[row], self._fitted.pieces.count(row)
        if self._ends is None or count == 1:
            return Example(item.id, tuple(self._fitted.samples(item, pixels=pixels)))
        piece = number - int(self._ends[place]) + count
        return Example(f"{item.id}#{piece + 1}", (self._fitted.pieces.sample(row, piece),))


class ExampleBatches:
    def __init__(self, examples: Numbered[Example], rows_per_step: int, seed: int) -> None:
        self._examples, self._rows_per_step, self._seed = examples, rows_per_step, seed

    def next_batch(self, step: int) -> Batch:
        cursors = range((step - 1) * self._rows_per_step, step * self._rows_per_step)
        examples = [self._examples[row_at(cursor, len(self._examples), self._seed)] for cursor in cursors]
        masks = [sample.loss_mask for example in examples for sample in example.samples]
        metrics = {"tokens": sum(map(len, masks)), "trained_tokens": sum(int(mask.sum()) for mask in masks)}
        return Batch([Group(episodes=(), samples=example.samples) for example in examples], metrics)

    def save(self, folder: Path) -> None:
        """The step's number is the whole cursor, and the checkpoint has it."""

    def load(self, folder: Path) -> None:
        """See `save`."""


RowsT = TypeVar("RowsT", bound=Numbered[Any])


@dataclass(frozen=True)
class SplitDataset(Generic[RowsT]):
    """A run's training rows and held-out rows, with what was learned about them on the way."""

    train: RowsT
    held_out: RowsT | None
    held_out_is_trained_on: bool
    """Whether some held-out row's input is also trained on, so that a score says nothing about unseen rows."""
    held_out_inputs: Sequence[int]
    """A hash of each held-out row's input. Rows that share one are not independent evidence."""
    split_warning: str | None
    fingerprints: dict[str, str]
    dropped: dict[str, Counter[str]]
    lengths: list[Size]
    """In tokens, of the first rows and of the longest. For SFT and DPO, the last is an upper bound for all rows."""
    image_stats: ImageStats
    unused_columns: Sequence[str]
    """The columns that were taken for metadata. They reach neither the model nor a reward."""

    def counts(self) -> dict[str, int]:
        dropped = sum(reasons.total() for reasons in self.dropped.values())
        return {"train": len(self.train), "eval": len(self.held_out or ()), "dropped": dropped}


class PromptDataset(SplitDataset[Tasks]):
    """The rows of a job that samples its answers."""

    @property
    def prompt_lengths(self) -> list[int]:
        return [prompt for prompt, _ in self.lengths]


class ExampleDataset(SplitDataset[Examples]):
    """The rows of SFT or DPO."""


def build_dataset(
    scans: Sequence[RowScan], data: DataConfig, tokenizer: "ChatTokenizer", context: int | None
) -> PromptDataset | ExampleDataset:
    """Fit the surveyed rows to the model, and divide them into training rows and held-out rows."""
    encoder, image_stats = Encoder(tokenizer, data), ImageStats(tokenizer)
    fitted = {scan.key: FittedRows(scan, data, encoder, context, image_stats) for scan in scans}
    train, named_eval = fitted["data.train"], fitted.get("data.eval")
    split = split_rows(data, train.index.input_hashes, named_eval.index.input_hashes if named_eval else None)
    dropped = {key: rows.index.dropped.copy() for key, rows in fitted.items()}
    if split.left_out:
        dropped["data.train"][SHARES_HELD_OUT_INPUT] = split.left_out

    def select(rows: FittedRows, numbers: Numbered[int]) -> Any:
        return Selection(rows.index, numbers) if scans[0].row_format == RowFormat.PROMPTS else Examples(rows, numbers)

    return (PromptDataset if scans[0].row_format == RowFormat.PROMPTS else ExampleDataset)(
        train=select(train, split.train),
        held_out=None if split.held_out is None else select(named_eval or train, split.held_out),
        held_out_is_trained_on=split.held_out_is_trained_on,
        held_out_inputs=split.held_out_inputs,
        split_warning=split.warning,
        fingerprints={key: rows.index.fingerprint for key, rows in fitted.items()},
        dropped={key: reasons for key, reasons in dropped.items() if reasons},
        lengths=[length for rows in fitted.values() for length in rows.lengths],
        image_stats=image_stats,
        unused_columns=list(scans[0].reader.unused_columns),
    )
