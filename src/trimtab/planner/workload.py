"""The shape of a run's work: how long its sequences are, and how many come at once."""

import math
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, Self

from trimtab.core.records import NO_LIMIT, SamplingParams
from trimtab.core.settings import ParallelDims
from trimtab.job.defaults import evaluation_interval, total_steps
from trimtab.job.job import RowStats
from trimtab.planner.trace.queries import MicroBatch
from trimtab.recipe.algorithm_specs import RowFormat
from trimtab.recipe.schema import Recipe, sampling_params
from trimtab.rollout.limits import EVAL_EPISODES_PER_CHUNK, EpisodeLimits
from trimtab.sampler.cache_shape import CacheShape


@dataclass(frozen=True)
class Draws:
    """One call on the sampler."""

    prompt: int
    typical_prompt: int
    new: int
    groups: int
    group_size: int
    sorts: bool
    turns: int = 0
    """The most in an episode, if there is an environment. `new` is then all that an episode adds, tool output too."""
    turn_tokens: int = 0

    @property
    def drawn(self) -> int:
        return min(self.new, self.turns * self.turn_tokens or self.new)

    def share(self, samplers: int) -> Self:
        """A group stays with one sampler."""
        return replace(self, groups=-(-self.groups // samplers))

    @property
    def extent(self) -> CacheShape:
        return CacheShape(
            self.groups, max(1, self.prompt - 1), self.groups * self.group_size, self.new, self.group_size
        )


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
    common: int
    """Of the prompt, what all groups share."""
    fewest: int = 1
    """Samples in a micro-batch."""
    max_images: int = 0
    """The most in one sequence."""
    image_tokens: int = 0

    @classmethod
    def of(cls, recipe: Recipe, rows: RowStats, context: int | None, acting: EpisodeLimits | None = None) -> Self:
        steps, held_out = total_steps(recipe, rows.train), min(rows.held_out, recipe.eval.limit or rows.held_out)
        every = evaluation_interval(recipe) or steps
        evaluated = held_out * recipe.eval.samples * (1 + math.ceil(steps / every))
        if recipe.algorithm.uses_rollouts:
            fields = _of_rollouts(recipe, rows, context or NO_LIMIT, held_out, acting)
        else:
            fields = _of_rows(recipe, rows, context or NO_LIMIT)
        fields |= _image_fields(rows, fields["prompt"] + fields["completion"], acting)
        return cls(steps=steps, evaluated=evaluated, common=min(rows.common, fields["typical_prompt"]), **fields)

    def share(self, layout: ParallelDims) -> Self:
        """Of the busiest team of workers, and the busiest sampler. Teams that outnumber the groups divide them."""
        size = max(self.fewest, -(-self.group_size // max(1, layout.data_parallel_size // self.groups)))
        sample, evaluate = (draws and draws.share(layout.samplers) for draws in (self.sample, self.evaluate))
        return replace(
            self, groups=-(-self.groups // layout.data_parallel_size), group_size=size, sample=sample, evaluate=evaluate
        )

    @property
    def longest(self) -> int:
        return self.prompt + self.completion

    def draws(self) -> dict[str, Draws]:
        return {name: draws for name, draws in {"sample": self.sample, "evaluate": self.evaluate}.items() if draws}

    def tokens(self, samples: int, *, packed: bool) -> int:
        """Of so many samples, group after group."""
        if not packed:
            return samples * self.longest
        prompts = math.ceil(samples / self.group_size)
        return self.common + prompts * (self.prompt - self.common) + samples * self.completion

    def needs_several(self, budget: int, *, packed: bool) -> bool:
        """Whether an update may have several micro-batches. An episode, or a row for SFT, may be several sequences."""
        unshared = replace(self, common=0).tokens(self.groups * self.group_size, packed=packed)
        return self.sample is None or self.sample.turns > 1 or unshared > budget

    def worst_micro_batch(self, budget: int, *, packed: bool) -> MicroBatch:
        """The most memory that a micro-batch of this budget can take."""
        budget = max(budget, self.tokens(self.fewest, packed=packed))
        if not packed:
            rows = min(self.groups * self.group_size, budget // self.longest)
            return MicroBatch(self.prompt, ((self.completion,),) * rows)
        # Only some rows were compared. If others share less, they still cannot exceed the budget.
        budget = min(budget, replace(self, common=0).tokens(self.groups * self.group_size, packed=True)) - self.common
        own, groups = self.prompt - self.common, list[tuple[int, ...]]()
        while budget > own + 1:
            tokens = min(budget - own, self.group_size * self.completion)
            whole, rest = divmod(tokens, self.completion)
            lengths = [self.completion] * whole + [rest] * (rest > 1)
            # Completions that end early leave room for more, and each has its own copy of the prompt's keys.
            groups.append((*lengths, *[2] * min(len(lengths), self.group_size - len(lengths))))
            budget -= own + tokens
        shape = tuple(groups) or ((self.completion,),)
        images = (self.image_tokens,) * self.max_images
        return MicroBatch(self.prompt, shape, self.common, images)


def _of_rollouts(
    recipe: Recipe, rows: RowStats, context: int, held_out: int, acting: EpisodeLimits | None
) -> dict[str, Any]:
    context = max(2, acting.max_episode_tokens(max(rows.prompts), context)) if acting else context
    algorithm, prompts = recipe.algorithm, [min(length, context - 1) for length in rows.prompts]
    typical, updates = round(fmean(prompts)), algorithm.updates_per_step * algorithm.passes

    def draws(settings: SamplingParams, groups: int, group_size: int) -> Draws:
        new = min(settings.max_new_tokens, context - min(prompts))
        one = Draws(max(prompts), typical, new, groups, group_size, bool(settings.top_k or settings.top_p < 1))
        return replace(one, new=context - one.prompt, turns=acting.max_turns, turn_tokens=new) if acting else one

    sample = draws(sampling_params(recipe.sampling), algorithm.rows_per_step, algorithm.group_size)
    at_a_time = min(held_out, max(1, EVAL_EPISODES_PER_CHUNK // recipe.eval.samples))
    evaluate = draws(sampling_params(recipe.sampling, recipe.eval.sampling), at_a_time, recipe.eval.samples)
    return {
        "prompt": min(max(prompts), context - sample.new),
        "completion": sample.new,
        "typical_prompt": min(typical, context - sample.new),
        "typical_completion": sample.new,
        "groups": math.ceil(algorithm.rows_per_step / algorithm.updates_per_step),
        "group_size": algorithm.group_size,
        "updates": updates,
        "scorings": (algorithm.needs_reference + bool(updates > 1 or algorithm.kl_in_reward)) / algorithm.passes,
        "sample": sample,
        "evaluate": evaluate if held_out else None,
    }


def _of_rows(recipe: Recipe, rows: RowStats, context: int) -> dict[str, Any]:
    """A pair is a group of two. A row for SFT is a group of one, whose prompt is what all rows begin with."""
    is_pair = recipe.algorithm.spec.rows == RowFormat.PAIRS
    moved = 0 if is_pair else min(rows.common, min(rows.completions) - 1)
    prompts, rests = [n + moved for n in rows.prompts], [min(n, context) - moved for n in rows.completions]
    completion = max(2, *rests)
    prompt = max(0, min(max(prompts), context - completion))
    return {
        "prompt": prompt,
        "completion": completion,
        "typical_prompt": min(prompt, round(fmean(prompts))),
        "typical_completion": max(1, math.ceil(fmean(rests))),
        "groups": recipe.algorithm.rows_per_step,
        "group_size": 1 + is_pair,
        "updates": 1,
        "scorings": is_pair,
        "sample": None,
        "evaluate": None,
        "fewest": 1 + is_pair,
    }


def _image_fields(rows: RowStats, longest: int, acting: EpisodeLimits | None) -> dict[str, int]:
    """An environment may answer each turn with the largest picture that the episode has room for."""
    shown = rows.largest_image_tokens if acting else 0
    tokens = min(max(rows.image_tokens, shown), longest - 2)
    most = rows.max_images + (acting.max_turns if acting and shown else 0)
    return {"max_images": min(most, (longest - 2) // tokens), "image_tokens": tokens} if most and tokens > 0 else {}


def parts_of(total: int) -> set[int]:
    """Sizes that split a total into equal parts: all of it, a half, a third, a quarter, a sixth, and on to 1."""
    divisors = (base << shift for shift in range(total.bit_length() + 1) for base in (1, 3))
    return {math.ceil(total / divisor) for divisor in divisors}
