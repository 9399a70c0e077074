"""`plan`. With its answers in the cache it imports no torch."""

import logging
import math
import os
import re
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path

from trimtab.core.disk_cache import remembered
from trimtab.core.errors import InputError
from trimtab.core.plan import Plan
from trimtab.doctor.preflight import check_gpus
from trimtab.hardware.detection import detect
from trimtab.hardware.machine import Machine
from trimtab.hardware.machine_spec import machine_from
from trimtab.hardware.process import threads_for_run
from trimtab.job.defaults import overflows_float16, refuse_full_tuning_of_quantised, settle_tuning
from trimtab.job.device_budget import Target, choose_target
from trimtab.job.inputs import Surveys, acting_of, can_split, environments_for, logged, scorer_for, surveyed
from trimtab.job.job import Problem
from trimtab.models.files import ModelFiles, locate, read_json
from trimtab.planner.plan import make_plan
from trimtab.planner.workload import Rows
from trimtab.recipe.optimizer import Optimizer
from trimtab.recipe.scalars import anchor_unless_hub_id
from trimtab.recipe.schema import Recipe
from trimtab.recipe.variables import expand
from trimtab.selfcheck.verdicts import with_known_faults

PARTNER_KEYS = {"critic": "algorithm.critic.model", "teacher": "algorithm.teacher"}
_LEARNING_RATES = {"sft": (2e-4, 2e-5), "dpo": (2e-5, 1e-6), "critic": (2e-4, 1e-5), "distill": (2e-4, 1e-5)}
"""With an adapter, and for all the weights."""
_BYTES_A_TOKEN = 3
_TEMPLATE_TOKENS = 40


def run_plan(recipe: Recipe, machine: Machine | str | None, *, screen: logging.Handler) -> Plan:
    with logged(recipe, screen):
        return make_plan(problem_for(recipe, machine), scale=True).plan


def problem_for(recipe: Recipe, machine: Machine | str | None) -> Problem:
    if machine is None:
        target = target_now(recipe, here := detect())
    else:
        there = machine_from(machine) if isinstance(machine, str) else machine
        target = choose_target(there, recipe.resources, is_here=False)
    environments = environments_for(recipe)
    surveys = surveyed(recipe, scorer_for(recipe), environments)
    files = locate(model_name(recipe), recipe.revision, to_plan=True)
    rows = counted_rows(recipe, files, surveys) if files.has_tokenizer else estimated_rows(recipe, surveys)
    others, acting = partners(recipe, {}, to_plan=True), acting_of(recipe, environments)
    problem = Problem(settled(recipe, files, target), files, rows, target, others, acting)
    return with_known_faults(problem, here) if machine is None else problem


def target_now(recipe: Recipe, here: Machine, resident: int = 0) -> Target:
    """This machine, or the cluster that the recipe joins."""
    if (address := recipe.resources.ray_address) is None:
        check_gpus(here, recipe.resources.device, recipe.resources.devices)
        target = choose_target(here, recipe.resources, is_here=True, resident=resident)
        return replace(target, torch_threads=threads_for_run(here.host))
    if recipe.resources.devices:
        raise InputError(
            "resources.devices: a cluster gives out its GPUs itself. Remove it, and set resources.workers."
        )
    from trimtab.cluster.resources import survey

    cluster = survey(expand(address, "resources.ray_address"))
    check_gpus(cluster, recipe.resources.device, is_here=False)
    return choose_target(cluster, recipe.resources, is_here=True)


def model_name(recipe: Recipe) -> str:
    return anchor_unless_hub_id(expand(recipe.model, "model"))


def partners(recipe: Recipe, commits: Mapping[str, str | None], *, to_plan: bool = False) -> dict[str, ModelFiles]:
    """The files of a teacher, or of a critic that has a model of its own. `commits` keeps a resumed run's."""
    algorithm, found = recipe.algorithm, {}
    for role, name in {"critic": algorithm.critic and algorithm.critic.model, "teacher": algorithm.teacher}.items():
        if isinstance(name, str):
            key = PARTNER_KEYS[role]
            try:
                name, commit = anchor_unless_hub_id(expand(name, key)), commits.get(role)
                found[role] = locate(name, commit, to_plan=to_plan, refresh=not (commit or to_plan))
            except InputError as error:
                raise InputError(re.sub("^model:", f"{key}:", str(error))) from None
    return found


def settled(recipe: Recipe, files: ModelFiles, target: Target, earlier_dtype: str | None = None) -> Recipe:
    """With the defaults that depend on other keys, the model or the machine written in."""
    algorithm, is_full = recipe.algorithm, recipe.tuning.method == "full"
    if earlier_dtype is None:  # A run that has begun goes on.
        refuse_full_tuning_of_quantised("model", files, recipe.tuning)
    dtype = settled_dtype(recipe, files, target, earlier_dtype)
    tuning = settle_tuning(recipe.tuning, files).model_copy(update={"dtype": dtype})
    if algorithm.critic:
        critic = algorithm.critic.model_copy(
            update={"optimizer": _with_rate(algorithm.critic.optimizer, "critic", is_full)}
        )
        algorithm = algorithm.model_copy(update={"critic": critic})
    if algorithm.name == "dapo" and algorithm.overlong_penalty is None:
        is_a_reward = any(reward.use == "overlong" for reward in recipe.reward)
        algorithm = algorithm.model_copy(update={"overlong_penalty": 0.0 if is_a_reward else 1.0})
    optimizer = _with_rate(recipe.optimizer, algorithm.kind, is_full)
    return recipe.model_copy(update={"tuning": tuning, "optimizer": optimizer, "algorithm": algorithm})


def settled_dtype(recipe: Recipe, files: ModelFiles, target: Target, earlier_dtype: str | None = None) -> str:
    """Return the recipe's dtype. `auto` is that of a resumed run, or else the device's best that every model bears."""
    if recipe.tuning.dtype != "auto":
        return target.settle_dtype(recipe.tuning.dtype)
    dtype = target.settle_dtype(earlier_dtype or "auto")
    if dtype == "float16" and not earlier_dtype:
        models = [files, *partners(recipe, {}, to_plan=True).values()]
        return "float32" if any(map(overflows_float16, models)) else dtype
    return dtype


def _with_rate(optimizer: Optimizer, use: str, is_full: bool) -> Optimizer:
    return optimizer.model_copy(update={"lr": optimizer.lr or _LEARNING_RATES.get(use, (1e-4, 5e-6))[is_full]})


def counted_rows(recipe: Recipe, files: ModelFiles, surveys: Surveys) -> Rows:
    def count() -> dict[str, object]:
        from trimtab.job.tokenize import tokenise

        return asdict(tokenise(recipe, files, surveys).rows)

    template = recipe.chat.template
    paths = [*files.tokenizer_folder.iterdir(), files.root.folder / "config.json"]
    paths += [Path(template)] if template and os.path.isfile(template) else []  # noqa: PTH113 (it may be Jinja)
    stamps = sorted((str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in paths if path.is_file())
    keys = recipe.data.model_dump(exclude={"train", "eval", "map"}), recipe.chat, recipe.algorithm.kind
    share = recipe.data.eval if isinstance(recipe.data.eval, float) else None
    return Rows(**remembered([stamps, keys, share, [survey.index.fingerprint for survey in surveys]], count))


def estimated_rows(recipe: Recipe, surveys: Surveys) -> Rows:
    files = locate(model_name(recipe), recipe.revision, to_plan=True)
    data, system = recipe.data, len((recipe.chat.system or "").encode())
    train, held_out = [*(len(survey.index) for survey in surveys), 0][:2]
    if isinstance(data.eval, float):
        held_out = max(1, round(train * data.eval))
        train = max(1, train - held_out)
    sizes = [size for survey in surveys for size in survey.byte_sizes]
    pictures, each = max(survey.most_pictures for survey in surveys), _picture_tokens(recipe, files)
    if pictures and not each:
        raise InputError(f"model: the rows have images, and {files.name} gets none in trimtab. Choose a vision model.")

    def tokens(size: int, limit: int | None, shown: int) -> int:
        return min(math.ceil((size + system) / _BYTES_A_TOKEN) + _TEMPLATE_TOKENS + shown * each, limit or 2**62)

    prompts = [size and tokens(size, data.max_prompt_tokens or data.max_tokens, pictures) for size, _ in sizes]
    rests = [
        tokens(rest, data.max_tokens, 0 if size else pictures) for size, rest in sizes if not recipe.algorithm.samples
    ]
    rows = Rows(prompts, train, held_out, rests, can_split=can_split(recipe, surveys), estimated=True)
    return replace(rows, pictures=pictures, picture_tokens=each * bool(pictures), largest_picture_tokens=each)


def _picture_tokens(recipe: Recipe, files: ModelFiles) -> int:
    """0 if the model takes none."""
    config, most = read_json(files.root.folder / "config.json"), recipe.chat.max_pixels

    def estimate() -> int:
        from trimtab.models.spec import read_architecture
        from trimtab.planner.trace.vision import estimated_tokens

        architecture = read_architecture(files, recipe.trust_remote_code)
        return estimated_tokens(architecture.config, most) if architecture.takes_images else 0

    return remembered(["picture", config, most], estimate) if "vision_config" in config else 0
