"""Replacing a run's `model/`, so that it never holds a mixture of two steps' files."""

import shutil
from collections.abc import Callable
from pathlib import Path

from trimtab.runs.checksums import files_in, seal
from trimtab.runs.files import partial_name, sync
from trimtab.runs.folder import RunFolder


def publish_model(folder: RunFolder, step: int, write: Callable[[Path], None]) -> None:
    """Write the model beside `model/`, and swap the two once it is whole. Files that the user put there stay."""
    model, new, _ = _places(folder)
    partial = partial_name(model)
    shutil.rmtree(partial, ignore_errors=True)
    try:
        partial.mkdir()
        write(partial)
        seal(partial)
        names = files_in(partial)
        both = sorted({*names, *folder.summary.get("model_files", ())})
        folder.update_summary(model_files=both, model_step=None)
        partial.rename(new)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    complete_publishing(folder)
    folder.update_summary(model_files=names, model_step=step)


def complete_publishing(folder: RunFolder) -> None:
    """Carry out the swap. After a kill, the next start calls this again."""
    model, new, old = _places(folder)
    if new.is_dir():
        if model.exists():
            model.rename(old)
        new.rename(model)
        sync(model.parent)
    if old.is_dir():
        for name in set(files_in(old)) - set(folder.summary.get("model_files", ())):
            (model / name).parent.mkdir(parents=True, exist_ok=True)
            (old / name).replace(model / name)
        shutil.rmtree(old)


def _places(folder: RunFolder) -> tuple[Path, Path, Path]:
    """The model, its replacement and its predecessor. If `model/` is a link to another disk, all three are there."""
    model = folder.model.resolve()
    return model, model.with_name(f".{model.name}.new"), model.with_name(f".{model.name}.old")
