"""`trimtab sweep`: checks every combination, then trains those that have work left, each in a process of its own."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from textwrap import indent
from typing import Any

from trimtab.commands.sweep_scheduler import PlannedRun, RunScheduler, SweepProgress
from trimtab.commands.sweep_tasks import check_runs
from trimtab.core.errors import DoesNotFitError, InputError, TrimtabError, explain_file_errors
from trimtab.core.progress import Progress
from trimtab.core.text import plural
from trimtab.recipe.credentials import credentials_in
from trimtab.recipe.fields import replace_key
from trimtab.recipe.scalars import resolve_path
from trimtab.recipe.schema import Recipe
from trimtab.recipe.stored import to_tree
from trimtab.recipe.variables import Secrets, expand_variables
from trimtab.recipe.yaml_io import parse_override, with_tree_value
from trimtab.runs.folder import RunFolder
from trimtab.runs.lock import LOCK_FILES, lock_folder
from trimtab.runs.log import RunLog, redact_errors
from trimtab.sweeps.folder import SweepFile, SweepRun, assign_folders, open_sweep, write_sweep
from trimtab.sweeps.grid import Grid, Values, describe_values, recipe_digest
from trimtab.sweeps.messages import ClusterWait, RunFailure
from trimtab.sweeps.process import Inbox, ProcessExit, TaskProcess
from trimtab.sweeps.table import SweepTable, read_table

log = logging.getLogger(__name__)

_MAX_NAMED_RUNS = 3


@dataclass(frozen=True)
class SweepOutcome:
    """A sweep's table, and whether Ctrl-C or a signal cut the sweep short."""

    table: SweepTable
    was_interrupted: bool


def run_sweep(
    grid: Grid, *, max_runs: int, parallel: int | None, restart: bool, screen: logging.Handler, progress: SweepProgress
) -> SweepOutcome:
    """Check and train a grid's runs. If any fails its check, raise one error for them all, with nothing trained."""
    if grid.size > max_runs:
        sizes = " × ".join(str(len(values)) for values in grid.axes.values())
        problem = (
            f"This sweep has {grid.size:,} runs{f' ({sizes})' * (len(grid.axes) > 1)}, and the limit is {max_runs:,}."
        )
        raise InputError(problem, remedy=f"Vary fewer values, or give --max-runs {grid.size}.")
    loaded, failures = _load_recipes(grid)
    if failures:  # Planning the valid runs takes seconds, and the user has to give the command again anyway.
        typed = [with_tree_value({}, *parse_override(f"{k}={v}")) for k, values in grid.axes.items() for v in values]
        with redact_errors(_secrets_of([*(to_tree(recipe) for _, recipe in loaded), *typed])):
            raise _error_for(failures, grid.combinations())
    secrets = _secrets_of([to_tree(recipe) for _, recipe in loaded])
    folder = Path(resolve_path(expand_variables(loaded[0][1].run.dir, "run.dir")))

    with ExitStack() as stack:
        stack.enter_context(RunLog(screen, secrets))
        stack.enter_context(redact_errors(secrets))
        stack.enter_context(explain_file_errors(resumable=True))
        stack.enter_context(lock_folder(folder))
        stack.callback(progress.set_activity, None)
        earlier = open_sweep(folder)
        known = [*earlier.runs, *earlier.earlier_runs]
        runs = _assign_runs(loaded, known, secrets)
        if failures := _check(runs, folder, progress, restart=restart):
            raise _error_for(failures, [run.entry.values for run in runs])

        names = {run.entry.name for run in runs}
        sweep = SweepFile(
            recipe=grid.recipe,
            overrides=secrets.hide(list(grid.overrides)),
            vary=secrets.hide({key: list(values) for key, values in grid.axes.items()}),
            runs=[run.entry for run in runs],
            earlier_runs=[run for run in known if run.name not in names and (folder / run.name).exists()],
        )
        for run in runs if restart else ():
            with lock_folder(folder / run.entry.name):
                RunFolder.open(folder / run.entry.name).clear()
        write_sweep(folder, sweep)
        was_interrupted = RunScheduler(folder, sweep, runs, parallel, progress).run()
        return SweepOutcome(read_table(folder), was_interrupted)


def _load_recipes(grid: Grid) -> tuple[list[tuple[Values, Recipe]], list[tuple[Values, RunFailure]]]:
    """Return the combinations whose recipes are valid, and those whose recipes are not."""
    loaded, failures = [], []
    for values in grid.combinations():
        try:
            loaded.append((values, grid.load(values)))
        except InputError as error:
            failures.append((values, RunFailure(str(error), error.exit_status)))
    return loaded, failures


def _secrets_of(trees: Sequence[Mapping[str, Any]]) -> Secrets:
    """Return the secrets of all the recipes. Where they have different credentials at one key, those are numbered."""
    credentials: dict[str, str] = {}
    for number, tree in enumerate(trees):
        for name, value in credentials_in(tree).items():
            if value not in credentials.values():
                credentials[f"{name}_{number}" if name in credentials else name] = value
    return Secrets(str(trees), credentials)


def _assign_runs(
    loaded: Sequence[tuple[Values, Recipe]], known: Sequence[SweepRun], secrets: Secrets
) -> list[PlannedRun]:
    """Give each distinct recipe a folder. A repeated one is left out, since it would count as a seed of its own."""
    distinct: dict[str, tuple[Values, Recipe]] = {}
    repeats = []
    for values, recipe in loaded:
        first, first_recipe = distinct.setdefault(recipe_digest(recipe), (secrets.hide(values), recipe))
        if first_recipe is not recipe:
            differing = [key for key, value in secrets.hide(values).items() if value != first[key]]
            this, that = (describe_values({key: each[key] for key in differing}) for each in (values, first))
            repeats.append(f"{this} gives the same recipe as {that}" if differing else "A value is given twice")
    for repeat in dict.fromkeys(repeats):
        log.warning("%s, so it is trained once.", repeat)
    entries = assign_folders([(values, digest) for digest, (values, _) in distinct.items()], known)
    return [
        PlannedRun(entry, replace_key(recipe, "run.dir", str(Path(recipe.run.dir or "", entry.name))))
        for entry, (_, recipe) in zip(entries, distinct.values(), strict=True)
    ]


def _check(
    runs: Sequence[PlannedRun], folder: Path, progress: Progress, *, restart: bool
) -> list[tuple[Values, RunFailure]]:
    """Record each run's check, and return the failures. New runs that differ only in their seed share one check."""
    groups: dict[str, list[PlannedRun]] = {}
    for run in runs:
        is_new = not (folder / run.entry.name).exists()
        key = recipe_digest(replace_key(run.recipe, "run.seed", 0)) if is_new else run.entry.name
        groups.setdefault(key, []).append(run)
    waiting, checked = list(groups.values()), 0
    failures: list[tuple[Values, RunFailure]] = []
    log.info("Checking and planning %s.", plural(len(runs), "run"))
    while waiting:  # If a check crashes its process, a new one goes on with the rest.
        inbox = Inbox()
        task = partial(check_runs, [(run.recipe, run.entry.code) for run, *_ in waiting], restart=restart)
        with TemporaryFile() as output, ExitStack() as stack:
            stack.callback(_remove_abandoned_locks, [folder / run.entry.name for run, *_ in waiting])
            stack.callback(TaskProcess(task, inbox, output, {}).kill)
            message = None
            while not isinstance(message, ProcessExit):
                progress.set_activity(f"Checked {checked:,} of {len(runs):,}")
                _, message = inbox.receive()
                if isinstance(message, ClusterWait):
                    log.info("%s", message.text)
                    continue
                for run in waiting.pop(0) if waiting else ():
                    checked += 1
                    if isinstance(message, ProcessExit):
                        output.seek(0)
                        last_lines = output.read().decode(errors="replace").splitlines()[-5:]
                        failures.append((run.entry.values, RunFailure("\n".join([str(message), *last_lines]))))
                    elif isinstance(message, RunFailure):
                        failures.append((run.entry.values, message))
                    else:
                        run.checked = message
                        run.entry.code, run.entry.is_pending = message.code, message.demand is not None
    return failures


def _remove_abandoned_locks(folders: Sequence[Path]) -> None:
    """Remove the folder that a check created for its lock, if its process ended before it could."""
    for folder in filter(Path.is_dir, folders):
        with suppress(OSError, InputError):
            if {path.name for path in folder.iterdir()} <= set(LOCK_FILES):
                with lock_folder(folder):
                    pass
                folder.rmdir()


def _error_for(failures: Sequence[tuple[Values, RunFailure]], every: Sequence[Values]) -> TrimtabError:
    """Return one error that states each distinct problem once, after the runs that have it."""
    runs_by_message: dict[str, list[Values]] = {}
    for values, failure in failures:
        runs_by_message.setdefault(failure.message, []).append(values)
    lines = [f"{len(failures):,} of {plural(len(every), 'run')} cannot start, so nothing was trained."]
    for message, runs in runs_by_message.items():
        lines += ["", *_name_runs(runs, every), indent(message, "  ")]
    is_only_too_large = all(failure.exit_status == DoesNotFitError.exit_status for _, failure in failures)
    return (DoesNotFitError if is_only_too_large else InputError)("\n".join(lines))


def _name_runs(runs: Sequence[Values], every: Sequence[Values]) -> list[str]:
    """Name some runs by the values that only they share, if there are any, or else one by one."""
    shared = {key: value for key, value in runs[0].items() if all(run[key] == value for run in runs)}
    telling = {key: value for key, value in shared.items() if any(run[key] != value for run in every)}
    if sum(telling.items() <= run.items() for run in every) == len(runs):
        return [f"{describe_values(telling)} ({plural(len(runs), 'run')})" if telling else "Every run"]
    names = [describe_values(values) for values in runs[:_MAX_NAMED_RUNS]]
    return names if len(names) == len(runs) else [*names, f"and {len(runs) - len(names):,} more"]
