"""The memory that tensors do not show, as named lines.

The host's figures were measured on Linux with a CPU build of torch. The GPU's are common values, never measured here.
"""

from importlib.util import find_spec

from trimtab.core.plan import Plan
from trimtab.planner.questions import Facts, Usage
from trimtab.planner.target import Target
from trimtab.recipe.schema import Recipe

MIB = 2**20
SLACK = "allocator slack"
CONTEXT = "GPU context and kernels"

_LIBRARIES = 385 * MIB
_BITSANDBYTES = 45 * MIB
"""peft imports it for any adapter, wherever it is installed."""
_TOKENIZER_BYTES_A_WORD = 900
_WORKER = {"math": 60 * MIB, None: 22 * MIB}
_GPU_CONTEXT = 600 * MIB
_GRAPHS = 64 * MIB


def on_the_host(target: Target, facts: Facts, recipe: Recipe) -> dict[str, int]:
    may_quantize = recipe.tuning.method != "full" or recipe.optimizer.name == "adamw_8bit"
    workers = (r for r in recipe.reward if r.isolate and r.use not in ("judge", "overlong"))
    lines = {
        "Python and libraries": _LIBRARIES + _BITSANDBYTES * bool(may_quantize and find_spec("bitsandbytes")),
        "tokenizer": facts.vocabulary * _TOKENIZER_BYTES_A_WORD,
        "reward workers": sum(_WORKER["math" if r.use == "math" else None] * (r.concurrency or 1) for r in workers),
    }
    # A notebook's variables, say, or a reward's own model. Rounded, so that noise does not change the plan.
    excess = target.resident - sum(lines.values())
    return lines | {"already in use": -(-excess // (32 * MIB)) * 32 * MIB if excess > 0 else 0}


def ceiling(plan: Plan) -> int:
    """The resident memory at which a run on a CPU gives freed memory back, so as to stay under its prediction."""
    slack = max(phase["overheads"][SLACK] for phase in plan.phases.values())
    return min(plan.peak_bytes, plan.capacity_bytes) - min(40 * MIB, slack // 2)


def of_phase(phase: str, usage: Usage, target: Target, facts: Facts, host: dict[str, int]) -> dict[str, int]:
    lines = dict(host) if target.shares_host_memory else {}
    moving = usage.get("activations", 0) + usage.get("gradients", 0)
    if phase == "load":
        lines["weights being converted"] = facts.staging_bytes
    if target.device is None:
        buffers = min(facts.weight_bytes // 10, (36 + 8 * (target.host.threads or 1)) * MIB)
        lines["compute kernels"] = 0 if phase == "load" else 14 * MIB + buffers
        # An allowance more than a forecast: the run gives freed memory back whenever it would go over.
        lines[SLACK] = 12 * MIB + min(sum(usage.values()) // 16, 36 * MIB) + min(moving // 12, 512 * MIB)
    else:
        lines[CONTEXT] = 0 if target.kind == "mps" else _GPU_CONTEXT
        lines[SLACK] = 128 * MIB + moving // 10
        if target.kind == "cuda" and facts.fast and usage.get("cache"):
            lines["CUDA graphs"] = _GRAPHS + usage["activations"] // 2
    return {name: size for name, size in lines.items() if size}
