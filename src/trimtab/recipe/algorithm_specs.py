"""One entry per algorithm, which states what it needs and what it reports. Other code asks the entry, not the name.

To add an algorithm, write its class in `trimtab/algorithms/`, and add an entry to `ALGORITHMS`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

from trimtab.core.nested import get_nested

LOSSES = ("ppo", "gspo", "cispo")
"""The built-in values of `algorithm.loss`, which are the functions of `algorithms/policy_losses.py`."""
ADVANTAGES = ("standardized", "centered", "leave_one_out")
"""The built-in values of `algorithm.advantage`, which are functions of `algorithms/advantages.py`."""

LOSS_INPUTS = (
    *("logprobs", "old_logprobs", "advantages"),
    *("sampler_logprobs", "reference_logprobs", "entropy", "sequence_ids"),
)
"""The tensors that a loss may declare."""
LOSS_SETTINGS = ("clip_low", "clip_high", "importance_cap")
"""The keys of the `algorithm` section that a loss may declare."""
ADVANTAGE_INPUTS = ("rewards", "episodes")


class RowFormat(StrEnum):
    """The kind of row that an algorithm learns from. The values are the words that messages use for them."""

    PROMPTS = "rl"
    """Prompts, which the policy completes."""
    EXAMPLES = "sft"
    """Conversations, completions or documents to imitate."""
    PAIRS = "dpo"
    """A prompt with a chosen and a rejected answer."""


@dataclass(frozen=True, kw_only=True)
class AlgorithmSpec:
    """The capabilities and defaults of one value of `algorithm.name`."""

    kind: str
    """The name that the variants of one algorithm share. Stored scores and exports to other trainers go by it."""
    implementation: str
    """The class, as an import string, so that checking a recipe imports no torch."""
    rows: RowFormat
    keys: tuple[str, ...]
    """The keys of the `algorithm` section that it takes, beside `name` and `rows_per_step`. Others are refused."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Its own defaults for those keys."""
    adapter_lr: float = 1e-4
    full_lr: float = 5e-6
    overlong_penalty: float | None = None
    """The default of `algorithm.overlong_penalty`, unless the recipe has the `overlong` reward."""
    learns_from_rewards: bool = False
    compares_within_groups: bool = False
    """Whether a completion's baseline is its group. With a critic, it can be compared with any other completion."""
    needs_reference: bool = False
    """Whether it needs the starting policy even without a KL term."""
    needs_teacher: bool = False
    main_metric: str
    """The metric that training should improve."""
    shown_metrics: tuple[str, ...]
    """The other metrics in a step's line on the screen."""


_ON_POLICY_KEYS = (
    *("group_size", "updates_per_step", "passes", "clip_low", "clip_high", "importance_cap", "loss_average"),
    *("kl_coef", "kl_estimator", "entropy_coef", "mask_truncated", "staleness", "loss", "loss_args"),
)
_ROLLOUT_METRICS = ("turns", "failed_episodes", "truncated_share", "entropy")

_GRPO = AlgorithmSpec(
    kind="grpo",
    implementation="trimtab.algorithms.grpo:Grpo",
    rows=RowFormat.PROMPTS,
    keys=(*_ON_POLICY_KEYS, "ratio", "kl_in_reward", "overlong_penalty", "advantage", "advantage_args", "resample"),
    learns_from_rewards=True,
    compares_within_groups=True,
    main_metric="reward",
    shown_metrics=("signal_share", "solved_share", *_ROLLOUT_METRICS),
)

ALGORITHMS = {
    "grpo": _GRPO,
    "dapo": replace(_GRPO, defaults={"clip_high": 0.28, "resample": {}}, overlong_penalty=1.0),
    "dr_grpo": replace(_GRPO, defaults={"advantage": "centered", "loss_average": "constant"}),
    "rloo": replace(_GRPO, defaults={"advantage": "leave_one_out", "loss_average": "constant"}),
    "gspo": replace(
        _GRPO, defaults={"ratio": "sequence", "loss_average": "sequence", "clip_low": 3e-4, "clip_high": 4e-4}
    ),
    "cispo": replace(_GRPO, defaults={"loss": "cispo", "clip_low": 1.0, "clip_high": 4.0}),
    "ppo": AlgorithmSpec(
        kind="ppo",
        implementation="trimtab.algorithms.ppo:Ppo",
        rows=RowFormat.PROMPTS,
        keys=(*_ON_POLICY_KEYS, "kl_in_reward", "overlong_penalty", "critic"),
        defaults={"critic": {}},
        learns_from_rewards=True,
        main_metric="reward",
        shown_metrics=("value_loss", *_ROLLOUT_METRICS),
    ),
    "distill": AlgorithmSpec(
        kind="distill",
        implementation="trimtab.algorithms.distillation:Distillation",
        rows=RowFormat.PROMPTS,
        keys=(*_ON_POLICY_KEYS, "teacher"),
        defaults={"group_size": 2, "rows_per_step": 8},
        adapter_lr=2e-4,
        full_lr=1e-5,
        needs_teacher=True,
        main_metric="teacher_kl",
        shown_metrics=("reward", *_ROLLOUT_METRICS),
    ),
    "sft": AlgorithmSpec(
        kind="sft",
        implementation="trimtab.algorithms.supervised:Sft",
        rows=RowFormat.EXAMPLES,
        keys=("loss_average",),
        defaults={"rows_per_step": 16},
        adapter_lr=2e-4,
        full_lr=2e-5,
        main_metric="loss",
        shown_metrics=("grad_norm", "lr"),
    ),
    "dpo": AlgorithmSpec(
        kind="dpo",
        implementation="trimtab.algorithms.supervised:Dpo",
        rows=RowFormat.PAIRS,
        keys=("beta",),
        defaults={"rows_per_step": 16},
        adapter_lr=2e-5,
        full_lr=1e-6,
        needs_reference=True,
        main_metric="loss",
        shown_metrics=("accuracy", "margin"),
    ),
}


def algorithm_of(tree: Mapping[str, Any]) -> AlgorithmSpec | None:
    """Return the algorithm that a recipe's tree names. The tree need not be valid, and may name none that is known."""
    return ALGORITHMS.get(str(get_nested(tree, "algorithm", "name")))
