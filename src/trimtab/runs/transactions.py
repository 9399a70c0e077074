"""The changes to a run folder that take several writes. If a kill interrupts one, the next start completes it.

- Publishing replaces `model/`, which must never hold a mixture of two steps' files.
- A restart (`--restart`) writes the new run to a hidden folder. It replaces the old run once it has a checkpoint.
- A rewind (`--from-step`) moves the later steps to `set-aside/`, where they are a run folder of their own.

Each has a `complete_` function whose every write can be repeated. The order of those writes matters.
"""

import logging
import shutil
from collections.abc import Callable
from itertools import count
from pathlib import Path

from trimtab.core.errors import InputError
from trimtab.runs.checkpoints import list_files, write_checksums
from trimtab.runs.files import fsync, partial_path, to_json, write_atomically
from trimtab.runs.folder import RunFolder

log = logging.getLogger(__name__)

_STAGING = ".restart"


def publish_model(folder: RunFolder, step: int, write: Callable[[Path], None]) -> None:
    """Write the model beside `model/`, and swap the two once it is complete. Files that the user put there stay."""
    model, new, _ = _model_paths(folder)
    partial = partial_path(model)
    shutil.rmtree(partial, ignore_errors=True)
    try:
        partial.mkdir()
        write(partial)
        write_checksums(partial)
        names = list_files(partial)
        old_and_new_names = sorted({*names, *folder.summary.get("model_files", ())})
        folder.update_summary(model_files=old_and_new_names, model_step=None)
        partial.rename(new)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    complete_publish(folder)
    folder.update_summary(model_files=names, model_step=step)


def complete_publish(folder: RunFolder) -> None:
    """Swap in a new model that is waiting, and move the user's own files over from the old one."""
    model, new, old = _model_paths(folder)
    if new.is_dir():
        if model.exists():
            model.rename(old)
        new.rename(model)
        fsync(model.parent)
    if old.is_dir():
        for name in set(list_files(old)) - set(folder.summary.get("model_files", ())):
            _move_file(old / name, model / name)
        shutil.rmtree(old)


def stage_restart(folder: RunFolder) -> None:
    """Point `folder` at an empty staging folder, so that writing to it leaves the earlier run intact."""
    staging = folder.path / _STAGING
    staging.mkdir()
    folder.point_at(staging)


def complete_restart(path: Path) -> None:
    """Replace the run at `path` by the staged one if that has a checkpoint. Otherwise, discard the staged one."""
    if not (path / _STAGING).is_dir():
        return
    old, new = RunFolder.open(path), RunFolder(path / _STAGING)
    if steps := new.checkpoints.steps():
        new.inspect()
        old.clear()
        new.copy_logs(path)
        new.checkpoints.move(steps[-1], old.checkpoints)
        fsync(old.checkpoints.folder)
        old.inspect()
    if old.summary.get("restarting") and old.checkpoints.steps() and (new.path / "summary.json").is_file():
        new.inspect()
        old.summary = {}
        old.update_summary(**new.summary)
        fsync(path)
    shutil.rmtree(new.path)


def readable_run(folder: RunFolder) -> RunFolder:
    """Return the run that is intact: `folder`, or the staged one if it is in the middle of replacing `folder`."""
    if not folder.summary.get("restarting") or not (folder.path / _STAGING).is_dir():
        return folder
    new = RunFolder.open(folder.path / _STAGING)
    if not new.checkpoints.steps():  # Its checkpoint has moved already.
        new.checkpoints = folder.checkpoints
    return new


def step_to_resume(folder: RunFolder, from_step: int | None) -> int | None:
    """Return the step to resume after. It is None for a new run, and 0 for one that has no checkpoint yet."""
    pending = folder.summary.get("rewinding")
    steps = folder.checkpoints.steps() if folder.has_progress() else []
    kept = [step for step in steps if not pending or step <= pending["step"]]
    if from_step is None:
        return max(kept, default=0) if folder.has_progress() else None
    if type(from_step) is not int or from_step not in kept:
        remedy = f"Kept steps: {', '.join(map(str, kept))}." if kept else "Check run.dir, or leave out --from-step."
        if from_step == 0:
            remedy += " To start over, use --restart."
        raise InputError(f"{folder.path} has no checkpoint of step {from_step!r}.", key="--from-step", remedy=remedy)
    return from_step


def latest_intact_step(folder: RunFolder, step: int, *, is_chosen: bool) -> int:
    """Return `step`, or the latest intact checkpoint before it if that one is damaged, or else 0.

    A step that the user has chosen is never replaced by another, and a trained model is never trained again from 0.
    """
    problems, intact = [], 0
    for candidate in reversed([saved for saved in folder.checkpoints.steps() if saved <= step]):
        if not (problem := folder.checkpoints.find_damage(candidate)):
            intact = candidate
            break
        if is_chosen:
            raise InputError(problem, key="--from-step", remedy="Choose another step.")
        problems.append(problem)
    if problems and not intact and folder.has_model():
        raise InputError(
            f"{' '.join(problems)} There is no earlier one to resume from, and {folder.model} is unchanged.",
            remedy="To train it further, make it the model of a new run.",
        )
    for problem in problems:
        log.warning("%s The run continues from step %d.", problem, intact)
    return intact


def rewind(folder: RunFolder, step: int, *, keep_model: bool = False) -> Path | None:
    """Set aside what came after `step`, and return the folder that holds it. Return None if there was nothing.

    With `keep_model`, `model/` stays where it is until the run replaces it.
    """
    latest = max(folder.checkpoints.latest(), folder.summary.get("model_step") or 0)
    if latest <= step and not any(line["step"] > step for line in folder.metrics.read()):
        return None
    number = next(number for number in count(1) if not _set_aside_path(folder, number).exists())
    folder.update_summary(rewinding={"step": step, "number": number, "keep_model": keep_model})
    return complete_rewind(folder)


def complete_rewind(folder: RunFolder) -> Path | None:
    """Carry out the rewind that the summary announces, if any, and return the folder with the later steps."""
    if not (pending := folder.summary.get("rewinding")):
        return None
    step, aside = pending["step"], RunFolder(_set_aside_path(folder, int(pending["number"])))
    if not aside.path.exists():
        _copy_logs_and_summary(folder, aside.path)
    for saved in folder.checkpoints.steps():
        if saved > step:
            folder.checkpoints.move(saved, aside.checkpoints)
    if not pending.get("keep_model"):
        for path in folder.model_files():
            _move_file(path, aside.model / path.relative_to(folder.model))
        folder.summary.pop("model_files", None)
        folder.summary.pop("model_step", None)
    folder.truncate_logs(step)
    folder.fsync_logs()
    fsync(folder.checkpoints.folder)
    del folder.summary["rewinding"]
    folder.summary.pop("tracking_id", None)  # A tracker's server cannot take steps back, so the run gets a new id.
    folder.update_summary(status="running", steps=step)
    return aside.path


def _model_paths(folder: RunFolder) -> tuple[Path, Path, Path]:
    """Return the model's folder, its replacement's and its predecessor's. If `model/` is a link, all are beyond it."""
    model = folder.model.resolve()
    return model, model.with_name(f".{model.name}.new"), model.with_name(f".{model.name}.old")


def _set_aside_path(folder: RunFolder, number: int) -> Path:
    return folder.path / "set-aside" / str(number)


def _move_file(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    source.replace(target)


def _copy_logs_and_summary(folder: RunFolder, to: Path) -> None:
    partial = partial_path(to)
    partial.mkdir(parents=True, exist_ok=True)
    folder.copy_logs(partial)
    summary = {key: value for key, value in folder.summary.items() if key != "rewinding"}
    write_atomically(partial / "summary.json", to_json(summary, indent=2))
    fsync(partial)
    partial.rename(to)
    fsync(to.parent)
