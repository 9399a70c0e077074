"""What the studio does to a run: it checks the name of a new one, resumes it, and forgets a start that failed."""

import json
import os
from contextlib import suppress

from trimtab.core.errors import InputError
from trimtab.recipe.stored import dotted_items
from trimtab.runs.folder import RunFolder
from trimtab.runs.lock import LOCK_FILES
from trimtab.studio.run_index import MAX_RUN_DEPTH, RunIndex


def unused_run_name(runs: RunIndex, stem: str) -> str:
    """Return `stem`, or else the first of `stem-2`, `stem-3` and so on under which nothing has been trained."""
    names = (stem if number == 1 else f"{stem}-{number}" for number in range(1, 10**6))
    return next(name for name in names if not os.path.lexists(runs.root / name) or runs.overview(name).never_began)


def name_to_start(runs: RunIndex, typed: str) -> str:
    """Return the name under which a run would be listed. Raise `InputError` if none can start there."""
    folder = runs.folder(typed.strip().replace("\\", "/").rstrip("/"))
    parts = folder.relative_to(runs.root).parts
    if not 0 < len(parts) <= MAX_RUN_DEPTH or "${" in typed or not typed.isprintable():
        raise InputError(f"A run's name has 1 to {MAX_RUN_DEPTH} folder names, with no ${{ and no control character.")
    name = "/".join(parts)
    if runs.overview(name).is_live:
        raise InputError(f"{name} is already running.")
    try:
        with suppress(FileNotFoundError):
            folder.stat()  # It fails if the name is too long, or leads through a file.
        RunFolder.open(runs.checked_folder(name))
    except InputError as error:
        raise InputError(error.problem, remedy="Choose another name.") from None
    except OSError as error:
        raise InputError(f"{error.strerror}.", remedy="Choose another name.") from None
    return name


def resume_run(runs: RunIndex, name: str, *overrides: str) -> None:
    """Continue a run from its own `recipe.yaml`, with an override for each path that has moved."""
    then, now = dict(dotted_items(runs.recipe_as_written(name))), dotted_items(runs.stored_recipe(name))
    moved = [f"{key}={json.dumps(value)}" for key, value in now if value != then.get(key) and key != "run.dir"]
    runs.launcher.train(name, runs.folder(name) / "recipe.yaml", runs.folder(name), *moved, *overrides)


def dismiss_start(runs: RunIndex, name: str) -> None:
    """Forget a start that failed or was stopped. If the run never began, its empty folder is removed too."""
    if (overview := runs.overview(name)).is_live:
        return
    runs.launcher.forget(name)
    if overview.never_began:
        folder = runs.folder(name)
        with suppress(OSError):
            for file in LOCK_FILES:
                (folder / file).unlink(missing_ok=True)
            while folder != runs.root:  # It stops at the first folder that is not empty.
                folder.rmdir()
                folder = folder.parent
