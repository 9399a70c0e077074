"""Writing so that a kill or a power cut at any moment leaves the old content or the new."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any


def partial_name(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def write_text(path: Path, text: str) -> None:
    partial = partial_name(path)
    partial.write_text(text, encoding="utf-8", newline="\n")
    sync(partial)
    partial.replace(path)


def sync(path: Path) -> None:
    if path.is_dir() and os.name == "nt":  # Windows cannot open a folder.
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON, which every language can read: a number that is not finite becomes null."""
    return json.dumps(_finite(value), indent=indent, default=str) + "\n"


def _finite(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
