"""Reads JSON-like values whose structure has not been validated."""

from collections.abc import Mapping
from typing import Any


def get_nested(tree: object, *keys: str) -> Any:
    """Return a value from nested mappings, or None if any level is missing or is not a mapping."""
    for key in keys:
        tree = tree.get(key) if isinstance(tree, Mapping) else None
    return tree
