"""`trimtab export` to another trainer. torch is imported only to plan, or to tokenize rows for SFT and DPO."""

import logging
import os
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from trimtab.core.errors import InputError
from trimtab.core.text import plural
from trimtab.data.index import describe_dropped
from trimtab.export import TRAINERS
from trimtab.export.destination import Destination
from trimtab.export.trainers import megatron
from trimtab.export.trainers.compatibility import CompatibilityReport, review_for_all
from trimtab.export.trainers.files import write_readme, write_requirements
from trimtab.export.trainers.job import ExportedJob, ExternalTrainer
from trimtab.export.trainers.layout import TargetMachine, lay_out
from trimtab.export.trainers.prompts import Prompts
from trimtab.hardware.detection import detect
from trimtab.hardware.machine_spec import load_machine
from trimtab.job.defaults import fill_defaults, resolve_dtype, total_steps
from trimtab.job.device_budget import DeviceBudget, device_budget
from trimtab.job.inputs import environments_for, scan_rows, scorer_for
from trimtab.job.job import Job
from trimtab.job.row_stats import row_stats_to_plan
from trimtab.models.files import ModelFiles, locate_model, read_json
from trimtab.planner.plan import make_plan
from trimtab.preprocess.scan import RowScan
from trimtab.recipe.algorithm_specs import RowFormat
from trimtab.recipe.changes import inherit_stored_values
from trimtab.recipe.resources import ResourcesConfig
from trimtab.recipe.schema import Recipe
from trimtab.recipe.stored import secrets_of
from trimtab.recipe.trust import user_code
from trimtab.rewards.reward import RewardFunction
from trimtab.runs.folder import RunFolder
from trimtab.runs.log import run_log_for
from trimtab.runs.saved_run import holds_run
from trimtab.training.resolve import locate_other_models, model_location

Examples = dict[str, Callable[[], Iterator[dict[str, Any]]]]


def export_job(
    name: str, overrides: Sequence[str], to: str, machine: str | None, destination: Destination
) -> tuple[list[str], list[str]]:
    """What to tell the user, and the warnings."""
    recipe, trainer = _recipe(name, overrides), pkgutil.resolve_name(TRAINERS[to])
    destination.check()
    with run_log_for(recipe, logging.NullHandler()):
        review = CompatibilityReport(trainer.name, recipe)
        job, rows = _prepare(review, trainer, machine, force=destination.force)
        usage = ["pip install -r requirements.txt", "bash launch.sh"]
        with destination.staged(target=to) as folder:
            trainer.write(job, folder)
            write_requirements(job.recipe, folder)
            write_readme(job, trainer, review, folder, usage)
    lines = [f"Exported a job for {trainer.name} {trainer.version} to {destination.path}."]
    lines += [f"Steps   {job.steps:,} of {recipe.algorithm.name}", f"Rows    {rows}", f"Layout  {job.layout}"]
    lines += ["Differences:"] * bool(review.notes) + [f"  {note}" for note in review.notes]
    lines += [trainer.needs, "To run it, from that folder:", *(f"  {line}" for line in usage)]
    secrets = secrets_of(recipe)
    return secrets.hide(lines), secrets.hide(review.changes)


def _recipe(name: str, overrides: Sequence[str]) -> Recipe:
    """A run folder may be someone else's, so no code that it names is run."""
    if not os.path.isfile(stored := Path(name, "recipe.yaml")):  # noqa: PTH113 (never raises)
        return Recipe.load(name, overrides)
    recipe = Recipe.load(stored, ["trust_remote_code=false", *overrides])
    if keys := list(user_code(recipe)):
        raise InputError(
            f"{name}: exporting it would run the files that it names in {', '.join(keys)}.",
            remedy=f"If you trust them, name {stored}.",
        )
    if holds_run(stored.parent):  # An older run's recipe may lack keys that decide its split.
        folder = RunFolder(stored.parent)
        folder.inspect()
        recipe = inherit_stored_values(recipe, folder.stored_recipe(), folder.given_keys())
    return recipe


def _prepare(
    review: CompatibilityReport, trainer: ExternalTrainer, machine: str | None, *, force: bool
) -> tuple[ExportedJob, str]:
    _refuse_other_kinds(review.recipe, trainer)
    target = _target(review, trainer, machine)
    scans = _scans(review.recipe)
    name, revision = model_location(review.recipe.model), review.recipe.revision
    files = locate_model(name, revision, to_plan=review.recipe.algorithm.uses_rollouts, refresh=True)
    others = locate_other_models(review.recipe.algorithm, {}, to_plan=True).values()
    shape = megatron.ModelShape.of(read_json(files.root.folder / "config.json"))
    if review.recipe.tuning.dtype == "auto":
        is_for_unknown_gpus = trainer.needs_gpus and not target.device
        review.set(
            "tuning.dtype",
            "bfloat16" if is_for_unknown_gpus else resolve_dtype(review.recipe.tuning, [files, *others], target),
        )
    _review(review, trainer, files, shape)
    if not force:
        review.refuse_changes()
    review.recipe = fill_defaults(review.recipe, files, target, others)

    prompts, examples = None, Examples()
    end_ids: tuple[int, ...] = ()
    dropped = [scan.index.dropped for scan in scans]
    if review.recipe.algorithm.uses_rollouts:
        indexes = {scan.key: scan.index for scan in scans}
        prompts = Prompts(review, files, indexes, shape.context)
        counts, longest = prompts.counts, prompts.limit + review.recipe.sampling.max_new_tokens
        dropped.append(prompts.dropped)
    else:
        from trimtab.job.tokenize import tokenize_rows

        _, tokenizer, dataset = tokenize_rows(review.recipe, files, scans)
        end_ids = tuple(sorted(tokenizer.end_ids))
        examples, counts, longest, dropped = _examples(review.recipe, dataset)
    if not force:
        review.refuse_changes()
    layout = lay_out(review, trainer.engines, _room(review, trainer, target, files, scans), shape, longest)
    recipe, base = review.recipe, secrets_of(review.recipe).hide(files.base.name) if files.base else None
    steps, has_own_tokenizer = total_steps(recipe, counts[0]), files.tokenizer_folder == files.folder
    job = ExportedJob(recipe, shape, layout, steps, prompts, examples, longest, base, has_own_tokenizer, end_ids)
    rows = f"{counts[0]:,} to train on, {counts[1]:,} held out. " + " ".join(
        map(describe_dropped, filter(None, dropped))
    )
    return job, rows.strip()


def _refuse_other_kinds(recipe: Recipe, trainer: ExternalTrainer) -> None:
    kind = recipe.algorithm.spec.kind
    if kind not in trainer.kinds:
        able = [to for to, name in TRAINERS.items() if kind in pkgutil.resolve_name(name).kinds]
        remedy = f"Export it --to {' or '.join(able)}." if able else "Run it with trimtab train."
        raise InputError(f"algorithm.name: {recipe.algorithm.name} cannot be exported to {trainer.name}. {remedy}")
    if recipe.env is not None:
        raise InputError("env: an export holds one turn and its reward, not tools or environments. Use trimtab train.")


def _scans(recipe: Recipe) -> list[RowScan]:
    environments = environments_for(recipe)
    scans = scan_rows(recipe, scorer_for(recipe), environments)
    if environments.is_used:
        raise InputError("data: tasks that bring their own tools cannot be exported. Use trimtab train.")
    for scan in scans:
        if scan.max_images:
            raise InputError(f"{scan.key}: rows with images cannot be exported. Use trimtab train.")
    return scans


def _target(review: CompatibilityReport, trainer: ExternalTrainer, machine: str | None) -> DeviceBudget:
    there = load_machine(machine) if machine else detect()
    if trainer.needs_gpus and review.recipe.resources.device == "cpu":
        review.note("resources.device", "runs only on GPUs, so what this section pins for a CPU is left out")
        review.set("resources", ResourcesConfig.model_construct())
    # Whether this torch can use a GPU does not matter: the other trainer has its own.
    target = device_budget(there, review.recipe.resources, is_here=False)
    if trainer.needs_gpus and target.kind != "cuda":
        if machine:
            raise InputError(f"--machine: {trainer.name} needs NVIDIA or AMD GPUs, and {machine} has none.")
        return device_budget(there, ResourcesConfig.model_construct(device="cpu"), is_here=False)
    return target


def _review(
    review: CompatibilityReport, trainer: ExternalTrainer, files: ModelFiles, shape: megatron.ModelShape
) -> None:
    recipe = review.recipe
    if files.base and not (trainer.takes_adapters and recipe.tuning.method != "full"):
        raise InputError(
            f"model: {trainer.name} cannot start this job from an adapter. "
            "Merge it with trimtab export --to hf, and name that folder."
        )
    if recipe.export.megatron and trainer.engines.megatron:
        megatron.check_sizes_fit_model(recipe.export.megatron, shape)
    review_for_all(review)
    trainer.review(review, shape)
    rewards = [RewardFunction(entry, recipe.sampling.max_new_tokens) for entry in recipe.reward]
    names = ", ".join(reward.name for reward in rewards if reward.convention.takes_groups)
    review.note(
        "reward", f"may give {names} less than a whole group at a time, which matters if it compares them", names
    )


def _room(
    review: CompatibilityReport, trainer: ExternalTrainer, target: DeviceBudget, files: ModelFiles, scans: list[RowScan]
) -> TargetMachine:
    """The plan is made only if the recipe leaves something for it to choose."""
    recipe, pinned = review.recipe, review.recipe.resources
    sizes = recipe.export.megatron if trainer.engines.megatron else None
    room = TargetMachine(target.kind, target.nodes, len(target.node_devices), target.capacity, pinned)
    if trainer.needs_gpus and target.device is None:
        if (sizes and megatron.fewest_gpus(sizes) > 1) or (pinned.workers or 1) + (pinned.sampler_devices or 0) > 1:
            raise InputError(
                "This job needs several GPUs, and this machine has none. Name one, as in --machine 8xh100."
            )
        review.note("--machine", "needs a GPU and this machine has none, so the job is laid out for one, with no plan")
        return replace(room, device="cuda")
    knows_gpus = pinned.workers or room.nodes * room.per_node == 1
    if pinned.micro_batch_tokens and (sizes or (knows_gpus and pinned.checkpointing is not None)):
        return room
    if trainer.needs_gpus:  # Their samplers, vLLM and SGLang, can split a model that ours cannot.
        recipe = recipe.model_copy(update={"sampling": recipe.sampling.model_copy(update={"engine": "vllm"})})
    rows = row_stats_to_plan(recipe, files, scans)
    plan = make_plan(
        Job(recipe, files, rows, target, locate_other_models(recipe.algorithm, {}, to_plan=True)), suggest=False
    ).plan
    if plan.fits:
        review.note("resources", "is given the sizes planned for trimtab's learner, and may need more memory")
    else:
        gpus = plural(room.nodes * room.per_node, "GPU") if target.device else "the CPU"
        fact = f"gets {gpus} and the smallest micro-batches, since trimtab's learner would not fit. It may not either"
        review.note("resources", fact)
    return replace(
        room, resources=ResourcesConfig.model_validate(plan.resources), parameters=plan.parameters, fits=plan.fits
    )


def _examples(recipe: Recipe, sets: object) -> tuple[Examples, tuple[int, int], int, list[Any]]:
    """As token ids, so that the same tokens are learned whatever the chat template can mark."""
    from trimtab.preprocess.dataset import ExampleDataset

    assert isinstance(sets, ExampleDataset)
    held_out = len(sets.held_out or ())
    counts = len(sets.train), min(held_out, recipe.eval.limit or held_out)

    def rows(examples: Any, count: int) -> Iterator[dict[str, Any]]:
        for example in (examples[number] for number in range(count)):
            samples = example.samples
            if recipe.algorithm.spec.rows == RowFormat.EXAMPLES:
                for sample in samples:
                    labels = np.where(sample.loss_mask, sample.ids, -100)
                    yield {"input_ids": sample.ids.tolist(), "labels": labels.tolist()}
            else:
                start = int(samples[0].loss_mask.argmax())
                chosen, rejected = (sample.ids[sample.loss_mask].tolist() for sample in samples)
                if not all(sample.loss_mask[start : start + sample.loss_mask.sum()].all() for sample in samples):
                    raise InputError(
                        f"data: an answer of row {example.id} has several turns, and TRL would also score the others' "
                        "messages. End both answers after their first turn."
                    )
                yield {"prompt_ids": samples[0].ids[:start].tolist(), "chosen_ids": chosen, "rejected_ids": rejected}

    examples: Examples = {
        "train": partial(rows, sets.train, counts[0]),
        "eval": partial(rows, sets.held_out, counts[1]),
    }
    return examples, counts, max(map(sum, sets.lengths)), list(sets.dropped.values())
