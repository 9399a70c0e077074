"""The progress that a run reports to a live display, beside the lines of its log."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(frozen=True)
class StepView:
    """The figures of one step that a display shows, with one of its completions and that completion's reward."""

    seconds: float
    figures: Sequence[str]
    """Each has its name or unit, as in `cut off 5%`."""
    completion: str | None = None
    reward: float | None = None


class Progress:
    """A progress display. This base class shows nothing, and `cli/display.py` has the terminal's."""

    def set_activity(self, text: str | None) -> None:
        """Show what is happening now, or with None, that the work is over."""

    @contextmanager
    def showing(self, text: str) -> Iterator[None]:
        """Show an activity until the block ends."""
        self.set_activity(text)
        try:
            yield
        finally:
            self.set_activity(None)

    def set_position(self, step: int, steps: int, name: str, curve: Sequence[float]) -> None:
        """Show that `step` of `steps` are done, with the recent values of the main metric, which is called `name`."""

    def show_step(self, view: StepView) -> None:
        """Show the step that has just ended."""
