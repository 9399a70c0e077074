"""The dialogs that start or resume a run, and ask for the user's consent."""

import os
from pathlib import Path

from nicegui import ui

from trimtab.core.errors import InputError
from trimtab.core.text import printable
from trimtab.studio.draft import RecipeDraft
from trimtab.studio.state import Studio
from trimtab.studio.views.elements import (
    box,
    button,
    confirm,
    dialog,
    labeled,
    notice,
    page_url,
    text,
    text_input,
)

_UNTRUSTED = "This recipe comes from a run folder, and it runs or calls the following. Continue only if you trust it."


def ask_to_start(studio: Studio) -> None:
    runs, draft = studio.runs, studio.draft
    run_dir = draft.require_recipe().run.dir
    own_folder = Path(os.path.realpath(run_dir)) if run_dir else None
    if own_folder and own_folder.parent.is_relative_to(runs.root):
        default_name = own_folder.relative_to(runs.root).as_posix()
    else:
        default_name = runs.unused_name(draft.file.stem)

    def describe() -> None:
        with remarks.clear():
            text(runs.root / name.value, "muted")
            if name.value and os.path.lexists(runs.root / name.value):
                notice("This run exists. It will resume, unless the recipe would change what it learns.", "info")
            if own_folder and own_folder != runs.root / name.value:
                notice(f"The recipe's run.dir, {run_dir}, will be changed to this folder.", "warning")

    def start() -> None:
        folder = runs.folder(run := name.value.strip())
        if own_folder and own_folder != folder:
            draft.set_value(("run", "dir"), str(folder))
        if runs.overview(run).is_live:
            raise InputError(f"{run} is already running.")
        studio.planner.kill()  # This frees its memory before the run plans.
        runs.launcher.train(run, runs.launcher.write_recipe(run, draft.require_recipe()), folder)
        ui.navigate.to(page_url("/run", run=run))

    with dialog("Start a run") as window:
        with labeled("Name"):
            name = text_input("Name", printable(default_name)).props("autofocus").on_value_change(describe)
        remarks = box("stack")
        text("It trains on this machine, and continues if you close the page or the studio.")
        with box("line end"):
            button("Cancel", window.close)
            start_button = button("Start", start, "play_arrow", "primary")
        name.on("keydown.enter", lambda: start_button.run_method("click"))
        describe()


def ask_to_resume(studio: Studio, name: str) -> None:
    runs = studio.runs
    summary = runs.overview(name).summary
    code = runs.untrusted_code(name)
    saved = runs.saved_steps(name)
    total = summary.total_steps or summary.steps
    is_finished = summary.status == "finished"

    def resume() -> None:
        typed = steps.value.strip()
        minimum = summary.steps + 1 if is_finished else max([1, *saved])
        if not (typed.isdecimal() and len(typed) < 19 and int(typed) >= minimum):
            raise InputError(f"Give a whole number of steps, {minimum:,} or more.")
        overrides = [] if typed == str(total) else [f"run.steps={typed}"]
        overrides += ["eval.patience=null"] if summary.stopped_early else []
        studio.planner.kill()
        runs.launcher.train(name, runs.folder(name) / "recipe.yaml", runs.folder(name), *overrides)
        window.close()

    with dialog(f"{'Extend' if is_finished else 'Resume'} {name}") as window:
        text(f"It continues from step {saved[0]:,}." if saved else "It has no checkpoint, so it starts over.")
        if summary.stopped_early:
            text(f"{summary.stopped_early} It continues without eval.patience, and any callbacks are asked again.")
        with labeled("Total steps"):
            steps = text_input("Total steps", str(2 * total if is_finished and not summary.stopped_early else total))
        if code:
            notice("\n".join([_UNTRUSTED, *code]), "warning")
        with box("line end"):
            button("Cancel", window.close)
            button("Continue", resume, "play_arrow", "primary")


async def copy_recipe(studio: Studio, name: str) -> None:
    tree, code = studio.runs.stored_recipe(name), studio.runs.untrusted_code(name)
    if await confirm_discard(studio.draft):
        studio.draft.open_stored(name, tree, code)
        ui.navigate.to("/recipe")


async def confirm_discard(draft: RecipeDraft) -> bool:
    question = f"{draft.file.name} has unsaved changes."
    return not draft.is_edited or await confirm("Discard changes?", question, "Discard")


async def confirm_runnable(draft: RecipeDraft) -> bool:
    """Check that the draft is valid, and ask the user about any code that it has from a run folder."""
    draft.require_recipe()
    if draft.untrusted and await confirm("Run this recipe's code?", _UNTRUSTED, "Trust it", draft.untrusted):
        draft.trust()
    return not draft.untrusted
