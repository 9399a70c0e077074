"""Closed-form memory estimates, for a model that cannot be traced and for ranking layouts without tracing them."""

from dataclasses import dataclass

from trimtab.core.settings import ParallelDims
from trimtab.job.job import ModelRole
from trimtab.planner.trace import queries as q
from trimtab.sampler.cache_shape import max_padded_batch_size

_SAVED_HIDDEN_STATES = 64
"""The activations that a layer saves per token, in multiples of the hidden size. Llama saves about 25."""
_UNSPLIT_HIDDEN_STATES = 6
"""The part of a layer's activations that tensor parallelism does not divide, in the same unit."""


@dataclass(frozen=True)
class ConservativeFormula:
    """A `MemoryEstimator` that errs on the large side. It makes the rough plan of a model that cannot be traced."""

    model: ModelRole
    stats: q.ModelStats

    def learner_memory(self, query: q.LearnerQuery) -> q.LearnerMemory:
        dims = ParallelDims(tensor_parallel=query.tensor_parallel, expert_parallel=query.expert_parallel)
        is_trained = self.model.role != "teacher" and self.model.learner_config.trains
        trainable = self.stats.trainable_per_rank(dims) if is_trained else 0
        reference = trainable * self.stats.dtype_bytes if self.model.learner_config.keep_reference else 0
        state = {"optimizer": trainable * self._optimizer_bytes_per_parameter(), "weights": reference}
        offloaded = sum(size for kind, size in state.items() if kind in query.offload)
        resting = {kind: 0 if kind in query.offload else size for kind, size in state.items()}
        resting["weights"] += self.stats.weight_bytes_per_rank(dims)
        optimizer = resting | {"gradients": 4 * trainable, "activations": self._fetched_bytes(query)}
        learn = optimizer | {"activations": self._activation_bytes(query, trainable)}
        return q.LearnerMemory(resting, learn, optimizer, offloaded, offloaded)

    def sampler_memory(self, query: q.SamplerQuery) -> q.SamplerMemory:
        stats, longest = self.stats, query.prompt + query.new_tokens
        limit = max_padded_batch_size(longest, query.max_sequences, query.cache_tokens)
        sequences = min(limit, query.groups * query.group_size)
        activations = 4 * (query.prompt * _SAVED_HIDDEN_STATES * stats.hidden_size + 16 * stats.vocab_size)
        return q.SamplerMemory(2 * sequences * longest * stats.kv_bytes_per_token, sequences * activations)

    def vision_memory(self, query: q.VisionQuery) -> q.VisionMemory:
        """Assume that an image token stands for at most 32 × 32 pixels, and for 16 tokens inside the encoder."""
        hidden_states = query.tokens * self.stats.hidden_size * self.stats.dtype_bytes
        layer = 16 * _SAVED_HIDDEN_STATES * hidden_states // 4
        saved = layer * self.stats.layers if query.backward else 0
        return q.VisionMemory(layer + saved, saved, pixels=12 * 64**2 * query.tokens, embeddings=4 * hidden_states)

    def _optimizer_bytes_per_parameter(self) -> int:
        return self.stats.optimizer_bytes_per_parameter

    def _fetched_bytes(self, query: q.LearnerQuery) -> int:
        """Return the offloaded state that the optimizer step has on the device at one time."""
        return 6 * self.stats.largest_weight_bytes if query.offload else 0

    def _activation_bytes(self, query: q.LearnerQuery, trainable: int) -> int:
        stats, saves_all = self.stats, query.backward and not query.checkpointing
        hidden_states = stats.layers * _SAVED_HIDDEN_STATES if saves_all else stats.layers + 2 * _SAVED_HIDDEN_STATES
        per_token = hidden_states * stats.hidden_size * stats.dtype_bytes + 16 * stats.vocab_size
        return query.micro_batch.attended_tokens * per_token + 2 * min(stats.largest_weight_bytes, 4 * trainable)


class OptimisticFormula(ConservativeFormula):
    """A `MemoryEstimator` that errs on the small side, so that the search skips no layout that would fit."""

    def sampler_memory(self, query: q.SamplerQuery) -> q.SamplerMemory:
        logits = 8 * query.max_sequences * self.stats.vocab_size
        return q.SamplerMemory((query.cache_tokens or 0) * self.stats.kv_bytes_per_token, logits)

    def vision_memory(self, query: q.VisionQuery) -> q.VisionMemory:
        return q.VisionMemory(0, 0, 0, 0)

    def _optimizer_bytes_per_parameter(self) -> int:
        return self.stats.optimizer_bytes_per_parameter - (6 if self.model.optimizer.name == "adamw_8bit" else 0)

    def _fetched_bytes(self, query: q.LearnerQuery) -> int:
        return 0

    def _activation_bytes(self, query: q.LearnerQuery, trainable: int) -> int:
        stats = self.stats
        values = layer_activations(stats, query.tensor_parallel)
        if query.backward and "activations" not in query.offload:
            values += stats.layers * (stats.hidden_size if query.checkpointing else values)
        per_token = values // query.sequence_parallel + stats.hidden_size
        return query.micro_batch.packed_tokens * stats.dtype_bytes * per_token


def layer_activations(stats: q.ModelStats, tensor_parallel: int) -> int:
    """Return roughly how many values one rank computes per token in one layer."""
    matmul_outputs = stats.active_parameters // (stats.layers * stats.hidden_size)
    return _UNSPLIT_HIDDEN_STATES * stats.hidden_size + matmul_outputs // tensor_parallel
