"""Estimates times from a device's FLOPS and memory bandwidth. Nothing is timed, so a plan is repeatable."""

import math

from trimtab.core.settings import LearnerSettings, ParallelDims
from trimtab.hardware.catalog import peak_speed
from trimtab.job.device_budget import DeviceBudget
from trimtab.planner.memory.overheads import BUCKET_BYTES
from trimtab.planner.trace.queries import ModelStats
from trimtab.planner.workload import SamplingCall, Workload
from trimtab.recipe.schema import TuningConfig
from trimtab.sampler.vllm.checks import TRANSFER_BUCKET_BYTES

_UNLISTED_BANDWIDTH, _UNLISTED_FLOPS_PER_BYTE = 500e9, 100
"""These are assumed for a GPU that the catalog lacks."""
_LINKS = {"NVLink": (200e9, 50e9), "PCIe": (12e9, 3e9), "CPU": (1e9, 0.3e9)}
"""Bytes per second between ranks, within a node and between nodes. No tool reports them, so they are assumed."""
_NVLINK_MIN_BANDWIDTH = 2e12
_HOST_BANDWIDTH = 10e9
"""The memory bandwidth of each worker that updates its shards on the host."""
_RAY_SECONDS_PER_STEP = 0.3
_FILE_BANDWIDTH = 1e9
_VLLM_BUCKET_SECONDS = 5e-3
"""The assumed time that a bucket takes in Python, on both sides of vLLM's weight transfer."""
_SAMPLING_COPY_FACTOR = 0.72
_STALL_SHARE = 0.08
"""The time that a pass loses by stopping for each transfer, beyond that of the transfer itself."""
_CPU_LAYER_SECONDS = 1.3e-3
_LAUNCH_LAYER_SECONDS, _GRAPH_LAYER_SECONDS = 2.4e-3, 0.11e-3
"""The least time that a layer takes on a GPU, when Python launches its kernels and in a CUDA graph."""
_UNHIDDEN_SHARE = 0.25
"""Python runs ahead of a GPU, but waits for it at each micro-batch. This much of the shorter time is not hidden."""
_FOUR_BIT_WEIGHTS_PER_SECOND = 0.8e12
"""A decode step dequantizes no faster than this, which limits a GPU with fast memory."""
_EXPERT_WAIT_SHARE = 0.25
"""Under expert parallelism, every rank waits for the one whose experts got the most tokens: this much longer."""


class Roofline:
    """A model of the speed that a run reaches on one kind of device, which is well below the device's peak."""

    def __init__(self, budget: DeviceBudget, tuning: TuningConfig, dims: ParallelDims) -> None:
        self._dims, self._per_node = dims, budget.per_node
        self._is_gpu = budget.device is not None
        self._trains_adapter = tuning.method != "full"
        self._dequantizes = tuning.method == "qlora"
        self._fuses_decoding = budget.kind == "cuda"
        self._offload_bandwidth = 1e9 if budget.shares_host_memory else 8e9
        if budget.device is None:
            threads = min(budget.threads, (budget.host.threads or 4) / budget.per_node)
            instructions = set(budget.host.instructions)
            self._flops = threads**0.9 * (80e9 if "avx512f" in instructions else 50e9)
            if tuning.dtype != "float32":
                is_native = tuning.dtype == "bfloat16" and instructions & {"avx512_bf16", "amx_bf16"}
                self._flops *= 2 if is_native else 1 / 16
            self._bandwidth = min(7e9 * threads, 50e9 / budget.per_node)
            self._links = _LINKS["CPU"]
        else:
            speed = peak_speed(budget.device)
            bandwidth = speed.bytes_per_second if speed else _UNLISTED_BANDWIDTH
            flops = (speed and speed.flops) or bandwidth * _UNLISTED_FLOPS_PER_BYTE
            if tuning.dtype == "float32" and budget.kind != "mps":
                flops /= 8
            self._flops, self._bandwidth = 0.4 * flops, 0.7 * bandwidth
            has_nvlink = "SXM" in budget.name or (bandwidth >= _NVLINK_MIN_BANDWIDTH and "PCIe" not in budget.name)
            self._links = _LINKS["NVLink" if has_nvlink else "PCIe"]

    def learning_seconds(
        self, work: Workload, stats: ModelStats, settings: LearnerSettings, scoring_passes: float, *, trains: bool
    ) -> float:
        """Return one model's time per step on a data-parallel rank, with `scoring_passes` that need no gradient."""
        dims, prompt, completion = self._dims, work.typical_prompt, work.typical_completion
        micro_batches, tokens = _split_update(work, settings.micro_batch_tokens, packed=stats.capabilities.prefix_tree)
        weights, trained = stats.weight_bytes_per_rank(dims), stats.trainable_per_rank(dims)

        # Work is counted in forward passes. The gradients of activations cost one, and those of all weights another.
        trains_all = trains and stats.trainable > stats.parameters / 2
        passes = 2 * trains + trains_all + scoring_passes
        layer_passes = passes + (trains and settings.checkpointing)
        head = stats.vocab_size * stats.hidden_size
        attention = stats.layers * stats.hidden_size * (2 * prompt + completion)
        flops = layer_passes * (2 * tokens * (stats.active_parameters - head + attention))
        flops += (passes + trains_all) * (2 * work.groups * work.group_size * completion * head)
        ep_size = dims.expert_parallel if stats.routed.layers else 1
        if ep_size > 1:
            flops += (
                _EXPERT_WAIT_SHARE * layer_passes * 2 * tokens * stats.expert_parameters * stats.active_expert_share
            )
        weight_traffic = self._weight_traffic(stats, tokens / micro_batches, ep_size=ep_size)
        traffic = layer_passes * weight_traffic / dims.tensor_parallel
        traffic += 12 * trained if trains else 0
        layer_calls = layer_passes * stats.layers * (1 + 0.5 * dims.is_sharded + 0.25 * (ep_size > 1))
        micro_batch = self._compute_seconds(flops / micro_batches / dims.model_parallel_size, traffic, layer_calls)
        micro_batch += layer_passes * self._model_parallel_seconds(tokens / micro_batches, stats)
        micro_batch += (layer_passes - trains_all) * self._expert_parallel_seconds(tokens / micro_batches, stats)

        shards_on_host = dims.is_sharded and "weights" in settings.offload and self._is_gpu
        if dims.is_sharded:  # FSDP2 all-gathers the weights for each pass, and on a GPU that overlaps with compute.
            gathers = 2 * trains + scoring_passes
            gradient_bytes = 4 if trains else 0
            gathered = (gathers * stats.weight_bytes + gradient_bytes * stats.trainable) / dims.tensor_parallel
            routed = gathers * stats.routed.bytes + gradient_bytes * stats.routed.trainable if ep_size > 1 else 0
            fsdp = self._collective_seconds(gathered - routed, gathers * stats.layers, ranks=dims.workers)
            fsdp += self._expert_replica_seconds(routed / ep_size, gathers * stats.routed.layers)
            if shards_on_host:
                fsdp += (gathers * weights + gradient_bytes * trained) / self._offload_bandwidth
            micro_batch = max(micro_batch, fsdp) + min(micro_batch, fsdp) * (_STALL_SHARE if self._is_gpu else 1)
        seconds = micro_batches * micro_batch
        if not trains:
            return seconds + (weights / self._offload_bandwidth if "weights" in settings.offload else 0)

        hidden_states = tokens * stats.layers * stats.hidden_size * stats.dtype_bytes
        transfers = {
            "activations": 2 * hidden_states * (1 if settings.checkpointing else 25) / dims.sequence_parallel,
            "optimizer": 0 if shards_on_host else 20 * trained,
            "weights": stats.dtype_bytes * trained,
        }
        if "activations" in settings.offload:
            seconds *= 1 + _STALL_SHARE
        if not dims.is_sharded:  # The gradients are all-reduced.
            replicas = dims.workers // dims.tensor_parallel
            own_experts = stats.routed.trainable // ep_size if ep_size > 1 else 0
            seconds += self._collective_seconds(8 * (trained - own_experts), 2, ranks=replicas, span=dims.workers)
            seconds += self._expert_replica_seconds(8 * own_experts, 2)
        offloading = sum(transfers[part] for part in settings.offload) / self._offload_bandwidth
        optimizer_step = 40 * trained / (_HOST_BANDWIDTH if shards_on_host else self._bandwidth)
        return work.updates_per_step * (seconds + offloading + optimizer_step)

    def sampling_seconds(
        self, call: SamplingCall, batch_size: int, stats: ModelStats, *, graphs: bool, sampling_copy: bool
    ) -> float:
        """Return the time of a call in which every completion reaches its limit, `batch_size` of them at a time."""
        devices, has_kv_cache = self._dims.sampler_parallel, stats.capabilities.kv_cache
        own_prompt = call.typical_prompt / (min(batch_size, call.group_size) if has_kv_cache else 1)
        prefilled = own_prompt + call.new_tokens - call.sampled_tokens
        prefill = 2 * stats.active_parameters * prefilled * call.sequences / self._flops / devices
        has_graphs = graphs and has_kv_cache

        def decode(size: int) -> float:
            is_fused = self._fuses_decoding and has_kv_cache
            weights = self._weight_traffic(stats, size, fused=is_fused)
            if sampling_copy:
                weights = stats.sampling_copy_bytes + _expert_traffic(stats, size)
            cache = size * stats.kv_bytes_per_token * (own_prompt + call.new_tokens / 2) * (1 if has_kv_cache else 3)
            cache += 5 * size * stats.state_bytes_per_sequence  # A step reads a state three times, and writes it twice.
            traffic = (weights + cache) / devices + (8 if is_fused else 40) * size * stats.vocab_size
            flops = 2 * stats.active_parameters * size / devices
            compute = self._compute_seconds(flops, traffic, stats.layers, graphs=has_graphs)
            if is_fused and self._dequantizes:
                unused_experts = stats.expert_parameters * (1 - stats.active_expert_share) ** size
                compute = max(compute, (stats.linear_parameters - unused_experts) / _FOUR_BIT_WEIGHTS_PER_SECOND)
            all_reduced = 4 * size * stats.layers * stats.hidden_size * stats.dtype_bytes
            all_reduce = self._collective_seconds(all_reduced, stats.layers / 2, ranks=devices)
            return call.sampled_tokens * (compute + all_reduce)

        batches, rest = divmod(call.sequences, batch_size)
        seconds = prefill + batches * decode(batch_size) + (decode(rest) if rest else 0)
        if sampling_copy:  # It decodes faster, but must be packed again for each step.
            return seconds * _SAMPLING_COPY_FACTOR + 8 * stats.sampling_copy_bytes / self._bandwidth
        return seconds

    def coordination_seconds(self, stats: ModelStats, *, syncs_weights: bool) -> float:
        """Return the time per step for Ray's calls, the weight sync, and waking a sampler that shares a GPU."""
        dims = self._dims
        seconds = _RAY_SECONDS_PER_STEP if dims.devices > 1 else 0.0
        if syncs_weights:
            seconds += self._collective_seconds(2 * stats.dtype_bytes * stats.trainable, 1, ranks=dims.devices)
            if self._is_gpu and not dims.sampler_devices:
                seconds += stats.frozen_bytes / dims.sampler_parallel / self._offload_bandwidth
        return seconds

    def vllm_sync_seconds(self, stats: ModelStats) -> float:
        """Return the time per step to pass the weights from a worker to its vLLM engine, and to put it to sleep."""
        size, ranks = stats.dtype_bytes * stats.trainable, self._dims.sampler_parallel
        if self._trains_adapter:  # It goes to the host, into a file, and from there to each rank.
            seconds = 2 * size * (1 / self._offload_bandwidth + 1 / _FILE_BANDWIDTH)
            if self._is_gpu and not self._dims.sampler_devices:  # vLLM copies its weights to the host at every sleep.
                seconds += stats.frozen_bytes / ranks / self._offload_bandwidth
        else:  # Three copies on the device: into the shared buffer, out of it, and into the model.
            seconds = 2 * size * (2 + 1 / ranks) / self._bandwidth
            if self._is_gpu:  # The buffer is copied to each of the engine's other GPUs.
                seconds += size * (ranks - 1) / self._links[0]
            # Under Ray, each of the learners' smaller buckets is passed on as it arrives.
            bucket = TRANSFER_BUCKET_BYTES if self._dims.devices == 1 else BUCKET_BYTES
            seconds += _VLLM_BUCKET_SECONDS * size / bucket
        return seconds

    def _compute_seconds(self, flops: float, traffic: float, layer_calls: float, *, graphs: bool = False) -> float:
        kernels = flops / self._flops + traffic / self._bandwidth
        if not self._is_gpu:
            return kernels + layer_calls * _CPU_LAYER_SECONDS
        if graphs:
            return max(kernels, layer_calls * _GRAPH_LAYER_SECONDS)
        launches = layer_calls * _LAUNCH_LAYER_SECONDS
        return max(kernels, launches) + _UNHIDDEN_SHARE * min(kernels, launches)

    def _collective_seconds(self, size: float, calls: float, *, ranks: int, span: int | None = None) -> float:
        """Return the time to send `size` bytes around a ring of `ranks`, which lie within `span` consecutive ranks."""
        within_node, between_nodes = self._links
        bandwidth = between_nodes if (span or ranks) > self._per_node else within_node
        latency = 20e-6 if self._is_gpu else 500e-6
        return size * (1 - 1 / ranks) / bandwidth + calls * latency * math.log2(ranks)

    def _model_parallel_seconds(self, tokens: float, stats: ModelStats) -> float:
        """Return one pass's time in collectives. Per layer, Ulysses has two all-to-alls, and TP two all-reduces."""
        dims, calls = self._dims, 2 * stats.layers
        states = stats.layers * tokens * stats.hidden_size * stats.dtype_bytes / dims.sequence_parallel
        all_to_all = self._collective_seconds(
            3 * states / dims.tensor_parallel, calls, ranks=dims.sequence_parallel, span=dims.model_parallel_size
        )
        return all_to_all + self._collective_seconds(4 * states, calls, ranks=dims.tensor_parallel)

    def _expert_parallel_seconds(self, tokens: float, stats: ModelStats) -> float:
        """Return one pass's time in all-to-alls. Per layer, they exchange the counts, the rows and the results."""
        size = tokens / self._dims.sequence_parallel * stats.exchanged_bytes_per_token
        return self._collective_seconds(size, 3 * stats.routed.layers, ranks=self._dims.expert_parallel)

    def _expert_replica_seconds(self, size: float, calls: float) -> float:
        """Return the time to send `size` bytes around the ranks that have the same experts."""
        workers, ep_size = self._dims.workers, self._dims.expert_parallel
        return self._collective_seconds(size, calls, ranks=workers // ep_size, span=workers) if size else 0.0

    def _weight_traffic(self, stats: ModelStats, tokens: float, *, fused: bool = False, ep_size: int = 1) -> float:
        """Return the bytes moved to read the weights once. Unless `fused`, a 4-bit weight is first dequantized."""
        others = stats.weight_bytes - stats.expert_bytes
        if self._dequantizes and not fused:
            others += 2 * stats.dtype_bytes * (stats.linear_parameters - stats.expert_parameters)
        return others + _expert_traffic(stats, tokens * ep_size, fused=fused) / ep_size


def _expert_traffic(stats: ModelStats, tokens: float, *, fused: bool = False) -> float:
    """Return the bytes moved to read the routed experts that get at least one of these tokens, if routing is even."""
    traffic = stats.expert_bytes if fused else stats.expert_traffic_bytes
    return traffic * (1 - (1 - stats.active_expert_share) ** tokens)


def _split_update(work: Workload, max_tokens: int, *, packed: bool) -> tuple[int, int]:
    """Return the number of micro-batches in a typical update, and their total tokens."""
    prompt, completion, shared = work.typical_prompt, work.typical_completion, work.shared_prefix
    max_tokens = max(max_tokens, prompt + completion)
    if not packed:
        samples = work.groups * work.group_size
        return math.ceil(samples / (max_tokens // (prompt + completion))), samples * (prompt + completion)
    group_tokens = prompt - shared + work.group_size * completion
    if groups_per_batch := (max_tokens - shared) // group_tokens:
        batches = math.ceil(work.groups / groups_per_batch)
        return batches, batches * shared + work.groups * group_tokens
    batches_per_group = math.ceil(work.group_size / ((max_tokens - prompt) // completion))
    return work.groups * batches_per_group, work.groups * (batches_per_group * prompt + work.group_size * completion)
