"""Weights on their way from the first learner to the samplers: a bucket is one header and one flat broadcast."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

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
