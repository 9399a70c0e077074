"""How workers find each other, and what they then speak."""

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

BACKENDS = {"cpu": "gloo", "cuda": "nccl", "xpu": "xccl"}
"""By torch's kind of device. AMD's RCCL goes by NCCL's name."""


@dataclass(frozen=True)
class Rendezvous:
    address: str
    port: int = 0
    file: str | None = None


@dataclass(frozen=True)
class Transport:
    device: str
    backend: str
    timeout: timedelta


def choose_transport(device: str, backend: str | None, timeout: timedelta) -> Transport:
    if device not in BACKENDS:
        raise InputError(f"resources.device: {device} runs in one process only. Remove the keys that ask for more.")
    if backend not in (None, "gloo", BACKENDS[device]):
        raise InputError(f"resources.collective_backend: {backend} cannot serve a {device} device. Remove the key.")
    return Transport(device, backend or BACKENDS[device], timeout)


def host_rendezvous(address: str, stack: ExitStack, *, one_node: bool) -> Rendezvous:
    """On the first worker. On one node it is a file, which opens no port and asks no name server."""
    if one_node:
        folder = stack.enter_context(TemporaryDirectory(prefix="trimtab-", ignore_cleanup_errors=True))
        return Rendezvous(address, file=str(Path(folder, "rendezvous")))
    server = TCPStore(address, 0, is_master=True, wait_for_workers=False)  # The system picks a free port.
    stack.callback(lambda: server)  # It serves for as long as something refers to it.
    return Rendezvous(address, server.port)


def meet(rendezvous: Rendezvous, address: str, transport: Transport) -> Any:
    """The store that the groups are made through. `address` is this node's."""
    # Left to itself, gloo listens wherever the host's name points, which is often nowhere that a peer can reach.
    if interface := _interface("127.0.0.1" if rendezvous.file else address):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        if rendezvous.file:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
    if rendezvous.file:
        return FileStore(rendezvous.file, -1)
    return TCPStore(rendezvous.address, rendezvous.port, timeout=transport.timeout)


def join_learners(store: Any, rank: int, size: int, transport: Transport) -> None:
    """torch's default group. Tensors on the host go by gloo, as those that FSDP has offloaded do."""
    backend = transport.backend
    backend = backend if backend == "gloo" else f"cpu:gloo,{transport.device}:{backend}"
    store = PrefixStore("learners", store)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=transport.timeout)


def join_link(store: Any, rank: int, size: int, transport: Transport) -> Any:
    """The first learner and the samplers. It stands apart from the default group, which the samplers are not in."""
    store = PrefixStore("link", store)
    if transport.backend == "gloo":
        return dist.ProcessGroupGloo(store, rank, size, transport.timeout)
    kind = getattr(dist, f"ProcessGroup{transport.backend.upper()}")
    options = kind.Options()
    options._timeout = transport.timeout
    return kind(store, rank, size, options)


def _interface(address: str) -> str | None:
    return next((name for name, own in psutil.net_if_addrs().items() if any(a.address == address for a in own)), None)
