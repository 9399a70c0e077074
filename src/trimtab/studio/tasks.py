"""The functions that a `TaskWorker` can run. Only its child process imports this module."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from trimtab.commands.init_presets import dropped_row_warnings, preset_overrides
from trimtab.core.plan import Plan
from trimtab.core.text import format_bytes
from trimtab.data.errors import ColumnError
from trimtab.job.inputs import scan_rows, scorer_for
from trimtab.planner.explain import describe_devices, describe_peak, describe_shortfall, describe_ways_to_fit
from trimtab.planner.plan import make_plan
from trimtab.recipe.schema import Recipe
from trimtab.recipe.yaml_io import parse_yaml
from trimtab.runs.log import run_log_for
from trimtab.training.resolve import job_to_plan

if TYPE_CHECKING:
    from trimtab.commands.check import DataPreview
    from trimtab.doctor.checkup import Checkup


def check_machine(machine: str | None = None, full: bool = False) -> "Checkup":
    from trimtab.commands.doctor import run_checkup, run_full_checkup

    return run_full_checkup() if full else run_checkup(machine)


def plan_draft(text: str, folder: Path, machine: str | None) -> tuple[Plan, str, list[str]]:
    """Return the plan for a recipe's text, whether it fits in words, and warnings of the rows that it drops."""
    recipe = _recipe(text, folder)
    with run_log_for(recipe, logging.NullHandler()), _naming_the_column_key():
        job = job_to_plan(recipe, machine)
        plan = make_plan(job).plan
    if plan.fits:
        verdict = f"It fits: {describe_peak(plan)} of {format_bytes(plan.capacity_bytes)} on {describe_devices(plan)}."
    else:  # The page draws the suggestions itself.
        verdict = " ".join([describe_shortfall(plan), *describe_ways_to_fit(plan, list_suggestions=False)])
    return plan, verdict, dropped_row_warnings(job)


def check_draft_rows(text: str, folder: Path) -> None:
    recipe = _recipe(text, folder)
    with run_log_for(recipe, logging.NullHandler()), _naming_the_column_key():
        scan_rows(recipe, scorer_for(recipe))


@contextmanager
def _naming_the_column_key() -> Iterator[None]:
    """Give the error for a missing column the key that names it, so that the form can show it there."""
    try:
        yield
    except ColumnError as error:
        error.key = error.key or f"{error.columns_key}.{error.role}"
        raise


def preset_for_draft(text: str, folder: Path, machine: str | None, name: str) -> tuple[list[str], list[str]]:
    return preset_overrides(parse_yaml(text, "recipe", folder), name, machine)


def preview_draft(text: str, folder: Path) -> "DataPreview":
    from trimtab.commands.check import run_preview

    return run_preview(_recipe(text, folder))


def _recipe(text: str, folder: Path) -> Recipe:
    return Recipe(**parse_yaml(text, "recipe", folder))
