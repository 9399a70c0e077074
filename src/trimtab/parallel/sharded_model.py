"""One rank's part of a policy."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from trimtab.core.records import Sample
from trimtab.hardware.memory import trim_heap
from trimtab.models.policy import Policy
from trimtab.models.submodules import get_decoder, transformer_layers, vision_encoder_weights
from trimtab.models.tensor_slice import TensorSlice
from trimtab.parallel import fsdp, tensor_parallel
from trimtab.parallel.mesh import Mesh, RankGroup, buckets
from trimtab.parallel.placeholders import PlaceholderWeights
from trimtab.parallel.ulysses import SharedOutputLayer, run_slice


@dataclass(frozen=True)
class ShardSpec:
    piece: TensorSlice
    holders: RankGroup
    """All that hold this very piece. Each has a part of its gradient, and the first speaks for it."""
    dtype: torch.dtype


@dataclass(frozen=True)
class ShardedModel:
    policy: Policy
    mesh: Mesh
    holdings: Mapping[str, ShardSpec]
    """Of every weight, named as in `Policy.trainable`."""
    masters: dict[str, Tensor]
    """An adapter's pieces in float32, where sharding had to round them before an optimizer could take them."""

    def __call__(self, samples: Sequence[Sample], temperature: float, **options: bool) -> Tensor:
        """`Policy.forward`, with the whole result on each rank of the row. Between calls a sampler may use it."""
        policy, mesh = self.policy, self.mesh
        with ExitStack() as changes:
            if mesh.sequence.size > 1:
                sliced = partial(run_slice, policy.run_packed, mesh.sequence)
                changes.enter_context(patch.object(policy, "run_packed", sliced))
            if mesh.row.size > 1 and policy.lm_head:
                shared = SharedOutputLayer(policy.lm_head, mesh.row)
                changes.enter_context(patch.object(policy, "lm_head", shared))
            return policy(samples, temperature, **options)

    def rest(self) -> None:
        """After passes without a backward one, which would have freed what they gathered."""
        if self.mesh.sharding:
            self.policy.reshard()  # type: ignore[operator]

    def trainable(self) -> dict[str, nn.Parameter]:
        """This rank's pieces as ordinary parameters, on the policy's own storage. Empty pieces are left out."""
        return {
            name: nn.Parameter(local(weight)) if isinstance(weight, DTensor) else weight
            for name, weight in self.policy.trainable().items()
            if self.holdings[name].piece.size
        }

    def on_gradients(self, take: Callable[[str, Tensor], None]) -> None:
        """`take` is given each micro-batch's gradient of a shard, once the ranks have added it up.

        It must not refer to the policy: the garbage collector does not see a cycle through a tensor's hook.
        """
        crosses_to_host = self.mesh.on_host and self.mesh.device.type != "cpu"

        def hand_over(name: str, weight: Any) -> None:
            if crosses_to_host:
                # Not every release of torch waits for the copy to the host before it calls this.
                torch.accelerator.current_stream().synchronize()
            gradient, weight.grad = local(weight.grad), None
            if gradient.numel():
                take(name, gradient)

        for name, weight in self.policy.trainable().items():
            if isinstance(weight, DTensor):
                weight.register_post_accumulate_grad_hook(partial(hand_over, name))

    def add_up(self, gradients: Mapping[str, Tensor]) -> Tensor:
        """Complete each piece's gradient in place, and give the whole gradient's norm, the same on every rank."""
        mesh = self.mesh
        for ranks in dict.fromkeys((mesh.tensor, mesh.replicas, mesh.everyone)):
            ranks.add_up((g for name, g in gradients.items() if self.holdings[name].holders is ranks), mesh.device)
        own = [gradient for name, gradient in gradients.items() if self.speaks_for(name)]
        square = nn.utils.get_total_norm(own).to(mesh.device).square()
        mesh.everyone.add_up([square], mesh.device)
        return square.sqrt()

    def speaks_for(self, name: str) -> bool:
        return self.holdings[name].holders.rank == 0 and self.holdings[name].piece.size > 0

    def gathered(
        self, names: Iterable[str], read: Callable[[str], Tensor], dtype: torch.dtype | None = None
    ) -> Iterator[dict[str, Tensor]]:
        """Whole tensors on every rank, a bucket at a time. `read` gives this rank's piece."""
        holdings, device = {name: self.holdings[name] for name in names}, self.mesh.device
        sizes = {name: (math.prod(h.piece.whole_shape), dtype or h.dtype) for name, h in holdings.items()}
        for bucket in buckets(sizes):
            if self.mesh.holds_whole_model:
                yield {name: read(name).detach() for name in bucket}
                continue
            # Each piece is added to zeros exactly once, which is exact, and the same under every layout.
            wholes = {}
            for name in bucket:
                piece = holdings[name].piece
                wholes[name] = torch.zeros(piece.whole_shape, dtype=sizes[name][1], device=device)
                if self.speaks_for(name):
                    TensorSlice.whole(piece.whole_shape).copy_overlap(wholes[name], piece, read(name).detach())
            self.mesh.everyone.add_up(wholes.values(), device)
            yield wholes


def local(tensor: Tensor) -> Tensor:
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor  # type: ignore[attr-defined]


def decoder_layers(model: Any) -> list[nn.Module]:
    """Not those of a vision tower, which runs a different number of times on each rank."""
    inside = set(get_decoder(model).modules())
    return [layer for layer in transformer_layers(model) if layer in inside]


def parallelize(policy: Policy, mesh: Mesh, stand_ins: PlaceholderWeights | None = None) -> ShardedModel:
    """Cut a policy down to this rank's part, in place, a layer at a time."""
    return _Spreading(policy, mesh, PlaceholderWeights() if stand_ins is None else stand_ins).part()


class _Spreading:
    def __init__(self, policy: Policy, mesh: Mesh, stand_ins: PlaceholderWeights) -> None:
        self._policy, self._mesh, self._stand_ins = policy, mesh, stand_ins
        self._dtype, self._text = policy.model.dtype, policy.model.config.get_text_config()
        self._holdings: dict[str, ShardSpec] = {}
        self._masters: dict[str, Tensor] = {}
        self._unsharded: set[nn.Parameter] = set()

    def part(self) -> ShardedModel:
        policy, mesh = self._policy, self._mesh
        if trained := {weight for weight in vision_encoder_weights(policy.model) if weight.requires_grad}:
            # The backward pass must reach as far, collectives and all, on a rank that has no image.
            policy.model.get_input_embeddings().register_forward_hook(_wanting_gradient)
            self._unsharded |= set() if fsdp.TAKES_UNUSED else trained
        del trained
        layers = set(decoder_layers(policy.model))
        for prefix, layer in [(name, module) for name, module in policy.tuned.named_modules() if module in layers]:
            self._cut_all(layer.named_parameters(prefix), in_layer=True)
            if mesh.tensor.size > 1:
                tensor_parallel.connect(layer, mesh.tensor)
            if mesh.sharding:
                fsdp.shard(layer, mesh.replicas, mesh, unsharded=self._unsharded, is_root=False)
            if self._stand_ins:  # The heap would keep the room of each piece that has moved into its layer.
                trim_heap()
        self._cut_all(((n.removeprefix("tuned."), w) for n, w in policy.named_parameters()), in_layer=False)
        if mesh.sharding:
            fsdp.shard(policy, mesh.everyone, mesh, unsharded=self._unsharded, is_root=True)
        return ShardedModel(policy, mesh, self._holdings, self._masters)

    def _cut_all(self, weights: Iterable[tuple[str, nn.Parameter]], *, in_layer: bool) -> None:
        for name, weight in weights:
            if name not in self._holdings:
                self._cut(name, weight, in_layer=in_layer)

    def _cut(self, name: str, weight: nn.Parameter, *, in_layer: bool) -> None:
        """Leaves the weight as the rank computes with it. Of that, FSDP2 reads and keeps only the rank's own rows."""
        mesh = self._mesh
        dtype = self._dtype if "lora_" in name and weight.requires_grad else weight.dtype
        block = tensor_parallel.block_of(name, weight.shape, self._text, mesh.tensor if in_layer else mesh.alone)
        # A unit's trainable weights must be of one type. The few others, such as a value head, stay whole.
        if weight.ndim == 0 or (weight.requires_grad and dtype != self._dtype):
            self._unsharded.add(weight)
        is_sharded = mesh.sharding and weight not in self._unsharded
        if is_sharded:
            over = mesh.replicas if in_layer else mesh.everyone
            piece, holders = (
                block.chunk(over.rank, over.size),
                mesh.tensor if in_layer and block.is_whole else mesh.alone,
            )
        else:
            piece, holders = block, mesh.everyone if block.is_whole else mesh.replicas
        self._holdings[name] = ShardSpec(piece, holders, dtype)
        if is_sharded and dtype != weight.dtype:
            self._masters[name] = piece.extract(weight)
            weight.data = weight.data.to(dtype)
        if self._stand_ins.fill(weight, block):
            return
        if not block.is_whole:
            weight.data = block.extract(weight)
        elif is_sharded:
            weight.data = weight.data.contiguous()


def _wanting_gradient(_module: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
    return output.requires_grad_() if torch.is_grad_enabled() and not output.requires_grad else output
