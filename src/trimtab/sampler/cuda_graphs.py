"""Decode steps as CUDA graphs. A step is hundreds of small kernels, and launching them takes most of its time.

Other devices use the same rounded shapes without a capture. MPS needs them, since it compiles and keeps a program for
each new shape.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from trimtab.core.records import SamplingParams
from trimtab.sampler.cache_shape import CacheShape, next_power_of_two

_MIN_BATCH_SIZE = 8
_MIN_SEQUENCE_TOKENS = 128


class CudaGraphRunner:
    """Captures and replays decode steps. Shapes are rounded up to a few sizes, each captured on its first use."""

    def __init__(self, capacity: CacheShape, sampling_params: SamplingParams, device: torch.device) -> None:
        self._capacity, self._sampling_params, self._device = capacity, sampling_params, device
        self._captured: dict[CacheShape, tuple[Tensor, Tensor, Callable[[], Tensor]]] = {}
        self._pool: Any = None

    def is_valid_for(self, capacity: CacheShape, sampling_params: SamplingParams) -> bool:
        """A graph holds the sampling parameters and the KV cache's addresses, which any resize can change."""
        return capacity is self._capacity and sampling_params == self._sampling_params

    def round_up(self, needed: CacheShape) -> CacheShape:
        capacity = self._capacity
        sequences = min(capacity.sequences, next_power_of_two(max(needed.sequences, _MIN_BATCH_SIZE)))
        tokens = min(capacity.sequence_tokens, next_power_of_two(max(needed.sequence_tokens, _MIN_SEQUENCE_TOKENS)))
        prefixes = min(capacity.prefixes, max(sequences, next_power_of_two(needed.prefixes)))
        return replace(capacity, sequences=sequences, sequence_tokens=tokens, prefixes=prefixes)

    def run(
        self, step: Callable[[CacheShape, Tensor, Tensor], Tensor], shape: CacheShape, inputs: Tensor, uniforms: Tensor
    ) -> Tensor:
        """Return `step(shape, inputs, uniforms)`. The next call overwrites the result.

        The last of `inputs` is the number of running sequences.
        """
        if shape not in self._captured:
            buffers = inputs.to(self._device, copy=True), uniforms.to(self._device, copy=True)
            buffers[0][-1] = 0  # With none running, the warm-up advances no recurrent state.
            self._captured[shape] = *buffers, self._capture(lambda: step(shape, *buffers))
        input_buffer, uniform_buffer, replay = self._captured[shape]
        input_buffer.copy_(inputs)
        uniform_buffer.copy_(uniforms)
        return replay()

    def _capture(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        if self._device.type != "cuda":
            return step
        # Warm up first, since libraries may not initialize themselves during a capture. The step writes the same
        # entries of the KV cache each time, so running it twice is harmless.
        stream = _side_stream(self._device)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()
        torch.cuda.current_stream().wait_stream(stream)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool, stream=stream, capture_error_mode="thread_local"):
            output = step()
        self._pool = graph.pool()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the same stream every time, since cuBLAS keeps a workspace for each stream that it has run on."""
    return torch.cuda.Stream(device)
