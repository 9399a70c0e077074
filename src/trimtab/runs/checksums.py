"""Checksums of the files of a checkpoint or of `model/`, which show whether they are still as they were written."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import xxhash
from safetensors import SafetensorError, safe_open

from trimtab.core.errors import first_line
from trimtab.runs.files import fsync, to_json, write_atomically

CHECKSUMS = "checksums.json"
_ALGORITHM = "xxh3_128"
_THREADS = 4


def files_in(folder: Path) -> list[str]:
    """List the files and links at any depth, by their paths from `folder`."""
    paths = (path for path in folder.rglob("*") if path.is_symlink() or path.is_file())
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def seal(folder: Path) -> None:
    """Flush the folder's files to disk and record their checksums, which are computed while the flush waits."""
    names = files_in(folder)
    with ThreadPoolExecutor(_THREADS) as pool:
        digests = pool.map(_digest, [folder / name for name in names])
        for name in names:
            fsync(folder / name)
        write_atomically(folder / CHECKSUMS, to_json({_ALGORITHM: dict(zip(names, digests, strict=True))}, indent=2))
    fsync(folder)


def find_damage(folder: Path, prefix: str = "") -> str | None:
    """Describe the first damaged file whose name starts with `prefix`, or return None if all are whole.

    Files that were added later do not count. A folder from before checksums is only checked to be readable.
    """
    try:
        recorded = json.loads((folder / CHECKSUMS).read_bytes())[_ALGORITHM]
        expected = {name: digest for name, digest in recorded.items() if name.startswith(prefix)}
    except FileNotFoundError:
        return _find_unreadable(folder, prefix)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return f"{CHECKSUMS} is not readable"
    if missing := sorted(expected.keys() - set(files_in(folder))):
        return f"{missing[0]} is missing"
    try:
        with ThreadPoolExecutor(_THREADS) as pool:
            digests = dict(zip(expected, pool.map(_digest, [folder / name for name in expected]), strict=True))
    except OSError as error:
        return f"a file is not readable ({first_line(error)})"
    return next((f"{name} does not match its checksum" for name in expected if digests[name] != expected[name]), None)


def _find_unreadable(folder: Path, prefix: str) -> str | None:
    for path in sorted(folder.glob(f"{prefix}*")):
        try:
            if path.suffix == ".safetensors":
                safe_open(path, "numpy", backend="pread")
            elif path.suffix == ".json":
                json.loads(path.read_bytes())
        except (OSError, ValueError, SafetensorError) as error:
            return f"{path.name} is not readable ({first_line(error)[:200]})"
    return None


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
