"""The states of a hybrid model's recurrent layers, and the backends that advance them in prefill and decode.

They have the same slots as the KV cache. A prompt's slot holds the state after that prompt, and each of its sequences
starts from a copy. Unlike keys and values, a state cannot be rewound to an earlier token.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from trimtab.gpu_kernels.recurrence import convolve_step
from trimtab.models.families import StateShape
from trimtab.models.packing import Branch, PrefixTree
from trimtab.models.scan_rules import ScanRule
from trimtab.models.tree_recurrence import TreeRecurrence
from trimtab.sampler.cache_shape import CacheShape


class LayerStates(NamedTuple):
    """Tensors of [slots, ...], by the index of their layer."""

    windows: dict[int, Tensor]
    """The convolution's latest inputs."""
    scans: dict[int, Tensor]

    def tensors(self) -> Iterator[Tensor]:
        yield from self.windows.values()
        yield from self.scans.values()


class StateCache:
    """The recurrent states of all prompts and sequences. For a model without recurrent layers it is empty."""

    def __init__(
        self, layers: Mapping[int, StateShape], shape: CacheShape, dtype: torch.dtype, device: torch.device
    ) -> None:
        def allocate(slots: int) -> LayerStates:
            return LayerStates(
                {i: torch.zeros(slots, *layer.window, dtype=dtype, device=device) for i, layer in layers.items()},
                {i: torch.zeros(slots, *layer.scan, device=device) for i, layer in layers.items() if layer.scan},
            )

        self.device = device
        self.prefixes, self.sequences = allocate(shape.prefixes), allocate(shape.sequences)

    def __bool__(self) -> bool:
        return bool(self.sequences.windows)

    def start_sequences(self, slots: Sequence[int], prefix_slots: Sequence[int], empty: Sequence[int]) -> None:
        """Give each sequence the state after its prefix. The prefix slots in `empty` hold no tokens, and get zeros."""
        targets, sources = torch.tensor([slots, prefix_slots], dtype=torch.long, device=self.device)
        for prefixes, sequences in zip(self.prefixes.tensors(), self.sequences.tensors(), strict=True):
            for slot in empty:
                prefixes[slot] = 0
            sequences[targets] = prefixes[sources]

    def move_prefix(self, source: int, target: int) -> None:
        for states in self.prefixes.tensors():
            states[target] = states[source]

    def move_sequence(self, source: int, target: int) -> None:
        for states in self.sequences.tensors():
            states[target] = states[source]

    def swap_sequences(self, first: int, second: int) -> None:
        for states in self.sequences.tensors():
            states[first], states[second] = states[second], states[first].clone()

    def resize(self, shape: CacheShape) -> None:
        for part, slots in ((self.prefixes, shape.prefixes), (self.sequences, shape.sequences)):
            for by_layer in part:
                for layer, states in by_layer.items():
                    if len(states) != slots:
                        by_layer[layer] = states.new_zeros(slots, *states.shape[1:])
                        by_layer[layer][: len(states)] = states[:slots]


class PrefillRecurrence:
    """Runs the recurrent layers over many tokens, and stores each sequence's final state in its slot."""

    def __init__(self, tree: TreeRecurrence, states: LayerStates, slots: Sequence[int], *, resumes: bool) -> None:
        self._tree, self._states, self._slots, self._resumes = tree, states, list(slots), resumes

    @classmethod
    def of_prompts(cls, tree: PrefixTree, slots: Sequence[int], cache: StateCache) -> "PrefillRecurrence":
        """Return the backend for new prompts, which start from zeros and end in their prefix slots."""
        recurrence = TreeRecurrence(tree.branches, cache.device, paths=[(0, path) for path in tree.paths])
        return cls(recurrence, cache.prefixes, slots, resumes=False)

    @classmethod
    def of_turns(cls, lengths: Sequence[int], slots: Sequence[int], cache: StateCache) -> "PrefillRecurrence":
        """Return the backend for the tokens between two turns, which continue from their sequences' slots."""
        return cls._continuing(lengths, slots, cache.sequences, cache.device)

    @classmethod
    def of_chunk(cls, slot: int, start: int, end: int, cache: StateCache) -> "PrefillRecurrence":
        """Return the backend for a part of one prompt, which continues from its prefix slot unless it is the first."""
        if not start:
            for states in cache.prefixes.tensors():
                states[slot] = 0
        return cls._continuing([end - start], [slot], cache.prefixes, cache.device)

    @classmethod
    def _continuing(
        cls, lengths: Sequence[int], slots: Sequence[int], states: LayerStates, device: torch.device
    ) -> "PrefillRecurrence":
        paths = [np.arange(start, end) for start, end in pairwise(accumulate(lengths, initial=0))]
        branches, roots = [Branch(len(path), path) for path in paths], range(len(paths))
        recurrence = TreeRecurrence(branches, device, roots=roots, paths=list(enumerate(paths)))
        return cls(recurrence, states, slots, resumes=True)

    def convolve(self, layer: int, conv: nn.Conv1d, inputs: Tensor) -> Tensor:
        windows = self._states.windows[layer]
        before = windows[self._slots] if self._resumes else torch.zeros_like(windows[:1])
        outputs, windows[self._slots] = self._tree.convolve_from(before, conv, inputs)
        return outputs

    def scan(self, layer: int, rule: ScanRule, inputs: Sequence[Tensor]) -> Tensor:
        states = self._states.scans[layer]
        outputs, finals = self._tree.scan_from(states[self._slots] if self._resumes else None, rule, inputs)
        for slot, final in zip(self._slots, finals, strict=True):
            states[slot] = final
        return outputs


class DecodeRecurrence:
    """Advances each running sequence's state by one token, in place and without reading a value back.

    A CUDA graph's batch may have padding in the slots of parked sequences, whose states must stay as they are.
    """

    def __init__(self, cache: StateCache, batch_size: int, num_running: Tensor) -> None:
        self._states = cache.sequences
        self._is_padding = torch.arange(batch_size, device=cache.device) >= num_running

    def convolve(self, layer: int, conv: nn.Conv1d, inputs: Tensor) -> Tensor:
        window = self._states.windows[layer][: len(inputs)]
        latest = torch.cat([window, inputs[:, None]], dim=1)
        window.copy_(torch.where(self._is_padding[:, None, None], window, latest[:, 1:]))
        outputs = (latest.float() * conv.weight.squeeze(1).T).sum(1)
        return (outputs if conv.bias is None else outputs + conv.bias).to(inputs.dtype)

    def scan(self, layer: int, rule: ScanRule, inputs: Sequence[Tensor]) -> Tensor:
        inputs = [tensor.masked_fill(self._is_padding.view(-1, *[1] * (tensor.ndim - 1)), 0) for tensor in inputs]
        return rule.step(self._states.scans[layer][: len(self._is_padding)], *inputs)


class TritonDecodeRecurrence:
    """Does what `DecodeRecurrence` does, with one GPU kernel for each convolution and each scan."""

    def __init__(self, cache: StateCache, batch_size: int, num_running: Tensor) -> None:
        self._states, self._batch_size, self._num_running = cache.sequences, batch_size, num_running

    def convolve(self, layer: int, conv: nn.Conv1d, inputs: Tensor) -> Tensor:
        windows = self._states.windows[layer][: self._batch_size]
        return convolve_step(windows, inputs, conv.weight, conv.bias, self._num_running)

    def scan(self, layer: int, rule: ScanRule, inputs: Sequence[Tensor]) -> Tensor:
        return rule.step_with_triton(self._states.scans[layer][: self._batch_size], self._num_running, *inputs)
