"""The frame of the two pages under the Samples tab."""

from collections.abc import Callable

from trimtab.studio.state import Studio
from trimtab.studio.views.elements import box, link, notice, page_url
from trimtab.studio.views.frame import draw_no_runs, frame, run_picker
from trimtab.studio.views.page_words import in_page_words

_VIEWS = {"/samples": "Training groups", "/before-after": "Before and after"}


def show_in_samples_frame(studio: Studio, requested: str, page: str, draw: Callable[[str], object]) -> None:
    """Draw the links between the two pages and the run picker, and call `draw` with a readable run's name."""
    with frame("Samples") as heading:
        with heading:
            views = box("views")
            box("grow")
            name = run_picker(studio, requested, page)
        if not name:
            draw_no_runs("A run records some of its groups at each step, and its answers to the held-out prompts.")
            return
        with views:
            for target, title in _VIEWS.items():
                link(title, page_url(target, run=name)).props("aria-current=true" if target == page else "")
        if (overview := studio.runs.overview(name)).problem:
            notice(in_page_words(overview.problem))
        if overview.state != "unreadable":
            draw(name)
