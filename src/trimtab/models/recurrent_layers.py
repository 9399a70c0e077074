"""Hands the convolutions and scans of a stock model's recurrent layers to a `RecurrenceBackend`.

A stock layer would run straight across a packed sequence, from one branch into the next. transformers has no registry
for these operations, as it has for attention. But each is a function of the model's module that receives the forward
pass's keyword arguments. Those functions are wrapped here, and pass on any call without trimtab's arguments.

The learner's backend is in `tree_recurrence.py`, and the sampler's are in `sampler/state_cache.py`.
"""

import sys
from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any, Protocol

from torch import Tensor, nn
from torch.nn.functional import softplus
from transformers.activations import ACT2FN

from trimtab.models.cache_layout import RECURRENT_LAYER_TYPES
from trimtab.models.scan_rules import GatedDeltaRule, Mamba2Rule, ScanRule


class RecurrenceBackend(Protocol):
    """Computes the convolutions and scans of every layer in one forward pass. `layer` is the layer's index."""

    def convolve(self, layer: int, conv: nn.Conv1d, inputs: Tensor) -> Tensor:
        """Return the causal depthwise convolution of `inputs` [tokens, channels], in the same shape."""

    def scan(self, layer: int, rule: ScanRule, inputs: Sequence[Tensor]) -> Tensor:
        """Return the rule's outputs [tokens, heads, head_dim], for inputs of [tokens, ...]."""


def redirect_recurrent_layers(decoder: Any) -> None:
    """Make the decoder's recurrent layers use the backend that it is given as `trimtab_recurrence`."""
    modeling = _modeling_module(decoder)
    for name, replacement in _REPLACEMENTS.items():
        if (stock := getattr(modeling, name, None)) is not None and not hasattr(stock, "trimtab_wrapped"):
            setattr(modeling, name, _redirected(stock, partial(replacement, modeling)))
    for index, (layer, layer_type) in enumerate(zip(decoder.layers, decoder.config.layer_types, strict=True)):
        if layer_type in RECURRENT_LAYER_TYPES:
            layer.register_forward_pre_hook(partial(_pass_index, index), with_kwargs=True)


def can_redirect(decoder: Any) -> bool:
    """Whether the installed transformers writes this decoder's recurrent layers with the functions expected here."""
    return hasattr(_modeling_module(decoder), "causal_conv1d_forward")


def _modeling_module(decoder: Any) -> Any:
    return sys.modules[type(decoder).__module__]


def _pass_index(index: int, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return args, kwargs | {"trimtab_layer": index}


def _redirected(stock: Callable[..., Any], replacement: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(stock, updated=())
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        if (backend := kwargs.get("trimtab_recurrence")) is None:
            return stock(*args, **kwargs)
        return replacement(backend, kwargs["trimtab_layer"], *args, **kwargs)

    dispatch.trimtab_wrapped = stock  # type: ignore[attr-defined]
    return dispatch


def _convolve(
    _modeling: Any,
    backend: RecurrenceBackend,
    layer: int,
    conv: nn.Conv1d,
    inputs: Tensor,
    *_: Any,
    activation: str | None = None,
    **__: Any,
) -> Tensor:
    """Replace `causal_conv1d_forward`, whose inputs and outputs are [1, channels, tokens]."""
    outputs = backend.convolve(layer, conv, inputs.squeeze(0).T)
    return (ACT2FN[activation](outputs) if activation else outputs).T.unsqueeze(0)


def _delta_rule(
    modeling: Any, backend: RecurrenceBackend, layer: int, *qkv: Tensor, g: Tensor, beta: Tensor, **_: Any
) -> tuple[Tensor, None]:
    """Replace `torch_chunk_gated_delta_rule`."""
    rule = GatedDeltaRule(modeling.torch_chunk_gated_delta_rule)
    return backend.scan(layer, rule, [tensor.squeeze(0) for tensor in (*qkv, g, beta)]).unsqueeze(0), None


def _mamba2(modeling: Any, backend: RecurrenceBackend, layer: int, mixer: Any, *arguments: Any, **_: Any) -> Tensor:
    """Replace `mamba2_scan_forward`."""
    x, write, read, step_size = (tensor.squeeze(0) for tensor in arguments[:4])
    step_size = softplus(step_size.float() + mixer.dt_bias).clamp(*mixer.time_step_limit)
    write, read = (tensor.unflatten(-1, (mixer.n_groups, -1)) for tensor in (write, read))
    rule = Mamba2Rule(modeling.mamba2_chunk_scan, -mixer.A_log.float().exp(), mixer.D)
    outputs = backend.scan(layer, rule, [x.unflatten(-1, (mixer.num_heads, -1)), step_size, write, read])
    return outputs.flatten(1).unsqueeze(0)


_REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_forward": _convolve,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "mamba2_scan_forward": _mamba2,
}
