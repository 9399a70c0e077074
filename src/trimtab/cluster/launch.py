"""From a layout to workers that are ready: reserved, seated, introduced to each other, and with their models."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from trimtab.cluster.connection import joined, own_ray
from trimtab.cluster.placement import RayPlacement
from trimtab.cluster.placement_group import hired, share_of
from trimtab.cluster.process_groups import Transport
from trimtab.cluster.rpc import WorkerHandle, call_all, call_each
from trimtab.cluster.worker import Worker
from trimtab.cluster.worker_spec import Builder, WorkerResources, WorkerRole
from trimtab.core.errors import InputError
from trimtab.core.fast_paths import require_agreement
from trimtab.core.settings import ParallelDims
from trimtab.hardware.machine import Device
from trimtab.hardware.memory import MemoryMonitor
from trimtab.runs.lock import LOCK_FILES


@dataclass(frozen=True, kw_only=True)
class LaunchSpec:
    address: str | None
    """Of the cluster to join. None is this machine."""
    dims: ParallelDims
    seats: Sequence[WorkerResources]
    """The learners' first."""
    transport: Transport
    roles: Sequence[str]
    samples: bool
    folder: Path | None
    """Where the learners will write."""


class CrewMemory(MemoryMonitor):
    """The fullest GPU. On CPUs, the fullest node's workers, or here all the run's processes if that is more."""

    def __init__(self, kind: str, members: Sequence[WorkerHandle]) -> None:
        super().__init__("cpu")
        self._kind, self._members = kind, members

    @property
    def peak_bytes(self) -> int:
        if self._kind != "cpu":
            return max(member.peak_bytes for member in self._members)
        nodes: Counter[str] = Counter()
        for member in self._members:
            nodes[member.node] += member.peak_bytes
        return max(super().peak_bytes, *nodes.values())

    @property
    def worker_peak_bytes(self) -> dict[str, int]:
        return {member.name: member.peak_bytes for member in self._members}


@contextmanager
def launch_workers(order: LaunchSpec, builder: Builder) -> Iterator[tuple[RayPlacement, MemoryMonitor]]:
    seat = order.seats[0]
    with (
        joined(order.address) if order.address else own_ray(),
        hired(len(order.seats), share_of(seat.kind, seat.threads) if order.address else None) as members,
        CrewMemory(seat.kind, members) as memory,
    ):
        _name(members, order)
        if order.address and order.folder:
            _check_shared(order.folder, members[: order.dims.workers])
        seats = zip(members, order.seats, strict=True)
        seated = call_each({member: partial(Worker.sit, seat=seat, builder=builder) for member, seat in seats})
        devices, verdicts = zip(*seated, strict=True)
        require_agreement(verdicts)
        posts = assign_posts(members, devices, order.dims, samples=order.samples)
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


def assign_posts(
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
