"""A run's held-out scores. Each is measured once, and again only if what produces it has changed on resume."""

import logging

from trimtab.core.progress import Progress
from trimtab.core.records import EvalResult
from trimtab.core.text import plural
from trimtab.evaluation.comparison import compare_scores
from trimtab.evaluation.evaluators import RecordedEvaluator
from trimtab.evaluation.format import describe_briefly
from trimtab.runs.eval_log import EvalLog, differences_within_run

log = logging.getLogger(__name__)


class EvalHistory:
    """The scores that have the evaluator's record, by step."""

    def __init__(self, evaluator: RecordedEvaluator, every: int | None, lines: EvalLog, progress: Progress) -> None:
        self._evaluator, self._every, self._lines, self._progress = evaluator, every, lines, progress
        self.by_step: dict[int, EvalResult] = {}

    @property
    def digest(self) -> str:
        """It is equal for scores that can be compared."""
        return self._lines.digest

    def recall(self) -> None:
        """Read the scores of earlier starts that can be compared with this start's."""
        self.by_step = self._lines.read()
        latest = self._lines.latest_record()
        if latest is None or latest == self._lines.record:
            return
        if 0 in self.by_step:  # A change has been undone. Readers of the file go by the record of its last line.
            self._lines.append(0, self.by_step[0], None)
        elif latest:
            changed = " and ".join(differences_within_run(latest, self._lines.record))
            log.info("The earlier scores differ in %s, so the run is scored again from its start.", changed)
        else:
            log.info("The earlier scores do not record what produced them, so the run is scored again from its start.")

    def is_due(self, step: int) -> bool:
        return self._every is not None and step % self._every == 0

    def measure(self, step: int) -> EvalResult:
        """The weights must be those of `step`."""
        rows = self._evaluator.rows
        self._progress.set_activity(
            f"Scoring {plural(rows, 'training row' if self._evaluator.on_training_rows else 'held-out row')}"
        )
        score = self._evaluator(step)
        self._lines.append(step, score, compare_scores(self.by_step[0], score).change if step else None)
        self.by_step[step] = score
        log.info("%s", describe_briefly(step, score))
        if score.count < rows:
            lack = "had no finite loss" if score.is_loss else "got no reward"
            log.warning("%s %s, and are not in it.", plural(rows - score.count, "row"), lack)
        return score
