"""What is around every page."""

from collections.abc import Iterator
from contextlib import contextmanager

from nicegui import ui

from trimtab.core.text import printable
from trimtab.studio.state import Studio
from trimtab.studio.views.elements import address, box, choice, empty, link, text

LOGO = (
    '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 32 32"><rect width="32" height="32" rx="8" fill="#0b7f8c"/>'
    '<path d="M5 24 16 8h5l-3 16z" fill="#fff"/><path d="m22 13 4 1 1 10h-7z" fill="#9fe8e4"/></svg>'
)
_PAGES = {
    "Machine": ("/machine", "memory"),
    "Recipe": ("/recipe", "tune"),
    "Runs": ("/", "show_chart"),
    "Samples": ("/samples", "view_column"),
    "Export": ("/export", "ios_share"),
    "Chat": ("/chat", "chat_bubble_outline"),
}
_FORGET_TOKEN = (
    "<script>if (/[?&]token=/.test(location.search)) history.replaceState(null, '', location.pathname)</script>"
)


@contextmanager
def frame(section: str, title: str = "") -> Iterator[ui.element]:
    """Gives the line of the page's title."""
    ui.page_title(printable(f"{title or section} · trimtab studio"))
    ui.add_head_html(_FORGET_TOKEN)
    ui.colors(primary="#0b7f8c", negative="#c0362c", positive="#1a7f4b")
    with box("top", "header"):
        with link("", "/", "brand").props('aria-label="trimtab studio"'):
            ui.html(LOGO, sanitize=False)
            text("trimtab")
        with box("tabs", "nav"):
            for name, (target, icon) in _PAGES.items():
                with link("", target).props("aria-current=page" * (name == section)):
                    ui.icon(icon)
                    text(name)
    with box("page", "main"):
        with box("line heading") as heading:
            text(title or section, "title").props("role=heading aria-level=1")
        yield heading


def chosen_run(studio: Studio, asked: str, page: str) -> str:
    """Draws the choice among the runs, if there are any."""
    names = studio.shelf.names()
    readable = (name for name in names if studio.shelf.overview(name).summary.status)
    studio.run = asked or (studio.run if studio.run in names else next(readable, ""))
    if studio.run:
        picker = choice("Run", dict.fromkeys([*names, studio.run]).keys(), studio.run).classes("picker")
        picker.on_value_change(lambda event: ui.navigate.to(address(page, run=event.value)))
    return studio.run


def no_runs(advice: str) -> None:
    with empty("show_chart", "No runs yet", advice):
        link("Write a recipe", "/recipe", "button primary")
