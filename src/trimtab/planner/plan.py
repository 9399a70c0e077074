"""Makes the plan for a job."""

from dataclasses import dataclass
from typing import Any, cast

from trimtab.core.errors import InputError
from trimtab.core.plan import PhaseMemory, Plan
from trimtab.core.runtime import infrequent_gc
from trimtab.core.settings import FLAT_KEYS, ExecutionSettings
from trimtab.hardware.machine import Device
from trimtab.job.job import Job
from trimtab.planner.explain import explain_layout, explain_settings, plan_notes
from trimtab.planner.layout_search import LayoutSearch, can_run
from trimtab.planner.prediction import Predictor
from trimtab.planner.suggestions import memory_by_gpu_count, suggest_changes
from trimtab.planner.trace.queries import UntraceableError
from trimtab.recipe.resources import ResourcesConfig
from trimtab.recipe.schema import Recipe

_NF4_BYTES_PER_PARAMETER = 0.516
"""This is four bits, plus the parameter's share of the scales."""


@dataclass(frozen=True, kw_only=True)
class ExecutionPlan:
    """The `Plan` that users see, together with what the trainer needs to carry it out."""

    plan: Plan
    settings: ExecutionSettings
    trainable_parameters: int
    """The count includes a critic's."""
    longest: int
    """The most tokens that any sequence of the run can have."""
    devices: tuple[Device, ...]
    """The workers' GPUs, and then the samplers'. It is empty on a CPU, and on a cluster, which assigns them itself."""
    threads: int
    """The CPU threads of each worker and sampler."""
    uses_ray: bool


@infrequent_gc()
def make_plan(
    job: Job, settings: ExecutionSettings | None = None, *, suggest: bool = True, scale: bool = False
) -> ExecutionPlan:
    """Return the plan with the given settings, or else with the fastest that fit. A plan may not fit: see `Plan.fits`.

    With `suggest`, a plan that does not fit gets suggestions. With `scale`, one for several GPUs gets `Plan.scaling`.
    """
    job.check_sampler()
    try:
        return _make_plan(job, settings, None, suggest=suggest, scale=scale)
    except UntraceableError as error:
        return _make_plan(job, settings, str(error), suggest=suggest, scale=scale)


def parse_stored_settings(resources: dict[str, object]) -> ExecutionSettings | None:
    """Return the settings in the `resources` of a stored plan, or None if they are invalid or incomplete."""
    try:
        checked = ResourcesConfig.model_validate(resources)
    except ValueError:
        return None
    if not (checked.device and checked.micro_batch_tokens) or checked.checkpointing is None:
        return None
    keys: dict[str, Any] = dict(checked) | {"offload": checked.offloaded_parts()}
    return ExecutionSettings.from_flat(**{key: keys[key] for key in FLAT_KEYS if keys.get(key) is not None})


def _make_plan(
    job: Job, settings: ExecutionSettings | None, untraceable: str | None, *, suggest: bool, scale: bool
) -> ExecutionPlan:
    rough = untraceable is not None
    one_device = Predictor.of(job, rough=rough)
    if job.recipe.resources.sampling_copy and not (one_device.can_use_sampling_copy or job.faults):
        problem = "it needs float32, the fast path and the built-in sampler, on a CPU with AVX2 or Arm's Neon."
        raise InputError(problem, key="resources.sampling_copy", remedy="Remove this key.")
    search = LayoutSearch(one_device)
    if settings is None or not can_run(one_device, settings.dims):  # A stored plan's devices may be gone.
        settings = search.best()
    predictor = one_device.on(settings.dims)
    settings = predictor.finalize(settings)

    budget, work, uses_ray = predictor.budget, predictor.work, job.uses_ray(settings.dims)
    peak = _round_up(predictor.peak_bytes(settings)) if rough else predictor.peak_bytes(settings)
    host_shortfall = predictor.memory.host_shortfall(settings)
    fits = peak <= budget.capacity and not host_shortfall
    devices = () if job.joins_cluster else budget.gpus
    suggestions, more_gpus = suggest_changes(job, peak, rough=rough) if suggest and not fits else ([], None)
    layout_reasons = explain_layout(predictor, search) if fits else ()
    plan = Plan(
        fits=fits,
        parameters=predictor.stats.parameters,
        peak_bytes=peak,
        capacity_bytes=budget.capacity,
        phases={
            name: cast(PhaseMemory, {"peak_bytes": phase.total, **phase.tensors, "overheads": phase.overheads})
            for name, phase in predictor.memory.phases(settings).items()
        },
        process_bytes=predictor.memory.process_bytes(settings) if uses_ray else {"learner": peak},
        resources=_as_resources(job.recipe, settings, devices),
        device_name=budget.name,
        dtype=job.recipe.tuning.dtype,
        fast_path=predictor.stats.capabilities.custom_attention,
        turned_off=[{"path": fault.path, "reason": fault.reason, "model": fault.model} for fault in job.faults],
        rough=rough,
        offloaded_bytes=predictor.offloaded_bytes(settings),
        step_seconds=float(f"{predictor.step_seconds(settings):.2g}"),
        run_seconds=float(f"{predictor.run_seconds(settings):.2g}"),
        serving_bytes=_serving_bytes(predictor),
        reasons=[*layout_reasons, *explain_settings(predictor, settings, fits=fits)],
        notes=list(plan_notes(predictor, untraceable, host_shortfall, fits=fits)),
        suggestions=suggestions,
        more_gpus=more_gpus,
        scaling=memory_by_gpu_count(one_device) if scale and budget.device and budget.count > 1 else [],
    )
    return ExecutionPlan(
        plan=plan,
        settings=settings,
        trainable_parameters=one_device.models.trainable(one_device.dims),
        longest=max([work.longest, *(call.longest for call in work.sampling_calls().values())]),
        devices=devices,
        threads=budget.threads,
        uses_ray=uses_ray,
    )


def _as_resources(recipe: Recipe, settings: ExecutionSettings, devices: tuple[Device, ...]) -> dict[str, object]:
    """Return the recipe's `resources` with the chosen settings written in, without the keys that it has no use for."""
    values = dict(recipe.resources) | settings.to_flat()
    values |= {"offload": list(settings.learner.offload), "devices": [gpu.index for gpu in devices] or None}
    unused = recipe.unused_keys()
    keys = [key for key in ResourcesConfig.model_fields if f"resources.{key}" not in unused]
    return {key: values[key] for key in keys if values[key] is not None}


def _serving_bytes(predictor: Predictor) -> dict[str, int]:
    """Return the memory for inference: the weights, and a 16-bit KV cache for one sequence."""
    stats = predictor.stats
    cache = predictor.work.longest * stats.kv_bytes_per_token * 2 // stats.dtype_bytes
    quantized = round(_NF4_BYTES_PER_PARAMETER * stats.linear_parameters)
    unquantized = 2 * (stats.parameters - stats.linear_parameters)
    return {"16bit": cache + 2 * stats.parameters, "4bit": cache + unquantized + quantized}


def _round_up(size: int) -> int:
    """Round a rough size up to a figure that does not look exact."""
    unit = 1 << max(28, size.bit_length() - 4)
    return -(-size // unit) * unit
