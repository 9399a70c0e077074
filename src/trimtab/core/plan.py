"""What the planner found."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict


class PhaseMemory(TypedDict):
    """The memory of one phase at its peak, in bytes. `peak_bytes` is the sum of the rest."""

    peak_bytes: int
    weights: int
    gradients: int
    optimizer: int
    activations: int
    cache: int
    overheads: Mapping[str, int]
    """Everything else, by name."""


class TurnedOffPath(TypedDict):
    """An accelerated path that the self-check turned off."""

    path: str
    reason: str
    model: str
    """The role of the model that was checked: policy, critic or teacher."""


class Suggestion(TypedDict):
    """Recipe overrides with which the run would fit, and the least peak memory with them."""

    overrides: list[str]
    peak_bytes: int


class MoreGpus(Suggestion):
    """A number of GPUs of the same kind on which the run would fit, with any overrides that this takes."""

    gpus: int


class ScalingPoint(TypedDict):
    """The least peak memory per GPU on a number of GPUs, without offloading."""

    peak_bytes: int
    layout: Mapping[str, int | bool]
    """How the run is spread over them, as keys of `resources`."""
    gpus: int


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
    phases: Mapping[str, PhaseMemory]
    process_bytes: Mapping[str, int]
    """The peak of one `learner`, and of one `sampler` if those have devices of their own."""
    resources: Mapping[str, Any]
    """Under the recipe's key names."""
    device_name: str
    dtype: str
    fast_path: bool
    """Whether the policy runs with tree attention and the built-in KV cache. If not, `notes` says why."""
    turned_off: Sequence[TurnedOffPath]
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
    suggestions: Sequence[Suggestion]
    """If nothing fits, the changes with which something would."""
    more_gpus: MoreGpus | None
    """If nothing fits, how many GPUs would do."""
    scaling: Sequence[ScalingPoint]
    """From `plan`, for a machine of several GPUs: the memory on 1 to 1,024 of them."""


def bytes_by_part(phase: PhaseMemory) -> dict[str, int]:
    """Return the parts of a phase's peak, with its overheads added up as one."""
    return {
        "weights": phase["weights"],
        "gradients": phase["gradients"],
        "optimizer": phase["optimizer"],
        "activations": phase["activations"],
        "cache": phase["cache"],
        "overheads": sum(phase["overheads"].values()),
    }
