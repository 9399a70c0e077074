"""The shape of a run's work: how long its sequences are, and how many come at once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Self

from trimtab.core.records import Decoding
from trimtab.planner.questions import MicroBatch
from trimtab.recipe.resolved import decoding
from trimtab.recipe.schema import Recipe
from trimtab.rollout.pacing import EPISODES_AT_A_TIME
from trimtab.sampler.extent import Extent


@dataclass(frozen=True)
class Rows:
    """What planning needs to know of the data."""

    prompts: Sequence[int]
    """Token counts of some rows, the longest among them."""
    train: int
    held_out: int
    completions: Sequence[int] = ()
    """For SFT and DPO, the tokens of the same rows after the prompt. SFT counts all of a row here."""
    estimated: bool = False
    """Whether the counts come from bytes, for want of a tokenizer."""


@dataclass(frozen=True)
class Draws:
    """One call on the sampler."""

    prompt: int
    typical_prompt: int
    new: int
    groups: int
    group_size: int
    sorts: bool

    @property
    def extent(self) -> Extent:
        return Extent(self.groups, max(1, self.prompt - 1), self.groups * self.group_size, self.new, self.group_size)


@dataclass(frozen=True)
class Workload:
    """Lengths are the longest that the data and the recipe allow."""

    prompt: int
    completion: int
    typical_prompt: int
    typical_completion: int
    groups: int
    """In one update."""
    group_size: int
    updates: int
    """In one step."""
    scorings: float
    """Passes without a gradient, for each with one."""
    steps: int
    sample: Draws | None
    evaluate: Draws | None
    evaluated: int
    """Episodes or rows, in all the evaluations of the run."""
    fewest: int = 1
    """Samples in a micro-batch."""

    @classmethod
    def of(cls, recipe: Recipe, rows: Rows, context: int | None) -> Self:
        algorithm, limit = recipe.algorithm, context or 2**62
        steps, held_out = total_steps(recipe, rows.train), min(rows.held_out, recipe.eval.limit or rows.held_out)
        evaluated = held_out * recipe.eval.samples * (1 + math.ceil(steps / (recipe.eval.every or steps)))
        if not algorithm.samples:
            size = 2 if algorithm.kind == "dpo" else 1
            completion = max(2, min(max(rows.completions), limit))
            prompt = min(max(rows.prompts), limit - completion)
            typical_lengths = (
                min(prompt, round(fmean(rows.prompts))),
                min(completion, math.ceil(fmean(rows.completions))),
            )
            batch = algorithm.rows_per_step, size, 1, size - 1
            return cls(prompt, completion, *typical_lengths, *batch, steps, None, None, evaluated, fewest=size)
        prompts = [min(length, limit - 1) for length in rows.prompts]
        typical = round(fmean(prompts))

        def draws(settings: Decoding, groups: int, group_size: int) -> Draws:
            new = min(settings.max_new_tokens, limit - min(prompts))
            return Draws(max(prompts), typical, new, groups, group_size, bool(settings.top_k or settings.top_p < 1))

        sample = draws(decoding(recipe.sampling), algorithm.rows_per_step, algorithm.group_size)
        at_a_time = min(held_out, max(1, EPISODES_AT_A_TIME // recipe.eval.samples))
        evaluate = draws(decoding(recipe.sampling, recipe.eval.sampling), at_a_time, recipe.eval.samples)
        updates = algorithm.updates_per_step * algorithm.passes
        return cls(
            prompt=min(max(prompts), limit - sample.new),
            completion=sample.new,
            typical_prompt=min(typical, limit - sample.new),
            typical_completion=sample.new,
            groups=math.ceil(algorithm.rows_per_step / algorithm.updates_per_step),
            group_size=algorithm.group_size,
            updates=updates,
            scorings=(algorithm.needs_reference + bool(updates > 1 or algorithm.kl_in_reward)) / algorithm.passes,
            steps=steps,
            sample=sample,
            evaluate=evaluate if held_out else None,
            evaluated=evaluated,
        )

    @property
    def longest(self) -> int:
        return self.prompt + self.completion

    def tokens(self, samples: int, *, packed: bool) -> int:
        """Of so many samples, group after group."""
        prompts = math.ceil(samples / self.group_size) if packed else samples
        return prompts * self.prompt + samples * self.completion

    def needs_several(self, budget: int, *, packed: bool) -> bool:
        """Whether an update may have several micro-batches. A row for SFT may come to several sequences."""
        return self.sample is None or self.tokens(self.groups * self.group_size, packed=packed) > budget

    def worst_micro_batch(self, budget: int, *, packed: bool) -> MicroBatch:
        """The most memory that a micro-batch of this budget can take."""
        budget = max(budget, self.tokens(self.fewest, packed=packed))
        if not packed:
            rows = min(self.groups * self.group_size, budget // self.longest)
            return MicroBatch(self.prompt, ((self.completion,),) * rows)
        groups: list[tuple[int, ...]] = []
        while len(groups) < self.groups and budget > self.prompt + 1:
            tokens = min(budget - self.prompt, self.group_size * self.completion)
            whole, rest = divmod(tokens, self.completion)
            lengths = [self.completion] * whole + [rest] * (rest > 1)
            # Completions that end early leave room for more, and each has its own copy of the prompt's keys.
            groups.append((*lengths, *[2] * min(len(lengths), self.group_size - len(lengths))))
            budget -= self.prompt + tokens
        return MicroBatch(self.prompt, tuple(groups) or ((self.completion,),))


def total_steps(recipe: Recipe, rows: int) -> int:
    if recipe.run.epochs:
        return math.ceil(round(recipe.run.epochs * rows / recipe.algorithm.rows_per_step, 9)) or 1
    return recipe.run.steps or 100
