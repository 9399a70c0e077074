"""The Export page, which does what `trimtab export` does: a run's weights, or a job for another trainer."""

from collections.abc import Awaitable, Callable
from typing import Any

from nicegui import ui

from trimtab.core.errors import InputError
from trimtab.core.text import printable
from trimtab.export import GGUF_TARGETS, GGUF_TYPE_OF_DTYPE, GGUF_TYPES
from trimtab.export.destination import default_destination
from trimtab.studio.editor.form_model import key_named, value_at
from trimtab.studio.exporter import Exporter, ExportStatus
from trimtab.studio.state import Studio
from trimtab.studio.views.dialogs import confirm_runnable
from trimtab.studio.views.elements import (
    Region,
    box,
    button,
    card,
    confirm,
    dropdown,
    labeled,
    notice,
    progress_bar,
    spinner,
    text,
    text_input,
)
from trimtab.studio.views.form import RecipeForm
from trimtab.studio.views.frame import frame, run_picker
from trimtab.studio.views.page_words import ACCEPT_LABEL, REPLACE_LABEL, WEIGHT_FORMATS, in_page_words, split_overrides
from trimtab.studio.views.plan_panel import machine_picker

_TRAINERS = {"verl": "verl", "trl": "TRL", "slime": "slime", "trinity": "Trinity-RFT"}
_AUTOMATIC = "automatic"
_PRECISION_HELP = "Automatic is the narrowest float type whose rounding error is within 10% of the update."
_UNTRUSTED = "Exporting it imports or calls what follows, with your permissions. Go on only if you trust this run."
_POLL_SECONDS = 0.25

Arguments = dict[str, Any]


def show_export(studio: Studio, requested: str) -> None:
    with frame("Export"), box("halves top-aligned"):
        with card("A run's weights", "with its tokenizer, chat template and stop tokens", "weights-export"):
            _draw_weights(studio, requested)
        with card("A job for another trainer", "its config, data, reward and launch command", "job-export"):
            _draw_job(studio)


def _draw_weights(studio: Studio, requested: str) -> None:
    runs = studio.runs
    with box("fields") as fields, labeled("Run"):
        name = run_picker(studio, requested, "/export")
    fields.set_visibility(bool(name))
    if not name or not (steps := runs.saved_steps(name)):
        problem = in_page_words((name and runs.overview(name).problem) or "")
        notice(problem or "There are no weights until a run has saved some.", "error" if problem else "info")
        return
    best, folder = runs.overview(name).summary.best_step, str(runs.folder(name))
    formats = dict(WEIGHT_FORMATS)
    if _is_full_fine_tuning(studio, name):
        del formats["adapter"]
    with fields:
        with labeled("Step"):
            step = dropdown("Step", {n: f"{n:,} (best)" if n == best else f"{n:,}" for n in steps}, steps[0])
        with labeled("Format"):
            target = dropdown("Format", formats, "hf")
        with labeled("Precision"):
            precision = dropdown("Precision", [_AUTOMATIC, *GGUF_TYPE_OF_DTYPE], _AUTOMATIC)
    text(_PRECISION_HELP, "help")

    def offer_precisions() -> None:
        types = GGUF_TYPES if target.value in GGUF_TARGETS else () if target.value == "adapter" else GGUF_TYPE_OF_DTYPE
        precision.set_options([_AUTOMATIC, *types], value=precision.value if precision.value in types else _AUTOMATIC)
        precision.set_enabled(bool(types))

    async def arguments() -> Arguments:
        key = "quantize" if target.value in GGUF_TARGETS else "dtype"
        chosen = {} if precision.value == _AUTOMATIC else {key: precision.value}
        return {"name": folder, "step": str(step.value), **chosen}

    target.on_value_change(offer_precisions)
    _ExportControls(studio.weights_exporter, target, lambda: folder, arguments)


def _draw_job(studio: Studio) -> None:
    draft, runs = studio.draft, studio.runs
    recipes = {"": f"{draft.file.name}, in the editor"} | {name: f"The run {name}" for name in runs.names()}
    with box("fields"):
        with labeled("Recipe"):
            source = dropdown("Recipe", recipes, "")
        with labeled("Trainer"):
            target = dropdown("Trainer", _TRAINERS, "verl")
        with labeled("Machine"):
            machine_picker(studio)
        with labeled("Overrides"):
            overrides = text_input("Overrides", placeholder="such as tuning.method=full")
    form = RecipeForm(draft, lambda: form.refresh())
    form.refresh()
    with box("stack") as keys:
        form.draw_keys(key_named("export").children())

    def recipe_name() -> str:
        return str(runs.folder(source.value) if source.value else draft.file)

    async def arguments() -> Arguments | None:
        given = {"name": recipe_name(), "machine": studio.machine, "accept_changes": accept.value}
        given["overrides"] = split_overrides(overrides.value, "Overrides")
        if not source.value:
            if form.has_mistakes:
                raise InputError("A field has an error.", remedy="Fix it here or on the Recipe page, and export again.")
            return given | {"recipe_text": draft.text} if await confirm_runnable(draft) else None
        if code := runs.untrusted_code(source.value):
            if not await confirm("Run this recipe's code?", _UNTRUSTED, "Trust it", code):
                return None
            given["name"] = str(runs.file(source.value, "recipe.yaml"))
        return given

    def on_choice() -> None:
        keys.set_visibility(not source.value)
        accept.set_value(False)  # It was ticked for another list of changes.
        controls.show_default()

    controls = _ExportControls(studio.job_exporter, target, recipe_name, arguments)
    with controls.options:
        accept = ui.checkbox(ACCEPT_LABEL).props("dense")
    source.on_value_change(on_choice)
    target.on_value_change(on_choice)


class _ExportControls:
    """The destination, the Export button and the outcome. If `arguments` returns None, nothing is exported."""

    def __init__(
        self,
        exporter: Exporter,
        target: ui.select,
        name: Callable[[], str],
        arguments: Callable[[], Awaitable[Arguments | None]],
    ) -> None:
        self._exporter, self._target, self._name, self._arguments = exporter, target, name, arguments
        with labeled("Destination"):
            self._out = text_input("Destination")
            self._help = text("", "help")
        with box("line"):
            with box("stack tight grow") as self.options:
                self._replace = ui.checkbox(REPLACE_LABEL).props("dense")
            self._button = button("Export", self._export, "ios_share", "primary")
        self._status = Region(_draw_status, "stack")
        target.on_value_change(self.show_default)
        self.show_default()
        self._refresh()
        ui.timer(_POLL_SECONDS, self._refresh)

    def show_default(self) -> None:
        self._out.props["placeholder"] = printable(default_destination(self._name(), self._target.value))
        or_file = ", or a file such as model.gguf" if self._target.value == "gguf" else ""
        self._help.set_text(f"A new or empty folder on the studio's machine{or_file}.")

    async def _export(self) -> None:
        if given := await self._arguments():
            out = self._out.value.strip() or None
            self._exporter.start(**given, to=self._target.value, out=out, force=self._replace.value)
            self._refresh()

    def _refresh(self) -> None:
        self._button.set_enabled(not self._exporter.status.is_running)
        self._status.show(self._exporter.status)


def _draw_status(status: ExportStatus) -> None:
    if status.is_running:
        spinner("Exporting" if status.fraction is None else f"Exporting: {status.fraction:.0%} written")
        if status.fraction is not None:
            progress_bar(status.fraction)
    elif status.error:
        notice(f"Nothing was exported. {in_page_words(status.error)}")
    elif status.lines:
        headline, *details = status.lines
        notice(headline, "info" if status.warnings else "good")
        for warning in status.warnings:
            notice(f"Warning: {in_page_words(warning)}", "warning")
        text("\n".join(map(in_page_words, details)), "code")


def _is_full_fine_tuning(studio: Studio, name: str) -> bool:
    try:
        return value_at(studio.runs.stored_recipe(name), ("tuning", "method")) == "full"
    except InputError:
        return False
