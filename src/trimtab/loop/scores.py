"""A run's held-out scores. Each is measured once, however often the run is resumed."""

import logging
from collections.abc import Iterable

from trimtab.core.progress import Progress
from trimtab.core.records import Score
from trimtab.core.text import plural
from trimtab.loop.score_words import describe_briefly
from trimtab.rollout.estimates import paired_change
from trimtab.rollout.evaluation import Evaluator
from trimtab.runs.score_lines import ScoreLines

log = logging.getLogger(__name__)


class Scores:
    def __init__(self, evaluator: Evaluator, every: int | None, lines: ScoreLines, progress: Progress) -> None:
        self._evaluator, self._every, self._lines, self._progress = evaluator, every, lines, progress
        self.by_step: dict[int, Score] = {}

    @property
    def digest(self) -> str:
        """It is equal for scores that can be compared."""
        return self._lines.digest

    def recall(self) -> None:
        self.by_step = self._lines.read()

    def is_due(self, step: int) -> bool:
        return self._every is not None and step % self._every == 0

    def measure(self, step: int) -> Score:
        """The weights must be those of `step`."""
        rows = self._evaluator.rows
        self._progress.activity(f"Scoring {plural(rows, 'held-out row')}")
        score = self._evaluator(step)
        self._lines.append(step, score, paired_change(self.by_step[0], score) if step else None)
        self.by_step[step] = score
        log.info("%s", describe_briefly(step, score))
        if score.count < rows:
            lack = "had no finite loss" if score.is_loss else "got no reward"
            log.warning("%s %s, and are not in it.", plural(rows - score.count, "row"), lack)
        return score


def best_step(scores: dict[int, Score], among: Iterable[int]) -> int | None:
    """Of equals, the earliest."""
    scored = ((step, scores[step]) for step in among if step in scores)
    costs = [(score.mean if score.is_loss else -score.mean, step) for step, score in scored if score.mean is not None]
    return min(costs)[1] if costs else None
