"""The least memory that each GPU needs, for each number of GPUs like the machine's."""

from dataclasses import asdict, replace
from typing import Any

from trimtab.core.plan import ScalingPoint
from trimtab.core.settings import PARALLEL_KEYS
from trimtab.job.job import Job
from trimtab.planner.batch_search import BatchSearch
from trimtab.planner.layout_search import Spreading
from trimtab.planner.prediction import Predictor

COUNTS = tuple(1 << power for power in range(11))


def least_memory(predictor: Predictor) -> list[ScalingPoint]:
    """With the smallest batches and checkpointing. Offloading is left out, as it only moves the need to the host."""
    job, found = predictor.job, list[ScalingPoint]()
    free = dict.fromkeys(("micro_batch_tokens", "checkpointing", "parallel_episodes", "cache_tokens"))
    for count in sorted({*COUNTS, job.budget.count}):
        spreading = Spreading(predictor.within(on_gpus(job, count, **free, offload=False)))
        tightest = spreading.tightest(count)
        peak_bytes = tightest.peak_bytes(BatchSearch(tightest).tightest())
        row = ScalingPoint(peak_bytes=peak_bytes, layout=asdict(tightest.layout), gpus=count)
        # Some may be left idle.
        found.append(min([row, *found[-1:]], key=lambda each: each["peak_bytes"]) | {"gpus": count})
    return found


def on_gpus(job: Job, count: int, **pins: Any) -> Job:
    """With the layout left to the planner."""
    resources = job.recipe.resources.model_copy(update=dict.fromkeys(PARALLEL_KEYS) | pins)
    recipe = job.recipe.model_copy(update={"resources": resources})
    return replace(job, recipe=recipe, budget=job.budget.grown_to(count))
