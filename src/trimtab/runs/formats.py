"""The format of a run folder, and the migrations that bring an older one up to date.

A migration changes the summary and the stored recipe in memory. The folder itself changes only when the run resumes,
and its format number is written last. A migration may therefore meet its own result, and must leave that as it is.

A new recipe key needs no migration if its default gives the earlier behaviour, and neither does a new default for a
key that stored recipes spell out. Append one to `MIGRATIONS` when:

- a new key's default changes the behaviour: store the value that gives the earlier one;
- leaving a key unset gets a new meaning, as it would with other default `tuning.targets`: store the earlier meaning;
- a key, a value or a field of the summary is renamed or removed.
"""

from collections.abc import Callable
from pathlib import PurePath
from typing import Any

from trimtab.recipe.stored import dotted_items

Tree = dict[str, Any]

# The defaults of format 1. They are history, so they never change.
_OPTIMIZER_DEFAULTS = {
    "name": "adamw",
    "schedule": "constant",
    "warmup": 0,
    "weight_decay": 0.0,
    "betas": [0.9, 0.999],
    "max_grad_norm": 1.0,
}
_REWARD_DEFAULTS = {"weight": 1.0, "isolate": True, "on_error": "skip"}
_DEFAULTS = {
    "version": 1,
    "algorithm": {
        "name": "grpo",
        "rows_per_step": 4,
        "group_size": 8,
        "updates_per_step": 1,
        "passes": 1,
        "clip_low": 0.2,
        "clip_high": 0.2,
        "advantage": "standardized",
        "ratio": "token",
        "importance_cap": 2.0,
        "loss_average": "token",
        "kl_coef": 0.0,
        "kl_estimator": "k3",
        "entropy_coef": 0.0,
        "mask_truncated": False,
        "beta": 0.1,
        "kl_in_reward": {"coef": 0.001},
        "resample": {"metric": "reward", "max_rounds": 4},
        "critic": {"optimizer": _OPTIMIZER_DEFAULTS, "warmup_steps": 0, "value_clip": 0.5, "gamma": 1.0, "lam": 1.0},
    },
    "env": {"max_turns": 20, "timeout_seconds": 60.0, "tool_choice": "auto"},
    "sampling": {
        "max_new_tokens": 256,
        "temperature": 1.0,
        "top_p": 1.0,
        "top_k": 0,
        "min_p": 0.0,
        "engine": "builtin",
    },
    "tuning": {"method": "lora", "rank": 16},
    "optimizer": _OPTIMIZER_DEFAULTS,
    "eval": {"samples": 1},
    "run": {"steps": 100, "seed": 0, "save_every": 10, "keep": 2, "keep_best": False},
}
_PRESETS: dict[str, Tree] = {
    "dapo": {"clip_high": 0.28, "overlong_penalty": 1.0},
    "dr_grpo": {"advantage": "centered", "loss_average": "constant"},
    "rloo": {"advantage": "leave_one_out", "loss_average": "constant"},
    "gspo": {"ratio": "sequence", "loss_average": "sequence", "clip_low": 3e-4, "clip_high": 4e-4},
    "distill": {"group_size": 2, "rows_per_step": 8},
    "sft": {"rows_per_step": 16},
    "dpo": {"rows_per_step": 16},
}
_ADAPTER_RATES = {"sft": 2e-4, "dpo": 2e-5, "distill": 2e-4}
_FULL_RATES = {"sft": 2e-5, "dpo": 1e-6, "distill": 1e-5}


def _to_format_2(summary: Tree, recipe: Tree) -> None:
    """Format 2 records which keys the user gave, and how the rows were read, tokenized and held out."""
    defaults = _defaults_of_format_1(recipe)
    summary.setdefault("given_keys", [key for key, value in dotted_items(recipe) if value != defaults.get(key)])
    if isinstance(recipe["data"].get("eval"), float):
        recipe["data"].setdefault("hold_out", "random")
    recipe["data"].setdefault("reader_version", 1)
    recipe.setdefault("chat", {}).setdefault("format_version", 1)
    for sources in (recipe["data"].get("train"), recipe["data"].get("eval")):
        for source in sources if isinstance(sources, list) else ():
            _keep_reading_of_format_1(source)


def _keep_reading_of_format_1(source: Tree) -> None:
    """In format 1, a data folder had no splits, and a quote in a TSV file always enclosed a cell."""
    path = source["path"]
    suffix = PurePath(path).suffix.lower()
    is_local = PurePath(path).is_absolute() or "${" in path
    if is_local and suffix == ".tsv":
        source.setdefault("quoted", True)
    elif is_local and suffix not in (".jsonl", ".ndjson", ".json", ".csv", ".parquet", ".txt", ".md"):
        source.setdefault("flat", True)


def _defaults_of_format_1(recipe: Tree) -> Tree:
    """Return the defaults by dotted key, including those that depended on other keys of this recipe."""
    algorithm, tuning = recipe["algorithm"]["name"], recipe["tuning"]
    defaults = dict(dotted_items(_DEFAULTS | {"reward": [_REWARD_DEFAULTS for _ in recipe.get("reward", ())]}))
    defaults.update(dotted_items(_PRESETS.get(algorithm, {}), "algorithm."))
    if tuning["method"] == "full":
        defaults["optimizer.lr"] = _FULL_RATES.get(algorithm, 5e-6)
        defaults["algorithm.critic.optimizer.lr"] = 1e-5
    else:
        defaults["optimizer.lr"] = _ADAPTER_RATES.get(algorithm, 1e-4)
        defaults["algorithm.critic.optimizer.lr"] = 2e-4
        defaults["tuning.alpha"] = 2.0 * tuning.get("rank", 16)
    return defaults


MIGRATIONS: list[Callable[[Tree, Tree], None]] = [_to_format_2]
"""The first turns format 1 into format 2, and so on. Each takes the summary and the stored recipe."""


def current_format() -> int:
    """Return the format that this release writes."""
    return len(MIGRATIONS) + 1


def migrate(summary: Tree, recipe: Tree) -> None:
    """Bring a run's summary and stored recipe up to date, in place. The summary keeps the format that is on disk."""
    for migration in MIGRATIONS[summary["format"] - 1 :]:
        migration(summary, recipe)
