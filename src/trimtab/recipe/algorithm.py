"""The recipe's `algorithm` section, and which of its keys each algorithm uses."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, field_validator, model_validator

from trimtab.core.errors import did_you_mean
from trimtab.recipe import fields as f
from trimtab.recipe.algorithm_specs import ALGORITHMS, AlgorithmSpec, RowFormat
from trimtab.recipe.fields import key


class OptimizerConfig(f.Section):
    name: Literal["adamw", "adamw_8bit"] = key("adamw", "The second keeps its two moments in 8 bits each.")
    lr: float | None = key(None, "Learning rate. Its default depends on the [algorithm](algorithms.md).", gt=0)
    schedule: Literal["constant", "cosine", "linear"] = key(
        "constant", "How the rate changes after warm-up. The last two fall towards 0 at the run's end."
    )
    warmup: float = key(0, "Steps over which the rate rises at the start; below 1, a share of the run.", ge=0)
    weight_decay: float = key(0.0, "Decoupled weight decay, on matrices only.", ge=0)
    betas: tuple[f.Share, f.Share] = key((0.9, 0.999), "Adam's decay rates.")
    max_grad_norm: float = key(1.0, "A longer gradient is scaled down to this norm. 0 is off.", ge=0)

    @model_validator(mode="after")
    def _whole_steps(self) -> Self:
        if self.warmup > 1 and self.warmup % 1:
            raise ValueError(f"warmup is a whole number of steps, or a share below 1, not {self.warmup}")
        return self


_VERL_NAMES = {"kl": "k1", "mse": "k2", "low_var_kl": "k3"}


class KlInRewardConfig(f.Section):
    coef: float = key(0.001, "Weight in the reward of the KL divergence from the starting policy.", gt=0)
    target: float | None = key(None, "With it, the weight adapts to hold the KL a token at this value.", gt=0)
    horizon: f.Count | None = key(None, "Completions over which the weight adapts. By default 10,000.")

    @model_validator(mode="after")
    def _horizon_needs_target(self) -> Self:
        if self.horizon and not self.target:
            raise ValueError("horizon has no use without target. Set target, or remove horizon")
        return self


class ResampleConfig(f.Section):
    metric: f.NonEmptyStr = key(
        "reward", "What must differ within a group: `reward`, or a reward's `NAME` or `NAME/KEY`."
    )
    max_rounds: f.Count = key(4, "Most times that a step samples, to replace groups with no signal. 1 is off.")


class CriticConfig(f.Section):
    model: f.ModelName | None = key(None, "What the critic starts from. By default the policy's model.")
    optimizer: OptimizerConfig = key(OptimizerConfig.model_construct(), "The critic's own.")
    warmup_steps: int = key(0, "First steps that train only the critic.", ge=0)
    value_clip: float = key(0.5, "How far a value may move from the one that the step began with.", gt=0)
    gamma: float = key(1.0, "Discount a token.", gt=0, le=1)
    lam: float = key(1.0, "GAE's λ. Below 1, early tokens see the reward only through the critic.", ge=0, le=1)


class AlgorithmConfig(f.Section):
    name: str = key(
        "grpo", f"One of {', '.join(f'`{n}`' for n in ALGORITHMS)}. Each has [its own defaults](algorithms.md)."
    )
    rows_per_step: f.Count = key(4, "Rows in a step.")
    group_size: f.Count = key(8, "Completions of each prompt.")
    updates_per_step: f.Count = key(1, "Mini-batches, of whole groups, that a step is split into.")
    passes: f.Count = key(1, "Times that a step's batch is learned from.")
    clip_low: float = key(0.2, "The ratio is clipped below at 1 − this. It is 1 in a step's first update.", gt=0, le=1)
    clip_high: float = key(0.2, "The ratio is clipped above at 1 + this.", gt=0)
    advantage: Literal["standardized", "centered", "leave_one_out"] = key(
        "standardized", "How a reward is compared with the others of its group."
    )
    ratio: Literal["token", "sequence"] = key("token", "What the probability ratio is taken over.")
    importance_cap: float = key(2.0, "Cap on the weight that corrects for sampler–learner differences.", ge=1)
    loss_average: Literal["token", "sequence", "constant"] = key(
        "token", "Over all tokens; over each sequence, then over those; or as if all had `max_new_tokens`."
    )
    kl_coef: float = key(0.0, "Weight in the loss of the KL divergence from the starting policy.", ge=0)
    kl_estimator: Annotated[
        Literal["k1", "k2", "k3", "abs"], BeforeValidator(lambda name: _VERL_NAMES.get(str(name), name))
    ] = key("k3", "For both kinds of KL term. verl's `kl`, `mse` and `low_var_kl` mean the first three.")
    entropy_coef: float = key(0.0, "Weight of the entropy bonus.", ge=0)
    kl_in_reward: KlInRewardConfig | None = key(None, "Take a KL penalty off the reward.")
    overlong_penalty: float | None = key(
        None, "Weight of the `overlong` penalty in the advantage alone. 1 for `dapo`, unless it is a reward.", ge=0
    )
    mask_truncated: bool = key(False, "Keep completions that were cut off out of the loss.")
    resample: ResampleConfig | None = key(None, "Replace groups with no signal by new rows.")
    staleness: int | None = key(
        None, "With 1, the next batch is sampled before this one is learned, or meanwhile. By default 0.", ge=0, le=1
    )
    critic: CriticConfig | None = key(None, "PPO's value model, tuned by the same method as the policy.")
    beta: float = key(0.1, "DPO's β.", gt=0)
    teacher: f.ModelName | None = key(None, "The model that `distill` imitates. It needs the same vocabulary.")

    @property
    def spec(self) -> AlgorithmSpec:
        return ALGORITHMS[self.name]

    @property
    def uses_rollouts(self) -> bool:
        """Whether it learns from the model's own completions."""
        return self.spec.rows == RowFormat.PROMPTS

    @property
    def needs_reference(self) -> bool:
        return self.spec.needs_reference or self.kl_coef > 0 or self.kl_in_reward is not None

    @property
    def preference_beta(self) -> float | None:
        """`beta` if the algorithm learns from pairs, and otherwise None."""
        return self.beta if self.spec.rows == RowFormat.PAIRS else None

    def unused_keys(self) -> list[str]:
        return [name for name in type(self).model_fields if name not in ("name", "rows_per_step", *self.spec.keys)]

    @model_validator(mode="wrap")
    @classmethod
    def _with_preset(cls, given: Any, validate: Callable[[Any], Self]) -> Self:
        """A preset's values are defaults, so they do not count as set by the user."""
        if not isinstance(given, Mapping) or str(given.get("name")) not in ALGORITHMS:
            return validate(given)
        chosen = {name: value for name, value in given.items() if value is not None}
        algorithm = validate({**ALGORITHMS[str(given["name"])].defaults, **chosen})
        algorithm.model_fields_set.intersection_update(chosen)
        return algorithm

    @field_validator("name")
    @classmethod
    def _known(cls, name: str) -> str:
        if name not in ALGORITHMS:
            raise ValueError(f"no algorithm is named {name}. {did_you_mean(name, ALGORITHMS)}")
        return name

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if problems := self._problems():
            raise ValueError(". ".join(problems))
        return self

    def _problems(self) -> list[str]:
        problems = [
            f"{self.name} has no use for algorithm.{name}. Remove it, or override it: algorithm.{name}=null"
            for name in self.unused_keys()
            if name in self.model_fields_set
        ]
        faults = {
            f"updates_per_step cannot exceed rows_per_step ({self.rows_per_step})": (
                self.updates_per_step > self.rows_per_step
            ),
            f"{self.name} compares the completions of a group, so group_size must be 2 or more": (
                self.spec.compares_within_groups and self.group_size < 2
            ),
            # A stored recipe spells out the default, and has to load again.
            "kl_estimator has no use without kl_coef or kl_in_reward. Set one, or remove it": (
                self.kl_estimator != "k3" and self.uses_rollouts and not self.needs_reference
            ),
            f"{self.name} needs algorithm.teacher. Add it": self.spec.needs_teacher and not self.teacher,
            f"{self.name} has no max_new_tokens to divide by. Set loss_average to token or sequence": (
                not self.uses_rollouts and self.loss_average == "constant"
            ),
        }
        return problems + [fault for fault, is_present in faults.items() if is_present]
