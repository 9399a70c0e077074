"""Chooses the sampler's batch size and KV cache from the memory that is left beside the weights."""

from trimtab.core.errors import DoesNotFitError, InputError
from trimtab.core.settings import SamplerSettings
from trimtab.core.text import format_bytes
from trimtab.job.device_budget import DeviceBudget
from trimtab.models.policy import Policy
from trimtab.recipe.resources import ResourcesConfig

_GPU_CONTEXT_BYTES = 2**30
_CPU_BATCH, _GPU_BATCH = 64, 256
"""Larger batches add little throughput."""
_CPU_PREFILL_TOKENS, _GPU_PREFILL_TOKENS = 2048, 8192
_HOST_SHARE, _GPU_SHARE = 0.6, 0.85
"""The part of the spare memory that the sampler may take. Host memory is shared with every other program."""
_LAYER_ACTIVATIONS = 32
"""The temporary values that a layer holds for a token, in multiples of the hidden size. Llama holds about 20."""
_LOGIT_BYTES = 32
"""The bytes that sampling takes per logit, at its peak, when top-p sorts them."""
_MIN_CACHE_TOKENS = 256


def spare_bytes(budget: DeviceBudget, weight_bytes: int, name: str) -> int:
    """Return the device's memory beside the weights, or raise `DoesNotFitError` if there is none."""
    in_use = budget.resident_bytes if budget.shares_host_memory else _GPU_CONTEXT_BYTES
    if (spare := budget.capacity - in_use - weight_bytes) <= 0:
        raise DoesNotFitError(
            f"{name} needs more than {format_bytes(in_use + weight_bytes)}, and {budget.capacity_source} is "
            f"{format_bytes(budget.capacity)} ({budget.name}).",
            remedy="Free some memory (see trimtab doctor), or halve float32 weights with tuning.dtype=bfloat16.",
        )
    return spare


def sampler_settings(policy: Policy, budget: DeviceBudget, pinned: ResourcesConfig, name: str) -> SamplerSettings:
    """Return the largest settings that fit, apart from those that are `pinned`. The cache is allocated as needed."""
    config, itemsize = policy.model.config.get_text_config(), policy.model.dtype.itemsize
    weight_bytes = sum(tensor.nbytes for tensor in (*policy.parameters(), *policy.buffers()))
    spare = spare_bytes(budget, weight_bytes, name)
    usable = int(spare * (_HOST_SHARE if budget.shares_host_memory else _GPU_SHARE))

    can_copy = policy.capabilities.kv_cache and policy.can_make_sampling_copy
    if pinned.sampling_copy and not can_copy:
        problem = "it needs float32 on a CPU, and a model on the fast path."
        raise InputError(problem, key="resources.sampling_copy", remedy="Remove it.")
    copy_bytes = _float32_bytes(policy)
    sampling_copy = can_copy and (2 * copy_bytes < usable if pinned.sampling_copy is None else pinned.sampling_copy)
    if sampling_copy:
        usable -= copy_bytes

    # The batch and the prefill get up to a quarter each, and the KV cache gets the rest.
    layout, is_cpu = policy.cache_layout, budget.device is None
    per_sequence = _LOGIT_BYTES * config.vocab_size + 2 * layout.bytes_per_sequence(itemsize)
    per_prefill_token = _LAYER_ACTIVATIONS * config.hidden_size * itemsize
    sequences = pinned.parallel_episodes or _fit(usable // 4 // per_sequence, _CPU_BATCH if is_cpu else _GPU_BATCH)
    most_tokens = _CPU_PREFILL_TOKENS if is_cpu else _GPU_PREFILL_TOKENS
    prefill_tokens = pinned.micro_batch_tokens or _fit(usable // 4 // per_prefill_token, most_tokens)
    per_cached_token = layout.bytes_per_token(itemsize)
    if not policy.capabilities.kv_cache:  # `generate` prefills a whole batch at once, and copies its cache to grow it.
        per_cached_token = 2 * per_cached_token + per_prefill_token
    cache_bytes = usable - sequences * per_sequence - prefill_tokens * per_prefill_token
    return SamplerSettings(
        micro_batch_tokens=prefill_tokens,
        parallel_episodes=sequences,
        cache_tokens=pinned.cache_tokens or max(_MIN_CACHE_TOKENS, cache_bytes // max(1, per_cached_token)),
        sampling_copy=sampling_copy,
    )


def _float32_bytes(policy: Policy) -> int:
    """Return an upper bound on the size of the sampling copy. A byte of 4-bit weights holds two of them."""
    return sum(4 * weight.numel() * (2 if weight.element_size() == 1 else 1) for weight in policy.parameters())


def _fit(count: int, most: int) -> int:
    return max(1, min(count, most))
