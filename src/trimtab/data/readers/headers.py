"""The header of a table that a person made, in a CSV file or on a worksheet, and the rows under it."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from trimtab.data.errors import RowError

PREVIEW_ROWS = 30
"""The header is among this many first rows that are not blank."""


@dataclass(frozen=True)
class Record:
    """One row of cells, the line or the worksheet's row on which it starts, and its offset in a text file."""

    offset: int
    line: int
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return [cell.strip() for cell in self.cells if cell.strip()]


def likeliest_header(records: Sequence[Record], hints: Collection[str]) -> tuple[tuple[int, ...], int]:
    """Rank this reading of a table, and find its header. The rank starts with 1 if a column has a name in `hints`."""
    named = [i for i, record in enumerate(records) if any(cell.lower() in hints for cell in record.filled)]
    if named:
        index = next((i for i in named if len(records[i].filled) > 1), named[0])
        return (1, len(records[index].filled)), index
    width, rows = Counter(len(record.filled) for record in records[::-1]).most_common(1)[0]
    return (0, width > 1, rows, width), next(i for i, record in enumerate(records) if len(record.filled) >= width)


def column_names(header: Record) -> list[str]:
    """The header's names, up to the last that is not empty. Raises RowError."""
    names = [cell.strip() for cell in header.cells]
    while not names[-1]:
        names.pop()
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise RowError(f'the header "{repeated[0]}" is repeated. Rename one of the columns.')
    return names


def named_cells(names: Sequence[str], record: Record) -> dict[str, str]:
    """A row by column name. A column with no name is named after its number, where it has a value."""
    cells = record.cells + [""] * (len(names) - len(record.cells))
    pairs = enumerate(zip(names, cells, strict=False), start=1)
    return {name or f"column_{number}": cell for number, (name, cell) in pairs if name or cell}
