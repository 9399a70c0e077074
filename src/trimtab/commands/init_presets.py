"""A preset of `init`, sized for a recipe that exists."""

import logging
from functools import cache, reduce
from typing import Any

from trimtab.job.job import Job
from trimtab.planner.presets import PRESETS, Size, size_preset
from trimtab.recipe.files import overridden
from trimtab.recipe.schema import Recipe
from trimtab.runs.log import run_log_for
from trimtab.training.resolve import job_to_plan


def preset_overrides(tree: dict[str, Any], name: str, machine: str | None) -> list[str]:
    recipe = Recipe(**tree)
    samples = recipe.algorithm.samples

    def overrides(size: Size) -> list[str]:
        rows = max(size.rows_per_step, recipe.algorithm.updates_per_step)
        return [
            f"tuning.method={size.method}",
            f"algorithm.rows_per_step={rows}",
            f"{'sampling.max_new_tokens' if samples else 'data.max_tokens'}={size.tokens}",
            f"run.steps={size.steps}",
            *[f"eval.limit={size.scored}"] * (recipe.data.eval is not None),
        ]

    @cache
    def pose(size: Size) -> Job:
        return job_to_plan(Recipe(**reduce(overridden, overrides(size), tree)), machine)

    with run_log_for(recipe, logging.NullHandler()):
        return overrides(size_preset(PRESETS[name], PRESETS[name].wanted(samples=samples), pose).size)
