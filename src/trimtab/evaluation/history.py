"""A run's held-out scores. Each is measured once, and again on resume only if its record has changed."""

import logging

from trimtab.core.progress import Progress
from trimtab.core.records import EvalResult
from trimtab.core.text import plural
from trimtab.evaluation.comparison import compare_scores
from trimtab.evaluation.evaluators import Evaluator
from trimtab.evaluation.format import describe_with_others, score_label
from trimtab.runs.eval_log import EvalLog, differences_within_run
from trimtab.runs.folder import RunFolder

log = logging.getLogger(__name__)


class EvalHistory:
    """Evaluates a run and logs the scores. `by_step` has those that can be compared with each other."""

    def __init__(self, evaluator: Evaluator, every: int | None, folder: RunFolder, progress: Progress) -> None:
        self._evaluator, self._every, self._progress = evaluator, every, progress
        self.eval_log = EvalLog(folder, evaluator.record)
        self.by_step: dict[int, EvalResult] = {}

    def load(self) -> None:
        """Read the scores from before the run was resumed that have the evaluator's record."""
        self.by_step = self.eval_log.read()
        latest = self.eval_log.latest_record()
        if latest is None or latest == self.eval_log.record:
            return
        if 0 in self.by_step:  # A change has been undone. Readers of the file go by the record of its last line.
            self.eval_log.append(0, self.by_step[0], None)
        elif latest:
            changed = " and ".join(differences_within_run(latest, self.eval_log.record))
            log.info("The earlier scores differ in %s, so the starting model is scored again.", changed)
        else:
            log.info("The earlier scores do not record how they were made, so the starting model is scored again.")

    def is_due(self, step: int) -> bool:
        return self._every is not None and step % self._every == 0

    def evaluate(self, step: int) -> EvalResult:
        """Score the current weights, which must be those of `step`, and log the result."""
        rows = self._evaluator.rows
        noun = "training row" if self._evaluator.on_training_rows else "held-out row"
        self._progress.set_activity(f"Scoring {plural(rows, noun)}")
        score = self._evaluator.evaluate(step)
        self.eval_log.append(step, score, compare_scores(self.by_step[0], score).change if step else None)
        self.by_step[step] = score
        label = score_label(score, score.metric)
        log.info("%s at step %d: %s", label, step, describe_with_others(score, with_rows=False))
        if score.count < rows:
            reason = "had no finite loss" if score.is_loss else "got no reward"
            log.warning("This score leaves out %s that %s.", plural(rows - score.count, "row"), reason)
        return score
