"""Shows rows as the model sees them, with the tokens in the loss marked."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from nicegui import ui

from trimtab.core.errors import TrimtabError
from trimtab.studio.state import Studio
from trimtab.studio.views.dialogs import confirm_runnable
from trimtab.studio.views.elements import Region, box, dialog, notice, spinner, text

if TYPE_CHECKING:
    from trimtab.commands.check import DataPreview
    from trimtab.commands.check_report import RowText

_MAX_SEGMENT_LENGTH = 4000


async def open_preview(studio: Studio) -> None:
    draft = studio.draft
    if not await confirm_runnable(draft):
        return
    with dialog("The rows as the model sees them", "wide"), box("stack") as body:
        spinner("Reading and tokenizing the rows")
    draw: Callable[[], object]
    try:
        draw = partial(_draw_preview, await studio.planner.call("preview_draft", draft.text, draft.folder))
    except TrimtabError as error:
        draw = partial(notice, str(error))
    if not body.is_deleted:
        with body.clear():
            draw()


def _draw_preview(preview: "DataPreview") -> None:
    counts = "{train:,} rows to train on, {eval:,} held out, {dropped:,} dropped.".format(**preview.counts)
    text(f"{counts} The longest has {preview.longest:,} tokens.")
    for remark in preview.remarks:
        notice(remark, "warning")
    pages = ui.pagination(1, len(preview.rows)).props("flat active-design=unelevated active-color=primary")
    row = Region(lambda number: draw_row_text(preview.rows[number - 1]), "stack")
    pages.on_value_change(lambda: row.show(pages.value))
    row.show(1)


def draw_row_text(row: "RowText") -> None:
    for name, segments in row.items():
        text(name, "label").set_visibility(bool(name))
        with box("code stretches"):
            for segment, is_learned in segments:
                text(segment, "learned" if is_learned else "", _MAX_SEGMENT_LENGTH)
    if any(is_learned for segments in row.values() for _, is_learned in segments):
        with box("line"):
            text("Marked tokens are in the loss", "learned")
