"""Proposes an algorithm and a reward for the user's data, for `trimtab init` and the studio."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from trimtab.commands.init_columns import (
    ROWS_TO_PROPOSE_FROM,
    ColumnChoice,
    DataSample,
    are_labels,
    is_short,
)
from trimtab.core.errors import InputError
from trimtab.core.records import Task
from trimtab.core.text import excerpt
from trimtab.data.columns import CHAT_NAMES, columns_named, one_line
from trimtab.data.errors import ColumnError
from trimtab.data.messages import text_of
from trimtab.data.parsed_rows import Document, ParsedRow, conversations_of
from trimtab.preprocess.scan import RowScan
from trimtab.recipe.algorithm_specs import ALGORITHMS, RowFormat
from trimtab.recipe.data import DataConfig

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
_SFT_COLUMNS = (*CHAT_NAMES, "completion", "response", "output")
_SOLUTION_COLUMNS = ("answer", "solution", "ground_truth")
_NUMBER = re.compile(r"[-+$]?(\.\d+|\d+(,\d{3})*(\.\d*)?)(/\d+)?%?")
"""A number that `math` reads as one. It leaves out dates such as 09.03.2024 and 3/9/2024, and decimal commas."""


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
    answers = [answer for answer in answers if answer not in (None, "")] or list(filter(None, map(answer_of, examples)))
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


def answer_of(row: ParsedRow) -> str:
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
