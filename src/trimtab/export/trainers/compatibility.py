"""Finds what another trainer cannot express of a recipe, and changes the recipe to the nearest one that it can."""

from collections.abc import Collection
from functools import reduce
from typing import Any

from trimtab.core.errors import InputError
from trimtab.export.trainers.megatron import ModelShape
from trimtab.models.expert_settings import is_mixture, may_name_experts
from trimtab.recipe.algorithm import AlgorithmConfig
from trimtab.recipe.fields import replace_key
from trimtab.recipe.registry import REWARDS
from trimtab.recipe.schema import EvalConfig, Recipe, SamplingConfig, TuningConfig

_ONLY_FOR_TRIMTAB = (
    *("devices", "parallel_episodes", "cache_tokens", "sampling_copy", "fast_path"),
    *("ray_address", "collective_backend", "collective_timeout_minutes", "node_wait_minutes"),
)


class CompatibilityReport:
    """The differences between a recipe and the job that a trainer would run, with the recipe as changed so far.

    Each `fact` completes a sentence that starts with the trainer's name, as in "verl has no min-p".
    """

    def __init__(self, trainer: str, recipe: Recipe) -> None:
        self.trainer, self.recipe = trainer, recipe
        self.changes: list[str] = []
        """The differences that change what is learned. They need `--force`."""
        self.notes: list[str] = []
        """The differences in speed, reporting, rare cases or rounding."""

    def get(self, key: str) -> Any:
        """Return the value of a dotted key, or None if its section is absent."""
        return reduce(lambda section, name: section and getattr(section, name), key.split("."), self.recipe)

    def set(self, key: str, value: Any) -> None:
        self.recipe = replace_key(self.recipe, key, value)

    def change(self, key: str, fact: str) -> None:
        self.changes.append(f"{key}: {self.trainer} {fact}.")

    def note(self, key: str, fact: str, when: object = True) -> None:
        if when:
            self.notes.append(f"{key}: {self.trainer} {fact}.")

    def restrict(self, key: str, allowed: Collection[Any], fact: str, instead: Any) -> None:
        """If a key has a value that is not allowed, set it to `instead` and record the change."""
        if (value := self.get(key)) is not None and value not in allowed:
            self.change(key, f"{fact}, so " + (f"this becomes {instead}" if instead else "this is left out"))
            self.set(key, instead)

    def disable(self, key: str, fact: str, off: Any = None) -> None:
        """Turn off a feature that the trainer lacks, if the recipe uses it."""
        self.restrict(key, [off], fact, off)

    def force_full_tuning(self, fact: str) -> None:
        if self.recipe.tuning.method != "full":
            self.change("tuning.method", f"{fact}, so this becomes full")
            self.set("tuning", TuningConfig(method="full", dtype=self.recipe.tuning.dtype))

    def refuse_changes(self) -> None:
        if self.changes:
            heading = f"{self.trainer} cannot express all of this recipe, and would learn something else:"
            remedy = "Change the recipe, or add --force to export it with these changes."
            raise InputError("\n  ".join([heading, *self.changes]), remedy=remedy)


def leave_out_answer_scoring(report: CompatibilityReport) -> None:
    """Remove the reward of SFT or DPO and the keys that depend on it. No trainer generates their held-out answers."""
    recipe = report.recipe
    if not recipe.scores_answers:
        return
    report.note("reward", f"generates no answers in {recipe.algorithm.name}, so it reports only the held-out loss")
    for_rewards = recipe.data.reward_columns(recipe.algorithm.spec.rows)
    report.set("data.columns", {role: name for role, name in recipe.data.columns.items() if role not in for_rewards})
    report.set("reward", ())
    for dotted, sources in recipe.data.sources.items():
        unscored = []
        for source in sources:
            scored = recipe.data.for_source(source).reward_columns(recipe.algorithm.spec.rows)
            columns = {role: name for role, name in source.columns.items() if role not in scored}
            unscored.append(source.model_copy(update={"reward": (), "columns": columns}))
        report.set(dotted, tuple(unscored))
    report.set("sampling", SamplingConfig())
    report.set("eval", EvalConfig(**recipe.eval.model_dump(exclude={"samples", "sampling", "metric"})))
    for key in report.recipe.unused_keys():
        if key.startswith("resources."):
            report.set(key, None)


def check_common_limits(report: CompatibilityReport) -> None:
    """Record what every trainer lacks."""
    recipe, algorithm = report.recipe, report.recipe.algorithm
    rows, updates = algorithm.rows_per_step, algorithm.updates_per_step
    even = [count for count in range(1, updates + 1) if rows % count == 0]
    report.restrict("algorithm.updates_per_step", even, f"splits a step's {rows} rows only evenly", even[-1])
    report.note("algorithm.staleness", "is set to sample each batch with the latest weights", algorithm.staleness)
    _check_sources(report)
    report.note("run.max_hours", "has no time limit, and runs every step", recipe.run.max_hours)
    if recipe.eval.patience:
        report.change("eval.patience", "is not told to stop early, so it trains every step")
    report.disable("run.callbacks", "cannot call trimtab's callbacks, which may end a run", off=())
    report.note("run.keep_best", "is not told to keep the best checkpoint", recipe.run.keep_best)
    report.note("eval.metric", "reports the mean reward instead", recipe.eval.metric not in (None, "reward"))
    report.note("optimizer.warmup", "starts its warm-up at a rate of 0, one step behind", recipe.optimizer.warmup)
    # A built-in reward of positive weight is 0 at its worst, in any trainer.
    unbounded = [entry for entry in recipe.reward if entry.use not in REWARDS or entry.weight < 0]
    fact = "scores a step in several calls, so worst is the lowest that the reward has given so far in that process"
    report.note("reward.on_error", fact, any(entry.on_error == "worst" for entry in unbounded))
    if pinned := [name for name in _ONLY_FOR_TRIMTAB if getattr(recipe.resources, name) is not None]:
        report.note("resources", f"is not given {', '.join(pinned)}, which only trimtab's own runs use")


def _check_sources(report: CompatibilityReport) -> None:
    """Every trainer is given one shuffled list of rows, and one reward."""
    data = report.recipe.data
    if data.own_rewards:
        problem = f"{report.trainer} is given one reward for all rows."
        raise InputError(problem, key=next(iter(data.own_rewards)), remedy="Set only reward, or use trimtab train.")
    if data.weights:
        report.change("data.train.weight", "draws every row equally often, so the weights are left out")
    report.restrict("data.order", ["shuffle"], "is set to shuffle the rows", "shuffle")
    for dotted, sources in data.sources.items():
        report.note(f"{dotted}.name", "reports on all sources together", any(source.name for source in sources))


def check_experts(report: CompatibilityReport, shape: ModelShape) -> None:
    """Record that no trainer is told to treat a mixture's routed experts as trimtab does."""
    tuning = report.recipe.tuning
    report.note("tuning.layers_version", "chooses the default layers by its own rules", tuning.has_first_layers)
    if tuning.method == "full" or not is_mixture(shape.config):
        return
    if may_name_experts(tuning.targets):
        fact = "decides for itself whether routed experts and routers get an adapter, and of what rank"
        report.change("tuning.targets", f"{fact}, unless this names only other layers, such as q_proj and v_proj")
        if any("experts" in target.split(".") for target in tuning.targets or ()):
            report.set("tuning.targets", None)
    if tuning.method == "qlora":
        report.change("tuning.method", "does not keep routed experts in 4 bits")


def check_ray_trainer_limits(report: CompatibilityReport) -> None:
    """Record what verl, slime and Trinity-RFT all lack."""
    recipe = report.recipe
    report.restrict("tuning.method", ("lora", "full"), "has no 4-bit base", "lora")
    report.disable("tuning.train_modules", "cannot choose modules to train whole")
    if (alpha := recipe.tuning.alpha) and alpha % 1:
        report.restrict("tuning.alpha", (), "takes a whole number", max(1, round(alpha)))
    report.restrict("tuning.dtype", ("bfloat16", "float16"), "computes in 16 bits", "bfloat16")
    for key in ("optimizer.name", "algorithm.critic.optimizer.name"):
        report.restrict(key, ["adamw"], "has no 8-bit optimizer", "adamw")
    has_k1_in_loss = recipe.algorithm.kl_coef and recipe.algorithm.kl_estimator == "k1"
    report.note("algorithm.kl_estimator", "is given k2 for the loss, which has the same gradient", has_k1_in_loss)
    report.note("algorithm.critic", "starts the value head from random weights, not from 0", recipe.algorithm.critic)


def check_unlimited_resampling(report: CompatibilityReport) -> None:
    """Record how the dynamic sampling of verl and slime differs from `algorithm.resample`."""
    report.restrict("algorithm.resample.metric", ["reward"], "is set to compare whole rewards", "reward")
    fact = "samples until a step is full, with no limit, so it never ends a step in which no group has signal"
    report.note("algorithm.resample.max_rounds", fact, resamples(report.recipe.algorithm))


def resamples(algorithm: AlgorithmConfig) -> bool:
    """Whether groups that have no signal are replaced, and not only dropped."""
    return algorithm.resample is not None and algorithm.resample.max_rounds > 1


def check_eval_sampling(report: CompatibilityReport, supported: Collection[str]) -> None:
    if names := [name for name, value in report.recipe.eval.sampling if value is not None and name not in supported]:
        report.note("eval.sampling", f"evaluates with training's {', '.join(names)}")
