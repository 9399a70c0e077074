"""The questions of `trimtab init`, in their order. Without a terminal, or with `--yes`, each takes its default."""

import logging
import os
import re
import shlex
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from rich.console import Console
from rich.text import Text

from trimtab.cli import init_view as view
from trimtab.cli.check_view import show_row
from trimtab.cli.init_questions import MenuItem, questions_for
from trimtab.commands.init import RecipeBuilder, check_model
from trimtab.commands.init_columns import DEMO_DATA, ColumnChoice, DataSample, read_sample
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
from trimtab.commands.init_presets import PresetOffer, require_a_fit
from trimtab.commands.init_review import ALGORITHM_DESCRIPTIONS, reward_descriptions
from trimtab.core.errors import InputError
from trimtab.core.text import excerpt, printable
from trimtab.data.errors import ReadOptionError
from trimtab.job.device_budget import DeviceBudget
from trimtab.planner.presets import PRESETS
from trimtab.recipe.algorithm_specs import RowFormat
from trimtab.recipe.resources import ResourcesConfig
from trimtab.recipe.schema import Recipe
from trimtab.recipe.variables import Secrets
from trimtab.runs.log import RunLog
from trimtab.training.resolve import budget_on

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class GivenAnswers:
    """The arguments of `trimtab init`. A question that one of them answers is not asked."""

    file: str
    model: str | None
    data: str | None
    sheet: str | None
    encoding: str | None
    prompt: Sequence[str]
    answer: str | None
    algorithm: str | None
    reward: str | None
    system: str | None
    preset: str | None
    machine: str | None


class Interview:
    """One run of `trimtab init`. Unless `asks` is true, it asks nothing."""

    def __init__(self, given: GivenAnswers, *, asks: bool) -> None:
        self._given, self._asks = given, asks
        self._console = Console(highlight=False)
        self._questions = questions_for(self._console)

    def run(self) -> None:
        given = self._given
        for option in ("file", "model", "data", "sheet", "encoding", "answer", "reward", "machine"):
            if (value := getattr(given, option)) is not None and not value.strip():
                name = "FILE" if option == "file" else f"--{option}"
                raise InputError(f"{name} is empty.", remedy="Give it a value, or leave it out.")
        screen = logging.StreamHandler(sys.stderr)
        with RunLog(screen, Secrets("")):
            budget = budget_on(given.machine, ResourcesConfig())
            screen.setLevel(logging.ERROR)  # The rows are read several times, and `check` reports on them.
            file, overwrite = self._choose_file(given.file)
            builder = self._choose_rows_and_goal(file, self._choose_model())
            offer = self._choose_preset(builder, budget, given.preset)
        view.show_review(self._console, builder, offer)
        if self._asks and not self._questions.confirm(f"Write {file}?", default=True):
            self._say("Nothing was written.")
            return
        builder.write(offer, overwrite=overwrite)
        view.show_next_steps(self._console, builder, offer, given.machine)

    def _choose_file(self, name: str) -> tuple[Path, bool]:
        """Return the file to write, and whether the user has agreed to overwrite it."""
        file = _parse_recipe_path(name)
        while os.path.lexists(file):
            if not self._asks:
                problem = f"{file} exists, and is never overwritten without asking."
                raise InputError(problem, remedy="Name another file, or remove it.")
            if self._questions.confirm(f"{file} exists. Overwrite it?", default=False):
                return file, True
            file = self._ask("Another name", None, _parse_recipe_path, is_path=True)
        return file, False

    def _choose_model(self) -> str:
        def accept(model: str) -> str:
            with self._spinner("Reading the model's configuration"):
                check_model(model)
            return model

        hint = "The model: a hub id, a model folder or an adapter folder."
        return self._ask_unless_given(self._given.model, "Model", hint, Recipe.load("demo").model, accept)

    def _choose_rows_and_goal(self, file: Path, model: str) -> RecipeBuilder:
        """Ask for the data, its columns and the goal, and ask again until the user accepts the row that they give."""
        given = self._given

        def accept(data: str) -> tuple[DataSample, ColumnChoice | None]:
            named = [*given.prompt, given.answer] if given.answer else given.prompt
            sample = self._read_sample(data, named)
            return sample, sample.choose(given.prompt, given.answer) if named else None

        hint = "The data: a file of rows, a folder of text or source files, or a hub dataset."
        data, asks_for_data = DEMO_DATA, True
        while True:
            if asks_for_data:
                sample, columns = self._ask_unless_given(given.data, "Data", hint, data, accept)
            data, asked_before = sample.path, self._questions.menus_shown
            try:
                builder = self._builder_for(file, model, sample, columns)
            except InputError as error:
                _name_the_option(error)
                if not self._asks or (given.data and self._questions.menus_shown == asked_before):
                    raise  # There is no other answer to give.
                self._complain(error)
                asks_for_data = True
                continue
            if self._questions.menus_shown == asked_before or self._questions.confirm("Is that right?", default=True):
                return builder
            asks_for_data = len(sample.columns) < 2 or sample.path == DEMO_DATA  # There are no columns to choose.

    def _read_sample(self, data: str, named: Sequence[str]) -> DataSample:
        given = {"sheet": self._given.sheet, "encoding": self._given.encoding}
        options = {name: value for name, value in given.items() if value}
        try:
            with self._spinner("Reading the first rows"):
                return read_sample(data, named, options)
        except ReadOptionError as error:
            if not self._asks:
                _name_the_option(error)
                raise
            sheets = dict.fromkeys(error.choices, "")
        if not sheets:
            self._say(f"{data} is not UTF-8. Excel on Windows saves as cp1252 in Western Europe and the Americas.")
            return self._ask("Encoding", "cp1252", lambda name: read_sample(data, named, options | {"encoding": name}))
        return read_sample(data, named, options | {"sheet": self._select("Which sheet?", sheets, next(iter(sheets)))})

    def _builder_for(self, file: Path, model: str, sample: DataSample, columns: ColumnChoice | None) -> RecipeBuilder:
        if columns is None:
            columns = self._choose_columns(sample)
        elif not (self._given.prompt and self._given.answer):
            self._say(f"In {sample.path}, {view.describe_columns(columns)}.")
        with self._spinner("Reading the first rows"):
            proposed, reason = propose_goal(sample, columns)
        goal = self._choose_goal(sample, proposed, reason)
        with self._spinner("Checking the rows"):
            builder = RecipeBuilder(file, model, sample, columns, goal, self._given.system)
            row = builder.first_row()
        show_row(self._console, row, Secrets(""))
        if unused := builder.unused_columns:
            self._say(f"\nThe model does not see these columns: {excerpt(', '.join(unused), 300)}.")
            if not self._asks and not columns and not sample.recognized():
                self._say("To train on one, choose the columns with --prompt and --answer.")
        return builder

    def _choose_columns(self, sample: DataSample) -> ColumnChoice:
        guess = sample.guess()
        if not self._asks:
            if guess:
                self._say(f"It looks as if {view.describe_columns(guess)}. --prompt and --answer choose others.")
            return guess
        if not sample.has_columns_to_choose:
            return ColumnChoice()
        has_format, free = sample.has_own_format(), list(sample.columns)

        def pick(question: str, default: str | None, instead: str | None) -> str | None:
            if not free:
                return None
            items = [MenuItem(name, " | ".join(map(str, sample.values(name)[:3]))) for name in free]
            items += [MenuItem("(none)", instead)] if instead else []
            position = free.index(default) if default in free else len(free) if instead else 0
            position = self._questions.select(question, items, position)
            return free.pop(position) if position < len(free) else None

        self._say("")
        as_they_are = "Use the rows as they are: as plain text, conversations or pairs" if has_format else None
        likely_prompt = next(iter(sample.offered().prompt), None)
        if not (prompt := pick("Which column is the prompt?", likely_prompt, as_they_are)):
            return ColumnChoice()
        default = sample.offered(prompt)
        answer = pick("Which column is the answer?", default.answer, "A reward will score the replies without one")
        suffix = pick("Add a second column to the prompt?", next(iter(default.prompt[1:]), None), "No other column")
        return sample.to_write(ColumnChoice((prompt, suffix) if suffix else (prompt,), answer))

    def _choose_goal(self, sample: DataSample, proposed: Goal | None, reason: str) -> Goal:
        algorithm, reward = self._given.algorithm, self._given.reward
        default = default_algorithm(proposed, reward)
        if self._asks and not algorithm:
            self._say(f"\n{reason}")
            algorithm = self._select("How should the model learn?", ALGORITHM_DESCRIPTIONS, default)
        algorithm = algorithm or default
        is_rl = Goal(algorithm).rows == RowFormat.PROMPTS
        if self._asks and not reward and (is_rl or sample.columns):
            question = "What earns the reward?" if is_rl else "Which reward should score the held-out rows?"
            reward = self._select(question, reward_descriptions(algorithm), default_reward(proposed, algorithm))
        reward = reward or default_reward(proposed, algorithm)
        if is_rl and (reward == NO_REWARD or (reward == OWN_REWARD and not self._asks)):
            remedy = "Name an answer column with --answer, or a reward with --reward."
            raise InputError(f"{sample.path}: {reason} {algorithm.upper()} needs a reward.", remedy=remedy)
        goal = self._with_arguments(algorithm, reward)
        if not self._asks:
            self._say(f"{reason} So the goal is {goal}." if goal == proposed else f"The goal is {goal}.")
        return goal

    def _with_arguments(self, algorithm: str, reward: str) -> Goal:
        """Return the goal with this reward, after asking for the reward's arguments."""
        if reward == NO_REWARD:
            return Goal(algorithm)
        if not self._asks:
            return Goal(algorithm, reward)
        if reward == OWN_REWARD:
            return Goal(algorithm, self._ask("Your function, as file.py:function", None, str, is_path=True))
        questions = REWARD_QUESTIONS.get(reward, {})
        args = {key: self._ask(text, None, partial(parse_reward_argument, key)) for key, text in questions.items()}
        return Goal(algorithm, reward, args)

    def _choose_preset(self, builder: RecipeBuilder, budget: DeviceBudget, given: str | None) -> PresetOffer:
        offers = {}
        for name in [given] if given else PRESETS:
            with self._spinner(f"Planning the {name} preset"):
                offers[name] = builder.offer(name, budget)
        with self._spinner("Looking for changes that would fit"):
            require_a_fit(list(offers.values()), "Nothing was written.")
        fitting = [name for name, offer in offers.items() if offer.fitted.plan.fits]
        default = "balanced" if "balanced" in fitting else fitting[0]
        view.show_presets(self._console, list(offers.values()), default)
        asks = self._asks and len(fitting) > 1
        return offers[self._select("Which preset?", dict.fromkeys(fitting, ""), default) if asks else default]

    def _ask_unless_given(
        self, given: str | None, question: str, hint: str, default: str, accept: Callable[[str], T]
    ) -> T:
        if given is None and self._asks:
            self._say(f"\n{hint}")
            return self._ask(question, default, accept, is_path=True)
        if given is None:
            self._say(f"No --{question.lower()} was given, so it is the demo's: {default}.")
        return accept(given or default)

    def _ask(self, question: str, default: str | None, accept: Callable[[str], T], *, is_path: bool = False) -> T:
        """Ask until `accept` takes the answer. It refuses one by raising `InputError`."""
        while True:
            try:
                if not (answer := self._questions.text(question, default, is_path=is_path).strip() or default):
                    raise InputError("This needs an answer.", remedy="Ctrl-C leaves without writing anything.")
                return accept(_unquoted(answer) if is_path else answer)
            except InputError as error:
                self._complain(error)
                default = None  # After a mistyped name, Enter must not choose the demo's.

    def _select(self, question: str, descriptions: dict[str, str], default: str) -> str:
        items = [MenuItem(*entry) for entry in descriptions.items()]
        return items[self._questions.select(question, items, list(descriptions).index(default))].name

    def _complain(self, error: InputError) -> None:
        self._console.print(Text(printable(str(error)), "red"))

    def _spinner(self, label: str) -> AbstractContextManager[object]:
        return self._console.status(label) if self._console.is_interactive else nullcontext()

    def _say(self, text: str) -> None:
        self._console.print(Text(printable(text)), soft_wrap=True)


def _name_the_option(error: InputError) -> None:
    """Make the advice for a file that needs a sheet or an encoding name the flag, since there is no recipe yet."""
    if isinstance(error, ReadOptionError):
        example = shlex.quote(next(iter(error.choices), "cp1252"))
        error.remedy = f"Name its {error.option}, as in --{error.option} {example}."


def _unquoted(path: str) -> str:
    """Remove the quotes or backslashes with which a terminal writes the path of a file that is dropped on it."""
    if not os.path.lexists(path) and re.search(r"""^['"]|\\[ ()&']""", path):
        with suppress(ValueError):
            (path,) = shlex.split(path)
    return path


def _parse_recipe_path(name: str) -> Path:
    file = Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    if os.path.isdir(file) or name.endswith(("/", os.sep)):  # noqa: PTH112 (Path.is_dir raises for a long name)
        raise InputError(f"{name} is a folder.", remedy=f"Name a file, such as {file / 'recipe.yaml'}.")
    if file.suffix.lower() == ".json":
        problem = f"{name}: JSON has no comments, so the recipe is YAML."
        raise InputError(problem, remedy=f"Name it {file.with_suffix('.yaml')}.")
    return file
