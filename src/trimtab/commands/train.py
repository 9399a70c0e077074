"""`trimtab train`. The cheap checks come first, so that a mistake is reported before torch is imported."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from trimtab.commands.default_folder import default_run_dir, python_values_digest
from trimtab.core.errors import InputError, explain_file_errors, require_package
from trimtab.core.progress import Progress
from trimtab.core.runtime import Interrupts
from trimtab.hardware.process import restore_allocator_options
from trimtab.job.inputs import open_inputs
from trimtab.recipe.changes import RETENTION_KEYS, changed_defaults, inherit_stored_values
from trimtab.recipe.fields import replace_key
from trimtab.recipe.scalars import resolve_path
from trimtab.recipe.schema import Recipe
from trimtab.recipe.variables import expand_variables
from trimtab.runs.folder import RunFolder
from trimtab.runs.lock import lock_folder
from trimtab.runs.log import run_log_for
from trimtab.runs.transactions import complete_publish, complete_restart, step_to_resume

if TYPE_CHECKING:
    from trimtab.training.trainer import Trainer

log = logging.getLogger(__name__)


@contextmanager
def open_trainer(
    recipe: Recipe,
    *,
    restart: bool,
    from_step: int | None = None,
    screen: logging.Handler,
    progress: Progress,
    in_python: bool = False,
) -> Iterator["Trainer"]:
    """Lock the run folder, open the recipe's rewards and rows, and yield the `Trainer` that has resolved the job.

    If the call is `in_python`, advice names no flags.
    """
    if restart and from_step is not None:
        raise InputError("--restart discards the checkpoint that --from-step needs.", remedy="Give only one of them.")
    for name in recipe.run.trackers:
        require_package(name, name, "run.trackers")
    run_dir, python_values = recipe.run.dir, None
    if run_dir is None:
        python_values = python_values_digest(recipe)
        run_dir = default_run_dir(recipe, python_values)
    recipe = replace_key(recipe, "run.dir", run_dir)

    with run_log_for(recipe, screen) as run_log, Interrupts() as interrupts, explain_file_errors(resumable=False):
        folder = _open_folder(run_dir, recipe)
        with lock_folder(folder.path):
            _finish_interrupted_writes(folder)
            step_to_resume(folder, from_step)  # This refuses a step that has no checkpoint.
            if folder.has_progress() and not restart:
                recipe = _with_defaults_of_run(folder, recipe)
            with restore_allocator_options(), open_inputs(recipe) as inputs:
                from trimtab.hardware.library_defaults import torch_settings
                from trimtab.training.run_start import RunStart
                from trimtab.training.trainer import Trainer

                with torch_settings():
                    start = RunStart(
                        folder,
                        run_log,
                        restart=restart,
                        from_step=from_step,
                        python_values=python_values,
                        in_python=in_python,
                    )
                    yield Trainer(inputs, start, interrupts, progress)


def _open_folder(run_dir: str, recipe: Recipe) -> RunFolder:
    """Open the run folder, but refuse one that holds one of the recipe's models, or files that are not a run's."""
    folder = RunFolder(Path(resolve_path(expand_variables(run_dir, "run.dir"))))
    algorithm = recipe.algorithm
    models = [recipe.model, algorithm.teacher, algorithm.critic.model if algorithm.critic else None]
    folder.refuse_models(Path(expand_variables(name, "model")) for name in models if name)
    folder.inspect()
    return folder


def _finish_interrupted_writes(folder: RunFolder) -> None:
    """Complete a restart, or the replacement of `model/`, that a kill left half done."""
    complete_restart(folder.path)
    folder.inspect()  # Another process may have written until the lock was ours.
    if folder.summary:
        complete_publish(folder)
    if folder.summary_problem and "fingerprints" in folder.summary:
        log.warning("%s", folder.summary_problem)


def _with_defaults_of_run(folder: RunFolder, recipe: Recipe) -> Recipe:
    """Return the recipe with the defaults that the run in `folder` began with."""
    inherited = inherit_stored_values(recipe, folder.stored_recipe(), folder.given_keys())
    kept = changed_defaults(recipe, inherited)
    retention = [override for override in kept if override.partition("=")[0] in RETENTION_KEYS]
    if retention:
        log.info("The run keeps its earlier %s. To change that, set it in the recipe.", ", ".join(retention))
    if defaults := [override for override in kept if override not in retention]:
        log.info("Defaults have changed since this run began. It keeps its own: %s.", ", ".join(defaults))
    return inherited
