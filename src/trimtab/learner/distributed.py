"""The learner and the teacher as one rank of a mesh.

Every rank gets the same call with the whole mini-batch, computes its own share, and returns the whole result.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from trimtab.core.protocols import Loss, LossInputs
from trimtab.core.records import Floats, LearnerConfig, Sample
from trimtab.core.settings import LearnerSettings
from trimtab.learner.batching import Batches, micro_batches_for_rank
from trimtab.learner.checkpoint import LearnerCheckpoint
from trimtab.learner.gradient_check import GradientCheck
from trimtab.learner.learner import LocalLearner, MicroBatchStatistics
from trimtab.learner.offload import OffloadedTensor, OffloadStoreFactory, make_host_store
from trimtab.learner.schedule import LRSchedule
from trimtab.learner.scoring import LocalTeacher, scatter_scores, swap_weights
from trimtab.parallel.fsdp import GradientTracker
from trimtab.parallel.mesh import Mesh
from trimtab.parallel.save import save_sharded_model
from trimtab.parallel.sharded_model import ShardedModel
from trimtab.recipe.user_function import UserFunctionError

_DUMMY_SAMPLE = Sample(np.zeros(2, dtype=np.int64), np.array([False, True]))
"""What a rank runs for an empty micro-batch, since the other ranks need its shards or experts at every layer."""


class DistributedLearner(LocalLearner):
    """A learner that holds, updates and saves one rank's slices of the weights."""

    def __init__(
        self,
        model: ShardedModel,
        schedule: LRSchedule,
        settings: LearnerSettings,
        config: LearnerConfig,
        make_store: OffloadStoreFactory = make_host_store,
    ) -> None:
        self.model = model
        self._mesh = mesh = model.mesh
        super().__init__(model.policy, schedule, settings, config, make_store)
        self._device = mesh.device
        self._gradient_check = GradientCheck(model.policy, partial(_any_rank, mesh))
        self._gradient_tracker = GradientTracker(model.policy) if mesh.sharding else None
        self.optimizer.total_norm = model.reduce_gradients
        model.register_gradient_hook(self.optimizer.accumulate)
        for name in model.master_weights.keys() & self._parameters.keys():
            self.optimizer.restore("weights", name, model.master_weights.pop(name))
        slices = {name: model.shard_specs[name].slice for name in self._parameters}
        owned = {name: slices[name] for name in slices if model.is_owner(name)}
        writers = mesh.dims.workers if mesh.sharding else mesh.tensor.size * mesh.expert.size
        self._checkpoint = LearnerCheckpoint(config.prefix, slices, owned, mesh.rank, writers)

    def gather_weights(self) -> Iterator[dict[str, Tensor]]:
        """Yield the whole trainable weights in buckets, for a weight sync. `weights` has only this rank's slices."""
        return self.model.gather(self._policy.trainable(), self._parameters.__getitem__)

    def export(self, folder: Path) -> None:
        """Gather the weights on all ranks, and write the model on the first."""
        is_first = self._mesh.rank == 0
        if self._mesh.holds_whole_model:
            if is_first:
                super().export(folder)
        elif self._policy.has_adapter:
            masters = self.optimizer.state["weights"]
            buckets = self.model.gather(self._policy.trainable(), lambda name: masters[name].get(), torch.float32)
            adapter = {name: tensor.cpu() for bucket in buckets for name, tensor in bucket.items() if is_first}
            if is_first:
                self._write_adapter(folder, adapter)
        else:
            save_sharded_model(self.model, folder)

    def roll_back(self) -> None:
        if not _any_rank(self._mesh, [not self._rollback.has_copy])[0]:
            super().roll_back()

    def micro_batches(self, samples: Sequence[Sample]) -> Batches:
        return _own_micro_batches(self.model, samples, self._settings, pairs=self._config.pairs)

    def _trainable(self) -> dict[str, nn.Parameter]:
        return self.model.trainable()

    def _score(self, samples: Sequence[Sample], *, entropy: bool = False) -> list[Floats]:
        batches = self.micro_batches(samples)
        return _score_and_gather(self.model, samples, batches, self._config.temperature, entropy=entropy)

    def _use_weights(self, weights: Mapping[str, OffloadedTensor]) -> AbstractContextManager[None]:
        return swap_weights(self._parameters, weights, in_place=self._mesh.sharding)

    def _weights_with_gradient(self) -> Collection[str]:
        return self._gradient_tracker.names if self._gradient_tracker else super()._weights_with_gradient()

    def _backward(self, samples: Sequence[Sample], loss: Loss, scale: float) -> tuple[Tensor, MicroBatchStatistics]:
        if self._gradient_tracker:
            self._gradient_tracker.names.clear()
        failures: list[UserFunctionError] = []

        def loss_or_zero(outputs: Tensor, inputs: LossInputs) -> tuple[Tensor, dict[str, Tensor]]:
            """A rank whose loss fails goes on with the others, which would otherwise wait for it in a collective."""
            try:
                return _zero_loss(outputs, inputs) if failures else loss(outputs, inputs)
            except UserFunctionError as error:
                failures.append(UserFunctionError(error.problem, key=error.key, remedy=error.remedy))
                return _zero_loss(outputs, inputs)

        # The ranks that share a micro-batch each take an equal fraction of its loss. See `trimtab.parallel`.
        total_loss, statistics = super()._backward(samples, loss_or_zero, scale / self._mesh.model_parallel.size)
        if _any_rank(self._mesh, [bool(failures)])[0]:
            raise next(chain.from_iterable(self._mesh.world.all_gather_object(failures)))
        self._mesh.data.all_reduce_([total_loss], self._device)
        return total_loss, statistics

    def _backward_micro_batch(
        self, samples: Sequence[Sample], loss: Loss, scale: float
    ) -> tuple[Tensor, dict[str, Tensor]]:
        if not samples:
            zero, _ = super()._backward_micro_batch([_DUMMY_SAMPLE], _zero_loss, scale)
            return zero, {}  # The dummy's token must not count in the experts' statistics.
        return super()._backward_micro_batch(samples, loss, scale)

    def _concat_statistics(self, statistics: MicroBatchStatistics) -> dict[str, Floats]:
        by_rank = self._mesh.data.all_gather_object(super()._concat_statistics(statistics))
        names = dict.fromkeys(chain.from_iterable(by_rank))
        return {name: np.concatenate([arrays[name] for arrays in by_rank if name in arrays]) for name in names}


class DistributedTeacher(LocalTeacher):
    """A teacher that holds one rank's slices of the weights."""

    def __init__(
        self,
        model: ShardedModel,
        settings: LearnerSettings,
        *,
        temperature: float,
        make_store: OffloadStoreFactory = make_host_store,
    ) -> None:
        if model.mesh.sharding:
            settings = replace(settings, offload=())  # FSDP2 offloads the shards itself.
        super().__init__(model.policy, settings, temperature=temperature, make_store=make_store)
        self.model = model

    def _score(self, samples: Sequence[Sample], temperature: float) -> list[Floats]:
        batches = _own_micro_batches(self.model, samples, self._settings, pairs=False)
        return _score_and_gather(self.model, samples, batches, temperature)


def _any_rank(mesh: Mesh, flags: list[bool]) -> list[bool]:
    counts = torch.tensor(flags, dtype=torch.int32, device=mesh.device)
    mesh.world.all_reduce_([counts], mesh.device)
    return counts.bool().tolist()


def _own_micro_batches(
    model: ShardedModel, samples: Sequence[Sample], settings: LearnerSettings, *, pairs: bool
) -> Batches:
    mesh, packed = model.mesh, model.policy.capabilities.prefix_tree
    in_lockstep = mesh.sharding or mesh.expert.size > 1
    return micro_batches_for_rank(
        samples, settings, mesh.data.size, mesh.data.rank, packed=packed, pairs=pairs, sharding=in_lockstep
    )


@torch.no_grad()
def _score_and_gather(
    model: ShardedModel, samples: Sequence[Sample], batches: Batches, temperature: float, *, entropy: bool = False
) -> list[Floats]:
    outputs = [
        (
            batch,
            model.policy([samples[i] for i in batch] or [_DUMMY_SAMPLE], temperature, entropy=entropy).cpu().numpy(),
        )
        for batch in batches
    ]
    model.reshard()
    return scatter_scores(samples, chain.from_iterable(model.mesh.data.all_gather_object(outputs)), entropy=entropy)


def _zero_loss(outputs: Tensor, inputs: LossInputs) -> tuple[Tensor, dict[str, Tensor]]:
    return outputs.sum() * 0, {}
