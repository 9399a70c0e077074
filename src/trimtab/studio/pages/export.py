"""The Export page, which runs `trimtab export` on a run's weights, or on the draft as a job for another trainer."""

from collections.abc import Awaitable, Callable
from pathlib import Path

from nicegui import ui

from trimtab.core.errors import InputError
from trimtab.core.text import printable
from trimtab.export import GGUF_TARGETS, GGUF_TYPES
from trimtab.studio.editor.form_model import key_named, value_at
from trimtab.studio.launcher import run_command
from trimtab.studio.state import Studio
from trimtab.studio.views.dialogs import confirm_runnable
from trimtab.studio.views.elements import box, button, card, dropdown, labeled, link, notice, spinner, text, text_input
from trimtab.studio.views.form import RecipeForm
from trimtab.studio.views.frame import frame, run_picker
from trimtab.studio.views.plan_panel import machine_picker

_WEIGHT_FORMATS = {
    "adapter": "Adapter, for peft",
    "hf": "Merged, for transformers and vLLM",
    "gguf": "GGUF, for llama.cpp and LM Studio",
    "ollama": "GGUF, with a Modelfile for Ollama",
}
_TRAINERS = {"verl": "verl", "trl": "TRL", "slime": "slime", "trinity": "Trinity-RFT"}
_DTYPES = {"": "as trained", "float32": "float32", "bfloat16": "bfloat16", "float16": "float16"}
_GGUF_TYPES = {"": "as trained"} | {name: name for name in GGUF_TYPES}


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
        notice((name and runs.overview(name).problem) or "There are no weights until a run has saved some.", "info")
        return
    best = runs.overview(name).summary.best_step
    formats = dict(_WEIGHT_FORMATS)
    if _is_full_fine_tuning(studio, name):
        del formats["adapter"]
    with fields:
        with labeled("Step"):
            step = dropdown("Step", {n: f"{n:,} (best)" if n == best else f"{n:,}" for n in steps}, steps[0])
        with labeled("Format"):
            target = dropdown("Format", formats, "hf")
        with labeled("Precision"):
            dtype = dropdown("Precision", _DTYPES, "")

    def offer_precisions() -> None:
        dtype.set_options(_GGUF_TYPES if target.value in GGUF_TARGETS else _DTYPES, value="")
        dtype.set_enabled(target.value != "adapter")

    target.on_value_change(offer_precisions)

    async def arguments() -> list[str]:
        flag = "--quantize" if target.value in GGUF_TARGETS else "--dtype"
        precision = [f"{flag}={dtype.value}"] if dtype.value else []
        return [str(runs.folder(name)), f"--step={step.value}", *precision]

    _draw_export_button(studio, Path(name).name, target, arguments, "Replace an earlier export")


def _draw_job(studio: Studio) -> None:
    draft = studio.draft
    with box("fields"):
        with labeled("Recipe"):
            link(draft.file.name, "/recipe", "button mono")
        with labeled("Trainer"):
            target = dropdown("Trainer", _TRAINERS, "verl")
        with labeled("Machine"):
            machine_picker(studio)
    form = RecipeForm(draft, lambda: form.refresh())
    form.refresh()
    form.draw_keys(key_named("export").children())

    async def arguments() -> list[str]:
        if not await confirm_runnable(draft):
            return []
        file = str(studio.runs.launcher.write_recipe(".export", draft.require_recipe()))
        return [file, f"--machine={studio.machine}"] if studio.machine else [file]

    force_label = "Force: replace an earlier export, and accept the changes that the trainer needs"
    _draw_export_button(studio, draft.file.stem, target, arguments, force_label)


def _draw_export_button(
    studio: Studio, stem: str, target: ui.select, arguments: Callable[[], Awaitable[list[str]]], force_label: str
) -> None:
    """Draw the output folder and the Export button. If `arguments` returns nothing, the export is canceled."""

    def default_folder() -> str:
        return printable(f"exports/{stem}-{target.value}")

    async def export() -> None:
        if not (given := await arguments()):
            return
        start.disable()
        with result.clear():
            spinner("Exporting")
        flags = [f"--to={target.value}", f"--out={out.value.strip() or default_folder()}"]
        if force.value:
            flags.append("--force")
        succeeded, output = await run_command("export", *given, *flags, env=studio.runs.launcher.environment(".export"))
        start.enable()
        with result.clear():
            notice("Exported." if succeeded else "The export failed.", "good" if succeeded else "error")
            text(output, "code").set_visibility(bool(output))

    with labeled("Folder"):
        out = text_input("Folder", placeholder=default_folder())
    target.on_value_change(lambda: out.props.update(placeholder=default_folder()))
    with box("line"):
        force = ui.checkbox(force_label).props("dense").classes("grow")
        start = button("Export", export, "ios_share", "primary")
    result = box("stack")


def _is_full_fine_tuning(studio: Studio, name: str) -> bool:
    try:
        return value_at(studio.runs.stored_recipe(name), ("tuning", "method")) == "full"
    except InputError:
        return False
