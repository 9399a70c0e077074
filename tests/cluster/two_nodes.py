"""Two Ray nodes, each in a network namespace with no route out. It runs as process 1 of namespaces of its own.

The second node has an empty folder in place of `private/`, which holds the recipe, the rows and the reward.
"""

import json
import os
import secrets
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import patch

import trimtab

HEAD, OTHER = "10.77.0.1", "10.77.0.2"
ADDRESS = f"{HEAD}:6379"
CUT = ["ip", "link", "set", "near", "down"]


def shell(command, inside=()):
    subprocess.run([*inside, "sh", "-ec", command], check=True)


def start_node(address, *options, inside=()):
    home = Path("home").absolute()
    home.mkdir(exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    quiet = {"HOME": str(home), "RAY_USAGE_STATS_ENABLED": "0", "RAY_enable_metrics_collection": "0"}
    # A head would otherwise look for a route to a public name server, even though it is given its address.
    quiet |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"} if "--head" in options else {}
    quick = {"RAY_health_check_period_ms": "1000", "RAY_health_check_timeout_ms": "2000", "RAY_worker_niceness": "0"}
    command = [sys.executable, "-m", "ray.scripts.scripts", "start", f"--node-ip-address={address}", *options]
    command += ["--num-cpus=1", "--num-gpus=0", '--resources={"TPU": 0}', "--object-store-memory=100000000"]
    subprocess.run([*inside, *command], env=os.environ | quiet | quick, check=True, stdout=subprocess.DEVNULL)


def connect():
    holder = subprocess.Popen(["unshare", "--net", "--mount", "sh", "-c", "echo; sleep 1000"], stdout=subprocess.PIPE)
    holder.stdout.readline()
    inside = ["nsenter", "--net", "--mount", f"--target={holder.pid}", f"--wd={Path.cwd()}"]
    shell(f"ip link add near type veth peer name far netns {holder.pid}")
    for name, address, where in (("near", HEAD, ()), ("far", OTHER, inside)):
        shell(f"ip link set lo up; ip addr add {address}/24 dev {name}; ip link set {name} up", where)
        shell('test -z "$(ip route show default)"', where)
    shell(f"mount -t tmpfs none {Path('private').absolute()}", inside)
    return inside


def refusal(recipe):
    try:
        trimtab.train(recipe)
    except trimtab.InputError as error:
        return str(error)


def main():
    from trimtab.training.logger import MetricsLogger

    # A socket's path may have 107 bytes.
    shell("mount -t tmpfs none /mnt")
    os.environ.update(RAY_TMPDIR="/mnt", RAY_AUTH_TOKEN=secrets.token_hex(32))
    inside = connect()
    start_node(HEAD, "--head", "--port=6379", "--include-dashboard=false")
    start_node(OTHER, f"--address={ADDRESS}", inside=inside)
    recipe = json.loads(Path("private/recipe.json").read_bytes())
    trimtab.train(recipe | {"run": recipe["run"] | {"dir": "alone"}})
    recipe["resources"] |= {"ray_address": ADDRESS, "workers": 2, "sharding": True}
    found = {
        "too many": refusal(recipe | {"resources": recipe["resources"] | {"workers": 3}}),
        "not shared": refusal(recipe | {"run": {"dir": "private/run", "steps": 1}}),
    }
    with patch.dict(os.environ, RAY_AUTH_TOKEN="another"):
        found["wrong token"] = refusal(recipe)
    show = MetricsLogger.show

    def show_and_cut(logger, metrics, view):
        show(logger, metrics, view)
        if metrics["step"] == 3 and "before" not in found:
            while not Path("run/checkpoints/step-000002").exists():
                time.sleep(0.1)
            found["before"] = list(logger.memory.worker_peak_bytes)
            subprocess.run(CUT, check=True)
            start_node(HEAD, f"--address={ADDRESS}")  # As an autoscaler would.

    MetricsLogger.show = show_and_cut
    trimtab.train(recipe)
    Path("found.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main()
