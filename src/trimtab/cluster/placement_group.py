"""Reserving devices, and starting an actor on each."""

import os
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from trimtab.cluster.actor import Actor
from trimtab.cluster.rpc import WorkerHandle
from trimtab.core.errors import DoesNotFitError, InputError
from trimtab.core.text import plural

_RESERVING_SECONDS = 10
# NCCL reaches a neighbour directly only if the process can see it, so a worker picks from the node's own mask.
_MASKS_KEPT = {
    f"RAY_EXPERIMENTAL_NOSET_{mask}": "1"
    for mask in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ZE_AFFINITY_MASK")
}


@contextmanager
def hired(count: int, each: dict[str, float] | None) -> Iterator[list[WorkerHandle]]:
    """Node by node. `each` is what one reserves; with None they run here, and the driver gives out devices."""
    environment = dict(_MASKS_KEPT)
    if each is None:
        each = {f"node:{ray.util.get_node_ip_address()}": 0.001}
        # Ray's own processes have another home, and the user's holds the models.
        environment |= {name: os.environ.get(name, os.path.expanduser("~")) for name in ("HOME", "USERPROFILE")}  # noqa: PTH111
    ((resource, amount),) = each.items()
    needs = f"The run needs {plural(int(count * amount), resource)} for {plural(count, 'worker')}"
    if (total := ray.cluster_resources().get(resource, 0)) < count * amount:
        raise InputError(
            f"{needs}, and the cluster has {total:g}. Lower resources.workers or sampler_devices, or add nodes."
        )
    told: set[str] = set()
    with ExitStack() as stack:
        group = ray.util.placement_group([each] * count, strategy="PACK")
        stack.callback(ray.util.remove_placement_group, group)
        if not group.wait(_RESERVING_SECONDS):
            raise DoesNotFitError(
                f"{needs}, and could not reserve them in {_RESERVING_SECONDS} s: {_free(resource):g} of the cluster's "
                f"{total:g} are free. Lower resources.workers, or wait for the cluster's other jobs."
            )
        members, addresses = [], {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes()}
        for bundle, node in _node_by_node(ray.util.placement_group_table(group)["bundles_to_node_id"]):
            options: dict[str, Any] = {"num_cpus": each.get("CPU", 0), "num_gpus": each.get("GPU", 0)}
            options["scheduling_strategy"] = PlacementGroupSchedulingStrategy(group, bundle)
            actor: Any = ray.remote(runtime_env={"env_vars": environment}, **options)(Actor).remote()
            stack.callback(ray.kill, actor)
            members.append(WorkerHandle(actor, node, addresses[node], told=told))
        yield members


def share_of(kind: str, threads: int) -> dict[str, float]:
    """What one worker reserves of a joined cluster."""
    return {"CPU": threads} if kind == "cpu" else {"GPU": 1}


def has_room(count: int, each: dict[str, float], seconds: float) -> bool:
    """It asks for the room in earnest, which also tells an autoscaler what is wanted."""
    group, deadline = ray.util.placement_group([each] * count, strategy="PACK"), time.monotonic() + seconds
    try:
        while not group.wait(1):  # Ray does not hear Ctrl-C while it waits.
            if time.monotonic() > deadline:
                return False
        return True
    finally:
        ray.util.remove_placement_group(group)


def _node_by_node(nodes: dict[int, str]) -> list[tuple[int, str]]:
    """The fullest first, so that the ranks which share a layer's matrices share a node too."""
    sizes = Counter(nodes.values())
    return sorted(nodes.items(), key=lambda pair: (-sizes[pair[1]], pair[1], pair[0]))


def _free(resource: str) -> float:
    return ray.available_resources().get(resource, 0)
