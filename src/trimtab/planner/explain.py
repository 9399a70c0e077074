"""Explains a plan in sentences: why it has its layout and settings, and what the user should know about it."""

import math
from collections.abc import Iterator

from trimtab.core.fast_paths import describe_faults
from trimtab.core.plan import Plan
from trimtab.core.runtime import cache_folder
from trimtab.core.settings import BATCH_KEYS, PARALLEL_KEYS, ExecutionSettings
from trimtab.core.text import format_bytes, plural
from trimtab.cpu_kernels.build import has_compiler_failed
from trimtab.job.row_stats import BYTES_PER_TOKEN
from trimtab.planner.batch_search import BatchSearch
from trimtab.planner.layout_search import SPEEDUP_TO_DOUBLE, LayoutSearch
from trimtab.planner.prediction import Predictor

_SPEEDUP_TO_MENTION = 1.15


def describe_devices(plan: Plan) -> str:
    """Return the devices that a plan uses, such as "8 × NVIDIA H100"."""
    count = plan.resources["workers"] + plan.resources.get("sampler_devices", 0)
    if count == 1:
        return plan.device_name
    is_cpu = plan.resources["device"] == "cpu"
    return f"{plan.device_name}, {count:,} processes" if is_cpu else f"{count:,} × {plan.device_name}"


def describe_peak(plan: Plan) -> str:
    return ("roughly " if plan.rough else "") + format_bytes(plan.peak_bytes)


def describe_shortfall(plan: Plan) -> str:
    """Say how far a plan is from fitting."""
    if plan.peak_bytes <= plan.capacity_bytes:
        return "It does not fit. The host has too little memory for offloading and for saving checkpoints."
    excess = format_bytes(max(2**20, plan.peak_bytes - plan.capacity_bytes))
    return f"It does not fit. Even the smallest plan needs {describe_peak(plan)}, which is {excess} too much."


def describe_ways_to_fit(plan: Plan, *, list_suggestions: bool = True) -> list[str]:
    """Return lines that say what would make a plan fit. A caller may show `plan.suggestions` itself instead."""
    lines = []
    if not plan.suggestions:
        advice = "" if plan.more_gpus else " Choose a smaller model or a larger device."
        lines.append(f"No change to the lengths, the dtype or the tuning method is enough.{advice}")
    elif list_suggestions:
        lines.append("It would fit if you added any one of these lines to the command:")
        lines += [f"  {' '.join(suggestion['overrides'])}" for suggestion in plan.suggestions]
    if more := plan.more_gpus:
        also = "also " if plan.suggestions else ""
        overrides = f", with {' '.join(more['overrides'])}" if more["overrides"] else ""
        lines.append(f"It would {also}fit on {more['gpus']:,} GPUs of this kind{overrides}.")
    return lines


def explain_layout(predictor: Predictor, search: LayoutSearch) -> Iterator[str]:
    """Yield the reasons for the number of devices, and for the way that learners and samplers use them."""
    budget, dims = predictor.budget, predictor.dims
    if budget.count > 1 and (budget.device or dims.devices <= budget.count):
        yield " ".join([_describe_device_choice(predictor), *_compare_device_counts(predictor, search)])
    if dims.workers > 1:
        yield _describe_learners(predictor)
        yield from _describe_experts(predictor)
    if predictor.work.sampling_calls() and (dims.devices > 1 or predictor.job.recipe.uses_vllm):
        yield _describe_samplers(predictor)


def explain_settings(predictor: Predictor, settings: ExecutionSettings, *, fits: bool) -> Iterator[str]:
    """Yield the reasons for the batch sizes, checkpointing and offloading."""
    capacity = f"{format_bytes(predictor.budget.capacity)} ({predictor.budget.capacity_source})"
    fastest = BatchSearch(predictor).fastest()
    if not fits:
        yield f"Even the smallest plan does not fit in {capacity}."
    elif savings := "; ".join(_savings(predictor, settings, fastest)):
        slower = predictor.step_seconds(settings) / predictor.step_seconds(fastest) - 1
        cost = f" A step takes about {slower:.0%} longer than it would with more memory." if slower >= 0.01 else ""
        yield f"To fit in {capacity}: {savings}.{cost}"
    else:
        yield f"The fastest plan fits in {capacity}. More memory would speed it up by less than 5%."
    if fits:
        yield from _assumptions(predictor)
    resources = predictor.job.recipe.resources
    if pinned := [key for key, value in resources if value is not None and key in BATCH_KEYS + PARALLEL_KEYS]:
        yield f"Pinned by the recipe: {', '.join(pinned)}."


def plan_notes(predictor: Predictor, untraceable: str | None, host_shortfall: int, *, fits: bool) -> Iterator[str]:
    """Yield the warnings about a plan. `untraceable` is the reason why the plan is rough, if it is."""
    job, budget, dims = predictor.job, predictor.budget, predictor.dims
    if not fits:
        yield from _sampler_too_large(predictor)
        yield from _assumptions(predictor)
    if job.faults and job.keeps_kernels:
        yield f"{describe_faults(job.faults)} A run that resumes on the same machine keeps these choices."
    elif job.faults:
        yield f"{describe_faults(job.faults)} To check again, delete {cache_folder()}."
    yield from _slow_paths(predictor)
    if _lacks_compiler(predictor):
        remedy = "Run xcode-select --install" if budget.host.system == "Darwin" else "Install gcc with OpenMP"
        yield f"The CPU kernels could not be compiled, so torch's slower operators are used. {remedy} to get them."
    if untraceable:
        yield f"This plan is a rough and cautious estimate. The model cannot be traced, because {untraceable}."
    if job.row_stats.estimated:
        rate = f"one token per {BYTES_PER_TOKEN} bytes of text"
        yield f"The model's files include no tokenizer, so the rows' lengths are estimated at {rate}."
    if kind := budget.unchecked_kind:
        yield f"No prediction of memory or speed has yet been checked against a run on {kind}."
    if predictor.stats.stored_quantized:
        yield f"The model is stored quantized, but is planned at its size in {job.recipe.tuning.dtype}."
    if "weights" in (job.recipe.resources.offloaded_parts() or ()) and "weights" not in predictor.offloadable():
        yield "No weights are idle in this run, so offloading them saves nothing."
    if budget.usable_count < budget.count:
        yield "Without Ray, a run uses one GPU. To use several: pip install 'trimtab[cluster]'"
    if job.recipe.resources.sharding and not dims.sharding:
        yield "With one worker there is nothing to shard. Set resources.workers to 2 or more."
    if budget.count == 1 and (threads := budget.host.threads) and dims.devices > threads:
        yield f"{dims.devices} workers share {plural(threads, 'thread')}, which is slower than fewer workers would be."
    if host_shortfall:
        yield f"The host needs {format_bytes(host_shortfall)} more free memory for offloading and for checkpoints."


def _describe_device_choice(predictor: Predictor) -> str:
    budget, used = predictor.budget, predictor.dims.devices
    unit = "GPU" if budget.device else "node"
    if used == budget.count:
        return f"It uses all {used:,} {unit}s."
    which = ""
    if budget.device and budget.nodes == 1 and not predictor.job.joins_cluster:
        indices = ", ".join(str(gpu.index) for gpu in budget.gpus)
        which = f", {'number' if used == 1 else 'numbers'} {indices}, with the most free memory"
    return f"It uses {plural(used, unit)} of {budget.count:,}{which}."


def _compare_device_counts(predictor: Predictor, search: LayoutSearch) -> Iterator[str]:
    budget, used = predictor.budget, predictor.dims.devices
    if predictor.job.recipe.resources.workers or not budget.has_ray or not (chosen := search.fastest_on([used])):
        return
    _, seconds = chosen
    if fewer := [count for count in search.device_counts if count < used]:
        other = search.fastest_on(fewer)
        if other and seconds < other[1]:
            yield f"A step is about {other[1] / seconds:.1f} times as fast as on {other[0].devices:,}."
        else:
            yield "Fewer would leave too little memory." if other else "The run does not fit on fewer."
    if used < budget.count:
        other = search.fastest_on([budget.count])
        if other and (speedup := seconds / other[1]) >= _SPEEDUP_TO_MENTION:
            keys = ["workers", "sampler_devices"] if other[0].sampler_devices else ["workers"]
            overrides = " ".join(f"resources.{key}={getattr(other[0], key)}" for key in keys)
            yield f"The planner doubles the devices only if that makes a step {SPEEDUP_TO_DOUBLE} times as fast."
            yield f"All {budget.count:,} would be about {speedup:.1f} times as fast. To use them, set {overrides}."
        else:
            yield "More would gain little at this batch size."


def _describe_learners(predictor: Predictor) -> str:
    dims, stats = predictor.dims, predictor.stats
    clauses = []
    if dims.data_parallel_size > 1:
        ranks = "workers" if dims.model_parallel_size == 1 else f"groups of {dims.model_parallel_size} workers"
        clauses.append(f"{dims.data_parallel_size:,} {ranks} each learn from a part of the batch")
    if dims.sequence_parallel > 1:
        clauses.append(f"a micro-batch's tokens are split {dims.sequence_parallel} ways, which divides the activations")
    if dims.tensor_parallel > 1:
        clauses.append(f"each layer's matrices are split {dims.tensor_parallel} ways")
    size = stats.weight_bytes + stats.trainable * (4 + stats.optimizer_bytes_per_parameter)
    state = f"weights, gradients and optimizer state ({format_bytes(size)})"
    if dims.is_sharded:
        clauses.append(f"the {state} are sharded over all {dims.workers:,} workers")
    elif dims.is_replicated:
        clauses.append(f"each worker holds all the {state}, so it need not gather them")
    sentence = "; ".join(clauses)
    return f"{sentence[0].upper()}{sentence[1:]}."


def _describe_experts(predictor: Predictor) -> Iterator[str]:
    dims, stats = predictor.dims, predictor.stats
    routed, size = stats.routed, dims.expert_parallel
    if size == 1:
        is_chosen = predictor.job.recipe.resources.expert_parallel is None
        if is_chosen and routed.layers and math.gcd(dims.workers, routed.experts) > 1 and not stats.unsupported:
            yield "The experts are not divided among the workers. To compare, set resources.expert_parallel."
        return
    share = f"{routed.experts // size:,} of each layer's {routed.experts:,} experts"
    sent = format_bytes(1000 * stats.exchanged_bytes_per_token * (size - 1) // size)
    sentence = (
        f"Each worker computes {share} ({format_bytes(routed.bytes // size)} of {format_bytes(routed.bytes)}). "
        f"Tokens travel to their experts and back, which is {sent} per 1,000 tokens in each pass"
    )
    if dims.is_sharded and dims.workers == size:
        yield f"{sentence}, and no expert's weights are gathered."
    elif dims.is_sharded:
        yield f"{sentence}. The {dims.workers // size:,} workers that have the same experts shard them."
    else:
        yield f"{sentence}. The other weights are whole on each worker."


def _describe_samplers(predictor: Predictor) -> str:
    dims, recipe = predictor.dims, predictor.job.recipe
    samplers = plural(dims.samplers, "vLLM engine" if recipe.uses_vllm else "sampler")
    if dims.sampler_parallel > 1:
        samplers += f" over {dims.sampler_parallel} devices{' each' if dims.samplers > 1 else ''}"
    if dims.sampler_devices:
        start = f"Sampling has its own devices, with {samplers}."
        if not predictor.work.sample:
            return f"{start} They are used only for evaluation."
        if recipe.algorithm.staleness:
            return f"{start} The next batch is sampled while the workers learn from this one."
        return f"{start} It waits while the workers learn; algorithm.staleness=1 would overlap the two."
    copy = " and a second copy of the weights" if predictor.sampler.has_own_weights else ""
    sentence = f"Sampling and learning take turns on each device, with {samplers}{copy}."
    if recipe.algorithm.staleness:
        sentence += " algorithm.staleness saves time only if sampling has its own devices."
    return sentence


def _savings(predictor: Predictor, settings: ExecutionSettings, fastest: ExecutionSettings) -> Iterator[str]:
    """Yield a clause for each way in which the settings give up speed to save memory."""
    if settings.learner.checkpointing and not fastest.learner.checkpointing:
        yield "activations are recomputed"
    if (tokens := settings.learner.micro_batch_tokens) < fastest.learner.micro_batch_tokens:
        yield f"micro-batches have {tokens:,} tokens instead of {fastest.learner.micro_batch_tokens:,}"
    weights = "the sharded weights" if predictor.job.offloads_shards(predictor.dims) else "idle weights"
    names = {"activations": "activations", "optimizer": "optimizer states", "weights": weights}
    if offloaded := [names[part] for part in settings.learner.offload if part not in fastest.learner.offload]:
        place = "disk" if predictor.budget.shares_host_memory else "host memory"
        yield f"{' and '.join(offloaded)} are offloaded to {place}"
    if fastest.sampler.sampling_copy and not settings.sampler.sampling_copy:
        yield "sampling does without a packed copy of the weights"
    for phase, call in predictor.work.sampling_calls().items():
        chosen, best = (predictor.sampler.capacity(call, option.sampler)[0] for option in (settings, fastest))
        if chosen < best:
            activity = "training" if phase == "sample" else "evaluation"
            yield f"{activity} samples {plural(chosen, 'completion')} at a time instead of {best}"


def _sampler_too_large(predictor: Predictor) -> Iterator[str]:
    """Say so if the sampler's weights alone rule out every layout, since more devices would not help then."""
    budget, size = predictor.budget, predictor.stats.weight_bytes
    if not predictor.work.sampling_calls() or budget.backend != "cuda" or budget.count == 1:
        return
    weights, per_node = f"the weights ({format_bytes(size)})", len(budget.node_devices)
    if size > per_node * budget.capacity:
        yield (
            f"A sampler needs all {weights} on one node, and a node has {format_bytes(per_node * budget.capacity)}. "
            "More nodes would not help. To sample across nodes, export the job to another trainer."
        )
    elif size > budget.capacity and not predictor.job.recipe.uses_vllm:
        yield f"The built-in sampler needs all {weights} on one GPU. sampling.engine=vllm splits them over a node."


def _assumptions(predictor: Predictor) -> Iterator[str]:
    if (call := predictor.work.sample) and call.max_turns:
        yield f"Each episode is counted at {call.longest:,} tokens. A lower env.max_tokens reduces that."
    if tokens := predictor.work.image_tokens:
        yield f"Each image is counted at {tokens:,} tokens. Set chat.max_pixels to lower that."


def _lacks_compiler(predictor: Predictor) -> bool:
    """Whether this process would use the CPU kernels, if only they had been compiled."""
    job, budget = predictor.job, predictor.budget
    is_this_cpu = budget.device is None and budget.torch_threads is not None
    is_wanted = predictor.stats.capabilities.custom_attention and job.recipe.tuning.dtype != "float16"
    return is_this_cpu and is_wanted and budget.host.has_wide_vectors and has_compiler_failed()


def _slow_paths(predictor: Predictor) -> Iterator[str]:
    for role in ("policy", *predictor.job.other_models):
        stats = predictor.models.by_role[role].stats
        if stats.capabilities.custom_attention:
            continue
        reason = stats.unsupported or "the self-check turned tree attention off"
        if predictor.job.recipe.resources.fast_path is False:
            reason = "resources.fast_path is false"
        name = "model" if role == "policy" else role
        yield f"The {name} takes the slow path (stock attention, padded batches), because {reason}."
