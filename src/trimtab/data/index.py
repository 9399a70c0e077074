"""Tasks by number. Every row is checked once; after that only its place in its file is remembered."""

import hashlib
import json
from array import array
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Protocol

from trimtab.core.errors import InputError
from trimtab.core.records import Task
from trimtab.core.text import plural
from trimtab.data.layouts import Layouts, prompt_columns
from trimtab.data.order import shuffled
from trimtab.data.sources import open_tables
from trimtab.data.table import RowError, Table
from trimtab.recipe.data_keys import Data, Source
from trimtab.recipe.user_code import load_function, user_traceback
from trimtab.recipe.variables import expand

Inspector = Callable[[Task], str | None]
"""Gives the reason to drop a task, or raises RowError, or returns None to keep it."""


class Tasks(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, number: int) -> Task: ...


class Index:
    def __init__(self, sources: Sequence[Source], data: Data, key: str, inspect: Inspector) -> None:
        self.dropped: Counter[str] = Counter()
        self._layouts = Layouts(data.columns)
        self._map = load_function(expand(data.map, "data.map"), "data.map") if isinstance(data.map, str) else data.map
        self._tables: list[Table] = []
        self._starts: list[int] = []
        self._locators = array("q")
        digest = hashlib.sha256()
        for source in sources:
            for table, locator, number, row in islice(self._scan(source, data, key), source.limit):
                try:
                    task = self._task(len(self), row)
                    reason = inspect(task) if task else "an empty prompt"
                except RowError as error:
                    raise InputError(f"{table.where(number)}: {error}") from None
                if reason:
                    self.dropped[reason] += 1
                else:
                    digest.update(_CANONICAL.encode(row).encode())
                    self._locators.append(locator)
        self.fingerprint = digest.hexdigest()[:16]
        if not self._locators:
            raise InputError(f"{key}: no usable row. {describe_dropped(self.dropped) or 'The data is empty.'}")

    def __len__(self) -> int:
        return len(self._locators)

    def __getitem__(self, number: int) -> Task:
        table = self._tables[bisect_right(self._starts, number) - 1]
        try:
            if task := self._task(number, table.fetch(self._locators[number])):
                return task
        except RowError as error:
            raise InputError(f"A row that was sound at the start of the run no longer is: {error}") from None
        raise InputError("A row lost its prompt during the run. data.map must give the same result every time.")

    def _scan(self, source: Source, data: Data, key: str) -> Iterator[tuple[Table, int, int, Any]]:
        for table in open_tables(source, key, prompt_columns(data.columns)):
            self._tables.append(table)
            self._starts.append(len(self))
            for entry in table.scan():
                yield table, *entry

    def _task(self, number: int, row: Any) -> Task | None:
        if not isinstance(row, Mapping):
            raise RowError(f'the row is a {type(row).__name__}. Write an object, such as {{"prompt": "..."}}.')
        if self._map is not None:
            try:
                row = self._map(dict(row))
            except Exception as error:
                raise RowError(f"data.map failed on this row:\n{user_traceback(error)}") from None
            if not isinstance(row, Mapping):
                raise RowError(f"data.map returned a {type(row).__name__}. It must return the row, as a dict.")
        roles = self._layouts.roles(row)
        if roles["prompt"] is None:
            return None
        return Task(str(number if row.get("id") in (None, "") else row["id"]), roles["prompt"], row, roles)


@dataclass(frozen=True)
class Part:
    """A stretch of a fixed shuffle of the tasks. The run's seed has no say, so that seeds can be compared."""

    whole: Tasks
    numbers: range

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, number: int) -> Task:
        return self.whole[shuffled(self.numbers[number], len(self.whole), "held out")]


def hold_out(tasks: Tasks, share: float) -> tuple[Part, Part]:
    """The tasks to train on, and the held-out ones."""
    held = max(1, round(len(tasks) * share))
    if held >= len(tasks):
        raise InputError(f"data.eval: holding out {share} of {plural(len(tasks), 'row')} leaves none. Add rows.")
    return Part(tasks, range(held, len(tasks))), Part(tasks, range(held))


def describe_dropped(dropped: Mapping[str, int]) -> str:
    return " ".join(f"Dropped {plural(count, 'row')} for {reason}." for reason, count in dropped.items())


def _stable(value: Any) -> str:
    """Text for a value that JSON lacks. The default repr holds an address, which differs between runs."""
    text = repr(value)
    return type(value).__name__ if " at 0x" in text or isinstance(value, set | frozenset) else text


_CANONICAL = json.JSONEncoder(default=_stable, skipkeys=True)
