"""The rules by which the `tuning` section reaches a mixture's routed experts. This module imports no torch."""

from collections.abc import Iterable, Mapping
from typing import Any

_PROJECTION_NAMES = {
    "gate_up_proj": ("gate_up_proj", "gate_proj", "up_proj", "w1", "w3"),
    "up_proj": ("up_proj",),
    "down_proj": ("down_proj", "w2"),
}
"""Each stacked weight of the experts, with the names by which `tuning.targets` selects it."""

_COUNT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_TOP_K_KEYS = ("num_experts_per_tok", "top_k_experts", "num_experts_per_token", "moe_topk", "moe_k")


def is_mixture(config: Mapping[str, Any]) -> bool:
    """Return whether a config.json describes a model with routed experts."""
    text = config.get("text_config") or config
    layer_types = text.get("layer_types") or text.get("layers_block_type") or ()
    pattern = text.get("hybrid_override_pattern")
    if ("mlp" in layer_types and "moe" not in layer_types) or (pattern and "E" not in pattern):
        return False  # Nemotron-H's config has a number of experts either way.
    return _first_count(text, _COUNT_KEYS) > 1


def active_expert_share(config: Mapping[str, Any]) -> float:
    """Return the fraction of a layer's routed experts that each token uses, or 1 if the config does not say."""
    text = config.get("text_config") or config
    experts, per_token = _first_count(text, _COUNT_KEYS), _first_count(text, _TOP_K_KEYS)
    return min(1.0, per_token / experts) if experts and per_token else 1.0


def default_expert_rank(config: Mapping[str, Any], rank: int) -> int:
    """Return `rank` divided among the experts of one token, so that their ranks add up to a dense MLP's."""
    return max(1, rank // max(1, _first_count(config.get("text_config") or config, _TOP_K_KEYS)))


def may_name_experts(targets: Iterable[str] | None) -> bool:
    """Return whether `tuning.targets` would select the routed experts of a model that has them."""
    names = {name for group in _PROJECTION_NAMES.values() for name in group}
    return not targets or any(target in names or "experts" in target.split(".") for target in targets)


def aliases(name: str) -> list[str]:
    """Return the full names by which `tuning.targets` can select a layer, or a stack of the experts."""
    path, _, last = name.rpartition(".")
    if f".{path}".endswith(".experts") and last in _PROJECTION_NAMES:
        return [path, *(f"{path}.{alias}" for alias in _PROJECTION_NAMES[last])]
    return [name]


def _first_count(config: Mapping[str, Any], keys: Iterable[str]) -> int:
    """Return the first of the keys that is set. Some configs have a list, with a number for each layer."""
    value = next((config[key] for key in keys if config.get(key)), 0)
    largest = max(value) if isinstance(value, list) else value
    return largest if isinstance(largest, int) else 0
