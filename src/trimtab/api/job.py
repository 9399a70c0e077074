"""A recipe made ready to run: everything is checked and settled, and only then are weights loaded."""

import logging
import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers.utils import logging as transformers_output

from trimtab.api.inputs import Inputs
from trimtab.core.errors import DoesNotFitError, first_line
from trimtab.core.records import Plan
from trimtab.core.text import format_count, plural
from trimtab.data.index import describe_dropped
from trimtab.envs.one_turn import OneTurn
from trimtab.hardware.devices import choose_device, choose_dtype, device_name
from trimtab.learner.local import LocalLearner
from trimtab.models.architecture import Architecture, read_architecture
from trimtab.models.codec import Codec
from trimtab.models.files import ModelFiles, locate
from trimtab.models.loading import load_policy
from trimtab.models.tuning import settle_tuning
from trimtab.placement.local import LocalPlacement
from trimtab.planner.defaults import default_plan
from trimtab.recipe.scalars import anchor_unless_hub_id
from trimtab.recipe.schema import Recipe
from trimtab.recipe.variables import expand
from trimtab.rollout.episodes import Rollouts
from trimtab.rollout.task_sets import TaskSets, settle_tasks
from trimtab.sampler.builtin import BuiltinSampler
from trimtab.sampler.generation import Endings

log = logging.getLogger(__name__)

_LEARNING_RATES = {"lora": 1e-4, "full": 5e-6}
_STEPS = 100


@dataclass(frozen=True)
class Job:
    inputs: Inputs
    recipe: Recipe
    """With every default that affects the result written in."""
    files: ModelFiles
    architecture: Architecture
    codec: Codec
    tasks: TaskSets
    plan: Plan
    steps: int


@dataclass(frozen=True)
class Settled:
    """What an earlier start of the same run decided, and must stay so."""

    dtype: str | None = None
    revision: str | None = None
    base_revision: str | None = None


def prepare(inputs: Inputs, earlier: Settled) -> Job:
    recipe = inputs.recipe
    device = choose_device(recipe.resources.device)
    name = anchor_unless_hub_id(expand(recipe.model, "model"))
    revision = recipe.revision if Path(name).is_absolute() else earlier.revision or recipe.revision
    files = locate(name, revision, earlier.base_revision)
    architecture = read_architecture(files, recipe.trust_remote_code)
    codec = Codec(files, architecture, recipe.chat)
    tasks = settle_tasks(inputs.surveys, recipe.data, codec, architecture.context)

    dtype = choose_dtype(earlier.dtype or "auto" if recipe.tuning.dtype == "auto" else recipe.tuning.dtype, device)
    tuning = settle_tuning(recipe.tuning, files, architecture).model_copy(update={"dtype": dtype})
    optimizer = recipe.optimizer.model_copy(update={"lr": recipe.optimizer.lr or _LEARNING_RATES[tuning.method]})
    run = recipe.run
    if run.epochs:
        steps = math.ceil(round(run.epochs * len(tasks.train) / recipe.algorithm.rows_per_step, 9)) or 1
    else:
        steps = run.steps or _STEPS
        run = run.model_copy(update={"steps": steps})
    recipe = recipe.model_copy(update={"tuning": tuning, "optimizer": optimizer, "run": run})
    lengths = max(tasks.prompt_lengths), recipe.sampling.max_new_tokens
    plan = default_plan(recipe.resources, device, architecture, tuning, *lengths)
    return Job(inputs, recipe, files, architecture, codec, tasks, plan, steps)


def announce(job: Job) -> None:
    recipe, tuning, tasks = job.recipe, job.recipe.tuning, job.tasks
    method = f"LoRA rank {tuning.rank}" if tuning.method == "lora" else "full tuning"
    log.info("Model    %s (%s parameters), %s", recipe.model, format_count(job.architecture.parameters), method)
    log.info("Device   %s, %s", device_name(job.plan.device), tuning.dtype)
    log.info("Rows     %s", "{train:,} to train on, {eval:,} held out, {dropped:,} dropped".format(**tasks.counts()))
    batch = f"{plural(recipe.algorithm.rows_per_step, 'row')} × {recipe.algorithm.group_size} completions"
    log.info("Steps    %s of %s, learning rate %g", f"{job.steps:,}", batch, recipe.optimizer.lr)
    if not job.architecture.fast:
        log.info(
            "%s models take the plain path (stock attention, padded batches), which is slower.",
            job.architecture.config.model_type,
        )
    if not job.codec.has_template:
        log.info("No chat template is in use, so prompts reach the model as raw text.")
    for key, dropped in tasks.dropped.items():
        log.warning("%s: %s", key, describe_dropped(dropped))
    if tasks.held_out is None:
        log.warning("Nothing is held out, so the run will report no score. Set data.eval to a file, or to 0.05.")


@contextmanager
def loaded(job: Job) -> Iterator[Rollouts]:
    recipe, plan = job.recipe, job.plan
    job.files.fetch_weights()
    longest = max(job.tasks.prompt_lengths) + recipe.sampling.max_new_tokens
    context = job.architecture.context
    with _without_progress_bars(), _explaining_lack_of_memory(plan):
        policy = load_policy(
            job.files,
            job.architecture,
            recipe.tuning,
            device=plan.device,
            seed=recipe.run.seed,
            longest=min(longest, context or longest),
        )
        learner = LocalLearner(
            policy,
            recipe.optimizer,
            plan,
            temperature=recipe.sampling.temperature,
            keep_reference=recipe.algorithm.kl_coef > 0,
        )
        sampler = BuiltinSampler(policy, Endings(job.codec.end_ids, job.codec.decode), plan)
        with closing(LocalPlacement(learner, sampler)) as placement:
            inputs = job.inputs
            yield Rollouts(
                placement, job.codec, inputs.scorer, OneTurn, inputs.loop, context, recipe.run.seed, job.steps
            )


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    """Downloads are over by now. The bars for loading and saving would only break up our own display."""
    were_on = transformers_output.is_progress_bar_enabled()
    transformers_output.disable_progress_bar()
    try:
        yield
    finally:
        if were_on:
            transformers_output.enable_progress_bar()


@contextmanager
def _explaining_lack_of_memory(plan: Plan) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        # Only CUDA's allocator has an exception type of its own.
        by_message = any(
            words in str(error) for words in ("out of memory", "can't allocate memory", "not enough memory")
        )
        if not (by_message or isinstance(error, torch.OutOfMemoryError | MemoryError)):
            raise
        raise DoesNotFitError(
            f"Out of memory ({first_line(error)[:120]}). These change no result, and the run can resume with them: "
            f"resources.checkpointing=true resources.micro_batch_tokens={max(1, plan.micro_batch_tokens // 2)} "
            f"resources.parallel_episodes={max(1, plan.parallel_episodes // 2)}"
        ) from None
