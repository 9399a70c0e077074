"""`trimtab init`: proposes a goal for the user's data, and writes a recipe that fits the machine.

Each preset is planned from the same YAML text that is then written. `init_columns.py` chooses the columns,
and `init_presets.py` sizes the run. `cli/init_interview.py` and the studio's New page ask the questions.
"""

import json
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trimtab.commands.check import run_preview
from trimtab.commands.check_report import RowText
from trimtab.commands.init_columns import (
    DEMO_DATA,
    ROWS_TO_PROPOSE_FROM,
    ColumnChoice,
    DataSample,
    are_labels,
    is_short,
)
from trimtab.commands.init_presets import MAX_PIXELS, PresetOffer, PresetSizer, max_tokens_with_images
from trimtab.core.errors import InputError
from trimtab.core.records import Task
from trimtab.core.text import excerpt
from trimtab.data.columns import CHAT_NAMES, columns_named, one_line
from trimtab.data.errors import ColumnError
from trimtab.data.messages import text_of
from trimtab.data.parsed_rows import Document, ParsedRow, conversations_of
from trimtab.job.device_budget import DeviceBudget
from trimtab.job.inputs import environments_for, scan_rows, scorer_for
from trimtab.models.files import ModelFiles, locate_model
from trimtab.planner.presets import PRESETS, RunSize
from trimtab.preprocess.scan import RowScan
from trimtab.recipe.algorithm_specs import ALGORITHMS, RowFormat
from trimtab.recipe.data import DataConfig
from trimtab.recipe.registry import REWARDS
from trimtab.recipe.scalars import resolve_path, resolve_path_or_hub_id
from trimtab.recipe.schema import Recipe
from trimtab.recipe.yaml_io import dump_yaml, parse_yaml
from trimtab.training.resolve import model_location

ANSWER_REWARDS = ("exact", "contains", "json", "math")
"""The built-in rewards that compare a completion with its row's answer."""
NO_REWARD, OWN_REWARD = "none", "function"
"""The choices beside the built-in rewards."""
REWARD_QUESTIONS = {
    "regex": {"pattern": "Regular expression"},
    "length": {"target": "Length in tokens"},
    "judge": {"base_url": "The endpoint's URL", "model": "The judge's name there", "rubric": "What it should reward"},
}
"""What to ask for each argument that a built-in reward needs."""
_MIN_SHARE_OF_ANSWERS = 0.9
_MAX_LISTED_LABELS = 30
_SFT_COLUMNS = (*CHAT_NAMES, "completion", "response", "output")
_SOLUTION_COLUMNS = ("answer", "solution", "ground_truth")
_NUMBER = re.compile(r"[-+$]?(\.\d+|\d+(,\d{3})*(\.\d*)?)(/\d+)?%?")
"""A number that `math` reads as one. It leaves out dates such as 09.03.2024 and 3/9/2024, and decimal commas."""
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


@dataclass(frozen=True)
class Goal:
    """What a new recipe trains for: an algorithm, and a reward, which under SFT and DPO only scores held-out rows."""

    algorithm: str
    reward: str | None = None
    """A built-in name, or `file.py:function`."""
    args: Mapping[str, str | int] = field(default_factory=dict)

    @property
    def rows(self) -> RowFormat:
        return ALGORITHMS[self.algorithm].rows

    def __str__(self) -> str:
        if not self.reward:
            return self.algorithm.upper()
        link = " with" if self.rows == RowFormat.PROMPTS else ", scored by"
        arguments = "".join(f", {key} {value}" for key, value in self.args.items())
        return f"{self.algorithm.upper()}{link} the reward {self.reward}{arguments}"


def propose_goal(sample: DataSample, columns: ColumnChoice) -> tuple[Goal | None, str]:
    """Return the goal that the first rows suggest, and a sentence that says why.

    The goal is None for prompts without answers, since only the user can name a reward for those.
    """
    errors: dict[RowFormat, InputError] = {}

    def try_rows(row_format: RowFormat) -> list[Any]:
        source = {"path": sample.path, "limit": ROWS_TO_PROPOSE_FROM, **sample.options}
        roles = columns.roles()
        if row_format != RowFormat.EXAMPLES:  # Under RL it is a reward's parameter, and there is no reward yet.
            roles.pop("answer", None)
        ignored = sample.to_ignore(columns, row_format)
        data = DataConfig.model_validate({"train": source, "columns": roles, "ignore": ignored})
        try:
            index = RowScan(data.train, data, "data.train", row_format).index
        except InputError as error:
            errors[row_format] = error
            return []
        return [index[number] for number in range(len(index))]

    if not columns.answer and sample.has_tests() and try_rows(RowFormat.PROMPTS):
        return Goal("grpo", "code"), "The rows have unit tests."
    examples = try_rows(RowFormat.EXAMPLES)
    if any(isinstance(row, Document) for row in examples):
        return Goal("sft"), "The data is plain text."
    if not columns.answer and try_rows(RowFormat.PAIRS):
        return Goal("dpo"), "The rows have a chosen and a rejected answer."
    tasks: list[Task] = try_rows(RowFormat.PROMPTS)
    answers = sample.values(columns.answer) if columns.answer else [task.roles.get("answer") for task in tasks]
    answers = [answer for answer in answers if answer not in (None, "")] or list(filter(None, map(_answer, examples)))
    names = [columns.answer] if columns.answer else sample.columns
    reward, description = _propose_reward(answers)
    # Few different numbers are a classifier's labels, unless their column says that they are solutions.
    if examples and are_labels(answers) and not (reward == "math" and columns_named(names, _SOLUTION_COLUMNS)):
        return Goal("sft", "json" if reward == "json" else "exact"), "The rows' answers are labels."
    if reward and (examples or tasks):
        reason = f"The rows have answers that are {description}."
        if tasks and not (examples and (reward == "exact" or columns_named(names, _SFT_COLUMNS))):
            return Goal("grpo", reward), reason
        return Goal("sft", reward if len(examples) > 1 else None), reason  # One row leaves none to score.
    if examples:
        return Goal("sft"), "The rows have answers written out."
    if tasks and not columns.answer:
        return None, "The rows have prompts, and no answers that a built-in reward can check."

    # A format whose columns were found has the error that matters, such as a broken line.
    found = (errors[row_format] for row_format in RowFormat if row_format in errors)
    error = min(found, key=lambda error: isinstance(error, ColumnError))
    if isinstance(error, ColumnError):  # There is no recipe yet in which to set data.columns.
        error.remedy = "Choose the columns with --prompt and --answer."
        is_unknown_format = not (columns or sample.recognized() or sample.has_own_format())
        if is_unknown_format and 'no "prompt" column' in error.problem:  # The user has never spoken of one.
            listing = excerpt(", ".join(map(one_line, sample.columns)), 300)
            error.problem = f"{sample.path}: it is not clear which columns to train on (found: {listing})."
    raise error


def default_algorithm(proposed: Goal | None, reward: str | None = None) -> str:
    """Return the algorithm to offer. A reward that does not compare with an answer implies RL."""
    return proposed.algorithm if proposed and reward in (None, NO_REWARD, *ANSWER_REWARDS) else "grpo"


def default_reward(proposed: Goal | None, algorithm: str) -> str:
    """Return the reward to offer for an algorithm: a built-in name, `NO_REWARD` or `OWN_REWARD`."""
    if proposed and proposed.reward:
        return proposed.reward
    return OWN_REWARD if Goal(algorithm).rows == RowFormat.PROMPTS else NO_REWARD


def parse_reward_argument(name: str, answer: str) -> str | int:
    """Read the answer to one of `REWARD_QUESTIONS`."""
    if name != "target":
        return answer
    if not (answer.isdecimal() and len(answer) < 8 and int(answer)):
        raise InputError("Give a whole number, such as 50.")
    return int(answer)


def _answer(row: ParsedRow) -> str:
    """Return the text of the last turn that a row teaches."""
    chats = [chat for chat in conversations_of(row) if chat.answer_turns]
    return text_of(chats[0].messages[chats[0].answer_turns[-1]]["content"]).strip() if chats else ""


def _propose_reward(answers: list[Any]) -> tuple[str | None, str]:
    """Return the first built-in reward that can check nearly all of the answers, and what those answers are."""
    rewards = {"json": (_is_json, "JSON"), "math": (_is_math, "numbers or formulas"), "exact": (is_short, "short")}
    for reward, (can_check, description) in rewards.items():
        if answers and sum(map(can_check, answers)) >= math.ceil(_MIN_SHARE_OF_ANSWERS * len(answers)):
            return reward, description
    return None, ""


def _is_json(answer: Any) -> bool:
    try:
        return isinstance(answer, dict) or (isinstance(answer, str) and isinstance(json.loads(answer), dict | list))
    except (ValueError, RecursionError):
        return False


def _is_math(answer: Any) -> bool:
    text = str(answer)
    return bool(_NUMBER.fullmatch(text.rpartition("####")[2].strip()) or re.search(r"\\(boxed|d?frac|sqrt)", text))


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
                answer = row.roles.get("answer") if isinstance(row, Task) else _answer(row)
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
