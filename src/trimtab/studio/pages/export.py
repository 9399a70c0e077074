"""A run's weights for other programs, and the recipe as a job for another trainer. Both run `trimtab export`."""

from collections.abc import Awaitable, Callable
from pathlib import Path

from nicegui import ui

from trimtab.core.errors import InputError
from trimtab.core.text import printable
from trimtab.studio.editor.form_model import key_named, value_at
from trimtab.studio.launcher import run_command
from trimtab.studio.state import Studio
from trimtab.studio.views.dialogs import is_trusted
from trimtab.studio.views.elements import box, button, card, choice, entry, labelled, link, notice, text, waiting
from trimtab.studio.views.form import Form
from trimtab.studio.views.frame import chosen_run, frame
from trimtab.studio.views.plan_panel import machine_choice

_WEIGHTS = {
    "adapter": "Adapter, for peft",
    "hf": "Merged, for transformers and vLLM",
    "ollama": "Merged, with a Modelfile for Ollama",
}
_TRAINERS = {"verl": "verl", "trl": "TRL", "slime": "slime", "trinity": "Trinity-RFT"}
_DTYPES = {"": "as trained", "float32": "float32", "bfloat16": "bfloat16", "float16": "float16"}


def show(studio: Studio, asked: str) -> None:
    with frame("Export"), box("halves top-aligned"):
        with card("A run's weights", "with its tokenizer, chat template and stop tokens", "weights-export"):
            _draw_weights(studio, asked)
        with card("A job for another trainer", "its config, data, reward and launch command", "job-export"):
            _draw_job(studio)


def _draw_weights(studio: Studio, asked: str) -> None:
    shelf = studio.shelf
    with box("fields") as fields, labelled("Run"):
        name = chosen_run(studio, asked, "/export")
    fields.set_visibility(bool(name))
    if not name or not (steps := shelf.kept_steps(name)):
        notice((name and shelf.overview(name).problem) or "There are no weights until a run has saved some.", "info")
        return
    best, is_full = shelf.overview(name).summary.best_step, _is_full(studio, name)
    with fields:
        with labelled("Step"):
            step = choice("Step", {each: f"{each:,}" + " (best)" * (each == best) for each in steps}, steps[0])
        with labelled("Format"):
            target = choice("Format", dict(list(_WEIGHTS.items())[is_full:]), "hf")
        with labelled("Precision"):
            dtype = choice("Precision", _DTYPES, "")
    target.on_value_change(lambda: dtype.set_enabled(target.value != "adapter"))

    async def arguments() -> list[str]:
        precision = [f"--dtype={dtype.value}"] * bool(dtype.value and dtype.enabled)
        return [str(shelf.folder(name)), f"--step={step.value}", *precision]

    _draw_ending(studio, Path(name).name, target, arguments, "Replace an earlier export")


def _draw_job(studio: Studio) -> None:
    draft = studio.draft
    with box("fields"):
        with labelled("Recipe"):
            link(draft.file.name, "/recipe", "button mono")
        with labelled("Trainer"):
            target = choice("Trainer", _TRAINERS, "verl")
        with labelled("Machine"):
            machine_choice(studio)
    form = Form(draft, lambda: form.refresh())
    form.refresh()
    form.draw_keys(key_named("export").inner())

    async def arguments() -> list[str]:
        if not draft.recipe:
            raise InputError("The recipe has problems. Mend them first.")
        if not await is_trusted(draft):
            return []
        staged = studio.shelf.launcher.stage(".export", draft.recipe)
        return [str(staged), *[f"--machine={studio.machine}"] * bool(studio.machine)]

    _draw_ending(
        studio,
        draft.file.stem,
        target,
        arguments,
        "Force: replace an earlier export, and accept what the trainer lacks",
    )


def _draw_ending(
    studio: Studio, stem: str, target: ui.select, arguments: Callable[[], Awaitable[list[str]]], forcing: str
) -> None:
    def usual() -> str:
        return printable(f"exports/{stem}-{target.value}")

    async def export() -> None:
        if not (given := await arguments()):
            return
        start.disable()
        with outcome.clear():
            waiting("Exporting")
        flags = [f"--to={target.value}", f"--out={out.value.strip() or usual()}", *["--force"] * bool(force.value)]
        has_worked, said = await run_command("export", *given, *flags, env=studio.shelf.launcher.environment(".export"))
        start.enable()
        first, _, rest = said.removeprefix("Error: ").partition("\n")
        with outcome.clear():
            notice("Exported." if has_worked else first, "good" if has_worked else "error")
            text(said if has_worked else rest, "code").set_visibility(bool(has_worked or rest))

    with labelled("Folder"):
        out = entry("Folder", hint=usual())
    target.on_value_change(lambda: out.props.update(placeholder=usual()))
    with box("line"):
        force = ui.checkbox(forcing).props("dense").classes("grow")
        start = button("Export", export, "ios_share", "primary")
    outcome = box("stack")


def _is_full(studio: Studio, name: str) -> bool:
    try:
        return value_at(studio.shelf.recipe(name), ("tuning", "method")) == "full"
    except InputError:
        return False
