"""Scores a saved step for `trimtab eval` just as its run did, with the same plan, rows and random numbers."""

import logging
from functools import partial

from trimtab.core.errors import DoesNotFitError, InputError, UntrustedCodeError, explain_out_of_memory
from trimtab.core.progress import Progress
from trimtab.core.protocols import Learner
from trimtab.core.records import EvalResult
from trimtab.core.settings import ExecutionSettings
from trimtab.core.text import format_bytes, plural
from trimtab.doctor.preflight import preflight
from trimtab.evaluation.comparison import compare_scores
from trimtab.evaluation.evaluators import Evaluator
from trimtab.evaluation.format import describe_comparison, describe_score, score_label
from trimtab.export.trained_model import open_trained_model
from trimtab.job.inputs import Inputs
from trimtab.job.job import Job, RunnableJob
from trimtab.models.safetensors_io import TensorReaders, open_tensors
from trimtab.planner.plan import ExecutionPlan, make_plan
from trimtab.runs.eval_log import EvalLog
from trimtab.runs.log import HEADLINE
from trimtab.runs.saved_run import SavedRun
from trimtab.training.evaluator import build_evaluator
from trimtab.training.placement import load_models_or_replan
from trimtab.training.resolve import job_to_run
from trimtab.training.resume import changed_contents, resume_pins, stored_settings

log = logging.getLogger(__name__)

_FREE_MEMORY = "Free some memory (see trimtab doctor), or wait for the run to end."


def score_run(inputs: Inputs, run: SavedRun | None, *, trained: bool, progress: Progress) -> EvalResult:
    """Score the run's step and log the result. With no `run`, or if not `trained`, score the starting model."""
    for warning in run.warnings if run else ():
        log.warning("%s", warning)
    step = run.step if run and trained else 0
    weights = _open_weights(run) if run and trained else None
    job = _resolve_job(inputs, run)
    has_same_rows = run is not None and _has_same_rows(job, run)
    plan = partial(_plan_evaluation, stored=stored_settings(job, run.folder) if run else None)
    execution = plan(job)
    preflight(job.machine, execution.devices)
    before = None
    with explain_out_of_memory(_FREE_MEMORY), load_models_or_replan(job, execution, plan) as models:
        evaluator = build_evaluator(job, models)
        assert evaluator  # `run_eval` has refused a recipe without held-out rows.
        if run and has_same_rows and _was_scored_on_training_rows(run):
            evaluator.on_training_rows = True
        progress.set_activity(f"Scoring {plural(evaluator.rows, 'row')}")
        if run and weights is not None:
            before = _starting_score(evaluator, run) if has_same_rows else None
            _set_weights(models.placement.learners.policy, weights, run)
        score = evaluator.evaluate(step)
    progress.set_activity(None)
    when = f"at step {step}" if step else "of the starting model"
    for result in (score, *score.others.values()):
        log.info("%s %s: %s", score_label(score, result.metric), when, describe_score(result))
    if before:
        comparison = compare_scores(before, score)
        if comparison.change:
            log.info("Change since the start: %s", describe_score(comparison.change, "+.3f"))
        log.info("%s", describe_comparison(comparison), extra=HEADLINE)
    return score


def _resolve_job(inputs: Inputs, run: SavedRun | None) -> RunnableJob:
    if run is None:
        return job_to_run(inputs)
    try:
        return job_to_run(inputs, resume_pins(run.folder, inputs.recipe))
    except UntrustedCodeError:
        raise run.untrusted_code_error(inputs.recipe.model) from None


def _starting_score(evaluator: Evaluator, run: SavedRun) -> EvalResult:
    """Return the run's own score of its starting model if that is comparable, or else measure it."""
    if stored := EvalLog(run.folder, evaluator.record).read().get(0):
        return stored
    log.info("The starting model has no score under this reward and these settings, so it is scored first.")
    return evaluator.evaluate(0)


def _was_scored_on_training_rows(run: SavedRun) -> bool:
    """Whether the run held out its own training rows, even if `data.train` has been edited since."""
    rows = run.folder.summary["fingerprints"]
    return bool(run.folder.summary.get("eval_on_training_rows")) or rows.get("data.eval") == rows.get("data.train")


def _has_same_rows(job: RunnableJob, run: SavedRun) -> bool:
    """Whether the rows are those that the run held out. Raises `InputError` if a model or template has changed."""
    if "fingerprints" not in run.folder.summary:
        return False
    changed = changed_contents(job, run.folder)
    if model_keys := [key for key in changed if not key.startswith("data.")]:
        problem = f"The content of {model_keys[0]} has changed since {run.folder.path} was trained."
        raise InputError(problem, remedy="Restore it.")
    rows_key = "data.train" if isinstance(job.recipe.data.eval, float) else "data.eval"
    if rows_key in changed:
        log.warning(
            "The rows of %s have changed since training, so this score cannot be compared with the run's, and the "
            "model may have been trained on some of them.",
            rows_key,
        )
    return rows_key not in changed


def _plan_evaluation(job: Job, stored: ExecutionSettings | None) -> ExecutionPlan:
    """Return the run's `stored` plan or else a new one. Only the phases of loading and evaluating have to fit."""
    for settings in [stored, None] if stored else [None]:
        execution = make_plan(job, settings, suggest=False)
        plan = execution.plan
        phases = ("load",) if plan.rough else ("load", "evaluate")
        needed = max(phase["peak_bytes"] for name, phase in plan.phases.items() if name in phases)
        if needed <= plan.capacity_bytes:
            return execution
    problem = f"Scoring needs {format_bytes(needed)}, but only {format_bytes(plan.capacity_bytes)} is available."
    raise DoesNotFitError(problem, remedy=_FREE_MEMORY)


def _open_weights(run: SavedRun) -> TensorReaders:
    if run.checkpoint:
        return open_tensors([run.checkpoint])
    parameters = open_trained_model(run).load("cpu").named_parameters()
    return {name: parameter.detach for name, parameter in parameters if parameter.requires_grad}


def _set_weights(learner: Learner, weights: TensorReaders, run: SavedRun) -> None:
    try:
        learner.set_weights(weights)
    except ValueError as name:
        problem = f"Step {run.step} of {run.folder.path} does not fit its model and tuning, at {name}."
        raise InputError(problem, remedy="Restore the run's files.") from None
