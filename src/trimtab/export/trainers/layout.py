"""Lays a job out on the GPUs that another trainer can use, from trimtab's plan. The batch size is never changed."""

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

_SAMPLER_WEIGHTS_FRACTION = 0.35
"""The fraction of a GPU that a sampler's weights may take."""


@dataclass(frozen=True, kw_only=True)
class TrainerBackends:
    """The ways in which a trainer can use several GPUs."""

    samplers: Literal["colocated", "either", "dedicated"]
    """Whether its samplers take turns with the learners on the same GPUs, or have GPUs of their own."""
    fsdp: bool = True
    megatron: bool = True
    ulysses: bool = True


@dataclass(frozen=True)
class TargetMachine:
    """The machine that a job is exported for, and what trimtab's plan says about the job on it."""

    device: str
    nodes: int
    gpus_per_node: int
    gpu_bytes: int
    resources: ResourcesConfig
    """The plan's settings, or the recipe's if no plan was made."""
    parameters: int = 0
    """The model's size, or 0 if no plan was made."""
    fits: bool = True

    @property
    def gpus(self) -> int:
        return self.nodes * self.gpus_per_node


@dataclass(frozen=True, kw_only=True)
class ExportLayout:
    """How an exported job uses its GPUs."""

    device: str
    nodes: int
    learners_per_node: int
    samplers: int
    """The number of GPUs that only sample."""
    gpus_per_node: int
    """The GPUs that the job takes on each node, for learners and samplers together."""
    sampler_parallel: int
    micro_batch_tokens: int
    checkpointing: bool
    offload: tuple[str, ...]
    sharding: bool
    sequence_parallel: int
    megatron: MegatronConfig | None

    @property
    def workers(self) -> int:
        return self.nodes * self.learners_per_node

    @property
    def offloads_shards(self) -> bool:
        """Whether FSDP keeps its shards in host memory, and runs the optimizer there."""
        return self.sharding and "weights" in self.offload

    @property
    def tokens_per_gpu(self) -> int:
        """A GPU's part of a micro-batch, under context or sequence parallelism."""
        gpus = self.megatron.context_parallel_size if self.megatron else self.sequence_parallel
        return math.ceil(self.micro_batch_tokens / gpus)

    def __str__(self) -> str:
        where = "the CPU" if self.device == "cpu" else plural(self.workers, "GPU")
        parts = [f"{where} on {self.nodes} nodes" if self.nodes > 1 else where]
        if self.samplers:
            parts.append(f"{self.samplers} more to sample")
        if self.megatron:
            parts.append("Megatron")
            for name in ("tensor_model", "pipeline_model", "context", "expert_model"):
                if (size := getattr(self.megatron, f"{name}_parallel_size")) > 1:
                    parts.append(f"{name.removesuffix('_model')} parallel {size}")
        elif self.sharding:
            parts.append("FSDP2")
        if self.sequence_parallel > 1:
            parts.append(f"Ulysses {self.sequence_parallel}")
        return ", ".join([*parts, f"micro-batches of {self.micro_batch_tokens:,} tokens"])


def lay_out(
    report: CompatibilityReport, backends: TrainerBackends, machine: TargetMachine, shape: ModelShape, max_tokens: int
) -> ExportLayout:
    """Choose the layout of a job whose longest sequence has `max_tokens`."""
    algorithm, planned = report.recipe.algorithm, machine.resources
    sizes = report.recipe.export.megatron if backends.megatron else None
    if sizes or backends.fsdp:
        sizes = _with_expert_parallel(report, backends, sizes, shape)
    workers, samplers, is_dedicated = _count_gpus(report, backends, machine, sizes)
    checkpointing = not machine.fits or planned.checkpointing is not False
    if not (sizes or backends.fsdp):
        sizes = _megatron_from_plan(machine, shape, workers, checkpointing)
        sizes = _with_expert_parallel(report, backends, sizes, shape)
    ulysses = 1 if sizes or not backends.ulysses else planned.sequence_parallel or 1
    if shape.heads % ulysses:
        problem = f"{ulysses} does not divide the model's {shape.heads} heads."
        raise InputError(problem, key="resources.sequence_parallel")
    _note_unused_sizes(report, backends, sizes)

    batch = algorithm.rows_per_step // algorithm.updates_per_step
    if algorithm.uses_rollouts:
        batch *= algorithm.group_size
    replica, multiple = (megatron.gpus_per_replica(sizes), megatron.min_gpus(sizes)) if sizes else (ulysses, ulysses)
    nodes, per_node = _choose_grid(machine, workers, batch, multiple=multiple, replica=replica, fill_nodes=is_dedicated)
    learners = nodes * per_node
    if learners < workers and batch % max(1, workers // replica):
        fact = f"needs the same number of sequences on each GPU, and an update has {batch}, so {learners} of {workers}"
        report.note("resources.workers", f"{fact} GPUs learn. Raise algorithm.rows_per_step to use more")
    if samplers and learners + samplers > machine.gpus_per_node:  # The samplers also get the rest of the last node.
        nodes_used = min(machine.nodes, math.ceil((learners + samplers) / machine.gpus_per_node))
        samplers = nodes_used * machine.gpus_per_node - learners
    splits_weights = max(planned.tensor_parallel or 1, planned.expert_parallel or 1) > 1
    return ExportLayout(
        device=machine.device,
        nodes=nodes,
        learners_per_node=per_node,
        samplers=samplers,
        gpus_per_node=min(machine.gpus_per_node, learners + samplers) if samplers else per_node,
        sampler_parallel=_sampler_parallel(machine, shape, samplers or learners),
        micro_batch_tokens=max(planned.micro_batch_tokens or 0, max_tokens) if machine.fits else max_tokens,
        checkpointing=checkpointing,
        offload=planned.offloaded_parts() or (),
        sharding=learners > 1 and bool(planned.sharding or not machine.fits or splits_weights),
        sequence_parallel=ulysses,
        megatron=sizes,
    )


def _count_gpus(
    report: CompatibilityReport, backends: TrainerBackends, machine: TargetMachine, sizes: MegatronConfig | None
) -> tuple[int, int, bool]:
    """Return the most GPUs that may learn, the GPUs that only sample, and whether the trainer needs the latter."""
    pinned, planned, total = report.recipe.resources, machine.resources, machine.gpus
    # Megatron shards only the optimizer by itself, so a job that needed FSDP needs every GPU.
    takes_all = (
        sizes or not machine.fits or ((planned.sharding or (planned.expert_parallel or 1) > 1) and not backends.fsdp)
    )
    samplers = (pinned if sizes else planned).sampler_devices or 0
    workers = pinned.workers or (total - samplers if takes_all else planned.workers or 1)
    if not 0 < workers <= total - samplers and machine.device != "cpu":
        problem = f"the job needs {plural(max(workers, 1) + samplers, 'GPU')}, and the machine has {total}."
        raise InputError(problem, key="resources.workers", remedy="Lower it, or name another machine with --machine.")
    if backends.samplers == "colocated":
        report.note("resources.sampler_devices", "samples on the learners' GPUs", pinned.sampler_devices)
        if not (sizes or pinned.workers):
            workers += samplers
        samplers = 0
    is_dedicated = backends.samplers == "dedicated" and workers + samplers > 1
    if sizes:
        megatron.check_gpu_count(sizes, workers, includes_sampler=is_dedicated and workers == total)
    if is_dedicated and not samplers:
        samplers = min(workers, total - workers) or max(1, total // 4)
        workers = min(workers, total - samplers)
        if sizes:
            workers = max(workers, megatron.min_gpus(sizes))
    return 1 if machine.device == "cpu" else workers, samplers, is_dedicated


def _megatron_from_plan(machine: TargetMachine, shape: ModelShape, workers: int, checkpointing: bool) -> MegatronConfig:
    """Choose Megatron's sizes for a trainer that has no FSDP, if the recipe gives none."""
    planned = machine.resources
    tensor, context = planned.tensor_parallel or 1, planned.sequence_parallel or 1
    gpus = max(1, workers // context)
    chosen = megatron.choose_sizes(shape, machine.parameters, gpus, min(machine.gpus_per_node, gpus), machine.gpu_bytes)
    changes = {"context_parallel_size": context, "recompute_granularity": "full" if checkpointing else None}
    if tensor > chosen.tensor_model_parallel_size * chosen.pipeline_model_parallel_size:
        changes |= {"tensor_model_parallel_size": tensor, "pipeline_model_parallel_size": 1}
    offloads = not machine.fits or "optimizer" in (planned.offloaded_parts() or ())
    sizes = chosen.model_copy(update=changes | {"optimizer_offload": offloads})
    megatron.check_sizes_fit_model(sizes, shape)
    return sizes


def _with_expert_parallel(
    report: CompatibilityReport, backends: TrainerBackends, sizes: MegatronConfig | None, shape: ModelShape
) -> MegatronConfig | None:
    """Pass a pinned `resources.expert_parallel` on to Megatron, or refuse it if the job does not use Megatron."""
    size, key = report.recipe.resources.expert_parallel or 1, "resources.expert_parallel"
    if size == 1:
        return sizes
    if sizes is None:
        remedy = f"Remove this key{', or set export.megatron.expert_model_parallel_size' if backends.megatron else ''}."
        raise InputError(f"{report.trainer} would use FSDP, which does not divide the experts.", key=key, remedy=remedy)
    if sizes.expert_model_parallel_size not in (1, size):
        problem = f"it is {size}, and export.megatron.expert_model_parallel_size is {sizes.expert_model_parallel_size}."
        raise InputError(problem, key=key, remedy="Remove one of the two.")
    # As in trimtab, each GPU has whole experts, unless the recipe says otherwise.
    changes = {
        "expert_model_parallel_size": size,
        "expert_tensor_parallel_size": sizes.expert_tensor_parallel_size or 1,
    }
    sizes = sizes.model_copy(update=changes)
    megatron.check_sizes_fit_model(sizes, shape)
    return sizes


def _note_unused_sizes(report: CompatibilityReport, backends: TrainerBackends, sizes: MegatronConfig | None) -> None:
    pinned = report.recipe.resources
    for name, is_used in {"tensor_parallel": sizes, "sequence_parallel": sizes or backends.ulysses}.items():
        report.note(f"resources.{name}", "does not split it this way", not is_used and (getattr(pinned, name) or 1) > 1)
    if sizes and report.recipe.export.megatron:
        names = ("sharding", "tensor_parallel", "sequence_parallel", "checkpointing", "offload")
        overruled = [name for name in names if getattr(pinned, name)]
        report.note("resources", f"follows export.megatron in place of {', '.join(overruled)}", overruled)


def _choose_grid(
    machine: TargetMachine, max_gpus: int, batch: int, *, multiple: int, replica: int, fill_nodes: bool
) -> tuple[int, int]:
    """Return the nodes and the learners per node: as many learners as divide the batch evenly, on the fewest nodes."""
    grids = [
        (nodes, per_node)
        for nodes in range(1, machine.nodes + 1)
        for per_node in range(1, machine.gpus_per_node + 1)
        if (gpus := nodes * per_node) <= max_gpus and gpus % multiple == 0 and batch % (gpus // replica) == 0
        if nodes == 1 or per_node == machine.gpus_per_node or not fill_nodes
    ]
    if not grids:
        raise InputError(
            f"The parallel sizes need a multiple of {multiple} GPUs, spread evenly over nodes, and an update's {batch} "
            f"sequences must divide among their replicas. No such layout has at most {plural(max_gpus, 'GPU')}.",
            remedy="Change the sizes or algorithm.rows_per_step, or name another machine with --machine.",
        )
    return max(grids, key=lambda grid: (math.prod(grid), grid[1]))


def _sampler_parallel(machine: TargetMachine, shape: ModelShape, gpus: int) -> int:
    """Return the sampler's tensor parallel size: the plan's, or else the smallest that holds the weights in 16 bits."""
    common = math.gcd(gpus, shape.heads, machine.gpus_per_node)
    needed = 2 * machine.parameters / (_SAMPLER_WEIGHTS_FRACTION * machine.gpu_bytes) if machine.parameters else 0
    least = machine.resources.sampler_parallel or needed
    return next((size for size in range(1, common) if common % size == 0 and size >= least), common)
