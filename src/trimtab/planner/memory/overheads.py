"""The memory that is not in tensors, by name. The names are keys in plan.json.

The host's figures were measured on Linux with a CPU build of torch. Those of a Hopper GPU were measured on an
H100, and other GPUs have typical values.
"""

from importlib.util import find_spec

from trimtab.core.fast_paths import SELF_CHECK_HIDDEN_SIZE, SELF_CHECK_LAYERS
from trimtab.core.plan import Plan
from trimtab.core.settings import ParallelDims
from trimtab.hardware.machine import Device
from trimtab.job.device_budget import DeviceBudget
from trimtab.job.job import Job
from trimtab.planner.trace.queries import ModelStats, TensorBytes
from trimtab.recipe.schema import Recipe
from trimtab.rollout.limits import EpisodeLimits

SLACK = "allocator slack"
GPU_CONTEXT = "GPU context and kernels"
GRAPHS = "CUDA graphs"
COLLECTIVES = "communication buffers"

_MIB = 2**20
VLLM_HOST_BYTES = 1500 * _MIB
BUCKET_BYTES = 32 * _MIB
"""Weights and gradients are sent between ranks in buckets of this size."""
_LIBRARIES = 385 * _MIB
_BITSANDBYTES, _TRITON = 45 * _MIB, 70 * _MIB
_TOKENIZER_BYTES_PER_TOKEN = 900
_REWARD_WORKER, _MATH_REWARD_WORKER = 22 * _MIB, 60 * _MIB
_TOOL_WORKER, _MCP_SERVER = 30 * _MIB, 80 * _MIB
_AGENT_LAUNCHER = 100 * _MIB
_AGENT = {"function": 25 * _MIB, "command": 80 * _MIB}
_RAY_CLIENT, _RAY_WORKER, _RAY_PROCESSES = 60 * _MIB, 70 * _MIB, 530 * _MIB
_FSDP = 40 * _MIB
_ONEDNN_CACHE = 48 * _MIB
_GPU_CONTEXT, _HOPPER_CONTEXT = 600 * _MIB, 850 * _MIB
_HOPPER_WORKSPACES = 160 * _MIB
"""On Hopper and on Blackwell's data-center GPUs, cuBLAS takes 32 MiB for each thread and stream that calls it."""
_CUDA_GRAPHS, _VLLM_CUDA_GRAPHS = 64 * _MIB, 512 * _MIB
_PROCESS_GROUP = 400 * _MIB
_READ_BUFFER = 16 * _MIB
"""This holds one chunk of a weight, in the file's dtype and in the run's."""
_QUANTIZER_BYTES_PER_ELEMENT = 15
"""Without CUDA, bitsandbytes quantizes with torch's operators, through float32 and int32 copies of the weight."""


def of_phase(
    phase: str, usage: TensorBytes, budget: DeviceBudget, stats: ModelStats, *, graphs: bool = True
) -> dict[str, int]:
    """Return the overheads that one process has on its device in a phase."""
    overheads = {}
    temporary = usage.get("activations", 0) + usage.get("gradients", 0)
    if phase == "load":
        overheads["weights being converted"] = staging_bytes(stats, budget)
    if budget.device is None:
        if phase == "load":
            overheads["self-check"] = max(0, _self_check_bytes(stats) - usage["weights"])
        else:
            overheads["compute kernels"] = 14 * _MIB + min(stats.weight_bytes // 10, (36 + 8 * budget.threads) * _MIB)
            if stats.dtype_bytes == 2 and "avx512f" in budget.host.instructions:
                overheads["compute kernels"] += _ONEDNN_CACHE
        # This is an allowance, not a forecast: the run returns freed memory to the system before it exceeds it.
        overheads[SLACK] = 12 * _MIB + min(sum(usage.values()) // 16, 36 * _MIB) + min(temporary // 12, 512 * _MIB)
    else:
        overheads[GPU_CONTEXT] = _context_bytes(budget.device)
        if _is_hopper_class(budget.device):
            overheads["cuBLAS workspaces"] = _HOPPER_WORKSPACES
        overheads[SLACK] = 128 * _MIB + temporary // 10
        if graphs and budget.kind == "cuda" and stats.capabilities.cuda_graphs and usage.get("cache"):
            overheads[GRAPHS] = _CUDA_GRAPHS + usage["activations"] // 2
    return overheads


def of_lasting_graphs(budget: DeviceBudget, stats: ModelStats, batch_size: int) -> dict[str, int]:
    """Return what the built-in sampler's graphs hold while it sleeps, which is mostly a decode step's logits."""
    if budget.kind != "cuda" or not stats.capabilities.cuda_graphs or stats.state_bytes_per_sequence:
        return {}
    return {GRAPHS: _CUDA_GRAPHS + 2 * batch_size * stats.vocab_size * stats.dtype_bytes}


def of_driver(job: Job, stats: ModelStats, *, on_ray: bool) -> dict[str, int]:
    """Return the host memory of the run's main process, and of the processes that live as long as it does."""
    overheads = _of_interpreter(job.recipe, stats)
    rewards = sum(
        (_MATH_REWARD_WORKER if reward.use == "math" else _REWARD_WORKER) * (reward.concurrency or 1)
        for reward in job.recipe.all_rewards
        if reward.isolate and reward.use not in ("judge", "overlong")
    )
    # This may be a notebook's variables, or a reward's own model. It is rounded up so that noise changes no plan.
    excess = job.budget.resident_bytes - sum(overheads.values()) - rewards
    if on_ray:
        overheads = {"driver": sum(overheads.values()) + _RAY_CLIENT, "Ray's own processes": _RAY_PROCESSES}
    return overheads | {"reward workers": rewards, "already in use": max(0, -(-excess // (32 * _MIB)) * 32 * _MIB)}


def of_ray_worker(recipe: Recipe, stats: ModelStats, dims: ParallelDims) -> dict[str, int]:
    return _of_interpreter(recipe, stats) | {"Ray and collectives": _RAY_WORKER + (_FSDP if dims.is_sharded else 0)}


def of_tools(limits: EpisodeLimits, episodes: int, *, are_running: bool) -> dict[str, int]:
    """Return the host memory of the episodes' tools. An MCP server ends with its episode, but a worker stays."""
    count = limits.max_concurrent(episodes)
    return {
        "MCP servers": count * limits.servers * _MCP_SERVER if are_running else 0,
        "tool workers": count * _TOOL_WORKER if limits.has_tool_workers else 0,
        "agents": _AGENT_LAUNCHER + (count * _AGENT[limits.agent] if are_running else 0) if limits.agent else 0,
    }


def of_collectives(budget: DeviceBudget, dims: ParallelDims) -> dict[str, int]:
    """Return the device buffers that NCCL, or its like, allocates for each process group."""
    groups = (dims.workers > 1) + (dims.sampler_devices > 0)
    if dims.model_parallel_size < dims.workers:
        groups += (dims.sequence_parallel > 1) + 2 * (dims.tensor_parallel > 1)
    if 1 < dims.expert_parallel < dims.workers:
        groups += 2
    return {COLLECTIVES: groups * _PROCESS_GROUP if budget.device else 0}


def of_vllm(budget: DeviceBudget, dims: ParallelDims, *, transfers: bool) -> dict[str, int]:
    """Return what vLLM's process takes from the device's memory beside its tensors, even while it sleeps."""
    size = VLLM_HOST_BYTES if budget.shares_host_memory else 0
    if budget.device:
        size += _context_bytes(budget.device) + _VLLM_CUDA_GRAPHS + (_PROCESS_GROUP if dims.sampler_parallel > 1 else 0)
        if transfers and dims.sampler_parallel > 1:  # The worker that sends the weights has a context on every GPU.
            size += _context_bytes(budget.device)
    return {"vLLM's process": size}


def staging_bytes(stats: ModelStats, budget: DeviceBudget) -> int:
    """Return the most that loading holds on the device beside the weights. It converts one weight at a time."""
    # On CUDA one kernel quantizes. The second copy is for a weight that is transposed first, as GPT-2's are.
    working_bytes = stats.dtype_bytes if budget.kind == "cuda" else _QUANTIZER_BYTES_PER_ELEMENT
    quantizing = stats.largest_quantized * (stats.dtype_bytes + working_bytes)
    return max(quantizing, stats.staging_bytes) + (_READ_BUFFER if budget.shares_host_memory else 0)


def memory_ceiling(plan: Plan, role: str = "learner") -> int:
    """Return the resident memory at which a CPU process returns freed memory, so as to stay under its prediction."""
    own = plan.process_bytes[role]
    slack = max(phase["overheads"][SLACK] for phase in plan.phases.values()) * own // plan.peak_bytes
    return min(own, plan.capacity_bytes) - min(40 * _MIB, slack // 2)


def _context_bytes(device: Device) -> int:
    if device.backend == "mps":
        return 0
    return _HOPPER_CONTEXT if _is_hopper_class(device) else _GPU_CONTEXT


def _is_hopper_class(device: Device) -> bool:
    return device.backend == "cuda" and (device.compute_capability or "").startswith(("9.", "10."))


def _of_interpreter(recipe: Recipe, stats: ModelStats) -> dict[str, int]:
    # Wherever they are installed, peft imports bitsandbytes for any adapter, and torch imports Triton even on a CPU.
    may_import = recipe.tuning.method != "full" or recipe.optimizer.name == "adamw_8bit"
    bitsandbytes = _BITSANDBYTES if may_import and find_spec("bitsandbytes") else 0
    return {
        "Python and libraries": _LIBRARIES + bitsandbytes + (_TRITON if find_spec("triton") else 0),
        "tokenizer": stats.vocab_size * _TOKENIZER_BYTES_PER_TOKEN,
    }


def _self_check_bytes(stats: ModelStats) -> int:
    """Return the size of the self-check's small models and their gradients, which are freed before weights load."""
    parameters = min(stats.layers, SELF_CHECK_LAYERS) * 5 * min(stats.hidden_size, SELF_CHECK_HIDDEN_SIZE) ** 2
    is_fully_tuned = 2 * stats.trainable > stats.parameters
    return parameters * (48 if is_fully_tuned else 24)
