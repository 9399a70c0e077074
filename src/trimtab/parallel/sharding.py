"""FSDP2. Each decoder layer is a unit, and the rest of the policy is one more."""

from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from trimtab.parallel.collectives import Ranks
from trimtab.parallel.mesh import Mesh

TAKES_UNUSED = hasattr(FSDPModule, "set_reduce_scatter_unused_params")
"""Whether a weight may be used on some ranks only, as a vision tower's is. torch 2.11 cannot shard such a one."""


def shard(unit: nn.Module, ranks: Ranks, mesh: Mesh, *, unsharded: set[nn.Parameter], is_root: bool) -> None:
    sharded: Any = fully_shard(
        unit,
        mesh=DeviceMesh.from_group(ranks.group, mesh.device.type),
        # The backward pass begins with the output layer, right where the forward pass ends.
        reshard_after_forward=not is_root,
        mp_policy=MixedPrecisionPolicy(reduce_dtype=torch.float32),
        offload_policy=CPUOffloadPolicy(pin_memory=mesh.device.type == "cuda") if mesh.on_host else OffloadPolicy(),
        ignored_params=unsharded,
    )
    # The loss has divided by the whole update's size already.
    sharded.set_gradient_divide_factor(1.0)
    sharded.set_force_sum_reduction_for_comms(True)
    if TAKES_UNUSED:
        sharded.set_reduce_scatter_unused_params(True, recurse=False)
