"""Runs any torch code on tensors that have no storage, and counts the bytes that they would hold."""

import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self
from unittest.mock import patch

import numpy as np
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode

from trimtab.planner.trace.fake_tensors import FakeTensors

_MOST_CALLS = 300_000
"""About half a minute. A count rather than a time, so that a busy machine makes the same plan."""


class MemoryTracer(TorchDispatchMode):
    """`peaks` has, for each stretch between two calls of `mark`, the live bytes by kind at its fullest moment."""

    def __init__(self) -> None:
        super().__init__()
        self.live: Counter[str] = Counter()
        self.peaks: dict[Hashable, Counter[str]] = {}
        self._fakes = FakeTensors()
        self._storages: dict[int, tuple[str, int]] = {}
        self._kind, self._total, self._highest = "activations", 0, 0
        self._stretch: Hashable = None
        self._calls = 0
        self._exits = ExitStack()

    def __enter__(self) -> Self:
        # What a step reports to its caller is all zeros.
        self._exits.enter_context(patch.object(FakeTensor, "numpy", lambda t: np.zeros(t.shape, np.float32)))
        self._exits.enter_context(patch.object(FakeTensor, "tolist", lambda t: np.zeros(t.shape).tolist()))
        return super().__enter__()

    def __exit__(self, *details: Any) -> None:
        super().__exit__(*details)
        self._exits.close()

    def fake(self, like: Tensor, kind: str = "weights") -> Tensor:
        """A stand-in for a meta tensor, which counts from now on."""
        tensor = self._fakes.like(like)
        self._count(tensor)
        self.label([tensor], kind)
        return tensor

    def mark(self, stretch: Hashable) -> None:
        self._stretch, self._highest = stretch, self._total
        self.peaks[stretch] = self.live.copy()

    def label(self, tensors: Iterable[Tensor], kind: str) -> None:
        for tensor in tensors:
            if entry := self._storages.get(key := id(tensor.untyped_storage())):
                self.live[entry[0]] -= entry[1]
                self.live[kind] += entry[1]
                self._storages[key] = kind, entry[1]

    def relabel(self, old: str, new: str) -> None:
        self._storages = {key: (new if kind == old else kind, size) for key, (kind, size) in self._storages.items()}
        self.live[new] += self.live.pop(old, 0)

    @contextmanager
    def allocating(self, kind: str) -> Iterator[None]:
        before, self._kind = self._kind, kind
        try:
            yield
        finally:
            self._kind = before

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator.namespace == "prim":
            return operator(*args, **kwargs or {})
        self._calls += 1
        if self._calls > _MOST_CALLS:
            raise TimeoutError(f"one step makes more than {_MOST_CALLS:,} calls")
        result = self._fakes.call(operator, args, kwargs or {})
        if not (operator.is_view or operator._schema.is_mutable):
            for output in result if isinstance(result, list | tuple) else [result]:
                if isinstance(output, Tensor):
                    self._count(output)
        workspace = _WORKSPACES[name](*args) if (name := operator._schema.name) in _WORKSPACES else 0
        if self._total + workspace > self._highest:
            self._highest = self._total + workspace
            self.peaks[self._stretch] = self.live + Counter(activations=workspace)
        return result

    def _count(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if id(storage) not in self._storages and tensor.device.type != "meta":
            self._storages[id(storage)] = self._kind, storage.nbytes()
            self.live[self._kind] += storage.nbytes()
            self._total += storage.nbytes()
            weakref.finalize(storage, self._release, id(storage)).atexit = False

    def _release(self, key: int) -> None:
        kind, size = self._storages.pop(key)
        self.live[kind] -= size
        self._total -= size


def _flash_workspace(_: Tensor, query: Tensor, key: Tensor, *__: Any) -> int:
    """FlashAttention's backward pass sums the queries' gradient in float32, and gives each head its own keys'."""
    expanded = 2 * key.nbytes * query.shape[1] // key.shape[1] if key.shape[1] < query.shape[1] else 0
    return 4 * query.numel() + expanded


_WORKSPACES: dict[str, Callable[..., int]] = {"torch_attn::_varlen_attn_backward": _flash_workspace}
