"""Scores models for `eval` and `compare` as a run scores itself, but with nothing that only training needs."""

import logging
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from trimtab.commands.eval_models import Candidate
from trimtab.commands.eval_recipes import ScoringRecipes
from trimtab.commands.eval_results import Evaluation
from trimtab.commands.trained_rows import TrainedRows
from trimtab.core.errors import DoesNotFitError, InputError, UntrustedCodeError, explain_out_of_memory
from trimtab.core.progress import Progress
from trimtab.core.protocols import Learner
from trimtab.core.records import EvalResult
from trimtab.core.settings import PARALLEL_KEYS, ExecutionSettings
from trimtab.core.text import format_bytes, plural
from trimtab.data.index import describe_dropped
from trimtab.data.splits import Selection
from trimtab.doctor.preflight import preflight
from trimtab.evaluation.comparison import MIN_DISTINCT_INPUTS, compare_scores, without_rows
from trimtab.evaluation.evaluators import Evaluator
from trimtab.evaluation.samples import SampleLine, with_stored_images
from trimtab.export.trained_model import open_trained_model
from trimtab.inference.run_columns import trained_columns
from trimtab.job.inputs import Inputs
from trimtab.job.job import Job, RunnableJob
from trimtab.models.safetensors_io import TensorReaders, open_tensors
from trimtab.planner.plan import ExecutionPlan, make_plan, parse_stored_settings
from trimtab.planner.suggestions import could_use_vllm
from trimtab.preprocess.chosen_rows import ChosenRows
from trimtab.preprocess.scan import RowScan
from trimtab.recipe.fields import replace_key
from trimtab.recipe.fingerprints import fingerprint
from trimtab.recipe.overrides import Overrides
from trimtab.recipe.stored import secrets_of
from trimtab.runs.eval_log import EvalLog
from trimtab.runs.saved_run import SavedRun
from trimtab.training.evaluator import build_evaluator
from trimtab.training.placement import load_models_or_replan, release_memory_after
from trimtab.training.resolve import job_to_run, machine_summary
from trimtab.training.resume import changed_contents, resume_pins

log = logging.getLogger(__name__)

_FREE_MEMORY = "Free some memory (see trimtab doctor), or wait for the run to end."


@dataclass(frozen=True, kw_only=True)
class ReadyModel:
    """A candidate that has passed every check and has a plan. Its weights are on disk, and none is loaded."""

    candidate: Candidate
    job: RunnableJob
    execution: ExecutionPlan
    weights: TensorReaders | None
    """What a run has trained, to be loaded over its starting model."""
    has_reference: bool
    """Whether DPO's loss means anything for it. That is measured against the model that training started from."""


@dataclass(frozen=True)
class RowsToScore:
    """The held-out rows of a command, in the job of the model that has read them."""

    job: RunnableJob
    trained: TrainedRows
    are_edited: bool
    """Whether they should be a run's own held-out rows, but their file has changed since training."""


def evaluate_model(inputs: Inputs, recipes: ScoringRecipes, candidate: Candidate, progress: Progress) -> Evaluation:
    """Score one model, and for a run also its change since the start."""
    rows = resolve_rows(inputs, recipes, candidate)
    if recipes.reader_of_rows(candidate) is candidate:
        model = _make_ready(rows.job, candidate, recipes)
    else:
        (model,) = ready_on_same_rows(rows.job, held_out_scan(rows.job), recipes, [candidate])
    if learned := rows.trained.of(candidate):
        share = rows.trained.describe(learned)
        log.warning("%s was trained on %s, so its score may not hold for new ones.", candidate.name, share)
    return score(model, progress, learned=learned, with_change=not rows.are_edited)


def resolve_rows(inputs: Inputs, recipes: ScoringRecipes, first: Candidate) -> RowsToScore:
    """Find the rows to score. Warn of any that are dropped, and if a run's held-out rows have changed."""
    job = _resolve_job(inputs, recipes.reader_of_rows(first), recipes.overrides)
    if dropped := job.dataset.dropped.get("data.eval"):
        log.warning("data.eval: %s", describe_dropped(dropped))
    run = None if recipes.overrides.within("data") else recipes.base.run
    key = "data.train" if isinstance(job.recipe.data.eval, float) else "data.eval"
    if run and key in _changed_keys(job, run):
        log.warning(
            "The rows of %s have changed since training, so this score cannot be compared with the run's, and the "
            "model may have been trained on some of them.",
            key,
        )
        return RowsToScore(job, TrainedRows(job, held_out_by=None), are_edited=True)
    return RowsToScore(job, TrainedRows(job, held_out_by=run), are_edited=False)


def _resolve_job(inputs: Inputs, candidate: Candidate, overrides: Overrides) -> RunnableJob:
    """Resolve a candidate's job. Raises `InputError` if a run's model or template has changed since training."""
    if (run := candidate.run) is None:
        return job_to_run(inputs)
    try:
        job = job_to_run(inputs, resume_pins(run.folder, inputs.recipe))
    except UntrustedCodeError:
        raise run.untrusted_code_error(inputs.recipe.model) from None
    for key in () if candidate.is_whole_model else _changed_keys(job, run):
        if key == "model" or (key == "chat.template" and not overrides.within("chat")):
            problem = f"The content of {key} has changed since {run.folder.path} was trained."
            raise InputError(problem, remedy="Restore it.")
    return job


def held_out_scan(job: RunnableJob, left_out: Collection[int] = ()) -> RowScan:
    """Return a scan of exactly the rows that a job scores, without those at the positions `left_out`."""
    rows, data = job.dataset.held_out_rows, job.recipe.data
    kept = sorted({*range(len(rows))[: job.recipe.eval.limit]} - {*left_out})
    share = [data.eval, data.hold_out_rule] if isinstance(data.eval, float) else None
    digest = fingerprint([job.dataset.fingerprints, share, kept])
    sources = [job.dataset.held_out_row_sources[position] for position in kept]
    return job.inputs.scans[0].of_held_out(ChosenRows(Selection(rows, kept), digest, sources))


def ready_on_same_rows(
    rows_job: RunnableJob, scan: RowScan, recipes: ScoringRecipes, candidates: Sequence[Candidate]
) -> list[ReadyModel]:
    """Check and plan each candidate for these rows. Another tokenizer must not drop any, or change the split."""
    models = []
    for candidate in candidates:
        recipe = recipes.for_model(candidate)
        for key in () if scan.has_documents else ("data.max_tokens", "data.max_prompt_tokens"):
            recipe = replace_key(recipe, key, None)
        with _naming(candidate):
            job = _resolve_job(replace(rows_job.inputs, recipe=recipe, scans=[scan]), candidate, recipes.overrides)
            if dropped := job.dataset.dropped.get("data.eval"):
                problem = f"It cannot be scored on the same rows as the others. {describe_dropped(dropped)}"
                raise InputError(problem, remedy="Give a data.eval without such rows.")
            models.append(_make_ready(job, candidate, recipes))
    return models


def _make_ready(job: RunnableJob, candidate: Candidate, recipes: ScoringRecipes) -> ReadyModel:
    """Plan a resolved job, and find the weights of its step."""
    candidate = candidate.reopened()
    run, recipe = candidate.run, job.recipe
    for warning in run.warnings if run else ():
        log.warning("%s", warning)
    is_other_run = run and not (recipes.base.run and recipes.base.run.folder.path == run.folder.path)
    for column in trained_columns(run).new_parts(job.inputs.column_roles) if run and is_other_run else ():
        log.warning(
            'The column "%s" is part of the prompt here, and %s was trained without it.', column, candidate.name
        )
    is_start_of_base = recipes.base.has_recipe and recipe.model == recipes.base.tree["model"]
    has_reference = (candidate.has_recipe or is_start_of_base) and not candidate.is_whole_model
    if (
        recipe.algorithm.preference_beta
        and not has_reference
        and (not recipe.has_reward or recipe.eval.metric == "loss")
    ):
        raise InputError(
            f"DPO's loss measures a run against its own starting model, and {candidate.name} has none here.",
            remedy="Score its answers instead, with an override such as reward=exact.",
        )
    is_as_trained = run and candidate.tree is recipes.base.tree and not recipes.overrides.items
    execution = _plan(job, _stored_settings(job, run) if run and is_as_trained else None)
    preflight(job.machine, execution.devices)
    for model in () if job.joins_cluster else job.roles().values():
        model.files.fetch_weights()
    weights = _open_weights(run) if run and candidate.is_trained and not candidate.is_whole_model else None
    return ReadyModel(candidate=candidate, job=job, execution=execution, weights=weights, has_reference=has_reference)


def score(model: ReadyModel, progress: Progress, *, learned: Collection[int], with_change: bool) -> Evaluation:
    """Load a model, score it, and free its memory.

    `learned` are the rows that it was trained on. `with_change` pairs a run's score with its starting model's.
    """
    progress.set_activity(f"Loading {model.candidate.name}")
    try:
        return _load_and_score(model, progress, learned, with_change)
    finally:
        release_memory_after(model.job)


def _load_and_score(model: ReadyModel, progress: Progress, learned: Collection[int], with_change: bool) -> Evaluation:
    job, run, before = model.job, model.candidate.run, None
    step = run.step if run and model.candidate.is_trained else 0
    samples: list[SampleLine] = []
    plan = partial(_plan, stored=None)
    with explain_out_of_memory(_FREE_MEMORY), load_models_or_replan(job, model.execution, plan) as models:
        evaluator = build_evaluator(
            job, models, with_loss=model.has_reference or not job.recipe.algorithm.preference_beta
        )
        assert evaluator  # A recipe without held-out rows has been refused.
        evaluator.on_training_rows = bool(learned)
        progress.set_activity(f"Scoring {model.candidate.name} on {plural(evaluator.rows, 'row')}")
        evaluator.use_weights_as_reference()
        if run and model.weights is not None:
            before = _starting_score(evaluator, run) if with_change else None
            _set_weights(models.placement.learners.policy, model.weights, run)
        result = evaluator.evaluate(step, lambda line: samples.append(with_stored_images(line, None)))
    samples.sort(key=lambda line: line["group"])
    unseen = None
    has_a_value_per_row = len(job.dataset.held_out_rows) == len(job.dataset.held_out or ())  # No document is split.
    if learned and has_a_value_per_row and len(result.values) - len(learned) >= MIN_DISTINCT_INPUTS:
        unseen, before = without_rows(result, learned), before and without_rows(before, learned)
    comparison = compare_scores(before, unseen or result) if before else None
    return Evaluation(step, result, unseen, comparison, secrets_of(job.recipe).hide(samples))


@contextmanager
def _naming(candidate: Candidate) -> Iterator[None]:
    """Say which of several models an error is about."""
    try:
        yield
    except (InputError, DoesNotFitError) as error:
        if error.key != "model":
            error.key = f"{candidate.name}: {error.key}" if error.key else candidate.name
        raise


def _changed_keys(job: RunnableJob, run: SavedRun) -> list[str]:
    return changed_contents(job, run.folder) if "fingerprints" in run.folder.summary else []


def _starting_score(evaluator: Evaluator, run: SavedRun) -> EvalResult:
    """Return the run's own score of its starting model if that is comparable, or else measure it."""
    if stored := EvalLog(run.folder, evaluator.record).read().get(0):
        return stored
    log.info("The starting model has no score under this reward and these settings, so it is scored first.")
    return evaluator.evaluate(0)


def _stored_settings(job: RunnableJob, run: SavedRun) -> ExecutionSettings | None:
    """Return the settings of a run on this one device. Its own batch sizes reproduce its scores to the last bit."""
    settings = parse_stored_settings(run.folder.stored_plan().get("resources", {}))
    is_same_device = run.folder.summary.get("machine") == machine_summary(job.budget)
    return settings if settings and is_same_device and settings.dims.devices == 1 else None


def _plan(job: Job, stored: ExecutionSettings | None) -> ExecutionPlan:
    """Return the first plan that fits: the run's `stored` one, a new one for one device, or one for several."""
    attempts: list[tuple[Job, ExecutionSettings | None]] = [(job, stored)] if stored else []
    if all(getattr(job.recipe.resources, key) is None for key in PARALLEL_KEYS) and job.budget.count > 1:
        one_device = replace_key(replace_key(job.recipe, "resources.workers", 1), "resources.sampler_devices", 0)
        attempts.append((replace(job, recipe=one_device), None))
    for attempt, settings in [*attempts, (job, None)]:
        execution = make_plan(attempt, settings, suggest=False)
        plan = execution.plan
        needed = plan.phases["load"]["peak_bytes"] if plan.rough else plan.peak_bytes
        if needed <= plan.capacity_bytes:
            return execution
    available = f"{format_bytes(plan.capacity_bytes)} is available ({job.budget.capacity_source})"
    problem = f"Scoring needs {format_bytes(needed)}, but only {available}."
    remedy = _FREE_MEMORY
    if plan.dtype == "float32" and needed - plan.phases["load"]["weights"] // 2 <= plan.capacity_bytes:
        remedy += " It may fit with tuning.dtype=bfloat16."
    if could_use_vllm(job) and job.budget.count > 1:
        remedy += " With sampling.engine=vllm, the sampler can split the model over the GPUs."
    raise DoesNotFitError(problem, remedy=remedy)


def _open_weights(run: SavedRun) -> TensorReaders:
    if run.checkpoint:
        return open_tensors([run.checkpoint])
    trained = open_trained_model(run)
    if trained.has_adapter:
        return trained.trained_weights(trained.apply_tuning(trained.spec.skeleton()))
    stored, names = open_tensors(trained.frozen.weight_files()), dict(trained.spec.skeleton().named_parameters())
    if names.keys() <= stored.keys():
        return stored
    # transformers renames or joins this family's weights as it loads them.
    return {name: weight.detach for name, weight in trained.load("cpu").named_parameters() if weight.requires_grad}


def _set_weights(learner: Learner, weights: TensorReaders, run: SavedRun) -> None:
    try:
        learner.set_weights(weights)
    except ValueError as name:
        problem = f"Step {run.step} of {run.folder.path} does not fit its model and tuning, at {name}."
        raise InputError(problem, remedy="Restore the run's files.") from None
