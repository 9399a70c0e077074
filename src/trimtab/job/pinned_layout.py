"""The parallel layout that a recipe pins, and what is left of it on a cluster that has lost nodes."""

import math
from collections.abc import Iterator
from dataclasses import replace

from trimtab.core.settings import PARALLEL_KEYS, ParallelDims
from trimtab.recipe.resources import ResourcesConfig


def smallest_pinned_dims(resources: ResourcesConfig) -> ParallelDims:
    """Return the pinned parallel sizes, with the fewest workers that they allow."""
    dims = ParallelDims(**{key: value for key in PARALLEL_KEYS if (value := getattr(resources, key)) is not None})
    group_sizes = (
        getattr(dims, key) for key in PARALLEL_KEYS if key.endswith("_parallel") and key != "sampler_parallel"
    )
    engine_size = 1 if dims.sampler_devices else dims.sampler_parallel
    return replace(dims, workers=resources.workers or math.lcm(dims.model_parallel_size, engine_size, *group_sizes))


def keys_to_unpin(resources: ResourcesConfig) -> Iterator[tuple[str, ...]]:
    """Yield ever larger sets of pinned keys to leave to the planner: none, the device counts, and the whole layout."""
    steps = ((), ("workers",), ("workers", "sampler_devices"), PARALLEL_KEYS)
    yield from dict.fromkeys(tuple(key for key in keys if getattr(resources, key) is not None) for keys in steps)
