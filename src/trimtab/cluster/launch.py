"""Launches the workers: reserves their devices, starts the actors, forms process groups, and builds the models."""

import os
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
from trimtab.cluster.autoscaler import request_bundles
from trimtab.cluster.connection import connect_to_cluster, start_local_ray
from trimtab.cluster.placement import RayPlacement
from trimtab.cluster.process_groups import Transport
from trimtab.cluster.rpc import WorkerHandle, call_all, call_each
from trimtab.cluster.waiting import wait_for_reservation
from trimtab.cluster.worker import ClusterWorker
from trimtab.cluster.worker_spec import ModelBuilder, WorkerResources, WorkerRole
from trimtab.core.errors import InputError
from trimtab.core.fast_paths import require_agreement
from trimtab.core.settings import ParallelDims
from trimtab.hardware.machine import Device
from trimtab.hardware.memory import MemoryMonitor
from trimtab.runs.lock import LOCK_FILES

_LOCAL_RESERVE_SECONDS = 60
# NCCL reaches a neighboring GPU directly only if the process can see it, so Ray must not narrow the node's masks.
_KEEP_DEVICE_MASKS = {
    f"RAY_EXPERIMENTAL_NOSET_{mask}": "1"
    for mask in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ZE_AFFINITY_MASK")
}


@dataclass(frozen=True, kw_only=True)
class LaunchSpec:
    """The workers that a run needs, and where to start them."""

    address: str | None
    """The cluster to join, or None for this machine."""
    dims: ParallelDims
    resources: Sequence[WorkerResources]
    """One entry per worker: the learners first, and then the samplers that have devices of their own."""
    transport: Transport
    roles: Sequence[str]
    """The models that the learners hold: the policy, and perhaps a critic or a teacher."""
    samples: bool
    """Whether the run needs samplers at all."""
    folder: Path | None
    """The folder that the learners will write to."""
    wait_seconds: float
    """How long to wait for a joined cluster's devices."""


@contextmanager
def launch_workers(spec: LaunchSpec, builder: ModelBuilder) -> Iterator[tuple[RayPlacement, MemoryMonitor]]:
    """Start the workers with their models loaded, and end them after the block."""
    device_kind, threads = spec.resources[0].kind, spec.resources[0].threads
    bundle = worker_bundle(device_kind, threads) if spec.address else None
    with (
        connect_to_cluster(spec.address) if spec.address else start_local_ray(),
        start_actors(len(spec.resources), bundle, spec.wait_seconds) as workers,
        _ClusterMemoryMonitor(device_kind, workers) as memory,
    ):
        learners = workers[: spec.dims.workers]
        _name_workers(workers, spec)
        if spec.address and spec.folder:
            _check_shared_folder(spec.folder, learners)
        bind = partial(ClusterWorker.bind_device, builder=builder)
        bound = call_each({w: partial(bind, resources=own) for w, own in zip(workers, spec.resources, strict=True)})
        devices, verdicts = zip(*bound, strict=True)
        require_agreement(verdicts)
        roles = assign_roles(workers, devices, spec.dims, samples=spec.samples)
        placement = RayPlacement(roles, spec.roles, spec.transport.timeout)
        has_failed = True
        try:
            _init_process_groups(roles, spec.transport)
            call_all(workers, partial(ClusterWorker.build_sampler, builder=builder))
            call_all(learners, partial(ClusterWorker.build_learners, builder=builder))
            yield placement, memory
            has_failed = False
        finally:
            placement.close(after_failure=has_failed)


@contextmanager
def start_actors(count: int, bundle: dict[str, float] | None, wait_seconds: float) -> Iterator[list[WorkerHandle]]:
    """Start actors in a placement group, ordered by node, and kill them after the block.

    Each reserves `bundle`. With None they all run on this node, and the driver assigns the devices.
    """
    environment = dict(_KEEP_DEVICE_MASKS)
    if bundle is None:
        bundle = {f"node:{ray.util.get_node_ip_address()}": 0.001}
        wait_seconds = _LOCAL_RESERVE_SECONDS
        # Ray's own processes have a temporary home, but the model cache is in the user's.
        environment |= {name: os.environ.get(name, os.path.expanduser("~")) for name in ("HOME", "USERPROFILE")}  # noqa: PTH111
    with ExitStack() as stack:
        group = stack.enter_context(request_bundles(count, bundle))
        wait_for_reservation(group, wait_seconds)
        addresses = {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes()}
        seen_logs: set[str] = set()
        workers = []
        for index, node in _sort_by_node(ray.util.placement_group_table(group)["bundles_to_node_id"]):
            options: dict[str, Any] = {"num_cpus": bundle.get("CPU", 0), "num_gpus": bundle.get("GPU", 0)}
            options["scheduling_strategy"] = PlacementGroupSchedulingStrategy(group, index)
            actor: Any = ray.remote(runtime_env={"env_vars": environment}, **options)(WorkerActor).remote()
            stack.callback(ray.kill, actor)
            workers.append(WorkerHandle(actor, node, addresses[node], seen_logs=seen_logs))
        yield workers


def worker_bundle(device_kind: str, threads: int) -> dict[str, float]:
    """Return the resources that one worker reserves in a joined cluster."""
    return {"CPU": threads} if device_kind == "cpu" else {"GPU": 1}


def assign_roles(
    workers: Sequence[WorkerHandle], devices: Sequence[Device | None], dims: ParallelDims, *, samples: bool
) -> dict[WorkerHandle, WorkerRole]:
    """Give each worker its ranks. An engine over several devices runs in the first of their workers."""
    engine_size = dims.sampler_parallel
    first_sampler = dims.workers if dims.sampler_devices else 0
    engine_hosts = range(first_sampler, len(workers), engine_size) if samples else range(0)
    if any(workers[host].node != workers[host + engine_size - 1].node for host in engine_hosts):
        problem = f"the cluster's free devices do not come in groups of {engine_size} on one node."
        remedy = "Lower it, or wait for the cluster's other jobs."
        raise InputError(problem, key="resources.sampler_parallel", remedy=remedy)
    sync_group = [0, *engine_hosts] if dims.sampler_devices else []
    return {
        worker: WorkerRole(
            rank=index if index < dims.workers else None,
            world_size=dims.workers,
            sync_rank=sync_group.index(index) if index in sync_group else None,
            sync_world_size=len(sync_group),
            engine_devices=devices[index : index + engine_size] if index in engine_hosts else (),
        )
        for index, worker in enumerate(workers)
    }


class _ClusterMemoryMonitor(MemoryMonitor):
    """Reports the peak of the fullest GPU. On CPUs, that of the fullest node's workers or of this node's processes."""

    _min_interval = 0.25  # The workers record their own peaks, and on CPUs each reading here takes time from them.

    def __init__(self, device_kind: str, workers: Sequence[WorkerHandle]) -> None:
        super().__init__("cpu")
        self._device_kind, self._workers = device_kind, workers

    @property
    def peak_bytes(self) -> int:
        if self._device_kind != "cpu":
            return max(worker.peak_bytes for worker in self._workers)
        by_node: Counter[str] = Counter()
        for worker in self._workers:
            by_node[worker.node] += worker.peak_bytes
        return max(super().peak_bytes, *by_node.values())

    @property
    def worker_peak_bytes(self) -> dict[str, int]:
        return {worker.name: worker.peak_bytes for worker in self._workers}


def _sort_by_node(node_of_bundle: dict[int, str]) -> list[tuple[int, str]]:
    """Order the bundles by node, the fullest first, so that each tensor-parallel group tends to be on one node."""
    sizes = Counter(node_of_bundle.values())
    return sorted(node_of_bundle.items(), key=lambda pair: (-sizes[pair[1]], pair[1], pair[0]))


def _name_workers(workers: Sequence[WorkerHandle], spec: LaunchSpec) -> None:
    for index, worker in enumerate(workers):
        name = f"worker {index}" if index < spec.dims.workers else f"sampler {index - spec.dims.workers}"
        worker.name = f"{name} on {worker.address}" if spec.address else name


def _check_shared_folder(folder: Path, learners: Sequence[WorkerHandle]) -> None:
    owner_file = folder / LOCK_FILES[1]  # It names this very process, so no other folder has the same file.
    one_per_node = {worker.node: worker for worker in learners}.values()
    if addresses := [worker.address for worker in one_per_node if not worker.shares_file(owner_file)]:
        raise InputError(
            f"{folder} is not shared with {', '.join(addresses)}, or cannot be written there.",
            key="run.dir",
            remedy="Each worker writes its part of a checkpoint, so choose a folder that every node has at the same "
            "path, such as an NFS mount or a ReadWriteMany volume.",
        )


def _init_process_groups(roles: Mapping[WorkerHandle, WorkerRole], transport: Transport) -> None:
    first = next(iter(roles))
    one_node = len({worker.node for worker in roles}) == 1
    (rendezvous,) = call_all([first], partial(ClusterWorker.host_rendezvous, address=first.address, one_node=one_node))
    init = partial(ClusterWorker.init_process_groups, rendezvous=rendezvous, transport=transport)
    call_each({worker: partial(init, role=role, address=worker.address) for worker, role in roles.items()})
