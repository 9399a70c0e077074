"""`init`: from a model, rows and a goal to recipes that fit. What is planned is the very text that is written."""

import json
import logging
import math
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, reduce
from pathlib import Path
from typing import Any

from trimtab.core.errors import InputError
from trimtab.core.records import Task
from trimtab.data.columns import CHATS, columns_named
from trimtab.job.defaults import fill_defaults
from trimtab.job.device_budget import DeviceBudget
from trimtab.job.inputs import scan_rows, scorer_for
from trimtab.job.job import Job, RowStats
from trimtab.job.row_stats import BYTES_PER_TOKEN, row_stats_to_plan
from trimtab.models.files import ModelFiles, locate_model
from trimtab.planner.presets import PRESETS, FittedPreset, RunSize, fit_preset
from trimtab.preprocess.scan import RowScan
from trimtab.recipe.algorithm_specs import RowFormat
from trimtab.recipe.data import DataConfig
from trimtab.recipe.registry import REWARDS
from trimtab.recipe.resources import ResourcesConfig
from trimtab.recipe.scalars import resolve_path, resolve_path_or_hub_id
from trimtab.recipe.schema import Recipe
from trimtab.recipe.yaml_io import apply_override, dump_yaml, parse_yaml
from trimtab.runs.log import run_log_for
from trimtab.training.resolve import budget_on, job_to_plan, model_location

_ROWS_READ = 200
_MOST = 0.9
_SHORT_ANSWER_WORDS = 5
_TO_IMITATE = (*CHATS, "completion", "response", "output")
_NUMBER = re.compile(r"[-+$]?\.?\d[\d,./]*%?")


@dataclass(frozen=True)
class Goal:
    algorithm: str
    reward: str | None = None
    """A built-in name, or `file.py:function`."""
    args: Mapping[str, str | int] = field(default_factory=dict)


def propose_goal(path: str) -> tuple[Goal | None, str]:
    """From the first rows, with what was seen in them. For bare prompts only the user can name a reward."""
    data = DataConfig.model_validate({"train": {"path": path, "limit": _ROWS_READ}})
    examples = None
    with suppress(InputError):
        examples = RowScan(data.train, data, "data.train", RowFormat.EXAMPLES)
    if examples and examples.has_documents:
        return Goal("sft"), "The data is plain text."
    with suppress(InputError):
        RowScan(data.train, data, "data.train", RowFormat.PAIRS)
        return Goal("dpo"), "The rows have a chosen and a rejected answer."
    try:
        index = RowScan(data.train, data, "data.train").index
    except InputError as error:
        if not examples:
            remedy = r"Set data\.columns\.(\w+)\."  # There is no recipe yet to set it in.
            raise InputError(re.sub(remedy, r"Make sure that just one column is named \1.", str(error))) from None
    else:
        tasks = [index[number] for number in range(len(index))]
        if not (examples and columns_named(tasks[0].row, _TO_IMITATE)) and (found := _checkable(tasks)):
            return found
    if examples:
        return Goal("sft"), "The rows have answers written out."
    return None, "The rows have prompts, and no answers that a built-in reward can check."


def _checkable(tasks: list[Task]) -> tuple[Goal, str] | None:
    answers = [answer for task in tasks if (answer := task.roles.get("answer")) not in (None, "")]
    tests = {
        "json": (_is_json, "JSON"),
        "math": (_is_mathematics, "numbers or formulas"),
        "exact": (lambda answer: isinstance(answer, list) or len(str(answer).split()) <= _SHORT_ANSWER_WORDS, "short"),
    }
    for reward, (holds, kind) in tests.items():
        if answers and sum(map(holds, answers)) >= math.ceil(_MOST * len(answers)):
            return Goal("grpo", reward), f"The rows have answers that are {kind}."
    return None


def _is_json(answer: Any) -> bool:
    try:
        return isinstance(answer, dict) or (isinstance(answer, str) and isinstance(json.loads(answer), dict | list))
    except (ValueError, RecursionError):
        return False


def _is_mathematics(answer: Any) -> bool:
    text = str(answer)
    return bool(_NUMBER.fullmatch(text.rpartition("####")[2].strip()) or re.search(r"\\(boxed|d?frac|sqrt)", text))


DEMO_ROWS = "demo:train"
_GROUP_SIZE = 8
_ANSWERS_READ = 2000
_MAX_PIXELS, _IMAGE_TOKENS = 896**2, 1032
"""The fewest pixels that every family can keep to, and the most tokens that they then make, with their marks."""


@dataclass(frozen=True)
class Offer:
    name: str
    sized: FittedPreset
    text: str
    too_long: int
    """Rows that its limit on tokens drops."""


def target_for(machine: str | None) -> DeviceBudget:
    return budget_on(machine, ResourcesConfig())


def model_files(model: str) -> ModelFiles:
    return locate_model(model_location(model), None, to_plan=True)


def check_model(model: str) -> None:
    files = model_files(model)

    from trimtab.models.spec import read_model_spec

    read_model_spec(files, trust_remote_code=False)


class Draft:
    """Making one reads all the rows, and so checks that they suit the goal."""

    def __init__(self, file: Path, model: str, data: str, goal: Goal) -> None:
        self.file, self.model, self.data, self.goal = file, model, data, goal
        self._folder, self._samples = file.absolute().parent, goal.reward is not None
        self._held_out: str | float | None = "demo:eval" if data == DEMO_ROWS else None
        self._max_images = 0
        first = self._parsed(self._tree(PRESETS["quick"].full_size(samples=self._samples)))
        self._scans: list[RowScan] = scan_rows(first, scorer_for(first))
        self._count, self._max_images = len(self._scans[0].index), self._scans[0].max_images
        if self._held_out is None and self._count > 1:
            self._held_out = 0.1 if self._count < 3000 else 0.05 if self._count < 30_000 else 0.01
        self.files = model_files(model)
        self._rows: dict[int | None, RowStats] = {}

    def offer(self, name: str, target: DeviceBudget) -> Offer:
        def pose(size: RunSize) -> Job:
            recipe = self._parsed(self._tree(size))
            return Job(fill_defaults(recipe, self.files, target), self.files, self._rows_of(recipe), target)

        wanted = PRESETS[name].full_size(samples=self._samples)
        sized = fit_preset(PRESETS[name], replace(wanted, tokens=self._tokens(wanted.tokens)), pose)
        tree, recipe, rows = self._tree(sized.size), sized.job.recipe, sized.job.row_stats
        tree["tuning"]["rank"], tree["optimizer"]["lr"] = recipe.tuning.rank, recipe.optimizer.lr
        too_long = max(0, sum(len(scan.index) for scan in self._scans) - rows.train - rows.held_out)
        return Offer(name, sized, recipe_text(tree), too_long)

    def write(self, offer: Offer, *, overwrite: bool) -> None:
        try:
            self.file.parent.mkdir(parents=True, exist_ok=True)
            with self.file.open("w" if overwrite else "x", encoding="utf-8", newline="\n") as stream:
                stream.write(offer.text)
        except OSError as error:
            raise InputError(f"{self.file} cannot be written: {error.strerror}. Name another file.") from None

    def _tokens(self, usual: int) -> int:
        """A preset's length, unless the rows call for another."""
        scan = self._scans[0]
        if scan.row_format != RowFormat.PROMPTS:
            sizes = sorted(map(sum, scan.byte_sizes))
            # Text is split at the limit, but other rows are dropped, so nine in ten should be within it.
            return (
                usual
                if scan.has_documents
                else max(usual, _power_of_two(sizes[len(sizes) * 9 // 10] / BYTES_PER_TOKEN))
            )
        if self.goal.reward in ("exact", "json"):  # All of the completion is the answer.
            answers = [scan.index[n].roles.get("answer") for n in range(min(self._count, _ANSWERS_READ))]
            texts = [a if isinstance(a, str) else json.dumps(a, default=str) for a in answers if a is not None]
            return max(32, _power_of_two(max(len(text.encode()) for text in texts) / 2)) if texts else usual
        if isinstance(target := self.goal.args.get("target"), int):
            return _power_of_two(1.5 * target)
        return usual

    def _rows_of(self, recipe: Recipe) -> RowStats:
        if (limit := recipe.data.max_tokens) not in self._rows:
            # Without a tokenizer, the estimate for text depends on the limit that its scan was made with.
            scans = scan_rows(recipe, scorer_for(recipe)) if limit and not self.files.has_tokenizer else self._scans
            self._rows[limit] = row_stats_to_plan(recipe, self.files, scans)
        return self._rows[limit]

    def _parsed(self, tree: dict[str, Any]) -> Recipe:
        return Recipe(**parse_yaml(recipe_text(tree), "the new recipe", self._folder))

    def _tree(self, size: RunSize) -> dict[str, Any]:
        tree: dict[str, Any] = {
            "model": seen_from(self._folder, resolve_path_or_hub_id(self.model)),
            "data": {"train": seen_from(self._folder, resolve_path_or_hub_id(self.data))},
            "chat": {"max_pixels": _MAX_PIXELS} if self._max_images else None,
            "reward": self._reward(),
            "algorithm": {"name": self.goal.algorithm, "rows_per_step": size.rows_per_step},
            "sampling": {"max_new_tokens": size.tokens} if self._samples else None,
            "tuning": {"method": size.method},
            "optimizer": {},
            "eval": {"limit": size.eval_rows} if self._held_out else None,
            "run": {"steps": size.steps},
        }
        if self._held_out:
            tree["data"]["eval"] = self._held_out
        if self._samples:
            tree["algorithm"]["group_size"] = _GROUP_SIZE
        else:
            tree["data"]["max_tokens"] = size.tokens + self._max_images * _IMAGE_TOKENS
        if self.data == DEMO_ROWS:  # Without the demo's system prompt, its model earns no reward to learn from.
            demo = Recipe.load("demo")
            tree |= {"chat": {"system": demo.chat.system}, "optimizer": {"lr": demo.optimizer.lr}}
        return {name: section for name, section in tree.items() if section is not None}

    def _reward(self) -> Any:
        use = self.goal.reward
        if use and use not in REWARDS:
            file, _, function = use.rpartition(":")
            use = f"{seen_from(self._folder, resolve_path(file))}:{function}" if file else use
        return {"use": use, "args": self.goal.args} if self.goal.args else use


def _power_of_two(least: float) -> int:
    return 1 << (math.ceil(least) - 1).bit_length()


def preset_overrides(tree: dict[str, Any], name: str, machine: str | None) -> list[str]:
    recipe = Recipe(**tree)
    samples = recipe.algorithm.uses_rollouts

    def overrides(size: RunSize) -> list[str]:
        rows = max(size.rows_per_step, recipe.algorithm.updates_per_step)
        return [
            f"tuning.method={size.method}",
            f"algorithm.rows_per_step={rows}",
            f"{'sampling.max_new_tokens' if samples else 'data.max_tokens'}={size.tokens}",
            f"run.steps={size.steps}",
            *[f"eval.limit={size.eval_rows}"] * (recipe.data.eval is not None),
        ]

    @cache
    def pose(size: RunSize) -> Job:
        return job_to_plan(Recipe(**reduce(apply_override, overrides(size), tree)), machine)

    with run_log_for(recipe, logging.NullHandler()):
        return overrides(fit_preset(PRESETS[name], PRESETS[name].full_size(samples=samples), pose).size)


_COMMENTS = {
    "model": "A hub id, a model folder or an adapter folder.",
    "data.train": "Paths are relative to this file.",
    "data.eval": "Held out, and scored before and after: rows, or a share.",
    "data.max_tokens": "Longer text is split, and longer rows are dropped.",
    "chat.system": "For every row that has no system prompt of its own.",
    "chat.max_pixels": "Larger images are scaled down, which bounds their tokens.",
    "reward": "Scores each completion: a built-in, or file.py:function.",
    "algorithm.name": "How the model learns.",
    "algorithm.rows_per_step": "More makes a step steadier and slower.",
    "algorithm.group_size": "Completions of each prompt, compared with each other.",
    "sampling.max_new_tokens": "Longer completions are cut off.",
    "tuning.method": "lora, qlora (on a 4-bit base) or full.",
    "tuning.rank": "The adapter's size.",
    "optimizer.lr": "The learning rate.",
    "eval.limit": "The most held-out rows that are scored.",
    "run.steps": "Raise it later to extend the run.",
}
_HEADER = """\
# What to learn. How to run it is planned afresh on each machine.
# After an edit, `trimtab plan` tells whether it still fits.
"""


def recipe_text(tree: Mapping[str, Any]) -> str:
    return _HEADER + "".join(f"\n{dump_yaml({name: value}, _COMMENTS)}" for name, value in tree.items())


def seen_from(folder: Path, name: str) -> str:
    """A path as a recipe in `folder` spells it. `name` is absolute, unless it is a hub id or the like."""
    if not Path(name).is_absolute() or Path(name).drive != folder.drive:
        return name
    relative = Path(os.path.relpath(name, folder))
    # Without the dot it could pass for a hub id or a home folder.
    return relative.as_posix() if relative.parts[:1] == ("..",) else f"./{relative.as_posix()}"
