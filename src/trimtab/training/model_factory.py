"""Loads a job's models and builds its learners and sampler, in this process or in a Ray worker."""

from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Self, TypeVar

from trimtab.cluster.weight_sync import SamplerReplica
from trimtab.cluster.worker_spec import DeviceContext, WorkerRole
from trimtab.core.errors import InputError
from trimtab.core.fast_paths import SelfCheckVerdict
from trimtab.core.protocols import Learners, Sampler
from trimtab.core.settings import ExecutionSettings
from trimtab.hardware.machine import Device, Machine
from trimtab.job.job import ModelRole
from trimtab.learner.learner import LocalLearner
from trimtab.learner.offload import DiskStore, OffloadStoreFactory, make_host_store
from trimtab.learner.schedule import LRSchedule
from trimtab.learner.scoring import LocalTeacher
from trimtab.models.files import ModelFiles, locate_model
from trimtab.models.host_embedding import offload_embedding_table
from trimtab.models.loading import load_policy
from trimtab.models.policy import Policy, critic_from_policy
from trimtab.models.pretrained import without_progress_bars
from trimtab.models.spec import ModelSpec, read_model_spec
from trimtab.recipe.algorithm import CriticConfig
from trimtab.recipe.schema import ChatConfig
from trimtab.sampler.engine import BuiltinSampler
from trimtab.sampler.sequence import StopCriteria
from trimtab.sampler.vllm.sampler import VllmSampler
from trimtab.selfcheck.verdicts import SelfCheck
from trimtab.tokenization.chat_tokenizer import ChatTokenizer

_Model = TypeVar("_Model")


@dataclass(frozen=True, kw_only=True)
class ModelFactory:
    """Builds learners and samplers. It is pickled for the Ray workers, so it holds none of the user's code or rows."""

    roles: Mapping[str, ModelRole]
    critic: CriticConfig | None
    updates_per_step: int
    """The number of optimizer updates in a step, over all its passes."""
    settings: ExecutionSettings
    uses_vllm: bool
    end_ids: frozenset[int]
    seed: int
    steps: int
    max_sequence_tokens: int
    """The length of the longest sequence in training or evaluation."""
    rotary_length: int
    """The sequence length that selects a LongRoPE model's rotary table."""
    offloads_to_disk: bool
    scratch_dir: Path | None
    collective_timeout: timedelta
    self_check: SelfCheck

    def check_paths(self, machine: Machine, device: Device | None, cap: int | None) -> SelfCheckVerdict:
        """Run the self-check of the accelerated paths on a device, on which torch may allocate `cap` bytes."""
        return self.self_check.run(self._on_this_node().roles, machine, device, cap)

    def build_local(self, tokenizer: ChatTokenizer, context: DeviceContext) -> tuple[Learners, Sampler]:
        """Build the learners and the sampler of a run in one process. The built-in sampler shares the policy."""
        load = partial(self._load, load_policy, device=context.device)
        teacher = critic = None
        if "teacher" in self.roles:
            teacher = self._build_teacher(LocalTeacher, context.watch_memory(load("teacher")))
        policy = load("policy")
        if "weights" in self.settings.learner.offload and not self.offloads_to_disk:
            offload_embedding_table(policy)
        if self.critic and "critic" in self.roles:
            model = load("critic") if self.critic.model else critic_from_policy(policy)
            critic = self._build_learner(LocalLearner, context.watch_memory(model), "critic")
        learners = Learners(self._build_learner(LocalLearner, policy, "policy"), critic, teacher)
        return learners, self._build_sampler(context.watch_memory(policy), context, tokenizer)

    def build_distributed_learners(self, context: DeviceContext, *, samples: bool) -> tuple[Learners, Sampler | None]:
        """Build one rank's learners. With `samples`, also build a sampler on the policy's own weights."""
        # FSDP2 and DTensor take a second and tens of megabytes to import.
        from trimtab.learner.distributed import DistributedLearner, DistributedTeacher
        from trimtab.parallel.loading import load_sharded_model
        from trimtab.parallel.mesh import Mesh
        from trimtab.parallel.sharded_model import parallelize

        factory = self._on_this_node()
        context.stack.enter_context(without_progress_bars())
        offload_weights = "weights" in self.settings.learner.offload
        mesh = Mesh(self.settings.dims, context.device, self.collective_timeout, offload_weights=offload_weights)
        load = partial(factory._load, load_sharded_model, mesh=mesh)
        teacher = critic = None
        if "teacher" in self.roles:
            teacher_model = load("teacher")
            teacher = self._build_teacher(DistributedTeacher, teacher_model)
            context.watch_memory(teacher_model.policy)
        model = load("policy")
        if self.critic and "critic" in self.roles:
            shares_weights = mesh.holds_whole_model and not self.critic.model
            critic_model = parallelize(critic_from_policy(model.policy), mesh) if shares_weights else load("critic")
            critic = self._build_learner(DistributedLearner, critic_model, "critic")
            context.watch_memory(critic_model.policy)
        learners = Learners(self._build_learner(DistributedLearner, model, "policy"), critic, teacher)
        context.watch_memory(model.policy)
        return learners, factory._build_sampler(model.policy, context) if samples else None

    def build_standalone_sampler(self, worker: WorkerRole, context: DeviceContext) -> Sampler | None:
        """Build a sampler with its own weights, unless the worker has no sampler or can share its learner's weights."""
        is_learner = worker.rank is not None
        learner_has_whole_model = not self.settings.dims.sharding and self.settings.dims.is_replicated
        if not worker.engine_devices or (is_learner and learner_has_whole_model and not self.uses_vllm):
            return None
        factory = self._on_this_node()
        if self.uses_vllm:
            return factory._build_sampler(None, context)
        with without_progress_bars():
            policy = context.watch_memory(factory._load(load_policy, "policy", device=context.device))
        sampler = factory._build_sampler(policy, context)
        return SamplerReplica(policy, sampler) if is_learner else sampler

    def _load(self, loader: Callable[..., _Model], role: str, **options: object) -> _Model:
        model, spec = self.roles[role], self._read_spec(role)
        longest = min(self.rotary_length, spec.context_length or self.rotary_length)
        return loader(model.files, spec, model.tuning, seed=self.seed, longest=longest, role=role, **options)

    def _build_learner(self, learner_class: Callable[..., LocalLearner], model: object, role: str) -> LocalLearner:
        model_role = self.roles[role]
        idle_steps = self.critic.warmup_steps if self.critic and role == "policy" else 0
        schedule = LRSchedule(model_role.optimizer, self.steps - idle_steps, self.updates_per_step)
        return learner_class(model, schedule, self.settings.learner, model_role.learner_config, self._store_factory())

    def _build_teacher(self, teacher_class: Callable[..., LocalTeacher], model: object) -> LocalTeacher:
        temperature = self.roles["teacher"].learner_config.temperature
        return teacher_class(model, self.settings.learner, temperature=temperature, make_store=self._store_factory())

    def _build_sampler(
        self, policy: Policy | None, context: DeviceContext, tokenizer: ChatTokenizer | None = None
    ) -> Sampler:
        """Build the built-in sampler on `policy`, or vLLM, which loads the model itself."""
        model = self.roles["policy"]
        tokenizer = tokenizer or ChatTokenizer(model.files, self._read_spec("policy"), ChatConfig())
        stop = StopCriteria(self.end_ids, tokenizer.decode)
        if policy and not self.uses_vllm:
            return BuiltinSampler(policy, stop, self.settings.sampler)
        spec, settings = self._read_spec("policy"), self.settings.sampler
        longest = min(self.max_sequence_tokens, spec.context_length or self.max_sequence_tokens)
        devices = context.engine_devices
        sampler = VllmSampler(model.files, spec, model.tuning, stop, settings, longest=longest, devices=devices)
        return context.stack.enter_context(closing(sampler))

    def _read_spec(self, role: str) -> ModelSpec:
        model = self.roles[role]
        return read_model_spec(model.files, model.trust_remote_code, model.paths_off)

    def _store_factory(self) -> OffloadStoreFactory:
        return partial(DiskStore, self.scratch_dir) if self.offloads_to_disk else make_host_store

    def _on_this_node(self) -> Self:
        roles = {role: replace(model, files=_locate_on_this_node(model.files)) for role, model in self.roles.items()}
        return replace(self, roles=roles)


def _locate_on_this_node(files: ModelFiles) -> ModelFiles:
    """Return a model's files on a worker's node, which downloads the same hub commit if it lacks the driver's copy."""
    if files.folder.is_dir():
        return replace(files, base=files.base and _locate_on_this_node(files.base))
    if not files.commit:
        remedy = "Put the model where every node has it at the same path, or give a hub id."
        raise InputError(f"a worker's node has no folder {files.folder}.", key="model", remedy=remedy)
    located = locate_model(files.name, files.commit, files.base.commit if files.base else None, to_plan=True)
    return located.as_text_only() if files.text_only else located
