"""Starting and resuming a run, and taking its recipe for a new one."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from nicegui import ui

from trimtab.core.errors import InputError, TrimtabError
from trimtab.core.text import printable
from trimtab.studio.draft import Draft
from trimtab.studio.state import Studio
from trimtab.studio.views.elements import (
    Region,
    address,
    agreed,
    box,
    button,
    dialog,
    entry,
    labelled,
    notice,
    text,
    waiting,
)

if TYPE_CHECKING:
    from trimtab.commands.check import DataPreview


UNTRUSTED = "This recipe comes from a run folder, and it runs or calls the following. Go on only if you trust it."


def ask_to_start(studio: Studio) -> None:
    shelf, draft = studio.shelf, studio.draft
    if not draft.recipe:
        raise InputError("The recipe has problems. Mend them first.")
    named = draft.recipe.run.dir
    own = Path(os.path.realpath(named)) if named else None
    is_ours = own is not None and own.parent.is_relative_to(shelf.root)
    first = own.relative_to(shelf.root).as_posix() if own and is_ours else shelf.unused_name(draft.file.stem)

    def describe() -> None:
        with remarks.clear():
            text(shelf.root / name.value, "muted")
            if name.value and os.path.lexists(shelf.root / name.value):
                notice("This run exists. It will resume, unless the recipe would change what it learns.", "info")
            if own and own != shelf.root / name.value:
                notice(f"The recipe's run.dir, {named}, will be changed to this folder.", "warning")

    def start() -> None:
        folder = shelf.folder(run := name.value.strip())
        if own and own != folder:
            draft.set(("run", "dir"), str(folder))
        if not draft.recipe or shelf.overview(run).is_live:
            raise InputError(f"{run} is running already." if draft.recipe else "The recipe has problems.")
        studio.planner.end()  # The run plans on the memory that is free.
        shelf.launcher.train(run, shelf.launcher.stage(run, draft.recipe), folder)
        ui.navigate.to(address("/run", run=run))

    with dialog("Start a run") as asked:
        with labelled("Name"):
            name = entry("Name", printable(first)).props("autofocus").on_value_change(describe)
        remarks = box("stack")
        text("It trains on this machine, and goes on if you close the page or the studio.")
        with box("line end"):
            button("Cancel", asked.close)
            confirm = button("Start", start, "play_arrow", "primary")
        name.on("keydown.enter", lambda: confirm.run_method("click"))
        describe()


def ask_to_resume(studio: Studio, name: str) -> None:
    shelf = studio.shelf
    summary, code = shelf.overview(name).summary, shelf.code(name)
    total, kept = summary.total_steps or summary.steps, shelf.kept_steps(name)
    is_done = summary.status == "finished"

    def resume() -> None:
        changes = [] if steps.value.strip() == str(total) else [f"run.steps={steps.value.strip()}"]
        least = summary.steps + 1 if is_done else max([1, *kept])
        if not (steps.value.strip().isdecimal() and len(steps.value) < 19 and int(steps.value) >= least):
            raise InputError(f"Give a whole number of steps, {least:,} or more.")
        studio.planner.end()
        shelf.launcher.train(name, shelf.folder(name) / "recipe.yaml", shelf.folder(name), *changes)
        asked.close()

    with dialog(f"{'Extend' if is_done else 'Resume'} {name}") as asked:
        text(f"It goes on from step {kept[0]:,}." if kept else "It has no checkpoint, so it starts over.")
        with labelled("Steps in all"):
            steps = entry("Steps in all", str(2 * total if is_done else total))
        if code:
            notice("\n".join([UNTRUSTED, *code]), "warning")
        with box("line end"):
            button("Cancel", asked.close)
            button("Go on", resume, "play_arrow", "primary")


async def edit_copy(studio: Studio, name: str) -> None:
    stored = studio.shelf.recipe(name), studio.shelf.code(name)
    if await may_discard(studio.draft):
        studio.draft.open_stored(name, *stored)
        ui.navigate.to("/recipe")


async def may_discard(draft: Draft) -> bool:
    return not draft.is_edited or await agreed("Discard changes?", f"{draft.file.name} has unsaved changes.", "Discard")


async def is_trusted(draft: Draft) -> bool:
    if draft.untrusted and await agreed("Run this recipe's code?", UNTRUSTED, "Trust it", draft.untrusted):
        draft.trust()
    return not draft.untrusted


_LONGEST_STRETCH = 4000


async def open_preview(studio: Studio) -> None:
    draft = studio.draft
    if not draft.recipe:
        raise InputError("The recipe has problems. Mend them first.")
    if not await is_trusted(draft):
        return
    with dialog("The rows as the model sees them", "wide"), box("stack") as body:
        waiting("Reading and tokenizing the rows")
    try:
        outcome = await studio.planner.call("preview", draft.text, draft.folder)
    except TrimtabError as error:
        outcome = str(error)
    if not body.is_deleted:
        with body.clear():
            notice(outcome) if isinstance(outcome, str) else _draw(outcome)


def _draw(preview: "DataPreview") -> None:
    def draw_row(number: int) -> None:
        for name, stretches in preview.rows[number - 1].items():
            text(name, "label").set_visibility(bool(name))
            with box("code stretches"):
                for stretch, is_learned in stretches:
                    text(stretch, "learned" * is_learned, _LONGEST_STRETCH)

    counts = "{train:,} rows to train on, {eval:,} held out, {dropped:,} dropped.".format(**preview.counts)
    text(f"{counts} The longest has {preview.longest:,} tokens.")
    for remark in preview.remarks:
        notice(remark, "warning")
    with box("line"):
        pages = ui.pagination(1, len(preview.rows)).props("unelevated")
        if any(is_learned for stretches in preview.rows[0].values() for _, is_learned in stretches):
            text("Marked tokens are learned", "learned")
    row = Region(draw_row, "stack")
    pages.on_value_change(lambda: row.show(pages.value))
    row.show(1)
