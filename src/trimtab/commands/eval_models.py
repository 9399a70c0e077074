"""Finds the run, recipe or model that a name given to `eval` or `compare` leads to. It imports no torch."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from trimtab.core.errors import InputError
from trimtab.inference.settings import STARTING_STEPS, choose_model
from trimtab.recipe.credentials import credentials_in, lacks_credentials, with_credentials
from trimtab.recipe.scalars import resolve_path_or_hub_id
from trimtab.recipe.schema import Recipe
from trimtab.recipe.stored import to_tree
from trimtab.recipe.trust import relocate_paths
from trimtab.recipe.yaml_io import read_recipe_tree, with_tree_value
from trimtab.runs.folder import RunFolder
from trimtab.runs.saved_run import SavedRun, find_run, holds_run, open_run

_NAME_AND_STEP = re.compile(r"(.+)@([^@/\\]+)")


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """A model to score: a step of a run, the starting model of a recipe, or a model by itself."""

    name: str
    """The name as it was given."""
    tree: Mapping[str, Any]
    """The run's stored recipe, or the recipe. A model by itself has only `model` and `revision`."""
    run: SavedRun | None = None
    step: str | None = None
    """The step that was asked for, if any."""
    is_whole_model: bool = False
    """Whether `tree` names the run's own `model/`, because the model that it was fully tuned from is not here."""
    named_recipe: Mapping[str, Any] = field(default_factory=dict)
    """The user's own recipe file, if that is how the run was named."""

    @property
    def has_recipe(self) -> bool:
        return "data" in self.tree

    @property
    def is_trained(self) -> bool:
        """Whether it has a run's weights, and not those that the run started from."""
        return self.run is not None and self.step not in STARTING_STEPS

    @property
    def untrusted_folder(self) -> Path | None:
        return self.run.folder.path if self.run and self.run.named_by_folder else None

    def reopened(self) -> Self:
        """Find the step's files again and verify them. A run that is still training may have replaced them."""
        if (run := self.run) is None or self.is_whole_model:
            return self
        step = self.step if self.is_trained else None
        again = open_run(str(run.folder.path), step, verify=self.is_trained)
        again = replace(again, named_by_folder=run.named_by_folder, trust_remote_code=run.trust_remote_code)
        return replace(self, run=again)


def find_candidate(name: str, step: str | None = None, *, run_dir: str | None = None) -> Candidate:
    """Find what `name` leads to. It may end in `@STEP` for a run, or in `@REVISION` for a model on the Hub.

    `run_dir` replaces the run folder of a recipe.
    """
    location, suffix = name, None
    if not os.path.exists(name) and (match := _NAME_AND_STEP.fullmatch(name)):  # noqa: PTH110 (never raises)
        location, suffix = match.groups()
    if suffix and step:
        raise InputError(f"{name} names a step already.", key="--step", remedy="Leave it out.")
    if _is_recipe(location):
        return _of_recipe(name, location, step or suffix, run_dir)
    if run_dir:
        raise InputError(f"{location} is not a recipe.", key="run.dir", remedy="Name the run folder itself.")
    run = choose_model(location).run
    if run and run.folder.path.samefile(location):
        return _of_run(name, run, step or suffix)
    path = resolve_path_or_hub_id(location)
    if step or (suffix and Path(path).is_absolute()):
        remedy = f"Name the run, {run.folder.path}." if run else "Leave the step out."
        raise InputError(f"{location} is not a run, so it has no steps.", remedy=remedy)
    if run:  # The name was its `model/`.
        return _of_run(name, run, str(run.step))
    return Candidate(name=name, tree={"model": path, "revision": suffix})


def recipe_candidate(name: str) -> Candidate:
    """Return a recipe file as it is written, whether or not it has been trained. A run stands for its stored recipe."""
    if not _is_recipe(name):
        if not (candidate := find_candidate(name)).has_recipe:
            raise InputError(f"{name} is neither a recipe nor a run.", key="--recipe")
        return candidate
    return find_candidate(name) if _is_stored_recipe(name) else Candidate(name=name, tree=read_recipe_tree(name, ()))


def stored_tree(run: SavedRun) -> dict[str, Any]:
    """Return a run's recipe with its paths as they are now, and with only the trust that the user has given."""
    return dict(relocate_paths(run.tree, run.relocate_path)) | {"trust_remote_code": run.trust_remote_code}


def _is_recipe(name: str) -> bool:
    return os.path.isfile(name) or (name == "demo" and not Path(name, "recipe.yaml").is_file())  # noqa: PTH113


def _is_stored_recipe(name: str) -> bool:
    return Path(name).name == "recipe.yaml" and holds_run(Path(name).absolute().parent)


def _of_recipe(name: str, file: str, step: str | None, run_dir: str | None) -> Candidate:
    path, trust_remote_code = find_run(file)
    path = Path(run_dir) if run_dir else path
    tree = read_recipe_tree(file, ())
    if not (holds_run(path) and RunFolder.open(path).has_progress()):
        if run_dir or (step and step not in STARTING_STEPS):
            remedy = "Leave that out to score the starting model."
            raise InputError(
                f"{file} has not been trained in {path}.", key="run.dir" if run_dir else "--step", remedy=remedy
            )
        return Candidate(name=name, tree=tree)
    run = replace(open_run(str(path), verify=False), named_by_folder=False, trust_remote_code=trust_remote_code)
    candidate = _of_run(name, run, step)
    if lacks_credentials(run.tree):
        credentials = credentials_in(to_tree(Recipe(**tree)))
        candidate = replace(candidate, tree=with_credentials(candidate.tree, credentials))
    return candidate if _is_stored_recipe(file) else replace(candidate, named_recipe=tree)


def _of_run(name: str, run: SavedRun, step: str | None) -> Candidate:
    candidate = Candidate(name=name, tree=stored_tree(run), run=run, step=None if step == "last" else step)
    if candidate.is_trained and candidate.step:
        run = open_run(str(run.folder.path), candidate.step, verify=False)  # This refuses a step that was not kept.
    start = Path(candidate.tree["model"])
    is_published = candidate.is_trained and run.model_dir and run.step == run.folder.summary.get("model_step")
    if is_published and run.settings.tuning.method == "full" and start.is_absolute() and not start.exists():
        if damage := run.folder.find_model_damage():
            raise InputError(f"{damage} The model that it was tuned from, {start}, is gone.", remedy="Restore either.")
        tree = with_tree_value(dict(candidate.tree), "chat.template", None)  # It has been saved with the model.
        return replace(candidate, tree=tree | {"model": str(run.model_dir), "revision": None}, is_whole_model=True)
    return candidate
