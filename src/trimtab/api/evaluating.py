"""`eval`, up to the point where torch is needed."""

import logging
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from trimtab.api.inputs import checked_inputs, logged
from trimtab.core.errors import InputError
from trimtab.core.interrupts import Interrupts
from trimtab.core.progress import Progress
from trimtab.core.records import Score
from trimtab.recipe.env_keys import Environment
from trimtab.recipe.schema import Recipe
from trimtab.runs.folder import RunFolder
from trimtab.runs.kept import KeptRun, find_run, open_run

_PATH_KEYS = ("model", "teacher", "path", "template", "use", "map", "cwd")


def run_eval(name: str, step: str | None, *, screen: logging.Handler, progress: Progress) -> Score:
    path, _ = find_run(name)
    names_folder = path.is_dir() and Path(name).is_dir() and path.samefile(name)
    reopen = None
    if names_folder or _is_trained(path):
        reopen = partial(open_run, name, None if step == "0" else step)
        recipe = _stored_recipe(reopen(), names_folder)
    elif step in (None, "0"):
        recipe = Recipe.load(name)
    else:
        raise InputError(f"--step {step}: {name} has not been trained. Leave it out to score the starting model.")
    if recipe.data.eval is None:
        raise InputError(
            f"{name}: nothing is held out, so there is nothing to score. Set data.eval in a recipe that is not trained "
            "yet. To score a trained model, give its model/ folder as that recipe's model."
        )
    with logged(recipe, screen), Interrupts(), checked_inputs(recipe, path if names_folder else None) as inputs:
        try:
            progress.activity("Loading the model")
            from trimtab.api.rescoring import rescore

            # Those imports take seconds, in which a run that is going on may have replaced its checkpoints.
            return rescore(inputs, reopen() if reopen else None, trained=step != "0", progress=progress)
        finally:
            progress.activity(None)


def _is_trained(path: Path) -> bool:
    folder = RunFolder(path)
    if (path / "summary.json").is_file():
        folder.inspect()
    return folder.has_progress()


def _stored_recipe(run: KeptRun, names_folder: bool) -> Recipe:
    with run.hiding_secrets():
        recipe = Recipe(**_relocated(run.tree, run) | {"trust_remote_code": run.trust_remote_code})
    env = recipe.env or Environment()
    functions = [recipe.data.map, env.use, *(each.use for each in recipe.reward), *(each.use for each in env.tools)]
    files = [Path(function.rpartition(":")[0]) for function in functions if function and ":" in function]
    code = [str(file) for file in files if file.resolve().is_relative_to(run.folder.path.resolve())]
    code += [f"The MCP server {tool.command or tool.url}" for tool in env.tools if not tool.use]
    if names_folder and code:
        raise InputError(
            f"{code[0]} came with the run folder, and opening a run folder runs none of its code. "
            f"If you trust it, name {run.folder.path / 'recipe.yaml'} in place of the folder."
        )
    return recipe


def _relocated(node: Any, run: KeptRun, key: str = "") -> Any:
    if isinstance(node, Mapping):
        return {name: item if name.endswith("args") else _relocated(item, run, name) for name, item in node.items()}
    if isinstance(node, list):
        return [_relocated(item, run, key) for item in node]
    if not isinstance(node, str) or key not in _PATH_KEYS:
        return node
    file, suffix, function = node.rpartition(".py:")
    return f"{run.relocated(f'{file}.py')}:{function}" if suffix else run.relocated(node)
