"""Says what each metric of `metrics.jsonl` measures. docs/runs.md has the full definitions."""

import re

_MEANINGS = {
    "reward": "mean over the step's scored completions",
    "loss": "mean over the step's updates",
    "teacher_kl": "KL divergence from the teacher, per token",
    "kl": "KL divergence from the reference policy, per token",
    "grad_norm": "before clipping",
    "lr": "the learning rate",
    "skipped_updates": "updates whose gradient was not finite",
    "seconds": "time of the step, without saving and evaluation",
    "seconds/learn": "time of the step's updates",
    "seconds/sample": "time of sampling",
    "seconds/reward": "time spent waiting for rewards",
    "seconds/callbacks": "time of the callbacks",
    "unscored": "completions that got no reward",
    "reward_errors": "reward calls that failed",
    "completion_tokens": "tokens sampled in the step",
    "truncated_share": "fraction of completions that hit a token limit",
    "entropy": "nats per token",
    "logprob_gap": "largest difference between the sampler's and the learner's log-probability",
    "expert_imbalance": "the busiest expert's tokens, divided by an even share",
    "idle_expert_share": "fraction of experts that got no token",
    "clipped_share": "fraction of tokens whose ratio was clipped",
    "signal_share": "fraction of groups whose rewards differ",
    "solved_share": "fraction of groups in which all got the highest reward",
    "kl_in_reward_coef": "the coefficient that the step used",
    "resample_rounds": "rounds of sampling",
    "value_loss": "the critic's loss",
    "value_grad_norm": "the critic's gradient norm",
    "value_explained": "fraction of the returns' variance that the critic explains",
    "tokens": "tokens in the step",
    "trained_tokens": "tokens in the loss",
    "margin": "mean over the step's pairs",
    "accuracy": "fraction of pairs with a positive margin",
    "turns": "mean per episode",
    "tool_calls": "calls in the step",
    "tool_errors": "calls that failed",
    "failed_episodes": "episodes that failed",
    "out_of_turns_share": "fraction of episodes that reached env.max_turns",
    "rows": "rows in the step's batch",
    "sampled_rows": "rows in all rounds of sampling",
    "rows_with_signal": "rows whose rewards differ",
}
_MEANINGS_BY_PREFIX = {
    "reward": "mean over the completions that it scored",
    "loss": "mean over the step's completion tokens",
    "machine": "reading at the step",
}
_TRAINING_METRICS = ("reward", "loss", "teacher_kl")
_TITLES = {"lr": "LR", "accuracy": "preference accuracy"}


def metric_title(key: str) -> str:
    """Return a metric's name for a heading, such as "Training reward on math" for `source/math/reward`."""
    source, name = _split_source(key)
    if name.endswith("_bytes"):
        name = f"{name.removesuffix('_bytes').replace('_', ' ')} (GiB)"
    elif name in _MEANINGS:  # Any other name is the user's, and stays as it is.
        words = _TITLES.get(name) or re.sub(r"\bkl\b", "KL", name.replace("_", " "))
        name = f"Training {words}" if name in _TRAINING_METRICS else words[0].upper() + words[1:]
    return f"{name} on {source}" if source else name


def metric_meaning(key: str) -> str:
    """Return a phrase that says what a metric measures, or "" for one that a callback logs."""
    _, name = _split_source(key)
    return _MEANINGS.get(name) or _MEANINGS_BY_PREFIX.get(name.partition("/")[0], "")


def _split_source(key: str) -> tuple[str, str]:
    match = re.fullmatch(r"source/([^/]+)/(.+)", key)
    return (match[1], match[2]) if match else ("", key)
