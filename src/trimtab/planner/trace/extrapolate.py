"""Extrapolates a deep model's memory from traces of shallow copies.

Each segment of the step is extrapolated separately. The overall peak cannot be, because it moves as layers are added.
"""

import copy
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping
from functools import partial
from typing import Any

from torch import nn
from torch.utils._pytree import tree_leaves

from trimtab.planner.trace.tracer import MemoryTracer

Peaks = Mapping[Hashable, Counter[str]]
TracedFunction = Callable[[MemoryTracer, Any], None]
"""The code to trace. It gets the tracer, and a copy of the model with fake weights."""


class DepthExtrapolator:
    """Traces a model on the meta device with only a few of its `layers`.

    Layers of one class with weights of the same shapes count as one kind, unless `kinds` tells them apart.
    """

    def __init__(self, model: nn.Module, layers: nn.ModuleList, kinds: list[Hashable] | None = None) -> None:
        self._model, self._layers = model, layers
        by_kind = defaultdict(list)
        for index, layer in enumerate(layers):
            weights = tuple((name, p.shape, p.requires_grad) for name, p in layer.named_parameters())
            by_kind[type(layer), weights, kinds and kinds[index]].append(index)
        # The first layer and the last one of each kind bound the memory of those in between.
        self._base = {0, *(indices[-1] for indices in by_kind.values())} if len(layers) else set()
        left_out = ([index for index in indices if index not in self._base] for indices in by_kind.values())
        self._left_out = [indices for indices in left_out if indices]

    def extrapolate(self, run: TracedFunction) -> Peaks:
        """Return the peaks that `run` would reach on the whole model."""
        base = self.shallow(run)
        peaks = {segment: usage.copy() for segment, usage in base.items()}
        for indices in self._left_out:
            deeper = self._trace(run, {*self._base, indices[0]})
            for segment, usage in peaks.items():
                for kind in base[segment].keys() | deeper[segment].keys():
                    usage[kind] += len(indices) * (deeper[segment][kind] - base[segment][kind])
        return peaks

    def shallow(self, run: TracedFunction) -> Peaks:
        """Return the peaks on the shallowest copy, which is enough for memory that does not grow with depth."""
        return self._trace(run, self._base)

    def _trace(self, run: TracedFunction, kept: Collection[int]) -> Peaks:
        tracer = MemoryTracer()
        hooks = _LayerHooks(tracer, self._base, len(self._layers) - 1)
        copies: dict[int, Any] = {  # deepcopy's memo, which is filled in advance with what takes each object's place.
            id(layer): _SkippedLayer(layer, hooks) for index, layer in enumerate(self._layers) if index not in kept
        }
        with tracer:  # Making a parameter calls an operator, which is much slower on a fake tensor without the tracer.
            for module in _modules(self._model, copies):
                for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                    if id(tensor) not in copies:  # Tied weights stay tied.
                        fake = tracer.fake(tensor)
                        is_parameter = isinstance(tensor, nn.Parameter)
                        copies[id(tensor)] = nn.Parameter(fake, tensor.requires_grad) if is_parameter else fake
                # deepcopy would spend most of its time on each module's empty tables of hooks.
                empty = (value for value in vars(module).values() if type(value) in (OrderedDict, set) and not value)
                copies |= {id(value): type(value)() for value in empty}
        model = copy.deepcopy(self._model, copies)
        for index in kept:
            layer = copies[id(self._layers[index])]
            layer.register_forward_pre_hook(partial(hooks.before_forward, index))
            layer.register_forward_hook(partial(hooks.after_forward, index))
        with tracer:
            run(tracer, model)
        return {segment: usage for segment, usage in tracer.peaks.items() if segment is not None}


def peak_in_layers(peaks: Peaks) -> Counter[str]:
    """Return the highest peak among the segments that the forward and backward passes through the layers make."""
    return max((usage for segment, usage in peaks.items() if isinstance(segment, tuple)), key=Counter.total)


class _LayerHooks:
    """Begins a segment wherever a forward or backward pass enters or leaves a layer."""

    def __init__(self, tracer: MemoryTracer, base: Collection[int], last: int) -> None:
        self._tracer, self._base, self._last = tracer, base, last
        self._passes: Counter[Hashable] = Counter()
        self.output: Any = None

    def before_forward(self, index: int, *_: Any) -> None:
        self.output = None
        self._mark(index, "forward")

    def after_forward(self, index: int, layer: nn.Module, arguments: Any, output: Any) -> None:
        self.output = None if index == self._last else output
        self._mark(index, "after")
        if (hidden := tree_leaves(output)[0]).requires_grad:
            hidden.register_hook(lambda _: self._mark(index, "backward"))

    def _mark(self, index: int, event: str) -> None:
        self._passes[index, event] += 1
        self._tracer.mark((index, event, self._passes[index, event]) if index in self._base else None)


class _SkippedLayer(nn.Module):
    """Repeats the previous layer's output. It must stay in the list, as models look up masks and caches by index."""

    def __init__(self, layer: nn.Module, hooks: _LayerHooks) -> None:
        super().__init__()
        vars(self).update({k: v for k, v in vars(layer).items() if not k.startswith("_")}, _hooks=hooks)

    def forward(self, *_: Any, **__: Any) -> Any:
        return self._hooks.output  # type: ignore[union-attr]


def _modules(module: nn.Module, skipped: Collection[int]) -> list[nn.Module]:
    return [module, *(m for child in module.children() if id(child) not in skipped for m in _modules(child, skipped))]
