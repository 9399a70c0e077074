"""`trimtab eval`, up to the point where it needs torch. `eval_run.py` does the scoring."""

import logging
from functools import partial
from pathlib import Path

from trimtab.core.errors import InputError
from trimtab.core.progress import Progress
from trimtab.core.records import EvalResult
from trimtab.core.runtime import Interrupts
from trimtab.job.inputs import open_inputs
from trimtab.recipe.credentials import credentials_in, lacks_credentials, with_credentials
from trimtab.recipe.schema import Recipe
from trimtab.recipe.stored import to_tree
from trimtab.recipe.trust import refuse_untrusted, relocate_paths
from trimtab.runs.folder import RunFolder
from trimtab.runs.log import run_log_for
from trimtab.runs.saved_run import SavedRun, find_run, holds_run, open_run


def run_eval(name: str, step: str | None, *, screen: logging.Handler, progress: Progress) -> EvalResult:
    """Score a step of the run that `name` leads to, or the starting model of a recipe that has not been trained."""
    path, _ = find_run(name)
    names_folder = path.is_dir() and Path(name).is_dir() and path.samefile(name)
    reopen = None
    if names_folder or (holds_run(path) and RunFolder.open(path).has_progress()):
        reopen = partial(open_run, name, None if step == "0" else step)
        recipe = _stored_recipe(reopen(verify=False), None if names_folder else name)
    elif step in (None, "0"):
        recipe = Recipe.load(name)
    else:
        remedy = "Leave out --step to score the starting model."
        raise InputError(f"{name} has not been trained.", key="--step", remedy=remedy)
    if recipe.data.eval is None:
        raise InputError(
            f"{name}: nothing is held out, so there is nothing to score.",
            remedy="Write a new recipe that sets data.eval. To score a trained model, use its model/ folder as that "
            "recipe's model.",
        )
    with (
        run_log_for(recipe, screen),
        Interrupts(),
        open_inputs(recipe, path if names_folder else None) as inputs,
        progress.showing("Loading the model"),
    ):
        from trimtab.commands.eval_run import score_run

        # That import takes seconds, in which a run that is still training may have replaced its checkpoints.
        return score_run(inputs, reopen() if reopen else None, trained=step != "0", progress=progress)


def _stored_recipe(run: SavedRun, named_recipe: str | None) -> Recipe:
    """Return the run's recipe. If the user named a recipe file, that supplies credentials and allows code to run."""
    credentials = {}
    if named_recipe and lacks_credentials(run.tree):
        credentials = credentials_in(to_tree(Recipe.load(named_recipe)))
    with run.hiding_secrets():
        tree = with_credentials(relocate_paths(run.tree, run.relocate_path), credentials)
        recipe = Recipe(**tree | {"trust_remote_code": run.trust_remote_code})
    if named_recipe is None:
        refuse_untrusted(recipe, run.folder.path)
    return recipe
