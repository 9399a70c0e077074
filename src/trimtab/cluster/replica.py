"""A whole model for sampling, on a device whose learner holds only a part."""

from collections.abc import Mapping

import torch
from torch import Tensor

from trimtab.core.protocols import Sampler
from trimtab.core.records import Completion, GenerationRequest
from trimtab.hardware.devices import release_cached_memory
from trimtab.models.policy import Policy


class Replica:
    """Asleep, it leaves the device to the learner. Frozen weights wait on the host, and the rest come anew anyway."""

    def __init__(self, policy: Policy, sampler: Sampler) -> None:
        self._sampler, self._device = sampler, policy.device
        self._trainable = {parameter: parameter.shape for parameter in policy.trainable().values()}
        self._frozen = {p: p.data.cpu() for p in policy.parameters() if not p.requires_grad}
        self.sleep()

    async def generate(self, request: GenerationRequest) -> Completion:
        return await self._sampler.generate(request)

    def forget(self, episode: tuple[int, ...]) -> None:
        self._sampler.forget(episode)

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        self._sampler.load_weights(weights)

    def sleep(self) -> None:
        self._sampler.sleep()
        for parameter in (*self._trainable, *self._frozen):
            parameter.data = parameter.data.new_empty(0)
        release_cached_memory(self._device.type)

    def wake(self) -> None:
        for parameter, shape in self._trainable.items():
            parameter.data = torch.empty(shape, dtype=parameter.dtype, device=self._device)
        for parameter, kept in self._frozen.items():
            parameter.data = kept.to(self._device)
        self._sampler.wake()
