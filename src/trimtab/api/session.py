"""One start of a run, fresh or resumed: from checked inputs to the saved model."""

import logging
import math
import time
import traceback
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from trimtab.api import closing_words
from trimtab.api.inputs import Inputs, secrets_of
from trimtab.api.job import Job, Settled, announce, plan_to_run, prepare
from trimtab.api.loading import loaded
from trimtab.api.parts import parts_for
from trimtab.api.planning import PARTNER_KEYS
from trimtab.api.results import Result
from trimtab.core.errors import DoesNotFitError, InputError, TrimtabError, first_line, is_out_of_memory
from trimtab.core.interrupts import Interrupts
from trimtab.core.progress import Progress
from trimtab.core.records import Knobs
from trimtab.doctor.preflight import preflight
from trimtab.hardware.devices import release_everything
from trimtab.loop import train_loop
from trimtab.loop.run import Run
from trimtab.loop.scores import Scores
from trimtab.planner.planning import Planned, knobs_from
from trimtab.planner.setbacks import Setbacks
from trimtab.recipe.resolved import refused_changes, to_tree
from trimtab.runs.checkpoints import SaveError
from trimtab.runs.folder import RunFolder
from trimtab.runs.log import FILE_ONLY, RunLog

log = logging.getLogger(__name__)


class Session:
    def __init__(self, inputs: Inputs, folder: RunFolder, *, restart: bool) -> None:
        self._began = time.perf_counter()
        self._folder, self._has_begun = folder, False
        self._resuming = folder.has_progress() and not restart
        self._checkpoint = folder.checkpoints.latest() if self._resuming else 0
        self._job = self._resumed(inputs) if self._resuming else prepare(inputs, Settled())

    def run(self, run_log: RunLog, interrupts: Interrupts, progress: Progress) -> Result:
        job = self._job
        try:
            progress.activity("Planning")
            planned = plan_to_run(job, self._stored_knobs())
        finally:
            progress.activity(None)
        announce(job, planned)
        log.info("Folder   %s", self._folder.path)
        preflight(job.machine, job.problem.target.device, self._folder.path, self._disk_needed(planned))
        setbacks = Setbacks(job.problem)
        while True:
            try:
                return self._attempt(planned, run_log, interrupts, progress)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                cause = first_line(error)[:160]
            release_everything(job.problem.target.kind)
            self._resuming = self._resuming or self._has_begun
            self._checkpoint = self._folder.checkpoints.latest() if self._resuming else 0
            try:
                planned = setbacks.next_plan(planned, self._checkpoint, cause)
            except DoesNotFitError as error:
                self._record_stop(error)
                raise

    def _attempt(self, planned: Planned, run_log: RunLog, interrupts: Interrupts, progress: Progress) -> Result:
        job, recipe = self._job, self._job.recipe
        with loaded(job, planned, self._folder.path) as held:
            parts, learners = parts_for(job, held), held.placement.learners
            run = Run(
                folder=self._folder,
                settings=recipe.run,
                steps=job.steps,
                learners=learners,
                parts=[parts.source, parts.algorithm],
                scores=Scores(parts.evaluator, recipe.eval, self._folder.evals, progress) if parts.evaluator else None,
                progress=progress,
                interrupts=interrupts,
                secrets=secrets_of(recipe),
                memory=held.memory,
                device=job.problem.target.device,
            )
            try:
                self._begin(planned, run_log)
                run.start(self._checkpoint)
                train_loop(run, parts.source, parts.algorithm, held.placement)
                return self._finish(run, planned)
            except BaseException as error:
                self._stop(run, error)
                if isinstance(error, OSError | SafetensorError):
                    raise TrimtabError(
                        f"A file could not be read or written: {first_line(error)}. "
                        "Mend that, and run the same command to resume."
                    ) from error
                raise
            finally:
                interrupts.must_wait = lambda: False
                progress.activity(None)

    def _resumed(self, inputs: Inputs) -> Job:
        stored, summary = self._folder.stored_recipe(), self._folder.summary
        same_model = (stored.get("model"), stored.get("revision")) == (inputs.recipe.model, inputs.recipe.revision)
        commits = (summary.get("revision"), summary.get("base_revision")) if same_model else (None, None)
        same_partners = _partner_names(stored) == _partner_names(to_tree(inputs.recipe))
        partners = summary.get("partner_revisions", {}) if same_partners else {}
        job = prepare(inputs, Settled(stored["tuning"]["dtype"], *commits, partners))
        changes = refused_changes(stored, job.recipe) or [
            f"the content of {key} has changed"
            for key, fingerprint in _fingerprints(job).items()
            if summary.get("fingerprints", {}).get(key) != fingerprint
        ]
        if job.steps < self._checkpoint:
            changes.append(f"run.steps is {job.steps}, and {self._checkpoint} steps are done already")
        if "model_files" in summary and not self._checkpoint:
            changes.append("it has a trained model, and its checkpoints are gone")
        if changes:
            raise InputError(
                f"{self._folder.path} holds a run that this recipe cannot resume: {'; '.join(changes)}. "
                "Use --restart to replace that run, or set another run.dir."
            )
        return job

    def _stored_knobs(self) -> Knobs | None:
        """The same plan gives the same bits, so it stays unless the machine or `resources` has changed."""
        folder, job = self._folder, self._job
        if not self._resuming or folder.summary.get("machine") != _machine(job):
            return None
        unchanged = folder.stored_recipe().get("resources", {}) == to_tree(job.recipe.resources)
        return knobs_from(folder.stored_plan().get("resources", {})) if unchanged else None

    def _disk_needed(self, planned: Planned) -> int:
        settings, trained = self._job.recipe.run, 4 * planned.trainable
        saves = math.ceil((self._job.steps - self._checkpoint) / settings.save_every)
        checkpoints = min(saves, max(1, settings.keep + 1 - len(self._folder.checkpoints.steps())))
        offloaded = planned.plan.offloaded_bytes * self._job.problem.target.shares_host_memory
        return (3 * checkpoints + 1) * trained + offloaded

    def _begin(self, planned: Planned, run_log: RunLog) -> None:
        """The first write. Until the weights had loaded, bad input could still turn up, and must cost nothing."""
        job, folder = self._job, self._folder
        if not self._resuming:
            folder.clear()
        folder.begin(
            self._checkpoint,
            to_tree(job.recipe),
            asdict(planned.plan),
            total_steps=job.steps,
            eval_before=folder.summary.get("eval_before"),
            eval_after=None,
            predicted_peak_bytes=planned.plan.peak_bytes,
            peak_bytes=folder.summary.get("peak_bytes"),
            warnings=[],
            error=None,
            model=job.recipe.model,
            revision=job.problem.files.commit,
            base_revision=job.problem.files.base and job.problem.files.base.commit,
            partner_revisions={role: files.commit for role, files in job.problem.others.items()},
            rows=job.tasks.counts(),
            fingerprints=_fingerprints(job),
            machine=_machine(job),
            versions={name: version(name) for name in ("trimtab", "torch", "transformers", "peft")},
        )
        self._has_begun = True
        run_log.write_to(folder.log)
        log.info(
            "Plan: %s", ", ".join(f"{key} {value}" for key, value in planned.plan.resources.items()), extra=FILE_ONLY
        )

    def _finish(self, run: Run, planned: Planned) -> Result:
        def write_model(path: Path) -> None:
            run.learners.policy.export(path)
            self._job.codec.save(path)

        run.progress.activity("Saving the model")
        self._folder.publish_model(write_model)
        after = run.scores.at(run.done) if run.scores else None
        result = Result(
            dir=self._folder.path,
            model_dir=self._folder.model,
            steps=run.done,
            eval_before=run.before.mean if run.before else None,
            eval_after=after.mean if after else None,
            warnings=tuple(run.watch.concerns().values()),
        )
        peak = run.peak_bytes()
        self._folder.update_summary(
            status="finished", eval_after=result.eval_after, peak_bytes=peak, warnings=result.warnings
        )
        run.progress.activity(None)
        peaks = peak, planned.plan.peak_bytes
        closing_words.say(result, self._job.recipe, run.before, after, time.perf_counter() - self._began, peaks)
        return result

    def _stop(self, run: Run, error: BaseException) -> None:
        """Keep every whole step, whatever went wrong."""
        if is_out_of_memory(error):
            traceback.clear_frames(error.__traceback__)  # They hold the step's activations.
            for learner in run.learners.trained:
                learner.sleep()
        try:
            if not isinstance(error, SaveError):
                run.save()
        except (SaveError, OSError, RuntimeError, MemoryError) as also:
            log.warning("%s", first_line(also))
        run.progress.activity(None)
        if is_out_of_memory(error):
            self._folder.update_summary(peak_bytes=run.peak_bytes())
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
            log.info("Stopped, with a checkpoint of step %d. The same command resumes from it.", saved)


def _partner_names(tree: Mapping[str, Any]) -> list[str | None]:
    algorithm = tree.get("algorithm", {})
    return [algorithm.get("teacher"), algorithm.get("critic", {}).get("model")]


def _fingerprints(job: Job) -> dict[str, str]:
    return {
        "model": job.problem.files.fingerprint(),
        "chat.template": job.codec.fingerprint(),
        **{PARTNER_KEYS[role]: files.fingerprint() for role, files in job.problem.others.items()},
        **job.tasks.fingerprints,
    }


def _machine(job: Job) -> dict[str, Any]:
    target = job.problem.target
    return {"device": target.kind, "name": target.name, "memory_bytes": (target.device or target.host).memory_bytes}
