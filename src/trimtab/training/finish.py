"""The end of a run: the last checkpoint, the saved model, the last evaluation and the closing summary."""

import logging
import shlex
import time
from pathlib import Path

from trimtab.core.records import EvalResult
from trimtab.core.text import format_bytes, format_seconds, plural
from trimtab.evaluation.comparison import ScoreComparison, best_step, compare_scores
from trimtab.evaluation.format import describe_comparison, describe_score, describe_with_others, source_table
from trimtab.job.job import RunnableJob
from trimtab.job.model_checks import why_unmergeable
from trimtab.runs.eval_log import score_summary
from trimtab.runs.log import HEADLINE
from trimtab.runs.transactions import publish_model
from trimtab.training.save_model import code_to_load, write_model_extras
from trimtab.training.state import TrainState

log = logging.getLogger(__name__)


def finish_run(state: TrainState, job: RunnableJob, resume_command: str) -> None:
    """Save, evaluate and report a run that has done its last step, stopped early or used up `run.max_hours`."""

    def write_model(path: Path) -> None:
        state.learners.policy.export(path)
        write_model_extras(job, path)

    state.save()
    state.interrupts.raise_if_deferred()
    if not _is_saved_model_current(state):
        state.progress.set_activity("Saving the model")
        publish_model(state.folder, state.steps_done, write_model)
    state.evaluate()
    state.call_callbacks()
    before, after = state.scores.get(0), state.scores.get(state.steps_done)
    comparison = compare_scores(before, after) if before and after else ScoreComparison(None)
    warnings = list(state.logger.health.current_warnings().values())
    stopped_early = state.why_stopped_early()
    is_finished = state.steps_done == state.steps or stopped_early is not None
    peak_bytes = state.logger.peak_bytes()
    state.folder.update_summary(
        status="finished" if is_finished else "stopped",
        stopped_early=stopped_early,
        eval_after=after.mean if after else None,
        eval_change=score_summary(comparison.change) if comparison.change else None,
        eval_verdict=comparison.verdict,
        eval_caveat=comparison.caveat,
        peak_bytes=peak_bytes,
        worker_peak_bytes=state.logger.memory.worker_peak_bytes or None,
        warnings=warnings,
    )

    state.progress.set_activity(None)
    log.info("")
    _log_time_and_memory(state, peak_bytes)
    if stopped_early:
        is_from_callback = state.callbacks and state.callbacks.stop_reason
        remedy = "change or remove that callback" if is_from_callback else "raise that key"
        log.info("%s To train further, %s.", stopped_early, remedy)
    if before and after:
        _log_change(before, after, comparison)
    if state.best_step:
        _log_best_step(state.best_step, state.steps_done, state.scores)
    for warning in warnings:
        log.warning("%s", warning)
    if not is_finished:
        log.info("The run has reached run.max_hours. To continue it, run %s.", resume_command, extra=HEADLINE)
    log.info("")
    log.info("Use the result:\n  %s", "\n  ".join(_commands_to_use(job, state.folder.path)))
    log.info("Load the result:\n  %s", "\n  ".join(code_to_load(job, state.folder.model)))


def _commands_to_use(job: RunnableJob, folder: Path) -> list[str]:
    run, target = shlex.quote(str(folder)), "adapter" if why_unmergeable(job) else "hf"
    return [f"trimtab chat {run}", f"trimtab serve {run}", f"trimtab export {run} --to {target}"]


def _is_saved_model_current(state: TrainState) -> bool:
    """Whether `model/` already holds this step undamaged, so that a start that trained nothing can leave it alone."""
    if state.has_trained or state.folder.summary.get("model_step") != state.steps_done or not state.folder.has_model():
        return False
    if damage := state.folder.find_model_damage():
        log.warning("%s It is written again from the checkpoint.", damage)
    return damage is None


def _log_time_and_memory(state: TrainState, peak_bytes: int) -> None:
    done, total = state.steps_done, state.steps
    outcome = f"Finished {plural(done, 'step')}" if done == total else f"Reached step {done:,} of {total:,}"
    if state.why_stopped_early():
        outcome = f"Finished early, after {done:,} of {plural(total, 'step')},"
    duration = format_seconds(time.perf_counter() - state.began)
    predicted = format_bytes(state.folder.summary["predicted_peak_bytes"])
    log.info("%s in %s. Peak memory %s (predicted %s).", outcome, duration, format_bytes(peak_bytes), predicted)


def _log_change(before: EvalResult, after: EvalResult, comparison: ScoreComparison) -> None:
    if after.on_training_rows:
        log.info("These scores include training rows.")
    log.info("  Before  %s", describe_with_others(before))
    log.info("  After   %s", describe_with_others(after))
    if comparison.change:
        log.info("  Change  %s", describe_score(comparison.change, "+.3f"))
    if table := source_table(after, comparison):
        log.info("\n%s\n", "\n".join(table))
    log.info("%s", describe_comparison(comparison), extra=HEADLINE)


def _log_best_step(best: int, last: int, scores: dict[int, EvalResult]) -> None:
    message = f"The best step is {best}, with {scores[best].metric} {scores[best].mean:.3f}"
    message += ", which is no better than the starting model." if best_step(scores, (0, best)) == 0 else "."
    if best != last:
        message += f" model/ holds step {last}. To use the best step, pass --step best to trimtab eval, chat or export."
    log.info("%s", message)
