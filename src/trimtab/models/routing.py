"""Observes which experts a mixture routes each token to, and can make it repeat an earlier choice.

In 16 bits, a decode step and the learner's forward pass round differently. Where two experts score nearly the same,
they then choose different ones, and the log-probabilities jump apart. So the sampler records its choices, and the
learner replays them (Ma et al., 2025). The weights of the chosen experts are still the learner's own, with gradients.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from trimtab.core.patching import with_mixin
from trimtab.core.records import Sample

_ROUTER_NAMES = ("gate", "router")


class Routing:
    """The routing of all the mixture layers in a decoder."""

    def __init__(self, decoder: nn.Module, num_experts: int, *, replays: bool) -> None:
        """With `replays`, the sampler records its choices and the routers can be made to repeat them."""
        self.num_experts, self.replays = num_experts, replays
        self.replayed: Tensor | None = None
        """[tokens, layers, top_k]: the experts to choose, or −1 where the router decides.

        Checkpointed layers route again in the backward pass, so this stays set until the next forward pass sets it.
        """
        self._recorded: list[Tensor] | None = None
        self._recorded_layers: list[int] = []
        # peft keeps an unused `original_module` beside each module that it trains in full.
        in_use = (module for name, module in decoder.named_modules() if "original_module" not in name.split("."))
        blocks = [module for module in in_use if "experts" in module._modules]
        for layer, block in enumerate(blocks):
            block.get_submodule("experts").register_forward_pre_hook(partial(self._record, layer))
            if replays:
                router = next(block.get_submodule(name) for name in _ROUTER_NAMES if name in block._modules)
                if not isinstance(router, _ReplayingRouter):
                    router.__class__ = with_mixin(_ReplayingRouter, type(router))
                vars(router)["replayed_experts"] = partial(self._replayed_in, layer)

    @contextmanager
    def recording(self) -> Iterator[list[Tensor]]:
        """Yield a list to which each mixture layer that runs in the block adds its choice, as [tokens, top_k]."""
        self._recorded, self._recorded_layers = [], []
        try:
            yield self._recorded
        finally:
            self._recorded = None

    def count_tokens(self, choices: list[Tensor]) -> Tensor:
        """Return [layers, experts]: how many tokens each expert got in the last recording, over all of its passes."""
        by_layer: dict[int, list[Tensor]] = {}
        for layer, choice in zip(self._recorded_layers, choices, strict=True):
            by_layer.setdefault(layer, []).append(choice.flatten())
        chosen = torch.stack([torch.cat(passes) for passes in by_layer.values()]).clamp(max=self.num_experts - 1)
        counts = chosen.new_zeros(len(chosen), self.num_experts)
        return counts.scatter_add_(1, chosen, torch.ones_like(chosen))

    def _record(self, layer: int, _experts: nn.Module, arguments: tuple[Any, ...]) -> None:
        """transformers calls its experts with the hidden states, the chosen experts and the weights of those."""
        if self._recorded is not None and len(arguments) == 3 and arguments[1].dtype == torch.long:
            self._recorded.append(arguments[1])
            self._recorded_layers.append(layer)

    def _replayed_in(self, layer: int) -> "_ReplayedTopK | None":
        return None if self.replayed is None else _ReplayedTopK(self.replayed[:, layer], self.num_experts)


def without_routing(samples: Sequence[Sample]) -> list[Sample]:
    """Return the samples for a model that must choose its own experts: a reference, a critic or a teacher."""
    return [replace(sample, experts=None) for sample in samples]


class _ReplayingRouter(nn.Module):
    """A mixin for a stock router. Routers differ in how they score and weigh experts, but all choose with `topk`."""

    replayed_experts: Any

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if (mode := self.replayed_experts()) is None:
            return super().forward(*args, **kwargs)
        with mode:
            return super().forward(*args, **kwargs)


class _ReplayedTopK(TorchFunctionMode):
    """Makes a `topk` over all the experts return the given ones. A `topk` over groups of experts is left alone."""

    def __init__(self, experts: Tensor, num_experts: int) -> None:
        super().__init__()
        self._experts, self._shape = experts, (len(experts), num_experts)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        if function not in (torch.topk, Tensor.topk) or args[0].shape != self._shape:
            return result
        indices = torch.where(self._experts < 0, result.indices, self._experts)
        return type(result)((args[0].gather(-1, indices), indices))
