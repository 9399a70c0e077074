"""The resolved job, which the planner and the trainer both read. `training/resolve.py` makes one from a recipe."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from trimtab.core.fast_paths import PATHS, PathFault, with_dependents
from trimtab.core.records import LearnerConfig
from trimtab.core.settings import ParallelDims
from trimtab.hardware.machine import Machine
from trimtab.job.defaults import resolve_lora_config, total_steps
from trimtab.job.device_budget import DeviceBudget
from trimtab.models.files import ModelFiles, stored_quantization
from trimtab.recipe.algorithm import OptimizerConfig
from trimtab.recipe.algorithm_specs import RowFormat
from trimtab.recipe.schema import Recipe, TuningConfig
from trimtab.rollout.limits import EpisodeLimits
from trimtab.sampler.vllm import checks as vllm_checks

if TYPE_CHECKING:
    from trimtab.job.inputs import Inputs
    from trimtab.models.spec import ModelSpec
    from trimtab.preprocess.dataset import ExampleDataset, PromptDataset
    from trimtab.tokenization.chat_tokenizer import ChatTokenizer

MODEL_KEYS = {"policy": "model", "critic": "algorithm.critic.model", "teacher": "algorithm.teacher"}
"""The recipe key that names the model of each role."""


@dataclass(frozen=True)
class RowStats:
    """The number of rows and their lengths in tokens, which is all that the planner needs to know of the data."""

    prompts: Sequence[int]
    """The prompt lengths of some rows, including the longest."""
    train: int
    held_out: int
    completions: Sequence[int] = ()
    """For SFT and DPO, the tokens of the same rows after the prompt. SFT counts the whole row here."""
    shared_prefix: int = 0
    """The length of the prefix that all rows share, such as a system prompt or few-shot examples."""
    can_split: bool = False
    """Whether some rows are plain text, which a lower token limit splits. Any other row would be dropped."""
    estimated: bool = False
    """Whether the lengths are estimated from bytes, because the model has no tokenizer."""
    max_images: int = 0
    """The most images in one row. The lengths above include their tokens."""
    image_tokens: int = 0
    """The tokens of the largest image in the rows."""
    largest_image_tokens: int = 0
    """The tokens of the largest image that a tool could return, or 0 if the model takes no images."""
    scored_prompts: Sequence[int] = ()
    """For SFT and DPO with a reward, the prompt lengths of the held-out rows that are scored."""
    longest_answer: int = 0
    """The tokens of the longest answer that those rows come with."""
    dropped: Mapping[str, int] = field(default_factory=dict)
    """How many rows are left out for each reason. Without a tokenizer, those that are too long are not counted."""


@dataclass(frozen=True)
class ModelRole:
    """One of a job's models, which is its policy, critic or teacher, with the settings that it is loaded with."""

    role: str
    files: ModelFiles
    tuning: TuningConfig
    optimizer: OptimizerConfig
    learner_config: LearnerConfig
    trust_remote_code: bool
    device: str
    has_flash_attention: bool
    paths_off: tuple[str, ...] = ()
    """The accelerated paths that it must not use."""


@dataclass(frozen=True)
class Job:
    """A recipe resolved against its models, its rows and a machine. Making one loads no weights."""

    recipe: Recipe
    """The recipe with its defaults filled in by `job/defaults.py`."""
    files: ModelFiles
    """The files of the policy's model."""
    row_stats: RowStats
    budget: DeviceBudget
    other_models: Mapping[str, ModelFiles] = field(default_factory=dict)
    """By role: a teacher, or a critic that does not start from the policy's model."""
    episode_limits: EpisodeLimits | None = None
    """None if there is no environment, so that each episode is one completion."""
    faults: tuple[PathFault, ...] = ()
    """The accelerated paths that the self-check has turned off."""
    keeps_kernels: bool = False
    """Whether it resumes a run on the same machine. No kernel is then turned off for its speed, which is noisy."""
    trains: bool = True
    """If not, the job only scores its held-out rows, and has no optimizer state, reference model or critic."""

    @property
    def steps(self) -> int:
        return total_steps(self.recipe, self.row_stats.train)

    @property
    def joins_cluster(self) -> bool:
        return self.recipe.resources.ray_address is not None

    def check_sampler(self) -> None:
        """Raise `InputError` if the job asks for vLLM, and vLLM cannot sample for it."""
        if self.recipe.uses_vllm:
            config = self.files.root.read_config()
            vllm_checks.check_tuning(self.recipe.tuning, config, self.files.adapter_config, self.budget.backend)
            if self.row_stats.max_images:
                raise vllm_checks.images_error()

    def uses_ray(self, dims: ParallelDims) -> bool:
        return dims.devices > 1 or self.joins_cluster

    @property
    def has_idle_weights(self) -> bool:
        """Whether the job holds a reference model or a teacher, whose weights are needed for only part of a step."""
        return (self.trains and self.recipe.algorithm.needs_reference) or "teacher" in self.other_models

    def offloads_shards(self, dims: ParallelDims) -> bool:
        """Whether offloading `weights` means FSDP2's CPU offload, which moves each shard and its update to the host."""
        return dims.is_sharded and not self.budget.shares_host_memory

    def paths_off(self, role: str = "policy") -> tuple[str, ...]:
        """Return the accelerated paths that a model must not use. A critic made from the policy follows the policy."""
        if self.recipe.resources.fast_path is False:
            return tuple(PATHS)
        checked_as = role if role in self.other_models else "policy"
        return with_dependents(fault.path for fault in self.faults if fault.model == checked_as)

    def roles(self) -> dict[str, ModelRole]:
        """Return the job's models by role, the policy first."""
        recipe, algorithm = self.recipe, self.recipe.algorithm
        policy_config = LearnerConfig(
            temperature=recipe.sampling.temperature if algorithm.uses_rollouts else 1.0,
            trains=self.trains,
            keep_reference=self.trains and algorithm.needs_reference,
            entropy=algorithm.needs_entropy,
            pairs=algorithm.spec.rows == RowFormat.PAIRS,
        )
        models = {"policy": (self.files, recipe.tuning, recipe.optimizer, policy_config)}
        if algorithm.critic and self.trains:
            files, tuning = self.other_models.get("critic", self.files), recipe.tuning
            if "critic" in self.other_models and files.base:  # An adapter brings its own rank and targets.
                tuning = TuningConfig(method=tuning.method, dtype=tuning.dtype, layers_version=tuning.layers_version)
            tuning = resolve_lora_config(tuning, files)
            models["critic"] = files, tuning, algorithm.critic.optimizer, LearnerConfig(prefix="critic_")
        if teacher := self.other_models.get("teacher"):
            # Merging an adapter into 16-bit or quantized weights would round most of it away.
            keeps_adapter = teacher.base and (recipe.tuning.dtype != "float32" or stored_quantization(teacher))
            tuning = TuningConfig(method="lora" if keeps_adapter else "full", dtype=recipe.tuning.dtype)
            config = LearnerConfig(temperature=recipe.sampling.temperature)
            models["teacher"] = teacher, resolve_lora_config(tuning, teacher), recipe.optimizer, config
        has_flash_attention = self.budget.device is not None and self.budget.device.has_flash_attention
        shared = recipe.trust_remote_code, self.budget.kind, has_flash_attention
        return {role: ModelRole(role, *own, *shared, self.paths_off(role)) for role, own in models.items()}


@dataclass(frozen=True, kw_only=True)
class RunnableJob(Job):
    """A job for this machine or its cluster, with its rows tokenized and its rewards and environments open.

    `trimtab plan` makes only the plain `Job`, which needs neither torch nor the machine itself.
    """

    inputs: Inputs
    machine: Machine
    spec: ModelSpec
    tokenizer: ChatTokenizer
    dataset: PromptDataset | ExampleDataset
    trained_rotary_length: int | None = None
    """For a job that only scores a run, the length that chose that run's rotary table."""
