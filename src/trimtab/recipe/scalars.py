"""A recipe's scalars as the user wrote them, and how they become numbers, booleans and absolute paths."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from trimtab.recipe.registry import GENERATED_ROWS, READERS, format_suffix

_HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+(:[\w-][\w\[\]:%+-]*)?)?")
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]*)")
_FLOAT = re.compile(r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")


class RawScalar(str):
    """The text of a scalar, with where it was written. The schema decides its type later.

    So `dir: 2026-01-02` and `dir: 1.10` name folders, and are not read as a date and a number.
    """

    origin: str  # Such as `job.yaml line 3`, for errors.
    folder: Path  # What a relative path starts from.
    quoted: bool

    @classmethod
    def at(cls, text: str, origin: str, folder: Path, *, quoted: bool = False) -> Self:
        scalar = cls(text)
        scalar.origin, scalar.folder, scalar.quoted = origin, folder, quoted
        return scalar


def infer_types(value: Any) -> Any:
    """Convert raw scalars to booleans, numbers or text as YAML would, for values that have no type in the schema."""
    if isinstance(value, Mapping):
        return {key: infer_types(item) for key, item in value.items()}
    if isinstance(value, list):
        return [infer_types(item) for item in value]
    if not isinstance(value, RawScalar):
        return value
    if not value.quoted:
        if value.lower() in ("true", "false"):
            return value.lower() == "true"
        if _FLOAT.fullmatch(value):
            return int(value) if _INTEGER.fullmatch(value) else float(value)
    return str(value)


def resolve_path(text: str, written_in: object = None) -> str:
    """Make a path absolute. It starts from the folder of the raw scalar `written_in`, or else of `text` itself."""
    if text.startswith("${"):
        return str(text)
    folder = getattr(text if written_in is None else written_in, "folder", Path.cwd())
    if not os.path.exists(folder / text):  # noqa: PTH110 (Path.exists raises on a name that is too long)
        text = text.replace("\\", "/")
    return os.path.normpath(folder / os.path.expanduser(text))  # noqa: PTH111 (Path.expanduser raises on ~nobody)


def resolve_path_or_hub_id(text: str) -> str:
    """Make a local path absolute, and return a Hub id unchanged. A name that could be both is local if it exists."""
    path = resolve_path(text)
    could_be_id = _HUB_ID.fullmatch(text) and format_suffix(text) not in READERS
    if text in GENERATED_ROWS or (could_be_id and not os.path.exists(path)):  # noqa: PTH110
        return str(text)
    return path
