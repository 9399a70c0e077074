"""Making a job's learners and sampler, in this process or in a Ray worker."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, Self

from transformers.utils import logging as transformers_output

from trimtab.cluster.weight_sync import SamplerReplica
from trimtab.cluster.worker_spec import DeviceContext, WorkerRole
from trimtab.core.errors import InputError
from trimtab.core.fast_paths import SelfCheckVerdict
from trimtab.core.protocols import Learners, Sampler
from trimtab.core.settings import ExecutionSettings, LearnerSettings
from trimtab.hardware.machine import Device, Machine
from trimtab.job.job import ModelRole
from trimtab.learner.learner import LocalLearner
from trimtab.learner.offload import OffloadStoreFactory, make_disk_store, make_host_store
from trimtab.learner.schedule import LRSchedule
from trimtab.learner.scoring import LocalTeacher
from trimtab.models.files import ModelFiles, locate_model
from trimtab.models.host_embedding import offload_embedding_table
from trimtab.models.loading import load_policy
from trimtab.models.policy import Policy, critic_from_policy
from trimtab.models.spec import ModelSpec, read_model_spec
from trimtab.recipe.algorithm import AlgorithmConfig
from trimtab.recipe.schema import ChatConfig
from trimtab.sampler.engine import BuiltinSampler
from trimtab.sampler.sequence import StopCriteria
from trimtab.sampler.vllm.sampler import VllmSampler
from trimtab.selfcheck.verdicts import SelfCheck
from trimtab.tokenization.chat_tokenizer import ChatTokenizer


@dataclass(frozen=True, kw_only=True)
class ModelFactory:
    """It travels to the workers, so it holds none of the user's code or rows."""

    roles: Mapping[str, ModelRole]
    algorithm: AlgorithmConfig
    settings: ExecutionSettings
    uses_vllm: bool
    end_ids: frozenset[int]
    seed: int
    steps: int
    longest: int
    """The most tokens in a sequence, of training or of evaluation."""
    rotary_length: int
    """The length that picks LongRoPE's table."""
    offloads_to_disk: bool
    scratch: Path | None
    timeout: timedelta
    self_check: SelfCheck

    def check_paths(self, machine: Machine, device: Device | None, cap: int | None) -> SelfCheckVerdict:
        return self.self_check.run(self._on_this_node().roles, machine, device, cap)

    def here(self, tokenizer: ChatTokenizer, site: DeviceContext) -> tuple[Learners, Sampler]:
        learners, policy = self._whole_learners(site)
        return learners, self._sampler(site, policy, StopCriteria(self.end_ids, tokenizer.decode))

    def build_standalone_sampler(self, post: WorkerRole, site: DeviceContext) -> Sampler | None:
        is_whole = not self.settings.dims.sharding and self.settings.dims.tensor_parallel == 1
        if not post.engine_devices or (post.rank is not None and is_whole and not self.uses_vllm):
            return None
        local = self._on_this_node()
        with without_progress_bars():
            own = None if self.uses_vllm else site.watch_memory(local._load("policy", site))
        sampler = local._sampler(site, own, local._endings())
        return SamplerReplica(own, sampler) if own and post.rank is not None else sampler

    def build_distributed_learners(self, site: DeviceContext, *, samples: bool) -> tuple[Learners, Sampler | None]:
        local = self._on_this_node()
        site.stack.enter_context(without_progress_bars())
        learners, policy = local._group_learners(site)
        return learners, local._sampler(site, policy, local._endings()) if samples else None

    def _whole_learners(self, site: DeviceContext) -> tuple[Learners, Policy]:
        teacher = critic = None
        if "teacher" in self.roles:
            teacher = LocalTeacher(self._load("teacher", site), self.settings.learner, **self._teaching())
        policy = self._load("policy", site)
        if "weights" in self.settings.learner.offload and not self.offloads_to_disk:
            offload_embedding_table(policy)
        if self.algorithm.critic:
            model = self._load("critic", site) if self.algorithm.critic.model else critic_from_policy(policy)
            critic = LocalLearner(site.watch_memory(model), *self._learning("critic"))
        return Learners(LocalLearner(policy, *self._learning("policy")), critic, teacher), site.watch_memory(policy)

    def _group_learners(self, site: DeviceContext) -> tuple[Learners, Policy]:
        # FSDP2 and DTensor take a second and tens of megabytes to import.
        from trimtab.learner.distributed import DistributedLearner, DistributedTeacher
        from trimtab.parallel.loading import load_sharded_model
        from trimtab.parallel.mesh import Mesh
        from trimtab.parallel.sharded_model import ShardedModel, parallelize

        offload_weights = "weights" in self.settings.learner.offload
        mesh = Mesh(self.settings.dims, site.device, self.timeout, offload_weights=offload_weights)
        teacher = critic = None

        def load(role: str) -> ShardedModel:
            files, spec, tuning, options = self._model(role)
            return load_sharded_model(files, spec, tuning, mesh, **options)

        if "teacher" in self.roles:
            teacher = DistributedTeacher(part := load("teacher"), self.settings.learner, **self._teaching())
            site.watch_memory(part.policy)
        own = load("policy")
        if self.algorithm.critic:
            is_twin = mesh.holds_whole_model and not self.algorithm.critic.model
            part = parallelize(critic_from_policy(own.policy), mesh) if is_twin else load("critic")
            critic = DistributedLearner(part, *self._learning("critic"))
            site.watch_memory(part.policy)
        return Learners(DistributedLearner(own, *self._learning("policy")), critic, teacher), site.watch_memory(
            own.policy
        )

    def _endings(self) -> StopCriteria:
        files, spec, *_ = self._model("policy")
        return StopCriteria(self.end_ids, ChatTokenizer(files, spec, ChatConfig()).decode)

    def _sampler(self, site: DeviceContext, policy: Policy | None, endings: StopCriteria) -> Sampler:
        if not self.uses_vllm:
            assert policy
            return BuiltinSampler(policy, endings, self.settings.sampler)
        files, spec, tuning, _ = self._model("policy")
        longest = min(self.longest, spec.context_length or self.longest)
        devices = [device.uuid or str(device.index) for device in site.engine_devices if device]
        sampler = VllmSampler(files, spec, tuning, endings, self.settings.sampler, longest=longest, devices=devices)
        return site.stack.enter_context(closing(sampler))

    def _load(self, role: str, site: DeviceContext) -> Policy:
        files, spec, tuning, options = self._model(role)
        model = load_policy(files, spec, tuning, device=site.device, **options)
        return site.watch_memory(model) if role == "teacher" else model

    def _model(self, role: str) -> tuple[ModelFiles, ModelSpec, Any, dict[str, Any]]:
        subject = self.roles[role]
        spec = read_model_spec(subject.files, subject.trust_remote_code, subject.paths_off)
        longest = min(self.rotary_length, spec.context_length or self.rotary_length)
        return subject.files, spec, subject.tuning, {"seed": self.seed, "longest": longest, "role": role}

    def _learning(self, role: str) -> tuple[LRSchedule, LearnerSettings, Any, OffloadStoreFactory]:
        algorithm, subject = self.algorithm, self.roles[role]
        idle = algorithm.critic.warmup_steps if algorithm.critic and role == "policy" else 0
        schedule = LRSchedule(subject.optimizer, self.steps - idle, algorithm.updates_per_step * algorithm.passes)
        return schedule, self.settings.learner, subject.learner_config, self._shelves()

    def _teaching(self) -> dict[str, Any]:
        return {"temperature": self.roles["teacher"].learner_config.temperature, "make_store": self._shelves()}

    def _shelves(self) -> OffloadStoreFactory:
        return partial(make_disk_store, self.scratch) if self.offloads_to_disk else make_host_store

    def _on_this_node(self) -> Self:
        subjects = {role: replace(each, files=_found_again(each.files)) for role, each in self.roles.items()}
        return replace(self, roles=subjects)


def _found_again(files: ModelFiles) -> ModelFiles:
    """A node that lacks the driver's copy of a hub model gets the same commit for itself."""
    if files.folder.is_dir():
        return replace(files, base=files.base and _found_again(files.base))
    if not files.commit:
        raise InputError(
            f"model: a worker's node has no folder {files.folder}. Put the model where every node has it at the same "
            "path, or give a hub id."
        )
    return locate_model(files.name, files.commit, files.base.commit if files.base else None, to_plan=True)


@contextmanager
def without_progress_bars() -> Iterator[None]:
    """The bars for loading and saving would only break up our own display."""
    were_on = transformers_output.is_progress_bar_enabled()
    transformers_output.disable_progress_bar()
    try:
        yield
    finally:
        if were_on:
            transformers_output.enable_progress_bar()
