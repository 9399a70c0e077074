"""The memory and the time of a recipe, on one layout and under given settings."""

from functools import cached_property
from typing import Self

from trimtab.core.settings import ExecutionSettings, ParallelDims
from trimtab.job.job import Job
from trimtab.planner import roofline
from trimtab.planner.memory.analytic import Formula, Sketch
from trimtab.planner.memory.learner_tensors import HeldModels
from trimtab.planner.memory.phases import Footprint, peak
from trimtab.planner.memory.sampler_tensors import HeldSampler
from trimtab.planner.trace import queries as q
from trimtab.planner.workload import Draws, Workload

_ALONE = ParallelDims()


class Predictor:
    """Raises UntraceableError wherever it must trace and cannot, unless it is `rough`."""

    def __init__(self, job: Job, models: HeldModels, whole: Workload, layout: ParallelDims = _ALONE) -> None:
        self.job, self.models, self.whole_work, self.layout = job, models, whole, layout
        self.stats, self.target = models.policy.stats, job.budget.taking(layout.devices)
        self.work = whole.share(layout)
        self.sampler = HeldSampler(models.policy, layout, job.recipe.uses_vllm, whole.image_tokens)
        self.footprint = Footprint(job, models, self.sampler, self.work)

    @classmethod
    def of(cls, job: Job, *, rough: bool = False) -> Self:
        models = HeldModels(job, Formula if rough else None)
        return cls(job, models, Workload.of(job.recipe, job.row_stats, models.policy.stats.context, job.episode_limits))

    def on(self, layout: ParallelDims) -> "Predictor":
        return Predictor(self.job, self.models, self.whole_work, layout)

    def within(self, job: Job) -> "Predictor":
        """For the same job with other `resources`, or on more devices of the same kind."""
        return Predictor(job, self.models, self.whole_work)

    def offloadable(self) -> tuple[str, ...]:
        """The parts of `resources.offload` that would save memory in this run."""
        if self.models.table_on_host(self.layout, ("weights",)):
            return ("activations", "optimizer", "weights")
        return self.job.offloadable(self.layout)

    def sketched(self) -> "Predictor":
        return Predictor(self.job, HeldModels(self.job, Sketch), self.whole_work, self.layout)

    @cached_property
    def rates(self) -> roofline.Rates:
        return roofline.Rates.of(self.target, self.job.recipe.tuning)

    @property
    def can_copy(self) -> bool:
        is_allowed = self.stats.capabilities.kv_cache and "sampling_copy" not in self.job.paths_off()
        return is_allowed and self.target.packs_weights and self.stats.item == 4 and not self.job.recipe.uses_vllm

    def completed(self, settings: ExecutionSettings) -> ExecutionSettings:
        """With the bound that keeps real micro-batches within the one that was traced.

        A stored plan may ask for a sampling copy that has failed the self-check since.
        """
        budget = settings.learner.micro_batch_tokens
        worst = self.work.worst_micro_batch(budget, packed=self.stats.capabilities.prefix_tree)
        sampling_copy = settings.sampler.sampling_copy and self.can_copy
        return settings.with_changes(attended_tokens=worst.attended, sampling_copy=sampling_copy)

    def learned(self, settings: ExecutionSettings) -> q.Learned:
        return self.models.learned(self.work, settings)

    def peak_bytes(self, settings: ExecutionSettings) -> int:
        return peak(self.footprint.phases(settings))

    def fits(self, settings: ExecutionSettings) -> bool:
        return self.peak_bytes(settings) <= self.target.capacity and not self.footprint.host_lacks(settings)

    def learning_seconds(self, settings: ExecutionSettings) -> float:
        scorings = {"policy": self.work.scorings, "critic": 1, "teacher": 1}
        return sum(
            roofline.learning_seconds(self.work, model.stats, self.rates, settings, scorings[role], trains=model.trains)
            for role, model in self.models.by_role.items()
        )

    def sampling_seconds(self, draws: Draws | None, settings: ExecutionSettings) -> float:
        if draws is None:
            return 0.0
        counts = {self.sampler.in_use(draws, settings.sampler)[0]}
        if draws.turns:  # While episodes are short, the cache holds all that are under way.
            counts.add(min(settings.sampler.parallel_episodes, draws.extent.sequences))
        graphs = not self.models.table_on_host(self.layout, settings.learner.offload)
        each = [
            roofline.sampling_seconds(draws, rows, self.stats, self.rates, settings, graphs=graphs) for rows in counts
        ]
        return sum(each) / len(each)

    def together(self, sampling: float, learning: float) -> float:
        """The seconds of a step, from those of its halves."""
        overlap = self.layout.sampler_devices and self.job.recipe.algorithm.staleness
        has_own_weights = self.sampler.has_own_weights and self.work.sample is not None
        handover = roofline.handover_seconds(self.stats, self.rates, self.layout, has_own_weights=has_own_weights)
        return handover + (max(sampling, learning) if overlap else sampling + learning)

    def step_seconds(self, settings: ExecutionSettings) -> float:
        return self.together(self.sampling_seconds(self.work.sample, settings), self.learning_seconds(settings))

    def run_seconds(self, settings: ExecutionSettings) -> float:
        work, whole = self.work, self.whole_work
        if whole.evaluate:
            evaluating = (
                work.evaluated / whole.evaluate.extent.sequences * self.sampling_seconds(work.evaluate, settings)
            )
        else:
            batch = roofline.learning_seconds(work, self.stats, self.rates, settings, 1 + work.scorings, trains=False)
            evaluating = work.evaluated / whole.groups * batch
        return work.steps * self.step_seconds(settings) + evaluating
