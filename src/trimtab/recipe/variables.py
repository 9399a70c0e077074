"""Expands `${VARIABLE}` from the environment, and keeps the values out of logs and records.

A recipe holds the variable as written. It is expanded only where the value is used.
"""

import json
import os
import re
from collections.abc import Callable, Mapping
from typing import Any, Self
from urllib.parse import quote, unquote

from trimtab.core.errors import InputError
from trimtab.core.text import pattern_of_any
from trimtab.recipe.credentials import credentials_in

_VARIABLE = re.compile(r"\$\{([A-Za-z_]\w*)\}")
_WITH_DEFAULT = re.compile(r"\$\{([A-Za-z_]\w*)(?::-?([^}]*))?\}")
_SECRET_VARIABLE = re.compile(r"\$\{(\w*(?:KEY|TOKEN|SECRET|PASSWORD|AUTH|CREDENTIALS?)(?:_\w*)?)\}", re.IGNORECASE)
_SHORTEST_SECRET = 6  # Hiding a value such as "1" would mangle every number in the log.


def expand_variables(value: Any, key: str) -> Any:
    """Expand the variables in all the text within `value`. One that is not set is an error at the recipe key `key`."""

    def look_up(match: re.Match[str]) -> str:
        if match[1] not in os.environ:
            problem = f"the environment variable {match[1]} is not set."
            raise InputError(problem, key=key, remedy="Set it, or write the value.")
        return os.environ[match[1]]

    return _map_text(value, lambda text: _VARIABLE.sub(look_up, text))


def expand_task_variables(text: str) -> str:
    """Expand variables as a hud task does: one that is not set is empty, unless it is `${VARIABLE:default}`."""
    return _WITH_DEFAULT.sub(lambda match: os.environ.get(match[1], match[2] or ""), text)


def without_secrets(args: Any, key: str) -> Any:
    """Expand the variables in a function's arguments, except for credentials, which do not affect its results."""
    if isinstance(args, Mapping):
        return {name: without_secrets(v, key) for name, v in args.items() if name not in ("api_key", "headers")}
    if isinstance(args, list):
        return [without_secrets(value, key) for value in args]
    return expand_variables(_SECRET_VARIABLE.sub(r"\1", args), key) if isinstance(args, str) else args


def unset_variables(text: str) -> set[str]:
    return set(_VARIABLE.findall(text)) - os.environ.keys()


class Secrets:
    """Redacts output, by replacing the value of each variable or credential of a recipe with its `${VARIABLE}`."""

    def __init__(self, recipe_text: str, credentials: Mapping[str, str] | None = None) -> None:
        """`credentials` are values that the recipe spells out, by the name that stands for each."""
        values = {name: os.environ.get(name, "") for name, _ in _WITH_DEFAULT.findall(recipe_text)}
        self._names = {
            form: name
            for name, value in {**values, **(credentials or {})}.items()
            for form in _printed_forms(value)
            if len(form) >= _SHORTEST_SECRET
        }
        self._pattern = re.compile(pattern_of_any(self._names))

    @classmethod
    def of(cls, tree: Mapping[str, Any]) -> Self:
        """Return the secrets of a recipe's tree: its variables, and the credentials that it spells out."""
        return cls(str(tree), credentials_in(tree))

    def hide(self, value: Any) -> Any:
        return _map_text(value, self._hide_text) if self._names else value

    def _hide_text(self, text: str) -> str:
        return self._pattern.sub(lambda match: f"${{{self._names[match[0]]}}}", text)


def _printed_forms(value: str) -> set[str]:
    """Return the ways a value may be printed: stripped, with other line ends, line by line, escaped or URL-encoded."""
    whole = value.strip()
    lines = [line.strip() for line in whole.splitlines()]
    forms = set()
    for text in {whole, "\n".join(lines), *lines}:
        content = text.encode(errors="surrogateescape")
        forms |= {text, repr(text)[1:-1], repr(content)[2:-1], quote(content, safe=""), quote(content), unquote(text)}
        forms |= {json.dumps(text)[1:-1], json.dumps(text, ensure_ascii=False)[1:-1]}
    return forms


def _map_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {_map_text(key, change): _map_text(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_text(item, change) for item in value]
    if type(value) is tuple:
        return tuple(_map_text(item, change) for item in value)
    return value
