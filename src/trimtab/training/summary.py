"""The end of a run: did it learn, and how is the result loaded?"""

import logging
import time

from trimtab.core.records import Score
from trimtab.core.text import format_bytes, format_seconds, plural
from trimtab.evaluation.comparison import best_step, compare
from trimtab.evaluation.format import conclusion, describe, describe_with_others
from trimtab.training.results import Result
from trimtab.training.state import Run

log = logging.getLogger(__name__)


def say(result: Result, loading_lines: list[str], run: Run, again: str) -> None:
    is_finished, summary = run.done == run.steps, run.folder.summary
    log.info("")
    log.info(
        "%s in %s. Peak memory %s (predicted %s).",
        f"Finished {plural(run.done, 'step')}" if is_finished else f"Reached step {run.done:,} of {run.steps:,}",
        format_seconds(time.perf_counter() - run.began),
        format_bytes(summary["peak_bytes"]),
        format_bytes(summary["predicted_peak_bytes"]),
    )
    if run.scores:
        _say_change(run.scores.by_step[0], run.scores.by_step[run.done])
        if run.best:
            _say_best(run.best, run.done, run.scores.by_step)
    for warning in result.warnings:
        log.warning("%s", warning)
    if not is_finished:
        log.info("The time of run.max_hours is up. To go on, run %s.", again, extra={"headline": True})
    log.info("")
    log.info("Load the result:\n%s", "\n".join(f"  {line}" for line in loading_lines))


def _say_change(before: Score, after: Score) -> None:
    comparison = compare(before, after)
    if after.on_training_rows:
        log.info("These scores are on training rows.")
    log.info("  Before  %s", describe_with_others(before))
    log.info("  After   %s", describe_with_others(after))
    if comparison.change:
        log.info("  Change  %s", describe(comparison.change, "+.3f"))
    log.info("%s", conclusion(comparison), extra={"headline": True})


def _say_best(best: int, last: int, scores: dict[int, Score]) -> None:
    words = f"The best step is {best}, with {scores[best].metric} {scores[best].mean:.3f}"
    words += ", which is no better than the start." if best_step(scores, (0, best)) == 0 else "."
    if best != last:
        words += f" model/ holds step {last}: for the best, give --step best to trimtab eval, chat or export."
    log.info("%s", words)
