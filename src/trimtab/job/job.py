"""What is to be planned, and the models that it holds."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from trimtab.core.errors import InputError
from trimtab.core.fast_paths import PATHS, PathFault, with_dependents
from trimtab.core.records import Duties
from trimtab.job.defaults import settle_tuning, stored_quantization
from trimtab.job.device_budget import Target
from trimtab.models.files import ModelFiles
from trimtab.planner.parallel_dims import Layout
from trimtab.planner.trace.queries import Subject
from trimtab.planner.workload import Rows
from trimtab.recipe.schema import Recipe, Tuning
from trimtab.rollout.limits import Acting
from trimtab.sampler.vllm import checks


@dataclass(frozen=True)
class Problem:
    recipe: Recipe
    """With `tuning` and `optimizer` settled."""
    files: ModelFiles
    rows: Rows
    target: Target
    others: Mapping[str, ModelFiles] = field(default_factory=dict)
    """By role: a teacher, or a critic that does not start from the policy's model."""
    acting: Acting | None = None
    """None if each episode is one completion."""
    faults: tuple[PathFault, ...] = ()
    """The accelerated paths that the self-check has turned off."""

    @property
    def uses_vllm(self) -> bool:
        return self.recipe.algorithm.samples and self.recipe.sampling.engine == "vllm"

    @property
    def is_joined(self) -> bool:
        return self.recipe.resources.ray_address is not None

    def check(self) -> None:
        """Raises InputError if the sampler cannot serve this run."""
        if self.uses_vllm:
            checks.check(self.recipe.tuning, self.files.adapter_config, self.target.backend)
            if self.rows.pictures:
                raise InputError(checks.NO_IMAGES)

    def uses_ray(self, layout: Layout) -> bool:
        return layout.devices > 1 or self.is_joined

    @property
    def has_idle_weights(self) -> bool:
        return self.recipe.algorithm.needs_reference or "teacher" in self.others

    def offloads_shards(self, layout: Layout) -> bool:
        """Whether offloading `weights` is FSDP2's own, which moves every shard and its update to the host."""
        return layout.is_sharded and not self.target.shares_host_memory

    def offloadable(self, layout: Layout) -> tuple[str, ...]:
        return ("activations", "optimizer", "weights")[: 2 + (self.has_idle_weights or self.offloads_shards(layout))]

    def paths_off(self, role: str = "policy") -> tuple[str, ...]:
        """The accelerated paths that a model must not use. A critic made from the policy's model follows the policy."""
        if self.recipe.resources.fast_path is False:
            return tuple(PATHS)
        checked_as = role if role in self.others else "policy"
        return with_dependents(fault.path for fault in self.faults if fault.model == checked_as)

    def subjects(self) -> dict[str, Subject]:
        """By role, the policy first."""
        recipe, algorithm = self.recipe, self.recipe.algorithm
        temperature = recipe.sampling.temperature
        duties = Duties(
            temperature=temperature,
            keep_reference=algorithm.needs_reference,
            entropy=algorithm.entropy_coef > 0,
            pairs=algorithm.kind == "dpo",
        )
        parts = {"policy": (self.files, recipe.tuning, recipe.optimizer, duties)}
        if algorithm.critic:
            files = self.others.get("critic", self.files)
            own = Tuning(method=recipe.tuning.method, dtype=recipe.tuning.dtype)  # An adapter brings its own shape.
            tuning = settle_tuning(own if "critic" in self.others and files.base else recipe.tuning, files)
            parts["critic"] = files, tuning, algorithm.critic.optimizer, Duties(prefix="critic_")
        if teacher := self.others.get("teacher"):
            # Merging an adapter into 16-bit or quantised weights would round most of it away.
            keeps_adapter = teacher.base and (recipe.tuning.dtype != "float32" or stored_quantization(teacher))
            tuning = settle_tuning(
                Tuning(method="lora" if keeps_adapter else "full", dtype=recipe.tuning.dtype), teacher
            )
            parts["teacher"] = teacher, tuning, recipe.optimizer, Duties(temperature=temperature)
        where = recipe.trust_remote_code, self.target.kind, self.target.flash
        return {role: Subject(role, *part, *where, self.paths_off(role)) for role, part in parts.items()}
