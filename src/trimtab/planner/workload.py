"""The shape of a run's work: how long its sequences are, and how many of them are processed together."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Self

from trimtab.core.records import NO_LIMIT, SamplingParams
from trimtab.core.settings import ParallelDims
from trimtab.job.defaults import evaluation_interval
from trimtab.job.job import Job, RowStats
from trimtab.planner.trace.queries import MicroBatch
from trimtab.recipe.algorithm import AlgorithmConfig
from trimtab.recipe.algorithm_specs import RowFormat
from trimtab.recipe.schema import sampling_params
from trimtab.rollout.limits import EVAL_EPISODES_PER_CHUNK
from trimtab.sampler.cache_shape import CacheShape


@dataclass(frozen=True)
class SamplingCall:
    """One call to the sampler, which completes `groups` prompts `group_size` times each."""

    prompt: int
    typical_prompt: int
    new_tokens: int
    """The most tokens that follow a prompt. With an environment, that includes tool output."""
    groups: int
    group_size: int
    sorts_logits: bool
    """Whether top-p or top-k is on."""
    max_turns: int = 0
    """Zero if there is no environment."""
    turn_tokens: int = 0

    @property
    def sequences(self) -> int:
        return self.groups * self.group_size

    @property
    def longest(self) -> int:
        return self.prompt + self.new_tokens

    @property
    def sampled_tokens(self) -> int:
        """The most of `new_tokens` that the policy itself generates."""
        return min(self.new_tokens, self.max_turns * self.turn_tokens or self.new_tokens)

    @property
    def cache_shape(self) -> CacheShape:
        return CacheShape(self.groups, max(1, self.prompt - 1), self.sequences, self.new_tokens, self.group_size)

    def per_sampler(self, samplers: int) -> Self:
        """Return the busiest sampler's part. A group is never divided between samplers."""
        return replace(self, groups=-(-self.groups // samplers))


@dataclass(frozen=True, kw_only=True)
class Workload:
    """The work of one run. Memory is planned for the longest lengths, and time for the typical ones."""

    prompt: int
    completion: int
    typical_prompt: int
    typical_completion: int
    shared_prefix: int = 0
    """The part of the prompt that all groups share."""
    groups: int
    """The number of groups in one update."""
    group_size: int
    min_samples: int = 1
    """The fewest samples in a micro-batch. DPO needs both of a pair."""
    updates_per_step: int = 1
    scoring_passes: float
    """The forward passes without a gradient, per pass with one."""
    steps: int = 0
    sample: SamplingCall | None = None
    evaluate: SamplingCall | None = None
    computes_loss: bool = False
    """Whether evaluation runs the learner's forward pass."""
    evaluated: int = 0
    """The episodes or rows in all of the run's evaluations together."""
    max_images: int = 0
    """The most images in one sequence."""
    image_tokens: int = 0

    @property
    def longest(self) -> int:
        return self.prompt + self.completion

    def per_rank(self, dims: ParallelDims) -> Self:
        """Return the part of the busiest data-parallel rank and sampler. Ranks that outnumber groups divide them."""
        ranks_per_group = max(1, dims.data_parallel_size // self.groups)
        return replace(
            self,
            groups=-(-self.groups // dims.data_parallel_size),
            group_size=max(self.min_samples, -(-self.group_size // ranks_per_group)),
            sample=self.sample and self.sample.per_sampler(dims.samplers),
            evaluate=self.evaluate and self.evaluate.per_sampler(dims.samplers),
        )

    def sampling_calls(self) -> dict[str, SamplingCall]:
        """Return the calls to the sampler by the name of their phase."""
        return {name: call for name, call in {"sample": self.sample, "evaluate": self.evaluate}.items() if call}

    def tokens(self, samples: int, *, packed: bool) -> int:
        """Return the tokens in a number of samples, taken group by group. `packed` samples share their prefixes."""
        if not packed:
            return samples * self.longest
        prompts = math.ceil(samples / self.group_size)
        return self.shared_prefix + prompts * (self.prompt - self.shared_prefix) + samples * self.completion

    def may_accumulate(self, max_tokens: int, *, packed: bool) -> bool:
        """Whether an update may take several micro-batches. An episode or an SFT row can become several samples."""
        return self.sample is None or self.sample.max_turns > 1 or self._update_tokens(packed=packed) > max_tokens

    def worst_micro_batch(self, max_tokens: int, *, packed: bool) -> MicroBatch:
        """Return the micro-batch of at most `max_tokens` that takes the most memory."""
        max_tokens = max(max_tokens, self.tokens(self.min_samples, packed=packed))
        if not packed:
            samples = min(self.groups * self.group_size, max_tokens // self.longest)
            return MicroBatch(self.prompt, ((self.completion,),) * samples)
        left = min(max_tokens, self._update_tokens(packed=True)) - self.shared_prefix
        own_prompt = self.prompt - self.shared_prefix
        groups: list[tuple[int, ...]] = []
        while left > own_prompt + 1:
            tokens = min(left - own_prompt, self.group_size * self.completion)
            whole, rest = divmod(tokens, self.completion)
            lengths = [self.completion] * whole + ([rest] if rest > 1 else [])
            # Completions that end early leave room for more, and attention copies the prompt's keys for each.
            short = min(len(lengths), self.group_size - len(lengths))
            groups.append((*lengths, *[2] * short))
            left -= own_prompt + tokens
        images = (self.image_tokens,) * self.max_images
        return MicroBatch(self.prompt, tuple(groups) or ((self.completion,),), self.shared_prefix, images)

    def _update_tokens(self, *, packed: bool) -> int:
        """Return the most tokens in an update. The shared prefix was measured on only some rows, so it is ignored."""
        return replace(self, shared_prefix=0).tokens(self.groups * self.group_size, packed=packed)


def workload_for(job: Job, context: int | None) -> Workload:
    """Return the whole workload of a job whose model has this context length."""
    recipe, rows = job.recipe, job.row_stats
    held_out = min(rows.held_out, recipe.eval.limit or rows.held_out)
    if recipe.algorithm.uses_rollouts:
        work = _rollout_workload(job, context or NO_LIMIT, held_out)
    else:
        work = _supervised_workload(recipe.algorithm, rows, context or NO_LIMIT)
        if recipe.scores_answers:
            work = replace(work, evaluate=_evaluation_call(job, rows.scored_prompts, context or NO_LIMIT, held_out))
    if not job.trains:
        work = replace(work, sample=None, computes_loss=work.computes_loss or "teacher" in job.other_models)
    evaluations = 1 + math.ceil(job.steps / (evaluation_interval(recipe) or job.steps))
    evaluated = evaluations * held_out * recipe.eval.samples
    shared_prefix = min(rows.shared_prefix, work.typical_prompt)
    work = replace(work, steps=job.steps, evaluated=evaluated, shared_prefix=shared_prefix)

    images, image_tokens = rows.max_images, rows.image_tokens
    if job.episode_limits and rows.largest_image_tokens:  # Each turn may bring the largest image that still fits.
        images += job.episode_limits.max_turns
        image_tokens = max(image_tokens, rows.largest_image_tokens)
    image_tokens = min(image_tokens, work.longest - 2)
    if not images or image_tokens <= 0:
        return work
    return replace(work, max_images=min(images, (work.longest - 2) // image_tokens), image_tokens=image_tokens)


def _rollout_workload(job: Job, context: int, held_out: int) -> Workload:
    recipe, algorithm, limits = job.recipe, job.recipe.algorithm, job.episode_limits
    if limits:
        context = max(2, limits.max_episode_tokens(max(job.row_stats.prompts), context))
    prompts, params = job.row_stats.prompts, sampling_params(recipe.sampling)
    sample = _sampling_call(job, prompts, context, params, algorithm.rows_per_step, algorithm.group_size)
    updates = algorithm.updates_per_step * algorithm.passes
    needs_old_logprobs = updates > 1 or bool(algorithm.kl_in_reward)
    return Workload(
        prompt=min(sample.prompt, context - sample.new_tokens),
        completion=sample.new_tokens,
        typical_prompt=min(sample.typical_prompt, context - sample.new_tokens),
        typical_completion=sample.new_tokens,
        groups=math.ceil(algorithm.rows_per_step / algorithm.updates_per_step),
        group_size=algorithm.group_size,
        updates_per_step=updates,
        scoring_passes=(algorithm.needs_reference + needs_old_logprobs) / algorithm.passes,
        sample=sample,
        evaluate=_evaluation_call(job, prompts, context, held_out) if held_out else None,
    )


def _evaluation_call(job: Job, prompts: Sequence[int], context: int, held_out: int) -> SamplingCall:
    settings = job.recipe.eval
    rows = min(held_out, max(1, EVAL_EPISODES_PER_CHUNK // settings.samples))
    params = sampling_params(job.recipe.sampling, settings.sampling)
    return _sampling_call(job, prompts, context, params, rows, settings.samples)


def _sampling_call(
    job: Job, prompts: Sequence[int], context: int, params: SamplingParams, groups: int, group_size: int
) -> SamplingCall:
    prompts = [min(length, context - 1) for length in prompts]
    new_tokens = min(params.max_new_tokens, context - min(prompts))
    sorts_logits = bool(params.top_k or params.top_p < 1)
    call = SamplingCall(max(prompts), round(fmean(prompts)), new_tokens, groups, group_size, sorts_logits)
    if limits := job.episode_limits:
        return replace(call, new_tokens=context - call.prompt, max_turns=limits.max_turns, turn_tokens=new_tokens)
    return call


def _supervised_workload(algorithm: AlgorithmConfig, rows: RowStats, context: int) -> Workload:
    """A DPO pair is a group of two. An SFT row is a group of one, whose prompt is the prefix that all rows share."""
    is_pair = algorithm.spec.rows == RowFormat.PAIRS
    prefix = 0 if is_pair else min(rows.shared_prefix, min(rows.completions) - 1)
    prompts = [length + prefix for length in rows.prompts]
    completions = [min(length, context) - prefix for length in rows.completions]
    completion = max(2, *completions)
    prompt = max(0, min(max(prompts), context - completion))
    return Workload(
        prompt=prompt,
        completion=completion,
        typical_prompt=min(prompt, round(fmean(prompts))),
        typical_completion=max(1, math.ceil(fmean(completions))),
        groups=algorithm.rows_per_step,
        group_size=2 if is_pair else 1,
        min_samples=2 if is_pair else 1,
        scoring_passes=1 if is_pair else 0,
        computes_loss=rows.held_out > 0,
    )


def even_splits(total: int) -> set[int]:
    """Return the size of each part when a total is split 1, 2, 3, 4, 6, 8, 12 and more ways, down to parts of 1."""
    ways = (base << shift for shift in range(total.bit_length() + 1) for base in (1, 3))
    return {math.ceil(total / parts) for parts in ways}
