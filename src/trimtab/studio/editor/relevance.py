"""What a form needs to know beyond the schema. A key that is not named here is always shown, in its section."""

from collections.abc import Iterable, Mapping

from trimtab.recipe.algorithm_specs import RowFormat
from trimtab.recipe.registry import REWARDS, TRACKERS
from trimtab.recipe.schema import Recipe
from trimtab.recipe.validation_errors import walk

FIRST = (
    *("model", "data.train", "data.eval", "reward", "algorithm.name", "algorithm.rows_per_step"),
    *("algorithm.group_size", "tuning.method", "tuning.rank", "optimizer.lr", "run.steps"),
    *("sampling.max_new_tokens", "sampling.temperature"),
)
"""The keys that matter most."""
SUGGESTED: Mapping[str, Iterable[str]] = {"reward.use": REWARDS, "run.trackers": TRACKERS}
"""Usual values of keys that take any text."""


def idle_keys(recipe: Recipe, *, gpus: int) -> set[str]:
    """The keys and sections that have no use as the recipe stands, on a machine with so many GPUs."""
    algorithm, resources, megatron = recipe.algorithm, recipe.resources, recipe.export.megatron
    recomputed = megatron.recompute_granularity if megatron else None
    is_cluster = gpus > 1 or (resources.workers or 1) > 1 or resources.ray_address is not None
    applies = {
        "tuning.rank tuning.alpha tuning.targets tuning.train_modules": recipe.tuning.method != "full",
        "resources.sharding resources.sequence_parallel resources.tensor_parallel": is_cluster,
        "resources.sampler_devices resources.collective_backend resources.collective_timeout_minutes": is_cluster,
        "resources.sampler_parallel": is_cluster and recipe.sampling.engine == "vllm",
        "eval run.keep_best": recipe.data.eval is not None,
        "eval.metric": bool(recipe.reward or recipe.env),
        "data.train_on": algorithm.spec.rows == RowFormat.EXAMPLES,
        "data.max_prompt_tokens": algorithm.spec.rows != RowFormat.EXAMPLES,
        "data.max_tokens": not algorithm.samples,
        "algorithm.kl_estimator": algorithm.needs_reference,
        "algorithm.kl_in_reward.horizon": bool(algorithm.kl_in_reward and algorithm.kl_in_reward.target),
        "export.megatron.recompute_modules": recomputed == "selective",
        "export.megatron.recompute_method export.megatron.recompute_num_layers": recomputed == "full",
    }
    idle = {*recipe.unused(), *(key for keys, holds in applies.items() if not holds for key in keys.split())}
    return {key for key, _ in walk(Recipe) if any(f"{key}.".startswith(f"{above}.") for above in idle)}
