"""The workers' rendezvous, and their two process groups: one for the learners, and one for the weight sync."""

import os
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil
import torch.distributed as dist
from torch.distributed import FileStore, PrefixStore, TCPStore  # type: ignore[attr-defined]

from trimtab.core.errors import InputError

_BACKENDS = {"cpu": "gloo", "cuda": "nccl", "xpu": "xccl"}
"""The backend for each of torch's device types. AMD's RCCL goes by NCCL's name."""


@dataclass(frozen=True)
class Rendezvous:
    """Where the workers find torch.distributed's store: in a file on one node, and otherwise at a TCP port."""

    address: str
    port: int = 0
    file: str | None = None


@dataclass(frozen=True)
class Transport:
    """The device type, backend and timeout of a run's collectives."""

    device: str
    backend: str
    timeout: timedelta


def choose_transport(device: str, backend: str | None, timeout: timedelta) -> Transport:
    if device not in _BACKENDS:
        remedy = "Remove the keys that ask for more."
        raise InputError(f"{device} runs in one process only.", key="resources.device", remedy=remedy)
    if backend not in (None, "gloo", _BACKENDS[device]):
        problem = f"{backend} cannot serve a {device} device."
        raise InputError(problem, key="resources.collective_backend", remedy="Remove the key.")
    return Transport(device, backend or _BACKENDS[device], timeout)


def host_rendezvous(address: str, stack: ExitStack, *, one_node: bool) -> Rendezvous:
    """Host the store until `stack` closes. On one node it is a file, which opens no port and asks no name server."""
    if one_node:
        folder = stack.enter_context(TemporaryDirectory(prefix="trimtab-", ignore_cleanup_errors=True))
        return Rendezvous(address, file=str(Path(folder, "rendezvous")))
    server = TCPStore(address, 0, is_master=True, wait_for_workers=False)  # The system picks a free port.
    stack.callback(lambda: server)  # It serves for as long as something refers to it.
    return Rendezvous(address, server.port)


def connect_to_store(rendezvous: Rendezvous, own_address: str, transport: Transport) -> Any:
    """Return the store through which process groups are made, and choose the network interface for them."""
    # Left to itself, gloo listens wherever the host's name points, which is often nowhere that a peer can reach.
    if interface := _interface_of("127.0.0.1" if rendezvous.file else own_address):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        if rendezvous.file:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
    if rendezvous.file:
        return FileStore(rendezvous.file, -1)
    return TCPStore(rendezvous.address, rendezvous.port, timeout=transport.timeout)


def init_learner_group(store: Any, rank: int, world_size: int, transport: Transport) -> None:
    """Make the learners torch's default group. CPU tensors, such as those that FSDP2 has offloaded, go by gloo."""
    backend = "gloo" if transport.backend == "gloo" else f"cpu:gloo,{transport.device}:{transport.backend}"
    store = PrefixStore("learners", store)
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=transport.timeout)


def new_weight_sync_group(store: Any, rank: int, world_size: int, transport: Transport) -> Any:
    """Return the group of the first learner and the split samplers. It stands alone, outside the default group."""
    store = PrefixStore("weight_sync", store)
    if transport.backend == "gloo":
        return dist.ProcessGroupGloo(store, rank, world_size, transport.timeout)
    group_class = getattr(dist, f"ProcessGroup{transport.backend.upper()}")
    options = group_class.Options()
    options._timeout = transport.timeout
    return group_class(store, rank, world_size, options)


def _interface_of(address: str) -> str | None:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, entries in interfaces if any(entry.address == address for entry in entries)), None)
