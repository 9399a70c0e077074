"""Values as they were typed, until the schema knows what they are meant to be."""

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
    """A scalar that remembers where it came from.

    Keeping the text lets `dir: 2026-01-02` and `dir: 1.10` name the folders that they spell.
    """

    origin: str
    folder: Path
    quoted: bool

    @classmethod
    def at(cls, text: str, origin: str, folder: Path, *, quoted: bool = False) -> Self:
        typed = cls(text)
        typed.origin, typed.folder, typed.quoted = origin, folder, quoted
        return typed


def infer_types(value: Any) -> Any:
    """Give YAML's meaning to values for which the schema has no type, such as a reward's arguments."""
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


def resolve_path(text: str, typed: object = None) -> str:
    """The absolute form of a path, from the folder that `typed` (by default `text`) was written in."""
    if text.startswith("${"):
        return str(text)
    folder = getattr(text if typed is None else typed, "folder", Path.cwd())
    if not os.path.exists(folder / text):  # noqa: PTH110 (Path.exists raises on a name that is too long)
        text = text.replace("\\", "/")
    return os.path.normpath(folder / os.path.expanduser(text))  # noqa: PTH111 (Path.expanduser raises on ~nobody)


def resolve_path_or_hub_id(text: str) -> str:
    """Afterwards a local file or folder is absolute, and a hub id is not."""
    path = resolve_path(text)
    could_be_id = _HUB_ID.fullmatch(text) and format_suffix(text) not in READERS
    if text in GENERATED_ROWS or (could_be_id and not os.path.exists(path)):  # noqa: PTH110
        return str(text)
    return path
