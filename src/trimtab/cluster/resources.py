"""Finds out what a Ray cluster has, for the planner. It imports no torch.

It asks from a child process, because on an address that is not a cluster's, Ray waits for minutes or ends the process.
"""

import os
import pickle
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import urlsplit

from trimtab.cluster.autoscaler import autoscaler_status
from trimtab.cluster.connection import connect_to_cluster, require_ray, unreachable_error
from trimtab.core.errors import InputError, first_line
from trimtab.core.text import plural
from trimtab.hardware.detection import detect
from trimtab.hardware.machine import Machine
from trimtab.hardware.versions import installed_versions

_KEY = "resources.ray_address"
_CONNECT_SECONDS = 5
_JOIN_SECONDS = 15
_DETECT_SECONDS = 120
"""It is long enough for Ray to declare a node dead that has just been cut off."""
_HEAD_RESOURCE = "node:__internal_head__"
_PACKAGES_THAT_MUST_MATCH = ("trimtab", "torch", "transformers")


@dataclass(frozen=True, kw_only=True)
class ClusterState:
    """What a cluster has at one moment."""

    machine: Machine | None
    """The `common_machine` of its nodes with GPUs, or else of those with CPUs. None if no node offers either."""
    gpus: int
    cpus: int
    has_worker_node: bool
    has_autoscaler: bool


def inspect_cluster(address: str) -> ClusterState:
    """Return what the cluster has now."""
    require_ray(address)
    if (ray := sys.modules.get("ray")) and ray.is_initialized():
        return _inspect_nodes()
    if address != "auto":
        _check_reachable(address)
    with TemporaryDirectory(prefix="trimtab-") as folder:
        path = Path(folder, "result")
        command = [sys.executable, "-P", "-c", f"import {__name__} as module; module._main()", address, str(path)]
        subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
        result = pickle.loads(path.read_bytes()) if path.exists() else unreachable_error(address, "Ray gave up")
    if isinstance(result, InputError):
        raise result
    return result


def has_worker_node() -> bool:
    """Whether any node of the connected cluster offers CPUs, apart from its head."""
    return any(_HEAD_RESOURCE not in node["Resources"] for node in _nodes_with("CPU", _alive_nodes()))


def common_machine(nodes: Sequence[tuple[Machine, Mapping[str, float]]]) -> Machine:
    """Return a machine that no node falls short of, from each node's hardware and its resources in Ray."""
    machines = [
        replace(
            machine,
            devices=machine.devices[: int(resources.get("GPU", 0))],
            host=replace(machine.host, threads=max(1, int(resources.get("CPU", 0)))),
        )
        for machine, resources in nodes
    ]
    num_gpus = min(len(machine.devices) for machine in machines)
    smallest = min(machines, key=_smallest_device_bytes)
    host_minimums: dict[str, Any] = {
        name: min((value for machine in machines if (value := getattr(machine.host, name))), default=None)
        for name in ("threads", "memory_bytes", "free_bytes")
    }
    notes = smallest.notes
    if any(len(machine.devices) > num_gpus for machine in machines):
        notes += (f"The nodes differ, so each is planned with {plural(num_gpus, 'GPU')}, as many as the smallest has.",)
    faults = tuple(fault for m in machines for fault in m.faults if m is smallest or fault.index is None)
    host, devices = replace(smallest.host, **host_minimums), smallest.devices[:num_gpus]
    return replace(smallest, host=host, devices=devices, nodes=len(machines), notes=notes, faults=faults)


def _smallest_device_bytes(machine: Machine) -> int:
    return min((device.memory_bytes or 0 for device in machine.devices), default=machine.host.free_bytes or 0)


def _check_reachable(address: str) -> None:
    if "://" in address:
        raise unreachable_error(address, "it is the address of Ray Client or of the dashboard, and not of the head")
    try:
        parts = urlsplit(f"//{address}")
        if not (parts.hostname and parts.port):
            raise ValueError("it is not HOST:PORT, such as 10.0.0.1:6379")
        socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()
    except (OSError, ValueError) as error:
        raise unreachable_error(address, getattr(error, "strerror", None) or first_line(error)) from None


def _inspect_nodes() -> ClusterState:
    alive = _alive_nodes()
    described = _describe_nodes(_nodes_with("GPU", alive)) or _describe_nodes(_nodes_with("CPU", _alive_nodes()))
    return ClusterState(
        machine=common_machine(described) if described else None,
        gpus=sum(int(resources.get("GPU", 0)) for _, resources in described),
        cpus=sum(int(resources.get("CPU", 0)) for _, resources in described),
        has_worker_node=has_worker_node(),
        has_autoscaler=autoscaler_status().is_active,
    )


def _alive_nodes() -> list[Mapping[str, Any]]:
    import ray

    return [node for node in ray.nodes() if node["Alive"]]


def _describe_nodes(nodes: Sequence[Mapping[str, Any]]) -> list[tuple[Machine, Mapping[str, float]]]:
    """Run hardware detection on each node, and leave out those that have left the cluster meanwhile."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    task = ray.remote(num_cpus=0, max_retries=0)(detect)
    refs = [
        task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)).remote()
        for node in nodes
    ]
    deadline = time.monotonic() + _DETECT_SECONDS
    own_versions = installed_versions()
    machines = []
    for node, ref in zip(nodes, refs, strict=True):
        address = node["NodeManagerAddress"]
        try:
            machine = ray.get(ref, timeout=max(1, deadline - time.monotonic()))
        except ray.exceptions.RayError as error:
            is_leaving = isinstance(error, ray.exceptions.TaskUnschedulableError | ray.exceptions.NodeDiedError)
            if is_leaving or all(other["NodeID"] != node["NodeID"] for other in _alive_nodes()):
                continue
            problem = f"the node {address} could not describe itself ({str(error).strip().splitlines()[-1][:200]})."
            raise InputError(problem, key=_KEY, remedy="Every node needs: pip install 'trimtab[cluster]'") from None
        for name in _PACKAGES_THAT_MUST_MATCH:
            version, own_version = machine.versions.get(name), own_versions.get(name)
            if _release(version) != _release(own_version):
                problem = f"the node {address} has {name} {version or 'missing'}, and this machine {own_version}."
                raise InputError(problem, key=_KEY, remedy="Install the same.")
        faults = tuple(replace(fault, text=f"Node {address}: {fault.text}") for fault in machine.faults)
        machines.append((replace(machine, faults=faults), node["Resources"]))
    return machines


def _nodes_with(resource: str, nodes: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    return [node for node in nodes if node["Resources"].get(resource, 0) >= 1]


def _release(version: str | None) -> str:
    """Drop a suffix such as +cpu, since a head node without a GPU may well have the CPU build."""
    return (version or "").partition("+")[0]


def _main() -> None:
    address, path = sys.argv[1], Path(sys.argv[2])

    def exit_with(result: ClusterState | InputError) -> None:
        path.write_bytes(pickle.dumps(result))
        os._exit(0)

    timeout = threading.Timer(_JOIN_SECONDS, exit_with, [unreachable_error(address, f"no answer in {_JOIN_SECONDS} s")])
    timeout.daemon = True
    timeout.start()
    try:
        with connect_to_cluster(address):
            timeout.cancel()
            state = _inspect_nodes()
        exit_with(state)
    except InputError as error:
        exit_with(error)
