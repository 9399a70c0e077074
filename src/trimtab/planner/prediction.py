"""The memory and the time of a recipe under given knobs."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache

from trimtab.core.records import Knobs
from trimtab.planner import overheads, roofline
from trimtab.planner import questions as q
from trimtab.planner.answers import Answers
from trimtab.planner.problem import Problem
from trimtab.planner.rough import Formula
from trimtab.planner.workload import Draws, Workload
from trimtab.sampler.extent import capacity_for, padded_rows

KINDS = ("weights", "gradients", "optimizer", "activations", "cache")


@dataclass(frozen=True)
class Phase:
    tensors: Mapping[str, int]
    overheads: Mapping[str, int]

    @property
    def total(self) -> int:
        return sum(self.tensors.values()) + sum(self.overheads.values())


class _Model:
    def __init__(self, subject: q.Subject, *, rough: bool) -> None:
        answers = Answers(subject)
        self.facts, self.trains = answers.facts(), subject.role != "teacher"
        oracle: q.Oracle = Formula(subject, self.facts) if rough else answers
        self.learning, self.sampling = cache(oracle.learning), cache(oracle.sampling)


class Predictor:
    """Raises UntraceableError wherever it must trace and cannot, unless it is `rough`."""

    def __init__(self, problem: Problem, *, rough: bool = False) -> None:
        recipe, self.target, self.has_idle_weights = problem.recipe, problem.target, problem.has_idle_weights
        self._models = {role: _Model(subject, rough=rough) for role, subject in problem.subjects().items()}
        self.facts = self._models["policy"].facts
        self.trainable = sum(model.facts.trainable for model in self._models.values() if model.trains)
        # A critic that starts from the policy's model shares its frozen weights.
        self._shared = self.facts.frozen_bytes if "critic" in self._models and "critic" not in problem.others else 0
        self._has_rows_to_score = not recipe.algorithm.samples and problem.rows.held_out > 0
        self.work = Workload.of(recipe, problem.rows, self.facts.context)
        self.rates = roofline.Rates.of(self.target, recipe.tuning)
        self.host = overheads.on_the_host(self.target, self.facts, recipe)
        self.can_copy = self.facts.fast and self.target.packs_weights and recipe.tuning.dtype == "float32"

    def completed(self, knobs: Knobs) -> Knobs:
        """With the bound that keeps real micro-batches within the one that was traced."""
        worst = self.work.worst_micro_batch(knobs.micro_batch_tokens, packed=self.facts.fast)
        return replace(knobs, attended_tokens=worst.attended)

    def phases(self, knobs: Knobs) -> dict[str, Phase]:
        learned = self.learned(knobs)
        sampling = self.sampling_phases(knobs, learned.resting)
        # A checkpoint's files are written, and read, one at a time.
        fetched = 4 * self.facts.trainable * ("optimizer" in knobs.offload and self.target.shares_host_memory)
        phases = {"load": self._phase("load", {"weights": self._loaded_bytes(knobs.offload)})} | sampling
        phases |= self.learning_phases(knobs)
        if self._has_rows_to_score:
            phases["evaluate"] = self._phase("evaluate", self.learned(knobs, backward=False).learn)
        phases["save"] = self._phase("save", _added(learned.resting, {"optimizer": fetched}))
        return {
            name: phases[name]
            for name in ("load", "sample", "learn", "optimizer", "evaluate", "save")
            if name in phases
        }

    def learning_phases(self, knobs: Knobs) -> dict[str, Phase]:
        learned = self.learned(knobs)
        return {"learn": self._phase("learn", learned.learn), "optimizer": self._phase("optimizer", learned.optimizer)}

    def sampling_phases(self, knobs: Knobs, resting: q.Usage) -> dict[str, Phase]:
        phases = {}
        for name, draws in self.draws().items():
            rows, cache_tokens = self.in_use(draws, knobs)
            shape = draws.prompt, draws.new, min(draws.groups, rows), draws.group_size, draws.sorts
            usage = self._models["policy"].sampling(q.Sampling(*shape, rows, cache_tokens, knobs.micro_batch_tokens))
            copy = {"weights": self.facts.copy_bytes * knobs.sampling_copy}
            phases[name] = self._phase(name, _added(resting, usage, copy))
        return phases

    def learned(self, knobs: Knobs, *, backward: bool = True) -> q.Learned:
        """The models take turns, so each is at work while the others rest."""
        work, each = self.work, []
        for model in self._models.values():
            worst = work.worst_micro_batch(knobs.micro_batch_tokens, packed=model.facts.fast)
            several = work.needs_several(knobs.micro_batch_tokens, packed=model.facts.fast)
            how = (several, knobs.checkpointing, True) if backward and model.trains else (False, False, False)
            each.append(model.learning(q.Learning(worst, *how, knobs.offload)))
        resting = Counter(_added(*(one.resting for one in each))) - Counter(weights=self._shared)

        def fullest(usages: list[q.Usage]) -> q.Usage:
            extras = [Counter(usage) - Counter(one.resting) for usage, one in zip(usages, each, strict=True)]
            return dict(resting + max(extras, key=Counter.total))

        peaks = fullest([one.learn for one in each]), fullest([one.optimizer for one in each])
        return q.Learned(dict(resting), *peaks, sum(one.offloaded_bytes for one in each))

    def host_lacks(self, knobs: Knobs) -> int:
        """Beside a card, the host holds what is offloaded, and one file of a checkpoint while it is written."""
        free = self.target.host.free_bytes
        if self.target.shares_host_memory or free is None:
            return 0
        needed = self.learned(knobs).offloaded_bytes + 4 * self.facts.trainable + sum(self.host.values())
        return max(0, needed - free - self.target.resident)

    def floor(self, offload: tuple[str, ...]) -> int:
        """Less than any step can take. It needs no trace."""
        state = self.facts.trainable * (4 if "optimizer" in offload else 6)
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
        scorings = {"policy": self.work.scorings, "critic": 1, "teacher": 1}
        return sum(
            roofline.learning_seconds(self.work, model.facts, self.rates, knobs, scorings[role], trains=model.trains)
            for role, model in self._models.items()
        )

    def sampling_seconds(self, draws: Draws | None, knobs: Knobs) -> float:
        if draws is None:
            return 0.0
        return roofline.sampling_seconds(draws, self.in_use(draws, knobs)[0], self.facts, self.rates, knobs)

    def step_seconds(self, knobs: Knobs) -> float:
        return self.sampling_seconds(self.work.sample, knobs) + self.learning_seconds(knobs)

    def run_seconds(self, knobs: Knobs) -> float:
        work = self.work
        if work.evaluate:
            evaluating = work.evaluated / work.evaluate.extent.rows * self.sampling_seconds(work.evaluate, knobs)
        else:
            batch = roofline.learning_seconds(work, self.facts, self.rates, knobs, 1 + work.scorings, trains=False)
            evaluating = work.evaluated / work.groups * batch
        return work.steps * self.step_seconds(knobs) + evaluating

    def _loaded_bytes(self, offload: tuple[str, ...]) -> int:
        """A teacher is loaded first, and if it is offloaded, leaves before the others come."""
        trained = sum(model.facts.weight_bytes for model in self._models.values() if model.trains) - self._shared
        teacher = sum(model.facts.weight_bytes for model in self._models.values() if not model.trains)
        return max(trained, teacher) if "weights" in offload else trained + teacher

    def _phase(self, name: str, usage: q.Usage) -> Phase:
        tensors = {kind: usage.get(kind, 0) for kind in KINDS}
        # While loading, it is the largest weight that counts.
        models = [model.facts for model in self._models.values()] if name == "load" else [self.facts]
        facts = max(models, key=lambda each: each.staging_bytes)
        return Phase(tensors, overheads.of_phase(name, tensors, self.target, facts, self.host))


def peak(phases: Mapping[str, Phase]) -> int:
    return max((phase.total for phase in phases.values()), default=0)


def _added(*usages: q.Usage) -> q.Usage:
    return dict(sum(map(Counter, usages), Counter[str]()))
