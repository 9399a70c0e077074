"""What the planner found."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Plan:
    """How a recipe would run on a machine. The fields are the keys of `plan.json`.

    If nothing fits, it describes the tightest plan.
    """

    fits: bool
    parameters: int
    """The base model's, with any vision tower."""
    peak_bytes: int
    """Of the fullest phase, with overheads."""
    capacity_bytes: int
    phases: Mapping[str, Mapping[str, Any]]
    """For each: `peak_bytes`, its parts `weights`, `gradients`, `optimizer`, `activations` and `cache`, and the rest
    as named `overheads`."""
    resources: Mapping[str, Any]
    """Under the recipe's key names."""
    device_name: str
    dtype: str
    rough: bool
    """Whether memory comes from a cautious formula, because the model could not be traced."""
    offloaded_bytes: int
    step_seconds: float
    """Rough, and for completions that all run to their limit."""
    run_seconds: float
    serving_bytes: Mapping[str, int]
    """To run the result on one sequence, by `16bit` and `4bit`."""
    reasons: Sequence[str]
    notes: Sequence[str]
    suggestions: Sequence[Mapping[str, Any]]
    """If nothing fits: `overrides` with which something would, and the least `peak_bytes` with them."""
