"""Finds the gradients that a backward pass should have produced and did not.

A kernel without a backward pass raises no error. It cuts the autograd graph, so that some weights get no gradient and
others get only a part of theirs. But a weight may also have none for a good reason: it belongs to an expert that got no
token, or to a layer whose output is unused. One forward pass tells the two apart. The suspects are filled with NaN,
which reaches the model's output only if the output depends on them.
"""

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import is_fake
from torch.utils._pytree import tree_leaves, tree_map

from trimtab.core.errors import TrimtabError
from trimtab.core.records import Sample
from trimtab.core.text import plural
from trimtab.models.policy import Policy
from trimtab.models.submodules import vision_encoder_weights

log = logging.getLogger(__name__)

_REMEDY = (
    "A kernel without a backward pass does this. Try resources.fast_path=false, or an environment without optional "
    "kernel packages, and report it with the output of trimtab doctor --full."
)


class GradientCheck:
    """Checks one policy's updates. A suspect is a weight without a gradient, or a layer that cut the graph."""

    def __init__(self, policy: Policy, on_any_rank: Callable[[list[bool]], list[bool]] = list) -> None:
        """With several ranks, `on_any_rank` takes each rank's flags and returns their logical or on all of them."""
        self._on_any_rank = on_any_rank
        weights, vision_weights = policy.trainable(), vision_encoder_weights(policy.model)
        self._weights = list(weights)
        self._vision_weights = {name for name, weight in weights.items() if weight in vision_weights}
        self._is_traced = any(map(is_fake, weights.values()))  # The planner's tensors have no values to test.
        self._layers = _layers_to_watch(policy)
        self._cutting: set[str] = set()
        self._cleared: set[str] = set()
        self._watched_text = self._watched_images = False

    @contextmanager
    def watch(self, samples: Sequence[Sample]) -> Iterator[None]:
        """Record the layers whose input requires a gradient and whose output does not.

        Hooks take time, so they are set only for the first update, and for the first one with images.
        """
        is_first = _has_loss(samples) and not self._watched_text
        is_first_with_images = _has_images(samples) and not self._watched_images
        with ExitStack() as hooks:
            if (is_first or is_first_with_images) and not self._is_traced:
                for name, layer in self._layers.items():
                    hooks.enter_context(layer.register_forward_hook(partial(self._record_cut, name), with_kwargs=True))
            yield
        self._watched_text |= is_first
        self._watched_images |= is_first_with_images

    def suspects(self, samples: Sequence[Sample], with_gradient: Collection[str]) -> list[str]:
        """Return what needs `verify` after the backward passes of an update, the same on every rank."""
        if self._is_traced or not _has_loss(samples):
            return []
        flags = [name in with_gradient for name in self._weights] + [name in self._cutting for name in self._layers]
        flags = self._on_any_rank(flags)
        idle = set() if _has_images(samples) else self._vision_weights
        missing = [name for name, flag in zip(self._weights, flags, strict=False) if not flag and name not in idle]
        cutting = list(compress(self._layers, flags[len(self._weights) :]))
        return [name for name in missing + cutting if name not in self._cleared]

    def verify(self, suspects: list[str], output_is_nan: Callable[[Collection[str]], bool]) -> None:
        """Raise TrimtabError if the model's output depends on a suspect. Otherwise they are not suspected again.

        `output_is_nan` runs the update's samples forward, with the named weights filled with NaN.
        """
        layers = [name for name in suspects if name in self._layers]
        weights = [name for name in suspects if name not in self._layers]

        def reaches_output_from_layers(names: Collection[str]) -> bool:
            with ExitStack() as hooks:
                for name in names:
                    hooks.enter_context(self._layers[name].register_forward_pre_hook(_nan_input, with_kwargs=True))
                return output_is_nan(())

        findings = []
        if weight := _first_culprit(weights, output_is_nan):
            findings.append(
                f"The loss depends on the trainable weight {weight}, but it got no gradient "
                f"({len(weights):,} of {len(self._weights):,} got none)."
            )
        if layer := _first_culprit(layers, reaches_output_from_layers):
            findings.append(f"No gradient flows back through {layer} ({type(self._layers[layer]).__name__}).")
        if findings:
            problem = f"{' '.join(findings)} The update would be wrong, so the run has stopped."
            raise TrimtabError(problem, remedy=_REMEDY)
        if len(weights) == len(self._weights):
            problem = f"the model's output depends on none of the trainable weights, such as {weights[0]}."
            raise TrimtabError(problem, key="tuning", remedy="Name other layers in tuning.targets.")
        if unused := [name for name in weights if "expert" not in name]:
            count = plural(len(unused), "trainable weight")
            log.warning(
                "%s will not learn, such as %s: unused by the model, or used only to pick indices.", count, unused[0]
            )
        self._cleared.update(suspects)

    def _record_cut(self, name: str, _: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        inputs, outputs = _floating((args, kwargs)), _floating(output)
        wants_gradient = torch.is_grad_enabled() and bool(inputs) and inputs[0].requires_grad
        if wants_gradient and outputs and not any(tensor.requires_grad for tensor in outputs):
            self._cutting.add(name)


def _layers_to_watch(policy: Policy) -> dict[str, nn.Module]:
    """Return every module but two kinds, whose outputs rightly have no gradient.

    A rotary embedding takes the hidden states only for their dtype. And on the slow path the policy detaches the
    LM head's input on purpose, to compute the logits in chunks, which cuts off the modules around the head.
    """
    head = policy.model.get_output_embeddings()
    return {
        name: layer
        for name, layer in policy.tuned.named_modules()
        if not hasattr(layer, "rope_type") and (layer is head or head not in layer.modules())
    }


def _first_culprit(names: list[str], reach_output: Callable[[Collection[str]], bool]) -> str | None:
    """Bisect for the first name whose NaN reaches the output."""
    if not names or not reach_output(names):
        return None
    while len(names) > 1:
        half = len(names) // 2
        names = names[:half] if reach_output(names[:half]) else names[half:]
    return names[0]


def _nan_input(_: nn.Module, args: Any, kwargs: Any) -> Any:
    """Fill a layer's first floating-point input with NaN, as a forward pre-hook."""
    first = _floating((args, kwargs))[0]
    return tree_map(lambda leaf: torch.full_like(first, torch.nan) if leaf is first else leaf, (args, kwargs))


def _floating(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and leaf.is_floating_point()]


def _has_loss(samples: Sequence[Sample]) -> bool:
    return any(sample.loss_mask.any() for sample in samples)


def _has_images(samples: Sequence[Sample]) -> bool:
    return any(sample.images and sample.loss_mask.any() for sample in samples)
