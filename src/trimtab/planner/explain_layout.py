"""Why a run is spread as it is, in sentences."""

from trimtab.core.settings import ParallelDims
from trimtab.core.text import format_bytes, plural
from trimtab.planner.layout_search import WORTH_DOUBLING, Spreading
from trimtab.planner.prediction import Predictor

_WORTH_TELLING = 1.15


def reasons(predictor: Predictor, spreading: Spreading) -> list[str]:
    lines = [_devices(predictor, spreading), _learners(predictor), _samplers(predictor)]
    return [line for line in lines if line]


def _devices(predictor: Predictor, spreading: Spreading) -> str | None:
    job, target, taken = predictor.job, predictor.target, predictor.layout.devices
    if target.count == 1 or (target.device is None and taken > target.count):
        return None
    unit = "GPU" if target.device else "node"
    line = f"One {unit} of {target.count:,}" if taken == 1 else f"{taken:,} {unit}s of {target.count:,}"
    line = f"All {taken:,} {unit}s" if taken == target.count else line
    if target.device and target.nodes == 1 and taken < target.count and not job.joins_cluster:
        numbers = ", ".join(str(gpu.index) for gpu in target.gpus)
        line += f", number{'s' * (taken > 1)} {numbers}, with the most free memory"
    if job.recipe.resources.workers or not target.may_spread or not (own := spreading.fastest_on([taken])):
        return f"{line}."
    sentences = [f"{line}."]
    if fewer := [count for count in spreading.counts if count < taken]:
        other = spreading.fastest_on(fewer)
        if other and own[1] < other[1]:
            sentences.append(f"A step is about {other[1] / own[1]:.1f} times as fast as on {other[0].devices:,}.")
        else:
            sentences.append("Fewer would be too tight." if other else "Fewer cannot hold the run.")
    if taken < target.count:
        other = spreading.fastest_on([target.count])
        if other and own[1] / other[1] >= _WORTH_TELLING:
            sentences.append(
                f"Twice as many are taken only for {WORTH_DOUBLING} times the speed, and all {target.count:,} would "
                f"give about {own[1] / other[1]:.1f}: for that, set {_as_overrides(other[0])}."
            )
        else:
            sentences.append("More would gain little at this batch size.")
    return " ".join(sentences)


def _as_overrides(layout: ParallelDims) -> str:
    keys = ["workers", *["sampler_devices"] * bool(layout.sampler_devices)]
    return " ".join(f"resources.{key}={getattr(layout, key)}" for key in keys)


def _learners(predictor: Predictor) -> str | None:
    layout, facts, parts = predictor.layout, predictor.stats, []
    if layout.workers == 1:
        return None
    if layout.data_parallel_size > 1:
        teams = f"{layout.data_parallel_size:,} {'workers' if layout.model_parallel_size == 1 else f'teams of {layout.model_parallel_size} workers'}"
        parts.append(f"{teams} each learn from a part of the batch")
    if layout.sequence_parallel > 1:
        parts.append(f"a micro-batch's tokens are split {layout.sequence_parallel} ways, which divides the activations")
    if layout.tensor_parallel > 1:
        parts.append(f"each layer's matrices are split {layout.tensor_parallel} ways")
    whole = facts.weight_bytes + facts.trainable * (12 if facts.item == 4 else 16)
    state = f"weights, gradients and optimizer state ({format_bytes(whole)})"
    if layout.is_sharded:
        parts.append(f"the {state} are sharded over all {layout.workers:,}")
    elif layout.is_replicated:
        parts.append(f"each has all the {state}, which saves gathering them")
    line = "; ".join(parts)
    return f"{line[0].upper()}{line[1:]}."


def _samplers(predictor: Predictor) -> str | None:
    layout, job = predictor.layout, predictor.job
    if predictor.work.sample is None or (layout.devices == 1 and not job.recipe.uses_vllm):
        return None
    what = plural(layout.samplers, "vLLM engine" if job.recipe.uses_vllm else "sampler")
    if layout.sampler_parallel > 1:
        what += f" over {layout.sampler_parallel} devices{' each' * (layout.samplers > 1)}"
    verb = "s" * (layout.samplers == 1)
    if not layout.sampler_devices:
        copy = ", with a second copy of the weights" * predictor.sampler.has_own_weights
        idle = " Only devices of their own would let algorithm.staleness save time." * bool(
            job.recipe.algorithm.staleness
        )
        return f"{what} take{verb} turns with the learners on the same device{'s' * (layout.workers > 1)}{copy}.{idle}"
    if job.recipe.algorithm.staleness:
        return f"{what} run{verb} apart, and draw{verb} the next batch while this one is learned."
    return (
        f"{what} run{verb} apart, and wait{verb} while the workers learn; algorithm.staleness=1 would overlap the two."
    )
