"""`eval`, up to the point where torch is needed."""

import logging
import re
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from trimtab.core.errors import InputError
from trimtab.core.interrupts import Interrupts
from trimtab.core.progress import Progress
from trimtab.core.records import EvalResult
from trimtab.job.inputs import open_inputs
from trimtab.recipe.credentials import credentials_in, lacks_credentials, with_credentials
from trimtab.recipe.env import Environment
from trimtab.recipe.schema import Recipe
from trimtab.recipe.stored import leaves, to_tree
from trimtab.runs.folder import RunFolder
from trimtab.runs.log import run_log_for
from trimtab.runs.saved_run import SavedRun, find_run, holds_run, open_run

_PATH_KEYS = ("model", "teacher", "path", "template", "use", "map", "cwd")
_NEVER_EXPANDED = ("chat.", "export.", "run.", "sampling.", "eval.")
_VARIABLE_OR_SERVER = re.compile(r"\$\{\w+\}|^https?://\S+$")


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
            progress.activity("Loading the model")
            from trimtab.commands.eval_run import rescore

            # Those imports take seconds, in which a run that is going on may have replaced its checkpoints.
            return rescore(inputs, reopen() if reopen else None, trained=step != "0", progress=progress)
        finally:
            progress.activity(None)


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
            **with_credentials(_relocated(run.tree, run), credentials) | {"trust_remote_code": run.trust_remote_code}
        )
    if named_recipe is None and (deed := next(_needing_consent(recipe, run), None)):
        raise InputError(
            f"{run.secrets.hide(deed)} came with the run folder, and opening a run folder runs none of its code, "
            "calls none of its servers and reads none of your variables. If you trust it, name your own recipe or "
            f"{run.folder.path / 'recipe.yaml'} in place of the folder."
        )
    return recipe


def _needing_consent(recipe: Recipe, run: SavedRun) -> Iterator[str]:
    """What an evaluation would run, call or read because the folder, which may be someone else's, says so."""
    env = recipe.env or Environment()
    functions = [recipe.data.map, env.use, *(each.use for each in recipe.reward), *(each.use for each in env.tools)]
    files = [Path(function.rpartition(":")[0]) for function in functions if function and ":" in function]
    yield from (str(file) for file in files if file.resolve().is_relative_to(run.folder.path.resolve()))
    yield from (f"The MCP server {tool.command or tool.url}" for tool in env.tools if not tool.use)
    yield from (f"The judge at {each.args.get('base_url')}" for each in recipe.reward if each.use == "judge")
    if recipe.resources.ray_address not in (None, "auto", "local"):
        yield f"The Ray cluster at {recipe.resources.ray_address}"
    for key, value in leaves(to_tree(recipe)):
        found = _VARIABLE_OR_SERVER.search(str(value)) or _VARIABLE_OR_SERVER.search(key)
        if found and not key.startswith(_NEVER_EXPANDED):
            yield f"{found[0]} in {key}"


def _relocated(node: Any, run: SavedRun, key: str = "") -> Any:
    if isinstance(node, Mapping):
        return {name: item if name.endswith("args") else _relocated(item, run, name) for name, item in node.items()}
    if isinstance(node, list):
        return [_relocated(item, run, key) for item in node]
    if not isinstance(node, str) or key not in _PATH_KEYS:
        return node
    file, suffix, function = node.rpartition(".py:")
    return f"{run.relocated(f'{file}.py')}:{function}" if suffix else run.relocated(node)
