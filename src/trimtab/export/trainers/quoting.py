"""Users' text, kept as text in bash, Hydra's overrides and OmegaConf's YAML. Only a `Live` string is ever filled in."""

import re
import shlex
from collections.abc import Mapping
from typing import Any

from trimtab.core.errors import InputError

_VARIABLE = re.compile(r"\$\{([A-Za-z_]\w*)\}", re.ASCII)
_BARE = re.compile(r"(?!(?:true|false|null|inf|nan)\Z)[a-z][\w-]*", re.ASCII | re.IGNORECASE)

HYDRA_FUNCTION = r"""hydra() { printf "'%s'" "${1//\'/\\\'}"; }"""
"""Quotes, for Hydra, a value that is known only at launch."""


class Live(str):
    """Each `${VARIABLE}` in it is filled in where the job is launched."""


def shell_word(text: str) -> str:
    if "\0" in text:
        raise InputError(f"No command can take a NUL character, as in {text[:40]!r}. Remove it from the recipe.")
    if not isinstance(text, Live):
        return shlex.quote(text)
    pieces = enumerate(_VARIABLE.split(text))
    return "".join(f'"${{{piece}}}"' if number % 2 else shlex.quote(piece) for number, piece in pieces if piece)


def hydra_override(key: str, value: Any) -> str:
    """As a word of bash."""
    if isinstance(value, Live):
        return f'{shlex.quote(key)}="$(hydra {shell_word(value)})"'
    return shell_word(f"{key}={_hydra_value(value)}")


def for_omegaconf(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: for_omegaconf(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [for_omegaconf(item) for item in value]
    if isinstance(value, Live):
        pieces = enumerate(_VARIABLE.split(value))
        return "".join(f"${{oc.env:{piece}}}" if number % 2 else _inert(piece) for number, piece in pieces)
    return _inert(value) if isinstance(value, str) else value


def _hydra_value(value: Any) -> str:
    if isinstance(value, str):
        if _BARE.fullmatch(value):
            return value
        return "'" + re.sub(r"(\\*)('|\Z)", lambda found: 2 * found[1] + "\\'" * len(found[2]), _inert(value)) + "'"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_hydra_value, value))}]"
    if isinstance(value, Mapping):
        if odd := [key for key in value if not re.fullmatch(r"[A-Za-z_]\w*", str(key), re.ASCII)]:
            raise InputError(f"chat.template_args: Hydra cannot take a key such as {odd[0]!r}. Rename it.")
        return "{" + ",".join(f"{key}:{_hydra_value(item)}" for key, item in value.items()) + "}"
    return "null" if value is None else str(value).lower()


def _inert(text: str) -> str:
    """OmegaConf would read `${` as the start of a reference."""
    return re.sub(r"(\\*)\$\{", lambda found: 2 * found[1] + "\\${", str(text))
