"""The steps of `trimtab init`, as the New page calls them through a `TaskWorker`."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trimtab.commands.check_report import RowText
from trimtab.commands.init import RecipeBuilder, check_model
from trimtab.commands.init_columns import ColumnChoice, DataSample, read_sample
from trimtab.commands.init_goal import (
    NO_REWARD,
    OWN_REWARD,
    REWARD_QUESTIONS,
    Goal,
    default_algorithm,
    default_reward,
    parse_reward_argument,
    propose_goal,
)
from trimtab.commands.init_presets import require_a_fit
from trimtab.commands.init_review import ALGORITHM_DESCRIPTIONS, review_lines, review_warnings, reward_descriptions
from trimtab.core.errors import InputError
from trimtab.core.text import excerpt
from trimtab.data.errors import ColumnError, ReadOptionError
from trimtab.data.readers.base import ReadOptions
from trimtab.recipe.resources import ResourcesConfig
from trimtab.recipe.scalars import resolve_path
from trimtab.recipe.variables import Secrets
from trimtab.runs.log import RunLog
from trimtab.studio.editor.new_recipe import NewRecipeAnswers, NewRecipeChoices
from trimtab.training.resolve import budget_on

_TABLE_ROWS = 4
_QUESTIONS = REWARD_QUESTIONS | {OWN_REWARD: {"use": "Your function, as file.py:function"}}


def list_choices(answers: NewRecipeAnswers) -> NewRecipeChoices:
    """Read the first rows, and propose the columns and the goal. This needs no model."""
    choices = NewRecipeChoices()
    try:
        with _for_the_page():
            _choose(answers, choices)
    except InputError as error:
        choices.problem = str(error)
    return choices


def show_first_row(answers: NewRecipeAnswers) -> tuple[RowText, list[str], str]:
    """Return the first row as the model will see it, the columns that it will not see, and the system prompt."""
    with _for_the_page():
        builder = _builder(answers)
        return builder.first_row(), builder.unused_columns, builder.system


def review_new_recipe(
    answers: NewRecipeAnswers, preset: str, machine: str | None
) -> tuple[str, dict[str, str], list[str]]:
    """Return the text of the recipe for a file in the working folder, its review and its warnings."""
    with _for_the_page():
        builder = _builder(answers)
        offer = builder.offer(preset, budget_on(machine, ResourcesConfig()))
        require_a_fit([offer], "Nothing was written.")
        return builder.text(offer), review_lines(builder, offer), review_warnings(builder, offer)


def _builder(answers: NewRecipeAnswers) -> RecipeBuilder:
    choices = NewRecipeChoices()
    sample, columns = _choose(answers, choices)
    args: dict[str, str | int] = {}
    for name, question in choices.questions.items():
        if not (answer := answers.reward_args.get(name, "").strip()):
            raise InputError(f'Fill in "{question}".')
        args[name] = parse_reward_argument(name, answer)
    reward = str(args.pop("use", choices.reward))
    if not answers.model:
        raise InputError("Name a model.")
    check_model(answers.model)
    goal = Goal(choices.algorithm, None if reward == NO_REWARD else reward, args)
    return RecipeBuilder(Path("recipe.yaml"), answers.model, sample, columns, goal, answers.system)


def _choose(answers: NewRecipeAnswers, choices: NewRecipeChoices) -> tuple[DataSample, ColumnChoice]:
    """Fill in `choices`, in the order of init's questions, so that an error leaves the earlier ones to change."""
    path = Path(resolve_path(answers.data))
    if path.suffix.lower() == ".xlsx" and path.is_file():
        from trimtab.data.readers.excel import ExcelFile

        choices.sheets = ExcelFile(path, ReadOptions()).sheet_names()
    options = {"sheet": answers.sheet, "encoding": answers.encoding}
    sample = read_sample(answers.data, (), {name: value for name, value in options.items() if value})
    choices.columns = sample.columns
    rows = sample.rows[:_TABLE_ROWS]
    choices.cells = [[excerpt(str(row.get(name, "")), 80) for name in sample.columns] for row in rows]
    columns = _choose_columns(answers, sample, choices) if sample.has_columns_to_choose else ColumnChoice()

    proposed, choices.reason = propose_goal(sample, columns)
    choices.algorithms = ALGORITHM_DESCRIPTIONS
    choices.algorithm = answers.algorithm or default_algorithm(proposed)
    choices.rewards = reward_descriptions(choices.algorithm)
    choices.reward = answers.reward or default_reward(proposed, choices.algorithm)
    choices.questions = _QUESTIONS.get(choices.reward, {})
    return sample, columns


def _choose_columns(answers: NewRecipeAnswers, sample: DataSample, choices: NewRecipeChoices) -> ColumnChoice:
    offered = ColumnChoice() if answers.prompt == "" else sample.offered(answers.prompt)
    prompt, suffix, *_ = *offered.prompt, "", ""
    suffix = suffix if answers.suffix is None else answers.suffix
    answer = offered.answer or "" if answers.answer is None else answers.answer
    choices.roles = {"prompt": prompt, "suffix": prompt and suffix, "answer": prompt and answer}
    chosen = [column for column in choices.roles.values() if column]
    if len(set(chosen)) < len(chosen):
        raise InputError("A column is chosen twice.", remedy="Give each column one role.")
    if not prompt:
        return ColumnChoice()
    return sample.to_write(ColumnChoice((prompt, suffix) if suffix else (prompt,), answer or None))


@contextmanager
def _for_the_page() -> Iterator[None]:
    """Make errors name the page's controls, since there is no recipe yet whose keys could be set."""
    try:
        with RunLog(logging.NullHandler(), Secrets("")):
            yield
    except InputError as error:
        if isinstance(error, ColumnError):
            error.remedy = "Choose other columns for the prompt and the answer, or another way to learn."
        elif isinstance(error, ReadOptionError):
            example = "" if error.choices else " Excel on Windows writes cp1252 in Western Europe and the Americas."
            error.remedy = f"Choose it under {error.option.title()}.{example}"
        if error.key == "data.train":
            error.key = None
        raise
