"""Joins the LoRA layers that read the same input, such as a layer's query, key and value projections.

Their frozen weights are moved into one tensor, of which each layer's parameter becomes a view. So one matmul computes
them all, and there is still one copy of the weights. That tensor also has room for the sampler's copy of LoRA:

    [outputs + rank, inputs]   the weights, and below them every layer's A
    [outputs + rank]           the biases, and zeros
    [outputs, rank]            every layer's scaled B, on the diagonal

With it, a decode step needs two matmuls for all of the layers. LoRA is never merged into the weights, which in 16 bits
would round most of it away. A parameter that is given other storage, as by FSDP2, just ends the joining.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trimtab.models.lora import FusedLoraLinear

SAME_INPUT = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
_LAST_IN_BLOCK = (("o_proj",), ("out_proj",), ("down_proj",))
"""Only a residual connection or a norm reads their outputs, which may therefore be strided."""
_ALIGNMENT = 8


class JoinedTensors(NamedTuple):
    """The three parts of the joined tensor."""

    weight: Tensor
    bias: Tensor
    lora_b: Tensor


class JoinedProjections:
    """Computes several `FusedLoraLinear` layers at once. The first of them to be called computes them all."""

    def __init__(self, layers: Sequence[Any]) -> None:
        self._layers = layers
        self._sizes = [layer.base_layer.out_features for layer in layers]
        ranks = [len(layer.factors()[1]) for layer in layers]
        self._output_spans, self._rank_spans = _spans(self._sizes), _spans(ranks)
        self._outputs, self._inputs = sum(self._sizes), layers[0].base_layer.in_features
        self._rank = sum(ranks) + -sum(ranks) % _ALIGNMENT
        rows = self._outputs + self._rank
        self._part_sizes = [rows * self._inputs, rows, self._outputs * self._rank]
        self._has_bias = layers[0].base_layer.bias is not None
        self._has_sampling_copy = False
        self._last_input: Tensor | None = None
        self._unread: dict[nn.Module, Tensor] = {}

    @property
    def is_joined(self) -> bool:
        """Whether the layers' frozen parameters are still views of one tensor."""
        first, *others = self._frozen()
        storage = first.untyped_storage()
        is_whole = storage.nbytes() == sum(self._part_sizes) * first.element_size() and not first.storage_offset()
        return is_whole and all(other.untyped_storage() is storage for other in others)

    @torch.no_grad()
    def join(self) -> None:
        if self.is_joined:
            return
        joined = self._split(self._layers[0].base_layer.weight.new_zeros(sum(self._part_sizes)))
        for layer, span in zip(self._layers, self._output_spans, strict=True):
            base = layer.base_layer
            base.weight.data = joined.weight[span].copy_(base.weight)
            if self._has_bias:
                base.bias.data = joined.bias[span].copy_(base.bias)

    @torch.no_grad()
    def begin_sampling(self) -> None:
        """Copy LoRA's present weights into the joined tensor. The sampler uses them until `end_sampling`."""
        self.join()
        joined = self._tensors()
        for layer, outputs, ranks in zip(self._layers, self._output_spans, self._rank_spans, strict=True):
            lora_b, lora_a, scale = layer.factors()
            joined.weight[self._outputs :][ranks] = lora_a
            joined.lora_b[outputs, ranks] = scale * lora_b
        self._has_sampling_copy = True

    def end_sampling(self) -> None:
        self._has_sampling_copy = False

    @property
    def is_sampling(self) -> bool:
        return self._has_sampling_copy and torch.is_inference_mode_enabled()

    def output(self, layer: nn.Module, inputs: Tensor) -> Tensor:
        """Return one layer's output for `inputs` [..., inputs]."""
        if inputs is not self._last_input or layer not in self._unread:
            whole = self.project(inputs.flatten(0, -2)).unflatten(0, inputs.shape[:-1])
            if len(self._layers) == 1:
                return whole
            self._last_input, self._unread = inputs, dict(zip(self._layers, whole.split(self._sizes, -1), strict=True))
        if len(self._unread) == 1:
            self._last_input = None
        return self._unread.pop(layer)

    def project(self, inputs: Tensor) -> Tensor:
        """Return the outputs of all the layers side by side, for `inputs` [tokens, inputs]."""
        if self.is_sampling:
            projected, lora_b = self.project_without_lora_b(inputs)
            return projected[:, : self._outputs].addmm_(projected[:, self._outputs :], lora_b.T)
        weight, bias, _ = self._tensors()
        all_b, all_a, scales = zip(*(layer.factors() for layer in self._layers), strict=True)
        segments = list(zip(self._output_spans, self._rank_spans, scales, strict=True))
        frozen = weight[: self._outputs], bias[: self._outputs] if self._has_bias else None
        return _JoinedLoraFunction.apply(inputs, *frozen, segments, *all_a, *all_b)

    def project_without_lora_b(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """While sampling, return the frozen outputs beside LoRA's first product, and the B that is left to apply."""
        weight, bias, lora_b = self._tensors()
        return nn.functional.linear(inputs, weight, bias if self._has_bias else None), lora_b

    def _frozen(self) -> Iterator[Tensor]:
        for layer in self._layers:
            yield layer.base_layer.weight
            if self._has_bias:
                yield layer.base_layer.bias

    def _tensors(self) -> JoinedTensors:
        return self._split(self._layers[0].base_layer.weight.detach().as_strided((sum(self._part_sizes),), (1,)))

    def _split(self, flat: Tensor) -> JoinedTensors:
        weight, bias, lora_b = flat.split(self._part_sizes)
        return JoinedTensors(weight.view(-1, self._inputs), bias, lora_b.view(-1, self._rank))


class _JoinedLoraFunction(torch.autograd.Function):
    """Computes x @ weight.T + bias, and adds scale · x @ A.T @ B.T to each layer's part of the result.

    A segment is a layer's outputs, its ranks and its scale. The products with A are one matmul in both passes.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, segments: Any, *factors: Tensor) -> Tensor:
        all_a, all_b = factors[: len(segments)], [lora_b.to(x.dtype) for lora_b in factors[len(segments) :]]
        lora_a = (torch.cat(all_a) if len(all_a) > 1 else all_a[0]).to(x.dtype)
        low_rank, output = x @ lora_a.T, nn.functional.linear(x, weight, bias)
        for (outputs, ranks, scale), lora_b in zip(segments, all_b, strict=True):
            output[:, outputs].addmm_(low_rank[:, ranks], lora_b.T, alpha=scale)
        ctx.segments, ctx.weight = segments, weight  # Offloading must not take the weight for an activation.
        ctx.save_for_backward(x, low_rank, lora_a, *all_b)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x, low_rank, lora_a, *all_b = ctx.saved_tensors
        grad_low_rank, grads_b = torch.empty_like(low_rank), []
        for (outputs, ranks, scale), lora_b in zip(ctx.segments, all_b, strict=True):
            grad_low_rank[:, ranks].addmm_(grad_output[:, outputs], lora_b, beta=0, alpha=scale)
            grads_b.append(torch.addmm(lora_b, grad_output[:, outputs].T, low_rank[:, ranks], beta=0, alpha=scale))
        grad_a = grad_low_rank.T @ x
        grad_x = (grad_output @ ctx.weight).addmm_(grad_low_rank, lora_a) if ctx.needs_input_grad[0] else None
        return grad_x, None, None, None, *(grad_a[ranks] for _, ranks, _ in ctx.segments), *grads_b


def join_projections(decoder: nn.Module) -> None:
    """Join each group of the decoder's layers in which all have LoRA over a frozen, unquantized weight."""
    for module in decoder.modules():
        for names in (*SAME_INPUT, *_LAST_IN_BLOCK):
            layers: list[Any] = [layer for name in names if (layer := module._modules.get(name)) is not None]
            if layers and all(map(_can_join, layers)) and len({layer.base_layer.bias is None for layer in layers}) == 1:
                joined = JoinedProjections(layers)
                joined.join()
                for layer in layers:
                    layer.joined = joined


def find_joined(decoder: nn.Module) -> list[JoinedProjections]:
    groups = (layer.joined for layer in decoder.modules() if isinstance(layer, FusedLoraLinear))
    return [joined for joined in dict.fromkeys(groups) if joined is not None]


def _can_join(layer: Any) -> bool:
    is_plain = isinstance(layer, FusedLoraLinear) and type(layer.base_layer) is nn.Linear
    return is_plain and not any(weight.requires_grad for weight in layer.base_layer.parameters())


def _spans(sizes: Sequence[int]) -> list[slice]:
    return [slice(start, end) for start, end in pairwise(accumulate(sizes, initial=0))]
