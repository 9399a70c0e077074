"""How one invocation of `train` takes over its run folder: as a new run, a resume, a rewind or a restart.

Nothing is written until the weights have loaded, because bad input can turn up until then and must cost nothing.
"""

import logging
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict
from importlib.metadata import version
from secrets import token_hex

from trimtab.core.errors import SAME_COMMAND, TrimtabError
from trimtab.job.job import Job, RunnableJob
from trimtab.planner.plan import ExecutionPlan
from trimtab.recipe.changes import given_after_resume, given_keys
from trimtab.recipe.fingerprints import fingerprint
from trimtab.recipe.stored import to_tree
from trimtab.recipe.variables import Secrets
from trimtab.runs import transactions
from trimtab.runs.folder import RunFolder
from trimtab.runs.log import FILE_ONLY, RunLog
from trimtab.runs.stages import earlier_stages, stages_to_json
from trimtab.training.evaluator import agent_identity
from trimtab.training.resolve import machine_summary
from trimtab.training.resume import fingerprints
from trimtab.training.rotary_length import rotary_length

log = logging.getLogger(__name__)


class RunStart:
    """Knows the checkpoint that training starts from, prepares the folder for it, and records how training stopped."""

    def __init__(
        self,
        folder: RunFolder,
        run_log: RunLog,
        *,
        restart: bool,
        from_step: int | None,
        python_values: str | None,
        in_python: bool,
    ) -> None:
        """`python_values` tells this job from others that share its default folder. It is None with `run.dir`."""
        self.folder, self._home = folder, folder.path
        self._run_log, self._python_values = run_log, python_values
        step = None if restart else transactions.step_to_resume(folder, from_step)
        self.is_resuming = step is not None
        self.is_rewinding = from_step is not None
        self.checkpoint = transactions.latest_intact_step(folder, step, is_chosen=self.is_rewinding) if step else 0
        self.has_begun = False
        """Whether the folder is this run's. Under `--restart` it is the earlier run's until the first checkpoint."""
        same = "the same call" if in_python else SAME_COMMAND
        flags = ("restart=True", "from_step") if in_python else ("--restart", "--from-step")
        self.resume_command = f"{same} without {flags[self.is_rewinding]}" if restart or self.is_rewinding else same
        """What to run to resume. Given again, either flag would undo this start's work."""

    def disk_needed(self, job: Job, execution: ExecutionPlan) -> int:
        """Return the bytes that the new checkpoints, the saved model and any offloaded tensors or copies will take."""
        settings, weight_bytes = job.recipe.run, 4 * execution.trainable_parameters
        every = min(settings.save_every, (settings.keep_best and job.recipe.eval.every) or settings.save_every)
        kept = sum(not 0 < self.checkpoint < step for step in self.folder.checkpoints.steps())
        saves = math.ceil((job.steps - self.checkpoint) / every)
        checkpoints = min(saves, max(1, settings.keep + settings.keep_best + 1 - kept))
        offloaded = execution.plan.offloaded_bytes if job.budget.shares_host_memory else 0
        copies = checkpoints
        if job.budget.shares_host_memory and job.recipe.algorithm.may_undo_updates:  # See learner/rollback.py.
            dims = execution.settings.dims
            copies += 1 if dims.is_sharded else dims.workers // dims.tensor_parallel
        return (3 * copies + 1) * weight_bytes + offloaded  # Each copy also has Adam's two moments.

    def open_folder(self, job: RunnableJob, execution: ExecutionPlan) -> Callable[[], None] | None:
        """Set later steps aside, and write the recipe, the plan and the summary.

        Under `--restart` the new run is written to a staging folder. This then returns the function that replaces the
        earlier run, to be called once the new one has a checkpoint.
        """
        folder = self.folder
        set_aside = [transactions.complete_rewind(folder)]
        if self.is_resuming and (self.is_rewinding or folder.checkpoints.latest() > self.checkpoint):
            set_aside.append(transactions.rewind(folder, self.checkpoint, keep_model=not self.is_rewinding))
        for path in filter(None, set_aside):
            log.info("The later steps are set aside in %s.", path)
        is_staged = not self.is_resuming and folder.has_progress()
        if is_staged:
            transactions.stage_restart(folder)
            log.info("The earlier run stays in place until this one has a checkpoint.")
        elif not self.is_resuming:
            folder.clear()
        self._write_opening_files(job, execution)
        if not is_staged:
            self._begin()
        settings = ", ".join(f"{key} {value}" for key, value in execution.plan.resources.items())
        log.info("Plan: %s", settings, extra=FILE_ONLY)
        return self._replace_earlier_run if is_staged else None

    def close_folder(self) -> None:
        """Leave the staging folder of a `--restart` that has not replaced the earlier run."""
        if self.folder.path == self._home:
            return
        if not self.folder.checkpoints.steps() and not self.has_begun:
            log.info("The new run has no checkpoint, so the earlier run in %s is unchanged.", self._home)
        with suppress(OSError):  # The next start tries again.
            self._leave_staging()

    def go_back_to_latest_checkpoint(self) -> None:
        """Make the next attempt resume from what this start has saved."""
        if self.has_begun:
            self.is_resuming, self.is_rewinding, self.checkpoint = True, False, self.folder.checkpoints.latest()

    def set_resume_command(self, error: TrimtabError) -> None:
        """Correct an error's advice on resuming. The code that raised it does not know this start's flags."""
        if self.has_begun:
            error.resume_command = self.resume_command

    def record_stop(self, error: BaseException, secrets: Secrets) -> None:
        """Write why training stopped to the summary and the log."""
        if not self.has_begun:
            return
        is_interrupt, saved = isinstance(error, KeyboardInterrupt), self.folder.checkpoints.latest()
        reason = None if is_interrupt else secrets.hide(str(error) or type(error).__name__)
        with suppress(OSError):
            self.folder.update_summary(status="interrupted" if is_interrupt else "failed", steps=saved, error=reason)
        if reason:
            log.error("Error: %s", reason, extra=FILE_ONLY)
        if saved:
            log.info("Stopped, with a checkpoint of step %d. To resume from it, run %s.", saved, self.resume_command)

    def _begin(self) -> None:
        self.has_begun = True
        self._run_log.write_to(self.folder.log)

    def _replace_earlier_run(self) -> None:
        self._leave_staging()
        self._begin()

    def _leave_staging(self) -> None:
        transactions.complete_restart(self._home)
        self.folder.point_at(self._home)
        self.folder.inspect()

    def _warn_of_changed_code(self, job: RunnableJob, functions: Mapping[str, str]) -> None:
        summary, reward = self.folder.summary, job.inputs.scorer.fingerprint
        has_new_reward = job.recipe.algorithm.uses_rollouts and summary.get("reward_fingerprint", reward) != reward
        earlier = summary.get("function_fingerprints", {})
        changed = ["The reward"] if has_new_reward else []
        changed += [f"The code of {key}" for key, digest in functions.items() if earlier.get(key, digest) != digest]
        for subject in changed:
            log.warning(
                "%s has changed, and steps 1 to %d were trained with the earlier one. "
                "To train with this one from the start, use --restart or another run.dir.",
                subject,
                self.checkpoint,
            )

    def _write_opening_files(self, job: RunnableJob, execution: ExecutionPlan) -> None:
        folder, given_recipe = self.folder, job.inputs.recipe
        best, functions = folder.summary.get("best_step"), job.recipe.algorithm.function_fingerprints
        if job.recipe.env and job.recipe.env.agent:
            functions = functions | {"env.agent": fingerprint(agent_identity(job.recipe.env.agent))}
        if self.checkpoint:
            self._warn_of_changed_code(job, functions)
        has_progress = folder.has_progress()
        given = given_after_resume(folder.given_keys(), given_recipe) if has_progress else given_keys(given_recipe)
        has_same_plan = folder.stored_plan().get("resources") == execution.plan.resources
        folder.begin(
            self.checkpoint,
            to_tree(job.recipe),
            asdict(execution.plan),
            total_steps=job.steps,
            given_keys=given,
            eval_before=folder.summary.get("eval_before"),
            eval_after=None,
            eval_metric=None,
            eval_change=None,
            eval_verdict=None,
            eval_caveat=None,
            python_values=self._python_values,
            best_step=best if job.recipe.run.keep_best and best in folder.checkpoints.steps() else None,
            tracking_id=folder.summary.get("tracking_id") or token_hex(6),
            predicted_peak_bytes=execution.plan.peak_bytes,
            peak_bytes=folder.summary.get("peak_bytes") if has_same_plan else None,
            warnings=[],
            error=None,
            stopped_early=None,
            out_of_memory=False,
            model=job.recipe.model,
            revision=job.files.commit,
            base_revision=job.files.base.commit if job.files.base else None,
            partner_revisions={role: files.commit for role, files in job.other_models.items()},
            earlier_stages=stages_to_json(earlier_stages(folder, job.files.folder)),
            rows=job.dataset.counts(),
            column_roles=job.inputs.column_roles,
            fingerprints=fingerprints(job),
            reward_fingerprint=job.inputs.scorer.fingerprint,
            function_fingerprints=functions,
            longest_prompt=max(job.row_stats.prompts),
            rotary_length=rotary_length(job, execution.longest),
            machine=machine_summary(job.budget),
            versions={name: version(name) for name in ("trimtab", "torch", "transformers", "peft")},
        )
