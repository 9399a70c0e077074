"""`eval`, up to the point where torch is needed."""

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
from trimtab.recipe.trust import needing_consent, relocate_paths
from trimtab.runs.folder import RunFolder
from trimtab.runs.log import run_log_for
from trimtab.runs.saved_run import SavedRun, find_run, holds_run, open_run


def run_eval(name: str, step: str | None, *, screen: logging.Handler, progress: Progress) -> EvalResult:
    path, _ = find_run(name)
    names_folder = path.is_dir() and Path(name).is_dir() and path.samefile(name)
    reopen = None
    if names_folder or _is_trained(path):
        reopen = partial(open_run, name, None if step == "0" else step)
        recipe = _stored_recipe(reopen(verify=False), None if names_folder else name)
    elif step in (None, "0"):
        recipe = Recipe.load(name)
    else:
        raise InputError(f"--step {step}: {name} has not been trained. Leave it out to score the starting model.")
    if recipe.data.eval is None:
        raise InputError(
            f"{name}: nothing is held out, so there is nothing to score. Set data.eval in a recipe that is not trained "
            "yet. To score a trained model, give its model/ folder as that recipe's model."
        )
    with run_log_for(recipe, screen), Interrupts(), open_inputs(recipe, path if names_folder else None) as inputs:
        try:
            progress.set_activity("Loading the model")
            from trimtab.commands.eval_run import rescore

            # Those imports take seconds, in which a run that is going on may have replaced its checkpoints.
            return rescore(inputs, reopen() if reopen else None, trained=step != "0", progress=progress)
        finally:
            progress.set_activity(None)


def _is_trained(path: Path) -> bool:
    folder = RunFolder(path)
    if holds_run(path):
        folder.inspect()
    return folder.has_progress()


def _stored_recipe(run: SavedRun, named_recipe: str | None) -> Recipe:
    """`named_recipe` is the file that the user gave, if not the folder. It has the credentials, and gives consent."""
    credentials = {}
    if named_recipe and lacks_credentials(run.tree):
        credentials = credentials_in(to_tree(Recipe.load(named_recipe)))
    with run.hiding_secrets():
        recipe = Recipe(
            **with_credentials(relocate_paths(run.tree, run.relocate_path), credentials)
            | {"trust_remote_code": run.trust_remote_code}
        )
    if named_recipe is None and (deed := next(needing_consent(recipe, run.folder.path), None)):
        raise InputError(
            f"{run.secrets.hide(deed)} came with the run folder, and opening a run folder runs none of its code, "
            "calls none of its servers and reads none of your variables. If you trust it, name your own recipe or "
            f"{run.folder.path / 'recipe.yaml'} in place of the folder."
        )
    return recipe
