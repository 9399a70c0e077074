"""Expert parallelism as in GShard (Lepikhin et al., 2020), with no limit on an expert's tokens.

Each rank of a group holds an equal run of every layer's routed experts, and routes its own tokens. One all-to-all sends
each token to the ranks of its experts, and a second brings the results back. Routers and shared experts are not split.

transformers has its own, which replaces the experts' forward pass and so knows neither their LoRA nor their 4 bits.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._subclasses.fake_tensor import is_fake

from trimtab.core.errors import InputError
from trimtab.core.patching import with_mixin
from trimtab.gpu_kernels.experts import ExpertFactors
from trimtab.models.experts import ExpertsLora, RoutedExperts, SortedRows, find_experts, sum_per_token
from trimtab.models.quantized_experts import StackFormat
from trimtab.models.tensor_slice import TensorSlice
from trimtab.parallel.mesh import RankGroup

PLANNED_IMBALANCE = 1.25
"""The planner's tensors have no values. It assumes that a rank receives this many times the rows that it sends."""


def is_expert_weight(name: str) -> bool:
    """Return whether a weight of a decoder layer belongs to the routed experts, or to their LoRA."""
    return "experts" in name.split(".")


def expert_slice(name: str, shape: Sequence[int], num_experts: int, ranks: RankGroup) -> TensorSlice:
    """Return this rank's experts of a stack, a bias or a LoRA factor."""
    whole = TensorSlice.whole(shape)
    if "lora_B" not in name.split("."):
        return whole.chunk(ranks.rank, ranks.size)
    own = _own_experts(num_experts, ranks)  # peft's B is [out, rank · experts], so an expert's columns lie apart.
    return whole.with_spans(1, tuple((row + own.start, row + own.stop) for row in range(0, shape[1], num_experts)))


def apply_expert_parallel(layer: nn.Module, num_experts: int, ranks: RankGroup) -> None:
    """Make a decoder layer whose experts' weights have been sliced give the whole layer's output."""
    own = _own_experts(num_experts, ranks)
    all_experts = find_experts(layer).values()
    if not all_experts or not all(isinstance(experts, RoutedExperts) for experts in all_experts):
        problem = "the model's experts were loaded in a quantized format that trimtab cannot divide."
        raise InputError(problem, key="resources.expert_parallel", remedy="Set it to 1, or name the original model.")
    for experts in all_experts:
        experts.__class__ = with_mixin(_ParallelExperts, type(experts))
        experts.expert_ranks = ranks
    for module in layer.modules():
        if isinstance(module, ExpertsLora):
            module.num_experts = own.stop - own.start
        elif isinstance(module, StackFormat):
            module.keep_experts(own)


def expert_modules(layer: nn.Module) -> list[nn.Module]:
    """Return the modules by which a layer calls its routed experts. With LoRA, those are the outermost wrappers."""
    return [module for name, module in layer.named_modules() if name.rpartition(".")[2] == "experts"]


class _ParallelExperts(nn.Module):
    """A mixin for `RoutedExperts` that hold only this rank's experts."""

    expert_ranks: RankGroup

    def run_rows(self: Any, hidden_states: Tensor, rows: SortedRows, adapters: Mapping[str, ExpertFactors]) -> Tensor:
        ranks, num_own = self.expert_ranks, len(self.down_proj)
        ends = rows.ends(ranks.size * num_own)
        sent_counts = ends.diff(prepend=ends.new_zeros(1)).view(ranks.size, num_own)
        received_counts = ranks.all_to_all(sent_counts)
        sent, received = _rows_per_rank(sent_counts, received_counts, len(rows.order))
        inputs = _Exchange.apply(_GatherRows.apply(hidden_states, rows), sent, received, ranks)

        # The rows arrive sorted by rank, and then by expert.
        num_rows = sum(received)
        own_experts = torch.arange(num_own, device=ends.device).repeat(ranks.size)
        expert_of_row = own_experts.repeat_interleave(received_counts.flatten(), output_size=num_rows)
        if not num_rows:  # The backward pass must still reach both exchanges, so one row runs and is dropped.
            inputs, expert_of_row = nn.functional.pad(inputs, (0, 0, 0, 1)), own_experts[:1]
        own_rows = SortedRows.of(expert_of_row[:, None])
        outputs = RoutedExperts.run_rows(self, inputs, own_rows, adapters)
        del inputs
        outputs = outputs.index_select(0, own_rows.rows_of_token[:num_rows, 0])
        return _Exchange.apply(outputs, received, sent, ranks)


class _GatherRows(torch.autograd.Function):
    """Copies each token to its rows. Unlike that of `index_select`, the backward pass is deterministic on a GPU."""

    @staticmethod
    def forward(ctx: Any, hidden_states: Tensor, rows: SortedRows) -> Tensor:
        ctx.save_for_backward(rows.rows_of_token)
        return hidden_states.index_select(0, rows.token_of_row)

    @staticmethod
    def backward(ctx: Any, grad_rows: Tensor) -> tuple[Tensor, None]:
        return sum_per_token(grad_rows, ctx.saved_tensors[0], None), None


class _Exchange(torch.autograd.Function):
    """An all-to-all that sends `sent[i]` rows to rank i and gets `received[i]` from it. Its adjoint is the way back."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], ranks: RankGroup) -> Tensor:
        ctx.way_back = received, sent, ranks
        result = rows.new_empty(sum(received), rows.shape[1])
        dist.all_to_all_single(result, rows.contiguous(), received, sent, group=ranks.group)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _Exchange.apply(gradient, *ctx.way_back), None, None, None


def _own_experts(num_experts: int, ranks: RankGroup) -> slice:
    per_rank = num_experts // ranks.size
    return slice(ranks.rank * per_rank, (ranks.rank + 1) * per_rank)


def _rows_per_rank(sent_counts: Tensor, received_counts: Tensor, num_sent: int) -> list[list[int]]:
    """Return the rows sent to each rank and received from each, given [ranks, own experts]. It waits for a GPU."""
    if is_fake(sent_counts):
        return [[num_sent], [math.ceil(PLANNED_IMBALANCE * num_sent)]]
    return torch.stack([sent_counts, received_counts]).sum(2).tolist()
