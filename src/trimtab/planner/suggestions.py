"""When nothing fits: the smallest changes to the recipe that would, each checked by planning it."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import accumulate, chain, islice
from operator import add, or_
from statistics import median, quantiles
from typing import Any

from trimtab.core.errors import InputError
from trimtab.core.plan import MoreGpus, Suggestion
from trimtab.core.settings import PARALLEL_KEYS
from trimtab.job.defaults import resolve_lora_config
from trimtab.job.job import Job
from trimtab.planner.batch_search import BatchSearch
from trimtab.planner.layout_search import Spreading
from trimtab.planner.prediction import Predictor
from trimtab.planner.scaling import COUNTS, on_gpus
from trimtab.recipe.algorithm_specs import RowFormat
from trimtab.recipe.fields import replace_key

Changes = dict[str, Any]
_FEWEST_TOKENS = 16
_PINS = ("micro_batch_tokens", "checkpointing", "offload", "parallel_episodes", "cache_tokens", "sampling_copy")
_QLORA = {"tuning.method": "qlora"}
_VLLM = {"sampling.engine": "vllm"}
_MARGIN = 1.04


def remedies(job: Job, least: int, *, rough: bool) -> list[Suggestion]:
    """`least` is the peak of the tightest plan."""

    def need(changes: Changes) -> int | None:
        return _need(job, changes, rough=rough)

    singles = list(_simple_changes(job))
    found = [changes for changes in singles if need(changes)]
    found = [c for c in found if not (c == _QLORA and {"tuning.method": "lora"} in found)]
    found += filter(None, [_shorter(job, {}, need)])
    # vLLM cannot sample from 4 bits, so a line has one of the two at most.
    chains = [list(accumulate((c for c in singles if c != other), or_)) for other in (_QLORA, _VLLM)]
    if not found:
        found += islice(filter(need, chain(*chains)), 1)
    if not found:
        found += islice(filter(None, (_shorter(job, each[-1], need) for each in chains if each)), 1)
    listed = [Suggestion(overrides=_as_overrides(each, job), peak_bytes=size) for each in found if (size := need(each))]
    enough = -(-int(least * _MARGIN) // 2**26) * 64
    if job.budget.capacity < least and enough * 2**20 <= (job.budget.free or 0):
        listed.insert(0, {"overrides": [f"resources.memory_limit={enough}MiB"], "peak_bytes": least})
    return listed


def more_gpus(job: Job, suggestions: list[Suggestion], *, rough: bool) -> MoreGpus | None:
    """The first power of two beyond the GPUs in use that would do, with vLLM only if none does without.

    None if a suggestion makes room on these without changing what is learned.
    """
    target, pinned = job.budget, job.recipe.resources
    if target.kind not in ("cuda", "xpu") or any(all(map(_keeps_the_job, each["overrides"])) for each in suggestions):
        return None
    counts = [count for count in COUNTS if count > (target.count if target.may_spread else 1)]
    unpinned = {f"resources.{key}": None for key in (*PARALLEL_KEYS, "devices") if getattr(pinned, key) is not None}
    for changes in [{}, *[_VLLM] * _might_use_vllm(job)] if counts else ():
        if _need(on_gpus(job, counts[-1]), changes, rough=rough, sketched=True):
            for count in counts:
                if size := _need(on_gpus(job, count), changes, rough=rough):
                    return {"gpus": count, "overrides": _as_overrides(unpinned | changes, job), "peak_bytes": size}
    return None


def _keeps_the_job(override: str) -> bool:
    return override.startswith(("resources.", "sampling.engine"))


def _need(job: Job, changes: Changes, *, rough: bool, sketched: bool = False) -> int | None:
    """The peak of the tightest plan, if it fits."""
    try:
        changed = _changed(job, changes)
        changed.check_sampler()
        predictor = Spreading(Predictor.of(changed, rough=rough)).tightest()
    except InputError:
        return None
    if changed.recipe.resources.sampling_copy and not predictor.can_copy:
        return None
    if changed.recipe.tuning.method == "qlora" and predictor.stats.stored_quantized:
        return None
    tightest, capacity = BatchSearch(predictor).tightest(), predictor.target.capacity
    for each in [predictor.sketched(), predictor][: 2 - sketched]:
        if (size := each.peak_bytes(tightest)) > capacity:
            return None
    return size if not each.footprint.host_lacks(tightest) or each.fits(BatchSearch(each).best()) else None


def _might_use_vllm(job: Job) -> bool:
    """It helps by splitting the sampler's weights over GPUs."""
    return job.recipe.algorithm.uses_rollouts and not job.recipe.uses_vllm and job.budget.backend == "cuda"


def _simple_changes(job: Job) -> Iterator[Changes]:
    """Those that change the result least come first."""
    recipe, prompts = job.recipe, job.row_stats.prompts
    for names in (_PINS, PARALLEL_KEYS):
        if pins := {f"resources.{name}": None for name in names if getattr(recipe.resources, name) is not None}:
            yield pins
    if _might_use_vllm(job) and job.budget.count > 1:
        yield _VLLM
    if (
        recipe.algorithm.spec.rows != RowFormat.EXAMPLES
        and len(prompts) > 1
        and (most := int(quantiles(prompts, n=20, method="inclusive")[-1])) < 0.8 * max(prompts)
    ):
        yield {"data.max_prompt_tokens": most}
    if recipe.tuning.dtype == "float32":
        yield {"tuning.dtype": "bfloat16"}
    if recipe.tuning.method == "full":
        yield {"tuning.method": "lora"}
    if recipe.tuning.method != "qlora":
        yield _QLORA


def _shorter(job: Job, others: Changes, need: Callable[[Changes], int | None]) -> Changes | None:
    """The longest completions or rows that fit, by halves."""
    recipe = job.recipe
    limits = {"data.max_tokens": max(job.row_stats.prompts) + max(job.row_stats.completions, default=0)}
    if recipe.algorithm.uses_rollouts:
        limits = {"sampling.max_new_tokens": recipe.sampling.max_new_tokens}
        limits["eval.sampling.max_new_tokens"] = recipe.eval.sampling.max_new_tokens or 0
    if job.episode_limits:
        limits = {"env.max_tokens": job.episode_limits.max_episode_tokens(max(job.row_stats.prompts), None)}
    present = max(limits.values())

    def with_length(length: int) -> Changes:
        return {**others, **{key: length for key, old in limits.items() if old > length}}

    rows, fewest = job.row_stats, _FEWEST_TOKENS
    if not recipe.algorithm.uses_rollouts and not rows.can_split:  # Most of the rows must be left.
        fewest = max(fewest, int(median(map(add, rows.prompts, rows.completions))))
    if job.episode_limits:
        fewest += max(rows.prompts) + recipe.sampling.max_new_tokens
    halves = (max(fewest, present >> shift) for shift in range(1, present.bit_length()))
    lengths = [length for length in dict.fromkeys(halves) if length < present]
    if not lengths or not need(with_length(lengths[-1])):
        return None
    return with_length(lengths[bisect_left(lengths, True, key=lambda length: bool(need(with_length(length))))])


def _changed(job: Job, changes: Changes) -> Job:
    recipe, acting = job.recipe, job.episode_limits
    if acting and "env.max_tokens" in changes:
        acting = replace(acting, max_tokens=changes["env.max_tokens"])
    for key, value in changes.items():
        recipe = recipe if key.startswith("env.") else replace_key(recipe, key, value)
    job.budget.settle_dtype(recipe.tuning.dtype)
    recipe = replace_key(recipe, "tuning", resolve_lora_config(recipe.tuning, job.files))
    limit = recipe.data.max_prompt_tokens or max(job.row_stats.prompts)
    rows = replace(job.row_stats, prompts=[min(length, limit) for length in job.row_stats.prompts])
    if whole := recipe.data.max_tokens:
        prompts, rests = ([min(length, whole) for length in part] for part in (rows.prompts, rows.completions))
        rows = replace(rows, prompts=prompts, completions=rests)
    return replace(job, recipe=recipe, row_stats=rows, episode_limits=acting)


def _as_overrides(changes: Changes, job: Job) -> list[str]:
    if job.recipe.data.overlong == "error" and any(key.startswith("data.max_") for key in changes):
        changes = {**changes, "data.overlong": None}
    return [f"{key}={'null' if value is None else value}" for key, value in changes.items()]
