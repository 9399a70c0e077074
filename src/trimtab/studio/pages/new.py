"""The New page, which asks the questions of `trimtab init`, and opens the recipe that it would write."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from nicegui import ui

from trimtab.core.errors import InputError, TrimtabError
from trimtab.core.text import excerpt, printable
from trimtab.recipe.registry import format_suffix
from trimtab.recipe.schema import Recipe
from trimtab.studio.draft import recipe_file_name
from trimtab.studio.editor.new_recipe import (
    UPLOAD_SUFFIXES,
    NewRecipeAnswers,
    NewRecipeChoices,
    find_data_files,
    store_upload,
)
from trimtab.studio.state import Studio
from trimtab.studio.views.dialogs import confirm_discard
from trimtab.studio.views.elements import (
    Region,
    box,
    button,
    card,
    confirm,
    dialog,
    dropdown,
    file_picker,
    key_values,
    labeled,
    notice,
    notify_errors,
    set_class,
    spinner,
    text,
    text_input,
)
from trimtab.studio.views.frame import frame
from trimtab.studio.views.page_words import in_page_words
from trimtab.studio.views.plan_panel import PRESET_LABELS, machine_picker
from trimtab.studio.views.preview import draw_row_text

_TASKS = "trimtab.studio.new_recipe_tasks"
_ROLES = {"prompt": "Prompt", "suffix": "Add to the prompt", "answer": "Answer"}
_ENCODINGS = ("cp1252", "cp1250", "cp1251", "shift_jis", "gb18030", "big5", "euc_kr")
_MAX_TABLE_COLUMNS = 40


class NewRecipePage:
    """Shows what init proposes after each answer. The answers are the studio's, so they outlast the page."""

    def __init__(self, studio: Studio) -> None:
        self._studio = studio
        if not studio.new_recipe.model:
            self._answer(model=Recipe.load("demo").model)
        self._shown: NewRecipeAnswers | None = None
        self._proposed_system = ""
        with frame("Recipe", "New recipe") as heading:
            with heading:
                box("grow")
                button("Open the demo", self._open_demo, "science")
            self._draw_data()
            with box("halves top-aligned") as self._rest:
                self._draw_goal()
                with box("stack loose"):
                    with card("The first row, as the model will see it"):
                        self._row = box("stack first-row")
                    self._draw_size()
        self._rest.set_visibility(False)
        ui.timer(0.2, self._update)

    def _answer(self, **changes: Any) -> None:
        self._studio.new_recipe = replace(self._studio.new_recipe, **changes)

    def _draw_data(self) -> None:
        with card("Your data", "A spreadsheet, a file of rows, a folder of text, or a Hub dataset"):
            with box("line"):
                self._path = text_input("Data", printable(self._studio.new_recipe.data), "A path or a Hub id")
                self._path.classes("grow").on("change", lambda event: self._choose_data(event.args.strip()))
                file_picker(button("Upload", icon="upload", kind="primary"), ",".join(UPLOAD_SUFFIXES), self._upload)
            if files := find_data_files():
                with box("line"):
                    text("In this folder:", "muted")
                    for file in files:
                        button(excerpt(file, 40), partial(self._choose_data, file), kind="small")
            text(f"An upload is saved in {Path.cwd()}.", "muted")
            self._reading = spinner("Reading the first rows").set_visibility(False)
            self._columns = Region(self._draw_columns)

    def _choose_data(self, path: str) -> None:
        self._path.set_value(printable(path))
        if path != (old := self._studio.new_recipe).data:
            self._studio.new_recipe = NewRecipeAnswers(data=path, model=old.model, system=old.system or None)
        else:
            self._shown = None  # The file may have been corrected.

    def _upload(self, name: str, content: bytes) -> None:
        self._choose_data(store_upload(name, content))

    def _draw_columns(self, data: str, choices: NewRecipeChoices) -> None:
        answers = self._studio.new_recipe
        other_table = dict.fromkeys([*_ROLES, "algorithm", "reward"])
        if choices.cells:
            _draw_table(choices.columns[:_MAX_TABLE_COLUMNS], choices.cells, choices.roles)
        with box("fields"):
            if len(choices.sheets) > 1:
                sheets = {"": "The one with the rows"} | {name: name for name in choices.sheets}
                self._draw_menu("Sheet", "sheet", sheets, answers.sheet, other_table)
            is_text = format_suffix(data) in UPLOAD_SUFFIXES and format_suffix(data) not in (".xlsx", ".parquet")
            if is_text:
                encodings = {"": "UTF-8 or UTF-16"} | {name: name for name in _ENCODINGS}
                self._draw_menu("Encoding", "encoding", encodings, answers.encoding, other_table)
            for role, column in choices.roles.items():
                if role == "prompt" or choices.roles["prompt"]:
                    none = "None: use the rows as they are" if role == "prompt" else "None"
                    options = {name: name for name in choices.columns} | {"": none}
                    self._draw_menu(_ROLES[role], role, options, column, {"algorithm": None, "reward": None})
        if choices.problem:
            notice(choices.problem)

    def _draw_menu(
        self, label: str, name: str, options: Mapping[str, str], value: str, reset: Mapping[str, None]
    ) -> None:
        """Draw the menu for one answer. A choice in it leaves those in `reset` to be proposed again."""
        with labeled(label):
            menu = dropdown(label, options, value if value in options else None)
            menu.on_value_change(lambda: self._answer(**{**reset, name: menu.value}))

    def _draw_goal(self) -> None:
        def on_system() -> None:
            if self._system.value != self._proposed_system or self._studio.new_recipe.system is not None:
                self._answer(system=self._system.value)

        answers = self._studio.new_recipe
        with card("What to learn"):
            with labeled("Model"):
                model = text_input("Model", printable(answers.model))
                model.on("change", lambda event: self._answer(model=event.args.strip()))
                text("A Hub id, a model folder or an adapter folder.", "help")
            self._goal = Region(self._draw_goal_menus)
            with labeled("System prompt"):
                self._system = text_input("System prompt", answers.system or "", "None", multiline=True)
                self._system.props("debounce=600").on_value_change(on_system)

    def _draw_goal_menus(self, choices: NewRecipeChoices) -> None:
        def on_argument(name: str, event: Any) -> None:
            self._answer(reward_args={**self._studio.new_recipe.reward_args, name: event.args})

        text(choices.reason, "muted")
        algorithms = {name: f"{name.upper()}: {about}" for name, about in choices.algorithms.items()}
        self._draw_menu("How the model learns", "algorithm", algorithms, choices.algorithm, {"reward": None})
        rewards = {name: f"{name}: {about}" for name, about in choices.rewards.items()}
        label = "Score of the held-out rows" if "none" in rewards else "Reward"
        self._draw_menu(label, "reward", rewards, choices.reward, {})
        for name, question in choices.questions.items():
            with labeled(question):
                given = self._studio.new_recipe.reward_args.get(name, "")
                text_input(question, given).on("change", partial(on_argument, name))

    def _draw_size(self) -> None:
        with card("Size"), box("stack"):
            with box("fields"):
                with labeled("Preset"):
                    self._preset = dropdown("Preset", PRESET_LABELS, "balanced")
                with labeled("Machine"):
                    machine_picker(self._studio)
            with box("line end"):
                self._review_button = button("Review the recipe", self._review, "arrow_forward", "primary")

    async def _update(self) -> None:
        """Show what follows from the answers, if they have changed. The quick part comes first."""
        if (answers := self._studio.new_recipe) == self._shown:
            return
        self._shown = answers
        self._review_button.disable()
        choices = NewRecipeChoices()
        if answers.data:
            self._reading.set_visibility(not self._rest.visible)
            set_class(self._row, "stale", True)
            try:
                choices = await self._studio.planner.call(f"{_TASKS}:list_choices", answers)
            except TrimtabError as error:
                choices.problem = in_page_words(str(error))
            self._reading.set_visibility(False)
        if answers != self._studio.new_recipe:
            self._shown = None
            return
        self._columns.show(answers.data, choices)
        self._rest.set_visibility(bool(choices.algorithm))
        if choices.algorithm:
            self._goal.show(choices)
            await self._show_first_row(answers)

    async def _show_first_row(self, answers: NewRecipeAnswers) -> None:
        set_class(self._row, "stale", False)
        with self._row.clear():
            spinner("Checking the rows against the model")
        try:
            row, unused, system = await self._studio.planner.call(f"{_TASKS}:show_first_row", answers)
        except TrimtabError as error:
            with self._row.clear():
                notice(in_page_words(str(error)))
            return
        with self._row.clear():
            draw_row_text(row)
            if unused:
                notice(f"The model does not see these columns: {excerpt(', '.join(unused), 300)}.", "info")
        if self._studio.new_recipe.system is None:
            self._proposed_system = system
            self._system.set_value(system)
        self._review_button.enable()

    async def _review(self) -> None:
        studio, answers = self._studio, self._studio.new_recipe
        with dialog("Review the recipe", "wide"), box("stack") as body:
            spinner("Sizing it for the machine. The first plan takes longest.")
        try:
            review = await studio.planner.call(
                f"{_TASKS}:review_new_recipe", answers, self._preset.value, studio.machine
            )
            draw: Callable[[], object] = partial(self._draw_review, *review)
        except TrimtabError as error:
            draw = partial(notice, in_page_words(str(error)))
        if not body.is_deleted:
            with body.clear():
                draw()

    def _draw_review(self, recipe_text: str, lines: Mapping[str, str], warnings: Sequence[str]) -> None:
        async def create() -> None:
            file = Path(recipe_file_name(name.value)).absolute()
            if file.suffix.lower() == ".json":
                raise InputError("JSON has no comments, so the recipe is YAML.", remedy=f"Name it {file.stem}.yaml.")
            if os.path.lexists(file) and not await confirm("Replace the file?", f"{file} exists.", "Replace"):
                return
            if await confirm_discard(self._studio.draft):
                self._studio.draft.open_new(file, recipe_text)
                ui.navigate.to("/recipe")

        key_values(lines)
        for warning in warnings:
            notice(warning, "warning")
        with labeled("File name"), box("line"):
            name = text_input("File name", "recipe.yaml").classes("grow").on("keydown.enter", notify_errors(create))
            button("Create", create, "save", "primary")
        text(f"It is saved in {Path.cwd()}, and opens in the editor, where you can start it.", "muted")

    async def _open_demo(self) -> None:
        if await confirm_discard(self._studio.draft):
            self._studio.draft.open_demo()
            ui.navigate.to("/recipe")


def _draw_table(columns: Sequence[str], cells: Sequence[Sequence[str]], roles: Mapping[str, str]) -> None:
    with box("scrolls"), box("first-rows").style(f"--columns: {len(columns)}"):
        for column in columns:
            text(excerpt(column, 80), "strong chosen" if column in roles.values() else "strong")
        for row in cells:
            for column, cell in zip(columns, row, strict=False):
                text(cell, "chosen" if column in roles.values() else "")
