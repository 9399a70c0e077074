"""The memory of each phase: of one process, and of the fullest device."""

from collections.abc import Mapping
from dataclasses import dataclass

from trimtab.core.settings import ExecutionSettings
from trimtab.job.job import Job
from trimtab.planner.memory import overheads
from trimtab.planner.memory.learner_tensors import HeldModels, added
from trimtab.planner.memory.sampler_tensors import HeldSampler
from trimtab.planner.trace import queries as q
from trimtab.planner.workload import Workload

KINDS = ("weights", "gradients", "optimizer", "activations", "cache")
_PHASES = ("load", "sample", "learn", "optimizer", "evaluate", "save")
_SNAPSHOT = "checkpoint being written"
_PIXEL_COPIES = 3
"""With the image processor's temporaries."""


@dataclass(frozen=True)
class Phase:
    tensors: Mapping[str, int]
    overheads: Mapping[str, int]

    @property
    def total(self) -> int:
        return sum(self.tensors.values()) + sum(self.overheads.values())


def peak(phases: Mapping[str, Phase]) -> int:
    return max((phase.total for phase in phases.values()), default=0)


class Footprint:
    """A card holds one process. Memory that is the host's holds all those of a node."""

    def __init__(self, job: Job, models: HeldModels, sampler: HeldSampler, work: Workload) -> None:
        self._job, self._models, self._sampler, self._work = job, models, sampler, work
        self._layout, self._facts = sampler.layout, models.policy.stats
        self._target, self._on_ray = job.budget.taking(self._layout.devices), job.uses_ray(self._layout)
        self._counts = {"learner": self._layout.workers, "sampler": self._layout.sampler_devices}

    def phases(self, settings: ExecutionSettings) -> dict[str, Phase]:
        by_role = [self._on_device(role, phases, settings) for role, phases in self._processes(settings).items()]
        each = {name: [phases[name] for phases in by_role if name in phases] for name in _PHASES}
        return {name: max(phases, key=lambda phase: phase.total) for name, phases in each.items() if phases}

    def learning_phases(self, settings: ExecutionSettings) -> dict[str, Phase]:
        return self._on_device("learner", self._learning(settings), settings)

    def process_bytes(self, settings: ExecutionSettings) -> dict[str, int]:
        if not self._on_ray:
            return {"learner": peak(self.phases(settings))}
        return {role: peak(phases) for role, phases in self._processes(settings).items()}

    def host_lacks(self, settings: ExecutionSettings) -> int:
        """Beside cards, the host holds what is offloaded or asleep, and a checkpoint while it is written."""
        target, free = self._target, self._target.host.free_bytes
        if target.shares_host_memory or free is None:
            return 0
        each = self._models.learned(self._work, settings).offloaded_bytes + self._sampler.parked_bytes
        # Without Ray, a checkpoint is written a file at a time.
        saving = self._snapshot_bytes() * self._writers() if self._on_ray else 4 * self._facts.trainable
        processes = sum(self._own_host_lines().values()) + overheads.VLLM_PROCESS * self._sampler.is_vllm
        needed = self._on_node("learner") * each + saving + target.per_node * processes
        return max(0, needed + sum(self._host_lines("sample", settings).values()) - free - target.resident_bytes)

    def floor(self, offload: tuple[str, ...]) -> int:
        """Less than any step can take. It needs no trace."""
        layout, policy = self._layout, self._models.policy
        stays = not ("weights" in offload and self._job.offloads_shards(layout))
        weights = policy.weight_bytes(layout) * stays - self._models.table_on_host(layout, offload)
        state = policy.trainable(layout) * (4 if "optimizer" in offload else 6) * stays
        sampling = (self._sampler.weight_bytes + weights * (not layout.sampler_devices)) * bool(self._work.sample)
        learners = self._on_node("learner") if self._target.shares_host_memory else 1
        return max(learners * self._process("optimizer", {"weights": weights, "optimizer": state}).total, sampling)

    def _processes(self, settings: ExecutionSettings) -> dict[str, dict[str, Phase]]:
        if self._layout.sampler_devices:
            return {"learner": self._of_learner(settings), "sampler": self._of_sampler(settings)}
        return {"learner": self._of_learner(settings)}

    def _of_learner(self, settings: ExecutionSettings) -> dict[str, Phase]:
        models, layout, samples = self._models, self._layout, self._work.sample is not None
        resting, takes_turns = models.learned(self._work, settings).resting, samples and not layout.sampler_devices
        offload = settings.learner.offload
        loading = self._beside_sampler("load", {"weights": models.loaded_bytes(layout, offload)}, settings)
        phases = {"load": loading} | self._learning(settings)
        if takes_turns:
            phases |= self._sampling(settings, resting)
        if not samples and self._job.row_stats.held_out:
            phases["evaluate"] = self._beside_sampler(
                "evaluate", models.learned(self._work, settings, backward=False).learn, settings
            )
        is_pooled = self._target.shares_host_memory
        # Without Ray, a checkpoint's files are written, and read, one at a time.
        fetched = 4 * self._facts.trainable * ("optimizer" in offload and is_pooled and not self._on_ray)
        saving = added(resting, {"optimizer": fetched})
        phases["save"] = self._beside_sampler("save", saving, settings)
        return phases

    def _of_sampler(self, settings: ExecutionSettings) -> dict[str, Phase]:
        loading = self._process("load", {"weights": self._sampler.weight_bytes}, samples=True)
        return {"load": loading} | self._sampling(settings, {})

    def _learning(self, settings: ExecutionSettings) -> dict[str, Phase]:
        learned = self._models.learned(self._work, settings)
        adding_up = {
            overheads.COLLECTIVES: min(overheads.BUCKET, learned.optimizer.get("gradients", 0))
            * (self._layout.workers > 1)
        }
        return {
            "learn": self._beside_sampler("learn", learned.learn, settings),
            "optimizer": self._beside_sampler("optimizer", learned.optimizer, settings, adding_up),
        }

    def _sampling(self, settings: ExecutionSettings, resting: q.Usage) -> dict[str, Phase]:
        facts = self._facts
        arriving = min(facts.item * facts.trainable, max(overheads.BUCKET, facts.largest_bytes))
        graphs = not self._models.table_on_host(self._layout, settings.learner.offload)
        phases = {}
        for name, draws in self._work.draws().items():
            usage = added(resting, self._sampler.awake(draws, settings.sampler))
            # The weights arrive before the cache is made.
            beyond = max(0, 2 * arriving * self._sampler.has_own_weights - usage["cache"] - usage["activations"])
            phases[name] = self._process(name, usage, {overheads.COLLECTIVES: beyond}, samples=True, graphs=graphs)
        return phases

    def _beside_sampler(
        self, name: str, usage: q.Usage, settings: ExecutionSettings, lines: q.Usage | None = None
    ) -> Phase:
        """With what a sampler that sleeps on the same device leaves there. On a CPU, vLLM cannot sleep."""
        draws, sampler = self._work.sample, self._sampler
        if draws is None or self._layout.sampler_devices:
            return self._process(name, usage, lines)
        asleep = sampler.parked_bytes * self._target.shares_host_memory
        if sampler.is_vllm and self._target.device is None:
            asleep = sum(sampler.awake(draws, settings.sampler).values())
        return self._process(name, usage, added(lines or {}, {"sampler, asleep": asleep}), samples=True)

    def _process(
        self, name: str, usage: q.Usage, lines: q.Usage | None = None, *, samples: bool = False, graphs: bool = True
    ) -> Phase:
        target, is_vllm, tensors = self._target, self._sampler.is_vllm, {kind: usage.get(kind, 0) for kind in KINDS}
        # While loading, it is the largest weight that counts.
        models = [model.stats for model in self._models.by_role.values()] if name == "load" else [self._facts]
        facts = max(models, key=lambda each: overheads.staging_bytes(each, target))
        named = added(
            self._own_host_lines() if target.shares_host_memory else {},
            overheads.of_phase(name, tensors, target, facts, graphs=graphs and not is_vllm),
            overheads.of_collectives(target, self._layout),
            overheads.of_vllm(target, self._layout) if is_vllm and samples else {},
            {_SNAPSHOT: self._snapshot_bytes()} if target.shares_host_memory and self._is_saving_in(name) else {},
            lines or {},
        )
        return Phase(tensors, dict(named))

    def _on_device(self, role: str, phases: dict[str, Phase], settings: ExecutionSettings) -> dict[str, Phase]:
        if not self._target.shares_host_memory:
            return phases
        count, other = self._on_node(role), "sampler" if role == "learner" else "learner"
        beside = {}
        # A process gives memory back only near its own peak, so those of the other role count in full.
        if others := min(self._counts[other], self._target.per_node - count):
            beside[f"{other}s"] = others * peak(
                (self._of_sampler if other == "sampler" else self._of_learner)(settings)
            )

        def pooled(name: str, own: Phase) -> Phase:
            lines = {
                key: size * (self._writers() if key == _SNAPSHOT else count) for key, size in own.overheads.items()
            }
            tensors = {kind: count * size for kind, size in own.tensors.items()}
            return Phase(tensors, dict(added(self._host_lines(name, settings), lines, beside)))

        return {name: pooled(name, phase) for name, phase in phases.items()}

    def _host_lines(self, name: str, settings: ExecutionSettings) -> q.Usage:
        """What a node has once."""
        job, work, samplers = self._job, self._work, self._layout.samplers
        lines = overheads.of_driver(job, self._facts, on_ray=self._on_ray)
        if name == "load":
            return lines
        episodes = samplers * max((draws.extent.sequences for draws in work.draws().values()), default=0)
        if job.episode_limits:
            at_once = min(episodes, samplers * settings.sampler.parallel_episodes)
            lines |= overheads.of_episodes(job.episode_limits, at_once, under_way=name in work.draws())
        if work.max_images:
            seen = self._models.policy.seeing(q.Seeing(work.image_tokens, backward=False, checkpointing=False))
            lines["a picture's pixels"] = self._target.per_node * _PIXEL_COPIES * seen.pixel_bytes
            # A tool may show any number of different pictures.
            distinct = 2**40 if job.episode_limits else (job.row_stats.train + job.row_stats.held_out) * work.max_images
            kept = sum(
                min(m.stats.kept_embedding_bytes, distinct * seen.embedding_bytes)
                for m in self._models.by_role.values()
            )
            lines["pictures' embeddings"] = self._target.per_node * kept
        return lines

    def _own_host_lines(self) -> q.Usage:
        return overheads.of_ray_worker(self._job.recipe, self._facts, self._layout) if self._on_ray else {}

    def _on_node(self, role: str) -> int:
        return min(self._counts[role], self._target.per_node)

    def _snapshot_bytes(self) -> int:
        """On Ray a checkpoint is written in the background, from a copy of the weights and both moments."""
        return 12 * self._models.trainable(self._layout) * self._on_ray

    def _is_saving_in(self, phase: str) -> bool:
        """The next step begins meanwhile, unless only the last one is saved."""
        first = "sample" if self._work.sample and not self._layout.sampler_devices else "learn"
        return phase == "save" or (phase == first and self._work.steps > self._job.recipe.run.save_every)

    def _writers(self) -> int:
        return self._on_node("learner") if self._layout.is_sharded else self._layout.tensor_parallel
