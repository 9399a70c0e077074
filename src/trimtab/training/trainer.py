"""The `Trainer`, which takes a run from its checked inputs to its saved model."""

import logging
import pkgutil
import time
import traceback
from dataclasses import replace
from functools import partial

from trimtab.core.errors import (
    DoesNotFitError,
    TrimtabError,
    WorkerLostError,
    explain_file_errors,
    first_line,
    is_out_of_memory,
    is_retryable,
)
from trimtab.core.fast_paths import PathsFailedError
from trimtab.core.progress import Progress
from trimtab.core.protocols import Algorithm
from trimtab.core.runtime import Interrupts
from trimtab.doctor.preflight import preflight
from trimtab.evaluation.history import EvalHistory
from trimtab.hardware.devices import release_all_memory
from trimtab.job.defaults import evaluation_interval
from trimtab.job.inputs import Inputs
from trimtab.job.job import RunnableJob
from trimtab.job.model_checks import check_tokens_can_be_learned
from trimtab.planner.plan import ExecutionPlan
from trimtab.preprocess.dataset import ExampleBatches, ExampleDataset
from trimtab.recipe.schema import sampling_params
from trimtab.recipe.stored import secrets_of, to_tree
from trimtab.rollout.batches import PendingBatches, RolloutBatches
from trimtab.runs.checkpoints import SaveError
from trimtab.runs.folder import RunFolder
from trimtab.runs.trackers import Trackers
from trimtab.training.callback_trial import try_callbacks
from trimtab.training.callbacks import Callbacks, load_callbacks
from trimtab.training.evaluator import build_evaluator
from trimtab.training.finish import finish_run
from trimtab.training.health import HealthMonitor
from trimtab.training.logger import MetricsLogger
from trimtab.training.loop import TrainingLoop
from trimtab.training.placement import LoadedModels, load_models, release_memory_after, wait_for_workers
from trimtab.training.planning import announce, announce_new_length, plan_to_run, replan_without_failed_paths
from trimtab.training.resolve import job_to_run
from trimtab.training.resume import job_to_resume, stored_settings
from trimtab.training.retry import RetryCounter, count_restart, plan_after_oom, plan_for_remaining_nodes
from trimtab.training.run_start import RunStart
from trimtab.training.state import TrainState
from trimtab.training.step_format import StepFormat

log = logging.getLogger(__name__)


class Trainer:
    """Trains one run, new or resumed. Read `train` first, then `_load_and_train`, then `training/loop.py`."""

    def __init__(self, inputs: Inputs, start: RunStart, interrupts: Interrupts, progress: Progress) -> None:
        self._began = time.perf_counter()
        self._start, self._interrupts, self._progress = start, interrupts, progress
        self._oom_retries, self._restarts = RetryCounter(), RetryCounter()
        self._callbacks = load_callbacks(inputs.recipe)
        try_callbacks(self._callbacks, inputs.recipe)
        self._job = self._resolve_job(inputs)
        self._pinned_resources = self._job.recipe.resources
        start.folder.refuse_models(model.files.root.folder for model in self._job.roles().values())

    @property
    def job(self) -> RunnableJob:
        return self._job

    @property
    def folder(self) -> RunFolder:
        return self._start.folder

    def train(self) -> None:
        """Plan the run, check that it can start, and train it. After a failure that allows it, try again."""
        job, start = self._job, self._start
        try:
            with self._progress.showing("Planning"):
                stored = stored_settings(job, start.folder) if start.is_resuming else None
                execution = plan_to_run(job, stored, is_resuming=start.is_resuming)
            if not start.is_resuming:
                check_tokens_can_be_learned(job)
            announce(job, execution.plan)
            announce_new_length(job, start.checkpoint, start.folder.summary.get("total_steps") or job.steps)
            log.info("Folder   %s", start.folder.path)
            preflight(job.machine, execution.devices, start.folder.path, start.disk_needed(job, execution))
            self._train_with_retries(execution)
        except (TrimtabError, KeyboardInterrupt) as error:
            if isinstance(error, TrimtabError):
                start.set_resume_command(error)
            if start.folder.summary.get("status") == "running":  # It has ended between two attempts.
                start.record_stop(error, secrets_of(job.recipe))
            raise
        finally:
            release_memory_after(job)

    def _train_with_retries(self, execution: ExecutionPlan) -> None:
        while True:
            try:
                self._load_and_train(execution)
                return
            except PathsFailedError as failure:
                plan = partial(plan_to_run, is_resuming=self._start.is_resuming)
                self._job, execution = replan_without_failed_paths(self._job, failure, plan)
                self._oom_retries = RetryCounter()
                continue
            except (RuntimeError, MemoryError, WorkerLostError) as error:
                if not is_retryable(error):
                    raise
                cause, lost_a_worker = first_line(error)[:160], isinstance(error, WorkerLostError)
            # This is outside the `except` block, because the error's traceback keeps the models alive.
            execution = self._recover(execution, cause, lost_a_worker=lost_a_worker)

    def _load_and_train(self, execution: ExecutionPlan) -> None:
        """Load the models, build the parts of the loop, and train from the checkpoint to the last step."""
        job, start = self._job, self._start
        with load_models(job, execution, start.folder.path) as models, explain_file_errors(resumable=True):
            loop = self._build_loop(models)
            state = loop.state
            self._check_metric_key(state.evals)
            try:
                state.replace_earlier_run = start.open_folder(job, execution)
                state.start(start.checkpoint)
                loop.run()
                finish_run(state, job, start.resume_command)
            except BaseException as error:
                if isinstance(error, Exception) and self._interrupts.was_signaled and not isinstance(error, SaveError):
                    # A signal to the whole job also ends workers, rewards and tools, whose errors are only its effect.
                    log.warning("After the signal to stop: %s", first_line(error))
                    self._save_after_failure(state, interrupt := KeyboardInterrupt())
                    raise interrupt from None
                self._save_after_failure(state, error)
                raise
            finally:
                self._interrupts.must_defer = lambda: False
                self._progress.set_activity(None)
                state.logger.trackers.close(failed=start.folder.summary.get("status") == "failed")
                start.close_folder()

    def _build_loop(self, models: LoadedModels) -> TrainingLoop:
        job, recipe, folder = self._job, self._job.recipe, self._start.folder
        settings = recipe.algorithm

        algorithm: Algorithm
        batches: ExampleBatches | RolloutBatches
        algorithm_class = pkgutil.resolve_name(settings.spec.implementation)
        if isinstance(job.dataset, ExampleDataset):
            algorithm = algorithm_class(settings)
            batches = ExampleBatches(job.dataset.train, settings.rows_per_step, recipe.run.seed, job.dataset.mixture)
        else:
            algorithm = algorithm_class(settings, recipe.sampling.max_new_tokens)
            params = sampling_params(recipe.sampling)
            batches = RolloutBatches(
                job.dataset.train, settings, params, job.inputs.scorer, recipe.run.seed, job.dataset.mixture
            )
        pending = PendingBatches() if settings.staleness else None

        secrets = secrets_of(recipe)
        evals = None
        if evaluator := build_evaluator(job, models):
            every, patience = evaluation_interval(recipe), recipe.eval.patience
            evals = EvalHistory(evaluator, folder, self._progress, secrets, every=every, patience=patience)

        logger = MetricsLogger(
            folder=folder,
            steps=job.steps,
            step_format=StepFormat(settings.spec),
            health=HealthMonitor(settings.spec, keeps_best=job.recipe.run.keep_best),
            trackers=Trackers(recipe.run.trackers, folder.path, to_tree(recipe), secrets),
            progress=self._progress,
            secrets=secrets,
            memory=models.memory,
            device=None if job.joins_cluster else job.budget.device,
        )
        state = TrainState(
            folder=folder,
            settings=recipe.run,
            steps=job.steps,
            learners=models.placement.learners,
            other_state=[*([pending] if pending else []), batches, algorithm],
            evals=evals,
            callbacks=Callbacks(self._callbacks, secrets) if self._callbacks else None,
            logger=logger,
            progress=self._progress,
            interrupts=self._interrupts,
            began=self._began,
        )
        return TrainingLoop(
            state=state,
            algorithm=algorithm,
            placement=models.placement,
            rollouts=models.rollouts,
            batches=batches,
            pending=pending,
        )

    def _check_metric_key(self, evals: EvalHistory | None) -> None:
        """Only a reward's results show if it has the key in `eval.metric`, so score before the folder is written."""
        names_a_key = "/" in (self._job.recipe.eval.metric or "")
        if evals and names_a_key and not (self._start.is_resuming and 0 in evals.eval_log.read()):
            with self._progress.showing("Scoring"):
                evals.measure_start()

    def _resolve_job(self, inputs: Inputs) -> RunnableJob:
        start = self._start
        if not start.is_resuming:
            return job_to_run(inputs)
        return job_to_resume(inputs, start.folder, start.checkpoint, is_chosen=start.is_rewinding)

    def _save_after_failure(self, state: TrainState, error: BaseException) -> None:
        """Save the last completed step, unless that would let a failed `--restart` replace the earlier run."""
        has_failed = not isinstance(error, KeyboardInterrupt) and not is_retryable(error)
        if is_out_of_memory(error):
            traceback.clear_frames(error.__traceback__)  # They hold the step's activations.
            for learner in state.learners.trained:
                learner.sleep()
        try:
            if has_failed and state.replace_earlier_run:
                state.finish_saving()
            elif not isinstance(error, SaveError):
                state.save()  # It does nothing once the failed step has begun to change the weights.
        except WorkerLostError:
            pass  # The last checkpoint is all that there is.
        except (TrimtabError, OSError, RuntimeError, MemoryError) as second_error:
            log.warning("%s", first_line(second_error))
        self._progress.set_activity(None)
        if is_retryable(error):
            state.folder.update_summary(peak_bytes=state.logger.peak_bytes())
        else:
            self._start.record_stop(error, secrets_of(self._job.recipe))

    def _recover(self, failed: ExecutionPlan, cause: str, *, lost_a_worker: bool) -> ExecutionPlan:
        """Free the device and go back to the last checkpoint, after an OOM or the loss of a worker."""
        start = self._start
        release_all_memory(self._job.budget.kind)
        start.go_back_to_latest_checkpoint()
        try:
            self._interrupts.raise_if_deferred()
            if not lost_a_worker:
                return plan_after_oom(self._job, failed.settings, self._oom_retries, start.checkpoint, cause)
            count_restart(self._restarts, start.checkpoint, cause)
            return self._plan_after_worker_loss(failed)
        except DoesNotFitError:
            if start.has_begun and not lost_a_worker:  # The next start must not reuse this plan.
                start.folder.update_summary(out_of_memory=True)
            raise

    def _plan_after_worker_loss(self, failed: ExecutionPlan) -> ExecutionPlan:
        """Keep the plan if the cluster has room for it again in time, and otherwise plan for the nodes that remain."""
        with self._progress.showing("Waiting for the cluster"):
            if wait_for_workers(self._job, failed):
                return failed
        log.warning("The cluster has not made up for the loss, so the run is planned for what is left.")
        with self._progress.showing("Planning"):
            recipe = self._job.recipe.model_copy(update={"resources": self._pinned_resources})
            self._job, execution = plan_for_remaining_nodes(replace(self._job, recipe=recipe))
        self._oom_retries = RetryCounter()
        announce(self._job, execution.plan)
        return execution
