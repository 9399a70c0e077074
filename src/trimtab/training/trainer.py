"""One start of a run, fresh or resumed: from checked inputs to the saved model."""

import logging
import time
import traceback
from contextlib import suppress
from functools import partial

from trimtab.core.errors import (
    DoesNotFitError,
    InputError,
    TrimtabError,
    WorkerLostError,
    first_line,
    is_file_error,
    is_out_of_memory,
)
from trimtab.core.fast_paths import PathsFailedError
from trimtab.core.interrupts import Interrupts
from trimtab.core.progress import Progress
from trimtab.doctor.preflight import preflight
from trimtab.hardware.devices import release_everything
from trimtab.job.inputs import Inputs, secrets_of
from trimtab.planner.plan import Planned
from trimtab.runs.checkpoints import SaveError
from trimtab.runs.folder import RunFolder
from trimtab.runs.log import FILE_ONLY, RunLog
from trimtab.runs.restarting import settle_restart, stage_restart
from trimtab.runs.rewinding import complete_rewinding, latest_whole_step, rewind, step_to_resume
from trimtab.training.finishing import finish
from trimtab.training.loading import loaded
from trimtab.training.loop import train_loop
from trimtab.training.model_checks import check_tokens_can_be_learned
from trimtab.training.oom_retry import Setbacks
from trimtab.training.opening import disk_needed, open_folder
from trimtab.training.parts import journal_for, parts_for, scores_for
from trimtab.training.placement import wait_for_room
from trimtab.training.planning import Job, Settled, announce, announce_new_length, plan_to_run, prepare, replanned
from trimtab.training.results import Result
from trimtab.training.resume import resumed_job, stored_knobs
from trimtab.training.retry import Restarts
from trimtab.training.state import Run

log = logging.getLogger(__name__)

_AGAIN = "the same command"
_WORTH_COLLECTING = 10**6


class Session:
    def __init__(
        self, inputs: Inputs, folder: RunFolder, *, restart: bool, from_step: int | None, python_values: str | None
    ) -> None:
        self._began = time.perf_counter()
        self._folder, self._has_begun, self._rewind = folder, False, from_step is not None
        checkpoint = None if restart else step_to_resume(folder, from_step)
        self._home = folder.path
        self._python_values = python_values
        self._resuming = checkpoint is not None
        self._checkpoint = latest_whole_step(folder, checkpoint, is_chosen=self._rewind) if checkpoint else 0
        # Given again, either flag would undo this start's work.
        self._again = _AGAIN + " without --restart" * restart + " without --from-step" * self._rewind
        self._job = self._prepared(inputs)
        folder.refuse_models(subject.files.root.folder for subject in self._job.problem.subjects().values())

    def run(self, run_log: RunLog, interrupts: Interrupts, progress: Progress) -> Result:
        try:
            return self._run(run_log, interrupts, progress)
        except TrimtabError as error:
            if self._has_begun:  # The parts that advise running again do not know of the flags.
                error.args = (str(error).replace(_AGAIN, self._again),)
            raise
        finally:
            if self._job.architecture.parameters > _WORTH_COLLECTING:  # A later run is planned on what is free.
                release_everything(self._job.problem.target.kind)

    def _prepared(self, inputs: Inputs) -> Job:
        if not self._resuming:
            return prepare(inputs, Settled())
        return resumed_job(inputs, self._folder, self._checkpoint, is_chosen=self._rewind)

    def _run(self, run_log: RunLog, interrupts: Interrupts, progress: Progress) -> Result:
        job, folder = self._job, self._folder
        try:
            progress.activity("Planning")
            planned = plan_to_run(job, stored_knobs(job, folder) if self._resuming else None, begun=self._resuming)
        finally:
            progress.activity(None)
        if not self._resuming:
            check_tokens_can_be_learned(job.problem, job.architecture, job.codec, job.tasks.train)
        announce(job, planned)
        announce_new_length(job, self._checkpoint, folder.summary.get("total_steps") or job.steps)
        log.info("Folder   %s", folder.path)
        preflight(job.machine, planned.devices, folder.path, disk_needed(job, planned, folder, self._checkpoint))
        setbacks, restarts = Setbacks(job.problem), Restarts()
        while True:
            try:
                return self._attempt(planned, run_log, interrupts, progress)
            except PathsFailedError as failure:
                self._job, planned = replanned(job, failure, partial(plan_to_run, begun=self._resuming))
                setbacks = Setbacks((job := self._job).problem)
                continue
            except (RuntimeError, MemoryError, WorkerLostError) as error:
                if not _calls_for_another_try(error):
                    raise
                cause, is_lost = first_line(error)[:160], isinstance(error, WorkerLostError)
            release_everything(job.problem.target.kind)
            if self._has_begun:
                self._resuming, self._rewind, self._checkpoint = True, False, folder.checkpoints.latest()
            try:
                if is_lost:
                    interrupts.raise_if_waiting()
                    restarts.allow(self._checkpoint, cause)
                    planned = self._plan_after_loss(planned, progress)
                    setbacks = setbacks if self._job is job else Setbacks((job := self._job).problem)
                else:
                    planned = setbacks.next_plan(planned, self._checkpoint, cause)
            except (TrimtabError, KeyboardInterrupt) as error:
                if self._has_begun and isinstance(error, DoesNotFitError):  # With more room, plan afresh.
                    folder.update_summary(out_of_memory=True)
                self._record_stop(error)
                raise

    def _plan_after_loss(self, planned: Planned, progress: Progress) -> Planned:
        """The same plan, if the cluster has room for it again in time. Otherwise one for what is left."""
        try:
            progress.activity("Waiting for the cluster")
            if wait_for_room(self._job, planned):
                return planned
            progress.activity("Planning")
            log.warning("The cluster has not made up for the loss, so the run is planned for what is left.")
            self._job = self._prepared(self._job.inputs)
            planned = plan_to_run(self._job, begun=self._resuming)
        except InputError as error:
            raise DoesNotFitError(f"What is left of the cluster cannot hold the run. {error}") from None
        finally:
            progress.activity(None)
        announce(self._job, planned)
        return planned

    def _attempt(self, planned: Planned, run_log: RunLog, interrupts: Interrupts, progress: Progress) -> Result:
        job, folder = self._job, self._folder
        with loaded(job, planned, folder.path) as held:
            parts = parts_for(job, held)
            run = Run(
                folder=folder,
                settings=job.recipe.run,
                steps=job.steps,
                learners=held.placement.learners,
                parts=[parts.source, parts.algorithm],
                scores=scores_for(job, parts.evaluator, folder, progress),
                journal=journal_for(job, held, folder, progress),
                progress=progress,
                interrupts=interrupts,
                began=self._began,
            )
            try:
                self._begin(run, planned, run_log)
                run.start(self._checkpoint)
                train_loop(run, parts.source, parts.algorithm, held.placement)
                return finish(run, job, self._again)
            except BaseException as error:
                self._stop(run, error)
                if is_file_error(error):
                    raise TrimtabError(
                        f"A file could not be read or written: {first_line(error)}. "
                        f"Mend that, and run {_AGAIN} to resume."
                    ) from error
                raise
            finally:
                interrupts.must_wait = lambda: False
                progress.activity(None)
                run.journal.trackers.close(failed=folder.summary.get("status") == "failed")
                if folder.path != self._home:
                    self._abandon_restart()

    def _begin(self, run: Run, planned: Planned, run_log: RunLog) -> None:
        folder = self._folder
        asides = [complete_rewinding(folder)]
        if self._resuming and (self._rewind or folder.checkpoints.latest() > self._checkpoint):
            asides.append(rewind(folder, self._checkpoint, keep_model=not self._rewind))
        for aside in filter(None, asides):
            log.info("The later steps are set aside in %s.", aside)
        if not self._resuming and folder.has_progress():
            stage_restart(folder)
            run.replace_earlier_run = partial(self._replace_earlier_run, run_log)
            log.info("The earlier run stays in place until this one has a checkpoint.")
        elif not self._resuming:
            folder.clear()
        open_folder(self._job, planned, folder, self._checkpoint, self._python_values)
        if not run.replace_earlier_run:
            self._has_begun = True
            run_log.write_to(folder.log)
        log.info(
            "Plan: %s", ", ".join(f"{key} {value}" for key, value in planned.plan.resources.items()), extra=FILE_ONLY
        )

    def _replace_earlier_run(self, run_log: RunLog) -> None:
        self._leave_staging()
        self._has_begun = True
        run_log.write_to(self._folder.log)

    def _abandon_restart(self) -> None:
        if not self._folder.checkpoints.steps() and not self._has_begun:
            log.info("The new run has no checkpoint, so the earlier run in %s is unchanged.", self._home)
        with suppress(OSError):  # The next start tries again.
            self._leave_staging()

    def _leave_staging(self) -> None:
        settle_restart(self._home)
        self._folder.point_at(self._home)
        self._folder.inspect()

    def _stop(self, run: Run, error: BaseException) -> None:
        """Keep every whole step. A restart that fails before its first checkpoint keeps the earlier run instead."""
        has_failed = not isinstance(error, KeyboardInterrupt) and not _calls_for_another_try(error)
        if is_out_of_memory(error):
            traceback.clear_frames(error.__traceback__)  # They hold the step's activations.
            for learner in run.learners.trained:
                learner.sleep()
        try:
            if has_failed and run.replace_earlier_run:
                run.finish_saving()
            elif not isinstance(error, SaveError):
                run.save()
        except WorkerLostError:
            pass  # The last checkpoint is all that there is.
        except (TrimtabError, OSError, RuntimeError, MemoryError) as also:
            log.warning("%s", first_line(also))
        run.progress.activity(None)
        if _calls_for_another_try(error):
            self._folder.update_summary(peak_bytes=run.journal.peak_bytes())
        else:
            self._record_stop(error)

    def _record_stop(self, error: BaseException) -> None:
        if not self._has_begun:
            return
        interrupted, saved = isinstance(error, KeyboardInterrupt), self._folder.checkpoints.latest()
        reason = None if interrupted else secrets_of(self._job.recipe).hide(str(error) or type(error).__name__)
        with suppress(OSError):
            self._folder.update_summary(status="interrupted" if interrupted else "failed", steps=saved, error=reason)
        if reason:
            log.error("Error: %s", reason, extra=FILE_ONLY)
        if saved:
            log.info("Stopped, with a checkpoint of step %d. To resume from it, run %s.", saved, self._again)


def _calls_for_another_try(error: BaseException) -> bool:
    return isinstance(error, WorkerLostError) or is_out_of_memory(error)
