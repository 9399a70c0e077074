"""Runs convolutions and scans over a prefix tree, so that each token continues from its own ancestors.

A convolution needs only a token's last few ancestors, which are copied in front of each branch.

For a scan, the tree is cut into segments: runs of tokens in which nothing forks. A segment starts from the final state
of its parent, and autograd adds up the gradients of all the segments that share a parent. Segments of the same depth
and of similar lengths are scanned as one padded batch.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from trimtab.core.records import Ids
from trimtab.models.packing import Branch
from trimtab.models.scan_rules import ScanRule

_MAX_SEGMENT = 1024
"""Longer runs of tokens are cut, which limits padding. Mamba-2 in PyTorch is also quadratic in its chunks."""
_SHORT_SEGMENT = 16
"""Segments of up to this many tokens share a batch. Longer ones do if their lengths are within a factor of two."""


@dataclass(frozen=True)
class _Segment:
    start: int
    length: int
    parent: int | None
    """The token from whose state it continues, or None if it begins at a root."""
    root: int
    depth: int

    @property
    def last(self) -> int:
        return self.start + self.length - 1


class TreeRecurrence:
    """The learner's `RecurrenceBackend`, in which every sequence starts from a state of zeros.

    The sampler's prefill also uses `convolve_from` and `scan_from`. For those, `roots` says which of the given states
    each branch's sequence starts from, and `paths` lists the sequences whose final states are returned.
    """

    def __init__(
        self,
        branches: Sequence[Branch],
        device: torch.device,
        *,
        roots: Sequence[int] | None = None,
        paths: Sequence[tuple[int, Ids]] = (),
    ) -> None:
        """Each of `paths` is a sequence's root, and the indices of its tokens."""
        self._branches, self._device, self._paths = branches, device, paths
        self._roots = roots or [0] * len(branches)
        self._num_tokens = sum(branch.length for branch in branches)
        self._conv_indices: dict[int, tuple[Tensor, Tensor, Tensor]] = {}

    def convolve(self, layer: int, conv: nn.Conv1d, inputs: Tensor) -> Tensor:
        return self.convolve_from(inputs.new_zeros(1, conv.kernel_size[0] - 1, inputs.shape[1]), conv, inputs)[0]

    def scan(self, layer: int, rule: ScanRule, inputs: Sequence[Tensor]) -> Tensor:
        def outputs(*tensors: Tensor) -> Tensor:
            return self.scan_from(None, rule, tensors)[0]

        # A scan in PyTorch saves about twenty times its inputs, and more with padding, so the backward pass repeats it.
        return checkpoint(outputs, *inputs, use_reentrant=False, preserve_rng_state=False)

    def convolve_from(self, windows: Tensor, conv: nn.Conv1d, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the outputs, and each path's last inputs. `windows` [roots, width − 1, channels] precede the roots."""
        size = windows.shape[1]
        if size not in self._conv_indices:
            self._conv_indices[size] = self._index_convolution(size)
        with_ancestors, kept, last = self._conv_indices[size]
        table = torch.cat([inputs, windows.flatten(0, 1)])
        convolve = _convolve_as_image if inputs.device.type == "cpu" else convolve_by_taps
        return convolve(table.index_select(0, with_ancestors), conv).index_select(0, kept), table.detach()[last]

    def scan_from(self, states: Tensor | None, rule: ScanRule, inputs: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Return the outputs, and each path's final state. `states` [roots, ...] are those before the roots."""
        tokens, is_padding, places = self._scan_indices
        sizes = [len(batch) * batch[0].length for batch in self._batches]
        split_inputs = [
            tensor.index_select(0, tokens).masked_fill_(is_padding.view(-1, *[1] * (tensor.ndim - 1)), 0).split(sizes)
            for tensor in inputs
        ]
        state_after: dict[int | None, Tensor] = {}
        outputs = []
        for batch, *parts in zip(self._batches, *split_inputs, strict=True):
            initial = None
            if batch[0].depth:
                initial = torch.stack([state_after[segment.parent] for segment in batch])
            elif states is not None:
                initial = torch.stack([states[segment.root] for segment in batch])
            output, final = rule.scan(initial, *(part.unflatten(0, (len(batch), -1)) for part in parts))
            outputs.append(output.flatten(0, 1))
            state_after.update(zip((segment.last for segment in batch), final.unbind(), strict=True))
        return torch.cat(outputs).index_select(0, places), [state_after[int(path[-1])] for _, path in self._paths]

    def _index_convolution(self, size: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return three indices: each branch after `size` ancestors, the outputs to keep, and the end of each path."""

        def last_tokens(root: int, path: Ids, count: int) -> Ids:
            return np.concatenate([self._num_tokens + root * size + np.arange(size), path[-count:]])[-count:]

        branches = zip(self._roots, self._branches, strict=True)
        with_ancestors = [last_tokens(root, branch.path, branch.length + size) for root, branch in branches]
        lengths = [branch.length for branch in self._branches]
        kept = np.arange(self._num_tokens) + size * np.repeat(np.arange(len(lengths)), lengths)
        last = np.array([last_tokens(root, path, size) for root, path in self._paths], dtype=np.int64)
        return self._to_device(np.concatenate(with_ancestors)), self._to_device(kept), self._to_device(last)

    @cached_property
    def _batches(self) -> list[list[_Segment]]:
        """The segments in batches, each after those of its parents and with its longest segment first."""
        batches = defaultdict(list)
        for segment in sorted(self._cut_into_segments(), key=lambda segment: -segment.length):
            batches[segment.depth, (max(segment.length, _SHORT_SEGMENT) - 1).bit_length()].append(segment)
        return [batches[key] for key in sorted(batches)]

    def _cut_into_segments(self) -> list[_Segment]:
        parents = [int(b.path[-b.length - 1]) if len(b.path) > b.length else None for b in self._branches]
        needs_state = np.zeros(self._num_tokens, dtype=bool)
        needs_state[[parent for parent in parents if parent is not None]] = True
        needs_state[[path[-1] for _, path in self._paths]] = True
        by_last_token: dict[int, _Segment] = {}
        start = 0
        for branch, root, parent in zip(self._branches, self._roots, parents, strict=True):
            forks = start + 1 + np.flatnonzero(needs_state[start : start + branch.length])
            for end in (*forks.tolist(), start + branch.length):
                while start < end:
                    depth = 0 if parent is None else by_last_token[parent].depth + 1
                    segment = _Segment(start, min(end - start, _MAX_SEGMENT), parent, root, depth)
                    by_last_token[segment.last] = segment
                    start, parent = segment.last + 1, segment.last
        return list(by_last_token.values())

    @cached_property
    def _scan_indices(self) -> tuple[Tensor, Tensor, Tensor]:
        """The token at each place of the padded batches, whether that place is padding, and each token's place."""
        rows = [(segment, batch[0].length) for batch in self._batches for segment in batch]
        starts = list(accumulate((width for _, width in rows), initial=0))
        places = np.empty(self._num_tokens, dtype=np.int64)
        for (segment, _), start in zip(rows, starts, strict=False):
            places[segment.start : segment.last + 1] = start + np.arange(segment.length)
        tokens, is_padding = np.zeros(starts[-1], dtype=np.int64), np.ones(starts[-1], dtype=bool)
        tokens[places], is_padding[places] = np.arange(self._num_tokens), False
        return self._to_device(tokens), self._to_device(is_padding), self._to_device(places)

    def _to_device(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._device)


def convolve_by_taps(inputs: Tensor, conv: nn.Conv1d) -> Tensor:
    """inputs [tokens, channels] → [tokens − taps + 1, channels], as a sum of shifted copies in float32.

    cuDNN builds a plan for each new length, which took 0.5 s on an H100, and almost every micro-batch has a new length.
    """
    taps = conv.weight.squeeze(1).T.float().contiguous()
    length = len(inputs) - len(taps) + 1
    total = inputs[:length] * taps[0]
    for shift in range(1, len(taps)):
        total.addcmul_(inputs[shift : shift + length], taps[shift])
    return (total if conv.bias is None else total.add_(conv.bias)).to(inputs.dtype)


def _convolve_as_image(inputs: Tensor, conv: nn.Conv1d) -> Tensor:
    """Do the same on a CPU. As an image of one row with its channels last, the tensor needs no transposing copy."""
    row = inputs[None, None].permute(0, 3, 1, 2)
    return nn.functional.conv2d(row, conv.weight.unsqueeze(2), conv.bias, groups=inputs.shape[1]).squeeze((0, 2)).T
