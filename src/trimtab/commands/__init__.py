"""What each command does, start to end. torch is imported only once the recipe and the rows have passed."""

import logging
import os
import sys
from collections.abc import Mapping
from typing import Any

from trimtab.commands.train import run_training
from trimtab.core.plan import Plan
from trimtab.core.progress import Progress
from trimtab.hardware.machine import Machine
from trimtab.planner.plan import make_plan
from trimtab.recipe.schema import Recipe
from trimtab.runs.log import run_log_for
from trimtab.training.resolve import job_to_plan
from trimtab.training.results import Result

__all__ = ["Result", "plan", "train"]

AnyRecipe = Recipe | Mapping[str, Any] | str | os.PathLike[str]


def train(recipe: AnyRecipe, *, restart: bool = False, from_step: int | None = None) -> Result:
    """Check, plan, evaluate, train and evaluate again, printing a line a step.

    `recipe` is a `Recipe`, a dict of its keys, the path of a recipe file, or "demo". A run resumes from its
    folder's latest checkpoint; `restart` starts over, and replaces that run once the new one has a checkpoint.
    `from_step` resumes from an earlier checkpoint, and sets what came after it aside.

    Raises `InputError` for bad input, and `TrimtabError` if the run cannot go on. KeyboardInterrupt passes
    through, after a checkpoint.
    """
    screen = logging.StreamHandler(sys.stdout)
    return run_training(_as_recipe(recipe), restart=restart, from_step=from_step, screen=screen, progress=Progress())


def plan(recipe: AnyRecipe, machine: Machine | str | os.PathLike[str] | None = None) -> Plan:
    """How a recipe would run, and in how much memory, without loading a weight.

    `machine` is this one by default; or a `Machine`, a name such as "rtx3070", or the path of a saved description.
    A recipe that does not fit is no error: see `fits` and `suggestions`.
    """
    machine = os.fspath(machine) if isinstance(machine, os.PathLike) else machine
    recipe = _as_recipe(recipe)
    with run_log_for(recipe, logging.StreamHandler(sys.stderr)):
        return make_plan(job_to_plan(recipe, machine), scale=True).plan


def _as_recipe(recipe: AnyRecipe) -> Recipe:
    if isinstance(recipe, Recipe):
        return recipe
    return Recipe(**recipe) if isinstance(recipe, Mapping) else Recipe.load(recipe)
