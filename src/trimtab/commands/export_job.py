"""Exports a recipe as a job for another trainer. torch is imported only to plan, or to tokenize SFT and DPO rows."""

import logging
import os
import pkgutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from trimtab.core.errors import InputError
from trimtab.core.text import plural
from trimtab.data.index import describe_dropped
from trimtab.export import TRAINERS
from trimtab.export.destination import Destination
from trimtab.export.trainers import megatron
from trimtab.export.trainers.compatibility import CompatibilityReport, check_common_limits, leave_out_answer_scoring
from trimtab.export.trainers.files import USAGE, write_readme, write_requirements
from trimtab.export.trainers.job import ExportedJob, ExternalTrainer
from trimtab.export.trainers.layout import TargetMachine, lay_out
from trimtab.export.trainers.rows import ExportedExamples, ExportedPrompts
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
from trimtab.recipe.changes import inherit_stored_values
from trimtab.recipe.fields import replace_key
from trimtab.recipe.resources import ResourcesConfig
from trimtab.recipe.schema import Recipe
from trimtab.recipe.stored import secrets_of
from trimtab.recipe.trust import refuse_untrusted, user_code
from trimtab.recipe.yaml_io import read_recipe_tree
from trimtab.rewards.reward import RewardFunction
from trimtab.runs.folder import RunFolder
from trimtab.runs.log import run_log_for
from trimtab.runs.saved_run import holds_run
from trimtab.training.resolve import locate_other_models, model_location


def export_job(
    recipe: Recipe, to: str, machine: str | None, destination: Destination, *, accept_changes: bool
) -> tuple[list[str], list[str]]:
    """Write the job, and return the lines to show the user and the warnings."""
    trainer = pkgutil.resolve_name(TRAINERS[to])
    destination.check()
    with run_log_for(recipe, logging.NullHandler()):
        report = CompatibilityReport(trainer.name, recipe)
        job = _resolve(report, trainer, machine, force=accept_changes)
        with destination.stage(target=to) as folder:
            trainer.write(job, folder)
            write_requirements(job.recipe, folder)
            write_readme(job, trainer, report, folder)
    counts = f"{job.rows.num_train:,} to train on, {job.rows.num_eval:,} held out."
    rows = " ".join([counts, *(describe_dropped(dropped) for dropped in job.rows.dropped if dropped)])
    lines = [f"Exported a job for {trainer.name} {trainer.version} to {destination.path}."]
    lines += [f"Steps   {job.steps:,} of {recipe.algorithm.name}", f"Rows    {rows}", f"Layout  {job.layout}"]
    if report.notes:
        lines += ["Differences:", *(f"  {note}" for note in report.notes)]
    lines += [trainer.prerequisites, "To run it, from that folder:", *(f"  {line}" for line in USAGE)]
    secrets = secrets_of(recipe)
    return secrets.hide(lines), secrets.hide(report.changes)


def load_job_recipe(name: str, overrides: Sequence[str], text: str | None = None) -> Recipe:
    """Load a recipe file, or a run's stored recipe. A run folder may be someone else's, so it is not trusted."""
    if not os.path.isfile(stored := Path(name, "recipe.yaml")):  # noqa: PTH113 (never raises)
        return Recipe(**read_recipe_tree(name, overrides, text))
    recipe = Recipe.load(stored, ["trust_remote_code=false", *overrides])
    if keys := list(user_code(recipe)):
        problem = f"{name}: exporting it would run the files that it names in {', '.join(keys)}."
        raise InputError(problem, remedy=f"If you trust them, name {stored}.")
    refuse_untrusted(recipe, stored.parent)
    if holds_run(stored.parent):  # An older run's recipe may lack keys that decide its split.
        folder = RunFolder(stored.parent)
        folder.inspect()
        recipe = inherit_stored_values(recipe, folder.stored_recipe(), folder.given_keys())
    return recipe


def _resolve(
    report: CompatibilityReport, trainer: ExternalTrainer, machine: str | None, *, force: bool
) -> ExportedJob[Any]:
    """Adapt the recipe to the trainer, prepare its rows, and lay it out on the machine."""
    _check_algorithm(report.recipe, trainer)
    leave_out_answer_scoring(report)
    budget = _budget(report, trainer, machine)
    recipe = report.recipe
    scans = _scan_rows(recipe)
    uses_rollouts = recipe.algorithm.uses_rollouts
    files = locate_model(model_location(recipe.model), recipe.revision, to_plan=uses_rollouts, refresh=True)
    others = locate_other_models(recipe.algorithm, {}, to_plan=True)
    shape = megatron.ModelShape.from_config(read_json(files.root.folder / "config.json"))
    if recipe.tuning.dtype == "auto":
        is_for_unknown_gpus = trainer.needs_gpus and not budget.device
        dtype = "bfloat16" if is_for_unknown_gpus else resolve_dtype(recipe.tuning, [files, *others.values()], budget)
        report.set("tuning.dtype", dtype)
    _check_compatibility(report, trainer, files, shape)
    if not force:  # Refuse now if possible, since tokenizing the rows takes time.
        report.refuse_changes()
    recipe = report.recipe = fill_defaults(report.recipe, files, budget, others.values())

    if uses_rollouts:
        rows: ExportedPrompts | ExportedExamples = ExportedPrompts(report, files, scans, shape.context)
    else:
        rows = ExportedExamples(recipe, files, scans)
    if not force:
        report.refuse_changes()
    target = _plan_target(report, trainer, budget, files, scans)
    return ExportedJob(
        recipe=recipe,
        shape=shape,
        layout=lay_out(report, trainer.backends, target, shape, rows.max_tokens),
        steps=total_steps(recipe, rows.num_train),
        rows=rows,
        adapter_base=secrets_of(recipe).hide(files.base.name) if files.base else None,
        has_own_tokenizer=files.tokenizer_folder == files.folder,
    )


def _check_algorithm(recipe: Recipe, trainer: ExternalTrainer) -> None:
    kind = recipe.algorithm.spec.kind
    if kind not in trainer.algorithm_kinds:
        capable = [to for to, entry in TRAINERS.items() if kind in pkgutil.resolve_name(entry).algorithm_kinds]
        remedy = f"Export it --to {' or '.join(capable)}." if capable else "Run it with trimtab train."
        problem = f"{recipe.algorithm.name} cannot be exported to {trainer.name}."
        raise InputError(problem, key="algorithm.name", remedy=remedy)
    for name in recipe.algorithm.function_keys:
        problem = f"{trainer.name} cannot run your own {name}."
        raise InputError(problem, key=f"algorithm.{name}", remedy="Use trimtab train, or name a built-in one.")
    if recipe.env is not None:
        problem = "an export holds one turn and its reward, not tools or environments."
        raise InputError(problem, key="env", remedy="Use trimtab train.")


def _scan_rows(recipe: Recipe) -> list[RowScan]:
    environments = environments_for(recipe)
    scans = scan_rows(recipe, scorer_for(recipe), environments)
    remedy = "Use trimtab train."
    if environments.is_used:
        raise InputError("tasks that bring their own tools cannot be exported.", key="data", remedy=remedy)
    for scan in scans:
        if scan.max_images:
            raise InputError("rows with images cannot be exported.", key=scan.key, remedy=remedy)
    return scans


def _budget(report: CompatibilityReport, trainer: ExternalTrainer, machine_spec: str | None) -> DeviceBudget:
    machine = load_machine(machine_spec) if machine_spec else detect()
    if trainer.needs_gpus and report.recipe.resources.device == "cpu":
        report.note("resources.device", "runs only on GPUs, so what this section pins for a CPU is left out")
        report.set("resources", ResourcesConfig.model_construct())
    # It does not matter whether this torch can use a GPU, because the other trainer has its own.
    budget = device_budget(machine, report.recipe.resources, is_here=False)
    if trainer.needs_gpus and budget.kind != "cuda":
        if machine_spec:
            raise InputError(f"{trainer.name} needs NVIDIA or AMD GPUs, and {machine_spec} has none.", key="--machine")
        return device_budget(machine, ResourcesConfig.model_construct(device="cpu"), is_here=False)
    return budget


def _check_compatibility(
    report: CompatibilityReport, trainer: ExternalTrainer, files: ModelFiles, shape: megatron.ModelShape
) -> None:
    recipe = report.recipe
    if files.base and not (trainer.takes_adapters and recipe.tuning.method != "full"):
        remedy = "Merge it with trimtab export --to hf, and name that folder."
        raise InputError(f"{trainer.name} cannot start this job from an adapter.", key="model", remedy=remedy)
    if recipe.export.megatron and trainer.backends.megatron:
        megatron.check_sizes_fit_model(recipe.export.megatron, shape)
    check_common_limits(report)
    trainer.check(report, shape)
    rewards = [RewardFunction(entry, recipe.sampling.max_new_tokens) for entry in recipe.reward]
    if names := ", ".join(reward.name for reward in rewards if reward.convention.takes_groups):
        report.note("reward", f"may give {names} less than a whole group at a time, which matters if it compares them")


def _plan_target(
    report: CompatibilityReport, trainer: ExternalTrainer, budget: DeviceBudget, files: ModelFiles, scans: list[RowScan]
) -> TargetMachine:
    """Describe the machine, with trimtab's plan for it if the recipe leaves something for a plan to choose."""
    recipe, pinned = report.recipe, report.recipe.resources
    sizes = recipe.export.megatron if trainer.backends.megatron else None
    target = TargetMachine(budget.kind, budget.nodes, len(budget.node_devices), budget.capacity, resources=pinned)
    if trainer.needs_gpus and budget.device is None:
        workers = pinned.workers or pinned.expert_parallel or 1
        if (sizes and megatron.min_gpus(sizes) > 1) or workers + (pinned.sampler_devices or 0) > 1:
            remedy = "Name a machine that has them, as in --machine 8xh100."
            raise InputError("This job needs several GPUs, and this machine has none.", remedy=remedy)
        report.note("--machine", "needs a GPU and this machine has none, so the job is laid out for one, with no plan")
        return replace(target, device="cuda")
    knows_gpus = pinned.workers or target.gpus == 1
    if pinned.micro_batch_tokens and (sizes or (knows_gpus and pinned.checkpointing is not None)):
        return target
    if trainer.needs_gpus:  # Their samplers, vLLM and SGLang, can split a model that the built-in sampler cannot.
        recipe = replace_key(recipe, "sampling.engine", "vllm")
    row_stats = row_stats_to_plan(recipe, files, scans)
    others = locate_other_models(recipe.algorithm, {}, to_plan=True)
    plan = make_plan(Job(recipe, files, row_stats, budget, others), suggest=False).plan
    if plan.fits:
        report.note("resources", "is given the sizes planned for trimtab's learner, and may need more memory")
    else:
        gpus = plural(target.gpus, "GPU") if budget.device else "the CPU"
        fact = f"gets {gpus} and the smallest micro-batches, since trimtab's learner would not fit. It may not either"
        report.note("resources", fact)
    resources = ResourcesConfig.model_validate(plan.resources)
    return replace(target, resources=resources, parameters=plan.parameters, fits=plan.fits)
