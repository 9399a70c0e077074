"""Fake GPU kernels for memory tracing. They compute nothing, and allocate the same tensors as the real ones."""

from typing import Any

import torch
from torch import Tensor


class _FlashAttention(torch.autograd.Function):
    """Tensors are (batch, tokens, heads, head size). There is no mask, and no matrix of scores."""

    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        output = query.new_empty(query.shape)
        context.save_for_backward(query, key, value, output, query.new_empty(query.shape[:-1], dtype=torch.float32))
        return output

    @staticmethod
    def backward(context: Any, _: Tensor) -> tuple[Tensor, ...]:
        query, key, value, *_ = context.saved_tensors
        # The queries' gradient is summed in float32, and each head has its own gradient of keys that heads share.
        workspace = [query.new_empty(query.shape, dtype=torch.float32)]
        workspace += [query.new_empty(2, *query.shape)] if key.shape != query.shape else []
        return tuple(tensor.new_empty(tensor.shape) for tensor in (query, key, value))


def flash_attention(_: Any, query: Tensor, key: Tensor, value: Tensor, *__: Any, **___: Any) -> tuple[Tensor, None]:
    """This has the signature of transformers' attention functions, which get (batch, heads, tokens, head size)."""
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else value.dtype
    return _FlashAttention.apply(*(tensor.transpose(1, 2).to(dtype) for tensor in (query, key, value))), None


def sdpa(module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, None]:
    """The same kernel, after transformers 4 has given each head a copy of its keys and values."""
    if (copies := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(copies, 1), value.repeat_interleave(copies, 1)
    return flash_attention(module, query, key, value)


def dropout(inputs: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """CUDA keeps a mask of one byte per element, while a CPU keeps it in the dtype of the inputs."""
    return torch.native_dropout(inputs, p, True)[0] if training and p else inputs


class FusedLinearLoss(torch.autograd.Function):
    """The LM head fused with the loss. It computes its gradients in the forward pass, one chunk of tokens at a time."""

    @staticmethod
    def forward(context: Any, hidden: Tensor, weight: Tensor) -> Tensor:
        context.gradients = torch.empty_like(hidden), torch.empty_like(weight) if weight.requires_grad else None
        chunk_of_logits = torch.empty_like(hidden, dtype=torch.float32)
        return chunk_of_logits.new_empty(())

    @staticmethod
    def backward(context: Any, _: Tensor) -> tuple[Tensor, Tensor | None]:
        return vars(context).pop("gradients")
