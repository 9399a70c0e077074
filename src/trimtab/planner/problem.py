"""What is to be planned, and the models that it holds."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from trimtab.core.records import Duties
from trimtab.models.files import ModelFiles
from trimtab.models.settling import settle_tuning
from trimtab.planner.questions import Subject
from trimtab.planner.target import Target
from trimtab.planner.workload import Rows
from trimtab.recipe.schema import Recipe, Tuning


@dataclass(frozen=True)
class Problem:
    recipe: Recipe
    """With `tuning` and `optimizer` settled."""
    files: ModelFiles
    rows: Rows
    target: Target
    others: Mapping[str, ModelFiles] = field(default_factory=dict)
    """By role: a teacher, or a critic that does not start from the policy's model."""

    @property
    def has_idle_weights(self) -> bool:
        return self.recipe.algorithm.needs_reference or "teacher" in self.others

    @property
    def offloadable(self) -> tuple[str, ...]:
        return ("activations", "optimizer", "weights")[: 2 + self.has_idle_weights]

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
            whole = Tuning(method="full", dtype=recipe.tuning.dtype)
            parts["teacher"] = teacher, whole, recipe.optimizer, Duties(temperature=temperature)
        where = recipe.trust_remote_code, self.target.kind, self.target.flash
        return {role: Subject(role, *part, *where) for role, part in parts.items()}
