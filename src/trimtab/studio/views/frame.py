"""The frame around every page: the navigation bar, the title, and the run picker."""

from collections.abc import Iterator
from contextlib import contextmanager

from nicegui import ui

from trimtab.core.text import printable
from trimtab.studio.state import Studio
from trimtab.studio.views.elements import box, dropdown, empty_state, link, page_url, text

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


@contextmanager
def frame(section: str, title: str = "") -> Iterator[ui.element]:
    """Draw the navigation bar and the title, and yield the title's line, to which a page may add its controls."""
    ui.page_title(printable(f"{title or section} · trimtab studio"))
    ui.colors(primary="#0b7f8c", negative="#c0362c", positive="#1a7f4b")
    with box("top", "header"):
        with link("", "/", "brand").props('aria-label="trimtab studio"'):
            ui.html(LOGO, sanitize=False)
            text("trimtab")
        with box("tabs", "nav"):
            for name, (target, icon) in _PAGES.items():
                with link("", target).props("aria-current=page" if name == section else ""):
                    ui.icon(icon)
                    text(name)
    with box("page", "main"):
        with box("line heading") as heading:
            text(title or section, "title").props("role=heading aria-level=1")
        yield heading


def run_picker(studio: Studio, requested: str, page: str) -> str:
    """Draw a dropdown of the runs, and return the selected one, or "" if there are none."""
    names = studio.runs.names()
    readable = (name for name in names if studio.runs.overview(name).summary.status)
    studio.current_run = requested or (studio.current_run if studio.current_run in names else next(readable, ""))
    if studio.current_run:
        picker = dropdown("Run", [*names, studio.current_run], studio.current_run).classes("picker")
        picker.on_value_change(lambda event: ui.navigate.to(page_url(page, run=event.value)))
    return studio.current_run


def draw_no_runs(advice: str) -> None:
    with empty_state("show_chart", "No runs yet", advice):
        link("Start from your data", "/new", "button primary")
