"""`plan`. With its answers in the cache it imports no torch."""

import logging
import math
import os
from dataclasses import asdict
from pathlib import Path

from trimtab.api.inputs import logged, surveyed
from trimtab.core.plan import Plan
from trimtab.hardware.described import machine_from
from trimtab.hardware.detection import detect
from trimtab.hardware.machine import Machine
from trimtab.models.files import ModelFiles, locate
from trimtab.models.settling import settle_tuning
from trimtab.planner.cache import remembered
from trimtab.planner.planning import make_plan
from trimtab.planner.prediction import Problem
from trimtab.planner.target import Target, choose_target
from trimtab.planner.workload import Rows
from trimtab.recipe.scalars import anchor_unless_hub_id
from trimtab.recipe.schema import Recipe
from trimtab.recipe.variables import expand
from trimtab.rewards.scorer import Scorer
from trimtab.rollout.survey import Survey, byte_size

_LEARNING_RATES = {"lora": 1e-4, "full": 5e-6}
_BYTES_A_TOKEN = 3
_TEMPLATE_TOKENS = 40


def run_plan(recipe: Recipe, machine: Machine | str | None, *, screen: logging.Handler, suggest: bool = True) -> Plan:
    with logged(recipe, screen):
        there = machine_from(machine) if isinstance(machine, str) else machine or detect()
        target = choose_target(there, recipe.resources, is_here=machine is None)
        surveys = surveyed(recipe, Scorer(recipe.reward, recipe.sampling.max_new_tokens))
        files = locate(model_name(recipe), recipe.revision, to_plan=True)
        rows = _counted(recipe, files, surveys) if files.has_tokenizer else _estimated(recipe, surveys)
        return make_plan(Problem(settled(recipe, files, target), files, rows, target), suggest=suggest).plan


def model_name(recipe: Recipe) -> str:
    return anchor_unless_hub_id(expand(recipe.model, "model"))


def settled(recipe: Recipe, files: ModelFiles, target: Target, earlier_dtype: str | None = None) -> Recipe:
    """With the defaults that depend on the model or the machine written in."""
    dtype = target.settle_dtype(earlier_dtype or "auto" if recipe.tuning.dtype == "auto" else recipe.tuning.dtype)
    tuning = settle_tuning(recipe.tuning, files).model_copy(update={"dtype": dtype})
    optimizer = recipe.optimizer.model_copy(update={"lr": recipe.optimizer.lr or _LEARNING_RATES[tuning.method]})
    return recipe.model_copy(update={"tuning": tuning, "optimizer": optimizer})


def _counted(recipe: Recipe, files: ModelFiles, surveys: list[Survey]) -> Rows:
    def count() -> dict[str, object]:
        from trimtab.api.tokenised import tokenise

        return asdict(tokenise(recipe, files, surveys).rows)

    template = recipe.chat.template
    paths = [*files.tokenizer_folder.iterdir(), files.root.folder / "config.json"]
    paths += [Path(template)] if template and os.path.isfile(template) else []  # noqa: PTH113 (it may be Jinja)
    stamps = sorted((str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in paths if path.is_file())
    keys = recipe.data.model_dump(exclude={"train", "eval", "map"}), recipe.chat, recipe.trust_remote_code
    share = recipe.data.eval if isinstance(recipe.data.eval, float) else None
    return Rows(**remembered([stamps, keys, share, [survey.index.fingerprint for survey in surveys]], count))


def _estimated(recipe: Recipe, surveys: list[Survey]) -> Rows:
    prompts = [p for survey in surveys for p in [*survey.sample, *(longest for _, longest in survey.extremes.values())]]
    extra = len((recipe.chat.system or "").encode())
    lengths = [math.ceil((byte_size(prompt) + extra) / _BYTES_A_TOKEN) + _TEMPLATE_TOKENS for prompt in prompts]
    train, held_out = [*(len(survey.index) for survey in surveys), 0][:2]
    if isinstance(recipe.data.eval, float):
        held_out = max(1, round(train * recipe.data.eval))
        train = max(1, train - held_out)
    return Rows([min(n, recipe.data.max_prompt_tokens or n) for n in lengths], train, held_out, estimated=True)
