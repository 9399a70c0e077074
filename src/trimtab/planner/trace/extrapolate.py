"""A deep model's memory from shallow copies of it.

Each stretch of the step is extrapolated by itself. The overall peak cannot be, since it moves as layers are added.
"""

import copy
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from trimtab.planner.trace.tracer import MemoryTracer

Peaks = Mapping[Hashable, Counter[str]]


class DepthExtrapolator:
    def __init__(self, model: nn.Module, layers: nn.ModuleList, kinds: list[Hashable] | None = None) -> None:
        """`model` is on the meta device. `kinds` tells apart layers that have the same weights, and yet differ."""
        self._model, self._layers = model, layers
        by_kind = defaultdict(list)
        for number, layer in enumerate(layers):
            weights = tuple((name, p.shape, p.requires_grad) for name, p in layer.named_parameters())
            by_kind[type(layer), weights, kinds and kinds[number]].append(number)
        # The first and the last of a kind bound the memory of those between.
        self._base = {0, *(numbers[-1] for numbers in by_kind.values())} if len(layers) else set()
        others = ([number for number in numbers if number not in self._base] for numbers in by_kind.values())
        self._others = [numbers for numbers in others if numbers]

    def extrapolate(self, run: Callable[[MemoryTracer, Any], None]) -> Peaks:
        """The peaks that `run` would reach on the whole model. It gets a tracer, and a copy with fake weights."""
        base = self.shallow(run)
        peaks = {stretch: usage.copy() for stretch, usage in base.items()}
        for numbers in self._others:
            deeper = self._trace(run, {*self._base, numbers[0]})
            for stretch, usage in peaks.items():
                for kind in base[stretch].keys() | deeper[stretch].keys():
                    usage[kind] += len(numbers) * (deeper[stretch][kind] - base[stretch][kind])
        return peaks

    def shallow(self, run: Callable[[MemoryTracer, Any], None]) -> Peaks:
        """For what does not grow with depth."""
        return self._trace(run, self._base)

    def _trace(self, run: Callable[[MemoryTracer, Any], None], kept: Collection[int]) -> Peaks:
        tracer = MemoryTracer()
        watch = _Watch(tracer, self._base, len(self._layers) - 1)
        swaps: dict[int, Any] = {id(x): _Skipped(x, watch) for n, x in enumerate(self._layers) if n not in kept}
        for tensor in _tensors(self._model, swaps):
            if id(tensor) not in swaps:  # Tied weights stay tied.
                fake = tracer.fake(tensor)
                is_weight = isinstance(tensor, nn.Parameter)
                swaps[id(tensor)] = nn.Parameter(fake, tensor.requires_grad) if is_weight else fake
        twin = copy.deepcopy(self._model, swaps)
        for number in kept:
            layer = swaps[id(self._layers[number])]
            layer.register_forward_pre_hook(partial(watch.entering, number))
            layer.register_forward_hook(partial(watch.leaving, number))
        with tracer:
            run(tracer, twin)
        return {stretch: usage for stretch, usage in tracer.peaks.items() if stretch is not None}


def highest(peaks: Peaks, name: str | None = None) -> Counter[str]:
    """Of the stretch with this name; by default, of the passes through the model."""
    chosen = [usage for key, usage in peaks.items() if (key == name if name else isinstance(key, tuple))]
    return max(chosen, key=Counter.total)


class _Watch:
    """Marks a stretch wherever a pass enters or leaves a layer."""

    def __init__(self, tracer: MemoryTracer, base: Collection[int], last: int) -> None:
        self._tracer, self._base, self._last = tracer, base, last
        self._seen: Counter[Hashable] = Counter()
        self.output: Any = None

    def entering(self, number: int, *_: Any) -> None:
        self.output = None
        self._mark(number, "forward")

    def leaving(self, number: int, layer: nn.Module, arguments: Any, output: Any) -> None:
        self.output = None if number == self._last else output
        self._mark(number, "after")
        if (hidden := tree_leaves(output)[0]).requires_grad:
            hidden.register_hook(lambda _: self._mark(number, "backward"))

    def _mark(self, number: int, event: str) -> None:
        self._seen[number, event] += 1
        self._tracer.mark((number, event, self._seen[number, event]) if number in self._base else None)


class _Skipped(nn.Module):
    """Holds a layer's place, since models look up masks and caches by a layer's number."""

    def __init__(self, layer: nn.Module, watch: _Watch) -> None:
        super().__init__()
        vars(self).update({k: v for k, v in vars(layer).items() if not k.startswith("_")}, _watch=watch)

    def forward(self, *_: Any, **__: Any) -> Any:
        return self._watch.output  # type: ignore[union-attr]


def _tensors(module: nn.Module, skipped: Collection[int]) -> list[Tensor]:
    own = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
    return own + [t for child in module.children() if id(child) not in skipped for t in _tensors(child, skipped)]
