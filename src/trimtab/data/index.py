"""Random access to rows. Each row is checked once, and then only its position and a hash of its input are kept."""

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
from trimtab.data.columns import one_line
from trimtab.data.errors import RowError
from trimtab.data.images import ImageLoader
from trimtab.data.input_hashes import InputHashes
from trimtab.data.readers.base import Malformed, Skipped, Table
from trimtab.data.rows import RowParser
from trimtab.data.sources import open_tables
from trimtab.recipe.algorithm_specs import RowFormat
from trimtab.recipe.data import DataConfig, SourceConfig
from trimtab.recipe.user_code import load_function, user_traceback
from trimtab.recipe.variables import expand_variables

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class Indexable(Protocol[T_co]):
    """Anything with a length whose items are read by number, like a map-style dataset in PyTorch."""

    def __len__(self) -> int: ...

    def __getitem__(self, number: int, /) -> T_co: ...


Tasks = Indexable[Task]


class RowIndex(Generic[T]):
    """The usable rows of some sources, each read and parsed again when it is asked for.

    `key` is the recipe key that names the sources. `inspect` sees each parsed row, and returns None to keep it, returns
    the reason to drop it, or raises `RowError`. There is a parser for each source, by default for RL.
    """

    def __init__(
        self,
        sources: Sequence[SourceConfig],
        data: DataConfig,
        key: str,
        inspect: Callable[[T], str | None],
        parsers: Sequence[RowParser] = (),
        *,
        verify_images: bool = True,
    ) -> None:
        self.dropped: Counter[str] = Counter()
        self.input_hashes = InputHashes()
        self.source_ends: list[int] = []
        """The number of rows up to the end of each source."""
        self._parsers = parsers or [RowParser(data.for_source(source), RowFormat.PROMPTS) for source in sources]
        self._maps = [_load_map(data, source, f"{key}.{number}") for number, source in enumerate(sources)]
        self._tables: list[Table] = []
        self._table_starts: list[int] = []
        self._locators = array("q")
        self._image_checksums = array("I")
        """One per row, up to the last row that has an image file."""
        self._error_texts = 0
        self._first_error_text = ""
        digest = hashlib.sha256()
        for position, (source, parser) in enumerate(zip(sources, self._parsers, strict=True)):
            for table, locator, line, row in islice(self._scan(source, key, parser), source.limit):
                loader = ImageLoader(table.folder, verify=verify_images)
                try:
                    if isinstance(row, Malformed):
                        if reason := _why_unusable(row, parser):
                            self.dropped[reason] += 1
                            continue
                        row = row.cells
                    parsed = self._parse(position, row, len(self), loader)
                    drop_reason = parsed if isinstance(parsed, str) else inspect(parsed)
                except RowError as error:
                    if source.columns or len(sources) > 1:
                        error.point_to_columns(f"{key}.{position}.columns")
                    raise error.at(table.where(line)) from None
                if drop_reason:
                    self.dropped[drop_reason] += 1
                    continue
                if (suspects := table.error_texts(row)) and (needed := parser.needed(suspects, row)):
                    self._note_error_text(table.where(line), needed[0], row)
                digest.update(_FINGERPRINT_ENCODER.encode(row).encode())
                for image in loader.images:
                    digest.update(image)
                if loader.files:
                    self._image_checksums.extend([0] * (len(self) - len(self._image_checksums)) + [loader.checksum])
                self._locators.append(locator)
                self.input_hashes.append(parser.hash_inputs(parsed))
            self.source_ends.append(len(self))
        self.fingerprint = digest.hexdigest()[:16]
        """A hash of the kept rows and their images. Runs store it, so the way that it is computed must not change."""
        if not self._locators:
            raise InputError(f"no usable row. {describe_dropped(self.dropped) or 'The data is empty.'}", key=key)

    def __len__(self) -> int:
        return len(self._locators)

    def __getitem__(self, number: int) -> T:
        table = self._tables[bisect_right(self._table_starts, number) - 1]
        loader = ImageLoader(table.folder, verify=False)
        try:
            parsed = self._parse(
                bisect_right(self.source_ends, number), table.fetch(self._locators[number]), number, loader
            )
        except RowError as error:
            raise error.at("A row that was valid at the start of the run no longer is") from None
        if isinstance(parsed, str):
            remedy = "data.map must give the same result every time."
            raise InputError(f"A row would now be dropped for {parsed}.", remedy=remedy)
        if loader.files and self._image_checksums[number : number + 1].tolist() != [loader.checksum]:
            names = " or ".join(map(str, loader.files))
            raise InputError(f"The image {names} changed during the run.", remedy="Put it back as it was to resume.")
        return parsed

    def source_name(self, number: int) -> str | None:
        """Return the `name` of a row's source."""
        return self._parsers[bisect_right(self.source_ends, number)].source

    def describe_error_texts(self) -> str | None:
        """Return a warning if some rows were kept although a cell that the job reads has a text such as #N/A."""
        if not self._error_texts:
            return None
        return (
            f"{self._first_error_text}, which is how a spreadsheet saves an error. Such cells are read as text, "
            f"in {plural(self._error_texts, 'row')}. Correct or clear them, unless that text is meant."
        )

    def _note_error_text(self, where: str, column: str, row: Mapping[str, str]) -> None:
        self._error_texts += 1
        self._first_error_text = self._first_error_text or f'{where}: "{one_line(column)}" is {row[column]}'

    def _scan(self, source: SourceConfig, key: str, parser: RowParser) -> Iterator[tuple[Table, int, int, Any]]:
        accepts_text = parser.row_format == RowFormat.EXAMPLES
        for table in open_tables(source, key, parser.header_hints, accepts_text=accepts_text):
            self._tables.append(table)
            self._table_starts.append(len(self))
            for locator, line, row in table.scan():
                if isinstance(row, Skipped):
                    self.dropped[row.reason] += 1
                else:
                    yield table, locator, line, row

    def _parse(self, source: int, row: Any, number: int, loader: ImageLoader) -> Any:
        """Apply the `map` of the source with this index, and return the parsed row or the reason to drop it."""
        if not isinstance(row, Mapping):
            raise RowError(f"the row is a {type(row).__name__}.", remedy='Write an object, such as {"prompt": "..."}.')
        row_map, key = self._maps[source]
        if row_map is not None:
            try:
                row = row_map(dict(row))
            except Exception as error:
                raise RowError(f"{key} failed on this row:\n{user_traceback(error)}") from None
            if not isinstance(row, Mapping):
                raise RowError(f"{key} returned a {type(row).__name__}.", remedy="It must return the row as a dict.")
        return self._parsers[source].parse(row, number, loader)


def _why_unusable(row: Malformed, parser: RowParser) -> str | None:
    """Return the reason to drop a worksheet's row with error cells, or None if the job reads none of them."""
    needed = parser.needed(row.bad_columns, row.cells)
    for column in needed:
        if not row.cells.get(column):  # A formula that was never calculated has a value, which must not be lost.
            raise row.bad_columns[column]
    return f'the error {row.cells[needed[0]]} in "{one_line(needed[0])}"' if needed else None


def _load_map(data: DataConfig, source: SourceConfig, source_key: str) -> tuple[Any, str]:
    """Return the function that maps a source's rows, if there is one, and its recipe key."""
    use, key = data.for_source(source).map, "data.map" if source.map is None else f"{source_key}.map"
    return load_function(expand_variables(use, key), key) if isinstance(use, str) else use, key


def describe_dropped(dropped: Mapping[str, int]) -> str:
    return " ".join(f"Dropped {plural(count, 'row')} for {reason}." for reason, count in dropped.items())


def _stable_text(value: Any) -> str:
    """Spell a value that JSON lacks. The default repr has an address, and a set an order, that differ between runs."""
    text = hashlib.sha256(value).hexdigest() if isinstance(value, bytes) else repr(value)
    return type(value).__name__ if " at 0x" in text or isinstance(value, set | frozenset) else text


_FINGERPRINT_ENCODER = json.JSONEncoder(default=_stable_text, skipkeys=True)
