"""FSDP2. Each decoder layer is a unit, and the rest of the policy is one more."""

from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary

from trimtab.parallel.mesh import Mesh, RankGroup

TAKES_UNUSED = hasattr(FSDPModule, "set_reduce_scatter_unused_params")
"""Whether a weight may be used on some ranks only, as a vision tower's is. torch 2.11 cannot shard such a one."""


def shard(unit: nn.Module, ranks: RankGroup, mesh: Mesh, *, unsharded: set[nn.Parameter], is_root: bool) -> None:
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


class GradientArrivals:
    """Records which weights of a sharded policy got a gradient from autograd on this rank.

    The shards' gradients cannot tell, since FSDP2 gives zeros to a weight that got none. So the hooks go on the
    gathered weights, which a unit holds only while it runs.
    """

    def __init__(self, policy: nn.Module) -> None:
        self.names: set[str] = set()
        """As in `Policy.trainable`."""
        self._hooked = WeakIdKeyDictionary()
        units: dict[str, Any] = {name: unit for name, unit in policy.named_modules() if isinstance(unit, FSDPModule)}
        for prefix, unit in units.items():
            unit.register_forward_pre_hook(partial(self._hook_gathered_weights, prefix))

    def _hook_gathered_weights(self, prefix: str, unit: nn.Module, _inputs: Any) -> None:
        for name, weight in unit.named_parameters(prefix):
            if weight.requires_grad and not isinstance(weight, DTensor) and weight not in self._hooked:
                self._hooked[weight] = weight.register_hook(partial(_arrive, self.names, name.removeprefix("tuned.")))


def _arrive(names: set[str], name: str, _gradient: torch.Tensor) -> None:
    names.add(name)
