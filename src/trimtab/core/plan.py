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
    """Of the fullest phase on the fullest device, with overheads. On a CPU, of all the run's processes on a node."""
    capacity_bytes: int
    phases: Mapping[str, Mapping[str, Any]]
    """For each: `peak_bytes`, its parts `weights`, `gradients`, `optimizer`, `activations` and `cache`, and the rest
    as named `overheads`."""
    process_bytes: Mapping[str, int]
    """The peak of one `learner`, and of one `sampler` if those have devices of their own."""
    resources: Mapping[str, Any]
    """Under the recipe's key names."""
    device_name: str
    dtype: str
    fast_path: bool
    """Whether the policy runs with tree attention and the built-in KV cache. If not, `notes` says why."""
    turned_off: Sequence[Mapping[str, str]]
    """Each accelerated `path` that the self-check turned off, with the `model` that was checked and the `reason`."""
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
    more_gpus: Mapping[str, Any] | None
    """If nothing fits: how many `gpus` of the same kind would do, with what `overrides`, and the least `peak_bytes`."""
    scaling: Sequence[Mapping[str, Any]]
    """From `plan`, for a machine of several GPUs: for 1 to 1,024 `gpus`, the least `peak_bytes` of each without
    offloading, and its `layout`."""
