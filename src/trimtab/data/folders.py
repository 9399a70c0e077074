"""What a folder in `data.train` or `data.eval` means: the rows of its data files, or each of its files as text.

Names are relative to the folder. In a source with `flat: true`, a file's name chooses no split,
and compressed files and workbooks are not data files.
"""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath

from trimtab.core.errors import InputError
from trimtab.data.images import SUFFIXES
from trimtab.data.readers.folders import matching, tracked_files, visible_files
from trimtab.data.readers.text import TEXT_SUFFIXES, describes_data
from trimtab.data.split_names import files_of_split, split_of
from trimtab.recipe.data import SourceConfig
from trimtab.recipe.registry import READERS, format_suffix

log = logging.getLogger(__name__)

_METADATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json")


def is_dataset(folder: Path, source: SourceConfig, key: str) -> bool:
    """Whether a job that also takes plain text should read the rows of this folder's data files."""
    flat = bool(source.flat)
    names = list(matching(visible_files(folder), source.include))
    data = [name for name in names if _is_data(name, flat=flat)]
    others = [name for name in names if not _is_data(name, flat=flat) and not _goes_with_data(name)]
    if not data or not others:
        return bool(data)
    if flat or source.include:
        return False
    at_the_top = sorted(name for name in data if "/" not in name)
    # A JSON file is as likely to hold settings, such as train_config.json, unless the names say otherwise.
    has_splits = len({split_of(name) for name in at_the_top} - {None}) > 1
    tables = [
        name
        for name in at_the_top
        if format_suffix(name) != ".json" or _stem(name) == "train" or (has_splits and split_of(name) == "train")
    ]
    if any(split_of(name) == "train" for name in tables):
        return True
    tables += sorted(name for name in data if name.startswith("data/") and split_of(name) == "train")
    if tables:
        raise InputError(
            f"{key}: {folder} holds both rows ({tables[0]}) and other files ({min(others)}). To learn from the rows, "
            "name their file. To learn from files as plain text, choose them with include, such as include: '*'."
        )
    return False


def data_files(folder: Path, source: SourceConfig, key: str) -> list[str]:
    """The data files to read, in order of name."""
    flat = bool(source.flat)
    if source.include:
        below = (name for name in visible_files(folder) if _is_data(name, flat=flat))
        names = _included(below, source.include, "data file", folder, key)
    else:
        visible = (file for file in folder.iterdir() if not file.name.startswith((".", "~$")))
        names = sorted(file.name for file in visible if _is_data(file.name, flat=flat) and file.is_file())
    if not flat:
        names = _without_copies([name for name in names if PurePosixPath(name).name not in _METADATA], key)
        if not source.include and not names:
            names = _splits_in_subfolders(folder, key)
    if not names:
        raise InputError(
            f"{key}: the folder {folder} holds no data file ({', '.join(READERS)}). "
            "Choose those in its subfolders with include. Text and source files suit algorithm.name: sft."
        )
    return names if flat else files_of_split(names, source, key, folder)


def text_files(folder: Path, source: SourceConfig, key: str) -> list[str]:
    """The files to read as text. A corpus such as train.txt and test.txt has splits, and source code has none."""
    tracked = tracked_files(folder, key)
    noun = "tracked file" if tracked else "file"
    names = _included(tracked or visible_files(folder), source.include, noun, folder, key)
    corpus = [name for name in names if not describes_data(name)]
    splits = {split_of(name) if format_suffix(name) in TEXT_SUFFIXES else None for name in corpus}
    if not source.flat and (source.split or ("train" in splits and None not in splits)):
        return files_of_split(corpus, source, key, folder)
    return names


def _is_data(name: str, *, flat: bool) -> bool:
    if flat:
        return PurePosixPath(name).suffix.lower() in READERS.keys() - {".xlsx"}
    return format_suffix(name) in READERS


def _goes_with_data(name: str) -> bool:
    return describes_data(name) or PurePosixPath(name).suffix.lower() in SUFFIXES


def _stem(name: str) -> str:
    """The name in lower case, without the suffixes of its format and its compression."""
    return name.lower().rpartition(format_suffix(name))[0]


def _without_copies(names: Sequence[str], key: str) -> list[str]:
    """Leave out a.jsonl.gz or a.xlsx beside a.jsonl, since one was made from the other."""
    plain = {_stem(name): name for name in names if _is_data(name, flat=True)}
    copies = {name for name in names if not _is_data(name, flat=True) and _stem(name) in plain}
    for name in sorted(copies):
        log.info("%s leaves out %s, as a copy of %s.", key, name, plain[_stem(name)])
    return [name for name in names if name not in copies]


def _splits_in_subfolders(folder: Path, key: str) -> list[str]:
    """Files such as data/train-00000-of-00001.parquet or train/a.jsonl, as in a copy of a hub dataset."""
    names = sorted(name for name in visible_files(folder) if _is_data(name, flat=False) and split_of(name))
    subsets = sorted({top for name in names if not split_of(top := name.partition("/")[0])})
    if len(subsets) > 1:
        raise InputError(f"{key}: {folder} holds several datasets: {', '.join(subsets)}. Name the folder of one.")
    return _without_copies(names, key)


def _included(names: Iterable[str], include: Sequence[str], noun: str, folder: Path, key: str) -> list[str]:
    chosen = sorted(matching(names, include))
    for pattern in include:
        if not any(matching(chosen, [pattern])):
            raise InputError(f"{key}: include: {pattern} matches no {noun} in {folder}. Correct it, or remove it.")
    return chosen
