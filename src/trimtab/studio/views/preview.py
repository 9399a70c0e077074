"""The first rows, as the model will see them."""

from typing import TYPE_CHECKING

from nicegui import ui

from trimtab.core.errors import InputError, TrimtabError
from trimtab.studio.state import Studio
from trimtab.studio.views.elements import Region, box, dialog, notice, text, waiting
from trimtab.studio.views.run_actions import is_trusted

if TYPE_CHECKING:
    from trimtab.commands.check import Preview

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


def _draw(preview: "Preview") -> None:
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
