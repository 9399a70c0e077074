"""The examples that SFT and DPO train on and hold out, and batches of them. Importing this needs no torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trimtab.core.records import Batch, Group, Sample
from trimtab.data.index import Numbered
from trimtab.data.order import row_at
from trimtab.preprocess.length_limits import FittedRows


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

    def outline(self, number: int) -> Example:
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
