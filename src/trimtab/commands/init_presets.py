"""Sizes a preset for a model, its rows and a machine: in a new recipe for `trimtab init`, or in one that exists."""

import json
import logging
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

from trimtab.core.errors import DoesNotFitError, InputError
from trimtab.core.plan import Plan
from trimtab.core.text import format_bytes, plural
from trimtab.envs.factory import EnvFactory
from trimtab.job.device_budget import DeviceBudget
from trimtab.job.inputs import environments_for, scan_rows, scorer_for, with_algorithm_functions
from trimtab.job.job import Job, RowStats
from trimtab.job.row_stats import BYTES_PER_TOKEN, row_stats_to_plan
from trimtab.models.files import ModelFiles, locate_model
from trimtab.planner.explain import describe_shortfall, describe_ways_to_fit
from trimtab.planner.plan import make_plan
from trimtab.planner.presets import PRESETS, FittedPreset, RunSize, fit_preset
from trimtab.preprocess.scan import RowScan
from trimtab.recipe.algorithm_specs import RowFormat
from trimtab.recipe.schema import Recipe
from trimtab.recipe.stored import secrets_of
from trimtab.recipe.yaml_io import apply_override
from trimtab.runs.log import run_log_for
from trimtab.sampler.cache_shape import next_power_of_two
from trimtab.training.resolve import budget_on, job_from_row_stats, model_location

MAX_PIXELS, _MAX_IMAGE_TOKENS = 896**2, 1032
"""The lowest `chat.max_pixels` that every model family supports, and the most tokens that an image then takes."""
_ANSWERS_TO_MEASURE = 2000


@dataclass(frozen=True)
class PresetOffer:
    """A preset that has been sized for a machine. It may not fit there."""

    name: str
    fitted: FittedPreset


class PresetSizer:
    """Sizes the presets for one recipe. `recipe_of_size` returns that recipe at any size, and `scans` are its rows."""

    def __init__(
        self,
        recipe_of_size: Callable[[RunSize], Recipe],
        files: ModelFiles,
        scans: Sequence[RowScan],
        environments: EnvFactory,
    ) -> None:
        self._recipe_of_size, self._files, self._scans, self._environments = recipe_of_size, files, scans, environments
        self._row_stats_by_limit: dict[int | None, RowStats] = {}

    def offer(self, name: str, budget: DeviceBudget) -> PresetOffer:
        def job_of_size(size: RunSize) -> Job:
            recipe = with_algorithm_functions(self._recipe_of_size(size))
            return job_from_row_stats(recipe, self._files, self._row_stats(recipe), budget, self._environments)

        wanted = PRESETS[name].full_size(samples=self._scans[0].row_format == RowFormat.PROMPTS)
        wanted = replace(wanted, tokens=self._token_limit(self._recipe_of_size(wanted), wanted.tokens))
        return PresetOffer(name, fit_preset(PRESETS[name], self._keeping_most_rows(wanted), job_of_size))

    def _keeping_most_rows(self, size: RunSize) -> RunSize:
        """Raise a limit on rows that was estimated from bytes, if the text has more tokens per byte than is usual."""
        if self._scans[0].row_format == RowFormat.PROMPTS or self._scans[0].has_documents:
            return size
        enough = 0.9 * sum(len(scan.index) for scan in self._scans)

        def rows_kept(size: RunSize) -> int:
            with suppress(InputError):  # No row is this short.
                stats = self._row_stats(self._recipe_of_size(size))
                return stats.train + stats.held_out
            return 0

        sizes = [replace(size, tokens=factor * size.tokens) for factor in (1, 2, 4)]  # No token is under a byte.
        return next((size for size in sizes if rows_kept(size) >= enough), None) or max(sizes, key=rows_kept)

    def _token_limit(self, recipe: Recipe, default: int) -> int:
        """Return the limit on an RL completion, or else on a row: the preset's, unless the rows need another."""
        scan, rewards = self._scans[0], recipe.all_rewards
        if scan.has_documents or self._environments.is_used:  # Documents are split at any limit.
            return default
        if not recipe.algorithm.uses_rollouts:  # Longer rows are dropped, so nine in ten should be within the limit.
            sizes = sorted(map(sum, scan.byte_sizes))
            size = sizes[len(sizes) * 9 // 10] + len((recipe.chat.system or "").encode())
            return max(default, next_power_of_two(math.ceil(size / BYTES_PER_TOKEN)))
        if rewards and all(reward.use in ("exact", "json") for reward in rewards):  # The completion is the answer.
            answers = [scan.index[n].roles.get("answer") for n in range(min(len(scan.index), _ANSWERS_TO_MEASURE))]
            texts = [a if isinstance(a, str) else json.dumps(a, default=str) for a in answers if a is not None]
            longest = max((len(text.encode()) for text in texts), default=0)
            return max(32, next_power_of_two(math.ceil(longest / 2))) if texts else default
        if (
            len(rewards) == 1
            and rewards[0].use == "length"
            and isinstance(target := rewards[0].args.get("target"), int)
        ):
            return next_power_of_two(math.ceil(1.5 * target))
        return default

    def _row_stats(self, recipe: Recipe) -> RowStats:
        if (limit := recipe.data.max_tokens) not in self._row_stats_by_limit:
            # Without a tokenizer, the estimate for documents depends on the limit that their scan was made with.
            scans = scan_rows(recipe, scorer_for(recipe)) if limit and not self._files.has_tokenizer else self._scans
            self._row_stats_by_limit[limit] = row_stats_to_plan(recipe, self._files, scans)
        return self._row_stats_by_limit[limit]


def preset_overrides(tree: dict[str, Any], name: str, machine: str | None) -> tuple[list[str], list[str]]:
    """Return the overrides that apply a preset to an existing recipe, and warnings. Raise if the preset cannot fit."""
    recipe = Recipe(**tree)

    def overrides(size: RunSize) -> list[str]:
        images = scans[0].max_images
        keys = {
            "tuning.method": size.method,
            "algorithm.rows_per_step": max(size.rows_per_step, recipe.algorithm.updates_per_step),
            "sampling.max_new_tokens": recipe.algorithm.uses_rollouts and size.tokens,
            "data.max_tokens": not recipe.algorithm.uses_rollouts and max_tokens_with_images(size, images),
            "chat.max_pixels": images and min(recipe.chat.max_pixels or MAX_PIXELS, MAX_PIXELS),
            "run.steps": size.steps,
            "eval.limit": recipe.data.eval is not None and size.eval_rows,
        }
        return [f"{key}={value}" for key, value in keys.items() if value]

    def recipe_of_size(size: RunSize) -> Recipe:
        return Recipe(**reduce(apply_override, overrides(size), tree))

    with run_log_for(recipe, logging.NullHandler()):
        budget, environments = budget_on(machine, recipe.resources), environments_for(recipe)
        scans = scan_rows(recipe, scorer_for(recipe), environments)
        files = locate_model(model_location(recipe.model), recipe.revision, to_plan=True)
        offer = PresetSizer(recipe_of_size, files, scans, environments).offer(name, budget)
        require_a_fit([offer], "The recipe is unchanged.")
    return overrides(offer.fitted.size), dropped_row_warnings(offer.fitted.job)


def max_tokens_with_images(size: RunSize, images: int) -> int:
    """Return `data.max_tokens` for rows with up to this many images."""
    return size.tokens + images * _MAX_IMAGE_TOKENS


def dropped_row_warnings(job: Job) -> list[str]:
    hide = secrets_of(job.recipe).hide
    return [hide(f"{plural(n, 'row')} will be dropped for {reason}.") for reason, n in job.row_stats.dropped.items()]


def require_a_fit(offers: Sequence[PresetOffer], outcome: str) -> None:
    """Unless one of the offers fits, raise an error that says what would. `outcome` says what was left undone."""
    if any(offer.fitted.plan.fits for offer in offers):
        return
    smallest = min(offers, key=lambda offer: offer.fitted.plan.peak_bytes)
    plan = make_plan(smallest.fitted.job).plan
    verdict = f"The {smallest.name} preset does not fit" if len(offers) == 1 else "No preset fits"
    lines = [
        f"{verdict} on {describe_capacity(plan)}. {outcome}",
        f"LoRA and QLoRA were tried, down to {smallest.fitted.size.tokens:,} tokens. With LoRA at that length:",
        describe_shortfall(plan),
    ]
    if plan.suggestions:
        lines.append("A recipe of that length would fit with any one of these lines as overrides:")
        lines += [f"  {' '.join(suggestion['overrides'])}" for suggestion in plan.suggestions]
    else:
        lines += describe_ways_to_fit(plan)
    raise DoesNotFitError("\n".join(lines))


def describe_capacity(plan: Plan) -> str:
    return f"{plan.device_name}, with {format_bytes(plan.capacity_bytes)}"
