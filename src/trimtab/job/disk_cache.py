"""Keeps results that are slow to compute in the user's cache folder, which is always safe to delete."""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter

from trimtab.core.runtime import cache_folder

_PACKAGE = Path(__file__).parents[1]
_Result = TypeVar("_Result")
_validator_for = cache(TypeAdapter)


def disk_cached(key: object, result_type: Any, compute: Callable[[], _Result]) -> _Result:
    """Return the result that is stored under the `repr` of `key`, or compute it and store it as JSON.

    A file that is damaged, half written or not a valid `result_type` counts as missing.
    """
    path = versioned_folder() / f"{digest(key)}.json"
    with suppress(OSError, ValueError, RecursionError):
        stored: _Result = _validator_for(result_type).validate_python(json.loads(path.read_bytes()))
        return stored
    result = compute()
    write_cache_file(path, result)
    return result


def write_cache_file(path: Path, value: object) -> None:
    """Write a value as JSON. A cache that cannot be written is not an error."""
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(value, default=asdict))


def versioned_folder() -> Path:
    """Return the cache folder for this source code and these versions of torch, transformers and peft."""
    return cache_folder() / _code_digest(_PACKAGE)


def digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode(errors="replace")).hexdigest()[:32]


@cache
def _code_digest(package: Path) -> str:
    """Hash all the Python and C sources, since a change to any can change a trace or the self-check's verdict."""
    sources = [path.read_bytes() for path in sorted(package.rglob("*")) if path.suffix in (".py", ".c", ".h")]
    return digest(hashlib.sha256(b"".join(sources)).digest(), *map(version, ("torch", "transformers", "peft")))[:12]
