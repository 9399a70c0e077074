"""Records in a checkpoint, as JSON with the arrays beside it. Reading them runs no code."""

import json
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from trimtab.core.records import Batch, Completion, Episode, Group, Image, Reply, Sample, Task, TokenValues, Turn

RECORD_TYPES: dict[str, type] = {
    "Batch": Batch,
    "Group": Group,
    "Episode": Episode,
    "Task": Task,
    "Completion": Completion,
    "Turn": Turn,
    "Sample": Sample,
    "Image": Image,
    "Reply": Reply,  # It is public, so a user's code can put one in a row.
}
"""The records that can be stored, by their tag in the file. The tags and the records' field names are a file format."""

_TAGS = {record_type: tag for tag, record_type in RECORD_TYPES.items()}
_ROLLOUT_LOGPROBS_KEY = "sampled"
"""A sample's `TokenValues` are stored as a dict, where `rollout_logprobs` has this key."""


def write_records(stem: Path, value: Any) -> None:
    """What is neither a record nor plain data, such as a date in a row, is kept as its text."""
    arrays: dict[str, Any] = {}
    seen: dict[int, tuple[Any, Any]] = {}
    """With the item itself, whose id could otherwise pass to another."""

    def stored(array: Any) -> str:
        arrays[name := str(len(arrays))] = np.ascontiguousarray(array)
        return name

    def plain(item: Any) -> Any:
        """An array is stored once, however many of a group's episodes hold it."""
        if id(item) not in seen:
            seen[id(item)] = item, converted(item)
        return seen[id(item)][1]

    def converted(item: Any) -> Any:
        if tag := _TAGS.get(type(item)):
            return {tag: {field.name: plain(getattr(item, field.name)) for field in fields(item)}}
        if isinstance(item, TokenValues):
            return converted(_with_key_renamed(item.present(), "rollout_logprobs", _ROLLOUT_LOGPROBS_KEY))
        if isinstance(item, np.ndarray) and item.dtype.kind in "biuf":
            return {"array": stored(item)}
        if isinstance(item, bytes):
            return {"bytes": stored(np.frombuffer(item, np.uint8))}
        if isinstance(item, Mapping):
            return {"dict": {str(key): plain(each) for key, each in item.items()}}
        if isinstance(item, list | tuple):
            return {"list" if isinstance(item, list) else "tuple": list(map(plain, item))}
        return item if item is None or isinstance(item, str | int | float) else str(item)

    stem.with_suffix(".json").write_text(json.dumps(plain(value)))
    stem.with_suffix(".safetensors").write_bytes(save(arrays))


def read_records(stem: Path) -> Any:
    try:
        arrays = load(stem.with_suffix(".safetensors").read_bytes())
    except SafetensorError as error:
        raise ValueError(str(error)) from None

    def restored(item: Any) -> Any:
        if not isinstance(item, dict):
            return item
        ((kind, content),) = item.items()
        if kind in ("array", "bytes"):
            return arrays[content] if kind == "array" else arrays[content].tobytes()
        if kind in ("list", "tuple"):
            return (list if kind == "list" else tuple)(map(restored, content))
        named = {key: restored(each) for key, each in dict(content).items()}
        if kind == "Sample":
            named["values"] = TokenValues(
                **_with_key_renamed(named["values"], _ROLLOUT_LOGPROBS_KEY, "rollout_logprobs")
            )
        return named if kind == "dict" else RECORD_TYPES[kind](**named)

    return restored(json.loads(stem.with_suffix(".json").read_bytes()))


def _with_key_renamed(values: dict[str, Any], old: str, new: str) -> dict[str, Any]:
    return {new if key == old else key: value for key, value in values.items()}
