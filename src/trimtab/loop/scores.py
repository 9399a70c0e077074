"""A run's held-out scores. Each is measured once, however often the run is resumed."""

import logging
import zlib

from trimtab.core.progress import Progress
from trimtab.core.records import Score
from trimtab.core.text import format_number, plural
from trimtab.recipe import schema
from trimtab.rollout.evaluation import Evaluator, LossEvaluator
from trimtab.runs.records import Records

log = logging.getLogger(__name__)


class Scores:
    def __init__(
        self, evaluator: Evaluator | LossEvaluator, settings: schema.Eval, records: Records, progress: Progress
    ) -> None:
        self._evaluator, self._records, self._progress = evaluator, records, progress
        self.every = settings.every
        # Scores under other settings cannot be compared with these, so each line says which it had.
        chosen = settings.model_dump_json(exclude={"every"}, exclude_defaults=True)
        self._settings = f"{zlib.crc32(chosen.encode()):08x}"

    def at(self, step: int) -> Score:
        """If it is not on record, the weights must be those of `step`."""
        for line in self._records.read():
            if line["step"] == step and line.get("settings") == self._settings:
                return Score(line["score"], line["interval"] and tuple(line["interval"]), line["count"])
        self._progress.activity(f"Scoring {plural(self._evaluator.rows, 'held-out row')}")
        score = self._evaluator(step)
        line = {"step": step, "score": score.mean, "interval": score.interval, "count": score.count}
        self._records.append([line | {"settings": self._settings}])
        log.info("Held-out score %s: %s", f"at step {step}" if step else "before training", describe_score(score))
        if score.count < self._evaluator.rows:
            log.warning("%s got no reward, and are not in it.", plural(self._evaluator.rows - score.count, "row"))
        return score


def describe_score(score: Score) -> str:
    interval = f"95% interval {score.interval[0]:.3f} to {score.interval[1]:.3f}, " if score.interval else ""
    return f"{format_number(score.mean)} ({interval}{plural(score.count, 'row')})"
