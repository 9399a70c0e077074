"""When nothing fits: the smallest changes to the recipe that would, each checked by planning it."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from operator import add
from statistics import median, quantiles
from typing import Any

from trimtab.core.errors import InputError
from trimtab.models.settling import settle_tuning
from trimtab.planner.prediction import Predictor, peak
from trimtab.planner.problem import Problem
from trimtab.planner.search import Search

Changes = Mapping[str, Any]
_FEWEST_TOKENS = 16
_PINS = ("micro_batch_tokens", "checkpointing", "offload", "parallel_episodes", "cache_tokens", "sampling_copy")
_QLORA = {"tuning.method": "qlora"}
_MARGIN = 1.04


def remedies(problem: Problem, least: int, *, rough: bool) -> list[dict[str, Any]]:
    """`least` is the peak of the tightest plan."""

    def need(changes: Changes) -> int | None:
        """The peak of the tightest plan, if it fits."""
        try:
            changed = _changed(problem, changes)
            predictor = Predictor(changed, rough=rough)
        except InputError:
            return None
        if predictor.floor(("optimizer",)) > problem.target.capacity:
            return None
        if changed.recipe.resources.sampling_copy and not predictor.can_copy:
            return None
        if changed.recipe.tuning.method == "qlora" and predictor.facts.stored_quantized:
            return None
        search, capacity = Search(predictor, changed.recipe.resources), problem.target.capacity
        size = peak(predictor.phases(tightest := search.tightest()))
        if size > capacity or (predictor.host_lacks(tightest) and predictor.host_lacks(search.best(capacity))):
            return None
        return size

    singles = list(_simple_changes(problem))
    found = [changes for changes in singles if need(changes)]
    found = [c for c in found if not (c == _QLORA and {"tuning.method": "lora"} in found)]
    found += filter(None, [_shorter(problem, {}, need)])
    together: dict[str, Any] = {}
    for changes in singles:
        together |= changes
        if not found and need(together):
            found.append(dict(together))
    if not found and together:
        found += filter(None, [_shorter(problem, together, need)])
    listed = [{"overrides": _as_overrides(changes, problem), "peak_bytes": need(changes)} for changes in found]
    enough = -(-int(least * _MARGIN) // 2**26) * 64
    if problem.target.capacity < least and enough * 2**20 <= (problem.target.free or 0):
        listed.insert(0, {"overrides": [f"resources.memory_limit={enough}MiB"], "peak_bytes": least})
    return listed


def _simple_changes(problem: Problem) -> Iterator[Changes]:
    """Those that change the result least come first."""
    recipe, prompts = problem.recipe, problem.rows.prompts
    if pins := {f"resources.{name}": None for name in _PINS if getattr(recipe.resources, name) is not None}:
        yield pins
    if (
        recipe.algorithm.kind != "sft"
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


def _shorter(problem: Problem, others: Changes, need: Callable[[Changes], int | None]) -> Changes | None:
    """The longest completions or rows that fit, by halves."""
    recipe = problem.recipe
    limits = {"data.max_tokens": max(problem.rows.prompts) + max(problem.rows.completions, default=0)}
    if recipe.algorithm.samples:
        limits = {"sampling.max_new_tokens": recipe.sampling.max_new_tokens}
        limits["eval.sampling.max_new_tokens"] = recipe.eval.sampling.max_new_tokens or 0
    present = max(limits.values())

    def with_length(length: int) -> Changes:
        return {**others, **{key: length for key, old in limits.items() if old > length}}

    rows, fewest = problem.rows, _FEWEST_TOKENS
    if not recipe.algorithm.samples and not rows.can_split:  # Most of the rows must be left.
        fewest = max(fewest, int(median(map(add, rows.prompts, rows.completions))))
    halves = (max(fewest, present >> shift) for shift in range(1, present.bit_length()))
    lengths = [length for length in dict.fromkeys(halves) if length < present]
    if not lengths or not need(with_length(lengths[-1])):
        return None
    return with_length(lengths[bisect_left(lengths, True, key=lambda length: bool(need(with_length(length))))])


def _changed(problem: Problem, changes: Changes) -> Problem:
    recipe = problem.recipe
    for key, value in changes.items():
        recipe = _with(recipe, key.split("."), value)
    problem.target.settle_dtype(recipe.tuning.dtype)
    recipe = _with(recipe, ["tuning"], settle_tuning(recipe.tuning, problem.files))
    limit = recipe.data.max_prompt_tokens or max(problem.rows.prompts)
    rows = replace(problem.rows, prompts=[min(length, limit) for length in problem.rows.prompts])
    if whole := recipe.data.max_tokens:
        prompts, rests = ([min(length, whole) for length in part] for part in (rows.prompts, rows.completions))
        rows = replace(rows, prompts=prompts, completions=rests)
    return replace(problem, recipe=recipe, rows=rows)


def _with(section: Any, names: list[str], value: Any) -> Any:
    name, *rest = names
    return section.model_copy(update={name: _with(getattr(section, name), rest, value) if rest else value})


def _as_overrides(changes: Changes, problem: Problem) -> list[str]:
    if problem.recipe.data.overlong == "error" and any(key.startswith("data.max_") for key in changes):
        changes = {**changes, "data.overlong": None}
    return [f"{key}={'null' if value is None else value}" for key, value in changes.items()]
