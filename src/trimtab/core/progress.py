"""What a front end is told while a run goes on, beyond the log's lines."""

from collections.abc import Sequence

from trimtab.core.records import Metrics


class Progress:
    """This one shows nothing."""

    def activity(self, text: str | None) -> None:
        """What is going on now. None when the work is over."""

    def position(self, step: int, steps: int, rewards: Sequence[float | None]) -> None:
        """Steps done, and the mean rewards of the latest."""

    def stepped(self, metrics: Metrics, completion: str, reward: float | None) -> None:
        """A step's metrics, and one of its completions."""
