"""Which rows are trained on and which are held out. No held-out row's input is among the training rows."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from hashlib import blake2b
from typing import TYPE_CHECKING, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from trimtab.core.errors import InputError
from trimtab.core.text import plural
from trimtab.data.input_hashes import InputHashes
from trimtab.recipe.data import DataConfig, HoldOut

if TYPE_CHECKING:
    from trimtab.data.index import Numbered


T = TypeVar("T")
Hashes = NDArray[np.int64]

SHARES_HELD_OUT_INPUT = "having the same input as a held-out row"
_SHUFFLE_KEY = "held out"
_FEWEST_BRANCHES, _LEAST_SHARE_OF_BRANCHES = 5, 0.05
"""An exchange is a scripted opening if so many different inputs follow it, as a number and as a share of the rows."""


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
    held_out_inputs: Sequence[int] = ()
    """A hash of each held-out row's input. Rows that share one are not independent evidence."""
    warning: str | None = None


@dataclass(frozen=True)
class _Inputs:
    """What identifies each row. It is the first input after any scripted opening whose answer some row learns."""

    own: Hashes
    last: Hashes
    earlier: Hashes
    """The inputs that come before a row's own, of all rows."""
    row_of_earlier: NDArray[np.intp]

    def rows_with(self, inputs: Hashes) -> NDArray[np.bool_]:
        """Return for each row whether it has one of these inputs, as its own or in its beginning."""
        found = np.isin(self.own, inputs)
        found[self.row_of_earlier[np.isin(self.earlier, inputs)]] = True
        return found


def split_rows(data: DataConfig, train: InputHashes, named_eval: InputHashes | None) -> Split:
    """Divide the rows. `named_eval` is given if `data.eval` names rows of its own."""
    if named_eval is None and not isinstance(data.eval, float):
        return Split(range(len(train)), None)
    parts = [train] if named_eval is None else [train, named_eval]
    openings = _scripted_openings(train)
    learned = np.concatenate([np.asarray(part.inputs)[np.asarray(part.is_learned) != 0] for part in parts])
    inputs = [_identify(part, openings, learned, by_answer=False) for part in parts]
    if (inputs[0].own == inputs[0].own[0]).all():  # As with "Write a poem", only the answers can be new to the model.
        inputs = [_identify(part, openings, learned, by_answer=True) for part in parts]
    split = _divide(data, *inputs)
    assert split.held_out is not None
    return replace(split, held_out_inputs=inputs[-1].last[_listed(split.held_out)].tolist())


def _divide(data: DataConfig, train: _Inputs, named_eval: _Inputs | None = None) -> Split:
    count = len(train.own)
    if named_eval is not None:
        split = Split(range(count), range(len(named_eval.own)))
        is_shared = train.rows_with(named_eval.own)
        is_kept = ~is_shared
    else:
        assert isinstance(data.eval, float)
        kept, held = hold_out(count, data.eval, data.hold_out)
        split = Split(kept, held)
        distinct, is_opening = len(np.unique(train.own)), np.isin(train.own, train.earlier)
        if distinct == count and not is_opening.any():
            return split
        if data.hold_out == "by_input" and distinct > 1:
            return _split_by_input(train.own, is_opening, len(held))
        is_held = np.zeros(count, dtype=np.bool_)
        is_held[_listed(held)] = True
        is_shared = train.rows_with(train.own[is_held]) & ~is_held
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
        return shuffle_index(self.places[number], self.count, _SHUFFLE_KEY)


def _scripted_openings(train: InputHashes) -> Hashes:
    """Return the inputs of greetings and few-shot examples, which many rows share before they go different ways."""
    inputs, exchanges = np.asarray(train.inputs), np.asarray(train.exchanges)
    goes_on = np.ones(len(inputs), dtype=np.bool_)
    goes_on[np.asarray(train.bounds)[1:] - 1] = False
    turns = np.flatnonzero(goes_on)
    branches = turns[np.unique(inputs[turns + 1], return_index=True)[1]]
    in_most_rows = np.intersect1d(_repeated(inputs[turns], len(train) / 2), _repeated(inputs[branches], 1))
    many = max(_FEWEST_BRANCHES - 1, _LEAST_SHARE_OF_BRANCHES * len(train))
    is_scripted = np.isin(exchanges[branches], _repeated(exchanges[branches], many))
    return np.union1d(in_most_rows, inputs[branches[is_scripted]])


def _repeated(hashes: Hashes, more_than: float) -> Hashes:
    values, counts = np.unique(hashes, return_counts=True)
    return values[counts > more_than]


def _identify(hashes: InputHashes, openings: Hashes, learned: Hashes, *, by_answer: bool) -> _Inputs:
    """With `by_answer`, an input counts together with its answer."""
    inputs, bounds = np.asarray(hashes.inputs), np.asarray(hashes.bounds)
    values = np.asarray(hashes.exchanges) if by_answer else inputs
    if len(inputs) == len(hashes):
        return _Inputs(values, values, values[:0], np.arange(0))
    turns, starts, lasts = np.arange(len(inputs)), bounds[:-1], bounds[1:] - 1
    row_of_turn = np.repeat(np.arange(len(hashes)), np.diff(bounds))
    end_of_opening = np.maximum.reduceat(np.where(np.isin(inputs, openings), turns, -1), starts)
    can_identify = (turns > end_of_opening[row_of_turn]) & np.isin(inputs, learned)
    own = np.minimum.reduceat(np.where(can_identify, turns, lasts[row_of_turn]), starts)
    is_earlier = turns < own[row_of_turn]
    return _Inputs(values[own], values[lasts], values[is_earlier], row_of_turn[is_earlier])


def _split_by_input(inputs: Hashes, is_opening: NDArray[np.bool_], wanted: int) -> Split:
    """Hold out whole groups of rows that share an input, in random order, until about `wanted` rows are.

    A row that is only the opening of other rows is never held out, since they would teach it.
    """
    _, first_rows, group_of_row, sizes = np.unique(inputs, return_index=True, return_inverse=True, return_counts=True)
    in_file_order = first_rows.argsort()
    in_file_order = in_file_order[~is_opening[first_rows[in_file_order]]]
    chosen: list[int] = []
    missing = wanted
    for place in range(len(in_file_order)):
        if missing <= 0 or len(chosen) == len(sizes) - 1:
            break
        group = in_file_order[shuffle_index(place, len(in_file_order), _SHUFFLE_KEY)]
        if sizes[group] < 2 * missing:  # A larger one would pass the share by more than is now missing.
            chosen.append(group)
            missing -= sizes[group]
    chosen = chosen or [in_file_order[sizes[in_file_order].argmin()]]

    is_held = np.isin(group_of_row, chosen)
    firsts = first_rows[chosen]
    repeats = np.setdiff1d(np.flatnonzero(is_held), firsts)
    # `eval.limit` takes the first rows, so each input comes once before any comes again.
    held = _numbers(np.concatenate([firsts, repeats]))
    warning = None
    if not wanted / 1.5 <= len(held) <= wanted * 1.5:
        warning = (
            f"data.eval asks for {plural(wanted, 'row')}, and holds out {len(held):,} of {len(inputs):,}, because rows "
            f"with the same input stay together and there are {len(sizes):,} different inputs. "
            "To choose the rows yourself, set data.eval to a file."
        )
    return Split(_numbers(np.flatnonzero(~is_held)), held, warning=warning)


def _listed(numbers: "Numbered[int]") -> list[int]:
    return [numbers[place] for place in range(len(numbers))]


def _numbers(rows: NDArray[np.intp]) -> "array[int]":
    return array("q", rows.astype(np.int64).tobytes())


def shuffle_index(index: int, count: int, key: str) -> int:
    """Where a permutation of `range(count)`, fixed by `key`, sends `index`.

    A Feistel network over the next even power of two, walked until it lands in range (Black and Rogaway, 2002).
    """
    half = max(2, ((count - 1).bit_length() + 1) // 2)
    mask = (1 << half) - 1
    while True:
        left, right = index >> half, index & mask
        for turn in range(6):
            noise = blake2b(f"{key}/{turn}/{right}".encode(), digest_size=8).digest()
            left, right = right, left ^ (int.from_bytes(noise) & mask)
        index = left << half | right
        if index < count:
            return index


def row_at(cursor: int, count: int, seed: int) -> int:
    """The row that a run meets after `cursor` others. Each epoch is its own shuffle, and no row is left over."""
    epoch, place = divmod(cursor, count)
    return shuffle_index(place, count, f"{seed}/{epoch}")
