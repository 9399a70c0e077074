"""A run's first write. Until the weights have loaded, bad input can still turn up, and must cost nothing."""

import logging
import math
import secrets
from dataclasses import asdict
from importlib.metadata import version

from trimtab.planner.plan import Planned
from trimtab.recipe.changes import given_after_resume, given_keys
from trimtab.recipe.stored import to_tree
from trimtab.runs.folder import RunFolder
from trimtab.runs.stages import as_json, earlier_stages
from trimtab.training.planning import Job
from trimtab.training.resume import fingerprints, machine_of

log = logging.getLogger(__name__)


def disk_needed(job: Job, planned: Planned, folder: RunFolder, checkpoint: int) -> int:
    settings, trained = job.recipe.run, 4 * planned.trainable
    every = min(settings.save_every, (settings.keep_best and job.recipe.eval.every) or settings.save_every)
    there = sum(not 0 < checkpoint < step for step in folder.checkpoints.steps())  # Later ones are set aside.
    saves = math.ceil((job.steps - checkpoint) / every)
    checkpoints = min(saves, max(1, settings.keep + settings.keep_best + 1 - there))
    offloaded = planned.plan.offloaded_bytes * job.problem.target.shares_host_memory
    return (3 * checkpoints + 1) * trained + offloaded


def open_folder(job: Job, planned: Planned, folder: RunFolder, checkpoint: int, python_values: str | None) -> None:
    """`python_values` tells this job from others that share its default folder. It is None if `run.dir` was given."""
    best = folder.summary.get("best_step")
    recipe = job.inputs.recipe
    given = given_after_resume(folder.given_keys(), recipe) if folder.has_progress() else given_keys(recipe)
    reward = job.inputs.scorer.fingerprint
    if checkpoint and folder.summary.get("reward_fingerprint", reward) != reward:
        log.warning(
            "The reward has changed, and steps 1 to %d were trained with the earlier one. "
            "To train with this one from the start, use --restart or another run.dir.",
            checkpoint,
        )
    folder.begin(
        checkpoint,
        to_tree(job.recipe),
        asdict(planned.plan),
        total_steps=job.steps,
        given_keys=given,
        eval_before=folder.summary.get("eval_before"),
        eval_after=None,
        eval_metric=None,
        eval_change=None,
        eval_verdict=None,
        eval_caveat=None,
        python_values=python_values,
        best_step=best if job.recipe.run.keep_best and best in folder.checkpoints.steps() else None,
        tracking_id=folder.summary.get("tracking_id") or secrets.token_hex(6),
        predicted_peak_bytes=planned.plan.peak_bytes,
        peak_bytes=folder.summary.get("peak_bytes"),
        warnings=[],
        error=None,
        out_of_memory=False,
        model=job.recipe.model,
        revision=job.problem.files.commit,
        base_revision=job.problem.files.base and job.problem.files.base.commit,
        partner_revisions={role: files.commit for role, files in job.problem.others.items()},
        earlier_stages=as_json(earlier_stages(folder, job.problem.files.folder)),
        rows=job.tasks.counts(),
        fingerprints=fingerprints(job),
        reward_fingerprint=reward,
        machine=machine_of(job),
        versions={name: version(name) for name in ("trimtab", "torch", "transformers", "peft")},
    )
