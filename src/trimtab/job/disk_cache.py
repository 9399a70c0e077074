"""Results that are slow to work out, kept in the user's cache folder. It is always safe to delete."""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from trimtab.core.runtime import cache_folder
from trimtab.cpu_kernels.build import library_path


def disk_cached(key: object, compute: Callable[[], Any]) -> Any:
    """`key` is told from others by its repr. The result must be JSON."""
    folder = versioned_folder()
    path = folder / f"{digest(key)}.json"
    with suppress(OSError, ValueError):  # One that is damaged or half written is worked out again.
        return json.loads(path.read_bytes())
    result = compute()
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(result))
    return result


def versioned_folder() -> Path:
    """The part of the cache for this source code and these versions of torch, transformers and peft."""
    return cache_folder() / f"{_code()}-{'compiled' if library_path() else 'stock'}"


def digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode(errors="replace")).hexdigest()[:32]


@cache
def _code() -> str:
    """A trace is of the code that made it."""
    sources = [path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))]
    return digest(hashlib.sha256(b"".join(sources)).digest(), *map(version, ("torch", "transformers", "peft")))[:12]
