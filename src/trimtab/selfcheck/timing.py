"""Times each GPU kernel against the operators that it replaces, on random tensors of the real model's widths.

The kernels' block sizes are tuned on an H100, and on another GPU a kernel may lose. It is then turned off.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from timeit import timeit
from typing import Any

import numpy as np
import peft
import torch
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm, apply_rotary_pos_emb

from trimtab.core.records import SamplingParams
from trimtab.gpu_kernels.experts import expert_linear
from trimtab.gpu_kernels.layers import TritonGateFunction, TritonRMSNormFunction, TritonRopeFunction
from trimtab.gpu_kernels.logits import LogitTransform, TritonLogprobsFunction, sample_with_triton
from trimtab.models.attention import AttentionParams, TreeAttention
from trimtab.models.cache_layout import CacheLayout, KVShape, kv_shape
from trimtab.models.grouped_matmul import RowGroups
from trimtab.models.joined_projections import find_joined, join_projections
from trimtab.models.kernels import KernelConfig
from trimtab.models.lm_head import target_logprobs
from trimtab.models.lora import fuse_lora_layers
from trimtab.models.packing import build_prefix_tree
from trimtab.models.quantization import quantize_linear
from trimtab.models.scan_rules import GatedDeltaRule
from trimtab.sampler.cache_shape import CacheShape
from trimtab.sampler.cuda_graphs import capture_graph
from trimtab.sampler.kv_cache import DecodeAttention, DecodeInputs, KVCache, TritonDecodeAttention
from trimtab.sampler.sampling import sample_tokens

TOLERATED_SLOWDOWN = 1.1
"""Timings are noisy, so a kernel that is about as fast as the stock operators stays on."""
_ROUNDS, _CALLS_PER_ROUND = 20, 2
_GROUP_SIZE = 8
_EXPERTS, _MAX_EXPERT_WIDTH = 8, 1024
_MAX_STATE_WIDTH = 128

_Call = Callable[[], Any]


@dataclass(frozen=True)
class TimingSizes:
    """The sizes at which the kernels are timed. The tensors take a few hundred MiB at most."""

    hidden_size: int
    mlp_width: int
    heads: int
    kv: KVShape
    vocab_size: int
    tokens: int = 1024
    """The tokens of a micro-batch, and of a sequence in the KV cache."""
    batch_size: int = 32

    @classmethod
    def of(cls, text_config: Any) -> "TimingSizes":
        hidden_size, heads = text_config.hidden_size, getattr(text_config, "num_attention_heads", None) or 1
        width = getattr(text_config, "intermediate_size", None)
        mlp_width = min(width, 2**14) if isinstance(width, int) else hidden_size
        return cls(hidden_size, mlp_width, heads, kv_shape(text_config, 0), text_config.vocab_size)


class KernelTimer:
    """Has a method for each timed path, under that path's name, which returns the kernel's call and the stock one."""

    def __init__(self, sizes: TimingSizes, dtype: torch.dtype, device: torch.device) -> None:
        self._sizes, self._dtype, self._device = sizes, dtype, device

    def slowdown(self, path: str) -> float:
        """Return the kernel's time as a multiple of the stock operators'. The two take turns, after a warm-up.

        Each counts with its best round, because another process on the GPU can only add time.
        """
        calls = getattr(self, path)()
        rounds = [[self._seconds(call) for call in calls] for _ in range(1 + _ROUNDS)]
        ours, stock = map(min, zip(*rounds[1:], strict=True))
        return ours / stock

    def triton_norms(self) -> tuple[_Call, _Call]:
        x = self._random(self._sizes.tokens, self._sizes.hidden_size)
        stock = LlamaRMSNorm(self._sizes.hidden_size).to(self._device, self._dtype).requires_grad_(False)
        return self._training(lambda x: TritonRMSNormFunction.apply(x, stock.weight, 0.0, 1e-6), stock, x)

    def triton_rope(self) -> tuple[_Call, _Call]:
        sizes, half = self._sizes, self._sizes.kv.head_dim // 2
        query, key = (self._random(sizes.tokens, heads, 2 * half) for heads in (sizes.heads, sizes.kv.heads))
        table = self._random(sizes.tokens, 2 * half)
        return self._training(
            lambda query, key: TritonRopeFunction.apply(query, key, table[:, :half], table[:, :half]),
            lambda query, key: apply_rotary_pos_emb(query, key, table, table),
            *(query, key),
        )

    def triton_activations(self) -> tuple[_Call, _Call]:
        return self._training(
            lambda gate, up: TritonGateFunction.apply(gate, up, False),
            lambda gate, up: nn.functional.silu(gate) * up,
            *self._random(2, self._sizes.tokens, self._sizes.mlp_width),
        )

    def triton_lm_head(self) -> tuple[_Call, _Call]:
        raw = self._random(2 * self._sizes.batch_size, self._sizes.vocab_size)
        targets = raw.argmax(-1)
        return self._training(
            lambda raw: TritonLogprobsFunction.apply(raw, targets, LogitTransform(1.0, None, 1.0))[:, 0],
            lambda raw: target_logprobs(raw.float(), targets, 1.0),
            raw,
        )

    def flash_attention(self) -> tuple[_Call, _Call]:
        length = self._sizes.tokens // 4
        tree = build_prefix_tree([np.repeat([0, branch], length) for branch in (1, 2, 3)])
        kernels, layer = KernelConfig.of(self._device), AttentionParams(0, 0.1, None, None)
        ours, stock = (TreeAttention(tree.branches, self._device, k) for k in (kernels, replace(kernels, flash=False)))
        return self._training(partial(ours.attend, layer), partial(stock.attend, layer), *self._qkv(len(tree.ids)))

    def triton_decoding(self) -> tuple[_Call, _Call]:
        sizes, batch_size = self._sizes, self._sizes.batch_size
        shape = CacheShape(batch_size // _GROUP_SIZE, sizes.tokens // 4, batch_size, sizes.tokens // 2, _GROUP_SIZE)
        cache = KVCache(CacheLayout({0: sizes.kv}, {}, {}), shape, self._dtype, self._device)
        rows = torch.arange(batch_size, device=self._device)
        lengths = torch.full_like(rows, shape.prefix_tokens), torch.full_like(rows, shape.sequence_tokens * 3 // 4)
        inputs = DecodeInputs(rows, *lengths, rows, rows, rows, rows[-1:] + 1)
        ours = TritonDecodeAttention(torch.from_numpy(cache.stores).to(self._device), shape, inputs)
        query, key, value = self._qkv(batch_size)
        arguments = AttentionParams(0, 0.1, None, None), query, key, value
        stock = DecodeAttention(cache, shape, inputs)  # It also keeps the cache alive.
        return self._graphed(partial(ours.attend, *arguments), partial(stock.attend, *arguments))

    def triton_experts(self) -> tuple[_Call, _Call]:
        """Without the kernel a mixture has no graphs, so the stock call is not captured."""
        sizes = self._sizes
        weight = self._random(_EXPERTS, min(sizes.mlp_width, _MAX_EXPERT_WIDTH), sizes.hidden_size)
        rows = self._random(sizes.batch_size, sizes.hidden_size)
        ends = torch.arange(1, _EXPERTS + 1, device=self._device) * len(rows) // _EXPERTS
        stock = RowGroups(ends, len(rows), KernelConfig.of(self._device))
        return self._capture(partial(expert_linear, rows, None, ends, weight)), partial(stock.matmul, rows, weight.mT)

    def triton_recurrence(self) -> tuple[_Call, _Call]:
        batch_size, heads = self._sizes.batch_size, self._sizes.heads
        width = min(self._sizes.kv.head_dim, _MAX_STATE_WIDTH)
        state = torch.zeros(batch_size, heads, width, width, device=self._device)
        gates = self._random(batch_size, heads).sigmoid()
        inputs = *self._random(3, batch_size, heads, width), gates.log(), gates
        rule, num_running = GatedDeltaRule(NotImplemented), torch.tensor([batch_size], device=self._device)
        ours = partial(rule.step_with_triton, state, num_running, *inputs)
        return self._graphed(ours, partial(rule.step, state, *inputs))

    def triton_sampling(self) -> tuple[_Call, _Call]:
        logits = self._random(self._sizes.batch_size, self._sizes.vocab_size)
        uniforms = torch.linspace(0, 0.9, len(logits), dtype=torch.float64, device=self._device)

        def sample_twice(sample: Callable[[Tensor, Tensor, SamplingParams], Tensor]) -> list[Tensor]:
            return [sample(logits, uniforms, SamplingParams(1, top_p=top_p)) for top_p in (1.0, 0.95)]

        return self._graphed(partial(sample_twice, sample_with_triton), partial(sample_twice, sample_tokens))

    def joined_projections(self) -> tuple[_Call, _Call]:
        sizes, x = self._sizes, self._random(self._sizes.batch_size, self._sizes.hidden_size)
        heads = {"q_proj": sizes.heads, "k_proj": sizes.kv.heads, "v_proj": sizes.kv.heads}

        def make_layers() -> nn.ModuleDict:
            layers = nn.ModuleDict({name: self._linear(count * sizes.kv.head_dim) for name, count in heads.items()})
            peft.inject_adapter_in_model(peft.LoraConfig(r=16, target_modules=list(heads)), layers)
            fuse_lora_layers(layers.to(self._dtype))
            return layers

        ours, stock = make_layers(), make_layers()
        join_projections(ours)
        find_joined(ours)[0].begin_sampling()
        return self._graphed(lambda: [ours[name](x) for name in heads], lambda: [stock[name](x) for name in heads])

    def fused_4bit_matmul(self) -> tuple[_Call, _Call]:
        """bitsandbytes fuses only where that pays, which is for wide layers and for the few rows that end a batch."""
        x = self._random(self._sizes.batch_size, self._sizes.hidden_size)
        ours, stock = (quantize_linear(self._linear(self._sizes.mlp_width), self._dtype) for _ in range(2))
        ours.samples_fused = True
        return self._graphed(lambda: (ours(x), ours(x[:_GROUP_SIZE])), lambda: (stock(x), stock(x[:_GROUP_SIZE])))

    def _training(self, ours: Callable[..., Any], stock: Callable[..., Any], *inputs: Tensor) -> tuple[_Call, _Call]:
        """Return calls of a forward and a backward pass, as graphs: in training the host runs ahead of the GPU."""

        def both_passes(function: Callable[..., Any]) -> Any:
            leaves = [tensor.detach().requires_grad_() for tensor in inputs]
            outputs = function(*leaves)
            return torch.autograd.grad(outputs, leaves, outputs)

        return self._capture(partial(both_passes, ours)), self._capture(partial(both_passes, stock))

    @torch.inference_mode()
    def _graphed(self, ours: _Call, stock: _Call) -> tuple[_Call, _Call]:
        return self._capture(torch.inference_mode()(ours)), self._capture(torch.inference_mode()(stock))

    def _capture(self, call: _Call) -> _Call:
        replay = capture_graph(call, self._device)[0]
        return lambda: (replay(), call)  # A graph does not keep the tensors that it reads alive, and `call` does.

    def _seconds(self, call: _Call) -> float:
        """A GPU's own clock leaves out the wait for its turn, which is long while another process uses it."""
        if self._device.type != "cuda":
            return timeit(call, number=_CALLS_PER_ROUND)
        began, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        call()
        began.record()
        for _ in range(_CALLS_PER_ROUND):
            call()
        ended.record()
        ended.synchronize()
        return began.elapsed_time(ended) / 1000

    def _qkv(self, tokens: int) -> list[Tensor]:
        sizes = self._sizes
        return [self._random(tokens, n, sizes.kv.head_dim) for n in (sizes.heads, sizes.kv.heads, sizes.kv.heads)]

    def _linear(self, outputs: int) -> nn.Linear:
        return nn.Linear(self._sizes.hidden_size, outputs, bias=False, device=self._device, dtype=self._dtype)

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self._dtype, device=self._device)
