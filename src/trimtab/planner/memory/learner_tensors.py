"""The models that a worker holds, and their tensors under a layout."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import cache

from trimtab.core.settings import ExecutionSettings, ParallelDims
from trimtab.job.job import Job, ModelRole
from trimtab.planner.memory.fsdp import sharded
from trimtab.planner.trace import queries as q
from trimtab.planner.trace.cache import Answers
from trimtab.planner.workload import Workload

StandIn = Callable[[ModelRole, q.ModelStats], q.Oracle]


class Model:
    def __init__(self, subject: ModelRole, stand_in: StandIn | None) -> None:
        answers = Answers(subject)
        self.stats, self.trains = answers.stats(), subject.role != "teacher"
        oracle = stand_in(subject, self.stats) if stand_in else answers
        self.learning, self.sampling, self.seeing = cache(oracle.learning), cache(oracle.sampling), cache(oracle.seeing)
        self.refusal = cache(answers.refusal)

    def weight_bytes(self, layout: ParallelDims) -> int:
        return layout.per_rank(self.stats.outer_bytes, self.stats.weight_bytes)

    def trainable(self, layout: ParallelDims) -> int:
        return layout.per_rank(self.stats.outer_trainable, self.stats.trainable) * self.trains


class HeldModels:
    def __init__(self, job: Job, stand_in: StandIn | None) -> None:
        """A `stand_in` answers in place of traces."""
        self._job = job
        self.by_role = {role: Model(subject, stand_in) for role, subject in job.roles().items()}
        self.policy = self.by_role["policy"]

    def refusal(self, layout: ParallelDims) -> str | None:
        """Why one of them cannot be split so."""
        if layout.workers == 1:
            return None
        team = ParallelDims(
            layout.model_parallel_size, layout.sharding, layout.sequence_parallel, layout.tensor_parallel
        )
        return next(filter(None, (model.refusal(team) for model in self.by_role.values())), None)

    def trainable(self, layout: ParallelDims) -> int:
        return sum(model.trainable(layout) for model in self.by_role.values())

    def table_on_host(self, layout: ParallelDims, offload: tuple[str, ...]) -> int:
        """The bytes of the policy's embedding table, if offloading moves it. Only a run on one card does that."""
        job = self._job
        if "weights" not in offload or job.budget.shares_host_memory or job.uses_ray(layout):
            return 0
        return self.policy.stats.movable_table_bytes

    def loaded_bytes(self, layout: ParallelDims, offload: tuple[str, ...]) -> int:
        """A teacher is loaded first, and if it is offloaded, leaves before the others come."""
        models = self.by_role.values()
        trained = sum(model.weight_bytes(layout) for model in models if model.trains) - self._shared_bytes(layout)
        teacher = sum(model.weight_bytes(layout) for model in models if not model.trains)
        if layout.is_replicated:
            return max(trained, teacher) if "weights" in offload else trained + teacher
        # What is outside the layers is read whole, and so is one layer at a time.
        uncut = max(model.stats.outer_bytes * layout.is_sharded + model.stats.layer_bytes for model in models)
        return uncut + (trained + teacher) * (not self._is_away(layout, offload))

    def learned(self, work: Workload, settings: ExecutionSettings, *, backward: bool = True) -> q.Learned:
        """The models take turns, so each is at work while the others rest."""
        each = [self._learned(model, work, settings, backward and model.trains) for model in self.by_role.values()]
        layout = settings.dims
        table = self.table_on_host(layout, settings.learner.offload)
        resting = added(*(one.resting for one in each)) - Counter(weights=self._shared_bytes(layout) + table)

        def fullest(usages: list[q.Usage]) -> q.Usage:
            extras = [Counter(usage) - Counter(one.resting) for usage, one in zip(usages, each, strict=True)]
            return dict(resting + max(extras, key=Counter.total))

        peaks = fullest([one.learn for one in each]), fullest([one.optimizer for one in each])
        offloaded_bytes = table + sum(one.offloaded_bytes for one in each)
        offloaded_state = table + sum(one.offloaded_state for one in each)
        return q.Learned(dict(resting), *peaks, offloaded_bytes, offloaded_state)

    def _learned(self, model: Model, work: Workload, settings: ExecutionSettings, backward: bool) -> q.Learned:
        layout, learner = settings.dims, settings.learner
        budget, packed = learner.micro_batch_tokens, model.stats.capabilities.prefix_tree
        shape = work.worst_micro_batch(budget, packed=packed)
        how = (work.needs_several(budget, packed=packed), learner.checkpointing, True) if backward else (False,) * 3
        question = q.Learning(shape, *how, learner.offload, layout.sequence_parallel, layout.tensor_parallel)
        if not layout.is_sharded:
            return _with_vision_encoder(model, question)
        away = self._is_away(layout, learner.offload)
        # What FSDP2 offloads is traced in place, and a sharded teacher is offloaded in no other way.
        offload = tuple(part for part in learner.offload if model.trains and (part == "activations" or not away))
        whole = _with_vision_encoder(model, replace(question, several=backward, offload=offload))
        return sharded(whole, question, model.stats, layout, away=away)

    def _is_away(self, layout: ParallelDims, offload: tuple[str, ...]) -> bool:
        return "weights" in offload and self._job.offloads_shards(layout)

    def _shared_bytes(self, layout: ParallelDims) -> int:
        """A critic that starts from the policy's model shares its frozen weights, unless they are split."""
        is_twin = "critic" in self.by_role and "critic" not in self._job.other_models and layout.is_replicated
        return self.policy.stats.frozen_bytes * is_twin


def _with_vision_encoder(model: Model, question: q.Learning) -> q.Learned:
    """The tower runs before the decoder, a picture at a time."""
    found, shape = model.learning(question), question.micro_batch
    if not shape.image_lengths:
        return found
    trains = question.backward and model.stats.trains_vision_encoder
    seen = model.seeing(q.Seeing(shape.image_lengths[0], trains, trains and question.checkpointing))
    images = max(
        1, min(shape.packed // shape.image_lengths[0], len(shape.image_lengths) * sum(map(len, shape.completions)))
    )
    activations = max(
        found.learn.get("activations", 0) + images * seen.kept,
        seen.peak + (images - 1) * (seen.kept + seen.embedding_bytes),
    )
    return replace(found, learn=found.learn | {"activations": activations})


def added(*usages: q.Usage) -> Counter[str]:
    total = Counter[str]()
    for usage in usages:
        total.update(usage)
    return +total
