"""What the New page asks and is told, and the data files that it offers. `new_recipe_tasks.py` does the work."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count, islice
from pathlib import Path

from trimtab.core.errors import InputError
from trimtab.recipe.registry import COMPRESSIONS, READERS, format_suffix

UPLOAD_SUFFIXES = (*READERS, ".txt", ".md", *COMPRESSIONS)
_MAX_LISTED_FILES = 12
_MAX_FOLDERS = 200
_MODEL_AND_RUN_FILES = {"config.json", "adapter_config.json", "summary.json"}


@dataclass(frozen=True, kw_only=True)
class NewRecipeAnswers:
    """The user's answers to the questions of `trimtab init`. None accepts what it proposes."""

    data: str = ""
    sheet: str = ""
    encoding: str = ""
    prompt: str | None = None
    """Here and for the other two columns, "" stands for no column."""
    suffix: str | None = None
    answer: str | None = None
    model: str = ""
    algorithm: str | None = None
    reward: str | None = None
    reward_args: Mapping[str, str] = field(default_factory=dict)
    system: str | None = None


@dataclass
class NewRecipeChoices:
    """What there is to choose from, and what is chosen. It is filled in as far as the data can be read."""

    sheets: Sequence[str] = ()
    columns: Sequence[str] = ()
    cells: Sequence[Sequence[str]] = ()
    """The first rows, for a table."""
    roles: Mapping[str, str] = field(default_factory=dict)
    """The `prompt`, `suffix` and `answer` columns, unless there is nothing to choose."""
    reason: str = ""
    algorithms: Mapping[str, str] = field(default_factory=dict)
    algorithm: str = ""
    rewards: Mapping[str, str] = field(default_factory=dict)
    reward: str = ""
    questions: Mapping[str, str] = field(default_factory=dict)
    """What the reward still has to be told, by the key in `reward_args`."""
    problem: str = ""


def find_data_files() -> list[str]:
    """Return some files of rows in the working folder and two levels below it, apart from those of models and runs."""
    found: list[Path] = []
    for folder, subfolders, names in islice(os.walk("."), _MAX_FOLDERS):
        is_skipped = folder != "." and not _MODEL_AND_RUN_FILES.isdisjoint(names)
        is_last = is_skipped or len(Path(folder).parts) >= 2
        subfolders[:] = [] if is_last else sorted(name for name in subfolders if not name.startswith((".", "__")))
        if not is_skipped:
            found += [Path(folder, n) for n in names if format_suffix(n) in READERS and not n.startswith((".", "~$"))]
    return [path.as_posix() for path in sorted(found, key=lambda path: (len(path.parts), path))[:_MAX_LISTED_FILES]]


def store_upload(name: str, content: bytes) -> str:
    """Save an uploaded file in the working folder, and return its path. No other file is ever replaced."""
    name = Path(name.replace("\\", "/")).name.lstrip(".~$")
    if not name.lower().endswith(UPLOAD_SUFFIXES) or "${" in name or not name.isprintable():
        raise InputError(f"Choose a file with a plain name that ends in one of {', '.join(UPLOAD_SUFFIXES)}.")
    stem, dot, suffixes = name.partition(".")
    names = (name if number == 1 else f"{stem}-{number}{dot}{suffixes}" for number in count(1))
    try:
        file = next(path for path in map(Path, names) if not os.path.lexists(path) or _holds(path, content))
        if not file.exists():
            file.write_bytes(content)
    except OSError as error:
        raise InputError(f"{name} cannot be saved in {Path.cwd()}: {error.strerror}.") from None
    return file.name


def _holds(file: Path, content: bytes) -> bool:
    return file.is_file() and file.stat().st_size == len(content) and file.read_bytes() == content
