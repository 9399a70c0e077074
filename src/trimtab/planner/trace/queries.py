"""The queries that the planner makes about a model's memory, and their results. This module imports no torch."""

from dataclasses import dataclass
from typing import Protocol

from trimtab.core.settings import ParallelDims
from trimtab.models.families import Capabilities

TensorBytes = dict[str, int]
"""Bytes by kind of tensor: weights, gradients, optimizer, activations and cache."""


class UntraceableError(Exception):
    """The model's code cannot run without real weights."""


@dataclass(frozen=True)
class RoutedStats:
    """What expert parallelism divides: the routed experts, with their biases, scales and LoRA."""

    experts: int = 0
    """The number of experts in one layer."""
    layers: int = 0
    """The number of layers that have experts."""
    width: int = 0
    """The size of a token's row as an expert takes and returns it."""
    bytes: int = 0
    trainable: int = 0
    other_layer_bytes: int = 0
    """The size of the largest decoder layer, leaving out its routed experts."""
    other_layer_trainable: int = 0


@dataclass(frozen=True)
class ModelStats:
    """A model's shape and the sizes of its weights, which are counted without a trace."""

    capabilities: Capabilities
    unsupported: str | None
    """Why tree attention cannot run the model, whatever the recipe and the self-check say."""
    takes_images: bool
    trains_vision_encoder: bool
    stored_quantized: bool
    context: int | None
    layers: int
    hidden_size: int
    vocab_size: int
    heads: int
    kv_heads: int
    dtype_bytes: int
    kv_bytes_per_token: int
    state_bytes_per_sequence: int
    """The states of recurrent layers, which a sampler keeps for each sequence and each shared prompt."""
    parameters: int
    """The base model's parameters, including any vision encoder."""
    active_parameters: int
    """The parameters that multiply each token, which leaves out the experts that it is not routed to."""
    linear_parameters: int
    """The parameters of the decoder's matrices, which are those that 4-bit quantization applies to."""
    expert_parameters: int
    """The part of `linear_parameters` that is in stacks of routed experts."""
    active_expert_share: float
    """The fraction of a layer's routed experts that each token uses."""
    expert_traffic_bytes: int
    """The bytes that are moved to use every routed expert once, including any dequantizing."""
    expert_bytes: int
    routed: RoutedStats
    trainable: int
    weight_bytes: int
    frozen_bytes: int
    largest_weight_bytes: int
    layer_bytes: int
    """The size of the largest decoder layer."""
    layer_trainable: int
    non_layer_bytes: int
    """The size of the weights outside the decoder layers, such as the embeddings and the LM head."""
    non_layer_trainable: int
    staging_bytes: int
    """The temporary memory that loading needs to join experts or to dequantize a weight."""
    largest_quantized: int
    """The number of elements in the largest weight that loading quantizes to 4 bits."""
    movable_table_bytes: int
    """The size of the embedding table if it can be offloaded to host memory, and otherwise zero."""
    sampling_copy_bytes: int
    image_cache_bytes: int
    """The limit on a frozen vision encoder's cache of image embeddings."""

    @property
    def optimizer_bytes_per_parameter(self) -> int:
        """Adam has two float32 moments, and in 16 bits a float32 master weight too."""
        return 8 if self.dtype_bytes == 4 else 12

    @property
    def exchanged_bytes_per_token(self) -> int:
        """What expert parallelism moves in one pass: a row to each of a token's experts and back, in every layer."""
        routed = self.routed
        return 2 * routed.layers * round(routed.experts * self.active_expert_share) * routed.width * self.dtype_bytes

    def staging_bytes_per_rank(self, dims: ParallelDims) -> int:
        """A rank joins and dequantizes only its own experts. Another weight passes through two float32 copies."""
        other = 8 * self.routed.other_layer_bytes // self.dtype_bytes if self.stored_quantized else 0
        return max(self.staging_bytes // dims.expert_parallel, min(self.staging_bytes, other))

    def weight_bytes_per_rank(self, dims: ParallelDims) -> int:
        return dims.per_rank(self.non_layer_bytes, self.weight_bytes, self.routed.bytes)

    def trainable_per_rank(self, dims: ParallelDims) -> int:
        return dims.per_rank(self.non_layer_trainable, self.trainable, self.routed.trainable)


@dataclass(frozen=True)
class MicroBatch:
    """The shape of a micro-batch in tokens. Each tuple of `completions` is a group that shares one prompt."""

    prompt: int
    completions: tuple[tuple[int, ...], ...]
    shared_prefix: int = 0
    """The part of the prompt that all groups share."""
    image_lengths: tuple[int, ...] = ()
    """The images of one sample. Every sample has the same."""

    @property
    def packed_tokens(self) -> int:
        return self.shared_prefix + sum(self.prompt - self.shared_prefix + sum(group) for group in self.completions)

    @property
    def attended_tokens(self) -> int:
        return sum(self.prompt + length for group in self.completions for length in group)


@dataclass(frozen=True)
class LearnerQuery:
    """A query for the memory of one rank of a model-parallel group while it processes a micro-batch."""

    micro_batch: MicroBatch
    backward: bool = True
    accumulates: bool = False
    """Whether an update can have several micro-batches, so that gradients already exist in a forward pass."""
    checkpointing: bool = False
    offload: tuple[str, ...] = ()
    sequence_parallel: int = 1
    tensor_parallel: int = 1
    expert_parallel: int = 1


@dataclass(frozen=True)
class LearnerMemory:
    """A learner's tensors between steps, at the peak of the forward and backward pass, and in the optimizer step."""

    resting: TensorBytes
    learn: TensorBytes
    optimizer: TensorBytes
    offloaded_bytes: int
    offloaded_state: int
    """The part of `offloaded_bytes` that is not activations."""


@dataclass(frozen=True, kw_only=True)
class SamplerQuery:
    """A query for the sampler's memory while it completes `groups` prompts, `group_size` times each."""

    prompt: int
    new_tokens: int
    groups: int
    group_size: int
    sorts_logits: bool
    max_sequences: int
    cache_tokens: int | None
    prefill_tokens: int


@dataclass(frozen=True)
class SamplerMemory:
    """The bytes that sampling needs in addition to the weights."""

    cache: int
    activations: int


@dataclass(frozen=True)
class VisionQuery:
    """A query for the memory that the vision encoder needs for one image."""

    tokens: int
    backward: bool = False
    checkpointing: bool = False


@dataclass(frozen=True)
class VisionMemory:
    """The bytes that one image needs in the vision encoder, and those of its input and output."""

    peak: int
    saved_for_backward: int
    pixels: int
    embeddings: int


class MemoryEstimator(Protocol):
    """An estimator answers queries about one model, either by a dry run or by a formula."""

    def learner_memory(self, query: LearnerQuery) -> LearnerMemory: ...

    def sampler_memory(self, query: SamplerQuery) -> SamplerMemory: ...

    def vision_memory(self, query: VisionQuery) -> VisionMemory: ...
