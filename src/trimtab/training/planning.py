"""A recipe made ready to run: everything is checked, settled and planned before a weight is loaded."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from trimtab.cluster.connection import require_ray
from trimtab.core.errors import DoesNotFitError, InputError, TrimtabError
from trimtab.core.fast_paths import PathsFailedError
from trimtab.core.records import Knobs
from trimtab.core.text import format_bytes, format_count, plural
from trimtab.data.index import describe_dropped
from trimtab.hardware.detection import detect
from trimtab.hardware.machine import Machine
from trimtab.hardware.memory import resident_memory
from trimtab.hardware.process import limit_threads
from trimtab.job.inputs import Inputs
from trimtab.job.job import Problem
from trimtab.job.tokenize import check_partner, tokenise
from trimtab.learner.schedule import describe_new_length
from trimtab.models.files import locate
from trimtab.models.spec import Architecture
from trimtab.planner.explain import devices_of, shortfall
from trimtab.planner.plan import Planned, make_plan
from trimtab.planner.workload import total_steps
from trimtab.preprocess.dataset import ExampleSets, TaskSets
from trimtab.recipe.schema import Recipe
from trimtab.sampler.vllm import checks
from trimtab.selfcheck.verdicts import with_known_faults
from trimtab.tokenization.chat_tokenizer import Codec
from trimtab.training.model_checks import check_models, why_unmergeable
from trimtab.training.resolve import PARTNER_KEYS, model_name, partners, settled, target_now

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    inputs: Inputs
    machine: Machine
    problem: Problem
    architecture: Architecture
    codec: Codec
    tasks: TaskSets | ExampleSets
    steps: int

    @property
    def recipe(self) -> Recipe:
        """With every default that affects the result written in."""
        return self.problem.recipe


@dataclass(frozen=True)
class Settled:
    """What an earlier start of the same run decided, and must stay so."""

    dtype: str | None = None
    revision: str | None = None
    base_revision: str | None = None
    partner_revisions: Mapping[str, str | None] = field(default_factory=dict)


def prepare(inputs: Inputs, earlier: Settled) -> Job:
    recipe, name = inputs.recipe, model_name(inputs.recipe)
    if recipe.algorithm.samples and recipe.sampling.engine == "vllm":
        checks.check_installed()
    revision = recipe.revision if Path(name).is_absolute() else earlier.revision or recipe.revision
    files = locate(name, revision, earlier.base_revision, refresh=not (earlier.revision or earlier.base_revision))
    tokenised = tokenise(recipe, files, inputs.surveys)
    others = partners(recipe, earlier.partner_revisions)
    for role, theirs in others.items():
        check_partner(PARTNER_KEYS[role], theirs, recipe, tokenised)
    resident, machine = resident_memory(), detect()
    limit_threads(machine.host)
    target = target_now(recipe, machine, resident)
    recipe, steps = settled(recipe, files, target, earlier.dtype), total_steps(recipe, tokenised.rows.train)
    if recipe.algorithm.critic and recipe.algorithm.critic.warmup_steps >= steps:
        raise InputError(
            f"algorithm.critic.warmup_steps: the run has {plural(steps, 'step')}, so the policy would never learn. "
            "Lower it, or raise run.steps."
        )
    if not recipe.run.epochs:
        recipe = recipe.model_copy(update={"run": recipe.run.model_copy(update={"steps": steps})})
    problem = with_known_faults(Problem(recipe, files, tokenised.rows, target, others, inputs.acting), machine)
    if problem.uses_vllm:
        checks.check_build(target.kind)
    check_models(problem, tokenised.architecture)
    return Job(inputs, machine, problem, tokenised.architecture, tokenised.codec, tokenised.tasks, steps)


def plan_to_run(job: Job, stored: Knobs | None = None, *, begun: bool = False) -> Planned:
    """The stored knobs while they fit, or else the best that do."""
    planned = make_plan(job.problem, stored, suggest=False) if stored else None
    if planned is None or not planned.plan.fits:
        planned = make_plan(job.problem)
    plan = planned.plan
    if planned.uses_ray:
        require_ray(job.recipe.resources.ray_address)
    # A rough figure errs on the large side, so it stops a run only if the weights alone are too large.
    if not plan.fits and not (plan.rough and plan.phases["load"]["peak_bytes"] <= plan.capacity_bytes):
        anew = ["This run has begun, so any change outside resources needs a new run.dir."] * begun
        raise DoesNotFitError("\n".join([*shortfall(plan), *anew, *plan.notes]))
    return planned


def replanned(job: Job, failure: PathsFailedError, plan: Callable[[Job], Planned]) -> tuple[Job, Planned]:
    """The job without the paths that have failed the self-check, and its new plan. One line tells the user."""
    job = replace(job, problem=replace(job.problem, faults=(*job.problem.faults, *failure.faults)))
    try:
        planned = plan(job)
    except TrimtabError as error:
        raise type(error)(f"{failure}\n{error}") from None
    path = "" if planned.plan.fast_path else " by the slow path"
    log.warning("%s The run goes on%s, with a new plan of %s.", failure, path, format_bytes(planned.plan.peak_bytes))
    return job, planned


def announce(job: Job, planned: Planned) -> None:
    recipe, tuning, tasks, plan = job.recipe, job.recipe.tuning, job.tasks, planned.plan
    method = "full tuning" if tuning.method == "full" else f"{'Q' * (tuning.method == 'qlora')}LoRA rank {tuning.rank}"
    log.info("Model    %s (%s parameters), %s", recipe.model, format_count(job.architecture.parameters), method)
    log.info("Device   %s, %s", devices_of(plan), tuning.dtype)
    about = "roughly " * plan.rough
    log.info("Memory   %s%s predicted, of %s", about, format_bytes(plan.peak_bytes), format_bytes(plan.capacity_bytes))
    for reason in plan.reasons:
        log.info("         %s", reason)
    log.info("Rows     %s", "{train:,} to train on, {eval:,} held out, {dropped:,} dropped".format(**tasks.counts()))
    algorithm = recipe.algorithm
    batch = (
        plural(algorithm.rows_per_step, "row") + f" × {plural(algorithm.group_size, 'completion')}" * algorithm.samples
    )
    log.info("Steps    %s of %s, %s, learning rate %g", f"{job.steps:,}", batch, algorithm.name, recipe.optimizer.lr)
    if algorithm.teacher and recipe.reward:
        log.info("The model learns from its teacher alone. The reward only scores it.")
    if not job.codec.has_template:
        log.info("No chat template is in use, so prompts reach the model as raw text.")
    if obstacle := why_unmergeable(job.problem):
        log.warning("%s, so the result can be exported only --to adapter, and not as one merged model.", obstacle)
    for note in plan.notes:
        log.warning("%s", note)
    if tasks.unused_columns:
        log.info("These columns have no role, so the model does not see them: %s.", ", ".join(tasks.unused_columns))
    for key, dropped in tasks.dropped.items():
        log.warning("%s: %s", key, describe_dropped(dropped))
    if tasks.split_warning:
        log.warning("%s", tasks.split_warning)
    if tasks.held_out is None:
        log.warning("Nothing is held out, so the run will report no score. Set data.eval to a file, or to 0.05.")


def announce_new_length(job: Job, done: int, old_steps: int) -> None:
    """A schedule is spread over the whole run, so resuming with another length moves the learning rate."""
    critic = job.recipe.algorithm.critic
    optimizers = {"learning rate": (job.recipe.optimizer, critic.warmup_steps if critic else 0)}
    if critic:
        optimizers["critic's learning rate"] = (critic.optimizer, 0)
    for name, (optimizer, idle) in optimizers.items():
        if change := describe_new_length(optimizer, done, old_steps, job.steps, idle):
            log.warning(
                "The run now has %s, not %s, and its %s schedule is spread over them. The %s %s.",
                plural(job.steps, "step"),
                f"{old_steps:,}",
                optimizer.schedule,
                name,
                change,
            )
