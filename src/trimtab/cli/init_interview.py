"""The questions of `trimtab init`, in their order. Where none may be asked, each takes its default."""

import logging
import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TypeVar

from rich.console import Console
from rich.text import Text

from trimtab.cli import init_view as view
from trimtab.cli.questions import agrees, ask, chosen
from trimtab.commands.init import DEMO_ROWS, Draft, Goal, Offer, check_model, propose_goal, target_for
from trimtab.core.errors import DoesNotFitError, InputError
from trimtab.core.text import printable
from trimtab.job.device_budget import DeviceBudget
from trimtab.planner.plan import make_plan
from trimtab.planner.presets import PRESETS
from trimtab.recipe.schema import Recipe
from trimtab.recipe.variables import Secrets
from trimtab.runs.log import RunLog

T = TypeVar("T")

_ARGUMENTS = {
    "regex": {"pattern": "Regular expression"},
    "length": {"target": "Length in tokens"},
    "judge": {"base_url": "The endpoint's URL", "model": "The judge's name there", "rubric": "What it should reward"},
}


class Interview:
    def __init__(self, *, asks: bool) -> None:
        self._asks, self._console = asks, Console(highlight=False)

    def run(self, name: str, model: str | None, data: str | None, preset: str | None, machine: str | None) -> None:
        for option, value in {"FILE": name, "--model": model, "--data": data, "--machine": machine}.items():
            if value is not None and not value.strip():
                raise InputError(f"{option} is empty. Give it a value, or leave it out.")
        screen = logging.StreamHandler(sys.stderr)
        with RunLog(screen, Secrets("")):
            target = target_for(machine)
            screen.setLevel(logging.ERROR)  # The rows are read several times, and `check` reports on them.
            file, overwrite = self._destination(name)
            draft = self._draft(file, self._model(model), data)
            offer = self._offer(draft, target, preset)
        view.show_review(self._console, draft, offer)
        if self._asks and not ask(self._console, f"Write {file}?", "yes", agrees):
            self._say("Nothing was written.")
            return
        draft.write(offer, overwrite=overwrite)
        view.show_next(self._console, draft, offer, machine)

    def _destination(self, name: str) -> tuple[Path, bool]:
        """The file, and whether the user has agreed to lose what it holds."""
        file = _recipe_path(name)
        while os.path.lexists(file):
            if not self._asks:
                raise InputError(f"{file} exists, and is never overwritten unasked. Name another file, or remove it.")
            if ask(self._console, f"{file} exists. Overwrite it?", "no", agrees):
                return file, True
            file = ask(self._console, "Another name", None, _recipe_path)
        return file, False

    def _model(self, given: str | None) -> str:
        def accept(model: str) -> str:
            with self._working("Reading the model's configuration"):
                check_model(model)
            return model

        hint = "The model: a hub id, a model folder or an adapter folder."
        return self._settle(given, "Model", hint, Recipe.load("demo").model, accept)

    def _draft(self, file: Path, model: str, given: str | None) -> Draft:
        def read(data: str) -> tuple[str, Goal | None, str]:
            with self._working("Reading the first rows"):
                return data, *propose_goal(data)

        def drafted(goal: Goal) -> Draft:
            with self._working("Checking the rows"):
                return Draft(file, model, data, goal)

        hint = "The data: a file of rows, a folder of text or source files, or a hub dataset."
        data, proposed, seen = self._settle(given, "Data", hint, DEMO_ROWS, read)
        default = (proposed.reward or proposed.algorithm) if proposed else "function"
        if self._asks:
            view.show_goals(self._console, seen, default)
            return ask(self._console, "Goal", default, lambda answer: drafted(self._goal(answer)))
        if proposed is None:
            raise InputError(f"{data}: {seen} Add an answer column, or choose a reward: run init in a terminal.")
        self._say(f"{seen} So the goal is {default}.")
        return drafted(proposed)

    def _goal(self, answer: str) -> Goal:
        name = answer if ".py:" in answer else chosen(answer, list(view.GOALS))
        if name in ("sft", "dpo"):
            return Goal(name)
        if name == "function":
            return Goal("grpo", ask(self._console, "Your function, as file.py:function", None, str))
        args: dict[str, str | int] = {}
        for key, question in _ARGUMENTS.get(name, {}).items():
            accept: Callable[[str], str | int] = _count if key == "target" else str
            args[key] = ask(self._console, question, None, accept)
        return Goal("grpo", name, args)

    def _offer(self, draft: Draft, target: DeviceBudget, preset: str | None) -> Offer:
        offers = {}
        for name in [preset] if preset else PRESETS:
            with self._working(f"Planning the {name} preset"):
                offers[name] = draft.offer(name, target)
        if not (fitting := [name for name, offer in offers.items() if offer.sized.plan.fits]):
            smallest = min(offers.values(), key=lambda offer: offer.sized.plan.peak_bytes)
            with self._working("Looking for changes that would fit"):
                plan = make_plan(smallest.sized.job).plan
            raise DoesNotFitError(view.refusal(smallest, plan, only=preset is not None))

        def accept(answer: str) -> Offer:
            if (name := chosen(answer, list(offers))) not in fitting:
                raise InputError(f"{name} does not fit. Choose from: {', '.join(fitting)}.")
            return offers[name]

        default = "balanced" if "balanced" in fitting else fitting[0]
        view.show_presets(self._console, list(offers.values()), default)
        return ask(self._console, "Preset", default, accept) if self._asks and not preset else offers[default]

    def _settle(self, given: str | None, question: str, hint: str, default: str, accept: Callable[[str], T]) -> T:
        if given is None and self._asks:
            self._say(f"\n{hint}")
            return ask(self._console, question, default, accept)
        if given is None:
            self._say(f"No --{question.lower()} was given, so it is the demo's: {default}.")
        return accept(given or default)

    def _working(self, what: str) -> AbstractContextManager[object]:
        return self._console.status(what) if self._console.is_terminal else nullcontext()

    def _say(self, text: str) -> None:
        self._console.print(Text(printable(text)), soft_wrap=True)


def _recipe_path(name: str) -> Path:
    file = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's raises for an unknown user)
    if os.path.isdir(file) or name.endswith(("/", os.sep)):  # noqa: PTH112 (Path's raises for a long name)
        raise InputError(f"{name} is a folder. Name a file, such as {file / 'recipe.yaml'}.")
    if file.suffix.lower() == ".json":
        raise InputError(f"{name}: JSON has no comments, so the recipe is YAML. Name it {file.with_suffix('.yaml')}.")
    return file


def _count(answer: str) -> int:
    if not (answer.isdecimal() and len(answer) < 8 and int(answer)):
        raise InputError("Give a whole number, such as 50.")
    return int(answer)
