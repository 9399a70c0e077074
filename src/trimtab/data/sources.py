"""From an entry of `data.train` or `data.eval` to the tables that it names."""

import logging
import os
import pkgutil
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from trimtab.core.errors import InputError, did_you_mean, first_line
from trimtab.data.folders import matching, tracked_files, visible_files
from trimtab.data.pictures import SUFFIXES
from trimtab.data.table import Table, without_padding
from trimtab.data.text_files import TextFiles
from trimtab.recipe.data_keys import Source
from trimtab.recipe.scalars import anchor_unless_hub_id
from trimtab.recipe.tables import GENERATED_ROWS, READERS
from trimtab.recipe.variables import expand

log = logging.getLogger(__name__)

_TEXT_SUFFIXES = (".txt", ".md")
_BESIDE_DATA = ("readme", "license", "licence")


class Listed:
    """Rows that something else already indexes: a Python sequence, or a hub dataset."""

    def __init__(self, rows: Any, name: str) -> None:
        self._rows, self._name = rows, name
        self.folder: Path | None = None

    def scan(self) -> Iterator[tuple[int, int, Any]]:
        return ((index, index + 1, row) for index, row in enumerate(self._rows))

    def fetch(self, locator: int) -> Any:
        return self._rows[locator]

    def where(self, number: int) -> str:
        return f"{self._name} row {number}"


class _Dataset(Listed):
    """One of the `datasets` package, which keeps its rows in Arrow."""

    def __init__(self, rows: Any, name: str) -> None:
        # It would decode every picture on every reading, and fail on a broken one without naming the row. But only it
        # can follow the paths that it makes into archives.
        for column, kind in rows.features.items() if len(rows) else ():
            if type(image := getattr(kind, "feature", kind)).__name__ == "Image":
                stored = replace(image, decode=False)
                undecoded = rows.cast_column(column, stored if image is kind else [stored])
                rows = rows if "://" in _first_path(undecoded[0][column]) else undecoded
        super().__init__(rows, name)

    def scan(self) -> Iterator[tuple[int, int, Any]]:
        return ((index, number, without_padding(row)) for index, number, row in super().scan())

    def fetch(self, locator: int) -> Any:
        return without_padding(super().fetch(locator))


def _listed(rows: Any, name: str) -> Listed:
    return (_Dataset if hasattr(rows, "cast_column") else Listed)(rows, name)


def _first_path(cell: Any) -> str:
    first = next(iter(cell), None) if isinstance(cell, list) else cell
    return (first or {}).get("path") or ""


def open_tables(source: Source, key: str, column_hints: Collection[str], *, text: bool) -> list[Table]:
    """`text` says whether the job can learn from files of plain text."""
    name = anchor_unless_hub_id(expand(source.path, key)) if isinstance(source.path, str) else None
    if source.include and not (name and os.path.isdir(name)):  # noqa: PTH112 (Path.is_dir raises on a long name)
        raise InputError(f"{key}: include chooses files in a folder, and {name or 'this'} is not one. Remove it.")
    if name and name not in GENERATED_ROWS and not Path(name).is_absolute():
        return [_hub_table(name, source, key)]
    if source.subset or source.split:
        raise InputError(f"{key}: subset and split apply only to a hub dataset. Remove them, and name the file itself.")
    if name is None:
        return [_listed(source.path, key)]
    if name in GENERATED_ROWS:
        return [Listed(pkgutil.resolve_name(GENERATED_ROWS[name])(), name)]
    try:
        path = Path(name)
        if text and path.is_dir() and not _holds_only_data(path, source.include):
            return [_text_files(path, source.include, key)]
        if text and path.suffix.lower() in _TEXT_SUFFIXES and path.is_file():
            return [TextFiles(path.resolve().parent, [path.resolve().name])]
        files = _files(path, source.include, key)
        return [pkgutil.resolve_name(READERS[file.suffix.lower()])(file, column_hints) for file in files]
    except OSError as error:
        raise InputError(f"{key}: cannot read {error.filename}: {error.strerror}.") from None


def _holds_only_data(folder: Path, include: Sequence[str]) -> bool:
    """A data set may come with a README, a licence and its pictures."""
    found = False
    for name in map(Path, matching(visible_files(folder), include)):
        if name.suffix.lower() in READERS:
            found = True
        elif name.stem.lower() not in _BESIDE_DATA and name.suffix.lower() not in SUFFIXES:
            return False
    return found


def _text_files(folder: Path, include: Sequence[str], key: str) -> Table:
    tracked = tracked_files(folder, key)
    names = _included(tracked or visible_files(folder), include, "tracked file" if tracked else "file", folder, key)
    if tables := [name for name in names if "/" not in name and name.lower().endswith((".jsonl", ".parquet"))]:
        log.warning(
            "%s: %s holds other files beside %s, so each file is read as plain text. To read that one's rows, name it.",
            *(key, folder, tables[0]),
        )
    return TextFiles(folder, names)


def _included(names: Iterable[str], include: Sequence[str], noun: str, folder: Path, key: str) -> list[str]:
    chosen = sorted(matching(names, include))
    for pattern in include:
        if not any(matching(chosen, [pattern])):
            raise InputError(f"{key}: include: {pattern} matches no {noun} in {folder}. Correct it, or remove it.")
    return chosen


def _files(path: Path, include: Sequence[str], key: str) -> list[Path]:
    kinds = ", ".join(READERS)
    if path.is_dir():
        below = (name for name in visible_files(path) if Path(name).suffix.lower() in READERS)
        files = [path / n for n in _included(below, include, "data file", path, key)] if include else _data_files(path)
        if not files:
            raise InputError(
                f"{key}: the folder {path} holds no data file ({kinds}). Choose those in its subfolders with include. "
                "Text and source files suit algorithm.name: sft."
            )
        log.info("%s reads %s from %s.", key, ", ".join(file.name for file in files), path)
        return files
    if not path.exists():
        nearby = [file.name for file in _data_files(path.parent)[:20]] if path.parent.is_dir() else []
        remedy = did_you_mean(path.name, nearby) if nearby else "A path in a recipe is relative to the recipe."
        raise InputError(f"{key}: {path} does not exist. {remedy}")
    if path.suffix.lower() not in READERS or not path.is_file():
        raise InputError(f"{key}: {path} is not a kind of file that trimtab reads. Save it as one of {kinds}.")
    return [path]


def _data_files(folder: Path) -> list[Path]:
    visible = (file for file in folder.iterdir() if not file.name.startswith((".", "~$")))
    return sorted(file for file in visible if file.suffix.lower() in READERS and file.is_file())


def _hub_table(name: str, source: Source, key: str) -> Table:
    try:
        import datasets
    except ImportError:
        raise InputError(
            f"{key}: {name} is not a local file, and hub datasets need one more package: pip install datasets"
        ) from None
    name, _, named_split = name.partition(":")  # As hud writes it.
    if named_split and source.split not in (None, named_split):
        raise InputError(f"{key}: it names the split {named_split}, and {key}.split is {source.split}. Keep one.")
    split = named_split or source.split or ("test" if key == "data.eval" else "train")
    try:
        return _listed(datasets.load_dataset(name, source.subset, split=split), f"{name} ({split})")
    except Exception as error:
        raise InputError(
            f"{key}: {name} is not a local file or folder, and could not be loaded from the hub: {first_line(error)} "
            f"Check the name, {key}.subset and {key}.split."
        ) from None
