"""Finding columns by name, and saying what a row with other columns would be good for."""

from collections.abc import Callable, Collection, Mapping

from trimtab.core.records import Row
from trimtab.data.table import RowError

PROMPTS = ("prompt", "question", "problem")
CHATS = ("messages", "conversations")
ANSWERS = ("answer", "solution", "ground_truth", "output")
COMPLETIONS = ("completion", "response", *ANSWERS)

Layout = dict[str, str]
"""Role → column."""


class KnownLayouts:
    """Rows of one file mostly share their columns, so each set of columns is worked out once."""

    def __init__(self, columns: Mapping[str, str], complete: Callable[[Row, Layout], Layout]) -> None:
        """`complete` adds the roles that `columns` leaves open."""
        self._columns, self._complete = columns, complete
        self._known: dict[tuple[str, ...], Layout] = {}

    def of(self, row: Row) -> Layout:
        names = tuple(row)
        if names not in self._known:
            if not all(isinstance(name, str) for name in names):
                raise RowError("column names must be text.")
            if len(self._known) > 1000:
                self._known.clear()
            given = {role: required_column(row, name, role) for role, name in self._columns.items()}
            self._known[names] = self._complete(row, given)
        return self._known[names]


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


def columns_named(row: Row, names: Collection[str]) -> list[str]:
    return [column for column in row if column.strip().lower() in names]


def missing_column(row: Row, name: str, role: str, hint: str = "") -> RowError:
    return RowError(f'no "{name}" column (found: {", ".join(row) or "none"}). Set data.columns.{role}.{hint}')


def other_algorithm(row: Row, kind: str) -> str:
    """A sentence to end an error with, if the row suits another kind of job than this one."""
    has_prompt = columns_named(row, (*PROMPTS, "instruction"))
    if columns_named(row, ["chosen"]) and columns_named(row, ["rejected"]):
        suited, remedy = "dpo", "algorithm.name: dpo"
    elif columns_named(row, ("text", *CHATS)) or (has_prompt and columns_named(row, COMPLETIONS)):
        suited, remedy = "sft", "algorithm.name: sft"
    else:
        suited, remedy = "rl" if has_prompt else kind, "algorithm.name: grpo, with a reward"
    return "" if suited == kind else f" As they are, these rows suit {remedy}."
