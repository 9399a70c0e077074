"""The dialogs that start or resume a run, and ask for the user's consent."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from nicegui import ui

from trimtab.core.errors import InputError, TrimtabError
from trimtab.core.text import printable
from trimtab.studio.draft import RecipeDraft
from trimtab.studio.run_actions import name_to_start, resume_run, unused_run_name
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
        default_name = unused_run_name(runs, draft.file.stem)

    def describe() -> None:
        with remarks.clear():
            try:
                run = name_to_start(runs, name.value)
            except InputError as error:
                notice(str(error))
                return
            text(runs.folder(run), "muted")
            if runs.overview(run).summary.status:
                notice("This run exists. It resumes, or stays as it is if the recipe changes what it learns.", "info")
            if own_folder and own_folder != runs.folder(run):
                notice(f"The recipe's run.dir, {run_dir}, will be changed to this folder.", "warning")

    def start() -> None:
        folder = runs.folder(run := name_to_start(runs, name.value))
        if own_folder and own_folder != folder:
            draft.set_value(("run", "dir"), str(folder))
        studio.planner.kill()  # This frees its memory before the run plans.
        runs.launcher.train(run, runs.launcher.write_recipe(run, draft.require_recipe()), folder)
        ui.navigate.to(page_url("/run", run=run))

    with dialog("Start a run") as window:
        with labeled("Name"):
            name = text_input("Name", printable(default_name)).on_value_change(describe)
        remarks = box("stack")
        text("It trains on this machine, and continues if you close the page or the studio.")
        _draw_submit(window, "Start", start, name, remarks)
        describe()


def ask_to_resume(studio: Studio, name: str) -> None:
    runs = studio.runs
    summary = runs.overview(name).summary
    code = runs.untrusted_code(name)
    checkpoint = max(runs.checkpoint_steps(name), default=0)
    total = summary.total_steps or summary.steps
    is_finished = summary.status == "finished"
    if not checkpoint and summary.status in ("finished", "stopped"):
        raise InputError(f"{name} has no checkpoint left.", remedy="To train it further, make it a new run's model.")

    def resume() -> None:
        count = parse_step_count(steps.value, summary.steps + 1 if is_finished else max(1, checkpoint))
        overrides = [] if count == total else [f"run.steps={count}"]
        overrides += ["eval.patience=null"] if summary.stopped_early else []
        studio.planner.kill()
        resume_run(runs, name, *overrides)
        window.close()

    with dialog(f"{'Extend' if is_finished else 'Resume'} {name}") as window:
        text(f"It continues from step {checkpoint:,}." if checkpoint else "It has no checkpoint, so it starts over.")
        if summary.stopped_early:
            text(f"{summary.stopped_early} It continues without eval.patience, and any callbacks are asked again.")
        with labeled("Total steps"):
            steps = text_input("Total steps", f"{2 * total if is_finished and not summary.stopped_early else total:,}")
        remarks = box("stack")
        steps.on_value_change(remarks.clear)
        if code:
            notice("\n".join([_UNTRUSTED, *code]), "warning")
        _draw_submit(window, "Continue", resume, steps, remarks)


def parse_step_count(typed: str, minimum: int) -> int:
    """Read a whole number, in which commas, underscores or spaces may separate the thousands."""
    if re.fullmatch(r"\d{1,18}|\d{1,3}([,_\s]\d{3}){1,5}", typed := typed.strip()):
        count = int(re.sub(r"\D", "", typed))
        if count >= minimum:
            return count
    raise InputError(f"Give a whole number of steps, {minimum:,} or more.")


def _draw_submit(
    window: ui.dialog, verb: str, action: Callable[[], None], field: ui.input, remarks: ui.element
) -> None:
    """Draw a dialog's buttons. Enter in `field` submits too, and an error is shown in place of the `remarks`."""
    is_done = False

    def submit() -> None:
        nonlocal is_done
        try:
            if not is_done:  # A double click must not start twice.
                action()
            is_done = True
        except TrimtabError as error:
            with remarks.clear():
                notice(str(error))

    field.props("autofocus").on("keydown.enter", submit)
    with box("line end"):
        button("Cancel", window.close)
        button(verb, submit, "play_arrow", "primary")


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
