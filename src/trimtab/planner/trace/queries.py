"""What the planner asks about a model, and the form of the answers. None of it needs torch."""

from dataclasses import dataclass
from typing import Protocol

from trimtab.models.families import Capabilities

Usage = dict[str, int]
"""Bytes by kind: weights, gradients, optimizer, activations and cache."""


class UntraceableError(Exception):
    """The model's code cannot run without real weights."""


@dataclass(frozen=True)
class ModelStats:
    capabilities: Capabilities
    unsupported: str | None
    """Why tree attention cannot run the model, whatever the recipe and the self-check say."""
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
    """What loading holds beside the weights while it joins experts or dequantizes a weight."""
    largest_quantized: int
    """The elements of the largest weight that loading quantizes to 4 bits."""
    largest_bytes: int
    movable_table_bytes: int
    """Of the embedding table, if it can stay in the host's memory. Otherwise zero."""
    copy_bytes: int
    """Of a sampling copy."""
    stored_quantized: bool
    item: int
    """The bytes of a number."""
    heads: int
    key_heads: int
    outer_bytes: int
    """Of the weights outside the decoder's layers."""
    outer_trainable: int
    layer_bytes: int
    """Of the largest layer."""
    layer_trainable: int
    kept_embedding_bytes: int
    """The most that a frozen vision tower keeps of its outputs."""
    trains_vision_encoder: bool

    @property
    def products(self) -> int:
        """About how many numbers a layer's matrices make of one token."""
        return self.active // (self.layers * self.width)


@dataclass(frozen=True)
class MicroBatch:
    """Samples in groups that each share a prompt."""

    prompt: int
    completions: tuple[tuple[int, ...], ...]
    common: int = 0
    """Of the prompt, what all groups share."""
    image_lengths: tuple[int, ...] = ()
    """The tokens of those in each sample."""

    @property
    def packed(self) -> int:
        return self.common + sum(self.prompt - self.common + sum(group) for group in self.completions)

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
    sequence: int = 1
    tensor: int = 1
    """The parallel sizes of the workers that compute it. The answer is for one of them."""


@dataclass(frozen=True)
class Learned:
    resting: Usage
    learn: Usage
    optimizer: Usage
    offloaded_bytes: int
    offloaded_state: int
    """Of those, what is not activations."""


@dataclass(frozen=True)
class Seeing:
    """One picture's way through the vision tower."""

    tokens: int
    backward: bool
    checkpointing: bool


@dataclass(frozen=True)
class Seen:
    peak: int
    kept: int
    """For the backward pass."""
    pixel_bytes: int
    embedding_bytes: int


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
    def stats(self) -> ModelStats: ...

    def learning(self, question: Learning) -> Learned: ...

    def sampling(self, question: Sampling) -> Usage:
        """The cache and the activations, beyond what rests on the device."""

    def seeing(self, question: Seeing) -> Seen: ...
