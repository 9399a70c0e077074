"""Resolves a recipe into a job: finds its models, measures its rows, picks its devices and fills in its defaults."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from trimtab.cluster.resources import inspect_cluster
from trimtab.cluster.waiting import DeviceDemand, machine_now, wait_for_machine
from trimtab.core.errors import DevicesMissingError, InputError
from trimtab.core.fast_paths import PathFault
from trimtab.core.text import plural
from trimtab.doctor.preflight import check_gpus
from trimtab.envs.factory import EnvFactory
from trimtab.hardware.detection import detect
from trimtab.hardware.machine import Machine
from trimtab.hardware.machine_spec import load_machine
from trimtab.hardware.process import limit_threads, threads_for_run
from trimtab.job.defaults import fill_defaults, node_wait_seconds, total_steps, with_answer_sampling
from trimtab.job.device_budget import DeviceBudget, device_budget
from trimtab.job.inputs import (
    Inputs,
    can_split,
    environments_for,
    episode_limits,
    scan_rows,
    scorer_for,
    with_algorithm_functions,
)
from trimtab.job.job import MODEL_KEYS, Job, RowStats, RunnableJob
from trimtab.job.pinned_layout import smallest_pinned_dims
from trimtab.job.row_stats import row_stats_to_plan
from trimtab.models.files import ModelFiles, locate_model
from trimtab.recipe.algorithm import AlgorithmConfig
from trimtab.recipe.fields import replace_key
from trimtab.recipe.resources import ResourcesConfig
from trimtab.recipe.scalars import resolve_path_or_hub_id
from trimtab.recipe.schema import Recipe
from trimtab.recipe.variables import expand_variables
from trimtab.runs.summary import MachineSummary
from trimtab.sampler.vllm import checks as vllm_checks
from trimtab.selfcheck.verdicts import with_known_faults


@dataclass(frozen=True)
class ResumePins:
    """What the first start of a run resolved, and every later start must keep: its dtype and its hub commits."""

    dtype: str | None = None
    revision: str | None = None
    base_revision: str | None = None
    other_revisions: Mapping[str, str | None] = field(default_factory=dict)
    """By role, the commits of a teacher or a critic."""
    trained_files: Mapping[str, Sequence[Path]] = field(default_factory=dict)
    """By role, the run's checkpoints and results, which show the class that the model was loaded as."""
    layers_version: int | None = None
    machine: MachineSummary | None = None
    faults: tuple[PathFault, ...] = ()
    """The accelerated paths that the run has gone without on that machine."""
    rotary_length: int | None = None
    longest_prompt: int = 0
    """These two follow from the training rows, so a job that only scores takes them from the run."""


def job_to_run(inputs: Inputs, pins: ResumePins | None = None) -> RunnableJob:
    """Resolve a job for this machine, with every check that needs no weights."""
    from trimtab.algorithms.function_checks import check_functions
    from trimtab.hardware.memory import resident_memory  # These import torch, which `job_to_plan` does without.
    from trimtab.job.model_checks import check_models
    from trimtab.job.tokenize import measure_rows, tokenize_rows
    from trimtab.parallel.validate import check_parallel_dims
    from trimtab.preprocess.dataset import PromptDataset

    recipe, pins = inputs.recipe, pins or ResumePins()
    if recipe.uses_vllm:
        vllm_checks.check_installed(qlora=recipe.tuning.method == "qlora")

    name = model_location(recipe.model)
    revision = recipe.revision if Path(name).is_absolute() else pins.revision or recipe.revision
    files = locate_model(name, revision, pins.base_revision, refresh=not (pins.revision or pins.base_revision))
    files = files.as_trained_in(pins.trained_files.get("policy", ()))
    spec, tokenizer, dataset = tokenize_rows(recipe, files, inputs.scans)
    row_stats = measure_rows(recipe, dataset, tokenizer, can_split=can_split(recipe.data, inputs.scans))
    limits = episode_limits(recipe, inputs.environments)
    if limits and not inputs.trains:  # The longest prompt decides the default limit on an episode's tokens.
        row_stats = replace(row_stats, prompts=[*row_stats.prompts, max(1, pins.longest_prompt)])
    others = locate_other_models(_algorithm_in_use(inputs), pins.other_revisions)
    other_models = {role: other.as_trained_in(pins.trained_files.get(role, ())) for role, other in others.items()}

    resident_bytes, machine = resident_memory(), detect()
    limit_threads(machine.host)
    if recipe.resources.ray_address is None:
        budget = available_budget(recipe.resources, machine, resident_bytes)
    else:
        if (dims := smallest_pinned_dims(recipe.resources)).workers > 1:  # No node is started for a wrong layout.
            check_parallel_dims(dims, spec, recipe.tuning, files)
        budget = _budget_after_waiting(recipe.resources, pins.machine["device"] if pins.machine else None)
    if recipe.uses_vllm:
        vllm_checks.check_build(budget.kind)

    if recipe.tuning.method != "full" and not recipe.tuning.layers_version:
        recipe = replace_key(recipe, "tuning.layers_version", pins.layers_version)
    dtype = pins.dtype if inputs.trains or budget.supports(pins.dtype) else None
    recipe = fill_defaults(recipe, files, budget, other_models.values(), dtype, trains=inputs.trains)
    recipe = with_answer_sampling(recipe, row_stats.longest_answer)
    job = RunnableJob(
        recipe=_with_steps(recipe, row_stats.train) if inputs.trains else recipe,
        files=files,
        row_stats=row_stats,
        budget=budget,
        other_models=other_models,
        episode_limits=limits,
        trains=inputs.trains,
        trained_rotary_length=None if inputs.trains else pins.rotary_length,
        inputs=inputs,
        machine=machine,
        spec=spec,
        tokenizer=tokenizer,
        dataset=dataset,
    )
    check_models(job)
    if isinstance(dataset, PromptDataset):
        check_functions(recipe.algorithm, lambda: dataset.train[0])
    if pins.machine == machine_summary(budget):  # Other kernels would round differently.
        job = replace(job, faults=pins.faults, keeps_kernels=True)
    return with_known_faults(job, machine)


def job_to_plan(recipe: Recipe, machine: Machine | str | None) -> Job:
    """Resolve a job that is only planned, for any machine. If its row statistics are cached, torch is not imported."""
    recipe = with_algorithm_functions(recipe)
    here = detect() if machine is None else None
    budget = available_budget(recipe.resources, here) if here else budget_on(machine, recipe.resources)
    environments = environments_for(recipe)
    scans = scan_rows(recipe, scorer_for(recipe), environments)
    files = locate_model(model_location(recipe.model), recipe.revision, to_plan=True)
    job = job_from_row_stats(recipe, files, row_stats_to_plan(recipe, files, scans), budget, environments)
    return with_known_faults(job, here) if here else job


def job_from_row_stats(
    recipe: Recipe, files: ModelFiles, row_stats: RowStats, budget: DeviceBudget, environments: EnvFactory
) -> Job:
    """Resolve a job that is only planned, once its rows have been scanned and measured."""
    other_models = locate_other_models(recipe.algorithm, {}, to_plan=True)
    recipe = fill_defaults(recipe, files, budget, other_models.values())
    recipe = with_answer_sampling(recipe, row_stats.longest_answer)
    return Job(recipe, files, row_stats, budget, other_models, episode_limits(recipe, environments))


def budget_on(machine: Machine | str | None, resources: ResourcesConfig) -> DeviceBudget:
    """Return the devices that a run may use on a described machine, or on this one if `machine` is None."""
    if machine is None:
        return available_budget(resources, detect())
    return device_budget(load_machine(machine) if isinstance(machine, str) else machine, resources, is_here=False)


def available_budget(resources: ResourcesConfig, here: Machine, resident_bytes: int = 0) -> DeviceBudget:
    """Return the devices that a run may use now, on this machine or on the cluster that it joins."""
    if resources.ray_address is None:
        check_gpus(here, resources.device, resources.devices)
        budget = device_budget(here, resources, is_here=True, resident_bytes=resident_bytes)
        return replace(budget, torch_threads=threads_for_run(here.host))
    return _cluster_budget(machine_now(_cluster_address(resources), _device_demand(resources)), resources)


def remaining_budget(job: Job) -> DeviceBudget:
    """Return what is left of a job's cluster. A run on GPUs never moves to CPUs, nor one on CPUs to GPUs."""
    resources = job.recipe.resources.model_copy(update={"device": job.budget.kind})
    cluster = inspect_cluster(_cluster_address(resources))
    if cluster.machine is None or (job.budget.device and not cluster.gpus):
        raise DevicesMissingError(f"No node has a {'GPU' if job.budget.device else 'CPU'} to offer.")
    budget = _cluster_budget(cluster.machine, resources)
    budget.choose_dtype(job.recipe.tuning.dtype)  # It refuses new GPUs that lack the run's dtype.
    return budget


def _budget_after_waiting(resources: ResourcesConfig, earlier_device: str | None) -> DeviceBudget:
    demand = _device_demand(resources, earlier_device)
    cluster = wait_for_machine(_cluster_address(resources), demand, node_wait_seconds(resources))
    budget = _cluster_budget(cluster, resources)
    if budget.device is None and cluster.devices and resources.device != "cpu":
        problem = "torch can use none of the cluster's GPUs."
        raise DevicesMissingError(problem, remedy="Run trimtab doctor on a GPU node, or set resources.device=cpu.")
    return budget


def _device_demand(resources: ResourcesConfig, earlier_device: str | None = None) -> DeviceDemand:
    """A run that has begun on GPUs waits for GPUs, even if its recipe names no device."""
    count = smallest_pinned_dims(resources).devices
    if resources.device == "cpu":
        return DeviceDemand(count, "CPU")
    return DeviceDemand(count, "GPU" if resources.device or earlier_device not in (None, "cpu") else None)


def _cluster_address(resources: ResourcesConfig) -> str:
    if resources.devices:
        remedy = "Remove it, and set resources.workers."
        raise InputError("a cluster assigns its GPUs itself.", key="resources.devices", remedy=remedy)
    assert resources.ray_address
    return expand_variables(resources.ray_address, "resources.ray_address")


def _cluster_budget(cluster: Machine, resources: ResourcesConfig) -> DeviceBudget:
    check_gpus(cluster, resources.device, is_here=False)
    return device_budget(cluster, resources, is_here=True)


def model_location(name: str, key: str = "model") -> str:
    """Return a model's hub id, or the absolute path of its folder, with any `${VARIABLE}` filled in."""
    return resolve_path_or_hub_id(expand_variables(name, key))


def locate_other_models(
    algorithm: AlgorithmConfig, commits: Mapping[str, str | None], *, to_plan: bool = False
) -> dict[str, ModelFiles]:
    """Find the files of a teacher, or of a critic that has its own model. `commits` are those of a resumed run."""
    names = {"critic": algorithm.critic.model if algorithm.critic else None, "teacher": algorithm.teacher}
    files = {}
    for role, name in names.items():
        if name:
            key, commit = MODEL_KEYS[role], commits.get(role)
            location = model_location(name, key)
            try:
                files[role] = locate_model(location, commit, to_plan=to_plan, refresh=not (commit or to_plan))
            except InputError as error:
                error.key = key
                raise
    return files


def machine_summary(budget: DeviceBudget) -> MachineSummary:
    """Return what `summary.json` records of the device, to tell on resume whether it is the same one."""
    return {"device": budget.kind, "name": budget.name, "memory_bytes": (budget.device or budget.host).memory_bytes}


def _algorithm_in_use(inputs: Inputs) -> AlgorithmConfig:
    """Scoring needs no critic, and a teacher only if there is no reward."""
    algorithm = inputs.recipe.algorithm
    if inputs.trains:
        return algorithm
    return algorithm.model_copy(
        update={"critic": None, "teacher": None if inputs.recipe.has_reward else algorithm.teacher}
    )


def _with_steps(recipe: Recipe, training_rows: int) -> Recipe:
    """Write `run.steps` into the recipe that the run stores, unless it counts in epochs."""
    steps, critic = total_steps(recipe, training_rows), recipe.algorithm.critic
    if critic and critic.warmup_steps >= steps:
        problem = f"the run has {plural(steps, 'step')}, so the policy would never learn."
        raise InputError(problem, key="algorithm.critic.warmup_steps", remedy="Lower it, or raise run.steps.")
    return recipe if recipe.run.epochs else replace_key(recipe, "run.steps", steps)
