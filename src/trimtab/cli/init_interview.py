"""The questions of `trimtab init`, in their order. Without a terminal, or with `--yes`, each takes its default."""

import logging
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TypeVar

from rich.console import Console
from rich.text import Text

from trimtab.cli import init_view as view
from trimtab.commands.init import DEMO_DATA, Goal, PresetOffer, RecipeBuilder, check_model, propose_goal
from trimtab.core.errors import DoesNotFitError, InputError, did_you_mean
from trimtab.core.text import printable
from trimtab.job.device_budget import DeviceBudget
from trimtab.planner.plan import make_plan
from trimtab.planner.presets import PRESETS
from trimtab.recipe.resources import ResourcesConfig
from trimtab.recipe.schema import Recipe
from trimtab.recipe.variables import Secrets
from trimtab.runs.log import RunLog
from trimtab.training.resolve import budget_on

T = TypeVar("T")

_REWARD_QUESTIONS = {
    "regex": {"pattern": "Regular expression"},
    "length": {"target": "Length in tokens"},
    "judge": {"base_url": "The endpoint's URL", "model": "The judge's name there", "rubric": "What it should reward"},
}


class Interview:
    """One run of `trimtab init`. Unless `asks` is true, it asks nothing."""

    def __init__(self, *, asks: bool) -> None:
        self._asks = asks
        self._console = Console(highlight=False)

    def run(self, name: str, model: str | None, data: str | None, preset: str | None, machine: str | None) -> None:
        for option, value in {"FILE": name, "--model": model, "--data": data, "--machine": machine}.items():
            if value is not None and not value.strip():
                raise InputError(f"{option} is empty.", remedy="Give it a value, or leave it out.")
        screen = logging.StreamHandler(sys.stderr)
        with RunLog(screen, Secrets("")):
            budget = budget_on(machine, ResourcesConfig())
            screen.setLevel(logging.ERROR)  # The rows are read several times, and `check` reports on them.
            file, overwrite = self._choose_file(name)
            builder = self._choose_data_and_goal(file, self._choose_model(model), data)
            offer = self._choose_preset(builder, budget, preset)
        view.show_review(self._console, builder, offer)
        if self._asks and not self._ask(f"Write {file}?", "yes", _parse_yes_or_no):
            self._say("Nothing was written.")
            return
        builder.write(offer, overwrite=overwrite)
        view.show_next_steps(self._console, builder, offer, machine)

    def _choose_file(self, name: str) -> tuple[Path, bool]:
        """Return the file to write, and whether the user has agreed to overwrite it."""
        file = _parse_recipe_path(name)
        while os.path.lexists(file):
            if not self._asks:
                problem = f"{file} exists, and is never overwritten without asking."
                raise InputError(problem, remedy="Name another file, or remove it.")
            if self._ask(f"{file} exists. Overwrite it?", "no", _parse_yes_or_no):
                return file, True
            file = self._ask("Another name", None, _parse_recipe_path)
        return file, False

    def _choose_model(self, given: str | None) -> str:
        def accept(model: str) -> str:
            with self._spinner("Reading the model's configuration"):
                check_model(model)
            return model

        hint = "The model: a hub id, a model folder or an adapter folder."
        return self._ask_unless_given(given, "Model", hint, Recipe.load("demo").model, accept)

    def _choose_data_and_goal(self, file: Path, model: str, given: str | None) -> RecipeBuilder:
        def accept(data: str) -> tuple[str, Goal | None, str]:
            with self._spinner("Reading the first rows"):
                return data, *propose_goal(data)

        def builder_for(goal: Goal) -> RecipeBuilder:
            with self._spinner("Checking the rows"):
                return RecipeBuilder(file, model, data, goal)

        hint = "The data: a file of rows, a folder of text or source files, or a hub dataset."
        data, proposed, reason = self._ask_unless_given(given, "Data", hint, DEMO_DATA, accept)
        default = (proposed.reward or proposed.algorithm) if proposed else "function"
        if self._asks:
            view.show_goals(self._console, reason, default)
            return self._ask("Goal", default, lambda answer: builder_for(self._complete_goal(answer)))
        if proposed is None:
            remedy = "Add an answer column, or choose a reward: run init in a terminal."
            raise InputError(f"{data}: {reason}", remedy=remedy)
        self._say(f"{reason} So the goal is {default}.")
        return builder_for(proposed)

    def _complete_goal(self, answer: str) -> Goal:
        """Return the goal that an answer names, after asking for the arguments of its reward."""
        name = answer if ".py:" in answer else _parse_choice(answer, list(view.GOAL_DESCRIPTIONS))
        if name in ("sft", "dpo"):
            return Goal(name)
        if name == "function":
            return Goal("grpo", self._ask("Your function, as file.py:function", None, str))
        args: dict[str, str | int] = {}
        for key, question in _REWARD_QUESTIONS.get(name, {}).items():
            accept: Callable[[str], str | int] = _parse_count if key == "target" else str
            args[key] = self._ask(question, None, accept)
        return Goal("grpo", name, args)

    def _choose_preset(self, builder: RecipeBuilder, budget: DeviceBudget, given: str | None) -> PresetOffer:
        offers = {}
        for name in [given] if given else PRESETS:
            with self._spinner(f"Planning the {name} preset"):
                offers[name] = builder.offer(name, budget)
        if not (fitting := [name for name, offer in offers.items() if offer.fitted.plan.fits]):
            smallest = min(offers.values(), key=lambda offer: offer.fitted.plan.peak_bytes)
            with self._spinner("Looking for changes that would fit"):
                plan = make_plan(smallest.fitted.job).plan
            raise DoesNotFitError(view.describe_no_fit(smallest, plan, is_only_preset=given is not None))

        def accept(answer: str) -> PresetOffer:
            if (name := _parse_choice(answer, list(offers))) not in fitting:
                raise InputError(f"{name} does not fit.", remedy=f"Choose from: {', '.join(fitting)}.")
            return offers[name]

        default = "balanced" if "balanced" in fitting else fitting[0]
        view.show_presets(self._console, list(offers.values()), default)
        return self._ask("Preset", default, accept) if self._asks and not given else offers[default]

    def _ask_unless_given(
        self, given: str | None, question: str, hint: str, default: str, accept: Callable[[str], T]
    ) -> T:
        if given is None and self._asks:
            self._say(f"\n{hint}")
            return self._ask(question, default, accept)
        if given is None:
            self._say(f"No --{question.lower()} was given, so it is the demo's: {default}.")
        return accept(given or default)

    def _ask(self, question: str, default: str | None, accept: Callable[[str], T]) -> T:
        """Ask until `accept` takes the answer. It refuses one by raising `InputError`."""
        prompt = Text.assemble((printable(question), "bold"), f" [{default}]: " if default else ": ")
        while True:
            try:
                answer = self._console.input(prompt).strip() or default
            except (EOFError, KeyboardInterrupt):
                self._console.print()
                raise KeyboardInterrupt from None
            try:
                if not answer:
                    raise InputError("This needs an answer.", remedy="Ctrl-C leaves without writing anything.")
                return accept(answer)
            except InputError as error:
                self._console.print(Text(printable(str(error)), "red"))

    def _spinner(self, label: str) -> AbstractContextManager[object]:
        return self._console.status(label) if self._console.is_terminal else nullcontext()

    def _say(self, text: str) -> None:
        self._console.print(Text(printable(text)), soft_wrap=True)


def _parse_recipe_path(name: str) -> Path:
    file = Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    if os.path.isdir(file) or name.endswith(("/", os.sep)):  # noqa: PTH112 (Path.is_dir raises for a long name)
        raise InputError(f"{name} is a folder.", remedy=f"Name a file, such as {file / 'recipe.yaml'}.")
    if file.suffix.lower() == ".json":
        problem = f"{name}: JSON has no comments, so the recipe is YAML."
        raise InputError(problem, remedy=f"Name it {file.with_suffix('.yaml')}.")
    return file


def _parse_choice(answer: str, names: Sequence[str]) -> str:
    """Return the name that an answer gives, by itself or by its number in the list."""
    spellings = {str(number): name for number, name in enumerate(names, 1)} | {name: name for name in names}
    if answer.lower() not in spellings:
        raise InputError(f"{answer} is not in the list.", remedy=did_you_mean(answer, names))
    return spellings[answer.lower()]


def _parse_yes_or_no(answer: str) -> bool:
    if answer.lower() not in ("y", "yes", "n", "no"):
        raise InputError("Answer yes or no.")
    return answer.lower().startswith("y")


def _parse_count(answer: str) -> int:
    if not (answer.isdecimal() and len(answer) < 8 and int(answer)):
        raise InputError("Give a whole number, such as 50.")
    return int(answer)
