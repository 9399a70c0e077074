"""Chooses the plan that a run executes, and tells the user what is about to run."""

import logging
from collections.abc import Callable
from dataclasses import replace

from trimtab.cluster.connection import require_ray
from trimtab.core.errors import DoesNotFitError, TrimtabError
from trimtab.core.fast_paths import PathsFailedError
from trimtab.core.plan import Plan
from trimtab.core.settings import ExecutionSettings
from trimtab.core.text import format_bytes, format_count, plural, printable
from trimtab.data.index import describe_dropped
from trimtab.data.trained_columns import TrainedColumns
from trimtab.job.job import Job, RunnableJob
from trimtab.job.model_checks import why_unmergeable
from trimtab.learner.schedule import describe_schedule_change
from trimtab.models.loading import tuned_skeleton
from trimtab.models.lora_targets import describe_adapter
from trimtab.planner.explain import describe_devices, describe_shortfall, describe_ways_to_fit
from trimtab.planner.plan import ExecutionPlan, make_plan
from trimtab.recipe.schema import sampling_params
from trimtab.training.mixture_summary import describe_mixture, mixture_warnings

log = logging.getLogger(__name__)


def plan_to_run(job: Job, stored: ExecutionSettings | None = None, *, is_resuming: bool = False) -> ExecutionPlan:
    """Return the plan with a resumed run's `stored` settings if they still fit, or else the fastest that fits."""
    execution = make_plan(job, stored, suggest=False) if stored else None
    if execution is None or not execution.plan.fits:
        execution = make_plan(job)
    if execution.uses_ray:
        require_ray(job.recipe.resources.ray_address)
    plan = execution.plan
    # A rough prediction errs on the large side, so it stops a run only if the weights alone are too large.
    might_fit = plan.rough and plan.phases["load"]["peak_bytes"] <= plan.capacity_bytes
    if not (plan.fits or might_fit):
        lines = [describe_shortfall(plan), *describe_ways_to_fit(plan)]
        if job.joins_cluster and plan.more_gpus:
            lines.append(f"To ask the cluster's autoscaler for them, set resources.workers={plan.more_gpus['gpus']}.")
        if is_resuming:
            lines.append("This run has begun, so any change outside resources needs a new run.dir.")
        raise DoesNotFitError("\n".join([*lines, *plan.notes]))
    return execution


def replan_without_failed_paths(
    job: RunnableJob, failure: PathsFailedError, plan: Callable[[Job], ExecutionPlan]
) -> tuple[RunnableJob, ExecutionPlan]:
    """Return the job without the accelerated paths that failed the self-check, and its new plan."""
    job = replace(job, faults=(*job.faults, *failure.faults))
    try:
        execution = plan(job)
    except TrimtabError as error:
        error.problem = f"{error.problem}\n{failure}"
        raise error from None
    path = "" if execution.plan.fast_path else " by the slow path"
    size = format_bytes(execution.plan.peak_bytes)
    log.warning("%s The run goes on%s, with a new plan of %s.", failure, path, size)
    return job, execution


def announce(job: RunnableJob, plan: Plan) -> None:
    """Log the opening summary: the model, device, memory, rows and steps, followed by any warnings."""
    recipe, tuning, algorithm, dataset = job.recipe, job.recipe.tuning, job.recipe.algorithm, job.dataset
    method = {"full": "full tuning", "lora": f"LoRA rank {tuning.rank}", "qlora": f"QLoRA rank {tuning.rank}"}
    log.info("Model    %s (%s parameters), %s", recipe.model, format_count(job.spec.parameters), method[tuning.method])
    if tuning.method != "full":
        log.info("Adapter  %s", printable(describe_adapter(tuned_skeleton(job.files, job.spec, tuning))))
    log.info("Device   %s, %s", describe_devices(plan), tuning.dtype)
    predicted = ("roughly " if plan.rough else "") + format_bytes(plan.peak_bytes)
    log.info("Memory   %s predicted, of %s", predicted, format_bytes(plan.capacity_bytes))
    for reason in plan.reasons:
        log.info("         %s", reason)
    log.info("Rows     %s", "{train:,} to train on, {eval:,} held out, {dropped:,} dropped".format(**dataset.counts()))
    for line in describe_mixture(job):
        log.info("       %s", line)
    batch = plural(algorithm.rows_per_step, "row")
    if algorithm.uses_rollouts:
        batch += f" × {plural(algorithm.group_size, 'completion')}"
    log.info("Steps    %s of %s, %s, learning rate %g", f"{job.steps:,}", batch, algorithm.name, recipe.optimizer.lr)
    for name, function in (("loss", algorithm.user_loss), ("advantage", algorithm.user_advantage)):
        if function:
            log.info("         The %s is %s.", name, printable(function.label))

    if algorithm.teacher and recipe.has_reward:
        log.info("The model learns from its teacher alone. The reward only scores it.")
    if recipe.scores_answers:
        log.info("Score    %s", _describe_answer_scoring(job))
    if not job.tokenizer.has_template:
        log.info("No chat template is in use, so prompts reach the model as raw text.")
    if obstacle := why_unmergeable(job):
        log.warning("%s, so the result can be exported only --to adapter, and not as one merged model.", obstacle)
    for note in plan.notes:
        log.warning("%s", note)
    trained = TrainedColumns(job.inputs.scans[0].parser.column_roles)
    for column in trained.new_parts(job.inputs.column_roles):
        text = 'The column "%s" is part of the prompt only in data.eval. To leave it out, set data.ignore: [%s].'
        log.warning(text, column, column)
    if dataset.unused_columns:
        log.info("These columns have no role, so the model does not see them: %s.", ", ".join(dataset.unused_columns))
    for key, dropped in dataset.dropped.items():
        log.warning("%s: %s", key, describe_dropped(dropped))
    for warning in mixture_warnings(job):
        log.warning("%s", warning)
    if dataset.split_warning:
        log.warning("%s", dataset.split_warning)
    if dataset.held_out is None:
        log.warning("Nothing is held out, so the run will report no score. Set data.eval to a file, or to 0.05.")


def _describe_answer_scoring(job: RunnableJob) -> str:
    params = sampling_params(job.recipe.sampling, job.recipe.eval.sampling)
    decoding = f"at temperature {params.temperature:g}" if params.temperature else "greedily"
    rewards = ", ".join(job.inputs.scorer.names)
    return f"{rewards}, on held-out answers of up to {params.max_new_tokens:,} tokens, generated {decoding}"


def announce_new_length(job: Job, steps_done: int, old_steps: int) -> None:
    """Warn if resuming with another number of steps moves a learning rate, whose schedule spans the whole run."""
    critic = job.recipe.algorithm.critic
    optimizers = {"learning rate": (job.recipe.optimizer, critic.warmup_steps if critic else 0)}
    if critic:
        optimizers["critic's learning rate"] = (critic.optimizer, 0)
    for name, (optimizer, idle_steps) in optimizers.items():
        if change := describe_schedule_change(optimizer, steps_done, old_steps, job.steps, idle_steps):
            length = f"The run now has {plural(job.steps, 'step')}, not {old_steps:,}"
            schedule = optimizer.schedule
            log.warning("%s, and its %s schedule is spread over them. The %s %s.", length, schedule, name, change)
