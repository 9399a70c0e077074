"""Applies a mesh's parallelism to a policy, and tracks which slice of each weight this rank holds."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from trimtab.hardware.memory import trim_heap
from trimtab.models.policy import Policy
from trimtab.models.spec import num_experts
from trimtab.models.submodules import get_decoder, transformer_layers, vision_encoder_weights
from trimtab.models.tensor_slice import TensorSlice
from trimtab.parallel.expert_parallel import apply_expert_parallel, expert_modules, expert_slice, is_expert_weight
from trimtab.parallel.fsdp import SUPPORTS_UNUSED_PARAMS, apply_fsdp
from trimtab.parallel.mesh import Mesh, RankGroup, split_into_buckets
from trimtab.parallel.placeholders import PlaceholderWeights
from trimtab.parallel.tensor_parallel import apply_tensor_parallel, tensor_parallel_slice
from trimtab.parallel.ulysses import TokenParallelLMHead, apply_sequence_parallel


@dataclass(frozen=True)
class ShardSpec:
    """The slice of one weight that this rank holds."""

    slice: TensorSlice
    holders: RankGroup
    """The ranks that hold this same slice. Each has a part of its gradient, and the first is its owner."""
    dtype: torch.dtype


@dataclass(frozen=True)
class ShardedModel:
    """One rank's part of a policy. Its forward pass gives the whole result on each rank of the model-parallel group."""

    policy: Policy
    mesh: Mesh
    shard_specs: dict[str, ShardSpec] = field(default_factory=dict)
    """The spec of every weight, under the names of `Policy.trainable`."""
    master_weights: dict[str, Tensor] = field(default_factory=dict)
    """Float32 slices of the LoRA weights that had to be cast for FSDP2 before the optimizer could take them."""

    def reshard(self) -> None:
        """Free the gathered weights after forward passes that no backward pass follows."""
        if self.mesh.sharding:
            self.policy.reshard()  # type: ignore[operator]

    def trainable(self) -> dict[str, nn.Parameter]:
        """Return this rank's non-empty slices as ordinary parameters, which share the policy's storage."""
        return {
            name: nn.Parameter(to_local(weight)) if isinstance(weight, DTensor) else weight
            for name, weight in self.policy.trainable().items()
            if self.shard_specs[name].slice.size
        }

    def register_gradient_hook(self, hook: Callable[[str, Tensor], None]) -> None:
        """Pass `hook` the name and the gradient of each FSDP2 shard, after each micro-batch's reduce-scatter.

        `hook` must not refer to the policy: the garbage collector does not see a cycle through a tensor's hook.
        """
        is_copied_to_host = self.mesh.cpu_offload and self.mesh.device.type != "cpu"

        def take_gradient(name: str, weight: Any) -> None:
            if is_copied_to_host:
                # Not every release of torch waits for the copy to the host before it calls this.
                torch.accelerator.current_stream().synchronize()
            gradient = to_local(weight.grad)
            weight.grad = None
            if gradient.numel():
                hook(name, gradient)

        for name, weight in self.policy.trainable().items():
            if isinstance(weight, DTensor):
                weight.register_post_accumulate_grad_hook(partial(take_gradient, name))

    def reduce_gradients(self, gradients: Mapping[str, Tensor]) -> Tensor:
        """All-reduce each slice's gradient over its holders in place, and return the whole gradient's norm."""
        mesh = self.mesh
        for ranks in dict.fromkeys((mesh.tensor, mesh.replicas, mesh.expert_replicas, mesh.world)):
            shared = [gradient for name, gradient in gradients.items() if self.shard_specs[name].holders is ranks]
            ranks.all_reduce_(shared, mesh.device)
        owned = [gradient for name, gradient in gradients.items() if self.is_owner(name)]
        squared_norm = nn.utils.get_total_norm(owned).to(mesh.device).square()
        mesh.world.all_reduce_([squared_norm], mesh.device)
        return squared_norm.sqrt()

    def is_owner(self, name: str) -> bool:
        """Return whether this rank is the one that counts its slice in norms, gathers and checkpoints."""
        spec = self.shard_specs[name]
        return spec.holders.rank == 0 and spec.slice.size > 0

    def gather(
        self, names: Iterable[str], read_slice: Callable[[str], Tensor], dtype: torch.dtype | None = None
    ) -> Iterator[dict[str, Tensor]]:
        """Yield whole tensors on every rank, a bucket at a time. `read_slice` returns this rank's slice of one."""
        specs = {name: self.shard_specs[name] for name in names}
        sizes = {name: (math.prod(spec.slice.whole_shape), dtype or spec.dtype) for name, spec in specs.items()}
        for bucket in split_into_buckets(sizes):
            if self.mesh.holds_whole_model:
                yield {name: read_slice(name).detach() for name in bucket}
                continue
            # The all-reduce adds each slice to zeros exactly once, which is exact and works for every layout.
            tensors = {}
            for name in bucket:
                own_slice, shape = specs[name].slice, specs[name].slice.whole_shape
                tensors[name] = torch.zeros(shape, dtype=dtype or specs[name].dtype, device=self.mesh.device)
                if self.is_owner(name):
                    TensorSlice.whole(shape).copy_overlap(tensors[name], own_slice, read_slice(name).detach())
            self.mesh.world.all_reduce_(tensors.values(), self.mesh.device)
            yield tensors


def parallelize(policy: Policy, mesh: Mesh, placeholders: PlaceholderWeights | None = None) -> ShardedModel:
    """Apply tensor and expert parallelism, FSDP2 and sequence parallelism to a policy in place, a layer at a time."""
    model = ShardedModel(policy, mesh)
    slicer = _WeightSlicer(model, placeholders)
    if any(weight.requires_grad for weight in vision_encoder_weights(policy.model)):
        # On a rank without an image, the backward pass must still reach the embeddings and join every collective.
        policy.model.get_input_embeddings().register_forward_hook(_require_grad)
        if not SUPPORTS_UNUSED_PARAMS:
            slicer.unsharded.update(weight for weight in vision_encoder_weights(policy.model) if weight.requires_grad)
    layers = set(decoder_layers(policy.model))
    for prefix, layer in [(name, module) for name, module in policy.tuned.named_modules() if module in layers]:
        for name, weight in layer.named_parameters(prefix):
            slicer.slice_weight(name, weight, in_layer=True)
        if mesh.tensor.size > 1:
            apply_tensor_parallel(layer, policy.model.config.get_text_config(), mesh.tensor)
        if mesh.expert.size > 1 and (all_experts := expert_modules(layer)):
            apply_expert_parallel(layer, num_experts(policy.model.config.get_text_config()), mesh.expert)
            for experts in all_experts if mesh.dims.shards_experts(offloaded=mesh.cpu_offload) else ():
                apply_fsdp(experts, mesh.expert_replicas, mesh, ignored=slicer.unsharded, is_root=False)
        if mesh.sharding:
            apply_fsdp(layer, mesh.replicas, mesh, ignored=slicer.unsharded, is_root=False)
        if placeholders:  # Otherwise the heap would keep the memory of each slice that has moved into its layer.
            trim_heap()
    for name, weight in policy.named_parameters():
        slicer.slice_weight(name.removeprefix("tuned."), weight, in_layer=False)
    if mesh.sharding:
        apply_fsdp(policy, mesh.world, mesh, ignored=slicer.unsharded, is_root=True)
    if mesh.sequence.size > 1:
        apply_sequence_parallel(policy, mesh.sequence)
    if mesh.model_parallel.size > 1 and policy.lm_head:
        policy.lm_head = TokenParallelLMHead(**vars(policy.lm_head), ranks=mesh.model_parallel)
    return model


def to_local(tensor: Tensor) -> Tensor:
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor  # type: ignore[attr-defined]


def decoder_layers(model: Any) -> list[nn.Module]:
    """Return the layers to split. A vision encoder's are left out, since ranks run it different numbers of times."""
    in_decoder = set(get_decoder(model).modules())
    return [layer for layer in transformer_layers(model) if layer in in_decoder]


class _WeightSlicer:
    """Cuts each weight down to its tensor-parallel slice, and records its `ShardSpec` in the model."""

    def __init__(self, model: ShardedModel, placeholders: PlaceholderWeights | None) -> None:
        self._model, self._placeholders = model, placeholders
        self._dtype = model.policy.model.dtype
        self._text_config = model.policy.model.config.get_text_config()
        self.unsharded: set[nn.Parameter] = set()
        """The weights that FSDP2 must leave whole."""

    def slice_weight(self, name: str, weight: nn.Parameter, *, in_layer: bool) -> None:
        """Leave the weight as this rank computes with it. Of that, FSDP2 reads and keeps only this rank's shard."""
        if name in self._model.shard_specs:
            return
        mesh = self._model.mesh
        dtype = self._dtype if "lora_" in name and weight.requires_grad else weight.dtype
        tp_slice = tensor_parallel_slice(name, weight.shape, self._text_config, mesh.tensor if in_layer else mesh.alone)
        if is_divided := in_layer and mesh.expert.size > 1 and is_expert_weight(name):
            tp_slice = expert_slice(name, weight.shape, num_experts(self._text_config), mesh.expert)
            if not mesh.dims.shards_experts(offloaded=mesh.cpu_offload):
                self.unsharded.add(weight)
        replicas = mesh.expert_replicas if is_divided else mesh.replicas
        # The trainable weights of an FSDP unit must have one dtype. The few others, such as a value head, stay whole.
        if weight.ndim == 0 or (weight.requires_grad and dtype != self._dtype):
            self.unsharded.add(weight)
        is_sharded = mesh.sharding and weight not in self.unsharded
        if is_sharded:
            fsdp_group = replicas if in_layer else mesh.world
            own_slice = tp_slice.chunk(fsdp_group.rank, fsdp_group.size)
            holders = mesh.tensor if in_layer and tp_slice.is_whole else mesh.alone
        else:
            own_slice = tp_slice
            holders = mesh.world if tp_slice.is_whole else replicas
        self._model.shard_specs[name] = ShardSpec(own_slice, holders, dtype)
        if is_sharded and dtype != weight.dtype:
            self._model.master_weights[name] = own_slice.extract(weight)
            weight.data = weight.data.to(dtype)
        if self._placeholders and self._placeholders.materialize(weight, tp_slice):
            return
        if not tp_slice.is_whole:
            weight.data = tp_slice.extract(weight)
        elif is_sharded:
            weight.data = weight.data.contiguous()


def _require_grad(_module: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
    return output.requires_grad_() if torch.is_grad_enabled() and not output.requires_grad else output
