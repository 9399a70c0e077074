"""Why a plan is what it is, in sentences."""

from trimtab.core.fast_paths import describe_faults
from trimtab.core.plan import Plan
from trimtab.core.runtime import cache_folder
from trimtab.core.settings import FLAT_KEYS, ExecutionSettings
from trimtab.core.text import format_bytes, plural
from trimtab.planner.prediction import Predictor

_OFFLOADED = {"activations": "activations", "optimizer": "the optimizer's state", "weights": "idle weights"}


def reasons(predictor: Predictor, settings: ExecutionSettings, fastest: ExecutionSettings, *, fits: bool) -> list[str]:
    target, pinned, lines = predictor.target, predictor.job.recipe.resources, []
    room = f"{format_bytes(target.capacity)} ({target.bound_by})"
    if not fits:
        lines.append(f"Even the tightest plan does not fit in {room}.")
    elif savings := _savings(predictor, settings, fastest):
        slower = predictor.step_seconds(settings) / predictor.step_seconds(fastest) - 1
        cost = f"A step takes about {slower:.0%} longer than with more memory." if slower >= 0.01 else ""
        lines.append(f"To fit in {room}: {'; '.join(savings)}. {cost}".strip())
    else:
        lines.append(f"The fastest plan fits in {room}. Using more memory would gain under 5%.")
    lines += _assumptions(predictor) if fits else []
    if pins := [key for key, value in pinned if value is not None and key in FLAT_KEYS and key != "device"]:
        lines.append(f"Pinned by the recipe: {', '.join(pins)}.")
    return lines


def _assumptions(predictor: Predictor) -> list[str]:
    lines = []
    if (draws := predictor.work.sample) and draws.turns:
        lines.append(f"Each episode is counted at {draws.prompt + draws.new:,} tokens, which env.max_tokens bounds.")
    if tokens := predictor.work.image_tokens:
        lines.append(f"Each picture is counted at {tokens:,} tokens, which chat.max_pixels bounds.")
    return lines


def notes(predictor: Predictor, untraceable: str | None, host_lacks: int, *, fits: bool) -> list[str]:
    job, layout = predictor.job, predictor.layout
    lines = [] if fits else _assumptions(predictor)
    if job.faults:
        lines.append(f"{describe_faults(job.faults)} To check again, delete {cache_folder()}.")
    lines += _slow_paths(predictor)
    if untraceable:
        lines.append(f"This plan is rough. The model cannot be traced: {untraceable}. A cautious formula stands in.")
    if job.row_stats.estimated:
        lines.append("The model has no tokenizer here, so lengths are estimated at 3 bytes a token.")
    if kind := predictor.target.unchecked_kind:
        lines.append(f"No prediction of memory or speed has yet been checked against a run on {kind}.")
    if predictor.stats.stored_quantized:
        lines.append(f"The model is stored quantized, and is sized as if unpacked to {job.recipe.tuning.dtype}.")
    if "weights" in (job.recipe.resources.offloaded_parts() or ()) and "weights" not in predictor.offloadable():
        lines.append("No weights are idle in this run, so offloading them saves nothing.")
    if predictor.target.count > 1 and not predictor.target.may_spread:
        lines.append("Without Ray a run uses one GPU. For several: pip install 'trimtab[cluster]'")
    if job.recipe.resources.sharding and not layout.sharding:
        lines.append("With one worker there is nothing to shard. Set resources.workers to 2 or more.")
    if layout.devices > (threads := predictor.target.host.threads or layout.devices) and predictor.target.count == 1:
        lines.append(
            f"{layout.devices} workers share {plural(threads, 'thread')}, which is slower than fewer would be."
        )
    if host_lacks:
        lines.append(f"The host has {format_bytes(host_lacks)} too little free memory to offload and to save.")
    return lines


def _slow_paths(predictor: Predictor) -> list[str]:
    """A sentence for each model that takes the slow path, with the reason."""
    job, lines = predictor.job, []
    for role in ("policy", *job.other_models):
        facts = predictor.models.by_role[role].stats
        if facts.capabilities.custom_attention:
            continue
        if job.recipe.resources.fast_path is False:
            reason = "resources.fast_path is false"
        else:
            reason = facts.unsupported or "the self-check turned tree attention off"
        name = "model" if role == "policy" else role
        lines.append(f"The {name} takes the slow path (stock attention, padded batches), because {reason}.")
    return lines


def describe_devices(plan: Plan) -> str:
    count = plan.resources["workers"] + plan.resources.get("sampler_devices", 0)
    if count == 1:
        return plan.device_name
    return (
        f"{plan.device_name}, {count:,} processes"
        if plan.resources["device"] == "cpu"
        else f"{count:,} × {plan.device_name}"
    )


def describe_shortfall(plan: Plan) -> list[str]:
    """Lines for a plan that does not fit."""
    need, lacking = format_bytes(plan.peak_bytes), format_bytes(max(2**20, plan.peak_bytes - plan.capacity_bytes))
    lines = [f"It does not fit. The tightest plan needs {'roughly ' * plan.rough}{need}, which is {lacking} too much."]
    if plan.peak_bytes <= plan.capacity_bytes:
        lines = ["It does not fit: the host lacks the memory to offload and to save."]
    if plan.suggestions:
        lines.append("It would with any one of these lines added to the command:")
        lines += [f"  {' '.join(suggestion['overrides'])}" for suggestion in plan.suggestions]
    else:
        advice = " Choose a smaller model or a larger device." * (not plan.more_gpus)
        lines.append(f"No change to lengths, precision or method is enough.{advice}")
    if more := plan.more_gpus:
        changes = f", with {' '.join(more['overrides'])}" * bool(more["overrides"])
        lines.append(f"It would {'also ' * bool(plan.suggestions)}fit on {more['gpus']:,} such GPUs{changes}.")
    return lines


def _savings(predictor: Predictor, settings: ExecutionSettings, fastest: ExecutionSettings) -> list[str]:
    found = []
    if settings.learner.checkpointing and not fastest.learner.checkpointing:
        found.append("activations are recomputed")
    if (tokens := settings.learner.micro_batch_tokens) < fastest.learner.micro_batch_tokens:
        found.append(f"micro-batches have {tokens:,} tokens, not {fastest.learner.micro_batch_tokens:,}")
    names = _OFFLOADED | ({"weights": "the shards"} if predictor.job.offloads_shards(predictor.layout) else {})
    if moved := [names[part] for part in settings.learner.offload if part not in fastest.learner.offload]:
        place = "disk" if predictor.target.shares_host_memory else "the host's memory"
        found.append(f"{' and '.join(moved)} go{'es' * (moved == [_OFFLOADED['optimizer']])} to {place}")
    if fastest.sampler.sampling_copy and not settings.sampler.sampling_copy:
        found.append("no copy of the weights is packed for sampling")
    for name, draws in predictor.work.draws().items():
        rows, most = (predictor.sampler.in_use(draws, each.sampler)[0] for each in (settings, fastest))
        if rows < most:
            found.append(f"{plural(rows, 'completion')} at a time to {name}, not {most}")
    return found
