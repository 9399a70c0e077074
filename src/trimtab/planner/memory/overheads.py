"""The memory that tensors do not show, as named lines.

The host's figures were measured on Linux with a CPU build of torch. The GPU's are common values, never measured here.
"""

from importlib.util import find_spec

from trimtab.core.plan import Plan
from trimtab.core.settings import ParallelDims
from trimtab.job.device_budget import DeviceBudget
from trimtab.job.job import Job
from trimtab.planner.trace.queries import ModelStats, Usage
from trimtab.recipe.schema import Recipe
from trimtab.rollout.limits import EpisodeLimits

MIB = 2**20
SLACK = "allocator slack"
GPU_CONTEXT = "GPU context and kernels"
COLLECTIVES = "communication buffers"
VLLM = "vLLM's process"
VLLM_PROCESS = 1500 * MIB
BUCKET = 32 * MIB
"""Weights and gradients travel in these."""

_LIBRARIES = 385 * MIB
_BITSANDBYTES = 45 * MIB
"""peft imports it for any adapter, wherever it is installed."""
_TOKENIZER_BYTES_A_WORD = 900
_WORKER = {"math": 60 * MIB, None: 22 * MIB}
_GPU_CONTEXT = 600 * MIB
_GRAPHS = 64 * MIB
_VLLM_GRAPHS = 512 * MIB
_A_GROUP = 400 * MIB
_RAY_CLIENT = 60 * MIB
_RAY_WORKER = 70 * MIB
_FSDP = 40 * MIB
_RAY_PROCESSES = 530 * MIB
_SERVER = 80 * MIB
_TOOL_WORKER = 30 * MIB
_READ_BUFFER = 16 * MIB
"""A chunk of a weight in the file's dtype and in the run's."""
_QUANTIZER_BYTES_PER_ELEMENT = 15
"""Without CUDA, bitsandbytes quantizes with torch's operators, through float32 and int32 copies of the weight."""


def of_driver(job: Job, facts: ModelStats, *, on_ray: bool) -> dict[str, int]:
    """The run's first process, and those that live as long as it does."""
    recipe, lines = job.recipe, _interpreter(job.recipe, facts)
    workers = (r for r in recipe.reward if r.isolate and r.use not in ("judge", "overlong"))
    rewards = sum(_WORKER["math" if r.use == "math" else None] * (r.concurrency or 1) for r in workers)
    # A notebook's variables, say, or a reward's own model. Rounded, so that noise does not change the plan.
    excess = job.budget.resident_bytes - sum(lines.values()) - rewards
    if on_ray:
        lines = {"driver": sum(lines.values()) + _RAY_CLIENT, "Ray's own processes": _RAY_PROCESSES}
    return lines | {"reward workers": rewards, "already in use": max(0, -(-excess // (32 * MIB)) * 32 * MIB)}


def of_ray_worker(recipe: Recipe, facts: ModelStats, layout: ParallelDims) -> dict[str, int]:
    return _interpreter(recipe, facts) | {"Ray and collectives": _RAY_WORKER + _FSDP * layout.is_sharded}


def of_episodes(acting: EpisodeLimits, episodes: int, *, under_way: bool) -> dict[str, int]:
    """A server ends with its episode. A worker waits for the next."""
    count = acting.max_concurrent(episodes)
    return {
        "MCP servers": count * acting.servers * _SERVER * under_way,
        "tool workers": count * acting.has_tool_workers * _TOOL_WORKER,
    }


def of_collectives(target: DeviceBudget, layout: ParallelDims) -> dict[str, int]:
    """The vendor's library takes buffers on the device for each group of workers that talks."""
    groups = (layout.workers > 1) + (layout.sampler_devices > 0)
    groups += (layout.model_parallel_size < layout.workers) * (
        (layout.sequence_parallel > 1) + 2 * (layout.tensor_parallel > 1)
    )
    return {COLLECTIVES: groups * _A_GROUP * (target.device is not None)}


def of_vllm(target: DeviceBudget, layout: ParallelDims) -> dict[str, int]:
    """Beside its tensors, asleep or awake."""
    on_device = _GPU_CONTEXT + _VLLM_GRAPHS + _A_GROUP * (layout.sampler_parallel > 1)
    return {VLLM: on_device * (target.device is not None) + VLLM_PROCESS * target.shares_host_memory}


def _interpreter(recipe: Recipe, facts: ModelStats) -> dict[str, int]:
    may_quantize = recipe.tuning.method != "full" or recipe.optimizer.name == "adamw_8bit"
    return {
        "Python and libraries": _LIBRARIES + _BITSANDBYTES * bool(may_quantize and find_spec("bitsandbytes")),
        "tokenizer": facts.vocabulary * _TOKENIZER_BYTES_A_WORD,
    }


def memory_ceiling(plan: Plan, role: str = "learner") -> int:
    """The resident memory at which a process on a CPU gives freed memory back, so as to stay under its prediction."""
    own = plan.process_bytes[role]
    slack = max(phase["overheads"][SLACK] for phase in plan.phases.values()) * own // plan.peak_bytes
    return min(own, plan.capacity_bytes) - min(40 * MIB, slack // 2)


def staging_bytes(facts: ModelStats, target: DeviceBudget) -> int:
    """The most that loading holds on the device beside the weights. It reads and converts one weight at a time."""
    # On CUDA one kernel quantizes. The second copy is for a weight that is transposed first, as GPT-2's are.
    working_bytes = facts.item if target.kind == "cuda" else _QUANTIZER_BYTES_PER_ELEMENT
    quantizing = facts.largest_quantized * (facts.item + working_bytes)
    return max(quantizing, facts.staging_bytes) + _READ_BUFFER * target.shares_host_memory


def _self_check_bytes(facts: ModelStats) -> int:
    """The copies of the self-check's small model, and their gradients. They are freed before the weights load."""
    width = min(facts.width, 512)
    parameters = min(facts.layers, 6) * 5 * width**2
    is_fully_tuned = 2 * facts.trainable > facts.parameters
    return parameters * (48 if is_fully_tuned else 24)


def of_phase(
    phase: str, usage: Usage, target: DeviceBudget, facts: ModelStats, *, graphs: bool = True
) -> dict[str, int]:
    """Of one process, on its device."""
    lines = {}
    moving = usage.get("activations", 0) + usage.get("gradients", 0)
    if phase == "load":
        lines["weights being converted"] = staging_bytes(facts, target)
    if phase == "load" and target.device is None:
        lines["self-check"] = max(0, _self_check_bytes(facts) - usage["weights"])
    if target.device is None:
        buffers = min(facts.weight_bytes // 10, (36 + 8 * target.threads) * MIB)
        lines["compute kernels"] = 0 if phase == "load" else 14 * MIB + buffers
        # An allowance more than a forecast: the run gives freed memory back whenever it would go over.
        lines[SLACK] = 12 * MIB + min(sum(usage.values()) // 16, 36 * MIB) + min(moving // 12, 512 * MIB)
    else:
        lines[GPU_CONTEXT] = 0 if target.kind == "mps" else _GPU_CONTEXT
        lines[SLACK] = 128 * MIB + moving // 10
        if graphs and target.kind == "cuda" and facts.capabilities.kv_cache and usage.get("cache"):
            lines["CUDA graphs"] = _GRAPHS + usage["activations"] // 2
    return lines
