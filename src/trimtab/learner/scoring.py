"""Forward passes without a gradient, and the teacher, which makes no others."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn

from trimtab.core.records import Floats, Knobs, Sample
from trimtab.learner.micro_batches import split
from trimtab.learner.offload import Kept, Shelves, in_host_memory
from trimtab.models.policy import Policy


@torch.no_grad()
def score(
    policy: Policy, samples: Sequence[Sample], knobs: Knobs, temperature: float, *, pairs: bool = False
) -> list[Floats]:
    """`pairs` are cut as they are for a step, so that the two passes round alike."""
    scores = [np.zeros(len(sample.ids), dtype=np.float32) for sample in samples]
    for numbers in split(samples, knobs, packed=policy.fast, pairs=pairs):
        outputs = policy([samples[number] for number in numbers], temperature).cpu().numpy()
        for number in numbers:
            mask = samples[number].loss_mask
            scores[number][mask], outputs = np.split(outputs, [mask.sum()])
    return scores


@contextmanager
def swapped_in(parameters: Mapping[str, nn.Parameter], others: Mapping[str, Kept]) -> Iterator[None]:
    present = {name: parameters[name].data for name in others}
    try:
        for name, kept in others.items():
            parameters[name].data = kept.get()
        yield
    finally:
        for name, data in present.items():
            parameters[name].data = data


class Teacher:
    """Its weights are idle for most of a step, so they may wait off the device."""

    def __init__(self, policy: Policy, knobs: Knobs, *, temperature: float, shelves: Shelves = in_host_memory) -> None:
        self._policy, self._knobs, self._temperature = policy, knobs, temperature
        self._parameters, self._offloaded = dict(policy.named_parameters()), {}
        if "weights" in knobs.offload:
            shelf = shelves()
            for name, parameter in self._parameters.items():
                self._offloaded[name], parameter.data = shelf(parameter.data), parameter.new_empty(0)

    def score(self, samples: Sequence[Sample]) -> list[Floats]:
        with swapped_in(self._parameters, self._offloaded):
            return score(self._policy, samples, self._knobs, self._temperature)
