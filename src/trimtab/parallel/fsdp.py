"""Sharding with FSDP2. Each decoder layer is one FSDP unit, and the rest of the policy is the root unit."""

from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary

from trimtab.parallel.host_collectives import HostAllGather, HostReduceScatter
from trimtab.parallel.mesh import Mesh, RankGroup

SUPPORTS_UNUSED_PARAMS = hasattr(FSDPModule, "set_reduce_scatter_unused_params")
"""Whether torch can shard a weight that only some ranks use, such as a vision encoder's. torch 2.11 cannot."""


def apply_fsdp(unit: nn.Module, ranks: RankGroup, mesh: Mesh, *, ignored: set[nn.Parameter], is_root: bool) -> None:
    """Shard a module's weights over `ranks`, except for the `ignored` ones."""
    pin_memory = mesh.device.type == "cuda"
    sharded: Any = fully_shard(
        unit,
        mesh=DeviceMesh.from_group(ranks.group, mesh.device.type),
        # The backward pass begins with the root's LM head, right where the forward pass ends.
        reshard_after_forward=not is_root,
        mp_policy=MixedPrecisionPolicy(reduce_dtype=torch.float32),
        offload_policy=CPUOffloadPolicy(pin_memory=pin_memory) if mesh.cpu_offload else OffloadPolicy(),
        ignored_params=ignored,
    )
    # Gradients are summed and not averaged, since the loss is already normalized over the whole mini-batch.
    sharded.set_gradient_divide_factor(1.0)
    sharded.set_force_sum_reduction_for_comms(True)
    if mesh.device.type == "cpu":
        sharded.set_custom_all_gather(HostAllGather())
        sharded.set_custom_reduce_scatter(HostReduceScatter())
    if SUPPORTS_UNUSED_PARAMS:
        sharded.set_reduce_scatter_unused_params(True, recurse=False)


class GradientTracker:
    """Records which weights of a sharded policy got a gradient from autograd on this rank.

    The shards' gradients cannot tell, since FSDP2 gives zeros to a weight that got none. So the hooks go on the
    gathered weights, which a unit holds only while it runs.
    """

    def __init__(self, policy: nn.Module) -> None:
        self.names: set[str] = set()
        """The names are those of `Policy.trainable`."""
        self._hooked = WeakIdKeyDictionary()
        units: dict[str, Any] = {name: unit for name, unit in policy.named_modules() if isinstance(unit, FSDPModule)}
        for prefix, unit in units.items():
            unit.register_forward_pre_hook(partial(self._hook_gathered_weights, prefix))

    def _hook_gathered_weights(self, prefix: str, unit: nn.Module, _inputs: Any) -> None:
        for name, weight in unit.named_parameters(prefix):
            if weight.requires_grad and not isinstance(weight, DTensor) and weight not in self._hooked:
                self._hooked[weight] = weight.register_hook(partial(_record, self.names, name.removeprefix("tuned.")))


def _record(names: set[str], name: str, _gradient: torch.Tensor) -> None:
    names.add(name)
