"""Where a run stands, and when it saves, evaluates and stops."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from trimtab.core.progress import Progress
from trimtab.core.protocols import Learners, Resumable
from trimtab.core.records import Batch, EvalResult, StepReport
from trimtab.core.runtime import Interrupts, in_background
from trimtab.evaluation.comparison import best_step
from trimtab.evaluation.history import EvalHistory
from trimtab.recipe.schema import RunConfig
from trimtab.runs.folder import RunFolder
from trimtab.runs.summary import Retention
from trimtab.training.logger import MetricsLogger

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class TrainState:
    folder: RunFolder
    settings: RunConfig
    steps: int
    learners: Learners
    other_state: Sequence[Resumable]
    """Whatever else has state to save."""
    evals: EvalHistory | None
    logger: MetricsLogger
    progress: Progress
    interrupts: Interrupts
    began: float
    """When the command did, by `time.perf_counter`."""
    replace_earlier_run: Callable[[], None] | None = None
    """Under `--restart`, what to call once the first checkpoint is whole. It is None after that."""
    done: int = 0
    has_trained: bool = False
    """Whether this start has trained a step."""
    best: int | None = None
    _saved: int = 0
    _updates_at_done: int = 0
    _saving: bool = False
    _writing: Future[None] | None = None
    """A checkpoint that the workers are still writing."""
    _step_began: float = 0.0

    def start(self, checkpoint: int) -> None:
        if self.evals:
            self._score_earlier_steps(self.evals)
        if checkpoint:
            self.folder.checkpoints.load(checkpoint, self._everything())
            self.done = self._saved = checkpoint
            log.info("Resuming after step %d.", checkpoint)
        self.interrupts.must_defer = lambda: self._saving or not self._is_whole()
        self.logger.catch_up(self.done, self._scores_by_step())
        if not self.replace_earlier_run:  # Until it is replaced, the trackers' files are the earlier run's.
            self.logger.open_trackers(self._scores_by_step())
        self._rotate()
        self.evaluate_if_due()

    def remaining_steps(self) -> Iterator[int]:
        """At least one, however short the time, so that every start gets further."""
        for step in range(self.done + 1, self.steps + 1):
            self.progress.set_activity("Training")
            self._step_began = time.perf_counter()
            yield step
            if self.settings.max_hours and time.perf_counter() - self.began >= 3600 * self.settings.max_hours:
                return

    def record(self, step: int, batch: Batch, report: StepReport) -> None:
        metrics, view = self.logger.write(step, batch, report, time.perf_counter() - self._step_began)
        self.done, self._updates_at_done = step, self._updates()
        self.has_trained = True
        self.interrupts.raise_if_deferred()
        self.logger.show(metrics, view)

    def save_if_due(self) -> None:
        may_be_best = self.settings.keep_best and self.evals and self.evals.is_due(self.done)
        if self.done % self.settings.save_every == 0 or may_be_best:
            self._begin_saving()
        if self._writing and self._writing.done():
            self.finish_saving()
        self.interrupts.raise_if_deferred()

    def evaluate_if_due(self) -> None:
        if self.evals and self.evals.is_due(self.done):
            self.evaluate()

    def save(self) -> None:
        """Saves nothing new between two updates of one step: half a step is never saved."""
        self._begin_saving()
        self.finish_saving()

    def finish_saving(self) -> None:
        """Wait for a checkpoint that is being written in the background."""
        if self._writing:
            self._rotate()

    def evaluate(self) -> None:
        if self.evals and self.done not in self.evals.by_step:
            self.evals.measure(self.done)
            self.logger.show_score(self.done, self.evals.by_step)
            self._rotate()

    def _begin_saving(self) -> None:
        if self.done > self._saved and self._is_whole():
            self.progress.set_activity("Saving")
            self.finish_saving()
            self._saving = True
            try:
                self.folder.sync_records()
                if self.folder.summary.get("retention") != self._retention():
                    self.folder.update_summary(retention=self._retention())
                writing = self.folder.checkpoints.save(self.done, self._everything())
                self._saved, self._writing = self.done, in_background(writing) if writing else None
                if not writing:
                    self._rotate()
            finally:
                self._saving = False

    def _score_earlier_steps(self, scores: EvalHistory) -> None:
        """The starting weights, while they are still loaded; and the best step, if its score has another record."""
        scores.recall()
        before = scores.by_step.get(0) or scores.measure(0)
        self.folder.update_summary(
            eval_before=before.mean,
            eval_metric=before.metric,
            eval_record=dict(before.record),
            eval_on_training_rows=before.on_training_rows,
        )
        if (best := self.folder.summary.get("best_step")) and best not in scores.by_step:
            if problem := self.folder.checkpoints.find_damage(best, "weights"):
                log.warning("%s It was the best step, and cannot be scored again.", problem)
                return
            self.folder.checkpoints.load(best, [self.learners.policy])
            scores.measure(best)

    def _rotate(self) -> None:
        """The best step follows from the records and the checkpoints, so a kill at any point here changes nothing."""
        if self._writing:
            self._writing.exception()  # An interrupt of this wait leaves it to be waited for again.
            writing, self._writing = self._writing, None
            writing.result()
        if self.replace_earlier_run and self._saved:
            self.replace_earlier_run()
            self.replace_earlier_run = None
            self.logger.open_trackers(self._scores_by_step())
        if self.settings.keep_best and self.evals:
            self.best = best_step(self.evals.by_step, self.folder.checkpoints.steps())
            if self.best and self.best != self.folder.summary.get("best_step"):
                self.folder.sync_records()
                self.folder.update_summary(best_step=self.best)
        if self.folder.summary.get("retention") == self._retention():
            self.folder.checkpoints.rotate(self.settings.keep, self.folder.summary.get("best_step"))

    def _retention(self) -> Retention:
        """What decides which checkpoints stay. It is recorded with each save, and deletes nothing before that."""
        best_by = self.evals.digest if self.evals and self.settings.keep_best else None
        return {"keep": self.settings.keep, "best_by": best_by}

    def _scores_by_step(self) -> dict[int, EvalResult]:
        return self.evals.by_step if self.evals else {}

    def _is_whole(self) -> bool:
        return self._updates() == self._updates_at_done

    def _updates(self) -> int:
        return sum(learner.updates for learner in self.learners.trained)

    def _everything(self) -> list[Resumable]:
        signal = self.logger.health.signal
        return [*self.learners.trained, *([signal] if signal else []), *self.other_state]
