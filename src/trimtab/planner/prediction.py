"""Predicts the memory and the time of a job in one layout, for any execution settings."""

from functools import cached_property
from statistics import fmean
from typing import Self

from trimtab.core.errors import InputError
from trimtab.core.settings import ExecutionSettings, ParallelDims
from trimtab.job.job import MODEL_KEYS, Job
from trimtab.planner.memory.analytic import ConservativeFormula, OptimisticFormula
from trimtab.planner.memory.learner_tensors import LearnerTensors
from trimtab.planner.memory.phases import MemoryModel, peak_of
from trimtab.planner.memory.sampler_tensors import SamplerTensors
from trimtab.planner.roofline import Roofline
from trimtab.planner.workload import SamplingCall, Workload, workload_for

_ONE_DEVICE = ParallelDims()


class Predictor:
    """Joins the memory model and the roofline model for one job and layout.

    Unless it is `rough`, any method that needs a trace raises `UntraceableError` if the model cannot be traced.
    """

    def __init__(self, job: Job, models: LearnerTensors, work: Workload, dims: ParallelDims = _ONE_DEVICE) -> None:
        self.job, self.models, self.dims = job, models, dims
        self.stats = models.policy.stats
        self.budget = job.budget.using(dims.devices)
        self.total_work, self.work = work, work.per_rank(dims)
        self.sampler = SamplerTensors(models.policy, dims, job.recipe.uses_vllm, work.image_tokens, job.recipe.tuning)
        self.memory = MemoryModel(job, models, self.sampler, self.work)

    @classmethod
    def of(cls, job: Job, *, rough: bool = False) -> Self:
        """Return the predictor for one device. A `rough` one uses the conservative formula instead of traces."""
        models = LearnerTensors(job, ConservativeFormula if rough else None)
        for role, files in job.other_models.items():
            if job.row_stats.max_images and not models.by_role[role].stats.takes_images:
                problem = f"the rows have images, and {files.name} cannot take images in trimtab."
                raise InputError(problem, key=MODEL_KEYS[role], remedy="Choose a vision model of the same family.")
        return cls(job, models, workload_for(job, models.policy.stats.context))

    def on(self, dims: ParallelDims) -> "Predictor":
        return Predictor(self.job, self.models, self.total_work, dims)

    def optimistic(self) -> "Predictor":
        """Return a predictor that needs no traces, and underestimates memory."""
        return Predictor(self.job, LearnerTensors(self.job, OptimisticFormula), self.total_work, self.dims)

    def offloadable(self) -> tuple[str, ...]:
        """Return the values of `resources.offload` that would save memory in this run."""
        can_move_table = self.models.offloaded_table_bytes(self.dims, ("weights",))
        if self.job.has_idle_weights or self.job.offloads_shards(self.dims) or can_move_table:
            return ("activations", "optimizer", "weights")
        return ("activations", "optimizer")

    @property
    def can_use_sampling_copy(self) -> bool:
        is_allowed = self.stats.capabilities.kv_cache and "sampling_copy" not in self.job.paths_off()
        is_supported = self.budget.device is None and self.budget.host.has_wide_vectors and self.stats.dtype_bytes == 4
        return is_allowed and is_supported and not self.job.recipe.uses_vllm

    def finalize(self, settings: ExecutionSettings) -> ExecutionSettings:
        """Return the settings with `attended_tokens`, which keeps real micro-batches within the traced one."""
        packed = self.stats.capabilities.prefix_tree
        worst = self.work.worst_micro_batch(settings.learner.micro_batch_tokens, packed=packed)
        # A stored plan may ask for a sampling copy that has since failed the self-check.
        sampling_copy = settings.sampler.sampling_copy and self.can_use_sampling_copy
        return settings.with_changes(attended_tokens=worst.attended_tokens, sampling_copy=sampling_copy)

    def peak_bytes(self, settings: ExecutionSettings) -> int:
        return peak_of(self.memory.phases(settings))

    def offloaded_bytes(self, settings: ExecutionSettings) -> int:
        return self.models.memory(self.work, settings).offloaded_bytes

    def fits(self, settings: ExecutionSettings) -> bool:
        return self.peak_bytes(settings) <= self.budget.capacity and not self.memory.host_shortfall(settings)

    def learning_seconds(self, settings: ExecutionSettings) -> float:
        seconds = 0.0
        for role, model in self.models.by_role.items():
            scoring_passes = self.work.scoring_passes if role == "policy" else 1
            seconds += self._roofline.learning_seconds(
                self.work, model.stats, settings.learner, scoring_passes, trains=model.is_trained
            )
        return seconds

    def sampling_seconds(self, call: SamplingCall | None, settings: ExecutionSettings) -> float:
        if call is None:
            return 0.0
        batch_sizes = {self.sampler.capacity(call, settings.sampler)[0]}
        if call.max_turns:  # While episodes are still short, the cache holds all that are running.
            batch_sizes.add(min(settings.sampler.parallel_episodes, call.sequences))
        is_table_offloaded = self.models.offloaded_table_bytes(self.dims, settings.learner.offload)
        can_capture = self.stats.capabilities.cuda_graphs or self.job.recipe.uses_vllm
        graphs = settings.device == "cuda" and can_capture and not is_table_offloaded
        copy = settings.sampler.sampling_copy
        return fmean(
            self._roofline.sampling_seconds(call, size, self.stats, graphs=graphs, sampling_copy=copy)
            for size in batch_sizes
        )

    def combine_seconds(self, sampling: float, learning: float) -> float:
        """Return the seconds of a step from those of its sampling and its learning, which may overlap."""
        overlap = self.dims.sampler_devices and self.job.recipe.algorithm.staleness
        syncs_weights = self.sampler.has_own_weights and self.work.sample is not None
        fixed = self._roofline.coordination_seconds(self.stats, syncs_weights=syncs_weights)
        if syncs_weights and self.sampler.is_vllm:
            fixed += self._roofline.vllm_sync_seconds(self.stats)
        return fixed + (max(sampling, learning) if overlap else sampling + learning)

    def step_seconds(self, settings: ExecutionSettings) -> float:
        return self.combine_seconds(self.sampling_seconds(self.work.sample, settings), self.learning_seconds(settings))

    def run_seconds(self, settings: ExecutionSettings) -> float:
        work, total = self.work, self.total_work
        evaluating = 0.0
        if total.evaluate:
            evaluating += work.evaluated / total.evaluate.sequences * self.sampling_seconds(work.evaluate, settings)
        if total.computes_loss:
            passes = 1 + work.scoring_passes
            batch = self._roofline.learning_seconds(work, self.stats, settings.learner, passes, trains=False)
            evaluating += work.evaluated / total.groups * batch
        return work.steps * self.step_seconds(settings) + evaluating

    @cached_property
    def _roofline(self) -> Roofline:
        return Roofline(self.budget, self.job.recipe.tuning, self.dims)
