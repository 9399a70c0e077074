"""What a joined cluster has, as the planner wants to know it. It imports no torch.

A child process asks, because Ray waits for minutes on an address that is not a cluster's, or ends the process.
"""

import os
import pickle
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import urlsplit

from trimtab.cluster.connection import connect_to_cluster, require_ray, unreachable
from trimtab.core.errors import InputError, first_line
from trimtab.core.text import plural
from trimtab.hardware.detection import detect
from trimtab.hardware.machine import Machine
from trimtab.hardware.versions import installed_versions

_KNOCK_SECONDS = 5
_JOIN_SECONDS = 15
_ANSWER_SECONDS = 60
_SAME_EVERYWHERE = ("trimtab", "torch", "transformers")


def inspect_cluster(address: str) -> Machine:
    """The poorest of the nodes with GPUs, or of all that have CPUs if none has, and how many such nodes there are."""
    require_ray(address)
    if (ray := sys.modules.get("ray")) and ray.is_initialized():
        return _surveyed()
    if address != "auto":
        _knock(address)
    with TemporaryDirectory(prefix="trimtab-") as folder:
        answer = Path(folder, "answer")
        command = [sys.executable, "-P", "-m", __name__, address, str(answer)]
        subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
        found = pickle.loads(answer.read_bytes()) if answer.exists() else unreachable(address, "Ray gave up")
    if isinstance(found, InputError):
        raise found
    return found


def common_machine(nodes: Sequence[tuple[Machine, Mapping[str, float]]]) -> Machine:
    """From what each node found, and the resources that Ray may give out there."""
    machines = [
        replace(
            machine,
            devices=machine.devices[: int(resources.get("GPU", 0))],
            host=replace(machine.host, threads=max(1, int(resources.get("CPU", 0)))),
        )
        for machine, resources in nodes
    ]
    fewest = min(len(machine.devices) for machine in machines)
    poorest = min(machines, key=lambda m: min((d.memory_bytes or 0 for d in m.devices), default=m.host.free_bytes or 0))
    least = {
        name: min((value for machine in machines if (value := getattr(machine.host, name))), default=None)
        for name in ("threads", "memory_bytes", "free_bytes")
    }
    notes = poorest.notes
    if any(len(machine.devices) > fewest for machine in machines):
        notes += (f"The nodes differ, so each is planned with {plural(fewest, 'GPU')}, as many as the poorest has.",)
    host = replace(poorest.host, **least)  # type: ignore[arg-type]
    faults = tuple(
        fault for machine in machines for fault in machine.faults if machine is poorest or fault.index is None
    )
    return replace(
        poorest, host=host, devices=poorest.devices[:fewest], nodes=len(machines), notes=notes, faults=faults
    )


def _knock(address: str) -> None:
    if "://" in address:
        raise unreachable(address, "it is the address of Ray Client or of the dashboard, and not of the head")
    try:
        parts = urlsplit(f"//{address}")
        if not (parts.hostname and parts.port):
            raise ValueError("it is not HOST:PORT, such as 10.0.0.1:6379")
        socket.create_connection((parts.hostname, parts.port), _KNOCK_SECONDS).close()
    except (OSError, ValueError) as error:
        raise unreachable(address, getattr(error, "strerror", None) or first_line(error)) from None


def _surveyed() -> Machine:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    alive = [node for node in ray.nodes() if node["Alive"]]
    nodes = _having("GPU", alive) or _having("CPU", alive)
    if not nodes:
        raise InputError("resources.ray_address: no node of the cluster offers a CPU or a GPU. Start a worker node.")
    task = ray.remote(num_cpus=0, max_retries=0)(detect)
    asked = [
        task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)).remote()
        for node in nodes
    ]
    deadline, ours, found = time.monotonic() + _ANSWER_SECONDS, installed_versions(), []
    for node, question in zip(nodes, asked, strict=True):
        where = f"resources.ray_address: the node {node['NodeManagerAddress']}"
        try:
            machine = ray.get(question, timeout=max(1, deadline - time.monotonic()))
        except ray.exceptions.RayError as error:
            cause = str(error).strip().splitlines()[-1][:200]
            raise InputError(
                f"{where} could not describe itself ({cause}). Every node needs: pip install 'trimtab[cluster]'"
            ) from None
        for name in _SAME_EVERYWHERE:
            if _release(theirs := machine.versions.get(name)) != _release(ours.get(name)):
                raise InputError(
                    f"{where} has {name} {theirs or 'missing'}, and this machine {ours.get(name)}. Install the same."
                )
        faults = (replace(fault, text=f"Node {node['NodeManagerAddress']}: {fault.text}") for fault in machine.faults)
        found.append((replace(machine, faults=tuple(faults)), node["Resources"]))
    return common_machine(found)


def _having(resource: str, nodes: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    return [node for node in nodes if node["Resources"].get(resource, 0) >= 1]


def _release(version: str | None) -> str:
    """A head without a GPU may well have the CPU's build."""
    return (version or "").partition("+")[0]


def _answer(address: str, path: Path) -> None:
    def end(result: Machine | InputError) -> None:
        path.write_bytes(pickle.dumps(result))
        os._exit(0)

    patience = threading.Timer(_JOIN_SECONDS, end, [unreachable(address, f"no answer in {_JOIN_SECONDS} s")])
    patience.daemon = True
    patience.start()
    try:
        with connect_to_cluster(address):
            patience.cancel()
            machine = _surveyed()
        end(machine)
    except InputError as error:
        end(error)


if __name__ == "__main__":
    _answer(sys.argv[1], Path(sys.argv[2]))
