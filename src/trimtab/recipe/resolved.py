"""A recipe as it is stored with a run, and what may change when the run resumes."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from trimtab.core.records import Decoding
from trimtab.recipe.data_keys import Source
from trimtab.recipe.fields import IN_MEMORY
from trimtab.recipe.schema import EvalSampling, Recipe, Sampling

_MAY_CHANGE = (
    "resources.",
    "env.timeout_seconds",
    "eval.",
    "export.",
    "run.dir",
    "run.steps",
    "run.epochs",
    "run.save_every",
    "run.keep",
    "run.keep_best",
    "run.max_hours",
    "run.trackers",
    "trust_remote_code",
)
_REWARD_KEYS_THAT_MAY_CHANGE = ("name", "timeout_seconds", "concurrency", "isolate")


def to_tree(value: Any) -> Any:
    """Plain containers, without unset keys. What exists only in this process is named, not stored."""
    if isinstance(value, Source) and not isinstance(value.path, str):
        value = value.model_copy(update={"path": f"{IN_MEMORY} rows>"})
    if isinstance(value, BaseModel):
        tree = {name: to_tree(item) for name, item in value}
        for section, _, name in (key.rpartition(".") for key in value.unused()) if isinstance(value, Recipe) else ():
            (tree[section] if section else tree).pop(name, None)
        return {name: item for name, item in tree.items() if item not in (None, {}, [])}
    if isinstance(value, Mapping):
        return {str(key): to_tree(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_tree(item) for item in value]
    if value is None or type(value) in (str, int, float, bool):
        return value
    return f"{IN_MEMORY} {getattr(value, '__name__', type(value).__name__)}>"


def refused_changes(stored: Mapping[str, Any], recipe: Recipe) -> list[str]:
    """The differences from a run's stored recipe that would change what it learns."""
    old, new = dict(leaves(stored)), dict(leaves(to_tree(recipe)))
    return [
        f"{key} was {old.get(key, 'not set')}, and is now {new.get(key, 'not set')}"
        for key in {**old, **new}
        if old.get(key) != new.get(key)
        and not _may_change(key)
        and _from_run(old.get(key), old["run.dir"]) != _from_run(new.get(key), new["run.dir"])
    ]


def decoding(sampling: Sampling, changes: EvalSampling | None = None) -> Decoding:
    settings = sampling.model_dump(exclude={"engine"})
    return Decoding(**settings | (changes.model_dump(exclude_none=True) if changes else {}))


def evaluation_interval(recipe: Recipe) -> int | None:
    """Steps between the evaluations in mid-run, if there are any."""
    return recipe.eval.every or (recipe.run.save_every if recipe.run.keep_best else None)


def _may_change(key: str) -> bool:
    parts = key.split(".")
    return key.startswith(_MAY_CHANGE) or (parts[0] == "reward" and parts[2] in _REWARD_KEYS_THAT_MAY_CHANGE)


def _from_run(value: Any, run_dir: str) -> Any:
    """A path as seen from the run folder, which stays the same when a whole project is moved."""
    if isinstance(value, str) and Path(value).is_absolute() and Path(value).drive == Path(run_dir).drive:
        return os.path.relpath(value, run_dir)
    return value


def leaves(node: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(node, list) and any(isinstance(item, Mapping) for item in node):
        node = dict(enumerate(node))
    if isinstance(node, Mapping):
        for name, item in node.items():
            yield from leaves(item, f"{prefix}{name}.")
    else:
        yield prefix[:-1], node
