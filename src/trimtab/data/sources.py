"""From an entry of `data.train` or `data.eval` to the tables that it names."""

import logging
import pkgutil
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from trimtab.core.errors import InputError, did_you_mean, first_line
from trimtab.data.table import Table
from trimtab.recipe.data_keys import Source
from trimtab.recipe.scalars import anchor_unless_hub_id
from trimtab.recipe.tables import GENERATED_ROWS, READERS
from trimtab.recipe.variables import expand

log = logging.getLogger(__name__)


class Listed:
    """Rows that something else already indexes: a Python sequence, or a hub dataset."""

    def __init__(self, rows: Any, name: str) -> None:
        self._rows, self._name = rows, name

    def scan(self) -> Iterator[tuple[int, int, Any]]:
        return ((index, index + 1, row) for index, row in enumerate(self._rows))

    def fetch(self, locator: int) -> Any:
        return self._rows[locator]

    def where(self, number: int) -> str:
        return f"{self._name} row {number}"


def open_tables(source: Source, key: str, column_hints: Collection[str]) -> list[Table]:
    name = anchor_unless_hub_id(expand(source.path, key)) if isinstance(source.path, str) else None
    if name and name not in GENERATED_ROWS and not Path(name).is_absolute():
        return [_hub_table(name, source, key)]
    if source.subset or source.split:
        raise InputError(f"{key}: subset and split apply only to a hub dataset. Remove them, and name the file itself.")
    if name is None:
        return [Listed(source.path, key)]
    if name in GENERATED_ROWS:
        return [Listed(pkgutil.resolve_name(GENERATED_ROWS[name])(), name)]
    try:
        files = _files(Path(name), key)
        return [pkgutil.resolve_name(READERS[file.suffix.lower()])(file, column_hints) for file in files]
    except OSError as error:
        raise InputError(f"{key}: cannot read {error.filename}: {error.strerror}.") from None


def _files(path: Path, key: str) -> list[Path]:
    kinds = ", ".join(READERS)
    if path.is_dir():
        if not (files := _data_files(path)):
            raise InputError(f"{key}: the folder {path} holds no data file ({kinds}).")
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
    split = source.split or ("test" if key == "data.eval" else "train")
    try:
        return Listed(datasets.load_dataset(name, source.subset, split=split), f"{name} ({split})")
    except Exception as error:
        raise InputError(
            f"{key}: {name} is not a local file or folder, and could not be loaded from the hub: {first_line(error)} "
            f"Check the name, {key}.subset and {key}.split."
        ) from None
