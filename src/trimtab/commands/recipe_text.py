"""A new recipe as commented YAML."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

_COMMENTS = {
    "model": "A hub id, a model folder or an adapter folder.",
    "data.train": "Paths are relative to this file.",
    "data.eval": "Held out, and scored before and after: rows, or a share.",
    "data.max_tokens": "Longer text is split, and longer rows are dropped.",
    "chat.system": "For every row that has no system prompt of its own.",
    "chat.max_pixels": "Larger images are scaled down, which bounds their tokens.",
    "reward": "Scores each completion: a built-in, or file.py:function.",
    "algorithm.name": "How the model learns.",
    "algorithm.rows_per_step": "More makes a step steadier and slower.",
    "algorithm.group_size": "Completions of each prompt, compared with each other.",
    "sampling.max_new_tokens": "Longer completions are cut off.",
    "tuning.method": "lora, qlora (on a 4-bit base) or full.",
    "tuning.rank": "The adapter's size.",
    "optimizer.lr": "The learning rate.",
    "eval.limit": "The most held-out rows that are scored.",
    "run.steps": "Raise it later to extend the run.",
}
_HEADER = """\
# What to learn. How to run it is planned afresh on each machine.
# After an edit, `trimtab plan` tells whether it still fits.
"""
_PLAIN = re.compile(r"(?!(null|true|false)$)(\.\.?/|[a-z])[\w./-]*(:\w+)?", re.ASCII | re.IGNORECASE)


def recipe_text(tree: Mapping[str, Any]) -> str:
    return _HEADER + "".join(f"\n{''.join(_lines({name: value}))}" for name, value in tree.items())


def seen_from(folder: Path, name: str) -> str:
    """A path as a recipe in `folder` spells it. `name` is absolute, unless it is a hub id or the like."""
    if not Path(name).is_absolute() or Path(name).drive != folder.drive:
        return name
    relative = Path(os.path.relpath(name, folder))
    # Without the dot it could pass for a hub id or a home folder.
    return relative.as_posix() if relative.parts[:1] == ("..",) else f"./{relative.as_posix()}"


def _lines(tree: Mapping[str, Any], parents: tuple[str, ...] = ()) -> Iterator[str]:
    indent = "  " * len(parents)
    for name, value in tree.items():
        if comment := _COMMENTS.get(".".join((*parents, name))):
            yield f"{indent}# {comment}\n"
        if isinstance(value, Mapping):
            yield f"{indent}{name}:\n"
            yield from _lines(value, (*parents, name))
        else:
            yield f"{indent}{name}: {_scalar(value)}\n"


def _scalar(value: str | float) -> str:
    """A JSON string is a YAML one too."""
    if not isinstance(value, str):
        return f"{value:g}" if isinstance(value, float) else str(value)
    return value if _PLAIN.fullmatch(value) else json.dumps(value, ensure_ascii=not value.isprintable())
