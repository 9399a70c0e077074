"""A new recipe as commented YAML."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trimtab.recipe import yaml_io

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


def recipe_text(tree: Mapping[str, Any]) -> str:
    return _HEADER + "".join(f"\n{yaml_io.dump({name: value}, _COMMENTS)}" for name, value in tree.items())


def seen_from(folder: Path, name: str) -> str:
    """A path as a recipe in `folder` spells it. `name` is absolute, unless it is a hub id or the like."""
    if not Path(name).is_absolute() or Path(name).drive != folder.drive:
        return name
    relative = Path(os.path.relpath(name, folder))
    # Without the dot it could pass for a hub id or a home folder.
    return relative.as_posix() if relative.parts[:1] == ("..",) else f"./{relative.as_posix()}"
