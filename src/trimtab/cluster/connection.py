"""The driver's connection to Ray: a private one that contacts nothing outside this machine, or a user's cluster."""

import logging
import os
import secrets
import signal
import site
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil

from trimtab.cluster.reaper import reap_if_killed
from trimtab.core.errors import InputError, TrimtabError, first_line, require_package
from trimtab.core.patching import replaced_attribute
from trimtab.core.runtime import stop_signals_blocked

QUIET_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Ray then listens on loopback, and does not look for its own address by way of a public name server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_worker_niceness": "0",  # At the default of 15, any other busy program would all but stop the run.
}
_DISABLED_CONSTANTS = ("ENABLE_RAY_CLUSTER", "RAY_ENABLE_UV_RUN_RUNTIME_ENV")
"""Ray reads these from the environment when it is imported. Under `uv run`, the second uploads the working folder."""
CLOUD_CONFIG_FILE = "ray_bootstrap_config.yaml"
"""Without this file in its home, Ray's head asks the metadata addresses of three clouds which one it runs on."""
OBJECT_STORE_BYTES = 2**28
"""Only batches pass through Ray's object store, and what does not fit there spills to disk."""


def require_ray(address: str | None) -> None:
    require_package("ray", "cluster", "resources.ray_address" if address else "A run on several devices")


@contextmanager
def start_local_ray() -> Iterator[None]:
    """Start a private Ray, whose processes end with the block or with this process. A running Ray is used instead."""
    require_ray(None)
    import ray
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

    if ray.is_initialized():
        yield
        return
    with TemporaryDirectory(prefix="trimtab-") as home:
        Path(home, CLOUD_CONFIG_FILE).write_text("{}")
        environment = QUIET_ENVIRONMENT | {
            "HOME": home,
            "USERPROFILE": home,
            "PYTHONUSERBASE": site.getuserbase(),
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "RAY_AUTH_TOKEN": secrets.token_hex(32),  # The machine's other users can reach loopback too.
        }
        # The driver assigns the devices itself. Given a number of TPUs, Ray does not ask Google's metadata for it.
        resources = {"num_cpus": 0, "num_gpus": 0, "resources": {"TPU": 0}, "object_store_memory": OBJECT_STORE_BYTES}
        other_children = set(psutil.Process().children(recursive=True))
        started: set[psutil.Process] = set()
        try:
            # Ray must outlive a signal to every process of a job, so that the workers can still save a checkpoint.
            with _temporary_environment(environment), stop_signals_blocked():
                AuthenticationTokenLoader.instance().reset_cache()
                try:
                    _init_ray("local", include_dashboard=False, **resources)
                except Exception as error:
                    raise TrimtabError(f"Ray could not start: {first_line(error)}") from None
            started = set(psutil.Process().children(recursive=True)) - other_children
            with reap_if_killed(home, started):
                yield
        finally:
            ray.shutdown(wait_for_processes=True)
            for process in started:  # Ray had to kill its servers, which could therefore not end its agents.
                with suppress(psutil.Error):
                    process.kill()
            AuthenticationTokenLoader.instance().reset_cache()


@contextmanager
def connect_to_cluster(address: str) -> Iterator[None]:
    """Join a cluster that `inspect_cluster` has reached. An existing connection is used instead, and left open."""
    require_ray(address)
    import ray

    if ray.is_initialized():
        yield
        return
    try:
        try:
            _init_ray(address)
        except Exception as error:
            raise unreachable_error(address, first_line(error)) from None
        yield
    finally:
        ray.shutdown()


def unreachable_error(address: str, cause: str) -> InputError:
    return InputError(
        f"could not join a Ray cluster at {address} ({cause.rstrip('.')}).",
        key="resources.ray_address",
        remedy="Run trimtab on one of the cluster's nodes, with the address that `ray start --head` printed, or auto. "
        "Without the key, trimtab uses this machine alone.",
    )


def _init_ray(address: str, **options: Any) -> None:
    import ray
    from ray._private import ray_constants

    sigterm_handler = signal.getsignal(signal.SIGTERM)
    try:
        with ExitStack() as stack:
            for name in _DISABLED_CONSTANTS:
                if not hasattr(ray_constants, name):  # Such a release must not start with the feature left on.
                    raise AttributeError(f"this release of Ray has no {name} to turn off")
                stack.enter_context(replaced_attribute(ray_constants, name, False))
            ray.init(address, log_to_driver=False, logging_level=logging.CRITICAL, **options)
    finally:
        if sigterm_handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, sigterm_handler)  # Ray's own handler exits without a checkpoint.


@contextmanager
def _temporary_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables inside the block. Afterwards undo every change, including Ray's own."""
    original = dict(os.environ)
    try:
        os.environ.update(variables)
        yield
    finally:
        for name in os.environ.keys() - original.keys():
            del os.environ[name]
        os.environ.update(original)
