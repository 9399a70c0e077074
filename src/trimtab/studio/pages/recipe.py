"""The Recipe page: a form, a YAML editor and the plan, which are kept in sync."""

import asyncio
from functools import cache, partial
from pathlib import Path

from nicegui import ui

from trimtab.core.errors import InputError, TrimtabError
from trimtab.core.text import printable
from trimtab.hardware.detection import detect
from trimtab.hardware.machine_spec import load_machine
from trimtab.studio.state import Studio
from trimtab.studio.views.dialogs import ask_to_start, confirm_discard, confirm_runnable
from trimtab.studio.views.elements import (
    Region,
    box,
    button,
    card,
    confirm,
    dialog,
    file_picker,
    labeled,
    link,
    notice,
    notify_errors,
    text,
    text_input,
)
from trimtab.studio.views.form import RecipeForm
from trimtab.studio.views.frame import frame
from trimtab.studio.views.page_words import in_page_words
from trimtab.studio.views.plan_panel import PRESET_LABELS, PlanPanel
from trimtab.studio.views.preview import open_preview
from trimtab.studio.views.yaml_editor import YamlEditor


class RecipePage:
    """Edits the draft, and saves it or starts a run from it."""

    def __init__(self, studio: Studio) -> None:
        self._studio, self._draft = studio, studio.draft
        self._revision = -1
        self._text_of_preset_outcome = ""
        self._form = RecipeForm(self._draft, self._refresh)
        with frame("Recipe") as heading:
            with heading:
                self._file = Region(_draw_file)
                self._draw_actions()
            self._about_file = Region(self._draw_about_file)
            with box("editor"):
                with box("stack loose") as self._fields:
                    self._draw_tools()
                    self._preset_outcome = box("stack preset-outcome")
                    self._form.draw_all()
                with box("side"):
                    self._plan = PlanPanel(studio, self._refresh)
                    with card("YAML", classes="yaml"):
                        self._editor = YamlEditor(self._draft, self._refresh)
                        self._mistakes = Region(self._form.draw_mistakes, "stack faults")
        self._refresh()
        ui.timer(0.5, self._poll)

    def _draw_actions(self) -> None:
        with box("line"):
            button("New", lambda: ui.navigate.to("/new"), "add")
            with button("Open", icon="folder_open"), ui.menu():
                file_picker(ui.menu_item("A file…"), ".yaml,.yml,.json", self._open_upload)
                ui.menu_item("The demo", self._open_demo)
            button("Save", self._ask_to_save, "save")
            self._start = button("Start", self._ask_to_start, "play_arrow", "primary")

    def _draw_tools(self) -> None:
        def on_search() -> None:
            self._form.search = (search.value or "").strip().casefold()
            self._form.refresh()

        with box("line"):
            search = text_input("Find a key", placeholder="Find a key").props("debounce=250 clearable clear-icon=close")
            with search.classes("grow").on_value_change(on_search).add_slot("prepend"):
                ui.icon("search", size="xs")
            with button("Presets", icon="auto_fix_high") as self._presets, ui.menu():
                for name, label in PRESET_LABELS.items():
                    ui.menu_item(label, notify_errors(partial(self._apply_preset, name)))
            button("Preview data", partial(open_preview, self._studio), "visibility")

    def _refresh(self) -> None:
        draft = self._draft
        self._revision = draft.revision
        self._editor.show_draft()
        if draft.text != self._text_of_preset_outcome:
            self._preset_outcome.clear()
        self._about_file.show(draft.file_problem, draft.is_demo)
        self._file.show(draft.file, draft.is_saved)
        self._mistakes.show([mistake for mistake in draft.mistakes if not mistake.path])
        self._fields.props.update(inert=not draft.is_yaml)
        self._start.set_enabled(draft.recipe is not None)
        self._plan.refresh()  # It gives the draft the plan's error, for the form to show.
        self._form.refresh()

    def _draw_about_file(self, problem: str, is_demo: bool) -> None:
        if problem:
            with notice(problem, "warning"):
                button("Load the file", self._reload, kind="small")
        elif is_demo:
            with notice("This is the demo, with its own rows, system prompt and reward.", "info"):
                link("Start from your own data", "/new")

    async def _reload(self) -> None:
        if await confirm_discard(self._draft):
            self._draft.reload()
            self._refresh()

    async def _poll(self) -> None:
        """Refresh if the machine or the file has changed, or if another browser tab has changed the draft."""
        self._draft.follow_file()
        gpus = await asyncio.to_thread(_count_gpus, self._studio.machine)
        if (self._revision, self._form.gpus) != (self._draft.revision, gpus):
            self._form.gpus = gpus
            self._refresh()

    async def _open_upload(self, name: str, content: bytes) -> None:
        if await confirm_discard(self._draft):
            self._draft.open_upload(name, content)
            self._refresh()

    async def _open_demo(self) -> None:
        if await confirm_discard(self._draft):
            self._draft.open_demo()
            self._refresh()

    async def _apply_preset(self, name: str) -> None:
        studio, draft = self._studio, self._draft
        if not await confirm_runnable(draft):
            return
        sized_text, machine = draft.text, studio.machine
        self._presets.props("loading")
        try:
            overrides, warnings = await studio.planner.call("preset_for_draft", sized_text, draft.folder, machine, name)
            if draft.text != sized_text:
                raise InputError("The recipe changed while the preset was being sized.", remedy="Choose it again.")
            draft.apply_overrides(overrides)
            outcome = [(f"{name.title()}, sized for {machine or 'this machine'}: {', '.join(overrides)}", "info")]
            outcome += [(warning, "warning") for warning in warnings]
        except TrimtabError as error:
            outcome = [(in_page_words(str(error)), "error")]
        finally:
            self._presets.props(remove="loading")
        self._text_of_preset_outcome = draft.text
        with self._preset_outcome.clear():
            for message, tone in outcome:
                notice(message, tone)
        self._refresh()

    async def _ask_to_start(self) -> None:
        self._require_fields_written()
        if await confirm_runnable(self._draft):
            ask_to_start(self._studio)

    def _require_fields_written(self) -> None:
        if self._form.has_refused_text:
            raise InputError("A field has text that is not in the recipe yet.", remedy="Correct it, or clear it.")

    def _ask_to_save(self) -> None:
        draft = self._draft
        self._require_fields_written()

        def download() -> None:
            file = draft.path_to_save(name.value)
            ui.download.content(draft.text_for(file), file.name)

        def warn_of_json() -> None:
            json_warning.set_visibility(name.value.strip().lower().endswith(".json") and draft.file.suffix != ".json")

        async def save() -> None:
            file = draft.path_to_save(name.value)
            question = f"{file} exists, and is not what was opened here."
            if not draft.would_replace(file) or await confirm("Replace the file?", question, "Replace"):
                draft.save(file)
                window.close()
                self._refresh()

        with dialog("Save the recipe") as window:
            with labeled("File name"):
                name = text_input("File name", printable(draft.file.name)).props("autofocus")
                name.on("keydown.enter", notify_errors(save))
            json_warning = notice("It is saved as JSON, which has no comments.", "warning").set_visibility(False)
            name.on_value_change(warn_of_json)
            text(f"It is saved in {draft.folder}. The recipe's paths are relative to that folder.", "muted")
            with box("line end"):
                button("Download", download, "download")
                button("Save", save, kind="primary")


def _draw_file(file: Path, is_saved: bool) -> None:
    with box("line grow"):
        text(file.name, "muted mono clipped")
        text("saved" if is_saved else "not saved", "pill")


@cache
def _count_gpus(name: str | None) -> int:
    try:
        machine = load_machine(name) if name else detect()
    except InputError:
        return 0
    return machine.nodes * max(1, len(machine.devices))
