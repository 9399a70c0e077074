"""After running out of memory: a tighter plan for the same step."""

import logging
from dataclasses import replace
from typing import Any

from trimtab.core.errors import DoesNotFitError
from trimtab.core.records import Knobs
from trimtab.job.job import Problem
from trimtab.planner.parallel_dims import Layout
from trimtab.planner.plan import Planned, make_plan
from trimtab.planner.prediction import Predictor

log = logging.getLogger(__name__)

_TRIES = 3


class Setbacks:
    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._checkpoint, self._tries = -1, 0

    def next_plan(self, failed: Planned, checkpoint: int, cause: str) -> Planned:
        """`checkpoint` is the step that the run goes back to. Raises DoesNotFitError when the tries are used up."""
        if checkpoint != self._checkpoint:
            self._checkpoint, self._tries = checkpoint, 0
        while self._tries < _TRIES:
            self._tries += 1
            if not (changes := self._tighter(failed.knobs)):
                continue
            planned = make_plan(self._problem, replace(failed.knobs, **changes), suggest=False)
            if planned.plan.fits or planned.plan.rough:  # Offloading to a host without room would get the run killed.
                shown = ", ".join(f"{key} {value}" for key, value in changes.items())
                log.warning("Out of memory (%s). Going on from step %d with %s.", cause, checkpoint + 1, shown)
                return planned
        raise DoesNotFitError(
            f"Out of memory ({cause}), and no tighter plan is left to try. Free some (see trimtab doctor), raise "
            "resources.memory_limit or unpin other resources keys, and run the same command to resume."
        )

    def _offloadable(self, knobs: Knobs) -> tuple[str, ...]:
        return Predictor.of(self._problem).on(Layout.of(knobs)).offloadable()

    def _tighter(self, knobs: Knobs) -> dict[str, Any]:
        """Which phase was too large is not known, so all shrink."""
        wanted = {
            "micro_batch_tokens": max(1, knobs.micro_batch_tokens // 2),
            "parallel_episodes": max(1, knobs.parallel_episodes // 2),
            "cache_tokens": knobs.cache_tokens and max(1, knobs.cache_tokens // 2),
            "sampling_copy": False,
            "checkpointing": knobs.checkpointing or self._tries >= 2,
            "offload": self._offloadable(knobs) if self._tries == _TRIES else knobs.offload,
        }
        pinned = self._problem.recipe.resources
        return {k: value for k, value in wanted.items() if getattr(pinned, k) is None and value != getattr(knobs, k)}
