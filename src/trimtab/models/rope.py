"""Hands a stock model's RoPE to a kernel.

transformers applies RoPE in a function of the model's module, which is wrapped here. The wrapper uses the kernel only
for rotary tables that a hook has marked, so other models of the same class are unaffected.
"""

import sys
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from torch import Tensor, nn

from trimtab.models.families import family_of

RopeKernel = Callable[[Tensor, Tensor | None, Tensor, Tensor], tuple[Tensor, Any]]
"""Rotates a query and any key, each of [tokens, heads, head_dim], by `cos` and `sin` of [tokens, pairs of features]."""


def redirect_rope(decoder: Any, kernel: RopeKernel) -> None:
    modeling: Any = sys.modules[type(decoder).__module__]
    stock, tables = getattr(modeling, "apply_rotary_pos_emb", None), getattr(decoder, "rotary_emb", None)
    if stock is None or tables is None:
        return
    if not hasattr(stock, "trimtab_wrapped"):
        modeling.apply_rotary_pos_emb = _redirected(stock)
    tables.register_forward_hook(partial(_mark, kernel, family_of(decoder.config.model_type).repeats_rotary_tables))


def _mark(kernel: RopeKernel, is_repeated: bool, _module: nn.Module, _inputs: Any, tables: tuple[Any, Any]) -> None:
    cos = tables[0]
    if len(cos) == 1:  # The fast path has one packed sequence.
        cos.trimtab_rope = kernel, cos.shape[-1] // 2 if is_repeated else cos.shape[-1]


def _redirected(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function of (query, key, cos, sin), or Gemma 4's of (x, cos, sin). Heads are at `unsqueeze_dim`."""

    @wraps(stock, updated=())
    def dispatch(*arguments: Any, **options: Any) -> Any:
        if len(arguments) < 3 or not hasattr(arguments[-2], "trimtab_rope"):
            return stock(*arguments, **options)
        *tensors, cos, sin = arguments
        (kernel, pairs), heads_dim = cos.trimtab_rope, options.get("unsqueeze_dim", 1)
        query, key, *_ = *(tensor.transpose(heads_dim, 2).squeeze(0) for tensor in tensors), None
        rotated = kernel(query, key, cos[0, :, :pairs], sin[0, :, :pairs])
        outputs = tuple(tensor.unsqueeze(0).transpose(heads_dim, 2) for tensor in rotated[: len(tensors)])
        return outputs if len(outputs) > 1 else outputs[0]

    dispatch.trimtab_wrapped = stock  # type: ignore[attr-defined]
    return dispatch
