"""The tensors of the models on one learner rank: the policy, and any critic or teacher."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache

from trimtab.core.settings import ExecutionSettings, ParallelDims
from trimtab.job.job import Job, ModelRole
from trimtab.planner.trace import queries as q
from trimtab.planner.trace.cache import CachedDryRun
from trimtab.planner.workload import Workload

Formula = Callable[[ModelRole, q.ModelStats], q.MemoryEstimator]


class ModelEstimator:
    """One model's stats and memoized memory estimates, which come from dry runs unless a `formula` is given."""

    def __init__(self, model: ModelRole, formula: Formula | None) -> None:
        dry_run = CachedDryRun(model)
        estimator = formula(model, dry_run.stats) if formula else dry_run
        self.stats = dry_run.stats
        self.is_trained = model.role != "teacher"
        self.check_layout = dry_run.check_layout
        self.learner_memory = cache(estimator.learner_memory)
        self.sampler_memory = cache(estimator.sampler_memory)
        self.vision_memory = cache(estimator.vision_memory)


class LearnerTensors:
    """Adds up the tensors of all of a job's models on one rank, for any layout."""

    def __init__(self, job: Job, formula: Formula | None) -> None:
        self._job = job
        self.by_role = {role: ModelEstimator(model, formula) for role, model in job.roles().items()}
        self.policy = self.by_role["policy"]

    def check_layout(self, dims: ParallelDims) -> None:
        """Raise `InputError` if one of the models cannot be split in this way."""
        if dims.workers > 1:
            # The number of replicas does not matter, so many layouts share one cached result.
            workers = math.lcm(dims.model_parallel_size, dims.expert_parallel)
            group = replace(dims, workers=workers, sampler_devices=0, sampler_parallel=1)
            for model in self.by_role.values():
                model.check_layout(group)

    def trainable(self, dims: ParallelDims) -> int:
        return sum(model.stats.trainable_per_rank(dims) for model in self.by_role.values() if model.is_trained)

    def offloaded_table_bytes(self, dims: ParallelDims, offload: tuple[str, ...]) -> int:
        """Return the size of the policy's embedding table if it is offloaded, which only a run on one GPU does."""
        if "weights" not in offload or self._job.budget.shares_host_memory or self._job.uses_ray(dims):
            return 0
        return self.policy.stats.movable_table_bytes

    def offloads_shards(self, dims: ParallelDims, offload: tuple[str, ...]) -> bool:
        return "weights" in offload and self._job.offloads_shards(dims)

    def loading_bytes(self, dims: ParallelDims, offload: tuple[str, ...]) -> int:
        """Return the most weights that are on the device while the models load."""
        models = self.by_role.values()
        teacher = sum(model.stats.weight_bytes_per_rank(dims) for model in models if not model.is_trained)
        trained = sum(model.stats.weight_bytes_per_rank(dims) for model in models if model.is_trained)
        trained -= self._shared_bytes(dims)
        if dims.is_replicated:  # A teacher loads first, and if it is offloaded, it is gone before the others load.
            return max(trained, teacher) if "weights" in offload else trained + teacher
        # One layer at a time is read whole before it is split. FSDP2 also reads all the other weights whole.
        unsplit = max(_layer_at_load(m.stats, dims) + m.stats.non_layer_bytes * dims.is_sharded for m in models)
        return unsplit if self.offloads_shards(dims, offload) else unsplit + trained + teacher

    def memory(self, work: Workload, settings: ExecutionSettings, *, backward: bool = True) -> q.LearnerMemory:
        """Return the memory of all the models. They take turns, so only one at a time is above its resting memory."""
        backward = backward and self._job.trains
        models = [self._model_memory(m, work, settings, backward and m.is_trained) for m in self.by_role.values()]
        table = self.offloaded_table_bytes(settings.dims, settings.learner.offload)
        resting = add_bytes(*(model.resting for model in models))
        resting -= Counter(weights=self._shared_bytes(settings.dims) + table)
        learn = max((Counter(model.learn) - Counter(model.resting) for model in models), key=Counter.total)
        optimizer = max((Counter(model.optimizer) - Counter(model.resting) for model in models), key=Counter.total)
        return q.LearnerMemory(
            resting=dict(resting),
            learn=dict(resting + learn),
            optimizer=dict(resting + optimizer),
            offloaded_bytes=table + sum(model.offloaded_bytes for model in models),
            offloaded_state=table + sum(model.offloaded_state for model in models),
        )

    def _model_memory(
        self, model: ModelEstimator, work: Workload, settings: ExecutionSettings, backward: bool
    ) -> q.LearnerMemory:
        dims, learner = settings.dims, settings.learner
        packed = model.stats.capabilities.prefix_tree
        shape = work.worst_micro_batch(learner.micro_batch_tokens, packed=packed)
        query = q.LearnerQuery(
            shape if model.stats.takes_images else replace(shape, image_lengths=()),
            backward=backward,
            accumulates=backward and work.may_accumulate(learner.micro_batch_tokens, packed=packed),
            checkpointing=backward and learner.checkpointing,
            offload=learner.offload,
            sequence_parallel=dims.sequence_parallel,
            tensor_parallel=dims.tensor_parallel,
            expert_parallel=dims.expert_parallel,
        )
        if not dims.is_sharded:
            return _with_vision_encoder(model, query)
        on_host = self.offloads_shards(dims, learner.offload)
        # What FSDP2 offloads is traced on the device, and a sharded teacher is offloaded in no other way.
        offload = tuple(part for part in query.offload if model.is_trained and (part == "activations" or not on_host))
        unsharded = _with_vision_encoder(model, replace(query, accumulates=backward, offload=offload))
        return _with_fsdp(unsharded, query, model.stats, dims, on_host=on_host)

    def _shared_bytes(self, dims: ParallelDims) -> int:
        """A critic that starts from the policy's model shares its frozen weights, unless they are split."""
        is_shared = "critic" in self.by_role and "critic" not in self._job.other_models and dims.is_replicated
        return self.policy.stats.frozen_bytes if is_shared else 0


def _with_vision_encoder(model: ModelEstimator, query: q.LearnerQuery) -> q.LearnerMemory:
    """Return the decoder's memory together with the vision encoder's, which runs first, on one image at a time."""
    memory, shape = model.learner_memory(query), query.micro_batch
    if not shape.image_lengths:
        return memory
    backward = query.backward and model.stats.trains_vision_encoder
    image = model.vision_memory(q.VisionQuery(shape.image_lengths[0], backward, backward and query.checkpointing))
    samples = sum(map(len, shape.completions))
    images = max(1, min(shape.packed_tokens // shape.image_lengths[0], len(shape.image_lengths) * samples))
    in_decoder = memory.learn.get("activations", 0) + images * image.saved_for_backward
    in_encoder = image.peak + (images - 1) * (image.saved_for_backward + image.embeddings)
    return replace(memory, learn=memory.learn | {"activations": max(in_decoder, in_encoder)})


def _with_fsdp(
    unsharded: q.LearnerMemory, query: q.LearnerQuery, stats: q.ModelStats, dims: ParallelDims, *, on_host: bool
) -> q.LearnerMemory:
    """Return a rank's memory under FSDP2, from a trace without sharding in which the gradients already existed.

    FSDP2 frees a weight by resizing its storage, which a trace cannot see, so its buffers are calculated here. Each
    layer is an FSDP unit. The other weights form the root unit, which stays gathered throughout a pass. With
    `on_host`, the shards are offloaded to host memory.
    """
    whole = replace(dims, sharding=False)
    weight_share = stats.weight_bytes_per_rank(dims) / stats.weight_bytes_per_rank(whole)
    trained_share = stats.trainable_per_rank(dims) / stats.trainable_per_rank(whole) if stats.trainable else 0.0
    shares = {"weights": weight_share, "gradients": trained_share, "optimizer": trained_share}

    def shards(usage: q.TensorBytes) -> Counter[str]:
        return Counter({kind: round(usage.get(kind, 0) * share) for kind, share in shares.items()})

    def on_device(usage: q.TensorBytes) -> Counter[str]:
        return Counter() if on_host else shards(usage)

    root, (layer, layer_trainable) = stats.non_layer_bytes, _largest_unit(stats, dims, on_host=on_host)
    # A unit's gradient is unsharded until it has been reduce-scattered through a float32 buffer.
    per_gradient = stats.dtype_bytes + 4 if query.backward else 0
    early = on_device(unsharded.learn if query.accumulates else unsharded.learn | {"gradients": 0})
    # A unit is all-gathered into a buffer and copied out of it, while the next one is prefetched.
    at_start = early + Counter(weights=2 * root + 2 * layer)
    in_layer = early + Counter(
        weights=root + 3 * layer,
        gradients=per_gradient * layer_trainable,
        activations=unsharded.learn.get("activations", 0),
    )
    # Tied embeddings get two gradients, which are then added. The root is freed before its gradient is reduced.
    root_trainable = stats.non_layer_trainable if query.backward else 0
    copies = 2 if root_trainable < 2 * stats.vocab_size * stats.hidden_size else 1
    at_end = on_device(unsharded.learn) + Counter(weights=root, gradients=copies * stats.dtype_bytes * root_trainable)
    reducing = on_device(unsharded.learn) + Counter(
        gradients=round((per_gradient + 4 * trained_share) * root_trainable)
    )
    learn = max(at_start, in_layer, at_end, reducing, key=Counter.total)
    optimizer = on_device(unsharded.optimizer)
    optimizer["activations"] = 0 if on_host else round(unsharded.optimizer.get("activations", 0) * trained_share)
    state = round(unsharded.offloaded_state * trained_share) + (shards(unsharded.optimizer).total() if on_host else 0)
    offloaded = unsharded.offloaded_bytes - unsharded.offloaded_state + state
    return q.LearnerMemory(dict(on_device(unsharded.resting)), dict(learn), dict(optimizer), offloaded, state)


def _layer_at_load(stats: q.ModelStats, dims: ParallelDims) -> int:
    """Return the bytes of one layer as a rank reads it. Only QLoRA reads the experts of other ranks."""
    routed = stats.routed
    if dims.expert_parallel == 1 or not routed.layers or stats.largest_quantized:
        return stats.layer_bytes
    return routed.other_layer_bytes + routed.bytes // routed.layers // dims.expert_parallel


def _largest_unit(stats: q.ModelStats, dims: ParallelDims, *, on_host: bool) -> tuple[int, int]:
    """Return the bytes and the trainable parameters that FSDP2 gathers for one layer."""
    routed = stats.routed
    if dims.expert_parallel == 1 or not routed.layers:
        return stats.layer_bytes // dims.tensor_parallel, stats.layer_trainable // dims.tensor_parallel
    if not dims.shards_experts(offloaded=on_host):
        return routed.other_layer_bytes, routed.other_layer_trainable
    parts = routed.layers * dims.expert_parallel
    return routed.other_layer_bytes + routed.bytes // parts, routed.other_layer_trainable + routed.trainable // parts


def add_bytes(*usages: Mapping[str, int]) -> Counter[str]:
    """Add up sizes by name, and leave out those that come to zero."""
    total = Counter[str]()
    for usage in usages:
        total.update(usage)
    return +total
