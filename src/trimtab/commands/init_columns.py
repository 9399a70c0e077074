"""For `trimtab init`: reads the first rows of the user's data, and works out which columns to train on."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from statistics import fmean
from typing import Any

from trimtab.core.errors import InputError, did_you_mean
from trimtab.core.records import Row
from trimtab.data.columns import IMAGE_NAMES, columns_named, header_hints, is_chat_column, map_columns, one_line
from trimtab.data.errors import RowError
from trimtab.data.message_formats import is_blank, read_flag
from trimtab.data.readers.base import cells_of
from trimtab.data.readers.text import TextFiles
from trimtab.data.sources import open_tables
from trimtab.data.unmapped_columns import must_be_checked, value_that_skips
from trimtab.recipe.algorithm_specs import RowFormat
from trimtab.recipe.schema import Recipe
from trimtab.rewards.code_tests import has_tests

DEMO_DATA = "demo:train"
ROWS_TO_PROPOSE_FROM = 200
MAX_PROMPT_COLUMNS = 2
"""A recipe has two roles for them: `prompt` and `prompt_suffix`."""
_LABEL_NAMES = ("label", "labels", "class", "category", "sentiment", "intent", "target")
_SHORT_ANSWER_WORDS = 5


@dataclass(frozen=True)
class ColumnChoice:
    """The columns that make the prompt and the answer. What is left empty is recognized by its name, as in any run."""

    prompt: tuple[str, ...] = ()
    """A second column follows the first, after a blank line."""
    answer: str | None = None

    def __bool__(self) -> bool:
        return bool(self.prompt or self.answer)

    def roles(self) -> dict[str, str]:
        """Return the choice as `data.columns`."""
        roles = dict(zip(("prompt", "prompt_suffix"), self.prompt, strict=False))
        return roles | {"answer": self.answer} if self.answer else roles


@dataclass(frozen=True)
class DataSample:
    """The first rows of a source as they are stored, before any column has a role."""

    path: str
    rows: Sequence[Row]
    columns: Sequence[str]
    """Those that can be chosen. Files of plain text have none."""
    options: Mapping[str, str] = field(default_factory=dict)
    """The keys of the source that say how its file is read: `sheet` and `encoding`."""

    @property
    def has_columns_to_choose(self) -> bool:
        is_one_format = self.has_own_format() and len(self.columns) == 1
        return bool(self.columns) and self.path != DEMO_DATA and not is_one_format

    def values(self, column: str) -> list[Any]:
        return [row[column] for row in self.rows if not is_blank(row.get(column))]

    def choose(self, prompt: Sequence[str], answer: str | None) -> ColumnChoice:
        """Check the names that a user gave, in any letter case. What they left out is filled in, if that is clear."""
        if not self.columns:
            raise InputError(f"{self.path} has no columns to choose from.", remedy="Leave out --prompt and --answer.")
        if len(prompt) > MAX_PROMPT_COLUMNS:
            remedy = "To join more, name two, and then give the recipe a function in data.map."
            raise InputError("a prompt can have one or two columns.", key="--prompt", remedy=remedy)
        prompts = tuple(self._find(name, "--prompt") for name in prompt)
        answer = None if answer is None else self._find(answer, "--answer")
        if len({*prompts, answer}) <= len(prompts):
            raise InputError("A column is chosen twice.", remedy="Give each column one role.")
        usual = self.recognized()
        if not prompts:
            prompts = tuple(name for name in usual.prompt if name != answer) or self._longest_text(answer)
        if answer is None and not self._roles(RowFormat.PAIRS) and not self.has_tests():
            answer = usual.answer if usual.answer not in (None, *prompts) else self._label_column(prompts)
        return ColumnChoice(prompts, answer)

    def recognized(self) -> ColumnChoice:
        """Return the prompt and the answer that their names alone identify. A conversation is neither."""
        for row_format, answer_role in ((RowFormat.EXAMPLES, "completion"), (RowFormat.PROMPTS, "answer")):
            roles = self._roles(row_format)
            if "prompt" in roles and not is_chat_column(roles["prompt"]):
                prompts = tuple(roles[role] for role in ("prompt", "prompt_suffix") if role in roles)
                return ColumnChoice(prompts, roles.get(answer_role))
        return ColumnChoice()

    def has_own_format(self) -> bool:
        """Whether the rows are documents, conversations, pairs or verl's, which need no prompt and answer columns."""
        roles = {role for row_format in RowFormat for role in self._roles(row_format)}
        is_pair = "chosen" in roles
        return is_pair or "reward_model" in roles or (not self.recognized() and bool(roles & {"text", "messages"}))

    def guess(self) -> ColumnChoice:
        """Return a classifier's text and label columns, if names do not identify an answer and the values do."""
        usual = self.recognized()
        if self.has_tests():
            return self._programming_task(usual)
        prompts = usual.prompt
        if self.has_own_format():  # A corpus often has a column such as `source`, so only a label's name counts.
            roles = self._roles(RowFormat.EXAMPLES)
            is_corpus = "text" in roles and not self._roles(RowFormat.PAIRS)
            prompts = (roles["text"],) if is_corpus else ()
        elif not columns_named(self.columns, header_hints(RowFormat.PROMPTS, {})) and not usual:
            prompts = self._longest_text(next(iter(columns_named(self.columns, _LABEL_NAMES)), None))
        if usual.answer or not prompts:
            return ColumnChoice()
        answer = self._label_column(prompts, by_name_only=bool(usual) or self.has_own_format())
        answer = answer or self._only_flag(prompts)
        return ColumnChoice(prompts, answer) if answer else ColumnChoice()

    def has_tests(self) -> bool:
        """Whether most rows have unit tests that the `code` reward can run. A run reports those that do not."""
        return 2 * sum(map(has_tests, self.rows)) > len(self.rows)

    def _programming_task(self, usual: ColumnChoice) -> ColumnChoice:
        """Return the prompt of rows that have tests. MBPP's shows its tests, because only they name the function."""
        task = usual.prompt or tuple(columns_named(self.columns, ("text", "task", "description")))[:1]
        shown = columns_named(self.columns, ("test_list",))
        if len(task) == 1 and shown:
            return ColumnChoice((*task, shown[0]))
        return ColumnChoice() if usual else ColumnChoice(task)

    def offered(self, prompt: str | None = None) -> ColumnChoice:
        """Return the choice at which the menus start. Given the `prompt` that a user chose, it has the rest."""
        default = self.guess() or self._usual()
        likely_prompt = () if self.has_own_format() else self._longest_text(None)
        if not (prompt := prompt or next(iter(default.prompt or likely_prompt), None)):
            return ColumnChoice()
        answer = None if self.has_tests() else default.answer if default else self._likely_answer(prompt)
        suffix = [name for name in default.prompt[1:] if name != prompt]
        return ColumnChoice((prompt, *suffix), None if answer == prompt else answer)

    def to_write(self, choice: ColumnChoice) -> ColumnChoice:
        """Return what a recipe has to say of the choice in the menus, which is nothing if a run would make the same."""
        return ColumnChoice() if choice == self._usual() else choice

    def _usual(self) -> ColumnChoice:
        return ColumnChoice() if self.has_own_format() else self.recognized()

    def _likely_answer(self, prompt: str) -> str | None:
        """Return the column to offer as the answer: the likeliest labels, or else the longest other text."""
        labels = [name for name in self._candidates([prompt]) if are_labels(self.values(name))]

        def rank(name: str) -> tuple[bool, bool, int]:
            values = {str(value) for value in self.values(name)}
            return len(values) == 1, not any(char.isalpha() for value in values for char in value), len(values)

        best = min(labels, key=rank) if labels else next(iter(self._longest_text(prompt)), None)
        return self._label_column([prompt]) or best

    def to_ignore(self, choice: ColumnChoice, row_format: RowFormat) -> list[str]:
        """Return the other columns that a run would refuse or act on, although the user has chosen these."""
        roles = self._roles(row_format, choice) if choice else {}
        used = {column for role, column in roles.items() if role != "label"}
        others = [name for name in self.columns if roles and name not in used]
        others = [name for name in others if value_that_skips(name.strip().lower()) is None]
        return [column for column in others if column == roles.get("label") or must_be_checked(column, row_format)]

    def _roles(self, row_format: RowFormat, choice: ColumnChoice | None = None) -> dict[str, str]:
        with suppress(RowError):
            return map_columns(self.columns, row_format, choice.roles() if choice else {}, ())
        return {}

    def _find(self, name: str, flag: str) -> str:
        matches = [name] if name in self.columns else columns_named(self.columns, [name])
        if len(matches) != 1:
            remedy = did_you_mean(name, map(one_line, self.columns))
            raise InputError(f'{self.path} has no column "{name}".', key=flag, remedy=remedy)
        return matches[0]

    def _longest_text(self, answer: str | None) -> tuple[str, ...]:
        texts = {name: [v for v in self.values(name) if isinstance(v, str)] for name in self._candidates([answer])}
        words = {name: fmean(len(text.split()) + len(text) / 100 for text in v) for name, v in texts.items() if v}
        return (max(words, key=words.__getitem__),) if words else ()

    def _label_column(self, prompts: Sequence[str], *, by_name_only: bool = False) -> str | None:
        """Return the one column of short answers that is named like a label, or else the one whose values repeat."""
        short = [name for name in self._candidates(prompts) if (v := self.values(name)) and all(map(_is_label, v))]
        found = columns_named(short, _LABEL_NAMES)
        if not found and not by_name_only:
            found = short if len(self._candidates(prompts)) == 1 else [n for n in short if are_labels(self.values(n))]
        return found[0] if len(found) == 1 else None

    def _only_flag(self, prompts: Sequence[str]) -> str | None:
        """Return the only column beside the prompt if it holds true and false, as a binary classifier's labels do."""
        if len(others := self._candidates(prompts)) != 1 or value_that_skips(others[0].strip().lower()) is not None:
            return None
        flags = {read_flag(value) for value in self.values(others[0])}
        return others[0] if flags == {True, False} and others[0].strip().lower() != "enable_thinking" else None

    def _candidates(self, taken: Collection[str | None]) -> list[str]:
        never = columns_named(self.columns, ("id", "idx", "index", "column_1", "unnamed: 0", *IMAGE_NAMES))
        return [column for column in self.columns if column not in taken and column not in never]


def read_sample(path: str, named: Collection[str] = (), options: Mapping[str, str] | None = None) -> DataSample:
    """Read the first rows. `named` are columns that the user has named, by which a header is told from a title."""
    read = partial(_read_with_hints, path, options or {})
    if named:
        return read([name.strip().lower() for name in named])
    usual = [name for row_format in RowFormat for name in header_hints(row_format, {})]
    sample = read(usual)
    # A label such as "Question" or "Problem" makes its row look like the header.
    is_label = any(column in sample.values(column) for column in columns_named(sample.columns, usual))
    return read(()) if is_label else sample


def _read_with_hints(path: str, options: Mapping[str, str], hints: Collection[str]) -> DataSample:
    train = {"path": path, "limit": ROWS_TO_PROPOSE_FROM, **options}
    (source,) = Recipe(model="any/model", data={"train": train}).data.train  # It explains a bad path or encoding.
    tables = open_tables(source, "data.train", hints, accepts_text=True)
    scanned = (cells_of(row) for table in tables if not isinstance(table, TextFiles) for _, _, row in table.scan())
    rows = [row for row in islice(scanned, ROWS_TO_PROPOSE_FROM) if isinstance(row, dict)]
    return DataSample(path, rows, list(dict.fromkeys(name for row in rows for name in row if name.strip())), options)


def is_short(answer: Any) -> bool:
    return isinstance(answer, list) or len(str(answer).split()) <= _SHORT_ANSWER_WORDS


def are_labels(answers: Sequence[Any]) -> bool:
    """Whether answers are a classifier's: short, and each given twice or more on average."""
    return bool(answers) and all(map(_is_label, answers)) and 2 * len(set(answers)) <= len(answers)


def _is_label(answer: Any) -> bool:
    return isinstance(answer, str | int | float) and is_short(answer)
