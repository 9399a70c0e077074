"""A plan's settings, on the GPUs that another trainer can use. The batch is never resized to suit them."""

import math
from dataclasses import dataclass
from typing import Literal

from trimtab.core.errors import InputError
from trimtab.core.text import plural
from trimtab.export.trainers import megatron
from trimtab.export.trainers.compatibility import CompatibilityReport
from trimtab.export.trainers.megatron import ModelShape
from trimtab.recipe.export import MegatronConfig
from trimtab.recipe.resources import ResourcesConfig

Samplers = Literal["shared", "either", "apart"]
"""Whether a trainer's samplers take turns on the learners' GPUs, or have their own."""

_SAMPLER_SHARE = 0.35
"""Of a GPU, what a sampler's weights may take."""


@dataclass(frozen=True)
class TargetMachine:
    """The machine, and what is known of the job on it."""

    device: str
    nodes: int
    per_node: int
    capacity: int
    resources: ResourcesConfig
    """The plan's, or without one the recipe's."""
    parameters: int = 0
    """0 without a plan."""
    fits: bool = True


@dataclass(frozen=True)
class ExportLayout:
    device: str
    nodes: int
    per_node: int
    """Learners on each node."""
    samplers: int
    """GPUs that only sample."""
    gpus_per_node: int
    """That the job takes, for both."""
    sampler_parallel: int
    micro_batch_tokens: int
    checkpointing: bool
    offload: tuple[str, ...]
    sharding: bool
    sequence_parallel: int
    megatron: MegatronConfig | None

    @property
    def workers(self) -> int:
        return self.nodes * self.per_node

    @property
    def on_host(self) -> bool:
        """Whether FSDP's shards, and the optimizer's step, are in the host's memory."""
        return self.sharding and "weights" in self.offload

    def __str__(self) -> str:
        where = "the CPU" if self.device == "cpu" else plural(self.workers, "GPU")
        parts = [where + f" on {self.nodes} nodes" * (self.nodes > 1)]
        parts += [f"{self.samplers} more to sample"] * bool(self.samplers)
        if sizes := self.megatron:
            names = ("tensor_model", "pipeline_model", "context", "expert_model")
            split = [(name.partition("_")[0], getattr(sizes, f"{name}_parallel_size")) for name in names]
            parts += ["Megatron", *(f"{name} parallel {size}" for name, size in split if size > 1)]
        else:
            parts += ["FSDP2"] * self.sharding + [f"Ulysses {self.sequence_parallel}"] * (self.sequence_parallel > 1)
        return ", ".join([*parts, f"micro-batches of {self.micro_batch_tokens:,} tokens"])


@dataclass(frozen=True)
class Engines:
    """The ways in which a trainer can use several GPUs."""

    samplers: Samplers
    fsdp: bool = True
    megatron: bool = True
    ulysses: bool = True


def lay_out(
    review: CompatibilityReport, engines: Engines, room: TargetMachine, shape: ModelShape, longest: int
) -> ExportLayout:
    """`longest` is the most tokens that a sequence can have."""
    recipe, planned, total = review.recipe, room.resources, room.nodes * room.per_node
    algorithm, sizes = recipe.algorithm, recipe.export.megatron if engines.megatron else None
    # Megatron shards only the optimizer by itself, so a job that needed FSDP needs every GPU.
    takes_all = sizes or not room.fits or (planned.sharding and not engines.fsdp)
    spare = (recipe.resources if sizes else planned).sampler_devices or 0
    workers = recipe.resources.workers or (total - spare if takes_all else planned.workers or 1)
    if not 0 < workers <= total - spare and room.device != "cpu":
        raise InputError(
            f"resources.workers: the job needs {plural(max(workers, 1) + spare, 'GPU')}, and the machine has {total}. "
            "Lower it, or name another machine with --machine."
        )
    if engines.samplers == "shared":
        review.note("resources.sampler_devices", "samples on the learners' GPUs", recipe.resources.sampler_devices)
        workers, spare = workers + spare * (not sizes and not recipe.resources.workers), 0
    apart = engines.samplers == "apart" and workers + spare > 1
    if sizes:
        short = apart and workers == total
        megatron.check_gpu_count(sizes, workers, beside_a_sampler=short)
    if apart and not spare:
        spare = min(workers, total - workers) or max(1, total // 4)
        workers = min(workers, total - spare)
        if sizes and workers < megatron.fewest_gpus(sizes):
            workers = megatron.fewest_gpus(sizes)
    if room.device == "cpu":
        workers = 1
    checkpointing = not room.fits or planned.checkpointing is not False
    if not (sizes or engines.fsdp):
        sizes = _for_the_plan(room, shape, workers, checkpointing)
    ulysses = 1 if sizes or not engines.ulysses else planned.sequence_parallel or 1
    if shape.heads % ulysses:
        raise InputError(f"resources.sequence_parallel: {ulysses} does not divide the model's {shape.heads} heads.")
    _note_lost_sizes(review, engines, sizes)

    batch = (
        algorithm.rows_per_step // algorithm.updates_per_step * (algorithm.group_size if algorithm.uses_rollouts else 1)
    )
    replica, unit = (megatron.replica(sizes), megatron.fewest_gpus(sizes)) if sizes else (ulysses, ulysses)
    nodes, per_node = _grid(room, workers, unit, replica, batch, whole_nodes=apart)
    review.note(
        "resources.workers",
        f"needs the same number of sequences on each GPU, and an update has {batch}, so {nodes * per_node} of "
        f"{workers} GPUs learn. Raise algorithm.rows_per_step to use more",
        nodes * per_node < workers and batch % max(1, workers // replica),
    )
    if spare and nodes * per_node + spare > room.per_node:  # Samplers get the rest of the last node.
        spare = min(total, -(-(nodes * per_node + spare) // room.per_node) * room.per_node) - nodes * per_node
    tokens = (room.fits and planned.micro_batch_tokens) or 0
    return ExportLayout(
        room.device,
        nodes,
        per_node,
        samplers=spare,
        gpus_per_node=min(room.per_node, nodes * per_node + spare) if spare else per_node,
        sampler_parallel=_sampler_parallel(room, shape, spare or nodes * per_node),
        micro_batch_tokens=max(tokens, longest),
        checkpointing=checkpointing,
        offload=planned.offloaded_parts() or (),
        sharding=nodes * per_node > 1 and bool(planned.sharding or not room.fits or (planned.tensor_parallel or 1) > 1),
        sequence_parallel=ulysses,
        megatron=sizes,
    )


def _for_the_plan(room: TargetMachine, shape: ModelShape, workers: int, checkpointing: bool) -> MegatronConfig:
    planned = room.resources
    tensor, context = planned.tensor_parallel or 1, planned.sequence_parallel or 1
    gpus = max(1, workers // context)
    chosen = megatron.choose(shape, room.parameters, gpus, min(room.per_node, gpus), room.capacity)
    changes = {"context_parallel_size": context, "recompute_granularity": "full" if checkpointing else None}
    if tensor > chosen.tensor_model_parallel_size * chosen.pipeline_model_parallel_size:
        changes |= {"tensor_model_parallel_size": tensor, "pipeline_model_parallel_size": 1}
    offloads = not room.fits or "optimizer" in (planned.offloaded_parts() or ())
    sizes = chosen.model_copy(update=changes | {"optimizer_offload": offloads})
    megatron.check_sizes_fit_model(sizes, shape)
    return sizes


def _note_lost_sizes(review: CompatibilityReport, engines: Engines, sizes: MegatronConfig | None) -> None:
    pinned = review.recipe.resources
    for name, is_lost in {"tensor_parallel": not sizes, "sequence_parallel": not (sizes or engines.ulysses)}.items():
        review.note(f"resources.{name}", "does not split it this way", is_lost and (getattr(pinned, name) or 1) > 1)
    if sizes and review.recipe.export.megatron:
        names = ("sharding", "tensor_parallel", "sequence_parallel", "checkpointing", "offload")
        overruled = [name for name in names if getattr(pinned, name)]
        review.note("resources", f"follows export.megatron in place of {', '.join(overruled)}", overruled)


def _grid(room: TargetMachine, most: int, unit: int, replica: int, batch: int, *, whole_nodes: bool) -> tuple[int, int]:
    """Nodes and learners on each: as many as divide the batch evenly, on the fewest nodes."""
    grids = [
        (nodes, each)
        for nodes in range(1, room.nodes + 1)
        for each in range(1, room.per_node + 1)
        if nodes * each <= most and nodes * each % unit == 0 and batch % (nodes * each // replica) == 0
        if nodes == 1 or each == room.per_node or not whole_nodes
    ]
    if not grids:
        raise InputError(
            f"The parallel sizes need a multiple of {unit} GPUs, spread evenly over nodes, and an update's {batch} "
            f"sequences must divide among their replicas. No such layout has at most {plural(most, 'GPU')}. "
            "Change the sizes or algorithm.rows_per_step, or name another machine with --machine."
        )
    return max(grids, key=lambda grid: (grid[0] * grid[1], grid[1]))


def _sampler_parallel(room: TargetMachine, shape: ModelShape, gpus: int) -> int:
    """The plan's, or else the fewest GPUs that hold the weights in 16 bits."""
    common = math.gcd(gpus, shape.heads, room.per_node)
    sizes = [size for size in range(1, common + 1) if common % size == 0]
    least = room.resources.sampler_parallel or 2 * room.parameters / (_SAMPLER_SHARE * room.capacity)
    return next((size for size in sizes if size >= least), sizes[-1])
