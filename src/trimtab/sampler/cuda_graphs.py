"""Decoding steps as CUDA graphs. A step is hundreds of small kernels, and launching them is most of its time.

Other devices use the same rounded shapes without a capture. MPS needs them, since it compiles and keeps a program for
each new shape.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from trimtab.sampler.cache_shape import CacheShape, power_of_two

Step = Callable[[CacheShape, Tensor, Tensor], Tensor]

_MIN_BATCH_SIZE = 8
_FEWEST_TOKENS = 128


class CudaGraphRunner:
    """A graph has fixed shapes, so extents are rounded up to a few sizes, each captured when it first comes."""

    def __init__(self, capacity: CacheShape, device: torch.device) -> None:
        self._capacity, self._device = capacity, device
        self._captured: dict[CacheShape, tuple[Tensor, Tensor, Callable[[], Tensor]]] = {}
        self._pool: Any = None

    def round_up(self, needed: CacheShape) -> CacheShape:
        rows = min(self._capacity.sequences, power_of_two(max(needed.sequences, _MIN_BATCH_SIZE)))
        tokens = min(self._capacity.sequence_tokens, power_of_two(max(needed.sequence_tokens, _FEWEST_TOKENS)))
        prefixes = min(self._capacity.prefixes, max(rows, power_of_two(needed.prefixes)))
        return replace(self._capacity, sequences=rows, sequence_tokens=tokens, prefixes=prefixes)

    def run(self, step: Step, extent: CacheShape, inputs: Tensor, uniforms: Tensor) -> Tensor:
        """The result is valid until the next call."""
        if extent not in self._captured:
            buffers = inputs.to(self._device, copy=True), uniforms.to(self._device, copy=True)
            self._captured[extent] = *buffers, self._capture(lambda: step(extent, *buffers))
        input_buffer, uniform_buffer, replay = self._captured[extent]
        input_buffer.copy_(inputs)
        uniform_buffer.copy_(uniforms)
        return replay()

    def _capture(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        if self._device.type != "cuda":
            return step
        # Libraries set themselves up on a first call, which may not happen during capture. The step writes the
        # same cache entries each time, so running it twice is harmless.
        side = _side_stream(self._device)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            step()
        torch.cuda.current_stream().wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool, stream=side, capture_error_mode="thread_local"):
            output = step()
        self._pool = graph.pool()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for good, since cuBLAS keeps a workspace for each stream that it has run on."""
    return torch.cuda.Stream(device)
