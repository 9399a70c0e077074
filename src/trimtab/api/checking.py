"""`check`: a dry run that writes nothing."""

import logging

from trimtab.api.inputs import checked_inputs, logged
from trimtab.api.results import Findings
from trimtab.core.errors import DoesNotFitError, first_line, is_out_of_memory
from trimtab.core.interrupts import Interrupts
from trimtab.core.progress import Progress
from trimtab.core.text import plural
from trimtab.recipe.resolved import decoding
from trimtab.recipe.schema import Recipe

_GROUPS = 4


def run_check(recipe: Recipe, *, screen: logging.Handler, progress: Progress) -> Findings:
    with logged(recipe, screen), Interrupts(), checked_inputs(recipe) as inputs:
        from trimtab.api.job import Settled, announce, plan_to_run, prepare
        from trimtab.api.loading import loaded
        from trimtab.loop.signal_watch import SignalWatch
        from trimtab.rollout.source import RolloutSource
        from trimtab.rollout.task_sets import TaskSets

        job = prepare(inputs, Settled())
        assert isinstance(job.tasks, TaskSets)
        planned = plan_to_run(job)
        announce(job, planned)
        few = recipe.algorithm.model_copy(update={"rows_per_step": _GROUPS})
        with loaded(job, planned) as parts:
            progress.activity(f"Sampling {plural(_GROUPS, 'group')}")
            try:
                batch = RolloutSource(parts.rollouts, job.tasks.train, few, decoding(recipe.sampling)).next_batch(1)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                raise DoesNotFitError(
                    f"Out of memory: {first_line(error)}. Lower resources.parallel_episodes."
                ) from None
            finally:
                progress.activity(None)
        watch = SignalWatch()
        watch.observe(batch)
        return Findings(
            rendered_row=job.codec.decode(batch.groups[0].episodes[0].prompt_ids.tolist()),
            prompt_lengths=job.tasks.prompt_lengths,
            batch=batch,
            concerns=list(watch.concerns().values()),
            groups_with_signal=watch.with_signal,
        )
