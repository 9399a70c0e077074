"""The least memory that each GPU needs, for each number of GPUs like the machine's."""

from dataclasses import asdict, replace
from typing import Any

from trimtab.job.job import Problem
from trimtab.planner.batch_search import Search
from trimtab.planner.layout_search import Spreading
from trimtab.planner.parallel_dims import KEYS
from trimtab.planner.prediction import Predictor

COUNTS = tuple(1 << power for power in range(11))


def least_memory(predictor: Predictor) -> list[dict[str, Any]]:
    """With the smallest batches and checkpointing. Offloading is left out, as it only moves the need to the host."""
    problem, found = predictor.problem, list[dict[str, Any]]()
    free = dict.fromkeys(("micro_batch_tokens", "checkpointing", "parallel_episodes", "cache_tokens"))
    for count in sorted({*COUNTS, problem.target.count}):
        spreading = Spreading(predictor.within(on_gpus(problem, count, **free, offload=False)))
        tightest = spreading.tightest(count)
        row = {"peak_bytes": tightest.peak_bytes(Search(tightest).tightest()), "layout": asdict(tightest.layout)}
        # Some may be left idle.
        found.append(min([row, *found[-1:]], key=lambda each: each["peak_bytes"]) | {"gpus": count})
    return found


def on_gpus(problem: Problem, count: int, **pins: Any) -> Problem:
    """With the layout left to the planner."""
    resources = problem.recipe.resources.model_copy(update=dict.fromkeys(KEYS) | pins)
    recipe = problem.recipe.model_copy(update={"resources": resources})
    return replace(problem, recipe=recipe, target=problem.target.grown_to(count))
