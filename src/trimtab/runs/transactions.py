"""Going back to an earlier checkpoint. What came after it moves to `set-aside/`, where it is a run folder of its own.

The summary names the step before anything moves, and each move can be repeated. So after a kill, the next start
completes the work.
"""

import logging
import shutil
from collections.abc import Callable
from itertools import count
from pathlib import Path

from trimtab.core.errors import InputError
from trimtab.runs.checksums import files_in, seal
from trimtab.runs.files import fsync, partial_path, to_json, write_atomically
from trimtab.runs.folder import RunFolder

log = logging.getLogger(__name__)


def publish_model(folder: RunFolder, step: int, write: Callable[[Path], None]) -> None:
    """Write the model beside `model/`, and swap the two once it is whole. Files that the user put there stay."""
    model, new, _ = _places(folder)
    partial = partial_path(model)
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
    complete_publish(folder)
    folder.update_summary(model_files=names, model_step=step)


def complete_publish(folder: RunFolder) -> None:
    """Carry out the swap. After a kill, the next start calls this again."""
    model, new, old = _places(folder)
    if new.is_dir():
        if model.exists():
            model.rename(old)
        new.rename(model)
        fsync(model.parent)
    if old.is_dir():
        for name in set(files_in(old)) - set(folder.summary.get("model_files", ())):
            (model / name).parent.mkdir(parents=True, exist_ok=True)
            (old / name).replace(model / name)
        shutil.rmtree(old)


def _places(folder: RunFolder) -> tuple[Path, Path, Path]:
    """The model, its replacement and its predecessor. If `model/` is a link to another disk, all three are there."""
    model = folder.model.resolve()
    return model, model.with_name(f".{model.name}.new"), model.with_name(f".{model.name}.old")


_STAGING = ".restart"


def stage_restart(folder: RunFolder) -> None:
    """Point `folder` at an empty staging folder, so that what is written to it leaves the earlier run whole."""
    staging = folder.path / _STAGING
    staging.mkdir()
    folder.point_at(staging)


def complete_restart(path: Path) -> None:
    """Replace the run at `path` by the staged one if that has a checkpoint. Otherwise, discard the staged one."""
    if not (path / _STAGING).is_dir():
        return
    old, new = RunFolder(path), RunFolder(path / _STAGING)
    old.inspect()
    if steps := new.checkpoints.steps():
        new.inspect()
        old.clear()
        new.copy_records(path)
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
    """Return the run that is whole: `folder`, or the staged one if it is in the middle of replacing `folder`."""
    if not folder.summary.get("restarting") or not (folder.path / _STAGING).is_dir():
        return folder
    new = RunFolder(folder.path / _STAGING)
    new.inspect()
    if not new.checkpoints.steps():  # Its checkpoint has moved already.
        new.checkpoints = folder.checkpoints
    return new


def step_to_resume(folder: RunFolder, wanted: int | None) -> int | None:
    """None for a new run, and 0 for one that stopped before its first checkpoint."""
    pending = folder.summary.get("rewinding")
    steps = folder.checkpoints.steps() if folder.has_progress() else []
    kept = [step for step in steps if not pending or step <= pending["step"]]
    if wanted is None:
        return max(kept, default=0) if folder.has_progress() else None
    if type(wanted) is not int or wanted not in kept:
        remedy = f"Kept steps: {', '.join(map(str, kept))}." if kept else "Check run.dir, or leave out --from-step."
        start = " To start over, use --restart." if wanted == 0 else ""
        raise InputError(f"--from-step: {folder.path} has no checkpoint of step {wanted!r}. {remedy}{start}")
    return wanted


def latest_intact_step(folder: RunFolder, step: int, *, is_chosen: bool) -> int:
    """Return `step`, or the latest whole checkpoint before it if that one is damaged. It is 0 if there is none.

    A step that the user has chosen is never replaced by another, and a trained model is never trained again from 0.
    """
    problems = []
    for kept in reversed([kept for kept in folder.checkpoints.steps() if kept <= step]):
        if not (problem := folder.checkpoints.find_damage(kept)):
            break
        if is_chosen:
            raise InputError(f"--from-step: {problem} Choose another step.")
        problems.append(problem)
    else:
        kept = 0
    if problems and not kept and folder.has_model():
        raise InputError(
            f"{' '.join(problems)} There is no earlier one to resume from. {folder.model} is unchanged: "
            "to train it further, give it as the model of a new run."
        )
    for problem in problems:
        log.warning("%s The run goes on from step %d.", problem, kept)
    return kept


def rewind(folder: RunFolder, step: int, *, keep_model: bool = False) -> Path | None:
    """Set aside what came after `step`, and return the folder that holds it, if anything did.

    With `keep_model`, `model/` stays where it is until the run replaces it.
    """
    has_later_model = (folder.summary.get("model_step") or 0) > step
    if folder.checkpoints.latest() <= step and not has_later_model and not _has_later_metrics(folder, step):
        return None
    number = next(number for number in count(1) if not _place(folder, number).exists())
    folder.update_summary(rewinding={"step": step, "number": number, "keep_model": keep_model})
    return complete_rewind(folder)


def complete_rewind(folder: RunFolder) -> Path | None:
    if not (pending := folder.summary.get("rewinding")):
        return None
    step, aside = pending["step"], RunFolder(_place(folder, int(pending["number"])))
    if not aside.path.exists():
        _copy_records(folder, aside.path)
    for later in folder.checkpoints.steps():
        if later > step:
            folder.checkpoints.move(later, aside.checkpoints)
    moves_model = not pending.get("keep_model")
    for path in folder.model_files(folder.summary.get("model_files", ()) if moves_model else ()):
        target = aside.model / path.relative_to(folder.model)
        target.parent.mkdir(parents=True, exist_ok=True)
        path.replace(target)
    folder.cut_records(step)
    folder.sync_records()
    fsync(folder.checkpoints.folder)
    del folder.summary["rewinding"]
    # A tracker's server cannot take steps back, so the curves go on under a new name.
    folder.summary.pop("tracking_id", None)
    if moves_model:
        folder.summary.pop("model_files", None)
        folder.summary.pop("model_step", None)
    folder.update_summary(status="running", steps=step)
    return aside.path


def _has_later_metrics(folder: RunFolder, step: int) -> bool:
    return folder.metrics.path.is_file() and any(line["step"] > step for line in folder.metrics.read())


def _place(folder: RunFolder, number: int) -> Path:
    return folder.path / "set-aside" / str(number)


def _copy_records(folder: RunFolder, to: Path) -> None:
    partial = partial_path(to)
    partial.mkdir(parents=True, exist_ok=True)
    folder.copy_records(partial)
    summary = {key: value for key, value in folder.summary.items() if key != "rewinding"}
    write_atomically(partial / "summary.json", to_json(summary, indent=2))
    fsync(partial)
    partial.rename(to)
    fsync(to.parent)
