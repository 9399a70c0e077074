"""Adds up tensors and overheads into the memory of each phase of a run, from loading to saving."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from trimtab.core.plan import TENSOR_PARTS
from trimtab.core.records import NO_LIMIT
from trimtab.core.settings import ExecutionSettings
from trimtab.job.job import Job
from trimtab.planner.memory import overheads
from trimtab.planner.memory.learner_tensors import LearnerTensors, add_bytes
from trimtab.planner.memory.sampler_tensors import SamplerTensors
from trimtab.planner.trace.queries import TensorBytes, VisionQuery
from trimtab.planner.workload import Workload

_PHASES = ("load", "sample", "learn", "optimizer", "evaluate", "save")
_SNAPSHOT = "checkpoint being written"
_PIXEL_COPIES = 3
"""The copies of an image's pixels that exist at once, including the image processor's temporaries."""


@dataclass(frozen=True)
class Phase:
    """The bytes at the peak of one phase: tensors by kind, and overheads by name."""

    tensors: Mapping[str, int]
    overheads: Mapping[str, int]

    @property
    def total(self) -> int:
        return sum(self.tensors.values()) + sum(self.overheads.values())


Phases = dict[str, Phase]


def peak_of(phases: Phases) -> int:
    return max((phase.total for phase in phases.values()), default=0)


class MemoryModel:
    """Predicts the memory of each phase in one layout.

    A GPU holds one process. On a CPU, or a GPU that shares host memory, a device holds all the processes of a node.
    """

    def __init__(self, job: Job, models: LearnerTensors, sampler: SamplerTensors, work: Workload) -> None:
        self._job, self._models, self._sampler, self._work = job, models, sampler, work
        self._dims = sampler.dims
        self._stats = models.policy.stats
        self._budget = job.budget.using(self._dims.devices)
        self._on_ray = job.uses_ray(self._dims)
        self._process_counts = {"learner": self._dims.workers, "sampler": self._dims.sampler_devices}
        self._has_colocated_sampler = bool(work.sampling_calls()) and not self._dims.sampler_devices

    def phases(self, settings: ExecutionSettings) -> Phases:
        """Return each phase on the device that is fullest in that phase."""
        devices = [self._on_device(role, phases, settings) for role, phases in self._processes(settings).items()]
        by_name = {name: [phases[name] for phases in devices if name in phases] for name in _PHASES}
        return {name: max(phases, key=lambda phase: phase.total) for name, phases in by_name.items() if phases}

    def learning_peak(self, settings: ExecutionSettings) -> int:
        return peak_of(self._on_device("learner", self._learning_phases(settings), settings))

    def process_bytes(self, settings: ExecutionSettings) -> dict[str, int]:
        """Return the peak of one Ray worker of each role."""
        return {role: peak_of(phases) for role, phases in self._processes(settings).items()}

    def host_shortfall(self, settings: ExecutionSettings) -> int:
        """Return the bytes that a GPU's host lacks for offloaded tensors, a sleeping sampler and a checkpoint."""
        budget, free = self._budget, self._budget.host.free_bytes
        if budget.shares_host_memory or free is None:
            return 0
        offloaded = self._models.memory(self._work, settings).offloaded_bytes + self._sampler.asleep_bytes
        # Without Ray, a checkpoint is written one file at a time.
        saving = self._snapshot_bytes() * self._writers() if self._on_ray else 4 * self._stats.trainable
        saving = saving if self._job.trains else 0
        process = sum(self._worker_overheads().values()) + (overheads.VLLM_HOST_BYTES if self._sampler.is_vllm else 0)
        node = sum(self._node_overheads("sample", settings).values())
        needed = self._per_node("learner") * offloaded + saving + budget.per_node * process + node
        return max(0, needed - free - budget.resident_bytes)

    def lower_bound(self, offload: tuple[str, ...]) -> int:
        """Return a peak that no settings with this offloading can stay below. It needs no trace."""
        dims = self._dims
        weights = state = 0
        if not self._models.offloads_shards(dims, offload):
            weights = self._stats.weight_bytes_per_rank(dims) - self._models.offloaded_table_bytes(dims, offload)
            if self._job.trains:
                state = self._stats.trainable_per_rank(dims) * (4 if "optimizer" in offload else 6)
        learners = self._per_node("learner") if self._budget.shares_host_memory else 1
        learning = learners * self._phase("optimizer", {"weights": weights, "optimizer": state}).total
        if not self._work.sampling_calls():
            return learning
        return max(learning, self._sampler.weight_bytes + (weights if self._has_colocated_sampler else 0))

    def _processes(self, settings: ExecutionSettings) -> dict[str, Phases]:
        return {role: self._process(role, settings) for role, count in self._process_counts.items() if count}

    def _process(self, role: str, settings: ExecutionSettings) -> Phases:
        """Return the phases of one learner, or of one sampler that has a device of its own."""
        if role == "sampler":
            loading = self._phase("load", {"weights": self._sampler.weight_bytes}, has_sampler=True)
            return {"load": loading} | self._sampling_phases(settings, {})
        offload = settings.learner.offload
        resting = self._models.memory(self._work, settings).resting
        loaded = {"weights": self._models.loading_bytes(self._dims, offload)}
        phases = {"load": self._learner_phase("load", loaded, settings)} | self._learning_phases(settings)
        if self._has_colocated_sampler:
            phases |= self._sampling_phases(settings, resting)
        if self._work.computes_loss:  # The KV cache is freed before the loss is computed.
            scoring = self._scoring_phase(settings)
            phases["evaluate"] = max(phases.get("evaluate", scoring), scoring, key=lambda phase: phase.total)
        if not self._job.trains:
            return phases
        # Without Ray, optimizer state that is offloaded to disk is fetched for a checkpoint one file at a time.
        fetches = "optimizer" in offload and self._budget.shares_host_memory and not self._on_ray
        saving = add_bytes(resting, {"optimizer": 4 * self._stats.trainable if fetches else 0})
        return phases | {"save": self._learner_phase("save", saving, settings)}

    def _scoring_phase(self, settings: ExecutionSettings) -> Phase:
        usage = self._models.memory(self._work, settings, backward=False).learn
        return self._learner_phase("evaluate", usage, settings)

    def _learning_phases(self, settings: ExecutionSettings) -> Phases:
        """Return the phases whose memory depends on the size of a micro-batch."""
        if not self._job.trains:
            return {"evaluate": self._scoring_phase(settings)} if self._work.computes_loss else {}
        memory = self._models.memory(self._work, settings)
        all_reduce = min(overheads.BUCKET_BYTES, memory.optimizer.get("gradients", 0)) if self._dims.workers > 1 else 0
        extra = {overheads.COLLECTIVES: all_reduce}
        return {
            "learn": self._learner_phase("learn", memory.learn, settings),
            "optimizer": self._learner_phase("optimizer", memory.optimizer, settings, extra),
        }

    def _sampling_phases(self, settings: ExecutionSettings, resting: TensorBytes) -> Phases:
        stats = self._stats
        bucket = min(stats.dtype_bytes * stats.trainable, max(overheads.BUCKET_BYTES, stats.largest_weight_bytes))
        weight_sync = 2 * bucket + self._sampler.transfer_bytes if self._sampler.has_own_weights else 0
        graphs = not self._models.offloaded_table_bytes(self._dims, settings.learner.offload)
        phases = {}
        for name, call in self._work.sampling_calls().items():
            usage = add_bytes(resting, self._sampler.memory(call, settings.sampler))
            # The weight sync ends before the KV cache is allocated, so only the larger of the two counts.
            extra = {overheads.COLLECTIVES: max(0, weight_sync - usage["cache"] - usage["activations"])}
            phases[name] = self._phase(name, usage, extra, has_sampler=True, graphs=graphs)
        return phases

    def _learner_phase(
        self, name: str, usage: TensorBytes, settings: ExecutionSettings, extra: Mapping[str, int] = {}
    ) -> Phase:
        """Return a learner's phase, including what a sampler that sleeps on the same device leaves there."""
        call, sampler = self._work.sample or self._work.evaluate, self._sampler
        if call is None or not self._has_colocated_sampler:
            return self._phase(name, usage, extra)
        asleep = sampler.asleep_bytes if self._budget.shares_host_memory else 0
        if sampler.is_vllm and self._budget.device is None:  # On a CPU, vLLM cannot sleep.
            asleep = sum(sampler.memory(call, settings.sampler).values())
        is_table_offloaded = self._models.offloaded_table_bytes(self._dims, settings.learner.offload)
        if name != "load" and not (sampler.is_vllm or is_table_offloaded):
            batch_size = min(call.sequences, settings.sampler.parallel_episodes)
            extra = add_bytes(extra, overheads.of_lasting_graphs(self._budget, self._stats, batch_size))
        return self._phase(name, usage, add_bytes(extra, {"sampler, asleep": asleep}), has_sampler=True)

    def _phase(
        self,
        name: str,
        usage: TensorBytes,
        extra: Mapping[str, int] = {},
        *,
        has_sampler: bool = False,
        graphs: bool = True,
    ) -> Phase:
        """Return one process's phase, from its tensors and any `extra` overheads."""
        budget, stats, is_vllm = self._budget, self._stats, self._sampler.is_vllm
        if name == "load":  # The models load one after another, so the one with the largest temporaries counts.
            all_stats = (model.stats for model in self._models.by_role.values())
            stats = max(all_stats, key=lambda stats: overheads.staging_bytes(stats, budget))
            if not has_sampler:  # A sampler reads all the experts.
                stats = replace(stats, staging_bytes=stats.staging_bytes_per_rank(self._dims))
        tensors = {kind: usage.get(kind, 0) for kind in TENSOR_PARTS}
        transfers = self._sampler.transfer_bytes > 0
        all_overheads = add_bytes(
            self._worker_overheads() if budget.shares_host_memory else {},
            overheads.of_phase(name, tensors, budget, stats, graphs=graphs and not is_vllm),
            overheads.of_collectives(budget, self._dims),
            overheads.of_vllm(budget, self._dims, transfers=transfers) if is_vllm and has_sampler else {},
            {_SNAPSHOT: self._snapshot_bytes()} if budget.shares_host_memory and self._is_saving_in(name) else {},
            extra,
        )
        return Phase(tensors, dict(all_overheads))

    def _on_device(self, role: str, phases: Phases, settings: ExecutionSettings) -> Phases:
        """Return the phases of a device, given those of one process on it."""
        if not self._budget.shares_host_memory:
            return phases
        count = self._per_node(role)
        other_role = "sampler" if role == "learner" else "learner"
        others = {}
        # A process returns freed memory only near its own peak, so those of the other role count at their peak.
        if other_count := min(self._process_counts[other_role], self._budget.per_node - count):
            others[f"{other_role}s"] = other_count * peak_of(self._process(other_role, settings))
        on_node = {}
        for name, phase in phases.items():
            tensors = {kind: count * size for kind, size in phase.tensors.items()}
            own = {
                key: size * (self._writers() if key == _SNAPSHOT else count) for key, size in phase.overheads.items()
            }
            on_node[name] = Phase(tensors, dict(add_bytes(self._node_overheads(name, settings), own, others)))
        return on_node

    def _node_overheads(self, phase: str, settings: ExecutionSettings) -> dict[str, int]:
        """Return the host memory that a node needs beside that of its learners and samplers."""
        job, work, calls = self._job, self._work, self._work.sampling_calls()
        node = overheads.of_driver(job, self._stats, on_ray=self._on_ray)
        if phase == "load":
            return node
        if job.episode_limits:
            per_sampler = min(max(call.sequences for call in calls.values()), settings.sampler.parallel_episodes)
            episodes = self._dims.samplers * per_sampler
            node |= overheads.of_tools(job.episode_limits, episodes, are_running=phase in calls)
        if work.max_images:
            image = self._models.policy.vision_memory(VisionQuery(work.image_tokens))
            rows = job.row_stats.train + job.row_stats.held_out
            images = NO_LIMIT if job.episode_limits else rows * work.max_images  # Tools can return any number.
            caches = (model.stats.image_cache_bytes for model in self._models.by_role.values())
            cached = sum(min(limit, images * image.embeddings) for limit in caches)
            node["a picture's pixels"] = self._budget.per_node * _PIXEL_COPIES * image.pixels
            node["pictures' embeddings"] = self._budget.per_node * cached
        return node

    def _worker_overheads(self) -> dict[str, int]:
        return overheads.of_ray_worker(self._job.recipe, self._stats, self._dims) if self._on_ray else {}

    def _per_node(self, role: str) -> int:
        return min(self._process_counts[role], self._budget.per_node)

    def _snapshot_bytes(self) -> int:
        """On Ray, a checkpoint is written in the background from a float32 copy of the weights and both moments."""
        return 12 * self._models.trainable(self._dims) if self._on_ray and self._job.trains else 0

    def _is_saving_in(self, phase: str) -> bool:
        """A checkpoint is still being written when the next step begins, unless only the last step is saved."""
        first = "sample" if self._has_colocated_sampler and self._work.sample else "learn"
        return phase == "save" or (phase == first and self._work.steps > self._job.recipe.run.save_every)

    def _writers(self) -> int:
        """Return how many of a node's learners write a part of the checkpoint."""
        dims, learners = self._dims, self._per_node("learner")
        return learners if dims.is_sharded else min(learners, dims.tensor_parallel * dims.expert_parallel)
