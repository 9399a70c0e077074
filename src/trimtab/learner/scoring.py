"""Forward passes without a gradient, and the teacher, which makes no others."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn

from trimtab.core.records import Floats, Sample
from trimtab.core.settings import LearnerSettings
from trimtab.learner.batching import split_micro_batches
from trimtab.learner.offload import OffloadedTensor, OffloadStoreFactory, make_host_store
from trimtab.models.policy import Policy


@torch.no_grad()
def score(
    policy: Policy, samples: Sequence[Sample], settings: LearnerSettings, temperature: float, *, pairs: bool = False
) -> list[Floats]:
    """`pairs` are cut as they are for a step, so that the two passes round alike."""
    parts = split_micro_batches(samples, settings, packed=policy.capabilities.prefix_tree, pairs=pairs)
    return by_sample(samples, ((part, policy([samples[n] for n in part], temperature).cpu().numpy()) for part in parts))


def by_sample(samples: Sequence[Sample], found: Iterable[tuple[list[int], Floats]]) -> list[Floats]:
    """`found` has each micro-batch's numbers and outputs."""
    scores = [np.zeros(len(sample.ids), dtype=np.float32) for sample in samples]
    for numbers, outputs in found:
        for number in numbers:
            mask = samples[number].loss_mask
            scores[number][mask], outputs = np.split(outputs, [mask.sum()])
    return scores


@contextmanager
def swapped_in(parameters: Mapping[str, nn.Parameter], others: Mapping[str, OffloadedTensor]) -> Iterator[None]:
    present = {name: parameters[name].data for name in others}
    try:
        for name, kept in others.items():
            parameters[name].data = kept.get()
        yield
    finally:
        for name, data in present.items():
            parameters[name].data = data


@contextmanager
def copied_in(parameters: Mapping[str, nn.Parameter], others: Mapping[str, OffloadedTensor]) -> Iterator[None]:
    """As `swapped_in`, for storage that something else holds on to."""
    present = {name: parameters[name].data.clone() for name in others}
    try:
        for name, kept in others.items():
            parameters[name].data.copy_(kept.get())
        yield
    finally:
        for name, data in present.items():
            parameters[name].data.copy_(data)


class LocalTeacher:
    """Its weights are idle for most of a step, so they may wait off the device."""

    def __init__(
        self,
        policy: Policy,
        settings: LearnerSettings,
        *,
        temperature: float,
        make_store: OffloadStoreFactory = make_host_store,
    ) -> None:
        self._policy, self._settings, self._temperature = policy, settings, temperature
        self._parameters, self._offloaded = dict(policy.named_parameters()), {}
        if "weights" in settings.offload:
            shelf = make_store()
            for name, parameter in self._parameters.items():
                self._offloaded[name], parameter.data = shelf(parameter.data), parameter.new_empty(0)

    def score(self, samples: Sequence[Sample], *, temperature: float | None = None) -> list[Floats]:
        with swapped_in(self._parameters, self._offloaded):
            return self._score(samples, temperature or self._temperature)

    def _score(self, samples: Sequence[Sample], temperature: float) -> list[Floats]:
        return score(self._policy, samples, self._settings, temperature)
