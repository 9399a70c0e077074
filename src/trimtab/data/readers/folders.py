"""Which files a folder stands for. Names are relative to the folder, with forward slashes."""

import os
import shutil
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path, PurePosixPath

from trimtab.core.errors import InputError

_NOT_THE_USERS = ("__pycache__", "node_modules")


def visible_files(folder: Path) -> Iterator[str]:
    """Every file below the folder, but for hidden ones, installed packages and the folders of runs."""
    for parent, folders, files in os.walk(folder):
        here = Path(parent)
        folders[:] = [name for name in folders if not _is_hidden(name) and not _is_generated(here / name)]
        yield from ((here / name).relative_to(folder).as_posix() for name in files if not _is_hidden(name))


def tracked_files(folder: Path, key: str) -> list[str] | None:
    """What git tracks below the folder. None outside a repository, and in a part of one that git leaves alone."""
    real = folder.resolve()
    if not any((parent / ".git").exists() for parent in (real, *real.parents)):
        return None
    names = {os.fsdecode(name) for name in _list_index(folder, key).split(b"\0") if name}
    if not names and (folder / ".git").exists():
        raise InputError(f"{key}: git tracks no file in {folder}. Choose the files to learn from with git add.")
    is_run = cache(lambda parent: _is_run(folder / parent))
    return [name for name in names if not any(map(is_run, PurePosixPath(name).parents))] or None


def matching(names: Iterable[str], patterns: Sequence[str]) -> Iterator[str]:
    """The names that some pattern matches; all of them if there is no pattern."""
    globs = [_segments(pattern) for pattern in patterns]
    return (name for name in names if not globs or any(_matches(name.split("/"), glob) for glob in globs))


def _segments(pattern: str) -> list[str]:
    """As in .gitignore, a pattern with no slash but at its end applies at any depth."""
    text = pattern.replace("\\", "/").rstrip("/")
    return list(PurePosixPath(text.lstrip("/")).parts) if "/" in text else ["**", text]


def _matches(parts: Sequence[str], glob: Sequence[str]) -> bool:
    if not glob:
        return True  # What is left of the name lies in a folder that matched.
    if glob[0] == "**":
        return any(_matches(parts[skipped:], glob[1:]) for skipped in range(len(parts)))
    return bool(parts) and fnmatchcase(parts[0], glob[0]) and _matches(parts[1:], glob[1:])


def _list_index(folder: Path, key: str) -> bytes:
    if (git := shutil.which("git")) is None:
        raise InputError(f"{key}: {folder} is in a git repository, and git is needed to list its files. Install git.")
    # A repository's config can name commands: a file monitor, hooks, and transports that fetch missing objects.
    harmless = ["-c", "core.fsmonitor=", "-c", f"core.hooksPath={os.devnull}", "--no-pager", "--no-optional-locks"]
    # Inside a git hook, variables such as GIT_DIR point at another repository.
    inherited = {n: v for n, v in os.environ.items() if not n.startswith("GIT_") or n.startswith("GIT_CONFIG")}
    listing = subprocess.run(
        [git, "-C", str(folder), *harmless, "ls-files", "--cached", "-z"],
        env=inherited | {"GIT_ALLOW_PROTOCOL": "", "GIT_NO_LAZY_FETCH": "1"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        check=False,
    )
    if listing.returncode:
        raise InputError(f"{key}: git cannot list the files in {folder}:\n{os.fsdecode(listing.stderr).strip()}")
    return listing.stdout


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "~$"))


def _is_generated(folder: Path) -> bool:
    return folder.name in _NOT_THE_USERS or os.path.isfile(folder / "pyvenv.cfg") or _is_run(folder)  # noqa: PTH113


def _is_run(folder: Path) -> bool:
    """A run's files change as it trains, so a run that read them could never resume."""
    try:
        summary = (folder / "summary.json").read_bytes()
    except OSError:
        return False
    return b'"format"' in summary and b'"trimtab"' in summary
