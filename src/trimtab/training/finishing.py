"""The end of a run that nothing has interrupted: the last checkpoint, the model, the last score and the summary."""

import logging
from pathlib import Path

from trimtab.evaluation.comparison import Comparison, compare
from trimtab.runs.eval_log import in_brief
from trimtab.runs.publishing import publish_model
from trimtab.training import summary
from trimtab.training.planning import Job
from trimtab.training.results import Result
from trimtab.training.save_model import complete_model, loading_lines
from trimtab.training.state import Run

log = logging.getLogger(__name__)


def finish(run: Run, job: Job, again: str) -> Result:
    """`again` is what to run, if steps are left."""

    def write_model(path: Path) -> None:
        run.learners.policy.export(path)
        complete_model(job, path)

    run.save()
    run.interrupts.raise_if_waiting()
    if not _is_model_current(run):
        run.progress.activity("Saving the model")
        publish_model(run.folder, run.done, write_model)
    run.evaluate()
    before, after = (run.scores.by_step[step] if run.scores else None for step in (0, run.done))
    comparison = compare(before, after) if before and after else Comparison(None)
    result = Result(
        dir=run.folder.path,
        model_dir=run.folder.model,
        steps=run.done,
        eval_before=before.mean if before else None,
        eval_after=after.mean if after else None,
        warnings=tuple(run.journal.concerns.by_kind().values()),
    )
    run.folder.update_summary(
        status="finished" if run.done == run.steps else "stopped",
        eval_after=result.eval_after,
        eval_change=in_brief(comparison.change) if comparison.change else None,
        eval_verdict=comparison.verdict,
        eval_caveat=comparison.caveat,
        peak_bytes=run.journal.peak_bytes(),
        worker_peak_bytes=run.journal.memory.of_workers or None,
        warnings=result.warnings,
    )
    run.progress.activity(None)
    summary.say(result, loading_lines(job, result.model_dir), run, again)
    return result


def _is_model_current(run: Run) -> bool:
    """Whether `model/` already holds this step, whole. A start that trained nothing then leaves it alone."""
    if run.has_trained or run.folder.summary.get("model_step") != run.done or not run.folder.has_model():
        return False
    if problem := run.folder.model_damage():
        log.warning("%s It is written again from the checkpoint.", problem)
    return problem is None
