"""Rows of the `datasets` package: a hub dataset, a folder from `save_to_disk`, or a `Dataset` passed from Python."""

import pickle
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from trimtab.core.errors import InputError, TrimtabError, first_line
from trimtab.data.readers.base import SequenceTable, Table, without_padding
from trimtab.data.readers.contents import Stamp
from trimtab.data.readers.spool import Spool
from trimtab.data.split_names import choose_split
from trimtab.recipe.data import SourceConfig

_ROW_RANGE = re.compile(r"(?P<split>[\w.-]+)(\[(?P<start>\d*):(?P<stop>\d*)\])?")


class ArrowDataset(SequenceTable):
    """A `datasets.Dataset`, which maps its Arrow files into memory."""

    def __init__(self, rows: Any, name: str, files: Sequence[Path] = ()) -> None:
        """`files` are those of the user's that it is read from, which must not change."""
        super().__init__(_with_undecoded_images(rows), name)
        self._stamps = [Stamp(file) for file in files]

    def scan(self) -> Iterator[tuple[int, int, Any]]:
        return ((index, number, without_padding(row)) for index, number, row in super().scan())

    def fetch(self, locator: int) -> Any:
        for stamp in self._stamps:
            stamp.check()
        return without_padding(super().fetch(locator))


class _Streamed:
    """Some rows of a hub dataset. Only they are downloaded, and they are copied as they are scanned."""

    def __init__(self, stream: Any, numbers: range, name: str, key: str) -> None:
        self._stream, self._numbers, self._name, self._key = stream, numbers, name, key
        self._copies = Spool()
        self.folder: Path | None = None

    def scan(self) -> Iterator[tuple[int, int, Any]]:
        # All at once, so that the download is closed before any row can be refused.
        with _explained(self._name, self._key), closing(iter(self._stream)) as rows:
            wanted = islice(rows, self._numbers.start, self._numbers.stop)
            entries = [self._copies.append(pickle.dumps(row)) for row in wanted]
        return ((entry, number, self.fetch(entry)) for number, entry in enumerate(entries, start=1))

    def fetch(self, locator: int) -> Any:
        return without_padding(pickle.loads(self._copies.read(locator)))

    def where(self, number: int) -> str:
        return f"{self._name} row {number}"


def hub_table(name: str, source: SourceConfig, key: str) -> Table:
    """The rows of `owner/name`, or of `owner/name:split` as hud writes it. A split may be sliced, as in `datasets`."""
    datasets = _package(f"{key}: {name} is not a local file, and hub datasets need")
    name, _, named_split = name.partition(":")
    if named_split and source.split not in (None, named_split):
        raise InputError(f"{key}: it names the split {named_split}, and {key}.split is {source.split}. Keep one.")
    split = named_split or source.split or ("test" if key == "data.eval" else "train")
    label, parts = f"{name} ({split})", _ROW_RANGE.fullmatch(split)
    with _explained(name, key):
        if parts is None or split == "all" or not (parts["stop"] or source.limit):
            return ArrowDataset(datasets.load_dataset(name, source.subset, split=split), label)
        numbers = range(int(parts["start"] or 0), int(parts["stop"] or sys.maxsize))[: source.limit]
        stream = datasets.load_dataset(name, source.subset, split=parts["split"], streaming=True)
        return _Streamed(_with_undecoded_images(stream), numbers, label, key)


def is_saved_dataset(folder: Path) -> bool:
    """Whether `save_to_disk` wrote this folder."""
    is_one_split = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    return is_one_split or (folder / "dataset_dict.json").is_file()


def saved_table(folder: Path, source: SourceConfig, key: str) -> Table:
    datasets = _package(f"{key}: {folder} was written by save_to_disk, and reading it needs")
    try:
        rows = datasets.load_from_disk(str(folder))
    except Exception as error:
        raise InputError(f"{key}: {folder} cannot be loaded: {first_line(error)} Save it again.") from None
    if isinstance(rows, Mapping):
        split = choose_split(list(rows), source.split, key, folder)
        rows, folder = rows[split], folder / split
    elif source.split:
        raise InputError(f"{key}: {folder} holds one dataset, with no splits. Remove split.")
    return ArrowDataset(rows, str(folder), [Path(file["filename"]) for file in rows.cache_files])


def _package(need: str) -> Any:
    try:
        import datasets
    except ImportError:
        raise InputError(f"{need} one more package: pip install datasets") from None
    return datasets


@contextmanager
def _explained(name: str, key: str) -> Iterator[None]:
    try:
        yield
    except TrimtabError:
        raise
    except Exception as error:
        raise InputError(
            f"{key}: {name} is not a local file or folder, and could not be loaded from the hub: {first_line(error)} "
            f"Check the name, {key}.subset and {key}.split."
        ) from None


def _with_undecoded_images(rows: Any) -> Any:
    """`datasets` would decode every image on every reading, and fail on a broken one without naming the row.

    Only it can follow the paths that it makes into archives, so it still decodes those.
    """
    for column, kind in (rows.features or {}).items():
        if type(image := getattr(kind, "feature", kind)).__name__ == "Image":
            stored = replace(image, decode=False)
            undecoded = rows.cast_column(column, stored if image is kind else [stored])
            first = next(iter(undecoded), {}).get(column)
            rows = rows if "://" in _first_path(first) else undecoded
    return rows


def _first_path(cell: Any) -> str:
    first = next(iter(cell), None) if isinstance(cell, list) else cell
    return (first or {}).get("path") or ""
