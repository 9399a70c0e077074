"""torch's operators on tensors that have a shape and no storage."""

import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten

_CPU = torch.device("cpu")
_LARGEST_REAL = 2**20
_READS_VALUES = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_Layout = tuple[torch.Size, tuple[int, ...], torch.dtype]
_known: dict[Hashable, _Layout] = {}


class FakeTensors:
    """They pass for CPU tensors: fake CUDA ones abort a CPU build of torch, and meta ones overcount attention.

    What is small and depends on no weight, such as token ids and positions, stays real, so that code may read it.
    """

    def __init__(self) -> None:
        self._mode = FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
        self._overwritten: weakref.WeakSet[Any] = weakref.WeakSet()

    def like(self, tensor: Tensor) -> Tensor:
        return self._wrap(torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))

    def call(self, operator: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
        if operator.is_view and isinstance(args[0], FakeTensor) and operator in _PLAIN_VIEWS:
            with in_kernel_invocation_manager(self._mode):
                return self._wrap(operator(*args, **kwargs))
        tensors: list[Tensor] = []
        key = operator, _signature(args, tensors), _signature(list(kwargs.items()), tensors)
        if any(isinstance(t, FakeTensor) or t.untyped_storage() in self._overwritten for t in tensors):
            return self._fake(operator, args, kwargs, key, tensors[0])
        if operator.is_view or operator._schema.is_mutable or _READS_VALUES & set(operator.tags):
            return operator(*args, **kwargs)
        fake = self._fake(operator, args, kwargs, key, None)
        is_large = any(isinstance(t, Tensor) and t.numel() > _LARGEST_REAL for t in tree_leaves(fake))
        return fake if is_large else operator(*args, **kwargs)

    def _fake(self, operator: Any, args: Any, kwargs: Mapping[str, Any], key: Hashable, first: Tensor | None) -> Any:
        """A step repeats few distinct calls, and working one out takes far longer than looking it up."""
        if key in _known:
            shape, stride, dtype = _known[key]
            return self._wrap(torch.empty_strided(shape, stride, dtype=dtype, device="meta"))
        if operator is aten._local_scalar_dense.default and args[0].is_floating_point():
            return 1.0  # Is the gradient finite? Yes. Any other question about a value fails.
        if operator._schema.is_mutable and first is not None and not isinstance(first, FakeTensor):
            self._overwritten.add(first.untyped_storage())
        with self._mode:
            result = _STAND_INS.get(operator, operator)(*args, **kwargs)
        if isinstance(result, FakeTensor) and _is_new(result, args) and not operator._schema.is_mutable:
            _known[key] = result.shape, result.stride(), result.dtype
        return result

    def _wrap(self, meta: Tensor) -> Tensor:
        return FakeTensor(self._mode, meta, _CPU)


def _signature(values: Any, tensors: list[Tensor]) -> Any:
    """All that the shape of a result can depend on. The tensors among the values are added to `tensors`."""
    if isinstance(values, Tensor):
        tensors.append(values)
        return values.shape, values.stride(), values.dtype
    if isinstance(values, list | tuple):
        return tuple(_signature(value, tensors) for value in values)
    return type(values), values


def _is_new(result: Tensor, args: Any) -> bool:
    inputs = (leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor))
    return all(isinstance(t, FakeTensor) and t.untyped_storage() is not result.untyped_storage() for t in inputs)


def _grouped_product(left: Tensor, right: Tensor, offs: Tensor | None = None, *_: Any, **__: Any) -> Tensor:
    """torch's own rule for its shape takes only bfloat16."""
    groups = [len(offs)] if offs is not None and left.ndim == right.ndim else []
    return left.new_empty(*groups, left.shape[-2], right.shape[-1])


_STAND_INS: dict[Any, Callable[..., Any]] = {aten._grouped_mm.default: _grouped_product}
_PLAIN_VIEWS = {
    *(aten.detach.default, aten.t.default, aten.transpose.int, aten.view.default, aten.expand.default),
    *(aten.slice.Tensor, aten.select.int, aten.squeeze.dim, aten.unsqueeze.default),
}
