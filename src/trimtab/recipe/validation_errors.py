"""Validation errors in a user's words: all of them at once, each with its place, key and remedy."""

import re
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from typing import Any

from pydantic import BaseModel, ValidationError

from trimtab.core.errors import InputError, did_you_mean
from trimtab.core.text import excerpt
from trimtab.recipe.fields import schema_keys

_EXAMPLES = {
    "model": "model: HuggingFaceTB/SmolLM2-135M-Instruct",
    "data": "data: {train: train.jsonl}",
    "data.train": "train: train.jsonl",
}


def explain(error: ValidationError, schema: type[BaseModel], given: Mapping[str, Any]) -> InputError:
    lines = [": ".join(filter(None, [*_locate(given, path), problem])) for path, problem in listed(error, schema)]
    if len(lines) == 1:
        return InputError(lines[0])
    return InputError("\n  ".join([f"The recipe has {len(lines)} problems:", *lines]))


def listed(error: ValidationError, schema: type[BaseModel]) -> Iterator[tuple[tuple[int | str, ...], str]]:
    """Each problem, after the path of its key."""
    keys = [key for key, _ in schema_keys(schema)]
    details = error.errors()
    # A list whose only entry is wrong is also reported as too short.
    details = [d for d in details if d["type"] != "too_short" or not _has_inner_error(d, details)]
    for detail in details:
        key = ".".join(part for part in detail["loc"] if isinstance(part, str))
        problem = _problem(detail, key, keys)
        yield detail["loc"], problem if problem[-1] in ".?" else f"{problem}."


def _has_inner_error(detail: Any, details: list[Any]) -> bool:
    return any(other is not detail and other["loc"][: len(detail["loc"])] == detail["loc"] for other in details)


def _problem(detail: Any, key: str, keys: list[str]) -> str:
    match detail["type"]:
        case "extra_forbidden":
            return f"unknown key. {_nearest_key(key, keys)}"
        case "missing":
            return f"missing. Add it, as in `{_EXAMPLES[key]}`" if key in _EXAMPLES else "missing. Add it"
        case "value_error":
            return str(detail["ctx"]["error"])
        case "literal_error":
            choices = re.split(", | or ", detail["ctx"]["expected"].replace("'", ""))
            return f"cannot be {_shown(detail['input'])}. {did_you_mean(str(detail['input']), choices)}"
        case "model_type":
            return f"must be a mapping, not {_shown(detail['input'])}. Its keys: {', '.join(_children(key, keys))}"
    expectation = detail["msg"].partition(", unable")[0].replace("Input should", "must").replace("Tuple", "the list")
    return f"{expectation}, not {_shown(detail['input'])}"


def _nearest_key(key: str, keys: list[str]) -> str:
    parent, _, name = key.rpartition(".")
    siblings = _children(parent, keys)
    elsewhere = [other for other in keys if other.rpartition(".")[2] == name]
    near = get_close_matches(name.lower(), siblings, n=1, cutoff=0.7)
    if elsewhere and not near:
        return f"Did you mean {min(elsewhere, key=len)}?" + (" Write it nested, not dotted." if key in keys else "")
    if near:
        return f"Did you mean {f'{parent}.' if parent else ''}{near[0]}?"
    return f"The keys here are: {', '.join(siblings)}"


def _children(parent: str, keys: list[str]) -> list[str]:
    return [name for above, _, name in (key.rpartition(".") for key in keys) if above == parent]


def _shown(value: Any) -> str:
    return excerpt(repr(value), 60)


def _locate(node: Any, path: tuple[int | str, ...]) -> tuple[str, str]:
    """Where a key was written, and its dotted name without the levels that shorthand left out."""
    origin, names = "", []
    for part in path:
        if isinstance(part, int) and not isinstance(node, list):
            continue
        if isinstance(node, str):
            break
        names.append(str(part))
        if isinstance(node, list) and isinstance(part, int) and part < len(node):
            node = node[part]
        elif isinstance(node, Mapping) and part in node:
            origin = getattr(next(key for key in node if key == part), "origin", origin)
            node = node[part]
        else:
            node = None
    return getattr(node, "origin", origin), ".".join(names)
