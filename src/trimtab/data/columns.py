"""Finding columns by name, and saying what a row with other columns would be good for."""

import json
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from trimtab.core.records import Row
from trimtab.data.errors import RowError
from trimtab.data.message_formats import is_blank
from trimtab.recipe.algorithm_specs import RowFormat

PROMPTS = ("prompt", "question", "problem")
CHATS = ("messages", "conversations")
ANSWERS = ("answer", "solution", "ground_truth", "output")
IMAGES = ("image", "images")
COMPLETIONS = ("completion", "response", *ANSWERS)
CHOSEN = ("chosen", "chosen_messages", "chosen_response", "preferred_output")
REJECTED = ("rejected", "rejected_messages", "rejected_response", "non_preferred_output")

Layout = dict[str, str]
"""Role → column."""


def find_column(row: Row, name: str) -> str | None:
    """The column with this name; failing that, with this name in another letter case or with spaces around it."""
    if name in row:
        return name
    matches = columns_named(row, [name.strip().lower()])
    if len(matches) > 1:
        raise RowError(f"the columns {', '.join(matches)} differ only in case or spacing. Rename one.")
    return matches[0] if matches else None


def required_column(row: Row, name: str, role: str) -> str:
    if (column := find_column(row, name)) is None:
        raise missing_column(row, name, role)
    return column


def only_column(row: Row, role: str, *choices: Collection[str]) -> str | None:
    """The column for a role, from the first set of names that the row has any of."""
    for names in choices:
        found = columns_named(row, names)
        if len(found) > 1:
            raise RowError(
                f"the {role} could be {' or '.join(found)} (columns: {', '.join(row)}). Set data.columns.{role}."
            )
        if found:
            return found[0]
    return None


def image_columns(row: Row, given: Layout) -> Layout:
    """A table that joins two data sets may have both usual names, and use one in each row."""
    if any(role in given for role in IMAGES):
        return {}
    return {role: column for role in IMAGES if (column := find_column(row, role)) and column not in given.values()}


def images_beside(row: Row, layout: Layout) -> list[Any]:
    """What the row's image column holds, as a list."""
    filled = {layout[role]: found for role in IMAGES if role in layout and (found := _listed(row[layout[role]]))}
    if len(filled) > 1:
        raise RowError(f"the images could be {' or '.join(filled)}. Set data.columns.image.")
    return next(iter(filled.values()), [])


def _listed(cell: Any) -> list[Any]:
    if isinstance(cell, str) and cell.lstrip().startswith("["):  # A spreadsheet holds a list as text.
        with suppress(ValueError, RecursionError):
            cell = json.loads(cell if '"' in cell else cell.replace("'", '"'))
    return [item for item in (cell if isinstance(cell, list | tuple) else [cell]) if not is_blank(item)]


def columns_named(row: Row, names: Collection[str]) -> list[str]:
    return [column for column in row if column.strip().lower() in names]


def missing_column(row: Row, name: str, role: str, hint: str = "") -> RowError:
    return RowError(f'no "{name}" column (found: {", ".join(row) or "none"}). Set data.columns.{role}.{hint}')


def other_algorithm(row: Row, row_format: RowFormat) -> str:
    """A sentence to end an error with, if the row suits another kind of job than this one."""
    has_prompt = columns_named(row, (*PROMPTS, "instruction"))
    if columns_named(row, (*CHOSEN, *CHATS, "response")) and columns_named(row, REJECTED):
        suited, remedy = RowFormat.PAIRS, "algorithm.name: dpo"
    elif columns_named(row, ("text", *CHATS)) or (has_prompt and columns_named(row, COMPLETIONS)):
        suited, remedy = RowFormat.EXAMPLES, "algorithm.name: sft"
    else:
        suited, remedy = RowFormat.PROMPTS if has_prompt else row_format, "algorithm.name: grpo, with a reward"
    return "" if suited == row_format else f" As they are, these rows suit {remedy}."


def first_column(row: Row, names: Collection[str]) -> str | None:
    """The column with the first of these names that the row has."""
    return next(filter(None, (find_column(row, name) for name in names)), None)
