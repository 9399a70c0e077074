"""Runs any torch code on fake tensors, which have a shape but no storage, and counts the bytes they would take."""

import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from trimtab.core.patching import replaced_attribute

aten = torch.ops.aten

_MAX_CALLS = 300_000
"""This is about half a minute of tracing. Calls are counted, not timed, so that a busy machine makes the same plan."""
_MAX_REAL_ELEMENTS = 2**20
_CPU, _META = torch.device("cpu"), torch.device("meta")
_GET_DEVICE = torch.ops.prim.device.default
_READS_VALUES = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_PLAIN_VIEWS = {
    *(aten.detach.default, aten.t.default, aten.transpose.int, aten.view.default, aten.expand.default),
    *(aten.slice.Tensor, aten.select.int, aten.squeeze.dim, aten.unsqueeze.default),
    *(aten.permute.default, aten.squeeze.dims, aten._unsafe_view.default),
    *(aten.unbind.int, aten.split.Tensor, aten.split_with_sizes.default),
}
_known_results: dict[Hashable, tuple[torch.Size, tuple[int, ...], torch.dtype]] = {}
_known_in_place: set[Hashable] = set()


class MemoryTracer(TorchDispatchMode):
    """A dispatch mode that tracks the bytes of live tensors by kind, such as weights or activations.

    `mark` divides a trace into segments, and `peaks` holds the live bytes at the fullest moment of each.
    """

    def __init__(self) -> None:
        super().__init__()
        self.live: Counter[str] = Counter()
        self.peaks: dict[Hashable, Counter[str]] = {}
        self._fakes = _FakeOperators()
        self._storages: dict[int, tuple[str, int]] = {}
        self._kind = "activations"
        self._segment: Hashable = None
        self._total = self._segment_peak = self._calls = 0
        self._exits = ExitStack()

    def __enter__(self) -> Self:
        # A step copies its metrics out of tensors, so reading a fake tensor must give zeros instead of failing.
        self._exits.enter_context(replaced_attribute(FakeTensor, "numpy", lambda t: np.zeros(t.shape, np.float32)))
        self._exits.enter_context(replaced_attribute(FakeTensor, "tolist", lambda t: np.zeros(t.shape).tolist()))
        return super().__enter__()

    def __exit__(self, *details: Any) -> None:
        super().__exit__(*details)
        self._exits.close()

    def fake(self, like: Tensor) -> Tensor:
        """Return a fake tensor with the shape and dtype of a meta tensor, and count it among the weights."""
        tensor = self._fakes.wrap(torch.empty(like.shape, dtype=like.dtype, device=_META))
        self._count(tensor)
        self.label([tensor], "weights")
        return tensor

    def mark(self, segment: Hashable) -> None:
        """Begin a new segment. Use None for one whose peak is of no interest."""
        self._segment, self._segment_peak = segment, self._total
        self.peaks[segment] = self.live.copy()

    def label(self, tensors: Iterable[Tensor], kind: str) -> None:
        """Count these live tensors as `kind` from now on."""
        for tensor in tensors:
            if (key := id(tensor.untyped_storage())) in self._storages:
                old_kind, size = self._storages[key]
                self.live[old_kind] -= size
                self.live[kind] += size
                self._storages[key] = kind, size

    def relabel(self, old: str, new: str) -> None:
        self._storages = {key: (new if kind == old else kind, size) for key, (kind, size) in self._storages.items()}
        self.live[new] += self.live.pop(old, 0)

    def allocating(self, kind: str) -> AbstractContextManager[None]:
        """Count the tensors that are made in the block as `kind`. Any others count as activations."""
        return replaced_attribute(self, "_kind", kind)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator is _GET_DEVICE and isinstance(args[0], FakeTensor):  # Most calls are this one.
            return args[0].fake_device
        if operator.namespace == "prim":
            return operator(*args, **kwargs or {})
        self._calls += 1
        if self._calls > _MAX_CALLS:
            raise TimeoutError(f"one step makes more than {_MAX_CALLS:,} calls")
        result = self._fakes.call(operator, args, kwargs or {})
        if not (operator.is_view or operator._schema.is_mutable):
            for output in result if isinstance(result, list | tuple) else [result]:
                if isinstance(output, Tensor):
                    self._count(output)
        is_flash_backward = operator._schema.name == "torch_attn::_varlen_attn_backward"
        workspace = _flash_workspace_bytes(*args) if is_flash_backward else 0
        if self._total + workspace > self._segment_peak:
            self._segment_peak = self._total + workspace
            self.peaks[self._segment] = self.live + Counter(activations=workspace)
        return result

    def _count(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if id(storage) not in self._storages and tensor.device != _META:
            self._storages[id(storage)] = self._kind, storage.nbytes()
            self.live[self._kind] += storage.nbytes()
            self._total += storage.nbytes()
            weakref.finalize(storage, self._release, id(storage)).atexit = False

    def _release(self, key: int) -> None:
        kind, size = self._storages.pop(key)
        self.live[kind] -= size
        self._total -= size


class _FakeOperators:
    """Runs torch's operators on fake tensors.

    They claim to be on the CPU, because fake CUDA tensors abort a CPU build of torch, and meta tensors overcount
    attention. Small tensors that depend on no weight, such as token ids and positions, stay real and can be read.
    """

    def __init__(self) -> None:
        self._mode = FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
        self._mode.cache_enabled = False  # `_known_results` already answers the calls that repeat.
        self._overwritten: weakref.WeakSet[Any] = weakref.WeakSet()
        self._attributes = dict(vars(FakeTensor(self._mode, torch.empty(0, device=_META), _CPU)))

    def wrap(self, meta: Tensor) -> Tensor:
        """Return `FakeTensor(mode, meta, cpu)`. That constructor would take a sixth of a trace, so it is run once."""
        fake = Tensor._make_subclass(FakeTensor, meta, dispatch_device=True, device_for_backend_keys=_CPU)
        vars(fake).update(self._attributes)
        return fake

    def call(self, operator: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
        if operator in _PLAIN_VIEWS and isinstance(args[0], FakeTensor):
            with in_kernel_invocation_manager(self._mode):
                views = operator(*args, **kwargs)
                return self.wrap(views) if isinstance(views, Tensor) else [self.wrap(view) for view in views]
        tensors: list[Tensor] = []
        key = operator, _signature(args, tensors), _signature(list(kwargs.items()), tensors)
        if any(isinstance(t, FakeTensor) or t.untyped_storage() in self._overwritten for t in tensors):
            return self._fake(operator, args, kwargs, key, tensors[0])
        allocates_nothing = operator.is_view or operator._schema.is_mutable or kwargs.get("device") == _META
        if allocates_nothing or _READS_VALUES & set(operator.tags):
            return operator(*args, **kwargs)
        fake = self._fake(operator, args, kwargs, key, None)
        is_large = any(isinstance(t, Tensor) and t.numel() > _MAX_REAL_ELEMENTS for t in tree_leaves(fake))
        return fake if is_large else operator(*args, **kwargs)

    def _fake(self, operator: Any, args: Any, kwargs: Mapping[str, Any], key: Hashable, first: Tensor | None) -> Any:
        """Return an operator's fake result. Its shape is memoized, since a step repeats few distinct calls."""
        if key in _known_results:
            return self._empty(*_known_results[key])
        if operator is aten._local_scalar_dense.default and args[0].is_floating_point():
            return 1.0  # This passes the check for a finite gradient. Reading any other fake value raises.
        if operator._schema.is_mutable and first is not None and not isinstance(first, FakeTensor):
            self._overwritten.add(first.untyped_storage())
        elif key in _known_in_place and isinstance(first, FakeTensor):
            return first
        function: Callable[..., Any] = _fake_grouped_mm if operator is aten._grouped_mm.default else operator
        fake_args = args if operator.is_view else [self._fake_argument(value) for value in args]
        with self._mode:
            result = function(*fake_args, **kwargs)
        if isinstance(result, FakeTensor) and _has_own_storage(result, fake_args) and not operator._schema.is_mutable:
            _known_results[key] = result.shape, result.stride(), result.dtype
        elif operator._schema.is_mutable and result is first and torch.Tag.inplace_view not in operator.tags:
            _known_in_place.add(key)
        return result

    def _fake_argument(self, value: Any) -> Any:
        """Replace the real tensors in an argument with fake ones. torch's own conversion is far slower."""
        if isinstance(value, list):
            return [self._fake_argument(item) for item in value]
        if isinstance(value, Tensor) and not isinstance(value, FakeTensor) and value.device == _CPU:
            return self._empty(value.shape, value.stride(), value.dtype)
        return value

    def _empty(self, shape: torch.Size, stride: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self.wrap(torch.empty_strided(shape, stride, dtype=dtype, device=_META))


def _signature(values: Any, tensors: list[Tensor]) -> Any:
    """Return all that the shape of a result can depend on, and append the tensors among the values to `tensors`."""
    if isinstance(values, Tensor):
        tensors.append(values)
        return values.shape, values.stride(), values.dtype
    if isinstance(values, list | tuple):
        return tuple(_signature(value, tensors) for value in values)
    return type(values), values


def _has_own_storage(result: Tensor, args: Any) -> bool:
    inputs = (leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor))
    return all(isinstance(t, FakeTensor) and t.untyped_storage() is not result.untyped_storage() for t in inputs)


def _fake_grouped_mm(left: Tensor, right: Tensor, offs: Tensor | None = None, *_: Any, **__: Any) -> Tensor:
    """Return the result's shape for any dtype. torch's own rule accepts only bfloat16."""
    groups = [len(offs)] if offs is not None and left.ndim == right.ndim else []
    return left.new_empty(*groups, left.shape[-2], right.shape[-1])


def _flash_workspace_bytes(_: Tensor, query: Tensor, key: Tensor, *__: Any) -> int:
    """FlashAttention's backward pass sums the query gradient in float32, and expands grouped K and V gradients."""
    expanded = 2 * key.nbytes * query.shape[1] // key.shape[1] if key.shape[1] < query.shape[1] else 0
    return 4 * query.numel() + expanded
