"""The driver's connection to Ray: one of its own that nothing outside this machine hears of, or a user's cluster."""

import logging
import os
import secrets
import signal
import site
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import psutil

from trimtab.cluster.reaper import janitor
from trimtab.core.errors import InputError, TrimtabError, first_line, require_package

_PRIVATE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Ray then listens on loopback, and does not look for its own address by way of a public name server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_worker_niceness": "0",  # Not 15, at which any other busy program would all but stop the run.
}
_STORE_BYTES = 2**28
"""Only batches pass through Ray's store, and what does not fit there goes by way of the disk."""


def require_ray(address: str | None) -> None:
    require_package("ray", "cluster", "resources.ray_address" if address else "A run on several devices")


@contextmanager
def start_local_ray() -> Iterator[None]:
    """A Ray on this machine, whose processes end with the block or with this process. Or the caller's own."""
    require_ray(None)
    import ray
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

    if ray.is_initialized():
        yield
        return
    with TemporaryDirectory(prefix="trimtab-") as home:
        # Without this file in its home, Ray asks the metadata addresses of three clouds which one it runs on.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        paths = {"PYTHONUSERBASE": site.getuserbase(), "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        homes = {"HOME": home, "USERPROFILE": home}
        # The machine's other users can reach loopback too.
        token = {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
        earlier = set(psutil.Process().children(recursive=True))
        try:
            with patch.dict(os.environ, _PRIVATE | paths | homes | token):
                AuthenticationTokenLoader.instance().reset_cache()
                # Devices are given to the workers by name. With a number of TPUs, Ray does not ask Google for it.
                options = {"num_cpus": 0, "num_gpus": 0, "resources": {"TPU": 0}, "object_store_memory": _STORE_BYTES}
                try:
                    _init("local", include_dashboard=False, **options)
                except Exception as error:
                    raise TrimtabError(f"Ray could not start: {first_line(error)}") from None
            with janitor(home, set(psutil.Process().children(recursive=True)) - earlier):
                yield
        finally:
            ray.shutdown(wait_for_processes=True)
            AuthenticationTokenLoader.instance().reset_cache()


@contextmanager
def connect_to_cluster(address: str) -> Iterator[None]:
    """`survey` has shown that the address answers. A connection that the caller has made is used, and left open."""
    require_ray(address)
    import ray

    if ray.is_initialized():
        yield
        return
    try:
        try:
            _init(address)
        except Exception as error:
            raise unreachable(address, first_line(error)) from None
        yield
    finally:
        ray.shutdown()


def unreachable(address: str, cause: str) -> InputError:
    return InputError(
        f"resources.ray_address: could not join a Ray cluster at {address} ({cause.rstrip('.')}). Run trimtab on one "
        "of the cluster's nodes, with the address that `ray start --head` printed, or auto. Without the key, trimtab "
        "uses this machine alone."
    )


def _init(address: str, **options: Any) -> None:
    import ray

    on_sigterm = signal.getsignal(signal.SIGTERM)
    # Both were read from the environment when Ray was imported. Under `uv run`, the second uploads the working folder.
    constants = {"ENABLE_RAY_CLUSTER": False, "RAY_ENABLE_UV_RUN_RUNTIME_ENV": False}
    try:
        with patch.multiple("ray._private.ray_constants", **constants):  # type: ignore[call-overload]
            ray.init(address, log_to_driver=False, logging_level=logging.CRITICAL, **options)
    finally:
        if on_sigterm is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_sigterm)  # Ray's own handler exits without a checkpoint.
