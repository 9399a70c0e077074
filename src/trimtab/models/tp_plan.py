"""A model's tensor-parallel plan, which says how each projection of a decoder layer is split.

It is the `base_model_tp_plan` that transformers ships with the model's config class, and it keeps transformers' names
for the styles. `parallel/tensor_parallel.py` applies it.
"""

from dataclasses import dataclass
from typing import Any, Literal

from trimtab.models.families import family_of


@dataclass(frozen=True)
class SplitStyle:
    """How the ranks split one projection."""

    side: Literal["outputs", "inputs"]
    """Column-parallel projections are split by their outputs, and row-parallel ones by their inputs."""
    whole_activations: bool = False
    """Whether the neighboring code needs all the features on that side, as a norm across the heads does."""
    fused: Literal["gate_up", "qkv"] | None = None
    """The projections that the matrix holds one after another. A rank gets its share of each."""


_STYLES = {
    "colwise": SplitStyle("outputs"),
    "colwise_gather_output": SplitStyle("outputs", whole_activations=True),
    "packed_colwise": SplitStyle("outputs", fused="gate_up"),
    "qkv_colwise": SplitStyle("outputs", fused="qkv"),  # Only trimtab's own plans have this style.
    "rowwise": SplitStyle("inputs"),
    "rowwise_split_input": SplitStyle("inputs", whole_activations=True),
}
_REPLICATED = "replicated_with_grad_allreduce"
"""This style needs no code, since the learner sums the gradient of every weight that is not split."""


def read_tp_plan(text_config: Any) -> dict[str, SplitStyle]:
    """Return the styles by the modules' paths within a layer. It is empty without a plan that trimtab can apply.

    The plan is the class's, because a config.json may hold one from another release of transformers.
    """
    shipped = getattr(type(text_config), "base_model_tp_plan", None) or {}
    in_layers = {path.partition(".*.")[2]: style for path, style in shipped.items() if ".*." in path}
    plan = family_of(text_config.model_type).tp_plan or in_layers
    if not set(plan.values()) <= {*_STYLES, _REPLICATED}:
        return {}
    return {path: _STYLES[style] for path, style in plan.items() if style != _REPLICATED}
