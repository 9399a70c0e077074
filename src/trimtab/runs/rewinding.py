"""Going back to an earlier checkpoint. What came after it moves to `set-aside/`, where it is a run folder of its own.

The summary names the step before anything moves, and each move can be repeated. So after a kill, the next start
completes the work.
"""

import logging
from itertools import count
from pathlib import Path

from trimtab.core.errors import InputError
from trimtab.runs.files import partial_name, sync, to_json, write_text
from trimtab.runs.folder import RunFolder

log = logging.getLogger(__name__)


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


def latest_whole_step(folder: RunFolder, step: int, *, is_chosen: bool) -> int:
    """Return `step`, or the latest whole checkpoint before it if that one is damaged. It is 0 if there is none.

    A step that the user has chosen is never replaced by another, and a trained model is never trained again from 0.
    """
    problems = []
    for kept in reversed([kept for kept in folder.checkpoints.steps() if kept <= step]):
        if not (problem := folder.checkpoints.damage(kept)):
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
    return complete_rewinding(folder)


def complete_rewinding(folder: RunFolder) -> Path | None:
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
    sync(folder.checkpoints.folder)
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
    partial = partial_name(to)
    partial.mkdir(parents=True, exist_ok=True)
    folder.copy_records(partial)
    summary = {key: value for key, value in folder.summary.items() if key != "rewinding"}
    write_text(partial / "summary.json", to_json(summary, indent=2))
    sync(partial)
    partial.rename(to)
    sync(to.parent)
