"""The weight sync between processes, and a map of every way in which weights reach a sampler.

Each starts at `Placement.sync_weights`, moves only the trainable weights, and ends in `Sampler.load_weights`.

One process    `LocalPlacement` (training/placement.py). The built-in sampler shares the learner's tensors.
Colocated Ray  `ClusterWorker.sync_weights_locally`. If each rank holds the whole model, the tensors are shared too.
               Otherwise the ranks gather them in buckets, which are copied into a `SamplerReplica`.
Split Ray      `ClusterWorker.broadcast_weights`. The learners gather the buckets, and the first one broadcasts them to
               the samplers with `send_weights` and `receive_weights`.
vLLM           Any of the three. Its `load_weights` then passes each bucket to vLLM's ranks through CUDA IPC, or an
               adapter through a folder (sampler/vllm/weight_sync.py).
"""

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
def send_weights(group: Any, buckets: Iterable[Bucket], device: str) -> None:
    """Broadcast each bucket as a header's length, the JSON header and one flat tensor. A length of 0 ends the sync."""
    for bucket in buckets:
        for dtype in dict.fromkeys(tensor.dtype for tensor in bucket.values()):
            tensors = {name: tensor for name, tensor in bucket.items() if tensor.dtype == dtype}
            header = json.dumps([str(dtype).removeprefix("torch."), {name: t.shape for name, t in tensors.items()}])
            _broadcast(group, torch.tensor([len(header)], device=device))
            _broadcast(group, torch.tensor(list(header.encode()), dtype=torch.uint8, device=device))
            flattened = [tensor.to(device).reshape(-1) for tensor in tensors.values()]
            _broadcast(group, torch.cat(flattened) if len(flattened) > 1 else flattened[0])
    _broadcast(group, torch.tensor([0], device=device))


def receive_weights(group: Any, device: str) -> Iterator[Bucket]:
    while header_length := int(_broadcast(group, torch.tensor([0], device=device))):
        header = _broadcast(group, torch.empty(header_length, dtype=torch.uint8, device=device))
        dtype, shapes = json.loads(bytes(header.tolist()))
        sizes = [math.prod(shape) for shape in shapes.values()]
        flat = _broadcast(group, torch.empty(sum(sizes), dtype=getattr(torch, dtype), device=device))
        yield {name: tensor.view(shapes[name]) for name, tensor in zip(shapes, flat.split(sizes), strict=True)}


def _broadcast(group: Any, tensor: Tensor) -> Tensor:
    group.broadcast(tensor, 0).wait()
    return tensor


class SamplerReplica:
    """A sampler with a whole copy of the model, on a device whose learner holds only a part.

    Asleep, it leaves the device to the learner. Its frozen weights wait in host memory, and the next weight sync brings
    the trainable ones.
    """

    def __init__(self, policy: Policy, sampler: Sampler) -> None:
        self._sampler, self._device = sampler, policy.device
        self._trainable_shapes = {parameter: parameter.shape for parameter in policy.trainable().values()}
        self._frozen_on_host = {p: p.data.cpu() for p in policy.parameters() if not p.requires_grad}
        self.sleep()

    async def generate(self, request: GenerationRequest) -> Completion:
        return await self._sampler.generate(request)

    def end_episode(self, episode: tuple[int, ...]) -> None:
        self._sampler.end_episode(episode)

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        self._sampler.load_weights(weights)

    def sleep(self) -> None:
        self._sampler.sleep()
        for parameter in (*self._trainable_shapes, *self._frozen_on_host):
            parameter.data = parameter.data.new_empty(0)
        release_cached_memory(self._device.type)

    def wake(self) -> None:
        for parameter, shape in self._trainable_shapes.items():
            parameter.data = torch.empty(shape, dtype=parameter.dtype, device=self._device)
        for parameter, values in self._frozen_on_host.items():
            parameter.data = values.to(self._device)
        self._sampler.wake()
