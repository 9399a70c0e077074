"""What a trainer cannot express of a recipe, and the nearest recipe that it can."""

from collections.abc import Collection
from functools import reduce
from typing import Any

from trimtab.core.errors import InputError
from trimtab.recipe.fields import replace_key
from trimtab.recipe.registry import REWARDS
from trimtab.recipe.schema import Recipe, TuningConfig

_OURS_ALONE = (
    *("devices", "parallel_episodes", "cache_tokens", "sampling_copy", "fast_path"),
    *("ray_address", "collective_backend", "collective_timeout_minutes"),
)


class CompatibilityReport:
    def __init__(self, trainer: str, recipe: Recipe) -> None:
        self.trainer, self.recipe = trainer, recipe
        self.changes: list[str] = []
        """Differences that change what is learned."""
        self.notes: list[str] = []
        """Differences of speed, reporting, rare cases or rounding."""

    def value(self, key: str) -> Any:
        """None if the key's section is absent."""
        return reduce(lambda section, name: section and getattr(section, name), key.split("."), self.recipe)

    def set(self, key: str, value: Any) -> None:
        self.recipe = replace_key(self.recipe, key, value)

    def change(self, key: str, fact: str) -> None:
        self.changes.append(f"{key}: {self.trainer} {fact}.")

    def note(self, key: str, fact: str, when: object = True) -> None:
        if when:
            self.notes.append(f"{key}: {self.trainer} {fact}.")

    def allow(self, key: str, values: Collection[Any], fact: str, instead: Any) -> None:
        """Any other value gives way to `instead`."""
        if (value := self.value(key)) is not None and value not in values:
            self.change(key, f"{fact}, so " + (f"this becomes {instead}" if instead else "this is left out"))
            self.set(key, instead)

    def lack(self, key: str, fact: str, off: Any = None) -> None:
        self.allow(key, [off], fact, off)

    def train_whole(self, fact: str) -> None:
        if self.recipe.tuning.method != "full":
            self.change("tuning.method", f"{fact}, so this becomes full")
            self.set("tuning", TuningConfig(method="full", dtype=self.recipe.tuning.dtype))

    def refuse_changes(self) -> None:
        if self.changes:
            raise InputError(
                f"{self.trainer} cannot express all of this recipe, and would learn something else:\n"
                + "".join(f"  {change}\n" for change in self.changes)
                + "Change the recipe, or add --force to export it with these changes."
            )


def review_for_all(review: CompatibilityReport) -> None:
    recipe = review.recipe
    rows, updates = recipe.algorithm.rows_per_step, recipe.algorithm.updates_per_step
    even = [count for count in range(1, updates + 1) if rows % count == 0]
    review.allow("algorithm.updates_per_step", even, f"splits a step's {rows} rows only evenly", even[-1])
    review.note(
        "algorithm.staleness", "is set to sample each batch with the latest weights", recipe.algorithm.staleness
    )
    review.note("run.max_hours", "has no time limit, and runs every step", recipe.run.max_hours)
    review.note("run.keep_best", "is not told to keep the best checkpoint", recipe.run.keep_best)
    review.note("eval.metric", "reports the mean reward instead", recipe.eval.metric not in (None, "reward"))
    review.note("optimizer.warmup", "starts its warm-up at a rate of 0, one step behind", recipe.optimizer.warmup)
    # A built-in reward of positive weight is 0 at its worst, in any trainer.
    review.note(
        "reward.on_error",
        "scores a step in several calls, so worst is the lowest that the reward has given so far in that process",
        any(each.on_error == "worst" and (each.use not in REWARDS or each.weight < 0) for each in recipe.reward),
    )
    if pinned := [name for name in _OURS_ALONE if getattr(recipe.resources, name) is not None]:
        review.note("resources", f"is not given {', '.join(pinned)}, which only trimtab's own runs use")


def review_for_ray_trainers(review: CompatibilityReport) -> None:
    """What verl, slime and Trinity-RFT all lack."""
    recipe = review.recipe
    review.allow("tuning.method", ("lora", "full"), "has no 4-bit base", "lora")
    review.lack("tuning.train_modules", "cannot choose modules to train whole")
    if (alpha := recipe.tuning.alpha) and alpha % 1:
        review.allow("tuning.alpha", (), "takes a whole number", max(1, round(alpha)))
    review.allow("tuning.dtype", ("bfloat16", "float16"), "computes in 16 bits", "bfloat16")
    for key in ("optimizer.name", "algorithm.critic.optimizer.name"):
        review.allow(key, ["adamw"], "has no 8-bit optimizer", "adamw")
    has_k1_in_loss = recipe.algorithm.kl_coef and recipe.algorithm.kl_estimator == "k1"
    review.note("algorithm.kl_estimator", "is given k2 for the loss, which has the same gradient", has_k1_in_loss)
    review.note("algorithm.critic", "starts the value head from random weights, not from 0", recipe.algorithm.critic)


def review_held_out_sampling(review: CompatibilityReport, honoured: Collection[str]) -> None:
    if names := [name for name, value in review.recipe.eval.sampling if value is not None and name not in honoured]:
        review.note("eval.sampling", f"evaluates with training's {', '.join(names)}")
