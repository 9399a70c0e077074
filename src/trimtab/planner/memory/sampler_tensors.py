"""The tensors of a sampler on one of its devices. The built-in sampler is traced, and vLLM is calculated."""

from dataclasses import dataclass, replace

from trimtab.core.settings import ParallelDims, SamplerSettings
from trimtab.planner.memory.analytic import layer_activations
from trimtab.planner.memory.learner_tensors import ModelEstimator
from trimtab.planner.trace import queries as q
from trimtab.planner.workload import SamplingCall
from trimtab.recipe.schema import TuningConfig
from trimtab.sampler.cache_shape import initial_capacity, max_padded_batch_size, next_power_of_two
from trimtab.sampler.vllm.checks import TRANSFER_BUCKET_BYTES

_VLLM_LOGIT_COPIES = 3
_VLLM_TRANSFER_COPIES = 3
"""A bucket is held in a checkpoint's format, in the shared buffer, and in vLLM's copy of that."""
_VLLM_SCALE_BYTES_PER_WEIGHT = 3 / 64
"""vLLM keeps the scale of each 4-bit block in float32, where the learner keeps one byte."""


@dataclass(frozen=True)
class SamplerTensors:
    """The weights, KV cache and activations of a sampler in one layout."""

    policy: ModelEstimator
    dims: ParallelDims
    is_vllm: bool
    image_tokens: int
    tuning: TuningConfig

    @property
    def has_own_weights(self) -> bool:
        """Whether the sampler needs a copy of the weights, because it cannot share a learner's."""
        return self.is_vllm or self.dims.sampler_devices > 0 or not self.dims.is_replicated

    @property
    def weight_bytes(self) -> int:
        size = self.policy.stats.weight_bytes + self._vllm_scale_bytes
        return size // self.dims.sampler_parallel if self.has_own_weights else 0

    @property
    def transfer_bytes(self) -> int:
        """The device memory that sending all the weights to vLLM takes. An adapter goes through the host."""
        if not self.is_vllm or self.tuning.method != "full":
            return 0
        stats = self.policy.stats
        return _VLLM_TRANSFER_COPIES * min(stats.weight_bytes, max(TRANSFER_BUCKET_BYTES, stats.largest_weight_bytes))

    @property
    def _is_vllm_in_4_bits(self) -> bool:
        return self.is_vllm and self.tuning.method == "qlora"

    @property
    def _vllm_scale_bytes(self) -> int:
        return int(self.policy.stats.linear_parameters * _VLLM_SCALE_BYTES_PER_WEIGHT) if self._is_vllm_in_4_bits else 0

    @property
    def asleep_bytes(self) -> int:
        """The frozen weights that a sampler moves to host memory while the learner has its device."""
        sleeps = self.has_own_weights and not self.dims.sampler_devices
        return (self.policy.stats.frozen_bytes + self._vllm_scale_bytes) // self.dims.sampler_parallel if sleeps else 0

    def capacity(self, call: SamplingCall, settings: SamplerSettings) -> tuple[int, int]:
        """Return how many sequences of full length run at once, and the tokens in their KV cache."""
        max_sequences, max_tokens = settings.parallel_episodes, settings.cache_tokens
        if self.is_vllm:  # Its paged cache holds a group's prompt once.
            for sequences in range(min(max_sequences, call.sequences), 0, -1):
                tokens = -(-sequences // call.group_size) * call.prompt + sequences * call.new_tokens
                if tokens <= (max_tokens or tokens):
                    break
            return sequences, max(tokens, max_tokens or 0)
        if self.policy.stats.capabilities.kv_cache:
            shape = initial_capacity(call.cache_shape, call.group_size, max_sequences, max_tokens)
            # With several turns, the cache grows with the episodes, up to its limit.
            return shape.sequences, max(shape.tokens, max_tokens or 0) if call.max_turns else shape.tokens
        sequences = min(call.sequences, max_padded_batch_size(call.longest, max_sequences, max_tokens))
        return sequences, sequences * call.longest

    def memory(self, call: SamplingCall, settings: SamplerSettings) -> q.TensorBytes:
        """Return the sampler's tensors at their peak during a call."""
        sequences, cache_tokens = self.capacity(call, settings)
        if self.is_vllm:
            return self._vllm_memory(settings, cache_tokens)
        query = q.SamplerQuery(
            prompt=call.prompt,
            new_tokens=call.new_tokens,
            groups=min(call.groups, sequences),
            group_size=call.group_size,
            sorts_logits=call.sorts_logits,
            max_sequences=sequences,
            cache_tokens=cache_tokens,
            prefill_tokens=settings.micro_batch_tokens,
        )
        memory = self._multi_turn(query, call, settings) if call.max_turns else self.policy.sampler_memory(query)
        encoding = self.policy.vision_memory(q.VisionQuery(self.image_tokens)).peak if self.image_tokens else 0
        weights = self.weight_bytes + (self.policy.stats.sampling_copy_bytes if settings.sampling_copy else 0)
        return {"weights": weights, "cache": memory.cache, "activations": max(memory.activations, encoding)}

    def _multi_turn(self, query: q.SamplerQuery, call: SamplingCall, settings: SamplerSettings) -> q.SamplerMemory:
        """Return the larger of two peaks: prefilling the longest histories again, and decoding all episodes at once."""
        stats, tokens = self.policy.stats, query.cache_tokens or 0
        turn = min(call.turn_tokens, call.new_tokens)
        history = call.longest - turn
        episodes = min(settings.parallel_episodes, call.sequences)
        query = replace(query, prompt=history, new_tokens=turn, groups=episodes, group_size=1)
        if not stats.capabilities.kv_cache:
            return self.policy.sampler_memory(query)
        histories = max(1, min(tokens, query.prefill_tokens) // history)
        prefill = replace(query, new_tokens=1, groups=histories, max_sequences=histories, cache_tokens=None)
        decode = replace(query, prompt=2, new_tokens=max(1, tokens // episodes - 1), max_sequences=episodes)
        activations = max(self.policy.sampler_memory(moment).activations for moment in (prefill, decode))
        # Episodes that begin at different times may each have a prompt of their own.
        states = (episodes + min(episodes, next_power_of_two(call.groups))) * stats.state_bytes_per_sequence
        cache = tokens * stats.kv_bytes_per_token + states
        # The cache grows one layer at a time, and meanwhile that layer is held twice.
        return q.SamplerMemory(cache, activations + cache // stats.layers)

    def _vllm_memory(self, settings: SamplerSettings, cache_tokens: int) -> q.TensorBytes:
        stats, devices = self.policy.stats, self.dims.sampler_parallel
        prefill = settings.micro_batch_tokens * stats.dtype_bytes * layer_activations(stats, devices)
        if self._is_vllm_in_4_bits:  # Prefill dequantizes one matrix at a time.
            prefill += stats.largest_quantized * stats.dtype_bytes
        logits = _VLLM_LOGIT_COPIES * 4 * settings.parallel_episodes * stats.vocab_size
        # With fewer KV heads than devices, each head is replicated.
        cache = cache_tokens * stats.kv_bytes_per_token // min(devices, stats.kv_heads)
        cache += 2 * settings.parallel_episodes * stats.state_bytes_per_sequence // devices
        return {"weights": self.weight_bytes, "cache": cache, "activations": prefill + logits}
