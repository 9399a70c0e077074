"""Rows by number. Every row is checked once; after that only its place in its file is remembered."""

import hashlib
import json
from array import array
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from itertools import islice
from typing import Any, Generic, Protocol, TypeVar

from trimtab.core.errors import InputError
from trimtab.core.records import Row, Task
from trimtab.core.text import plural
from trimtab.data.layouts import TaskReading
from trimtab.data.order import shuffled
from trimtab.data.pictures import Album
from trimtab.data.sources import open_tables
from trimtab.data.table import RowError, Skipped, Table
from trimtab.recipe.data_keys import Data, HoldOut, Source
from trimtab.recipe.user_code import load_function, user_traceback
from trimtab.recipe.variables import expand

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class Numbered(Protocol[T_co]):
    def __len__(self) -> int: ...

    def __getitem__(self, number: int, /) -> T_co: ...


Tasks = Numbered[Task]


class Reading(Protocol[T_co]):
    """What a kind of job makes of a row."""

    @property
    def column_hints(self) -> Collection[str]:
        """Lower-case names of columns that it looks for."""

    @property
    def takes_text_files(self) -> bool: ...

    def read(self, row: Row, name: str, album: Album) -> T_co | str:
        """The row's meaning, or the reason to drop it. Raises RowError."""


class RowIndex(Generic[T]):
    def __init__(
        self,
        sources: Sequence[Source],
        data: Data,
        key: str,
        reading: Reading[T],
        inspect: Callable[[T], str | None],
        *,
        again: bool = False,
    ) -> None:
        """`inspect` gives the reason to drop a row, or raises RowError, or returns None to keep it.

        `again` says that these rows have been read before, and their pictures found whole.
        """
        self.dropped: Counter[str] = Counter()
        self._reading = reading
        self._map = load_function(expand(data.map, "data.map"), "data.map") if isinstance(data.map, str) else data.map
        self._tables: list[Table] = []
        self._starts: list[int] = []
        self._locators = array("q")
        digest = hashlib.sha256()
        for source in sources:
            for table, locator, number, row in islice(self._scan(source, key), source.limit):
                album = Album(table.folder, check=not again)
                try:
                    item = self._read(len(self), row, album)
                    reason = item if isinstance(item, str) else inspect(item)
                except RowError as error:
                    raise InputError(f"{table.where(number)}: {error}") from None
                if reason:
                    self.dropped[reason] += 1
                else:
                    digest.update(_CANONICAL.encode(row).encode())
                    for picture in album.contents:
                        digest.update(picture)
                    self._locators.append(locator)
        self.fingerprint = digest.hexdigest()[:16]
        if not self._locators:
            raise InputError(f"{key}: no usable row. {describe_dropped(self.dropped) or 'The data is empty.'}")

    def __len__(self) -> int:
        return len(self._locators)

    def __getitem__(self, number: int) -> T:
        table = self._tables[bisect_right(self._starts, number) - 1]
        try:
            item = self._read(number, table.fetch(self._locators[number]), Album(table.folder, check=False))
        except RowError as error:
            raise InputError(f"A row that was sound at the start of the run no longer is: {error}") from None
        if isinstance(item, str):
            raise InputError(f"A row would now be dropped for {item}. data.map must give the same result every time.")
        return item

    def _scan(self, source: Source, key: str) -> Iterator[tuple[Table, int, int, Any]]:
        for table in open_tables(source, key, self._reading.column_hints, text=self._reading.takes_text_files):
            self._tables.append(table)
            self._starts.append(len(self))
            for locator, number, row in table.scan():
                if isinstance(row, Skipped):
                    self.dropped[row.reason] += 1
                else:
                    yield table, locator, number, row

    def _read(self, number: int, row: Any, album: Album) -> T | str:
        if not isinstance(row, Mapping):
            raise RowError(f'the row is a {type(row).__name__}. Write an object, such as {{"prompt": "..."}}.')
        if self._map is not None:
            try:
                row = self._map(dict(row))
            except Exception as error:
                raise RowError(f"data.map failed on this row:\n{user_traceback(error)}") from None
            if not isinstance(row, Mapping):
                raise RowError(f"data.map returned a {type(row).__name__}. It must return the row, as a dict.")
        return self._reading.read(row, str(number if row.get("id") in (None, "") else row["id"]), album)


class Index(RowIndex[Task]):
    """Tasks for the model to answer."""

    def __init__(
        self,
        sources: Sequence[Source],
        data: Data,
        key: str,
        inspect: Callable[[Task], str | None],
        *,
        needs_prompt: bool = True,
        again: bool = False,
    ) -> None:
        super().__init__(sources, data, key, TaskReading(data.columns, needs_prompt=needs_prompt), inspect, again=again)


@dataclass(frozen=True)
class Part(Generic[T]):
    """A range of the rows, or of a fixed shuffle of them. The run's seed has no say, so that seeds can be compared."""

    whole: Numbered[T]
    numbers: range
    is_shuffled: bool

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, number: int) -> T:
        place = self.numbers[number]
        return self.whole[shuffled(place, len(self.whole), "held out") if self.is_shuffled else place]


def hold_out(rows: Numbered[T], share: float, rule: HoldOut) -> tuple[Part[T], Part[T]]:
    """The rows to train on, and the held-out ones."""
    held = max(1, round(len(rows) * share))
    if held >= len(rows):
        raise InputError(f"data.eval: holding out {share} of {plural(len(rows), 'row')} leaves none. Add rows.")
    if rule == "last":
        kept = len(rows) - held
        return Part(rows, range(kept), is_shuffled=False), Part(rows, range(kept, len(rows)), is_shuffled=False)
    return Part(rows, range(held, len(rows)), is_shuffled=True), Part(rows, range(held), is_shuffled=True)


def row_counts(train: Sized, held_out: Sized | None, dropped: Mapping[str, Counter[str]]) -> dict[str, int]:
    total = sum(reasons.total() for reasons in dropped.values())
    return {"train": len(train), "eval": len(held_out or ()), "dropped": total}


def describe_dropped(dropped: Mapping[str, int]) -> str:
    return " ".join(f"Dropped {plural(count, 'row')} for {reason}." for reason, count in dropped.items())


def _stable(value: Any) -> str:
    """Text for a value that JSON lacks. The default repr holds an address, which differs between runs."""
    text = hashlib.sha256(value).hexdigest() if isinstance(value, bytes) else repr(value)
    return type(value).__name__ if " at 0x" in text or isinstance(value, set | frozenset) else text


_CANONICAL = json.JSONEncoder(default=_stable, skipkeys=True)
