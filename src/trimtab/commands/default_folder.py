"""The run folder of a recipe that names none, which only a call from Python can give."""

import glob
from collections.abc import Iterator, Mapping
from itertools import count
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from trimtab.recipe.data import SourceConfig
from trimtab.recipe.fingerprints import fingerprint
from trimtab.recipe.scalars import resolve_path
from trimtab.recipe.schema import Recipe
from trimtab.recipe.variables import expand_variables
from trimtab.runs.folder import RunFolder
from trimtab.runs.saved_run import holds_run


def python_values_digest(recipe: Recipe) -> str:
    """Return a digest of the recipe's callables, rows and objects, which a stored recipe can only name.

    It is empty if the recipe has none.
    """
    values = list(_python_values(recipe))
    return fingerprint(values) if values else ""


def default_run_dir(recipe: Recipe, digest: str) -> str:
    """Return the first of `runs/MODEL`, `runs/MODEL-2` and so on that holds this job, or else the first free one."""
    stem = resolve_path(f"runs/{Path(recipe.model).name}")
    first = Path(expand_variables(stem, "run.dir"))
    endings = [path.name.removeprefix(first.name) for path in first.parent.glob(f"{glob.escape(first.name)}-*")]
    taken = set()
    for ending in ["", *sorted(ending for ending in endings if ending[1:].isdecimal())]:
        folder = RunFolder(first.with_name(first.name + ending))
        if holds_run(folder.path):
            folder.inspect()
        if folder.has_progress():
            if _is_same_job(folder, digest):
                return stem + ending
            taken.add(ending)
    free = (f"-{number}" if number > 1 else "" for number in count(1))
    return stem + next(ending for ending in free if ending not in taken)


def _is_same_job(folder: RunFolder, digest: str) -> bool:
    """Other differences between the two recipes are refused by name when the run resumes."""
    if (stored := folder.summary.get("python_values")) is not None:
        return bool(stored == digest)
    # Nothing was recorded. An unfinished run may go on, since it is scored again, but its result is never handed out.
    return not digest or folder.summary.get("status") != "finished"


def _python_values(node: Any) -> Iterator[Any]:
    if isinstance(node, SourceConfig):
        if not isinstance(node.path, str):
            yield node.path
    elif isinstance(node, BaseModel):
        yield from _python_values([value for _, value in node])
    elif isinstance(node, Mapping):
        yield from _python_values(list(node.values()))
    elif isinstance(node, list | tuple):
        for item in node:
            yield from _python_values(item)
    elif node is not None and not isinstance(node, str | int | float):
        yield node
