"""`train`, up to the point where torch is needed."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trimtab.commands.default_folder import default_run_dir, python_values_digest
from trimtab.core.errors import InputError, TrimtabError, first_line, is_file_error
from trimtab.core.extras import require
from trimtab.core.interrupts import Interrupts
from trimtab.core.progress import Progress
from trimtab.hardware.process import allocator_options_restored
from trimtab.job.inputs import checked_inputs, logged
from trimtab.recipe.changes import RETENTION_KEYS, changed_defaults, inherit
from trimtab.recipe.scalars import anchor
from trimtab.recipe.schema import Recipe
from trimtab.recipe.variables import expand
from trimtab.runs.folder import RunFolder
from trimtab.runs.lock import locked
from trimtab.runs.publishing import complete_publishing
from trimtab.runs.restarting import settle_restart
from trimtab.runs.rewinding import step_to_resume
from trimtab.training.results import Result

log = logging.getLogger(__name__)


def run_training(
    recipe: Recipe, *, restart: bool, from_step: int | None = None, screen: logging.Handler, progress: Progress
) -> Result:
    if restart and from_step is not None:
        raise InputError("--restart discards the checkpoint that --from-step needs. Give only one of them.")
    for name in recipe.run.trackers:
        require(name, name, "run.trackers")
    run_dir, python_values = recipe.run.dir, None
    if run_dir is None:
        python_values = python_values_digest(recipe)
        run_dir = default_run_dir(recipe, python_values)
    recipe = recipe.model_copy(update={"run": recipe.run.model_copy(update={"dir": run_dir})})
    with logged(recipe, screen) as run_log, Interrupts() as interrupts, _file_errors_explained():
        folder = RunFolder(Path(anchor(expand(run_dir, "run.dir"))))
        algorithm = recipe.algorithm
        names = [recipe.model, algorithm.teacher, algorithm.critic.model if algorithm.critic else None]
        folder.refuse_models(Path(expand(name, "model")) for name in names if name)
        folder.inspect()
        with locked(folder.path):
            settle_restart(folder.path)
            folder.inspect()  # Another process may have written until the lock was ours.
            if folder.summary:
                complete_publishing(folder)
            if folder.summary_problem and "fingerprints" in folder.summary:
                log.warning("%s", folder.summary_problem)
            step_to_resume(folder, from_step)  # A step that is not kept is refused before torch is imported.
            if folder.has_progress() and not restart:
                recipe = _with_settings_of(folder, recipe)
            with allocator_options_restored(), checked_inputs(recipe) as inputs:
                from trimtab.hardware.library_defaults import torch_settings
                from trimtab.training.trainer import Session

                with torch_settings():
                    session = Session(inputs, folder, restart=restart, from_step=from_step, python_values=python_values)
                    return session.run(run_log, interrupts, progress)


def _with_settings_of(folder: RunFolder, recipe: Recipe) -> Recipe:
    """The recipe, with the defaults that the run in `folder` began with."""
    inherited = inherit(recipe, folder.stored_recipe(), folder.given_keys())
    kept = changed_defaults(recipe, inherited)
    retention = [override for override in kept if override.partition("=")[0] in RETENTION_KEYS]
    if retention:
        log.info("The run keeps its checkpoints as before, until these are set again: %s.", ", ".join(retention))
    if defaults := [override for override in kept if override not in retention]:
        log.info("Defaults have changed since this run began. It keeps its own: %s.", ", ".join(defaults))
    return inherited


@contextmanager
def _file_errors_explained() -> Iterator[None]:
    """Report a full disk, or another file error, that comes before the run's loop has started."""
    try:
        yield
    except Exception as error:
        if not is_file_error(error):
            raise
        raise TrimtabError(
            f"A file could not be read or written: {first_line(error)}. Mend that, and run the same command."
        ) from error
