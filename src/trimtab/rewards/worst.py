"""What a reward counts for where it failed and the completion may be the cause: the worst that it gave elsewhere."""

from collections.abc import Iterable

from trimtab.core.records import Episode


class ScoreRanges:
    """The lowest and the highest number that each reward has given, both starting from 0.

    One instance covers one step or one evaluation, however many parts that is scored in.
    """

    def __init__(self) -> None:
        self._ranges: dict[str, tuple[float, float]] = {}

    def observe(self, episodes: Iterable[Episode]) -> None:
        for episode in episodes:
            for key, value in episode.rewards.items():
                if isinstance(value, float):
                    lowest, highest = self._ranges.get(key, (0.0, 0.0))
                    self._ranges[key] = min(lowest, value), max(highest, value)

    def worst(self, name: str, weight: float) -> dict[str, float]:
        """Return the score whose weighted term is lowest, under `name`, and the same for each `name/KEY`.

        The other numbers are filled in because `eval.metric` may name one, and a failure must not escape that mean.
        """
        keys = [name, *(key for key in self._ranges if key.startswith(f"{name}/"))]
        pick = max if weight < 0 else min
        return {key: pick(self._ranges.get(key, (0.0, 0.0))) for key in keys}
