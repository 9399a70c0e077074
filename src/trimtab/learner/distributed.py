"""A learner and a teacher as one rank of several. All ranks make the same calls, and each gets the whole result."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from trimtab.core.protocols import Loss, LossInputs
from trimtab.core.records import Floats, LearnerConfig, Sample
from trimtab.core.settings import LearnerSettings
from trimtab.learner.batching import micro_batches_for_rank
from trimtab.learner.checkpoint import LearnerCheckpoint
from trimtab.learner.gradient_check import GradientCheck
from trimtab.learner.learner import LocalLearner, Statistics
from trimtab.learner.offload import OffloadedTensor, OffloadStoreFactory, make_host_store
from trimtab.learner.schedule import LRSchedule
from trimtab.learner.scoring import LocalTeacher, by_sample, copied_in, swapped_in
from trimtab.parallel.fsdp import GradientArrivals
from trimtab.parallel.mesh import Mesh
from trimtab.parallel.save import write_model
from trimtab.parallel.sharded_model import ShardedModel

_FILLER = Sample(np.zeros(2, dtype=np.int64), np.array([False, True]))
"""What a rank with nothing left runs, since the others need its shards at every layer."""


class DistributedLearner(LocalLearner):
    def __init__(
        self,
        part: ShardedModel,
        schedule: LRSchedule,
        settings: LearnerSettings,
        duties: LearnerConfig,
        make_store: OffloadStoreFactory = make_host_store,
    ) -> None:
        self.part, mesh = part, part.mesh
        super().__init__(part.policy, schedule, settings, duties, make_store)
        self._forward, self._device = part, mesh.device
        self._gradient_check = GradientCheck(part.policy, partial(_on_any_rank, mesh))
        self._arrivals = GradientArrivals(part.policy) if mesh.sharding else None
        self.optimizer.total_norm = part.add_up
        part.on_gradients(self.optimizer.accumulate)
        for name in part.masters.keys() & self._parameters.keys():
            self.optimizer.restore("weights", name, part.masters.pop(name))
        held = {name: part.holdings[name].piece for name in self._parameters}
        written = {name: piece for name, piece in held.items() if part.speaks_for(name)}
        writers = mesh.everyone if mesh.sharding else mesh.tensor
        self._files = LearnerCheckpoint(duties.prefix, held, written, mesh.rank, writers.size)

    def whole_weights(self) -> Iterator[dict[str, Tensor]]:
        """Those that training changes, a bucket at a time. `weights` has only this rank's pieces."""
        return self.part.gathered(self._policy.trainable(), self._parameters.__getitem__)

    def export(self, folder: Path) -> None:
        """The first rank writes."""
        part, is_first = self.part, self.part.mesh.rank == 0
        if part.mesh.holds_whole_model:
            if is_first:
                super().export(folder)
        elif self._policy.has_adapter:
            masters = self.optimizer.state["weights"]
            wholes = part.gathered(self._policy.trainable(), lambda name: masters[name].get(), torch.float32)
            adapter = {name: tensor.cpu() for bucket in wholes for name, tensor in bucket.items() if is_first}
            if is_first:
                self._write_adapter(folder, adapter)
        else:
            write_model(part, folder)

    def micro_batches(self, samples: Sequence[Sample]) -> list[list[int]]:
        return _rounds(self.part, samples, self._settings, pairs=self._duties.pairs)

    def _trainable(self) -> dict[str, nn.Parameter]:
        return self.part.trainable()

    def _score(self, samples: Sequence[Sample]) -> list[Floats]:
        return _score(self.part, samples, self.micro_batches(samples), self._duties.temperature)

    def _with_weights(self, others: Mapping[str, OffloadedTensor]) -> AbstractContextManager[None]:
        return (copied_in if self.part.mesh.sharding else swapped_in)(self._parameters, others)

    def _weights_with_gradient(self) -> Collection[str]:
        return self._arrivals.names if self._arrivals else super()._weights_with_gradient()

    def _backward(self, samples: Sequence[Sample], loss: Loss, scale: float) -> tuple[Tensor, Statistics]:
        mesh = self.part.mesh
        if self._arrivals:
            self._arrivals.names.clear()
        total, statistics = super()._backward(samples, loss, scale / mesh.row.size)
        mesh.data.add_up([total], mesh.device)
        return total, statistics

    def _learn_from(self, samples: Sequence[Sample], loss: Loss, scale: float) -> tuple[Tensor, dict[str, Tensor]]:
        return super()._learn_from(samples or [_FILLER], loss if samples else _no_loss, scale)

    def _reported(self, statistics: Statistics) -> dict[str, Floats]:
        shares = self.part.mesh.collect(super()._reported(statistics))
        names = dict.fromkeys(name for share in shares for name in share)
        return {name: np.concatenate([share[name] for share in shares if name in share]) for name in names}


class DistributedTeacher(LocalTeacher):
    def __init__(
        self,
        part: ShardedModel,
        settings: LearnerSettings,
        *,
        temperature: float,
        make_store: OffloadStoreFactory = make_host_store,
    ) -> None:
        """Sharded weights are offloaded by FSDP2."""
        own = replace(settings, offload=()) if part.mesh.sharding else settings
        super().__init__(part.policy, own, temperature=temperature, make_store=make_store)
        self.part = part

    def _score(self, samples: Sequence[Sample], temperature: float) -> list[Floats]:
        return _score(self.part, samples, _rounds(self.part, samples, self._settings, pairs=False), temperature)


def _on_any_rank(mesh: Mesh, flags: list[bool]) -> list[bool]:
    counts = torch.tensor(flags, dtype=torch.int32, device=mesh.device)
    mesh.everyone.add_up([counts], mesh.device)
    return counts.bool().tolist()


def _rounds(
    part: ShardedModel, samples: Sequence[Sample], settings: LearnerSettings, *, pairs: bool
) -> list[list[int]]:
    packed, data = part.policy.capabilities.prefix_tree, part.mesh.data
    return micro_batches_for_rank(
        samples, settings, data.size, data.rank, packed=packed, pairs=pairs, sharding=part.mesh.sharding
    )


@torch.no_grad()
def _score(
    part: ShardedModel, samples: Sequence[Sample], micro_batches: list[list[int]], temperature: float
) -> list[Floats]:
    own = [
        (numbers, part([samples[number] for number in numbers] or [_FILLER], temperature).cpu().numpy())
        for numbers in micro_batches
    ]
    part.rest()
    return by_sample(samples, (found for share in part.mesh.collect(own) for found in share))


def _no_loss(outputs: Tensor, inputs: LossInputs) -> tuple[Tensor, dict[str, Tensor]]:
    return outputs.sum() * 0, {}
