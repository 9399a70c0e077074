"""The defaults that depend on other keys, on the model or on the machine.

Constant defaults are in the schema, and each algorithm's in `recipe/algorithm_specs.py`. Batch sizes, checkpointing
and offloading are chosen in `planner/batch_search.py`.
"""

import math
from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import Any

from trimtab.core.errors import InputError
from trimtab.job.device_budget import DeviceBudget
from trimtab.models.expert_settings import aliases, default_expert_rank, is_mixture, may_name_experts
from trimtab.models.families import family_of
from trimtab.models.files import ModelFiles, model_types, refuse_full_tuning_of_quantized
from trimtab.recipe.algorithm import OptimizerConfig
from trimtab.recipe.resources import ResourcesConfig
from trimtab.recipe.schema import Recipe, TuningConfig

_STEPS = 100
_LORA_RANK = 16
_LAYERS_VERSION = 2
_CRITIC_ADAPTER_LR, _CRITIC_FULL_LR = 2e-4, 1e-5
_COLLECTIVE_TIMEOUT_MINUTES = 10
_MIN_ANSWER_TOKENS = 32
_ROOM_PER_ANSWER_TOKEN = 1.5
_PEFT_NAMES = {"rank": "r", "alpha": "lora_alpha", "targets": "target_modules", "train_modules": "modules_to_save"}


def fill_defaults(
    recipe: Recipe,
    files: ModelFiles,
    budget: DeviceBudget,
    other_models: Iterable[ModelFiles] = (),
    resumed_dtype: str | None = None,
    *,
    trains: bool = True,
) -> Recipe:
    """Return the recipe with its dtype, LoRA shape, learning rates and overlong penalty written in."""
    algorithm, spec = recipe.algorithm, recipe.algorithm.spec
    is_full = recipe.tuning.method == "full"
    if trains and resumed_dtype is None:  # A run that has begun goes on.
        refuse_full_tuning_of_quantized("model", files, recipe.tuning.method)
    dtype = resolve_dtype(recipe.tuning, [files, *other_models], budget, resumed_dtype)
    tuning = resolve_lora_config(_with_expert_choice(recipe, files), files).model_copy(update={"dtype": dtype})
    optimizer = _with_default_lr(recipe.optimizer, spec.full_lr if is_full else spec.adapter_lr)
    if critic := algorithm.critic:
        critic_optimizer = _with_default_lr(critic.optimizer, _CRITIC_FULL_LR if is_full else _CRITIC_ADAPTER_LR)
        algorithm = algorithm.model_copy(update={"critic": critic.model_copy(update={"optimizer": critic_optimizer})})
    if spec.overlong_penalty is not None and algorithm.overlong_penalty is None:
        is_a_reward = any(reward.use == "overlong" for reward in recipe.all_rewards)
        algorithm = algorithm.model_copy(update={"overlong_penalty": 0.0 if is_a_reward else spec.overlong_penalty})
    return recipe.model_copy(update={"tuning": tuning, "optimizer": optimizer, "algorithm": algorithm})


def with_answer_sampling(recipe: Recipe, longest_answer: int) -> Recipe:
    """Fill in how SFT or DPO generates its held-out answers: greedily, and with room for the rows' longest."""
    if not recipe.scores_answers:
        return recipe
    limit = max(_MIN_ANSWER_TOKENS, math.ceil(_ROOM_PER_ANSWER_TOKEN * longest_answer))
    defaults = {"temperature": 0.0, "max_new_tokens": limit}
    unset = {name: value for name, value in defaults.items() if name not in recipe.sampling.model_fields_set}
    return recipe.model_copy(update={"sampling": recipe.sampling.model_copy(update=unset)})


def resolve_dtype(
    tuning: TuningConfig, models: Iterable[ModelFiles], budget: DeviceBudget, resumed_dtype: str | None = None
) -> str:
    """Return the dtype to compute in. `auto` is a resumed run's, or else the device's best that suits every model."""
    if tuning.dtype != "auto":
        return budget.choose_dtype(tuning.dtype)
    dtype = budget.choose_dtype(resumed_dtype or "auto")
    if dtype == "float16" and not resumed_dtype and any(map(overflows_float16, models)):
        return "float32"
    return dtype


def resolve_lora_config(tuning: TuningConfig, files: ModelFiles) -> TuningConfig:
    """Return `tuning` with its ranks and alpha: those of the adapter that the run starts from, or the defaults."""
    if tuning.method == "full":
        return tuning
    tuning = tuning.model_copy(update={"layers_version": tuning.layers_version or _LAYERS_VERSION})
    if files.adapter_config is not None:
        return _continue_adapter(tuning, files.adapter_config)
    rank, expert_rank = tuning.rank or _LORA_RANK, tuning.expert_rank
    if expert_rank is None and not _why_no_experts(tuning, files):
        expert_rank = default_expert_rank(files.read_config(), rank)
    return tuning.model_copy(update={"rank": rank, "alpha": tuning.alpha or 2.0 * rank, "expert_rank": expert_rank})


def stored_layers_version(stored_tuning: Mapping[str, Any]) -> int | None:
    """Return the `layers_version` of a stored recipe's `tuning` section. Only the first release did not store it."""
    return None if stored_tuning["method"] == "full" else stored_tuning.get("layers_version", 1)


def total_steps(recipe: Recipe, training_rows: int) -> int:
    """Return the number of steps: `run.steps`, or enough for `run.epochs` over the rows."""
    if recipe.run.epochs:
        return math.ceil(round(recipe.run.epochs * training_rows / recipe.algorithm.rows_per_step, 9)) or 1
    return recipe.run.steps or _STEPS


def evaluation_interval(recipe: Recipe) -> int | None:
    """Return the steps between evaluations during the run. `run.keep_best` needs a score at every checkpoint."""
    return recipe.eval.every or (recipe.run.save_every if recipe.run.keep_best or recipe.eval.patience else None)


def collective_timeout(resources: ResourcesConfig) -> timedelta:
    """Return how long workers wait for each other."""
    return timedelta(minutes=resources.collective_timeout_minutes or _COLLECTIVE_TIMEOUT_MINUTES)


def node_wait_seconds(resources: ResourcesConfig) -> float:
    """Return how long a run waits for a cluster's devices."""
    minutes = resources.node_wait_minutes
    return collective_timeout(resources).total_seconds() if minutes is None else 60 * minutes


def overflows_float16(files: ModelFiles) -> bool:
    """Return whether the model, or the decoder inside it, is of a family that is known to overflow in float16."""
    return any(family_of(name).overflows_float16 for name in model_types(files.read_config()))


def _with_expert_choice(recipe: Recipe, files: ModelFiles) -> TuningConfig:
    """Refuse an `expert_rank` that would have no effect, and leave the experts out if vLLM samples."""
    tuning = recipe.tuning
    if reason := _why_no_experts(tuning, files):
        if tuning.expert_rank:
            raise InputError(f"it has no effect, because {reason}.", key="tuning.expert_rank", remedy="Remove it.")
    elif recipe.uses_vllm and tuning.expert_rank is None and not tuning.targets:
        return tuning.model_copy(update={"expert_rank": 0})
    return tuning


def _why_no_experts(tuning: TuningConfig, files: ModelFiles) -> str | None:
    """Return a clause that says why the run puts no new adapter on routed experts, or None if it can."""
    if tuning.method == "full" or files.adapter_config is not None:
        return "the run starts no new adapter"
    if not is_mixture(files.read_config()):
        return f"{files.name} has no routed experts"
    if tuning.has_first_layers:
        return "tuning.layers_version is 1"
    return None if may_name_experts(tuning.targets) else "tuning.targets does not name the experts"


def _with_default_lr(optimizer: OptimizerConfig, default: float) -> OptimizerConfig:
    return optimizer.model_copy(update={"lr": optimizer.lr or default})


def _continue_adapter(tuning: TuningConfig, adapter: dict[str, Any]) -> TuningConfig:
    if tuning.method == "qlora" and adapter.get("use_dora"):
        raise InputError("a DoRA adapter cannot be trained on a 4-bit base.", key="tuning.method", remedy="Use lora.")
    if tuning.expert_rank == 0 and adapter.get("target_parameters"):
        problem = "the run continues the adapter in `model`, which adapts the experts."
        raise InputError(problem, key="tuning.expert_rank", remedy="Remove this key.")
    for key, peft_key in _PEFT_NAMES.items():
        wanted, actual = getattr(tuning, key), adapter.get(peft_key)
        if key == "targets" and adapter.get("target_parameters") is not None and not isinstance(actual, str):
            actual = _short_names([*(actual or ()), *adapter["target_parameters"]], wanted or ())
        agrees = set(wanted) == set(actual or ()) if isinstance(wanted, tuple) else wanted in (None, actual)
        if not agrees:
            problem = f"the run continues the adapter in `model`, which has {actual}."
            raise InputError(problem, key=f"tuning.{key}", remedy="Remove this key.")
    return tuning.model_copy(update={"rank": adapter["r"], "alpha": float(adapter["lora_alpha"])})


def _short_names(full_names: Iterable[str], targets: Iterable[str]) -> list[str]:
    """Return a mixture adapter's targets as a recipe would name them, using the names in `targets` where they match."""
    names = set()
    for name in full_names:
        matches = [target for target in targets if any(f".{alias}".endswith(f".{target}") for alias in aliases(name))]
        names.update(matches or [name.rpartition(".")[2]])
    return sorted(names)
