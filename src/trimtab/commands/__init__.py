"""What each command does, apart from its parsing and display in `cli/`. This file has the three that are public."""

import logging
import os
import sys
from collections.abc import Mapping
from typing import Any

from trimtab.commands.notebook import python_display
from trimtab.commands.result import Result, open_result
from trimtab.commands.train import open_trainer
from trimtab.core.plan import Plan
from trimtab.core.runtime import infrequent_gc
from trimtab.hardware.machine import Machine
from trimtab.planner.plan import make_plan
from trimtab.recipe.schema import Recipe
from trimtab.runs.log import run_log_for
from trimtab.training.resolve import job_to_plan

__all__ = ["Result", "load", "plan", "train"]

AnyRecipe = Recipe | Mapping[str, Any] | str | os.PathLike[str]


def train(recipe: AnyRecipe, *, restart: bool = False, from_step: int | None = None) -> Result:
    """Validate the inputs, plan, evaluate, train and evaluate again, with a line per step or a notebook's live view.

    `recipe` is a `Recipe`, a dict of its keys, the path of a recipe file, or "demo". A run resumes from its
    folder's latest checkpoint; `restart` starts over, and replaces that run once the new one has a checkpoint.
    `from_step` resumes from an earlier checkpoint, and sets what came after it aside.

    Raises `InputError` for bad input, and `TrimtabError` if the run cannot continue. After Ctrl-C, it saves a
    checkpoint and lets the KeyboardInterrupt propagate.
    """
    recipe = _as_recipe(recipe)
    with (
        python_display() as (screen, progress),
        open_trainer(
            recipe, restart=restart, from_step=from_step, screen=screen, progress=progress, in_python=True
        ) as trainer,
    ):
        trainer.train()
    return open_result(str(trainer.folder.path / "recipe.yaml"), recipe)


def load(folder: str | os.PathLike[str]) -> Result:
    """Open a run, finished or not, without writing to it and without loading any weights.

    `folder` is the run's folder, or its recipe file. As with the commands, only naming a recipe allows the code and the
    servers that came with the run to be used.
    """
    return open_result(os.fspath(folder))


def plan(recipe: AnyRecipe, machine: Machine | str | os.PathLike[str] | None = None) -> Plan:
    """Predict how a recipe would run and how much memory it would need, without loading any weights.

    `machine` is a `Machine`, a name such as "rtx3070", or the path of a saved description. The default is this machine.
    A recipe that does not fit raises no error, so check the plan's `fits` and `suggestions`.
    """
    machine = os.fspath(machine) if isinstance(machine, os.PathLike) else machine
    recipe = _as_recipe(recipe)
    with run_log_for(recipe, logging.StreamHandler(sys.stderr)), infrequent_gc():
        return make_plan(job_to_plan(recipe, machine), scale=True).plan


def _as_recipe(recipe: AnyRecipe) -> Recipe:
    if isinstance(recipe, Recipe):
        return recipe
    return Recipe(**recipe) if isinstance(recipe, Mapping) else Recipe.load(recipe)
