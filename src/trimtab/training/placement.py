"""Loads a planned job's models onto its devices, either in this process or on Ray workers."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch

from trimtab.cluster.autoscaler import request_bundles
from trimtab.cluster.connection import connect_to_cluster, require_ray
from trimtab.cluster.waiting import wait_for_reservation
from trimtab.cluster.worker_spec import DeviceContext, WorkerResources
from trimtab.core.errors import DevicesMissingError
from trimtab.core.fast_paths import PathsFailedError, require_agreement
from trimtab.core.protocols import Learners, Placement, Sampler
from trimtab.hardware.devices import release_all_memory, use_device
from trimtab.hardware.memory import MemoryMonitor
from trimtab.job.defaults import collective_timeout, node_wait_seconds
from trimtab.job.job import Job, RunnableJob
from trimtab.learner.learner import LocalLearner
from trimtab.models.pretrained import without_progress_bars
from trimtab.planner.memory.overheads import GPU_CONTEXT, memory_ceiling
from trimtab.planner.plan import ExecutionPlan
from trimtab.recipe.resources import ResourcesConfig
from trimtab.recipe.variables import expand_variables
from trimtab.rollout.agent_loop import AgentLoop, EpisodeRunner
from trimtab.rollout.runner import RolloutRunner
from trimtab.selfcheck.verdicts import SelfCheck
from trimtab.training.model_factory import ModelFactory
from trimtab.training.planning import replan_without_failed_paths
from trimtab.training.rotary_length import rotary_length

_TINY_MODEL_PARAMETERS = 10**6


class LocalPlacement:
    """A learner and a sampler in this process, which take turns on one device. See `cluster/placement.py` for Ray."""

    def __init__(self, learners: Learners, sampler: Sampler) -> None:
        assert isinstance(learners.policy, LocalLearner)
        self.learners, self._sampler = learners, sampler
        self._policy: LocalLearner = learners.policy

    @contextmanager
    def sampling(self) -> Iterator[Sampler]:
        self._policy.sleep()
        self._sampler.wake()
        try:
            yield self._sampler
        finally:
            self._sampler.sleep()
            self._policy.wake()

    def sync_weights(self) -> None:
        """vLLM copies these. The built-in sampler shares them, and only marks its sampling copy as out of date."""
        self._sampler.load_weights(self._policy.weights())

    def overlapping(self) -> AbstractContextManager[bool]:
        return nullcontext(False)

    def close(self) -> None:
        self._sampler.sleep()
        for learner in self.learners.trained:
            learner.sleep()


@dataclass(frozen=True)
class LoadedModels:
    """A job's learners and samplers on their devices, with its rollout runner and its memory monitor."""

    placement: Placement
    rollouts: RolloutRunner
    memory: MemoryMonitor


@contextmanager
def load_models(job: RunnableJob, execution: ExecutionPlan, run_dir: Path | None = None) -> Iterator[LoadedModels]:
    """Run the self-check, and load the weights. `run_dir` also takes any tensors that are offloaded to disk.

    Raises `PathsFailedError`, before any weight is loaded, if the plan uses a path that fails the self-check.
    """
    recipe, roles = job.recipe, job.roles()
    if not job.joins_cluster:
        for model in roles.values():
            model.files.fetch_weights()
    factory = ModelFactory(
        roles=roles,
        critic=recipe.algorithm.critic,
        updates_per_step=recipe.algorithm.updates_per_step * recipe.algorithm.passes,
        settings=execution.settings,
        uses_vllm=recipe.uses_vllm,
        end_ids=job.tokenizer.end_ids,
        seed=recipe.run.seed,
        steps=job.steps,
        max_sequence_tokens=execution.longest,
        rotary_length=rotary_length(job, execution.longest),
        offloads_to_disk=job.budget.shares_host_memory,
        scratch_dir=run_dir,
        collective_timeout=collective_timeout(recipe.resources),
        self_check=SelfCheck.of(job),
    )
    if execution.uses_ray and recipe.algorithm.user_loss:
        recipe.algorithm.user_loss.check_can_be_sent()
    place = _place_on_ray if execution.uses_ray else _place_locally
    with (
        without_progress_bars(),
        place(job, execution, factory) as (placement, memory),
        _open_episode_runner(job, execution) as agent_loop,
    ):
        rollouts = RolloutRunner(
            tokenizer=job.tokenizer,
            scorer=job.inputs.scorer,
            agent_loop=agent_loop,
            event_loop=job.inputs.event_loop,
            context=job.spec.context_length,
            seed=recipe.run.seed,
            steps=job.steps,
        )
        yield LoadedModels(placement, rollouts, memory)


@contextmanager
def load_models_or_replan(
    job: RunnableJob, execution: ExecutionPlan, plan: Callable[[Job], ExecutionPlan]
) -> Iterator[LoadedModels]:
    """Load the models for `check` or `eval`. If the self-check turns a path off, `plan` makes a new plan first."""
    with ExitStack() as stack:
        while True:
            try:
                models = stack.enter_context(load_models(job, execution))
                break
            except PathsFailedError as failure:
                job, execution = replan_without_failed_paths(job, failure, plan)
        yield models


def release_memory_after(job: RunnableJob) -> None:
    """Free what a job's models took, unless they are tiny. A later job in this process is planned on what is free."""
    if job.spec.parameters > _TINY_MODEL_PARAMETERS:
        release_all_memory(job.budget.kind)


def wait_for_workers(job: Job, execution: ExecutionPlan) -> bool:
    """Return whether the plan's workers can be reserved again, within `resources.node_wait_minutes`."""
    if not (address := _ray_address(job.recipe.resources)):
        return True
    from trimtab.cluster.launch import worker_bundle

    workers, per_worker = execution.settings.dims.devices, worker_bundle(job.budget.kind, execution.threads)
    with connect_to_cluster(address), request_bundles(workers, per_worker) as group:
        try:
            wait_for_reservation(group, node_wait_seconds(job.recipe.resources))
        except DevicesMissingError:
            return False
    return True


@contextmanager
def _place_locally(
    job: RunnableJob, execution: ExecutionPlan, factory: ModelFactory
) -> Iterator[tuple[Placement, MemoryMonitor]]:
    budget, resources = job.budget, job.recipe.resources
    gpu_limit = _torch_memory_limit(resources, execution)
    ceiling = memory_ceiling(execution.plan)
    with MemoryMonitor("cpu", ceiling):  # It returns freed memory to the system, as during the run.
        require_agreement([factory.check_paths(job.machine, budget.device, gpu_limit)])
    with (
        use_device(budget.device, gpu_limit) as device,
        MemoryMonitor(budget.kind, ceiling, resources.memory_limit or budget.host.memory_bytes) as memory,
        ExitStack() as stack,
    ):
        learners, sampler = factory.build_local(job.tokenizer, DeviceContext(device, memory, stack, [budget.device]))
        with closing(LocalPlacement(learners, sampler)) as placement:
            yield placement, memory


def _place_on_ray(
    job: RunnableJob, execution: ExecutionPlan, factory: ModelFactory
) -> AbstractContextManager[tuple[Placement, MemoryMonitor]]:
    budget, resources, plan = job.budget, job.recipe.resources, execution.plan
    require_ray(address := _ray_address(resources))
    from trimtab.cluster.launch import LaunchSpec, launch_workers
    from trimtab.cluster.process_groups import choose_transport

    host_limit = resources.memory_limit or budget.host.memory_bytes

    def worker_resources(number: int) -> WorkerResources:
        role = "learner" if number < execution.settings.dims.workers else "sampler"
        return WorkerResources(
            kind=budget.kind,
            device=execution.devices[number] if execution.devices else None,
            threads=execution.threads if address else min(execution.threads, torch.get_num_threads()),
            cap=_torch_memory_limit(resources, execution),
            ceiling=memory_ceiling(plan, role),
            # On a CPU the limit is for all the processes, and each may go over its prediction by the same factor.
            limit=host_limit and host_limit * plan.process_bytes[role] // plan.peak_bytes,
        )

    launch = LaunchSpec(
        address=address,
        dims=execution.settings.dims,
        resources=[worker_resources(number) for number in range(execution.settings.dims.devices)],
        transport=choose_transport(budget.kind, resources.collective_backend, factory.collective_timeout),
        roles=list(factory.roles),
        samples=job.recipe.generates,
        folder=factory.scratch_dir,
        wait_seconds=node_wait_seconds(resources),
    )
    return launch_workers(launch, factory)


def _open_episode_runner(job: RunnableJob, execution: ExecutionPlan) -> AbstractContextManager[EpisodeRunner | None]:
    if (limits := job.episode_limits) is None:
        return nullcontext()
    max_tokens = limits.max_episode_tokens(max(job.row_stats.prompts), job.spec.context_length)
    concurrent = limits.max_concurrent(execution.settings.sampler.parallel_episodes * execution.settings.dims.samplers)
    envs = job.inputs.environments
    if envs.agent:
        from trimtab.agent.runner import AgentRunner

        return AgentRunner(envs, job.tokenizer, max_tokens=max_tokens, max_concurrent=concurrent).serving()
    return nullcontext(AgentLoop(envs, job.tokenizer, max_tokens=max_tokens, max_concurrent=concurrent))


def _ray_address(resources: ResourcesConfig) -> str | None:
    return expand_variables(resources.ray_address, "resources.ray_address") if resources.ray_address else None


def _torch_memory_limit(resources: ResourcesConfig, execution: ExecutionPlan) -> int | None:
    """Return the bytes that torch may allocate on a GPU: `resources.memory_limit` less the CUDA context."""
    context_bytes = execution.plan.phases["load"]["overheads"].get(GPU_CONTEXT, 0)
    return resources.memory_limit and max(1, resources.memory_limit - context_bytes)
