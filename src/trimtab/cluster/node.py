"""Starts one node of a Ray cluster, which contacts only that cluster and outlives a scheduler's signals.

Usage: python -m trimtab.cluster.node IP_ADDRESS [OPTION OF `ray start` ...]

Its processes have SIGTERM and SIGUSR1 blocked, so that workers can still save a checkpoint after Slurm has signaled
every process of a job. SIGKILL ends them, which Slurm sends when the job is over, as does `ray stop --force`.
"""

import os
import site
import sys
from pathlib import Path
from tempfile import mkdtemp

from trimtab.cluster.connection import CLOUD_CONFIG_FILE, OBJECT_STORE_BYTES, QUIET_ENVIRONMENT, require_ray
from trimtab.core.patching import replaced_attribute
from trimtab.core.runtime import stop_signals_blocked

_DEFAULT_OPTIONS = (
    '--resources={"TPU": 0}',  # Given a number of TPUs, Ray does not ask Google's metadata for it.
    f"--object-store-memory={OBJECT_STORE_BYTES}",
    *("--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"),  # Nodes may share a machine.
)


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    address, *options = sys.argv[1:]
    require_ray(address)
    os.environ.update(QUIET_ENVIRONMENT, RAY_AUTH_MODE="token")
    if "--head" in options:
        home = mkdtemp(prefix="trimtab-", dir=os.environ.get("RAY_TMPDIR"))
        Path(home, CLOUD_CONFIG_FILE).write_text("{}")
        # The head's home is replaced, so these must be told where the user's is.
        os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))
        if "RAY_AUTH_TOKEN" not in os.environ:
            os.environ.setdefault("RAY_AUTH_TOKEN_PATH", str(Path.home() / ".ray/auth_token"))
        os.environ.update(PYTHONUSERBASE=site.getuserbase(), HOME=home)
        options.insert(0, "--include-dashboard=false")
    with stop_signals_blocked():
        from ray._private import ray_constants, services
        from ray.scripts import scripts

        with (
            # Even when it is given its address, `ray start` would look for it by way of a public name server.
            replaced_attribute(ray_constants, "ENABLE_RAY_CLUSTER", True),
            replaced_attribute(services, "node_ip_address_from_perspective", lambda *_: address),
            # A head starts the server of Ray Client unless that seems not to be installed.
            replaced_attribute(scripts, "get_ray_client_dependency_error", ImportError),
        ):
            scripts.start([f"--node-ip-address={address}", *_DEFAULT_OPTIONS, *options])


if __name__ == "__main__":
    main()
