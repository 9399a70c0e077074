"""What a new recipe is to learn, and which goal suits a set of rows."""

import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from trimtab.core.errors import InputError
from trimtab.core.records import Task
from trimtab.data.columns import CHATS, columns_named
from trimtab.preprocess.scan import RowScan
from trimtab.recipe.algorithm_specs import RowFormat
from trimtab.recipe.data import Data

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
    data = Data.model_validate({"train": {"path": path, "limit": _ROWS_READ}})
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
