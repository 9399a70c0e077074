"""The Recipe page: a form, a YAML editor and the plan, which are kept in sync."""

import asyncio
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

from nicegui import ui

from trimtab.core.errors import InputError
from trimtab.core.text import printable
from trimtab.hardware.detection import detect
from trimtab.hardware.machine_spec import load_machine
from trimtab.studio.state import Studio
from trimtab.studio.views.dialogs import ask_to_start, confirm_discard, confirm_runnable, open_preview
from trimtab.studio.views.elements import (
    Region,
    box,
    button,
    card,
    confirm,
    dialog,
    file_picker,
    labeled,
    notify_errors,
    text,
    text_input,
)
from trimtab.studio.views.form import RecipeForm
from trimtab.studio.views.frame import frame
from trimtab.studio.views.plan_panel import PlanPanel

_PRESETS = {"quick": "about 10 minutes", "balanced": "about an hour", "thorough": "about 8 hours"}


class RecipePage:
    """Edits the draft, and saves it or starts a run from it."""

    def __init__(self, studio: Studio) -> None:
        self._studio, self._draft = studio, studio.draft
        self._revision = -1
        self._is_syncing = False
        self._form = RecipeForm(self._draft, self._refresh)
        with frame("Recipe") as heading:
            with heading:
                self._file = Region(_draw_file)
                self._draw_actions()
            with box("editor"):
                with box("stack loose") as self._fields:
                    self._draw_tools()
                    self._form.draw_all()
                with box("side"):
                    self._plan = PlanPanel(studio, self._refresh)
                    with card("YAML", classes="yaml"):
                        self._editor = ui.codemirror(self._draft.text, language="YAML", indent="  ", line_wrapping=True)
                        self._mistakes = Region(partial(self._form.draw_mistakes, with_keys=True), "stack faults")
        self._editor.on_value_change(self._on_yaml_input)
        self._refresh()
        ui.timer(0.5, self._poll)
        ui.timer(0, self._match_theme, once=True)

    def _draw_actions(self) -> None:
        with box("line"):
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
                for name, duration in _PRESETS.items():
                    ui.menu_item(f"{name.title()}: {duration}", notify_errors(partial(self._apply_preset, name)))
            button("Preview data", partial(open_preview, self._studio), "visibility")

    def _refresh(self) -> None:
        draft = self._draft
        self._revision = draft.revision
        self._is_syncing = True
        self._editor.set_value(draft.text)
        self._is_syncing = False
        self._file.show(draft.file, draft.is_saved)
        self._mistakes.show(draft.mistakes)
        self._fields.props.update(inert=not draft.is_yaml)
        self._start.set_enabled(draft.recipe is not None)
        self._form.refresh()
        self._plan.refresh()

    def _on_yaml_input(self) -> None:
        if not self._is_syncing:
            self._draft.set_text(self._editor.value)
            self._refresh()

    async def _poll(self) -> None:
        """Refresh if the machine has changed, or if another browser tab has changed the draft."""
        gpus = await asyncio.to_thread(_count_gpus, self._studio.machine)
        if (self._revision, self._form.gpus) != (self._draft.revision, gpus):
            self._form.gpus = gpus
            self._refresh()

    async def _match_theme(self) -> None:
        with suppress(TimeoutError):
            is_dark = await ui.run_javascript("Quasar.Dark.isActive", timeout=10)
            self._editor.set_theme("githubDark" if is_dark else "githubLight")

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
        self._presets.props("loading")
        try:
            overrides = await studio.planner.call("preset_for_draft", draft.text, draft.folder, studio.machine, name)
        finally:
            self._presets.props(remove="loading")
        draft.apply_overrides(overrides)
        self._refresh()
        ui.notify(f"Sized for {printable(studio.machine or 'this machine')}: {', '.join(overrides)}")

    async def _ask_to_start(self) -> None:
        if await confirm_runnable(self._draft):
            ask_to_start(self._studio)

    def _ask_to_save(self) -> None:
        draft = self._draft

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
            text(f"It is saved in {draft.folder}. The recipe's paths are relative to that folder.", "muted")
            with box("line end"):
                button("Download", lambda: ui.download.content(draft.text, draft.file.name), "download")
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
