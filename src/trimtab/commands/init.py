"""`trimtab init`: writes a recipe that fits the machine.

Each preset is planned from the same YAML text that is then written. `init_columns.py` chooses the columns,
`init_goal.py` proposes the goal, and `init_presets.py` sizes the run. `cli/init_interview.py` and the studio's New page
ask the questions.
"""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trimtab.commands.check import run_preview
from trimtab.commands.check_report import RowText
from trimtab.commands.init_columns import (
    DEMO_DATA,
    ROWS_TO_PROPOSE_FROM,
    ColumnChoice,
    DataSample,
    is_short,
)
from trimtab.commands.init_goal import Goal, answer_of
from trimtab.commands.init_presets import MAX_PIXELS, PresetOffer, PresetSizer, max_tokens_with_images
from trimtab.core.errors import InputError
from trimtab.core.records import Task
from trimtab.data.messages import text_of
from trimtab.data.parsed_rows import Document, ParsedRow, conversations_of
from trimtab.job.device_budget import DeviceBudget
from trimtab.job.inputs import environments_for, scan_rows, scorer_for
from trimtab.models.files import ModelFiles, locate_model
from trimtab.planner.presets import PRESETS, RunSize
from trimtab.recipe.algorithm_specs import RowFormat
from trimtab.recipe.registry import REWARDS
from trimtab.recipe.scalars import resolve_path, resolve_path_or_hub_id
from trimtab.recipe.schema import Recipe
from trimtab.recipe.yaml_io import dump_yaml, parse_yaml
from trimtab.training.resolve import model_location

_MAX_LISTED_LABELS = 30
_GROUP_SIZE = 8

_HEADER = """\
# This recipe says what to learn. How to run it is planned again on each machine.
# After an edit, `trimtab plan` tells whether it still fits.
"""
_COMMENTS = {
    "model": "A hub id, a model folder or an adapter folder.",
    "data.train": "Paths are relative to this file.",
    "data.eval": "Held-out rows, or a share of train. Scored before and after training.",
    "data.columns": "Which column has each role. A prompt_suffix follows the prompt, after a blank line.",
    "data.ignore": "These columns are left out on purpose.",
    "data.max_tokens": "Longer text is split, and longer rows are dropped.",
    "chat.system": "The system prompt of every row that has none of its own.",
    "chat.max_pixels": "Larger images are scaled down, which bounds their tokens.",
    "reward": "Scores each completion: a built-in, or file.py:function.",
    "algorithm.name": "How the model learns.",
    "algorithm.rows_per_step": "The batch size. More rows make a step steadier and slower.",
    "algorithm.group_size": "Completions per prompt, which are compared with each other.",
    "sampling.max_new_tokens": "Longer completions are cut off.",
    "tuning.method": "lora, qlora (on a 4-bit base) or full.",
    "tuning.rank": "The rank of the LoRA adapter.",
    "optimizer.lr": "The learning rate.",
    "eval.limit": "At most this many held-out rows are scored.",
    "run.steps": "Raise it later to extend the run.",
}
_HELD_OUT_REWARD_COMMENT = "Scores the answers to the held-out rows, and is not trained on."


def check_model(model: str) -> None:
    """Raise `InputError` if the model cannot be found or its configuration cannot be read."""
    files = _model_files(model)

    from trimtab.models.spec import read_model_spec  # It imports transformers, so a wrong name is reported first.

    read_model_spec(files, trust_remote_code=False)


class RecipeBuilder:
    """Makes recipes for one model, dataset and goal. Creating it reads all rows, and checks that they suit the goal.

    `system` is the system prompt. If it is None, a classifier gets one that lists its labels.
    """

    def __init__(
        self, file: Path, model: str, sample: DataSample, columns: ColumnChoice, goal: Goal, system: str | None = None
    ) -> None:
        self.file, self.model, self.data, self.columns, self.goal = file, model, sample.path, columns, goal
        if columns.answer and goal.rows == RowFormat.PAIRS:
            raise InputError("DPO reads the columns chosen and rejected, and no answer.", remedy="Choose none.")
        self.ignored = sample.to_ignore(columns, goal.rows)
        self.files = _model_files(model)
        self._folder = file.absolute().parent
        self._is_rl = goal.rows == RowFormat.PROMPTS
        self._held_out: str | float | None = "demo:eval" if self.data == DEMO_DATA else None
        self._max_images = 0
        self._read_options = sample.options
        self._system = system
        self.similar_labels: list[list[str]] = []
        """Each group of labels that differ only in letter case or spacing."""
        if system is None and self.data == DEMO_DATA:  # Without it, the demo's model gets no reward to learn from.
            self._system = Recipe.load("demo").chat.system
        self._roles = columns.roles()
        self._first_size = PRESETS["quick"].full_size(samples=self._is_rl)
        if self._held_out is None and goal.reward and not self._is_rl:  # Such a reward scores only held-out rows.
            self._held_out = 0.1
        scorer = scorer_for(self._recipe(self._first_size))
        if self._is_rl and not scorer.accepts_role("answer"):
            self._roles.pop("answer", None)
        self._scans = scan_rows(self._recipe(self._first_size), scorer)
        self._max_images = self._scans[0].max_images
        if self.data != DEMO_DATA and (count := len(self._scans[0].index)) > 1:
            self._held_out = 0.1 if count < 3000 else 0.05 if count < 30_000 else 0.01
        if goal.reward == "exact" and (columns.answer or sample.recognized().answer):
            labels = self._labels()
            self.similar_labels = _similar_labels(labels)
            if labels and self._system is None:
                self._add_label_prompt(labels)
        self._sizer = PresetSizer(
            self._recipe, self.files, self._scans, environments_for(self._recipe(self._first_size))
        )

    @property
    def unused_columns(self) -> list[str]:
        """The columns that neither the model nor a reward is given."""
        return [*self.ignored, *self._scans[0].parser.unused_columns]

    @property
    def system(self) -> str:
        return self._system or ""

    def first_row(self) -> RowText:
        """Return the first row as the model will see it. Without a tokenizer, it is shown without the chat template."""
        if self.files.has_tokenizer:
            tree = self._tree(self._first_size)
            tree["data"]["train"] = self._source() | {"limit": ROWS_TO_PROPOSE_FROM}
            for key in ("eval", "max_tokens"):
                tree["data"].pop(key, None)
            for key in ("eval",) if self._is_rl else ("eval", "reward"):
                tree.pop(key, None)
            return run_preview(self._parse(tree)).rows[0]
        if isinstance(row := self._scans[0].index[0], Document):
            return {"": [(row.text, True)]}
        chat = conversations_of(row)[0]
        has_default = self._system and chat.messages[0]["role"] != "system"
        spans = [(f"system: {self._system}\n", False)] if has_default else []
        for turn, message in enumerate(chat.messages):
            text = (text_of(message["content"]), turn in chat.answer_turns)
            spans += [(f"{message['role']}: ", False), text, ("\n", False)]
        return {"": spans}

    def offer(self, name: str, budget: DeviceBudget) -> PresetOffer:
        """Size the preset with this name for a machine."""
        return self._sizer.offer(name, budget)

    def text(self, offer: PresetOffer) -> str:
        """Return the recipe's file at the size of an offer."""
        tree, recipe = self._tree(offer.fitted.size), offer.fitted.job.recipe
        tree["tuning"]["rank"] = recipe.tuning.rank
        tree["optimizer"]["lr"] = recipe.optimizer.lr
        return recipe_text(tree)

    def write(self, offer: PresetOffer, *, overwrite: bool) -> None:
        try:
            self.file.parent.mkdir(parents=True, exist_ok=True)
            with self.file.open("w" if overwrite else "x", encoding="utf-8", newline="\n") as stream:
                stream.write(self.text(offer))
        except OSError as error:
            raise InputError(f"{self.file} cannot be written: {error.strerror}.", remedy="Name another file.") from None

    def _labels(self) -> list[str]:
        """Return a classifier's labels in order, or none if the answers are too many or too long to be labels."""
        labels: set[str] = set()

        def collect(row: ParsedRow) -> None:
            if len(labels) <= _MAX_LISTED_LABELS:
                answer = row.roles.get("answer") if isinstance(row, Task) else answer_of(row)
                labels.add(answer.strip() if isinstance(answer, str) else json.dumps(answer, default=str))

        count = len(self._scans[0].read_again(collect))  # A file may be sorted by label, so all of it is read.
        labels -= {"", "null"}
        if not (2 <= len(labels) <= min(_MAX_LISTED_LABELS, count / 2) and all(map(is_short, labels))):
            return []
        return sorted(labels)

    def _add_label_prompt(self, labels: list[str]) -> None:
        """List a classifier's labels in the system prompt. A model that has not seen them could get none right."""
        separator = "; " if any("," in label for label in labels) else ", "
        self._system = f"Reply with only the label, which is one of: {separator.join(labels)}"
        try:
            self.first_row()
        except InputError:  # The model has no chat template, or one that takes no system prompt.
            self._system = None

    def _recipe(self, size: RunSize) -> Recipe:
        return self._parse(self._tree(size))

    def _parse(self, tree: Mapping[str, Any]) -> Recipe:
        return Recipe(**parse_yaml(recipe_text(tree), "the new recipe", self._folder))

    def _tree(self, size: RunSize) -> dict[str, Any]:
        chat = {"system": self._system, "max_pixels": self._max_images and MAX_PIXELS}
        tree: dict[str, Any] = {
            "model": self._relative(resolve_path_or_hub_id(self.model)),
            "data": {"train": self._source() if self._read_options else self._source()["path"]},
            "chat": {key: value for key, value in chat.items() if value} or None,
            "reward": self._reward(),
            "algorithm": {"name": self.goal.algorithm, "rows_per_step": size.rows_per_step},
            "sampling": {"max_new_tokens": size.tokens} if self._is_rl else None,
            "tuning": {"method": size.method},
            "optimizer": {},
            "eval": {"limit": size.eval_rows} if self._held_out else None,
            "run": {"steps": size.steps},
        }
        if self._held_out:
            tree["data"]["eval"] = self._held_out
        if self._roles:
            tree["data"]["columns"] = self._roles
        if self.ignored:
            tree["data"]["ignore"] = self.ignored
        if self._is_rl:
            tree["algorithm"]["group_size"] = _GROUP_SIZE
        else:
            tree["data"]["max_tokens"] = max_tokens_with_images(size, self._max_images)
        if self.data == DEMO_DATA:
            tree["optimizer"]["lr"] = Recipe.load("demo").optimizer.lr
        return {name: section for name, section in tree.items() if section is not None}

    def _source(self) -> dict[str, Any]:
        return {"path": self._relative(resolve_path_or_hub_id(self.data)), **self._read_options}

    def _reward(self) -> Any:
        use = self.goal.reward
        if use and use not in REWARDS:
            file, _, function = use.rpartition(":")
            use = f"{self._relative(resolve_path(file))}:{function}" if file else use
        return {"use": use, "args": self.goal.args} if self.goal.args else use

    def _relative(self, name: str) -> str:
        """Spell an absolute path relative to the recipe's folder. Any other name, such as a hub id, stays as it is."""
        if not Path(name).is_absolute() or Path(name).drive != self._folder.drive:
            return name
        relative = Path(os.path.relpath(name, self._folder))
        # Without the dot, it could be mistaken for a hub id or a home folder.
        return relative.as_posix() if relative.parts[:1] == ("..",) else f"./{relative.as_posix()}"


def recipe_text(tree: Mapping[str, Any]) -> str:
    """Write a new recipe as YAML, with a comment above each key."""
    comments = _COMMENTS if "sampling" in tree else _COMMENTS | {"reward": _HELD_OUT_REWARD_COMMENT}
    return _HEADER + "".join(f"\n{dump_yaml({name: value}, comments)}" for name, value in tree.items())


def _similar_labels(labels: list[str]) -> list[list[str]]:
    groups: dict[str, list[str]] = {}
    for label in labels:
        groups.setdefault(" ".join(label.casefold().split()), []).append(label)
    return [group for group in groups.values() if len(group) > 1]


def _model_files(model: str) -> ModelFiles:
    return locate_model(model_location(model), None, to_plan=True)
