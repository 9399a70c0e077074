"""Rows by number. Every row is checked once; after that only its place and a hash of its input are kept."""

import hashlib
import json
from array import array
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, Generic, Protocol, TypeVar

from trimtab.core.errors import InputError
from trimtab.core.records import Task
from trimtab.core.text import plural
from trimtab.data.errors import RowError
from trimtab.data.images import ImageLoader
from trimtab.data.input_hashes import InputHashes
from trimtab.data.readers.base import Skipped, Table
from trimtab.data.rows import RowReader
from trimtab.data.sources import open_tables
from trimtab.recipe.algorithm_specs import RowFormat
from trimtab.recipe.data import DataConfig, SourceConfig
from trimtab.recipe.user_code import load_function, user_traceback
from trimtab.recipe.variables import expand_variables

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class Numbered(Protocol[T_co]):
    def __len__(self) -> int: ...

    def __getitem__(self, number: int, /) -> T_co: ...


Tasks = Numbered[Task]


class RowIndex(Generic[T]):
    """The usable rows of some sources. They are tasks for RL, and documents or conversations for SFT and DPO."""

    def __init__(
        self,
        sources: Sequence[SourceConfig],
        data: DataConfig,
        key: str,
        inspect: Callable[[T], str | None],
        reader: RowReader | None = None,
        *,
        again: bool = False,
    ) -> None:
        """`inspect` gives the reason to drop a row, or raises RowError, or returns None to keep it.

        Without a `reader`, the rows are read for RL. `again` says that they have been read before, and their pictures
        found whole.
        """
        self.dropped: Counter[str] = Counter()
        self.input_hashes = InputHashes()
        self._reader = reader or RowReader(data, RowFormat.PROMPTS)
        self._map = (
            load_function(expand_variables(data.map, "data.map"), "data.map") if isinstance(data.map, str) else data.map
        )
        self._tables: list[Table] = []
        self._starts: list[int] = []
        self._locators = array("q")
        self._image_checksums = array("I")
        """By row, up to the last that has an image file."""
        digest = hashlib.sha256()
        for source in sources:
            for table, locator, number, row in islice(self._scan(source, key), source.limit):
                image_loader = ImageLoader(table.folder, check=not again)
                try:
                    item: Any = self._read(len(self), row, image_loader)
                    reason = item if isinstance(item, str) else inspect(item)
                except RowError as error:
                    raise InputError(f"{table.where(number)}: {error}") from None
                if reason:
                    self.dropped[reason] += 1
                else:
                    digest.update(_CANONICAL.encode(row).encode())
                    for image in image_loader.contents:
                        digest.update(image)
                    if image_loader.files:
                        self._image_checksums.extend(
                            [0] * (len(self) - len(self._image_checksums)) + [image_loader.checksum]
                        )
                    self._locators.append(locator)
                    self.input_hashes.append(self._reader.input_hashes(item))
        self.fingerprint = digest.hexdigest()[:16]
        if not self._locators:
            raise InputError(f"{key}: no usable row. {describe_dropped(self.dropped) or 'The data is empty.'}")

    def __len__(self) -> int:
        return len(self._locators)

    def __getitem__(self, number: int) -> T:
        table = self._tables[bisect_right(self._starts, number) - 1]
        image_loader = ImageLoader(table.folder, check=False)
        try:
            item = self._read(number, table.fetch(self._locators[number]), image_loader)
        except RowError as error:
            raise InputError(f"A row that was sound at the start of the run no longer is: {error}") from None
        if isinstance(item, str):
            raise InputError(f"A row would now be dropped for {item}. data.map must give the same result every time.")
        if image_loader.files and self._image_checksums[number : number + 1].tolist() != [image_loader.checksum]:
            names = " or ".join(map(str, image_loader.files))
            raise InputError(f"The image {names} changed during the run. Put it back as it was to resume.")
        return item

    def _scan(self, source: SourceConfig, key: str) -> Iterator[tuple[Table, int, int, Any]]:
        for table in open_tables(source, key, self._reader.column_hints, text=self._reader.takes_text_files):
            self._tables.append(table)
            self._starts.append(len(self))
            for locator, number, row in table.scan():
                if isinstance(row, Skipped):
                    self.dropped[row.reason] += 1
                else:
                    yield table, locator, number, row

    def _read(self, number: int, row: Any, image_loader: ImageLoader) -> T | str:
        if not isinstance(row, Mapping):
            raise RowError(f'the row is a {type(row).__name__}. Write an object, such as {{"prompt": "..."}}.')
        if self._map is not None:
            try:
                row = self._map(dict(row))
            except Exception as error:
                raise RowError(f"data.map failed on this row:\n{user_traceback(error)}") from None
            if not isinstance(row, Mapping):
                raise RowError(f"data.map returned a {type(row).__name__}. It must return the row, as a dict.")
        item: Any = self._reader.read(row, number, image_loader)
        return item


def describe_dropped(dropped: Mapping[str, int]) -> str:
    return " ".join(f"Dropped {plural(count, 'row')} for {reason}." for reason, count in dropped.items())


def _stable(value: Any) -> str:
    """Text for a value that JSON lacks. The default repr holds an address, which differs between runs."""
    text = hashlib.sha256(value).hexdigest() if isinstance(value, bytes) else repr(value)
    return type(value).__name__ if " at 0x" in text or isinstance(value, set | frozenset) else text


_CANONICAL = json.JSONEncoder(default=_stable, skipkeys=True)
