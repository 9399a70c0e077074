"""Decode steps as CUDA graphs. A step is hundreds of small kernels, and launching them takes most of its time.

Other devices use the same rounded shapes without a capture. MPS needs them, since it compiles and keeps a program for
each new shape.
"""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trimtab.sampler.cache_shape import CacheShape, next_power_of_two

_MIN_BATCH_SIZE = 8
_MIN_SEQUENCE_TOKENS = 128
_MAX_GRAPHS = 64


class GraphedStep(NamedTuple):
    """A captured step, and the buffers on the device that it reads."""

    inputs: Tensor
    uniforms: Tensor
    replay: Callable[[], Any]
    """Launches the step. The next replay of any graph may overwrite the result."""


class CudaGraphRunner:
    """Captures decode steps, each on its first use. A graph holds the address of every tensor that its step reads."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._captured: dict[Hashable, GraphedStep] = {}
        self._pool: Any = None

    def load(
        self, key: Hashable, step: Callable[[Tensor, Tensor], Any], inputs: Tensor, uniforms: Tensor
    ) -> GraphedStep:
        """Return the graph of `step(inputs, uniforms)`, with these two in its buffers. This waits for no earlier step.

        `key` stands for all else that the step depends on. The last of `inputs` is the number of running sequences.
        """
        if key not in self._captured:
            if len(self._captured) == _MAX_GRAPHS:
                self._captured, self._pool = {}, None
            buffers = inputs.to(self._device, copy=True), uniforms.to(self._device, copy=True)
            buffers[0][-1] = 0  # With none running, the warm-up advances no recurrent state.
            self._captured[key] = GraphedStep(*buffers, self._capture(lambda: step(*buffers)))
        graph, is_cuda = self._captured[key], self._device.type == "cuda"
        for buffer, values in ((graph.inputs, inputs), (graph.uniforms, uniforms)):
            buffer.copy_(values.pin_memory() if is_cuda else values, non_blocking=is_cuda)
        return graph

    def _capture(self, step: Callable[[], Any]) -> Callable[[], Any]:
        """The step writes the same entries of the KV cache each time, so that its warm-up is harmless."""
        replay, self._pool = capture_graph(step, self._device, self._pool)
        return replay


def capture_graph(step: Callable[[], Any], device: torch.device, pool: Any = None) -> tuple[Callable[[], Any], Any]:
    """Return a function that replays `step`, and the graph's memory pool. Without CUDA, that function is `step`."""
    if device.type != "cuda":
        return step, None
    stream = _side_stream(device)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()  # Libraries may not initialize themselves or compile kernels during a capture.
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
        output = step()

    def replay() -> Any:
        graph.replay()
        return output

    return replay, graph.pool()


def round_up_shape(needed: CacheShape, capacity: CacheShape) -> CacheShape:
    """Return one of a few shapes, which covers `needed`."""
    sequences = min(capacity.sequences, next_power_of_two(max(needed.sequences, _MIN_BATCH_SIZE)))
    tokens = min(capacity.sequence_tokens, next_power_of_two(max(needed.sequence_tokens, _MIN_SEQUENCE_TOKENS)))
    prefixes = min(capacity.prefixes, max(sequences, next_power_of_two(needed.prefixes)))
    return replace(capacity, sequences=sequences, sequence_tokens=tokens, prefixes=prefixes)


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the same stream every time, since cuBLAS keeps a workspace for each stream that it has run on."""
    return torch.cuda.Stream(device)
