"""The recipe: its form, its YAML and its plan, each following the others."""

import asyncio
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

from nicegui import ui

from trimtab.core.errors import InputError
from trimtab.core.text import printable
from trimtab.hardware.detection import detect
from trimtab.hardware.machine_spec import load_machine
from trimtab.studio.editor.form_model import Fault
from trimtab.studio.state import Studio
from trimtab.studio.views.dialogs import ask_to_start, is_trusted, may_discard, open_preview
from trimtab.studio.views.elements import (
    Region,
    agreed,
    box,
    button,
    card,
    dialog,
    entry,
    file_picker,
    labelled,
    telling,
    text,
)
from trimtab.studio.views.form import Form
from trimtab.studio.views.frame import frame
from trimtab.studio.views.plan_panel import PlanPanel

_PRESETS = {"quick": "about 10 minutes", "balanced": "about an hour", "thorough": "about 8 hours"}


class RecipePage:
    def __init__(self, studio: Studio) -> None:
        self._studio, self._draft = studio, studio.draft
        self._revision, self._is_syncing = -1, False
        self._form = Form(self._draft, self._refresh)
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
                        self._faults = Region(self._draw_faults, "stack faults")
        self._editor.on_value_change(self._typed)
        self._refresh()
        ui.timer(0.5, self._follow)
        ui.timer(0, self._match_theme, once=True)

    def _draw_actions(self) -> None:
        with box("line"):
            with button("Open", icon="folder_open"), ui.menu():
                file_picker(ui.menu_item("A file…"), ".yaml,.yml,.json", self._open_upload)
                ui.menu_item("The demo", self._open_demo)
            button("Save", self._ask_to_save, "save")
            self._start = button("Start", self._ask_to_start, "play_arrow", "primary")

    def _draw_tools(self) -> None:
        def searched() -> None:
            self._form.wanted = (search.value or "").strip().casefold()
            self._form.refresh()

        with box("line"):
            search = entry("Find a key", hint="Find a key").props("debounce=250 clearable clear-icon=close")
            with search.classes("grow").on_value_change(searched).add_slot("prepend"):
                ui.icon("search", size="xs")
            with button("Presets", icon="auto_fix_high") as self._presets, ui.menu():
                for name, duration in _PRESETS.items():
                    ui.menu_item(f"{name.title()}: {duration}", telling(partial(self._apply_preset, name)))
            button("Preview data", partial(open_preview, self._studio), "visibility")

    def _draw_faults(self, faults: list[Fault]) -> None:
        named = [
            Fault(f.place, ": ".join(filter(None, [".".join(map(str, f.place)), f.text])), f.removable) for f in faults
        ]
        self._form.draw_faults(named)

    def _refresh(self) -> None:
        draft = self._draft
        self._revision, self._is_syncing = draft.revision, True
        self._editor.set_value(draft.text)
        self._is_syncing = False
        self._file.show(draft.file, draft.is_saved)
        self._faults.show(draft.faults)
        self._fields.props.update(inert=not draft.is_yaml)
        self._start.set_enabled(draft.recipe is not None)
        self._form.refresh()
        self._plan.refresh()

    def _typed(self) -> None:
        if not self._is_syncing:
            self._draft.write(self._editor.value)
            self._refresh()

    async def _follow(self) -> None:
        """The draft may also change in another tab."""
        gpus = await asyncio.to_thread(_gpus, self._studio.machine)
        if (self._revision, self._form.gpus) != (self._draft.revision, gpus):
            self._form.gpus = gpus
            self._refresh()

    async def _match_theme(self) -> None:
        with suppress(TimeoutError):
            if await ui.run_javascript("Quasar.Dark.isActive", timeout=10):
                self._editor.set_theme("githubDark")
            else:
                self._editor.set_theme("githubLight")

    async def _open_upload(self, name: str, content: bytes) -> None:
        if await may_discard(self._draft):
            self._draft.open_upload(name, content)
            self._refresh()

    async def _open_demo(self) -> None:
        if await may_discard(self._draft):
            self._draft.open_demo()
            self._refresh()

    async def _apply_preset(self, name: str) -> None:
        draft = self._draft
        if not draft.recipe:
            raise InputError("The recipe has problems. Mend them first.")
        if not await is_trusted(draft):
            return
        self._presets.props("loading")
        try:
            overrides = await self._studio.planner.call("preset", draft.text, draft.folder, self._studio.machine, name)
        finally:
            self._presets.props(remove="loading")
        draft.override(overrides)
        self._refresh()
        ui.notify(f"Sized for {printable(self._studio.machine or 'this machine')}: {', '.join(overrides)}")

    async def _ask_to_start(self) -> None:
        if await is_trusted(self._draft):
            ask_to_start(self._studio)

    def _ask_to_save(self) -> None:
        draft = self._draft

        async def save() -> None:
            file = draft.sibling(name.value)
            question = f"{file} exists, and is not what was opened here."
            if not draft.would_replace(file) or await agreed("Replace the file?", question, "Replace"):
                draft.save(file)
                asked.close()
                self._refresh()

        with dialog("Save the recipe") as asked:
            with labelled("File name"):
                name = (
                    entry("File name", printable(draft.file.name)).props("autofocus").on("keydown.enter", telling(save))
                )
            text(f"In {draft.folder}, which its paths are relative to.", "muted")
            with box("line end"):
                button("Download", lambda: ui.download.content(draft.text, draft.file.name), "download")
                button("Save", save, kind="primary")


def _draw_file(file: Path, is_saved: bool) -> None:
    with box("line grow"):
        text(file.name, "muted mono clipped")
        text("saved" if is_saved else "not saved", "pill")


@cache
def _gpus(name: str | None) -> int:
    try:
        machine = load_machine(name) if name else detect()
    except InputError:
        return 0
    return machine.nodes * max(1, len(machine.devices))
