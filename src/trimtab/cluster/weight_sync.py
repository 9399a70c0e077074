"""Weights on their way from the first learner to the samplers: a bucket is one header and one flat broadcast."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from trimtab.core.protocols import Sampler
from trimtab.core.records import Completion, GenerationRequest
from trimtab.hardware.devices import release_cached_memory
from trimtab.models.policy import Policy

Bucket = Mapping[str, Tensor]


@torch.no_grad()
def send(link: Any, buckets: Iterable[Bucket], device: str) -> None:
    for bucket in buckets:
        for dtype in dict.fromkeys(tensor.dtype for tensor in bucket.values()):
            alike = {name: tensor for name, tensor in bucket.items() if tensor.dtype == dtype}
            header = json.dumps([str(dtype).removeprefix("torch."), {name: t.shape for name, t in alike.items()}])
            _broadcast(link, torch.tensor([len(header)], device=device))
            _broadcast(link, torch.tensor(list(header.encode()), dtype=torch.uint8, device=device))
            pieces = [tensor.to(device).reshape(-1) for tensor in alike.values()]
            _broadcast(link, torch.cat(pieces) if len(pieces) > 1 else pieces[0])
    _broadcast(link, torch.tensor([0], device=device))


def received(link: Any, device: str) -> Iterator[Bucket]:
    while length := int(_broadcast(link, torch.tensor([0], device=device))):
        header = _broadcast(link, torch.empty(length, dtype=torch.uint8, device=device))
        dtype, shapes = json.loads(bytes(header.tolist()))
        sizes = [math.prod(shape) for shape in shapes.values()]
        flat = _broadcast(link, torch.empty(sum(sizes), dtype=getattr(torch, dtype), device=device))
        yield {name: piece.view(shapes[name]) for name, piece in zip(shapes, flat.split(sizes), strict=True)}


def _broadcast(link: Any, tensor: Tensor) -> Tensor:
    link.broadcast(tensor, 0).wait()
    return tensor


class SamplerReplica:
    """Asleep, it leaves the device to the learner. Frozen weights wait on the host, and the rest come anew anyway."""

    def __init__(self, policy: Policy, sampler: Sampler) -> None:
        self._sampler, self._device = sampler, policy.device
        self._trainable = {parameter: parameter.shape for parameter in policy.trainable().values()}
        self._frozen = {p: p.data.cpu() for p in policy.parameters() if not p.requires_grad}
        self.sleep()

    async def generate(self, request: GenerationRequest) -> Completion:
        return await self._sampler.generate(request)

    def end_episode(self, episode: tuple[int, ...]) -> None:
        self._sampler.end_episode(episode)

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
