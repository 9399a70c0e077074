"""`${VARIABLE}` stays as written in a recipe, and is filled in from the environment where the value is used."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from trimtab.core.errors import InputError

_VARIABLE = re.compile(r"\$\{([A-Za-z_]\w*)\}")
_WITH_DEFAULT = re.compile(r"\$\{([A-Za-z_]\w*)(?::-?([^}]*))?\}")
_SHORTEST_SECRET = 6  # Hiding a value such as "1" would mangle every number in the log.


def expand(value: Any, key: str) -> Any:
    def look_up(found: re.Match[str]) -> str:
        if found[1] not in os.environ:
            raise InputError(f"{key}: the environment variable {found[1]} is not set. Set it, or write the value.")
        return os.environ[found[1]]

    return _map_text(value, lambda text: _VARIABLE.sub(look_up, text))


def fill_for_task(text: str) -> str:
    """As hud documents it: a variable that is not set is empty, unless it is written `${VARIABLE:default}`."""
    return _WITH_DEFAULT.sub(lambda found: os.environ.get(found[1], found[2] or ""), text)


def unset_in(text: str) -> set[str]:
    return set(_VARIABLE.findall(text)) - os.environ.keys()


class Secrets:
    """Puts `${VARIABLE}` back wherever the value of one that the recipe uses turns up in output."""

    def __init__(self, recipe_text: str) -> None:
        values = {os.environ.get(name, ""): name for name, _ in _WITH_DEFAULT.findall(recipe_text)}
        self._names = {v: values[v] for v in sorted(values, key=len, reverse=True) if len(v) >= _SHORTEST_SECRET}

    def hide(self, value: Any) -> Any:
        return _map_text(value, self._hide_text) if self._names else value

    def _hide_text(self, text: str) -> str:
        for secret, name in self._names.items():
            text = text.replace(secret, f"${{{name}}}")
        return text


def _map_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {_map_text(key, change): _map_text(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_text(item, change) for item in value]
    return value
