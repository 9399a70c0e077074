"""The memory and the time of a recipe under given knobs."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache

from trimtab.core.records import Knobs
from trimtab.models.files import ModelFiles
from trimtab.planner import overheads, roofline
from trimtab.planner import questions as q
from trimtab.planner.answers import Answers
from trimtab.planner.rough import Formula
from trimtab.planner.target import Target
from trimtab.planner.workload import Draws, Rows, Workload
from trimtab.recipe.schema import Recipe
from trimtab.sampler.extent import capacity_for, padded_rows

KINDS = ("weights", "gradients", "optimizer", "activations", "cache")


@dataclass(frozen=True)
class Problem:
    recipe: Recipe
    """With `tuning` and `optimizer` settled."""
    files: ModelFiles
    rows: Rows
    target: Target

    @property
    def keeps_reference(self) -> bool:
        return self.recipe.algorithm.kl_coef > 0

    @property
    def offloadable(self) -> tuple[str, ...]:
        return ("activations", "optimizer", "weights")[: 2 + self.keeps_reference]


@dataclass(frozen=True)
class Phase:
    tensors: Mapping[str, int]
    overheads: Mapping[str, int]

    @property
    def total(self) -> int:
        return sum(self.tensors.values()) + sum(self.overheads.values())


class Predictor:
    """Raises UntraceableError wherever it must trace and cannot, unless it is `rough`."""

    def __init__(self, problem: Problem, *, rough: bool = False) -> None:
        recipe, self.target = problem.recipe, problem.target
        subject = q.Subject(
            problem.files,
            recipe.trust_remote_code,
            recipe.tuning,
            recipe.optimizer,
            keep_reference=problem.keeps_reference,
            device=self.target.kind,
            flash=self.target.flash,
        )
        answers = Answers(subject)
        self.facts, self.keeps_reference = answers.facts(), subject.keep_reference
        oracle: q.Oracle = Formula(subject, self.facts) if rough else answers
        self._learning, self._sampling = cache(oracle.learning), cache(oracle.sampling)
        self.work = Workload.of(recipe, problem.rows, self.facts.context)
        self.rates = roofline.Rates.of(self.target, recipe.tuning.dtype)
        self.host = overheads.on_the_host(self.target, self.facts, recipe.reward)
        self.can_copy = self.facts.fast and self.target.packs_weights and recipe.tuning.dtype == "float32"

    def completed(self, knobs: Knobs) -> Knobs:
        """With the bound that keeps real micro-batches within the one that was traced."""
        worst = self.work.worst_micro_batch(knobs.micro_batch_tokens, packed=self.facts.fast)
        return replace(knobs, attended_tokens=worst.attended)

    def phases(self, knobs: Knobs) -> dict[str, Phase]:
        learned = self.learned(knobs)
        resting, fetched = learned.resting, 4 * self.facts.trainable * ("optimizer" in knobs.offload)
        return {
            "load": self._phase("load", {"weights": self.facts.weight_bytes}),
            **self.sampling_phases(knobs, resting, only="sample"),
            **self.learning_phases(knobs),
            **self.sampling_phases(knobs, resting, only="evaluate"),
            # A checkpoint's files are written from the device's memory one at a time.
            "save": self._phase("save", _added(resting, {"optimizer": fetched})),
        }

    def learning_phases(self, knobs: Knobs) -> dict[str, Phase]:
        learned = self.learned(knobs)
        return {"learn": self._phase("learn", learned.learn), "optimizer": self._phase("optimizer", learned.optimizer)}

    def sampling_phases(self, knobs: Knobs, resting: q.Usage, only: str | None = None) -> dict[str, Phase]:
        phases = {}
        for name, draws in self.draws().items():
            if only in (None, name):
                rows, cache_tokens = self.in_use(draws, knobs)
                shape = draws.prompt, draws.new, min(draws.groups, rows), draws.group_size, draws.sorts
                usage = self._sampling(q.Sampling(*shape, rows, cache_tokens, knobs.micro_batch_tokens))
                copy = {"weights": self.facts.copy_bytes * knobs.sampling_copy}
                phases[name] = self._phase(name, _added(resting, usage, copy))
        return phases

    def learned(self, knobs: Knobs) -> q.Learned:
        work, packed = self.work, self.facts.fast
        several = work.tokens(work.groups * work.group_size, packed=packed) > knobs.micro_batch_tokens
        worst = work.worst_micro_batch(knobs.micro_batch_tokens, packed=packed)
        return self._learning(q.Learning(worst, several, knobs.checkpointing, knobs.offload))

    def floor(self, offload: tuple[str, ...]) -> int:
        """Less than any step can take. It needs no trace."""
        state = self.facts.trainable * (4 if "optimizer" in offload else 12)
        return self._phase("optimizer", {"weights": self.facts.weight_bytes, "optimizer": state}).total

    def draws(self) -> dict[str, Draws]:
        calls = {"sample": self.work.sample, "evaluate": self.work.evaluate}
        return {name: draws for name, draws in calls.items() if draws}

    def in_use(self, draws: Draws, knobs: Knobs) -> tuple[int, int]:
        """The rows that would run at once, and the tokens of their cache."""
        if self.facts.fast:
            extent = capacity_for(draws.extent, draws.group_size, knobs.parallel_episodes, knobs.cache_tokens)
            return extent.rows, extent.tokens
        longest = draws.prompt + draws.new
        rows = min(draws.extent.rows, padded_rows(longest, knobs.parallel_episodes, knobs.cache_tokens))
        return rows, rows * longest

    def learning_seconds(self, knobs: Knobs) -> float:
        return roofline.learning_seconds(self.work, self.facts, self.rates, knobs)

    def sampling_seconds(self, draws: Draws | None, knobs: Knobs) -> float:
        if draws is None:
            return 0.0
        return roofline.sampling_seconds(draws, self.in_use(draws, knobs)[0], self.facts, self.rates, knobs)

    def step_seconds(self, knobs: Knobs) -> float:
        return self.sampling_seconds(self.work.sample, knobs) + self.learning_seconds(knobs)

    def run_seconds(self, knobs: Knobs) -> float:
        work = self.work
        calls = work.evaluated / work.evaluate.extent.rows if work.evaluate else 0
        return work.steps * self.step_seconds(knobs) + calls * self.sampling_seconds(work.evaluate, knobs)

    def _phase(self, name: str, usage: q.Usage) -> Phase:
        tensors = {kind: usage.get(kind, 0) for kind in KINDS}
        return Phase(tensors, overheads.of_phase(name, tensors, self.target, self.facts, self.host))


def peak(phases: Mapping[str, Phase]) -> int:
    return max((phase.total for phase in phases.values()), default=0)


def _added(*usages: q.Usage) -> q.Usage:
    return dict(sum(map(Counter, usages), Counter[str]()))
