"""From an entry of `data.train` or `data.eval` to the tables that it names."""

import logging
import os
import pkgutil
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from trimtab.core.errors import InputError, did_you_mean
from trimtab.core.text import excerpt
from trimtab.data.folders import data_files, is_dataset, text_files
from trimtab.data.readers.base import ReadOptions, SequenceTable, Table
from trimtab.data.readers.hub import ArrowDataset, hub_table, is_saved_dataset, saved_table
from trimtab.data.readers.text import TEXT_SUFFIXES, TextFiles
from trimtab.recipe.data import SourceConfig
from trimtab.recipe.registry import GENERATED_ROWS, READERS, format_suffix
from trimtab.recipe.scalars import resolve_path_or_hub_id
from trimtab.recipe.variables import expand_variables

log = logging.getLogger(__name__)

_APPLIES_TO = {
    "subset": "a hub dataset",
    "split": "a hub dataset, or a folder with splits",
    "flat": "a folder",
    "encoding": "text files, such as CSV or JSON",
    "sheet": "an .xlsx file",
    "quoted": "a CSV or TSV file",
}
_KEYS_OF_FORMAT = {
    ".csv": ("encoding", "quoted"),
    ".tsv": ("encoding", "quoted"),
    ".xlsx": ("sheet",),
    ".parquet": (),
}


class _DataFile:
    """A file that is opened when its rows are first needed, which under a `limit` may be never."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self._path, self._options = path, options
        self.folder: Path | None = path.parent

    @cached_property
    def _reader(self) -> Table:
        try:
            return pkgutil.resolve_name(READERS[format_suffix(self._path.name)])(self._path, self._options)
        except OSError as error:
            raise InputError(f"{self._path}: cannot be read: {error.strerror}.") from None

    def scan(self) -> Iterator[tuple[int, int, Any]]:
        return self._reader.scan()

    def fetch(self, locator: int) -> Any:
        return self._reader.fetch(locator)

    def where(self, number: int) -> str:
        return self._reader.where(number)


def open_tables(source: SourceConfig, key: str, column_hints: Collection[str], *, text: bool) -> list[Table]:
    """`text` says whether the job can learn from files of plain text."""
    name = resolve_path_or_hub_id(expand_variables(source.path, key)) if isinstance(source.path, str) else None
    if source.include and not (name and os.path.isdir(name)):  # noqa: PTH112 (Path.is_dir raises on a long name)
        raise InputError(f"{key}: include chooses files in a folder, and {name or 'this'} is not one. Remove it.")
    if name is None:
        _allow_only(source, key)
        return [(ArrowDataset if hasattr(source.path, "cast_column") else SequenceTable)(source.path, key)]
    if name in GENERATED_ROWS:
        _allow_only(source, key)
        return [SequenceTable(pkgutil.resolve_name(GENERATED_ROWS[name])(), name)]
    if not (path := Path(name)).is_absolute():
        _allow_only(source, key, "subset", "split")
        return [hub_table(name, source, key)]
    try:
        if path.is_dir():
            return _folder_tables(path, source, key, column_hints, text=text)
        if text and format_suffix(path.name) in TEXT_SUFFIXES and path.is_file():
            _allow_only(source, key, "encoding")
            return [TextFiles(path.resolve().parent, [path.resolve().name], source.encoding)]
        _check_data_file(path, key)
        return _file_tables([path], source, key, column_hints)
    except OSError as error:
        raise InputError(f"{key}: cannot read {error.filename}: {error.strerror}.") from None


def _folder_tables(
    folder: Path, source: SourceConfig, key: str, column_hints: Collection[str], *, text: bool
) -> list[Table]:
    flat = bool(source.flat)
    if flat and source.split:
        raise InputError(f"{key}: a flat folder has no splits. Remove flat or split.")
    if not flat and not source.include and is_saved_dataset(folder):
        _allow_only(source, key, "split")
        return [saved_table(folder, source, key)]
    if text and not is_dataset(folder, source, key):
        _allow_only(source, key, "encoding", "split", "flat")
        return [TextFiles(folder, text_files(folder, source, key), source.encoding, flat=flat)]
    names = data_files(folder, source, key)
    log.info("%s reads %s from %s.", key, excerpt(", ".join(names), 1000), folder)
    return _file_tables([folder / name for name in names], source, key, column_hints, "split", "flat")


def _file_tables(
    files: Sequence[Path], source: SourceConfig, key: str, column_hints: Collection[str], *used: str
) -> list[Table]:
    of_formats = {name for file in files for name in _KEYS_OF_FORMAT.get(format_suffix(file.name), ("encoding",))}
    _allow_only(source, key, *used, *of_formats)
    quoted = True if source.flat and source.quoted is None else source.quoted
    options = ReadOptions(column_hints=column_hints, encoding=source.encoding, sheet=source.sheet, quoted=quoted)
    return [_DataFile(file, options) for file in files]


def _allow_only(source: SourceConfig, key: str, *used: str) -> None:
    """Refuse the keys that have no effect on this source. A variable may name any kind of source."""
    if isinstance(source.path, str) and "${" in source.path:
        used = (*used, "flat", "quoted")
    for name, kind in _APPLIES_TO.items():
        if name not in used and getattr(source, name) is not None:
            raise InputError(f"{key}: {name} applies only to {kind}. Remove it.")


def _check_data_file(path: Path, key: str) -> None:
    if not path.exists():
        siblings = sorted(file.name for file in path.parent.iterdir()) if path.parent.is_dir() else []
        nearby = [name for name in siblings if format_suffix(name) in READERS and not name.startswith((".", "~$"))]
        remedy = did_you_mean(path.name, nearby[:20]) if nearby else "A path in a recipe is relative to the recipe."
        raise InputError(f"{key}: {path} does not exist. {remedy}")
    if format_suffix(path.name) not in READERS or not path.is_file():
        raise InputError(
            f"{key}: {path} is not a kind of file that trimtab reads. Save it as one of {', '.join(READERS)}. "
            "Those may be compressed, as in train.jsonl.gz, but an archive must be unpacked."
        )
