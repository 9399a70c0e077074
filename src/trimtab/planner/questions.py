"""What the planner asks about a model, and the form of the answers. None of it needs torch."""

from dataclasses import dataclass
from typing import Protocol

from trimtab.core.records import Duties
from trimtab.models.files import ModelFiles
from trimtab.recipe.optimizer_keys import Optimizer
from trimtab.recipe.schema import Tuning

Usage = dict[str, int]
"""Bytes by kind: weights, gradients, optimizer, activations and cache."""


class UntraceableError(Exception):
    """The model's code cannot run without real weights."""


@dataclass(frozen=True)
class Subject:
    """A model as a run would hold it."""

    role: str
    files: ModelFiles
    tuning: Tuning
    optimizer: Optimizer
    duties: Duties
    trust_remote_code: bool
    device: str
    flash: bool


@dataclass(frozen=True)
class Facts:
    fast: bool
    context: int | None
    parameters: int
    """Of the base model, with any vision tower."""
    active: int
    """Weights that multiply each token."""
    in_linear_layers: int
    """Weights that 4 bits would hold."""
    trainable: int
    layers: int
    width: int
    vocabulary: int
    cache_bytes: int
    """Of one token's keys and values."""
    weight_bytes: int
    frozen_bytes: int
    staging_bytes: int
    """What loading holds of a weight while it converts it."""
    largest_bytes: int
    copy_bytes: int
    """Of a sampling copy."""
    stored_quantized: bool


@dataclass(frozen=True)
class MicroBatch:
    """Samples in groups that each share a prompt."""

    prompt: int
    completions: tuple[tuple[int, ...], ...]
    common: int = 0
    """Of the prompt, what all groups share."""

    @property
    def attended(self) -> int:
        return sum(self.prompt + length for group in self.completions for length in group)


@dataclass(frozen=True)
class Learning:
    micro_batch: MicroBatch
    several: bool
    """Whether an update can have more than one, so that gradients wait during a forward pass."""
    checkpointing: bool
    backward: bool
    offload: tuple[str, ...]


@dataclass(frozen=True)
class Learned:
    resting: Usage
    learn: Usage
    optimizer: Usage
    offloaded_bytes: int


@dataclass(frozen=True)
class Sampling:
    prompt: int
    new: int
    groups: int
    group_size: int
    sorts: bool
    """Whether top-p or top-k is on."""
    most_rows: int
    most_tokens: int | None
    prefill_tokens: int


class Oracle(Protocol):
    def facts(self) -> Facts: ...

    def learning(self, question: Learning) -> Learned: ...

    def sampling(self, question: Sampling) -> Usage:
        """The cache and the activations, beyond what rests on the device."""
