"""What each command does, start to end. torch is imported only once the recipe and the rows have passed."""

import logging
import os
import sys
from collections.abc import Mapping
from typing import Any

from trimtab.api.results import Result
from trimtab.api.training import run_training
from trimtab.core.progress import Progress
from trimtab.recipe.schema import Recipe

__all__ = ["Result", "train"]


def train(recipe: Recipe | Mapping[str, Any] | str | os.PathLike[str], *, restart: bool = False) -> Result:
    """Check, evaluate, train and evaluate again, printing a line a step.

    `recipe` is a `Recipe`, a dict of its keys, the path of a recipe file, or "demo". A run resumes from its
    folder's latest checkpoint; `restart` removes what trimtab wrote there, and starts over.

    Raises `InputError` for bad input, and `TrimtabError` if the run cannot go on. KeyboardInterrupt passes
    through, after a checkpoint.
    """
    if not isinstance(recipe, Recipe):
        recipe = Recipe(**recipe) if isinstance(recipe, Mapping) else Recipe.load(recipe)
    return run_training(recipe, restart=restart, screen=logging.StreamHandler(sys.stdout), progress=Progress())
