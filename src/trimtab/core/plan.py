"""The planner's result, as `trimtab.plan` returns it and plan.json stores it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final, TypedDict

TENSOR_PARTS: Final = ("weights", "gradients", "optimizer", "activations", "cache")


class PhaseMemory(TypedDict):
    """The memory of one phase at its peak, in bytes. `peak_bytes` is the sum of the rest."""

    peak_bytes: int
    weights: int
    gradients: int
    optimizer: int
    activations: int
    cache: int
    overheads: Mapping[str, int]
    """The memory that is not in tensors, by name."""


class TurnedOffPath(TypedDict):
    """An accelerated path that the self-check turned off."""

    path: str
    reason: str
    model: str
    """The role of the model that was checked: policy, critic or teacher."""


class Suggestion(TypedDict):
    """Recipe overrides with which the run would fit, and the lowest peak memory that it then needs."""

    overrides: list[str]
    peak_bytes: int


class MoreGpus(Suggestion):
    """A number of GPUs of the same kind on which the run would fit, with any overrides that this takes."""

    gpus: int


class ScalingPoint(TypedDict):
    """The lowest peak memory per GPU on a given number of GPUs, without offloading."""

    peak_bytes: int
    layout: Mapping[str, int | bool]
    """How the run is spread over them, as keys of `resources`."""
    gpus: int


@dataclass(frozen=True, kw_only=True)
class Plan:
    """How a recipe would run on a machine. The fields are the keys of `plan.json`.

    If nothing fits, it describes the plan that needs the least memory.
    """

    fits: bool
    parameters: int
    """The base model's parameters, including any vision encoder."""
    peak_bytes: int
    """The highest memory use of any phase on any device. On a CPU, it covers all the run's processes on one node."""
    capacity_bytes: int
    phases: Mapping[str, PhaseMemory]
    process_bytes: Mapping[str, int]
    """The peak of one `learner`, and of one `sampler` if those have devices of their own."""
    resources: Mapping[str, Any]
    """The pinned and the chosen settings, under the names of the recipe's `resources` keys."""
    device_name: str
    dtype: str
    fast_path: bool
    """Whether the policy runs with tree attention and the built-in KV cache. If not, `notes` says why."""
    turned_off: Sequence[TurnedOffPath]
    rough: bool
    """Whether memory comes from a cautious formula, because the model could not be traced."""
    offloaded_bytes: int
    step_seconds: float
    """A rough estimate, which assumes that every completion reaches its token limit."""
    run_seconds: float
    serving_bytes: Mapping[str, int]
    """The memory for inference with the trained model on one sequence, with `16bit` and with `4bit` weights."""
    reasons: Sequence[str]
    notes: Sequence[str]
    suggestions: Sequence[Suggestion]
    """If nothing fits, the overrides with which the run would."""
    more_gpus: MoreGpus | None
    """If nothing fits, how many GPUs would do."""
    scaling: Sequence[ScalingPoint]
    """The memory on 1 to 1,024 GPUs. Only `trimtab.plan` fills it in, and only for a machine with several."""


def bytes_by_part(phase: PhaseMemory) -> dict[str, int]:
    """Return the parts of a phase's peak, with its overheads added up as one."""
    tensors: dict[str, int] = {part: phase[part] for part in TENSOR_PARTS}
    return tensors | {"overheads": sum(phase["overheads"].values())}
