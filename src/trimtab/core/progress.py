"""What a front end is told while a run goes on, beyond the log's lines."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(frozen=True)
class StepView:
    """What is worth showing of one step."""

    seconds: float
    figures: Sequence[str]
    """Each with its name or unit, such as `cut off 5%`."""
    completion: str | None = None
    reward: float | None = None
    """Of that completion."""


class Progress:
    """This one shows nothing."""

    def set_activity(self, text: str | None) -> None:
        """What is going on now. None when the work is over."""

    @contextmanager
    def showing(self, text: str) -> Iterator[None]:
        """Show an activity until the block ends."""
        self.set_activity(text)
        try:
            yield
        finally:
            self.set_activity(None)

    def set_position(self, step: int, steps: int, name: str, curve: Sequence[float]) -> None:
        """Steps done, and the latest values of what training should improve, which `name` names."""

    def show_step(self, view: StepView) -> None:
        """A step has ended."""
