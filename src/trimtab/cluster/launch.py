"""From a layout to workers that are ready: reserved, seated, introduced to each other, and with their models."""

import os
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from trimtab.cluster.actor import WorkerActor
from trimtab.cluster.connection import connect_to_cluster, start_local_ray
from trimtab.cluster.placement import RayPlacement
from trimtab.cluster.process_groups import Transport
from trimtab.cluster.rpc import WorkerHandle, call_all, call_each
from trimtab.cluster.worker import Worker
from trimtab.cluster.worker_spec import ModelBuilder, WorkerResources, WorkerRole
from trimtab.core.errors import DoesNotFitError, InputError
from trimtab.core.fast_paths import require_agreement
from trimtab.core.settings import ParallelDims
from trimtab.core.text import plural
from trimtab.hardware.machine import Device
from trimtab.hardware.memory import MemoryMonitor
from trimtab.runs.lock import LOCK_FILES


@dataclass(frozen=True, kw_only=True)
class LaunchSpec:
    address: str | None
    """Of the cluster to join. None is this machine."""
    dims: ParallelDims
    resources: Sequence[WorkerResources]
    """The learners' first."""
    transport: Transport
    roles: Sequence[str]
    samples: bool
    folder: Path | None
    """Where the learners will write."""


class ClusterMemoryWatch(MemoryMonitor):
    """The fullest GPU. On CPUs, the fullest node's workers, or here all the run's processes if that is more."""

    def __init__(self, kind: str, members: Sequence[WorkerHandle]) -> None:
        super().__init__("cpu")
        self._kind, self._workers = kind, members

    @property
    def peak_bytes(self) -> int:
        if self._kind != "cpu":
            return max(member.peak_bytes for member in self._workers)
        nodes: Counter[str] = Counter()
        for member in self._workers:
            nodes[member.node] += member.peak_bytes
        return max(super().peak_bytes, *nodes.values())

    @property
    def worker_peak_bytes(self) -> dict[str, int]:
        return {member.name: member.peak_bytes for member in self._workers}


@contextmanager
def launch_workers(order: LaunchSpec, builder: ModelBuilder) -> Iterator[tuple[RayPlacement, MemoryMonitor]]:
    seat = order.resources[0]
    with (
        connect_to_cluster(order.address) if order.address else start_local_ray(),
        start_actors(
            len(order.resources), worker_bundle(seat.kind, seat.threads) if order.address else None
        ) as members,
        ClusterMemoryWatch(seat.kind, members) as memory,
    ):
        _name(members, order)
        if order.address and order.folder:
            _check_shared(order.folder, members[: order.dims.workers])
        seats = zip(members, order.resources, strict=True)
        seated = call_each({member: partial(Worker.sit, seat=seat, builder=builder) for member, seat in seats})
        devices, verdicts = zip(*seated, strict=True)
        require_agreement(verdicts)
        posts = assign_roles(members, devices, order.dims, samples=order.samples)
        placement, has_failed = RayPlacement(posts, order.roles, order.transport.timeout), True
        try:
            _introduce(posts, order.transport)
            call_all(members, partial(Worker.build_sampler, builder=builder))
            call_all(members[: order.dims.workers], partial(Worker.build_learners, builder=builder))
            yield placement, memory
            has_failed = False
        finally:
            placement.close(hurried=has_failed)


def _name(members: Sequence[WorkerHandle], order: LaunchSpec) -> None:
    learners = order.dims.workers
    for number, member in enumerate(members):
        member.name = f"worker {number}" if number < learners else f"sampler {number - learners}"
        member.name += f" on {member.address}" if order.address else ""


def assign_roles(
    members: Sequence[WorkerHandle], devices: Sequence[Device | None], dims: ParallelDims, *, samples: bool
) -> dict[WorkerHandle, WorkerRole]:
    """The first of each engine's workers runs it. The others only keep their devices for it."""
    size = dims.sampler_parallel
    hosts = range(dims.workers if dims.sampler_devices else 0, len(members) * samples, size)
    if any(members[host].node != members[host + size - 1].node for host in hosts):
        raise InputError(
            f"resources.sampler_parallel: the cluster's free devices do not come in groups of {size} on one node. "
            "Lower it, or wait for the cluster's other jobs."
        )
    linked = [0, *hosts] if dims.sampler_devices else []
    return {
        member: WorkerRole(
            rank=number if number < dims.workers else None,
            learners=dims.workers,
            link_rank=linked.index(number) if number in linked else None,
            linked=len(linked),
            engine_devices=devices[number : number + size] if number in hosts else (),
        )
        for number, member in enumerate(members)
    }


def _check_shared(folder: Path, learners: Sequence[WorkerHandle]) -> None:
    owner = folder / LOCK_FILES[1]  # It names this very process.
    of_nodes = {member.node: member for member in learners}.values()
    if blind := [member.address for member in of_nodes if not member.shares(owner)]:
        raise InputError(
            f"run.dir: {folder} is not shared with {', '.join(blind)}, or cannot be written there. Each worker writes "
            "its part of a checkpoint, so choose a folder that every node has at the same path, such as an NFS mount "
            "or a ReadWriteMany volume."
        )


def _introduce(posts: Mapping[WorkerHandle, WorkerRole], transport: Transport) -> None:
    first, one_node = next(iter(posts)), len({member.node for member in posts}) == 1
    (rendezvous,) = call_all([first], partial(Worker.host_rendezvous, address=first.address, one_node=one_node))
    join = partial(Worker.join, rendezvous=rendezvous, transport=transport)
    call_each({member: partial(join, post=post, address=member.address) for member, post in posts.items()})


_RESERVING_SECONDS = 10
# NCCL reaches a neighbour directly only if the process can see it, so a worker picks from the node's own mask.
_MASKS_KEPT = {
    f"RAY_EXPERIMENTAL_NOSET_{mask}": "1"
    for mask in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ZE_AFFINITY_MASK")
}


@contextmanager
def start_actors(count: int, each: dict[str, float] | None) -> Iterator[list[WorkerHandle]]:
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
            actor: Any = ray.remote(runtime_env={"env_vars": environment}, **options)(WorkerActor).remote()
            stack.callback(ray.kill, actor)
            members.append(WorkerHandle(actor, node, addresses[node], told=told))
        yield members


def worker_bundle(kind: str, threads: int) -> dict[str, float]:
    """What one worker reserves of a joined cluster."""
    return {"CPU": threads} if kind == "cpu" else {"GPU": 1}


def wait_for_bundles(count: int, each: dict[str, float], seconds: float) -> bool:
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
