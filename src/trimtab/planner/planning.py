"""From a problem to its plan."""

from dataclasses import asdict, dataclass, replace

from trimtab.core.errors import InputError
from trimtab.core.plan import Plan
from trimtab.core.records import Knobs
from trimtab.planner import explanation
from trimtab.planner.prediction import Predictor, peak
from trimtab.planner.problem import Problem
from trimtab.planner.questions import UntraceableError
from trimtab.planner.remedies import remedies
from trimtab.planner.search import Search
from trimtab.recipe.resource_keys import Resources

_LAYOUT = ("workers", "sharding", "sequence_parallel", "tensor_parallel", "sampler_devices")
_NF4_BYTES = 0.516
"""A weight's four bits, and its share of the scales."""


@dataclass(frozen=True)
class Planned:
    plan: Plan
    knobs: Knobs
    trainable: int
    """Weights, those of a critic too."""
    longest: int
    """The most tokens that a sequence of the run can have."""


def make_plan(problem: Problem, knobs: Knobs | None = None, *, suggest: bool = True) -> Planned:
    """Search for the knobs, unless they are given."""
    try:
        return _planned(problem, knobs, None, suggest)
    except UntraceableError as error:
        return _planned(problem, knobs, str(error), suggest)


def _planned(problem: Problem, given: Knobs | None, untraceable: str | None, suggest: bool) -> Planned:
    predictor, target, pinned = Predictor(problem, rough=bool(untraceable)), problem.target, problem.recipe.resources
    if pinned.sampling_copy and not predictor.can_copy:
        raise InputError("resources.sampling_copy: needs float32 and the fast path, on an x86 CPU. Remove it.")
    search = Search(predictor, pinned)
    layout = {name: value for name in _LAYOUT if (value := getattr(pinned, name)) is not None}
    layout.setdefault("workers", (pinned.sequence_parallel or 1) * (pinned.tensor_parallel or 1))
    knobs = predictor.completed(given or replace(search.best(target.capacity), **layout))
    phases, offloaded = predictor.phases(knobs), predictor.learned(knobs).offloaded_bytes
    size = _rounded_up(peak(phases)) if untraceable else peak(phases)
    host_lacks = predictor.host_lacks(knobs)
    fits = size <= target.capacity and not host_lacks
    plan = Plan(
        fits=fits,
        parameters=predictor.facts.parameters,
        peak_bytes=size,
        capacity_bytes=target.capacity,
        phases={
            name: {"peak_bytes": phase.total, **phase.tensors, "overheads": phase.overheads}
            for name, phase in phases.items()
        },
        resources=_as_resources(problem, knobs),
        device_name=target.name,
        dtype=problem.recipe.tuning.dtype,
        rough=bool(untraceable),
        offloaded_bytes=offloaded,
        step_seconds=float(f"{predictor.step_seconds(knobs):.2g}"),
        run_seconds=float(f"{predictor.run_seconds(knobs):.2g}"),
        serving_bytes=_serving_bytes(predictor),
        reasons=explanation.reasons(predictor, pinned, knobs, search.fastest(), fits=fits),
        notes=explanation.notes(problem, predictor, untraceable, host_lacks),
        suggestions=remedies(problem, size, rough=bool(untraceable)) if suggest and not fits else [],
    )
    longest = max([predictor.work.longest, *(draws.prompt + draws.new for draws in predictor.draws().values())])
    return Planned(plan, knobs, predictor.trainable, longest)


def knobs_from(resources: dict[str, object]) -> Knobs | None:
    """Those of a stored plan, if it has them all."""
    try:
        checked = Resources.model_validate(resources)
    except ValueError:
        return None
    if not (checked.device and checked.micro_batch_tokens) or checked.checkpointing is None:
        return None
    return Knobs(
        checked.device,
        checked.micro_batch_tokens,
        checked.checkpointing,
        checked.parallel_episodes or 1,
        checked.cache_tokens,
        bool(checked.sampling_copy),
        checked.offloaded() or (),
        **{name: value for name in _LAYOUT if (value := getattr(checked, name)) is not None},
    )


def _as_resources(problem: Problem, knobs: Knobs) -> dict[str, object]:
    devices = [gpu.index for gpu in problem.target.gpus[: knobs.workers + knobs.sampler_devices]]
    keys = asdict(knobs) | {"offload": list(knobs.offload), "attended_tokens": None}
    keys |= {"devices": devices or None, "memory_limit": problem.recipe.resources.memory_limit}
    keys |= {"ray_address": problem.recipe.resources.ray_address, "sampler_parallel": None}
    unused = problem.recipe.unused()
    return {
        key: keys[key]
        for key in Resources.model_fields
        if keys.get(key) is not None and f"resources.{key}" not in unused
    }


def _serving_bytes(predictor: Predictor) -> dict[str, int]:
    """The weights, and one sequence's cache in 16 bits."""
    facts = predictor.facts
    others = 2 * (facts.parameters - facts.in_linear_layers)
    others += predictor.work.longest * facts.cache_bytes * 2 // predictor.rates.item
    return {"16bit": others + 2 * facts.in_linear_layers, "4bit": others + round(_NF4_BYTES * facts.in_linear_layers)}


def _rounded_up(size: int) -> int:
    """To a figure that does not look exact."""
    unit = 1 << max(28, size.bit_length() - 4)
    return -(-size // unit) * unit
