"""Finds what would make a run fit: small changes to the recipe, or more GPUs. Each is verified by planning it."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from functools import partial
from itertools import accumulate, chain, islice
from operator import add, or_
from statistics import median, quantiles
from typing import Any

from trimtab.core.errors import InputError
from trimtab.core.plan import MoreGpus, ScalingPoint, Suggestion
from trimtab.core.settings import BATCH_KEYS, PARALLEL_KEYS
from trimtab.job.defaults import resolve_lora_config
from trimtab.job.job import Job
from trimtab.planner.batch_search import BatchSearch
from trimtab.planner.layout_search import LayoutSearch
from trimtab.planner.prediction import Predictor
from trimtab.recipe.algorithm_specs import RowFormat
from trimtab.recipe.fields import replace_key

_Changes = dict[str, Any]
"""New values by dotted recipe key."""
_LORA, _QLORA = {"tuning.method": "lora"}, {"tuning.method": "qlora"}
_VLLM = {"sampling.engine": "vllm"}
_GPU_COUNTS = tuple(2**power for power in range(11))
_MIN_TOKENS = 16
_LIMIT_MARGIN = 1.04


def suggest_changes(job: Job, tightest_bytes: int, *, rough: bool) -> tuple[list[Suggestion], MoreGpus | None]:
    """Return the overrides with which a job would fit, and a number of GPUs that would do.

    More GPUs are suggested only if every other suggestion changes what the model learns.
    """
    peak_with = partial(_peak_if_it_fits, job, rough=rough)
    singles = list(_single_changes(job))
    fitting = [changes for changes in singles if peak_with(changes)]
    if _LORA in fitting and _QLORA in fitting:
        fitting.remove(_QLORA)
    if shorter := _shorten(job, {}, peak_with):
        fitting.append(shorter)
    # Otherwise, combine more and more changes. vLLM cannot split 4-bit weights, so one of the two is left out.
    combined = [list(accumulate((c for c in singles if c != left_out), or_)) for left_out in (_QLORA, _VLLM)]
    if not fitting:
        fitting += islice(filter(peak_with, chain(*combined)), 1)
    if not fitting:
        fitting += islice(filter(None, (_shorten(job, series[-1], peak_with) for series in combined if series)), 1)

    options = [(changes, peak) for changes in fitting if (peak := peak_with(changes))]
    limit_mib = -(-int(tightest_bytes * _LIMIT_MARGIN) // 2**26) * 64
    if job.budget.capacity < tightest_bytes and limit_mib * 2**20 <= (job.budget.free or 0):
        options.insert(0, ({"resources.memory_limit": f"{limit_mib}MiB"}, tightest_bytes))
    suggestions = [Suggestion(overrides=_as_overrides(changes, job), peak_bytes=peak) for changes, peak in options]
    if any(all(key.startswith("resources.") or key in _VLLM for key in changes) for changes, _ in options):
        return suggestions, None
    return suggestions, _more_gpus(job, rough=rough)


def memory_by_gpu_count(predictor: Predictor) -> list[ScalingPoint]:
    """Return the least memory per GPU on 1 to 1,024 GPUs. Offloading is off, as it only moves the need to the host."""
    unpinned = dict.fromkeys(("micro_batch_tokens", "checkpointing", "parallel_episodes", "cache_tokens"))
    points: list[ScalingPoint] = []
    for count in sorted({*_GPU_COUNTS, predictor.job.budget.count}):
        job = _on_gpus(predictor.job, count, **unpinned, offload=False)
        tightest = LayoutSearch(Predictor(job, predictor.models, predictor.total_work)).tightest(count)
        peak = tightest.peak_bytes(BatchSearch(tightest).tightest())
        if points and points[-1]["peak_bytes"] < peak:  # It is better to leave some GPUs idle.
            points.append(points[-1] | {"gpus": count})
        else:
            points.append(ScalingPoint(peak_bytes=peak, layout=asdict(tightest.dims), gpus=count))
    return points


def _more_gpus(job: Job, *, rough: bool) -> MoreGpus | None:
    """Return the smallest larger power of two of GPUs that would do, with vLLM only if no number does without."""
    counts = [count for count in _GPU_COUNTS if count > job.budget.usable_count]
    if job.budget.kind not in ("cuda", "xpu") or not counts:
        return None
    for changes in [{}, _VLLM] if could_use_vllm(job) else [{}]:
        if _peak_if_it_fits(_on_gpus(job, counts[-1]), changes, rough=rough, trace=False):
            for count in counts:
                if peak := _peak_if_it_fits(_on_gpus(job, count), changes, rough=rough):
                    overrides = _as_overrides(_unpin(job, (*PARALLEL_KEYS, "devices")) | changes, job)
                    return {"gpus": count, "overrides": overrides, "peak_bytes": peak}
    return None


def _on_gpus(job: Job, count: int, **pins: Any) -> Job:
    """Return the job on `count` GPUs of the same kind, with its layout left to the planner."""
    resources = job.recipe.resources.model_copy(update=dict.fromkeys(PARALLEL_KEYS) | pins)
    return replace(job, recipe=replace_key(job.recipe, "resources", resources), budget=job.budget.scaled_to(count))


def _peak_if_it_fits(job: Job, changes: _Changes, *, rough: bool, trace: bool = True) -> int | None:
    """Return the peak of the changed job's tightest plan, or None if it does not fit or cannot run."""
    try:
        job = _apply(job, changes)
        job.check_sampler()
        predictor = LayoutSearch(Predictor.of(job, rough=rough)).tightest()
    except InputError:
        return None
    if job.recipe.resources.sampling_copy and not predictor.can_use_sampling_copy:
        return None
    if job.recipe.tuning.method == "qlora" and predictor.stats.stored_quantized:
        return None
    tightest, optimistic = BatchSearch(predictor).tightest(), predictor.optimistic()
    if not trace:
        predictor = optimistic
    capacity = predictor.budget.capacity
    if optimistic.peak_bytes(tightest) > capacity or (peak := predictor.peak_bytes(tightest)) > capacity:
        return None
    # The tightest plan offloads everything. If the host lacks the memory for that, another plan may still fit.
    if predictor.memory.host_shortfall(tightest) and not predictor.fits(BatchSearch(predictor).best()):
        return None
    return peak


def could_use_vllm(job: Job) -> bool:
    """vLLM can help, because it splits the sampler's weights over GPUs."""
    return job.recipe.generates and not job.recipe.uses_vllm and job.budget.backend == "cuda"


def _unpin(job: Job, keys: tuple[str, ...]) -> _Changes:
    return {f"resources.{key}": None for key in keys if getattr(job.recipe.resources, key) is not None}


def _single_changes(job: Job) -> Iterator[_Changes]:
    """Yield the changes that save memory, first those that affect the result least."""
    recipe, prompts = job.recipe, job.row_stats.prompts
    yield from filter(None, [_unpin(job, BATCH_KEYS), _unpin(job, PARALLEL_KEYS)])
    if could_use_vllm(job) and job.budget.count > 1:
        yield _VLLM
    if recipe.algorithm.spec.rows != RowFormat.EXAMPLES and len(prompts) > 1:
        percentile_95 = int(quantiles(prompts, n=20, method="inclusive")[-1])
        if percentile_95 < 0.8 * max(prompts):
            yield {"data.max_prompt_tokens": percentile_95}
    if recipe.tuning.dtype == "float32":
        yield {"tuning.dtype": "bfloat16"}
    if recipe.tuning.method == "full":
        yield _LORA
    if recipe.tuning.method != "qlora":
        yield _QLORA


def _shorten(job: Job, others: _Changes, peak_with: Callable[[_Changes], int | None]) -> _Changes | None:
    """Return `others` with the limit on episodes, completions or rows halved as often as it takes to fit."""
    recipe, rows, shortest = job.recipe, job.row_stats, _MIN_TOKENS
    if job.episode_limits:
        limits = {"env.max_tokens": job.episode_limits.max_episode_tokens(max(rows.prompts), None)}
        shortest += max(rows.prompts) + recipe.sampling.max_new_tokens
    elif recipe.algorithm.uses_rollouts:
        limits = {"sampling.max_new_tokens": recipe.sampling.max_new_tokens}
        limits["eval.sampling.max_new_tokens"] = recipe.eval.sampling.max_new_tokens or 0
    else:
        limits = {"data.max_tokens": max(rows.prompts) + max(rows.completions, default=0)}
        if not rows.can_split:  # Longer rows are dropped, and at least half should remain.
            shortest = max(shortest, int(median(map(add, rows.prompts, rows.completions))))

    def with_length(length: int) -> _Changes:
        return others | {key: length for key, limit in limits.items() if limit > length}

    current = max(limits.values())
    halves = (max(shortest, current >> shift) for shift in range(1, current.bit_length()))
    options = [with_length(length) for length in dict.fromkeys(halves) if length < current]
    if not options or not peak_with(options[-1]):
        return None
    return options[bisect_left(options, True, key=lambda changes: bool(peak_with(changes)))]


def _apply(job: Job, changes: _Changes) -> Job:
    """Return the job with a changed recipe, and with its rows cut to the new limits instead of being read again."""
    recipe, limits = job.recipe, job.episode_limits
    for key, value in changes.items():
        if limits and key == "env.max_tokens":  # The recipe may have no `env` section to set it in.
            limits = replace(limits, max_tokens=value)
        else:
            recipe = replace_key(recipe, key, value)
    job.budget.choose_dtype(recipe.tuning.dtype)  # It raises if the device lacks the dtype.
    recipe = replace_key(recipe, "tuning", resolve_lora_config(recipe.tuning, job.files))
    data, rows = recipe.data, job.row_stats
    prompts = [min(length, data.max_prompt_tokens or length, data.max_tokens or length) for length in rows.prompts]
    completions = [min(length, data.max_tokens or length) for length in rows.completions]
    rows = replace(rows, prompts=prompts, completions=completions)
    return replace(job, recipe=recipe, row_stats=rows, episode_limits=limits)


def _as_overrides(changes: _Changes, job: Job) -> list[str]:
    if job.recipe.data.overlong == "error" and any(key.startswith("data.max_") for key in changes):
        changes = changes | {"data.overlong": None}
    return [f"{key}={'null' if value is None else value}" for key, value in changes.items()]
