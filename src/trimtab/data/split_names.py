"""Which split a file belongs to, by the names that the `datasets` package knows."""

import logging
import re
from collections.abc import Collection, Sequence
from pathlib import Path, PurePosixPath

from trimtab.core.errors import InputError
from trimtab.core.text import excerpt
from trimtab.recipe.data import SourceConfig

log = logging.getLogger(__name__)

_SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "dev", "val"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_BETWEEN_WORDS = re.compile(r"[-._ 0-9]+")


def split_of(name: str) -> str | None:
    """The split that a relative path names. A folder's name comes before the file's, and in a name, the last word."""
    for part in PurePosixPath(name.lower()).parts:
        if splits := [_SPLIT_OF_WORD[word] for word in _BETWEEN_WORDS.split(part) if word in _SPLIT_OF_WORD]:
            return splits[-1]
    return None


def choose_split(splits: Collection[str], wanted: str | None, key: str, folder: Path) -> str:
    """The split that the source names. By default `train`, and under `data.eval`, `test` or else `validation`."""
    preferred = [wanted] if wanted else ["test", "validation"] if key == "data.eval" else ["train"]
    for name in preferred:
        meaning = _SPLIT_OF_WORD.get(name, name)
        synonyms = [split for split in splits if _SPLIT_OF_WORD.get(split) == meaning]
        if name in splits or synonyms:
            return name if name in splits else synonyms[0]
    raise InputError(
        f"{key}: {folder} has no {' or '.join(preferred)} split (found: {', '.join(splits) or 'none'}). "
        "Name a file, or choose with split, as in {path: FOLDER, split: validation}."
    )


def files_of_split(names: Sequence[str], source: SourceConfig, key: str, folder: Path) -> list[str]:
    """The files of a folder that a source reads. If none is named after a split, that is all of them."""
    splits = {name: split_of(name) for name in names}
    found = sorted({split for split in splits.values() if split})
    unnamed = [name for name in names if splits[name] is None]
    if source.split == "all" or (not source.split and (not found or (source.include and len({*splits.values()}) == 1))):
        return list(names)
    has_default = "train" in found if key != "data.eval" else found != ["train"]
    if not source.split and not has_default and unnamed:
        chosen = set(unnamed)
    else:
        split = choose_split(found, source.split, key, folder)
        chosen = {name for name in names if splits[name] == split}
    if source.include and not source.split:  # The user has chosen these files, and no name says otherwise.
        chosen |= {*unnamed, *(name for name in names if name in source.include)}
    if others := [name for name in names if name not in chosen and splits[name]]:
        log.info("%s leaves out the files of other splits: %s.", key, excerpt(", ".join(others), 300))
    if passed_over := [name for name in unnamed if name not in chosen]:
        log.warning(
            "%s leaves out %s, since other files in %s are named after the split. To read those too, list them.",
            *(key, excerpt(", ".join(passed_over), 300), folder),
        )
    return [name for name in names if name in chosen]
