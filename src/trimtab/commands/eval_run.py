"""Scoring a kept step as its run did: the same model builder, plan, rows and draws."""

import logging
from functools import partial

from trimtab.core.errors import (
    DoesNotFitError,
    InputError,
    UntrustedCodeError,
    explain_out_of_memory,
)
from trimtab.core.progress import Progress
from trimtab.core.protocols import Learner
from trimtab.core.records import EvalResult
from trimtab.core.settings import ExecutionSettings
from trimtab.core.text import format_bytes, plural
from trimtab.doctor.preflight import preflight
from trimtab.evaluation.comparison import compare_scores
from trimtab.evaluation.evaluators import RecordedEvaluator
from trimtab.evaluation.format import describe_comparison, describe_score, name_of
from trimtab.export.trained_model import open_trained_model
from trimtab.job.inputs import Inputs
from trimtab.job.job import Job, RunnableJob
from trimtab.models.safetensors_io import TensorReaders, open_tensors
from trimtab.planner.plan import ExecutionPlan, make_plan
from trimtab.runs.eval_log import EvalLog
from trimtab.runs.saved_run import SavedRun
from trimtab.training.evaluator import build_evaluator
from trimtab.training.placement import load_models_or_replan
from trimtab.training.resolve import job_to_run
from trimtab.training.resume import changed_contents, resume_pins, stored_settings

log = logging.getLogger(__name__)

_MAKE_ROOM = "Free some memory (see trimtab doctor), or wait for the run to end."


def rescore(inputs: Inputs, run: SavedRun | None, *, trained: bool, progress: Progress) -> EvalResult:
    """With no `run`, or if not `trained`, the starting model is scored."""
    for warning in run.warnings if run else ():
        log.warning("%s", warning)
    step = run.step if run and trained else 0
    weights = _weights(run) if run and trained else None
    job = _prepared(inputs, run)
    has_same_rows = _has_same_rows(job, run) if run else False
    before = None
    plan = partial(_planned, stored=stored_settings(job, run.folder) if run else None)
    execution = plan(job)
    preflight(job.machine, execution.devices)
    with explain_out_of_memory(_MAKE_ROOM), load_models_or_replan(job, execution, plan) as models:
        evaluator = build_evaluator(job, models)
        assert evaluator
        evaluator.on_training_rows |= bool(run and has_same_rows and _was_scored_on_training_rows(run))
        progress.set_activity(f"Scoring {plural(evaluator.rows, 'row')}")
        if run and weights is not None:
            before = _score_before(evaluator, run) if has_same_rows else None
            _fill(models.placement.learners.policy, weights, run)
        score = evaluator(step)
    progress.set_activity(None)
    for each in (score, *score.others.values()):
        moment = f"at step {step}" if step else "of the starting model"
        log.info("%s %s: %s", name_of(score, each.metric), moment, describe_score(each))
    if before:
        comparison = compare_scores(before, score)
        if comparison.change:
            log.info("Change since the start: %s", describe_score(comparison.change, "+.3f"))
        log.info("%s", describe_comparison(comparison), extra={"headline": True})
    return score


def _prepared(inputs: Inputs, run: SavedRun | None) -> RunnableJob:
    try:
        return job_to_run(inputs, resume_pins(run.folder, inputs.recipe) if run else None)
    except UntrustedCodeError:
        if run is None:
            raise
        raise run.untrusted_code_error(inputs.recipe.model) from None


def _score_before(evaluator: RecordedEvaluator, run: SavedRun) -> EvalResult:
    """The run's own score of its starting model if that has the same record, or else a new one."""
    if stored := EvalLog(run.folder, evaluator.record).read().get(0):
        return stored
    log.info("The run has no score of its start under this reward and these settings, so that is scored first.")
    return evaluator(0)


def _was_scored_on_training_rows(run: SavedRun) -> bool:
    """This stays true after `data.train` has been edited."""
    rows = run.folder.summary["fingerprints"]
    return bool(run.folder.summary.get("eval_on_training_rows")) or rows.get("data.eval") == rows.get("data.train")


def _has_same_rows(job: RunnableJob, run: SavedRun) -> bool:
    """Whether the rows are those that the run held out. Trained weights on another model are refused."""
    if "fingerprints" not in run.folder.summary:
        return False
    changed = changed_contents(job, run.folder)
    if vital := [key for key in changed if not key.startswith("data.")]:
        raise InputError(f"The content of {vital[0]} has changed since {run.folder.path} was trained. Restore it.")
    if (key := "data.train" if isinstance(job.recipe.data.eval, float) else "data.eval") in changed:
        log.warning(
            "The rows of %s have changed since training, so this score cannot be compared with the run's, and the "
            "model may have been trained on some of them.",
            key,
        )
        return False
    return True


def _planned(job: Job, stored: ExecutionSettings | None) -> ExecutionPlan:
    """Nothing is learned here, so the phases that learn need not fit."""
    for settings in [stored, None] if stored else [None]:
        execution = make_plan(job, settings, suggest=False)
        needed = ("load",) if execution.plan.rough else ("load", "evaluate")
        phases = [phase for name, phase in execution.plan.phases.items() if name in needed]
        if all(phase["peak_bytes"] <= execution.plan.capacity_bytes for phase in phases):
            return execution
    need, room = map(format_bytes, (max(phase["peak_bytes"] for phase in phases), execution.plan.capacity_bytes))
    raise DoesNotFitError(f"Scoring needs {need}, and may take {room}. {_MAKE_ROOM}")


def _weights(run: SavedRun) -> TensorReaders:
    if run.checkpoint:
        return open_tensors([run.checkpoint])
    parameters = open_trained_model(run).load("cpu").named_parameters()
    return {name: parameter.detach for name, parameter in parameters if parameter.requires_grad}


def _fill(learner: Learner, weights: TensorReaders, run: SavedRun) -> None:
    try:
        learner.set_weights(weights)
    except ValueError as name:
        raise InputError(
            f"Step {run.step} of {run.folder.path} does not fit its model and tuning, at {name}. "
            "Restore the run's files."
        ) from None
