"""From a problem to its plan."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

from trimtab.core.errors import InputError
from trimtab.core.plan import PhaseMemory, Plan
from trimtab.core.settings import FLAT_KEYS, ExecutionSettings
from trimtab.hardware.machine import Device
from trimtab.job.job import Job
from trimtab.planner import candidates, explain, explain_layout
from trimtab.planner.batch_search import BatchSearch
from trimtab.planner.layout_search import Spreading
from trimtab.planner.prediction import Predictor
from trimtab.planner.scaling import least_memory
from trimtab.planner.suggestions import more_gpus, remedies
from trimtab.planner.trace.queries import UntraceableError
from trimtab.recipe.resources import ResourcesConfig

_NF4_BYTES = 0.516
"""A weight's four bits, and its share of the scales."""


@dataclass(frozen=True)
class ExecutionPlan:
    plan: Plan
    settings: ExecutionSettings
    trainable_parameters: int
    """Weights, those of a critic too."""
    longest: int
    """The most tokens that a sequence of the run can have."""
    devices: tuple[Device, ...]
    """The workers', and then the samplers'. Empty on a CPU, or where a cluster gives them out."""
    threads: int
    """Of each worker and sampler."""
    uses_ray: bool

    @property
    def process_bytes(self) -> Mapping[str, int]:
        return self.plan.process_bytes


def make_plan(
    job: Job, settings: ExecutionSettings | None = None, *, suggest: bool = True, scale: bool = False
) -> ExecutionPlan:
    """Search for the settings, unless they are given. With `scale`, a machine of several GPUs gets `Plan.scaling`."""
    job.check_sampler()
    try:
        return _planned(Predictor.of(job), settings, None, suggest=suggest, scale=scale)
    except UntraceableError as error:
        return _planned(Predictor.of(job, rough=True), settings, str(error), suggest=suggest, scale=scale)


def _planned(
    alone: Predictor, given: ExecutionSettings | None, untraceable: str | None, *, suggest: bool, scale: bool
) -> ExecutionPlan:
    job, rough = alone.job, bool(untraceable)
    if job.recipe.resources.sampling_copy and not (alone.can_copy or job.faults):
        raise InputError(
            "resources.sampling_copy: needs float32, the fast path and the built-in sampler, on an x86 CPU. Remove it."
        )
    spreading = Spreading(alone)
    if given is None or candidates.refusal(alone, given.dims):  # A stored plan's devices may be gone.
        given = spreading.best()
    predictor = alone.on(given.dims)
    settings, target, footprint = predictor.completed(given), predictor.target, predictor.footprint
    size = _rounded_up(predictor.peak_bytes(settings)) if rough else predictor.peak_bytes(settings)
    host_lacks, uses_ray = footprint.host_lacks(settings), job.uses_ray(predictor.layout)
    fits = size <= target.capacity and not host_lacks
    devices = () if job.joins_cluster else target.gpus
    suggestions = remedies(job, size, rough=rough) if suggest and not fits else []
    plan = Plan(
        fits=fits,
        parameters=predictor.stats.parameters,
        peak_bytes=size,
        capacity_bytes=target.capacity,
        phases={
            name: cast(PhaseMemory, {"peak_bytes": phase.total, **phase.tensors, "overheads": phase.overheads})
            for name, phase in footprint.phases(settings).items()
        },
        process_bytes=footprint.process_bytes(settings) if uses_ray else {"learner": size},
        resources=_as_resources(job, settings, devices),
        device_name=target.name,
        dtype=job.recipe.tuning.dtype,
        fast_path=predictor.stats.capabilities.custom_attention,
        turned_off=[{"path": fault.path, "reason": fault.reason, "model": fault.model} for fault in job.faults],
        rough=rough,
        offloaded_bytes=predictor.learned(settings).offloaded_bytes,
        step_seconds=float(f"{predictor.step_seconds(settings):.2g}"),
        run_seconds=float(f"{predictor.run_seconds(settings):.2g}"),
        serving_bytes=_serving_bytes(predictor),
        reasons=(explain_layout.reasons(predictor, spreading) if fits else [])
        + explain.reasons(predictor, settings, BatchSearch(predictor).fastest(), fits=fits),
        notes=explain.notes(predictor, untraceable, host_lacks, fits=fits),
        suggestions=suggestions,
        more_gpus=more_gpus(job, suggestions, rough=rough) if suggest and not fits else None,
        scaling=least_memory(alone) if scale and target.device and target.count > 1 else [],
    )
    longest = max([predictor.work.longest, *(draws.prompt + draws.new for draws in predictor.work.draws().values())])
    trainable = alone.models.trainable(alone.layout)
    return ExecutionPlan(plan, settings, trainable, longest, devices, target.threads, uses_ray)


def parse_stored_settings(resources: dict[str, object]) -> ExecutionSettings | None:
    """Those of a stored plan, if it has them all."""
    try:
        checked = ResourcesConfig.model_validate(resources)
    except ValueError:
        return None
    if not (checked.device and checked.micro_batch_tokens) or checked.checkpointing is None:
        return None
    keys: dict[str, Any] = dict(checked) | {"offload": checked.offloaded_parts()}
    return ExecutionSettings.from_flat(**{key: keys[key] for key in FLAT_KEYS if keys.get(key) is not None})


def _as_resources(job: Job, settings: ExecutionSettings, devices: tuple[Device, ...]) -> dict[str, object]:
    keys = dict(job.recipe.resources) | settings.to_flat()
    keys |= {"offload": list(settings.learner.offload), "devices": [gpu.index for gpu in devices] or None}
    unused = job.recipe.unused_keys()
    return {
        key: keys[key]
        for key in ResourcesConfig.model_fields
        if keys.get(key) is not None and f"resources.{key}" not in unused
    }


def _serving_bytes(predictor: Predictor) -> dict[str, int]:
    """The weights, and one sequence's cache in 16 bits."""
    facts = predictor.stats
    others = 2 * (facts.parameters - facts.in_linear_layers)
    others += predictor.work.longest * facts.cache_bytes * 2 // predictor.rates.item
    return {"16bit": others + 2 * facts.in_linear_layers, "4bit": others + round(_NF4_BYTES * facts.in_linear_layers)}


def _rounded_up(size: int) -> int:
    """To a figure that does not look exact."""
    unit = 1 << max(28, size.bit_length() - 4)
    return -(-size // unit) * unit
