"""Chooses the files to read when `data.train` or `data.eval` names a folder.

A folder gives either the rows of its data files, or each of its files as one document. File names are relative to the
folder, with forward slashes. Splits are recognized by the names that the `datasets` package uses.
"""

import logging
import os
import re
import shutil
import subprocess
from collections.abc import Collection, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path, PurePosixPath

from trimtab.core.errors import InputError
from trimtab.core.text import excerpt
from trimtab.data.images import IMAGE_SUFFIXES
from trimtab.data.readers.text import TEXT_SUFFIXES, is_readme_or_license
from trimtab.recipe.data import SourceConfig
from trimtab.recipe.registry import READERS, format_suffix

log = logging.getLogger(__name__)

_DATASET_METADATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json")
_GENERATED_FOLDERS = ("__pycache__", "node_modules")
_SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "dev", "val"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_WORD_SEPARATOR = re.compile(r"[-._ 0-9]+")


class SourceFolder:
    """The folder that a source names under the recipe key `key`.

    With `flat: true`, a file's name chooses no split, and compressed files and workbooks are not data files.
    """

    def __init__(self, path: Path, source: SourceConfig, key: str) -> None:
        self._path, self._source, self._key = path, source, key

    def holds_rows(self) -> bool:
        """Whether a job that also accepts plain text should read the rows of the folder's data files."""
        names = list(_matching(self._visible_files(), self._source.include))
        data = sorted(filter(self._is_data, names))
        others = [name for name in names if not self._is_data(name) and not _accompanies_data(name)]
        if not data or not others:
            return bool(data)
        if self._source.flat or self._source.include:
            return False
        top_level = [name for name in data if "/" not in name]
        # A JSON file is as likely to hold settings, such as train_config.json, unless the names say otherwise.
        has_splits = len({_split_of(name) for name in top_level} - {None}) > 1
        tables = [
            name
            for name in top_level
            if format_suffix(name) != ".json" or _stem(name) == "train" or (has_splits and _split_of(name) == "train")
        ]
        if any(_split_of(name) == "train" for name in tables):
            return True
        tables += [name for name in data if name.startswith("data/") and _split_of(name) == "train"]
        if tables:
            raise self._error(
                f"{self._path} holds both rows ({tables[0]}) and other files ({min(others)}).",
                "To learn from the rows, name their file. "
                "To learn from files as plain text, choose them with include, such as include: '*'.",
            )
        return False

    def data_files(self) -> list[str]:
        """Return the files whose rows are read, in order of name."""
        if self._source.include:
            names = self._included(filter(self._is_data, self._visible_files()), "data file")
        else:
            files = (file for file in self._path.iterdir() if not is_hidden(file.name))
            names = sorted(file.name for file in files if self._is_data(file.name) and file.is_file())
        if not self._source.flat:
            names = self._without_copies([name for name in names if PurePosixPath(name).name not in _DATASET_METADATA])
            if not self._source.include and not names:
                names = self._splits_in_subfolders()
        if not names:
            remedy = "Choose those in its subfolders with include. Text and source files suit algorithm.name: sft."
            raise self._error(f"the folder {self._path} holds no data file ({', '.join(READERS)}).", remedy)
        return names if self._source.flat else self._files_of_split(names)

    def text_files(self) -> list[str]:
        """Return the files that are read as documents. A corpus such as train.txt and test.txt has splits."""
        tracked = self._tracked_files()
        names = self._included(tracked or self._visible_files(), "tracked file" if tracked else "file")
        corpus = [name for name in names if not is_readme_or_license(name)]
        splits = {_split_of(name) if format_suffix(name) in TEXT_SUFFIXES else None for name in corpus}
        if not self._source.flat and (self._source.split or ("train" in splits and None not in splits)):
            return self._files_of_split(corpus)
        return names

    def _error(self, problem: str, remedy: str | None = None) -> InputError:
        return InputError(problem, key=self._key, remedy=remedy)

    def _is_data(self, name: str) -> bool:
        return _is_plain_data(name) if self._source.flat else format_suffix(name) in READERS

    def _included(self, names: Iterable[str], noun: str) -> list[str]:
        """Apply `include`, and refuse a pattern that matches nothing."""
        chosen = sorted(_matching(names, self._source.include))
        for pattern in self._source.include:
            if not any(_matching(chosen, [pattern])):
                raise self._error(f"include: {pattern} matches no {noun} in {self._path}.", "Correct it, or remove it.")
        return chosen

    def _without_copies(self, names: Sequence[str]) -> list[str]:
        """Leave out a.jsonl.gz or a.xlsx beside a.jsonl, since one was made from the other."""
        originals = {_stem(name): name for name in names if _is_plain_data(name)}
        copies = {name for name in names if not _is_plain_data(name) and _stem(name) in originals}
        for name in sorted(copies):
            log.info("%s leaves out %s, as a copy of %s.", self._key, name, originals[_stem(name)])
        return [name for name in names if name not in copies]

    def _splits_in_subfolders(self) -> list[str]:
        """Find files such as data/train-00000-of-00001.parquet or train/a.jsonl, as in a copy of a hub dataset."""
        names = sorted(name for name in self._visible_files() if self._is_data(name) and _split_of(name))
        subsets = sorted({top for name in names if not _split_of(top := name.partition("/")[0])})
        if len(subsets) > 1:
            raise self._error(f"{self._path} holds several datasets: {', '.join(subsets)}.", "Name the folder of one.")
        return self._without_copies(names)

    def _files_of_split(self, names: list[str]) -> list[str]:
        """Return the files of the source's split. If no file is named after a split, that is all of them."""
        wanted, include = self._source.split, self._source.include
        splits = {name: _split_of(name) for name in names}
        available = sorted({split for split in splits.values() if split})
        unnamed = [name for name in names if splits[name] is None]
        if wanted == "all" or (not wanted and (not available or (include and len({*splits.values()}) == 1))):
            return names
        has_default_split = available != ["train"] if self._key == "data.eval" else "train" in available
        if not wanted and not has_default_split and unnamed:
            chosen = set(unnamed)
        else:
            split = choose_split(available, wanted, self._key, self._path)
            chosen = {name for name in names if splits[name] == split}
        if include and not wanted:  # The user has chosen these files, and no name says otherwise.
            chosen |= {*unnamed, *(name for name in names if name in include)}
        if other_splits := [name for name in names if name not in chosen and splits[name]]:
            log.info("%s leaves out the files of other splits: %s.", self._key, excerpt(", ".join(other_splits), 300))
        if left_out := [name for name in unnamed if name not in chosen]:
            text = "%s leaves out %s, since other files in %s are named after the split. To read those too, list them."
            log.warning(text, self._key, excerpt(", ".join(left_out), 300), self._path)
        return [name for name in names if name in chosen]

    def _visible_files(self) -> Iterator[str]:
        """Yield every file below the folder, except hidden ones, installed packages and the folders of runs."""
        for parent_name, folders, files in os.walk(self._path):
            parent = Path(parent_name)
            folders[:] = [name for name in folders if not is_hidden(name) and not _is_generated(parent / name)]
            yield from ((parent / name).relative_to(self._path).as_posix() for name in files if not is_hidden(name))

    def _tracked_files(self) -> list[str]:
        """Return the files that git tracks. There are none outside a repository, or in an ignored part of one."""
        resolved = self._path.resolve()
        if not any((parent / ".git").exists() for parent in (resolved, *resolved.parents)):
            return []
        names = {os.fsdecode(name) for name in self._git_ls_files().split(b"\0") if name}
        if not names and (self._path / ".git").exists():
            raise self._error(f"git tracks no file in {self._path}.", "Choose the files to learn from with git add.")
        is_run = cache(lambda parent: _is_run_folder(self._path / parent))
        return [name for name in names if not any(map(is_run, PurePosixPath(name).parents))]

    def _git_ls_files(self) -> bytes:
        if (git := shutil.which("git")) is None:
            problem = f"{self._path} is in a git repository, and git is needed to list its files."
            raise self._error(problem, "Install git.")
        # A repository's config can name commands: a file monitor, hooks, and transports that fetch missing objects.
        run_nothing = ["-c", "core.fsmonitor=", "-c", f"core.hooksPath={os.devnull}", "--no-pager"]
        # Inside a git hook, variables such as GIT_DIR point at another repository.
        inherited = {n: v for n, v in os.environ.items() if not n.startswith("GIT_") or n.startswith("GIT_CONFIG")}
        result = subprocess.run(
            [git, "-C", str(self._path), *run_nothing, "--no-optional-locks", "ls-files", "--cached", "-z"],
            env=inherited | {"GIT_ALLOW_PROTOCOL": "", "GIT_NO_LAZY_FETCH": "1"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=False,
        )
        if result.returncode:
            raise self._error(f"git cannot list the files in {self._path}:\n{os.fsdecode(result.stderr).strip()}")
        return result.stdout


def choose_split(splits: Collection[str], wanted: str | None, key: str, folder: Path) -> str:
    """Return the one of `splits` to read. The default is `train`, and under `data.eval`, `test` or `validation`."""
    defaults = ["test", "validation"] if key == "data.eval" else ["train"]
    preferred = [wanted] if wanted else defaults
    for name in preferred:
        if name in splits:
            return name
        if synonyms := [split for split in splits if _SPLIT_OF_WORD.get(split) == _SPLIT_OF_WORD.get(name, name)]:
            return synonyms[0]
    problem = f"{folder} has no {' or '.join(preferred)} split (found: {', '.join(splits) or 'none'})."
    remedy = "Name a file, or choose with split, as in {path: FOLDER, split: validation}."
    raise InputError(problem, key=key, remedy=remedy)


def is_hidden(name: str) -> bool:
    """Whether this is the name of a dotfile, or of the lock file of an open Office document."""
    return name.startswith((".", "~$"))


def _split_of(name: str) -> str | None:
    """Return the split that a path names. A folder's name wins over the file's, and within a name the last word."""
    for part in PurePosixPath(name.lower()).parts:
        if splits := [_SPLIT_OF_WORD[word] for word in _WORD_SEPARATOR.split(part) if word in _SPLIT_OF_WORD]:
            return splits[-1]
    return None


def _is_plain_data(name: str) -> bool:
    """Whether this is a data file that is neither compressed nor a workbook."""
    return PurePosixPath(name).suffix.lower() in READERS.keys() - {".xlsx"}


def _accompanies_data(name: str) -> bool:
    return is_readme_or_license(name) or PurePosixPath(name).suffix.lower() in IMAGE_SUFFIXES


def _stem(name: str) -> str:
    """Return the name in lower case, without the suffixes of its format and its compression."""
    return name.lower().rpartition(format_suffix(name))[0]


def _matching(names: Iterable[str], patterns: Sequence[str]) -> Iterator[str]:
    """Yield the names that some pattern matches, or all of them if there is no pattern."""
    globs = [_split_glob(pattern) for pattern in patterns]
    return (name for name in names if not globs or any(_matches(name.split("/"), glob) for glob in globs))


def _split_glob(pattern: str) -> list[str]:
    """Split a pattern at its slashes. As in .gitignore, one with no slash except at its end applies at any depth."""
    pattern = pattern.replace("\\", "/").rstrip("/")
    return list(PurePosixPath(pattern.lstrip("/")).parts) if "/" in pattern else ["**", pattern]


def _matches(parts: Sequence[str], glob: Sequence[str]) -> bool:
    if not glob:
        return True  # The rest of the name lies in a folder that matched.
    if glob[0] == "**":
        return any(_matches(parts[skipped:], glob[1:]) for skipped in range(len(parts)))
    return bool(parts) and fnmatchcase(parts[0], glob[0]) and _matches(parts[1:], glob[1:])


def _is_generated(folder: Path) -> bool:
    is_virtualenv = os.path.isfile(folder / "pyvenv.cfg")  # noqa: PTH113 (Path.is_file raises without permission)
    return folder.name in _GENERATED_FOLDERS or is_virtualenv or _is_run_folder(folder)


def _is_run_folder(folder: Path) -> bool:
    """A run's files change as it trains, so a run that read them could never resume."""
    try:
        summary = (folder / "summary.json").read_bytes()
    except OSError:
        return False
    return b'"format"' in summary and b'"trimtab"' in summary
