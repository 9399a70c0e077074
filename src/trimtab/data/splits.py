"""Which rows are trained on and which are held out. No held-out row's input is among the training rows."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from trimtab.core.errors import InputError
from trimtab.core.text import plural
from trimtab.data.order import shuffled
from trimtab.recipe.data_keys import Data, HoldOut

if TYPE_CHECKING:
    from trimtab.data.index import Numbered

T = TypeVar("T")
Hashes = NDArray[np.int64]

LEFT_OUT = "having the same input as a held-out row"
_SHUFFLE_KEY = "held out"


@dataclass
class InputHashes:
    """For each row, a hash of the model's input before the row's first answer, and one before its last."""

    first: "array[int]" = field(default_factory=lambda: array("q"))
    last: "array[int]" = field(default_factory=lambda: array("q"))

    def append(self, first: int, last: int) -> None:
        self.first.append(first)
        self.last.append(last)

    def select(self, numbers: Sequence[int]) -> "InputHashes":
        """Return the hashes of these rows only."""
        return InputHashes(array("q", (self.first[n] for n in numbers)), array("q", (self.last[n] for n in numbers)))


@dataclass(frozen=True)
class Selection(Generic[T]):
    """Some of the rows, in the order of `numbers`."""

    rows: "Numbered[T]"
    numbers: "Numbered[int]"

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, number: int) -> T:
        return self.rows[int(self.numbers[number])]


@dataclass(frozen=True)
class Split:
    """Row numbers. Those that are held out refer to `data.eval` if it names rows, and otherwise to `data.train`."""

    train: "Numbered[int]"
    held_out: "Numbered[int] | None"
    left_out: int = 0
    """How many rows of `data.train` are not trained on because a held-out row has their input."""
    held_out_is_trained_on: bool = False


def split_rows(data: Data, train: InputHashes, named_eval: InputHashes | None) -> Split:
    """Divide the rows. `named_eval` is given if `data.eval` names rows of its own."""
    count = len(train.first)
    if named_eval is None and not isinstance(data.eval, float):
        return Split(range(count), None)
    greeting = _common_opening(train)
    inputs = _inputs(train, greeting)
    if named_eval is not None:
        split = Split(range(count), range(len(named_eval.first)))
        is_shared = np.isin(inputs, _inputs(named_eval, greeting))
        is_kept = ~is_shared
    else:
        assert isinstance(data.eval, float)
        kept, held = hold_out(count, data.eval, data.hold_out)
        split = Split(kept, held)
        distinct = len(np.unique(inputs))
        if distinct == count:
            return split
        if data.hold_out == "by_input" and distinct > 1:
            return _split_by_input(inputs, len(held))
        is_held = np.zeros(count, dtype=np.bool_)
        is_held[[held[place] for place in range(len(held))]] = True
        is_shared = np.isin(inputs, inputs[is_held]) & ~is_held
        is_kept = ~(is_shared | is_held)
    if not is_shared.any():
        return split
    if data.reader_version == 1 or not is_kept.any():  # A stored run keeps its rows, and any run needs some.
        return Split(split.train, split.held_out, held_out_is_trained_on=True)
    return Split(_numbers(np.flatnonzero(is_kept)), split.held_out, left_out=int(is_shared.sum()))


def hold_out(count: int, share: float, rule: HoldOut) -> tuple["Numbered[int]", "Numbered[int]"]:
    """Return the numbers of the rows to train on and of those to hold out, as if all their inputs differed.

    The run's seed has no say, so that seeds can be compared.
    """
    held = max(1, round(count * share))
    if held >= count:
        raise InputError(f"data.eval: holding out {share} of {plural(count, 'row')} leaves none. Add rows.")
    if rule == "last":
        return range(count - held), range(count - held, count)
    return _Shuffled(range(held, count), count), _Shuffled(range(held), count)


@dataclass(frozen=True)
class _Shuffled:
    """A range of places in a fixed shuffle of `count` rows."""

    places: range
    count: int

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, number: int) -> int:
        return shuffled(self.places[number], self.count, _SHUFFLE_KEY)


def _common_opening(train: InputHashes) -> int | None:
    """The first input of most rows, if there is one. It is a scripted greeting, and does not identify a row."""
    openings, counts = np.unique(np.frombuffer(train.first, np.int64), return_counts=True)
    return int(openings[counts.argmax()]) if counts.max() > max(1, len(train.first) / 2) else None


def _inputs(hashes: InputHashes, greeting: int | None) -> Hashes:
    first, last = np.frombuffer(hashes.first, np.int64), np.frombuffer(hashes.last, np.int64)
    return first if greeting is None else np.where(first == greeting, last, first)


def _split_by_input(inputs: Hashes, wanted: int) -> Split:
    """Hold out whole groups of rows that share an input, in random order, until about `wanted` rows are."""
    _, first_rows, group_of_row, sizes = np.unique(inputs, return_index=True, return_inverse=True, return_counts=True)
    in_file_order = first_rows.argsort()
    chosen: list[int] = []
    missing = wanted
    for place in range(len(sizes)):
        if missing <= 0 or len(chosen) == len(sizes) - 1:
            break
        group = in_file_order[shuffled(place, len(sizes), _SHUFFLE_KEY)]
        if sizes[group] < 2 * missing:  # A larger one would pass the share by more than is now missing.
            chosen.append(group)
            missing -= sizes[group]
    chosen = chosen or [in_file_order[sizes[in_file_order].argmin()]]

    is_held = np.isin(group_of_row, chosen)
    firsts = first_rows[chosen]
    repeats = np.setdiff1d(np.flatnonzero(is_held), firsts)
    # `eval.limit` takes the first rows, so each input comes once before any comes again.
    return Split(_numbers(np.flatnonzero(~is_held)), _numbers(np.concatenate([firsts, repeats])))


def _numbers(rows: NDArray[np.intp]) -> "array[int]":
    return array("q", rows.astype(np.int64).tobytes())
