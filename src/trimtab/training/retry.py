"""Whether and how a run is tried again after an out-of-memory error (OOM) or the loss of a worker.

`Trainer.train` catches the failure, and goes back to the last checkpoint with the plan that it gets here.
"""

import logging
from dataclasses import dataclass, replace
from typing import Any

from trimtab.core.errors import DoesNotFitError, InputError, TrimtabError
from trimtab.core.settings import ExecutionSettings
from trimtab.job.job import Job, RunnableJob
from trimtab.job.pinned_layout import keys_to_unpin
from trimtab.planner.plan import ExecutionPlan, make_plan
from trimtab.planner.prediction import Predictor
from trimtab.training.planning import plan_to_run
from trimtab.training.resolve import remaining_budget

log = logging.getLogger(__name__)

MAX_RETRIES = 3


@dataclass
class RetryCounter:
    """Counts retries since the last checkpoint, so that a long run outlives many failures and a stuck one stops."""

    checkpoint: int = -1
    count: int = 0

    def allows_another(self, checkpoint: int) -> bool:
        """Count one more retry from `checkpoint`, and return whether it is within the limit."""
        self.count = self.count + 1 if checkpoint == self.checkpoint else 1
        self.checkpoint = checkpoint
        return self.count <= MAX_RETRIES


def plan_after_oom(
    job: Job, failed: ExecutionSettings, retries: RetryCounter, checkpoint: int, cause: str
) -> ExecutionPlan:
    """Return a plan that needs less memory and computes the same gradient, or raise `DoesNotFitError`."""
    while retries.allows_another(checkpoint):
        if not (changes := _smaller_settings(job, failed, retries.count)):
            continue
        execution = make_plan(job, failed.with_changes(**changes), suggest=False)
        if execution.plan.fits or execution.plan.rough:  # Offloading to a host without room would get the run killed.
            shown = ", ".join(f"{key} {value}" for key, value in changes.items())
            log.warning("Out of memory (%s). Going on from step %d with %s.", cause, checkpoint + 1, shown)
            return execution
    raise DoesNotFitError(
        f"Out of memory ({cause}), and no tighter plan is left to try.",
        remedy="Free some memory (see trimtab doctor), raise resources.memory_limit, or unset other resources keys.",
        resumable=True,
    )


def count_restart(retries: RetryCounter, checkpoint: int, cause: str) -> None:
    """Log a restart after the loss of a worker, or raise `TrimtabError` if there have been too many."""
    if not retries.allows_another(checkpoint):
        raise TrimtabError(
            f"The run has stopped after {MAX_RETRIES} restarts that reached no new checkpoint: {cause}. "
            "A worker that dies without an error message has often run out of host memory.",
            remedy="Fix the cause.",
            resumable=True,
        )
    log.warning("Restarting from step %d (%d of %d): %s.", checkpoint + 1, retries.count, MAX_RETRIES, cause)


def plan_for_remaining_nodes(job: RunnableJob) -> tuple[RunnableJob, ExecutionPlan]:
    """Return the job and its plan on what is left of the cluster, or raise `DoesNotFitError`.

    Pinned keys of the layout give way if they must, since no layout changes the gradient.
    """
    pinned = job.recipe.resources
    try:
        job = replace(job, budget=remaining_budget(job))
        for keys in (choices := list(keys_to_unpin(pinned))):
            resources = pinned.model_copy(update=dict.fromkeys(keys))
            smaller = replace(job, recipe=job.recipe.model_copy(update={"resources": resources}))
            try:
                execution = plan_to_run(smaller, is_resuming=True)
                break
            except (InputError, DoesNotFitError):
                if keys == choices[-1]:
                    raise
    except (InputError, DoesNotFitError) as error:
        problem = f"What is left of the cluster cannot hold the run. {error.problem}"
        raise DoesNotFitError(problem, remedy="Add nodes.", resumable=True) from None
    if keys:
        shown = ", ".join(f"resources.{key}={getattr(pinned, key)}" for key in keys)
        log.warning("The remaining nodes do not allow %s, so the planner chooses instead.", shown)
    return smaller, execution


def _smaller_settings(job: Job, settings: ExecutionSettings, retry: int) -> dict[str, Any]:
    """Halve every batch size, since the phase that overflowed is unknown. Keys that the recipe sets are kept.

    The second retry also turns on gradient checkpointing, and the last one offloads everything that can be.
    """
    offload = settings.learner.offload
    if retry == MAX_RETRIES:
        offload = Predictor.of(job).on(settings.dims).offloadable()
    wanted = {
        "micro_batch_tokens": max(1, settings.learner.micro_batch_tokens // 2),
        "parallel_episodes": max(1, settings.sampler.parallel_episodes // 2),
        "cache_tokens": settings.sampler.cache_tokens and max(1, settings.sampler.cache_tokens // 2),
        "sampling_copy": False,
        "checkpointing": settings.learner.checkpointing or retry >= 2,
        "offload": offload,
    }
    pinned, current = job.recipe.resources, settings.to_flat()
    return {key: new for key, new in wanted.items() if getattr(pinned, key) is None and new != current[key]}
