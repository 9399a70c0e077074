"""One start of a run, fresh or resumed: from checked inputs to the saved model."""

import logging
import pkgutil
import time
from contextlib import suppress
from dataclasses import asdict, fields, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from trimtab.api import closing_words
from trimtab.api.inputs import Inputs, secrets_of
from trimtab.api.job import Job, Settled, announce, loaded, prepare
from trimtab.api.results import Result
from trimtab.core.errors import InputError, TrimtabError, first_line
from trimtab.core.interrupts import Interrupts
from trimtab.core.progress import Progress
from trimtab.core.records import Plan
from trimtab.hardware.devices import total_memory
from trimtab.hardware.memory import PeakMemory
from trimtab.loop import train_loop
from trimtab.loop.run import Run
from trimtab.loop.scores import Scores
from trimtab.recipe.resolved import decoding, refused_changes, to_tree
from trimtab.recipe.tables import ALGORITHMS
from trimtab.rollout.episodes import Rollouts
from trimtab.rollout.evaluation import Evaluator
from trimtab.rollout.source import RolloutSource
from trimtab.runs.checkpoints import SaveError
from trimtab.runs.folder import RunFolder
from trimtab.runs.log import FILE_ONLY, RunLog

log = logging.getLogger(__name__)


class Session:
    def __init__(self, inputs: Inputs, folder: RunFolder, *, restart: bool) -> None:
        self._began = time.perf_counter()
        self._folder = folder
        self._resuming = folder.has_progress() and not restart
        self._checkpoint = folder.checkpoints.latest() if self._resuming else 0
        self._job = self._resumed(inputs) if self._resuming else prepare(inputs, Settled())

    def run(self, run_log: RunLog, interrupts: Interrupts, progress: Progress) -> Result:
        job, folder, recipe = self._job, self._folder, self._job.recipe
        announce(job)
        log.info("Folder   %s", folder.path)
        with PeakMemory(job.plan.device) as memory, loaded(job) as rollouts:
            source = RolloutSource(rollouts, job.tasks.train, recipe.algorithm, decoding(recipe.sampling))
            algorithm = pkgutil.resolve_name(ALGORITHMS[recipe.algorithm.name])(recipe.algorithm)
            run = Run(
                folder=folder,
                settings=recipe.run,
                steps=job.steps,
                learner=rollouts.placement.learners.policy,
                parts=[source, algorithm],
                scores=self._scores(rollouts, progress),
                progress=progress,
                interrupts=interrupts,
                secrets=secrets_of(recipe),
                memory=memory,
            )
            try:
                self._begin(run_log)
                run.start(self._checkpoint)
                train_loop(run, source, algorithm, rollouts.placement)
                return self._finish(run)
            except BaseException as error:
                self._stop(run, error)
                if isinstance(error, OSError | SafetensorError):
                    raise TrimtabError(
                        f"A file could not be read or written: {first_line(error)}. "
                        "Mend that, and run the same command to resume."
                    ) from error
                raise
            finally:
                progress.activity(None)

    def _resumed(self, inputs: Inputs) -> Job:
        stored, summary = self._folder.stored_recipe(), self._folder.summary
        same_model = (stored.get("model"), stored.get("revision")) == (inputs.recipe.model, inputs.recipe.revision)
        commits = (summary.get("revision"), summary.get("base_revision")) if same_model else ()
        job = prepare(inputs, Settled(stored["tuning"]["dtype"], *commits))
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
        plan = self._folder.stored_plan().get("resources", {})
        unchanged = stored.get("resources", {}) == to_tree(job.recipe.resources) and summary.get("machine") == _machine(
            job
        )
        if unchanged and plan.keys() == {field.name for field in fields(Plan)}:
            return replace(job, plan=Plan(**plan))
        return job

    def _scores(self, rollouts: Rollouts, progress: Progress) -> Scores | None:
        recipe, held_out = self._job.recipe, self._job.tasks.held_out
        if held_out is None:
            return None
        evaluator = Evaluator(rollouts, held_out, recipe.eval, decoding(recipe.sampling, recipe.eval.sampling))
        return Scores(evaluator, recipe.eval, self._folder.evals, progress)

    def _begin(self, run_log: RunLog) -> None:
        """The first write. Until the weights had loaded, bad input could still turn up, and must cost nothing."""
        job, folder = self._job, self._folder
        if not self._resuming:
            folder.clear()
        folder.begin(
            self._checkpoint,
            to_tree(job.recipe),
            {"resources": asdict(job.plan)},
            total_steps=job.steps,
            eval_before=folder.summary.get("eval_before"),
            eval_after=None,
            predicted_peak_bytes=None,
            peak_bytes=folder.summary.get("peak_bytes"),
            warnings=[],
            error=None,
            model=job.recipe.model,
            revision=job.files.commit,
            base_revision=job.files.base and job.files.base.commit,
            rows=job.tasks.counts(),
            fingerprints=_fingerprints(job),
            machine=_machine(job),
            versions={name: version(name) for name in ("trimtab", "torch", "transformers", "peft")},
        )
        run_log.write_to(folder.log)
        log.info("Plan: %s", ", ".join(f"{key} {value}" for key, value in asdict(job.plan).items()), extra=FILE_ONLY)

    def _finish(self, run: Run) -> Result:
        def write_model(path: Path) -> None:
            run.learner.export(path)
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
        closing_words.say(result, self._job.recipe, run.before, after, time.perf_counter() - self._began, peak)
        return result

    def _stop(self, run: Run, error: BaseException) -> None:
        """Keep every whole step, whatever went wrong."""
        interrupted = isinstance(error, KeyboardInterrupt)
        reason = None if interrupted else run.secrets.hide(str(error) or type(error).__name__)
        try:
            if not isinstance(error, SaveError):
                run.save()
        except (SaveError, OSError, RuntimeError) as also:
            log.warning("%s", first_line(also))
        saved = self._folder.checkpoints.latest()
        if self._folder.summary:
            with suppress(OSError):
                self._folder.update_summary(
                    status="interrupted" if interrupted else "failed", steps=saved, error=reason
                )
        if reason:
            log.error("Error: %s", reason, extra=FILE_ONLY)
        run.progress.activity(None)
        if saved:
            log.info("Stopped, with a checkpoint of step %d. The same command resumes from it.", saved)


def _fingerprints(job: Job) -> dict[str, str]:
    return {"model": job.files.fingerprint(), "chat.template": job.codec.fingerprint(), **job.tasks.fingerprints}


def _machine(job: Job) -> dict[str, Any]:
    return {"device": job.plan.device, "memory_bytes": total_memory(job.plan.device)}
