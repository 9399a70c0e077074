"""Two Ray nodes, each in a network namespace with no route out. It runs in namespaces of its own.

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
from trimtab.core.runtime import in_background

HEAD, OTHER = "10.77.0.1", "10.77.0.2"
ADDRESS = f"{HEAD}:6379"


def shell(command, inside=()):
    subprocess.run([*inside, "sh", "-ec", command], check=True)


def prepare():
    shell("mount -t tmpfs -o mode=755 none /mnt")  # A socket's path may have 107 bytes.
    shell("test ! -e /etc/resolv.conf || mount --bind /dev/null /etc/resolv.conf")  # No name server is asked.
    os.environ.update(RAY_TMPDIR="/mnt", RAY_AUTH_TOKEN=secrets.token_hex(32))
    os.environ.update(RAY_health_check_period_ms="1000", RAY_health_check_timeout_ms="2000")
    os.environ.update(RAY_raylet_start_wait_time_s="180", RAY_agent_register_timeout_ms="180000")  # For a busy machine.


def node_command(address, *options):
    return [sys.executable, "-m", "trimtab.cluster.node", address, "--num-cpus=1", "--num-gpus=0", *options]


def start_node(address, *options, inside=()):
    subprocess.run([*inside, *node_command(address, *options)], check=True, stdout=subprocess.DEVNULL)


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


def refusal(recipe, command=trimtab.train, **resources):
    try:
        command(recipe | {"resources": recipe["resources"] | resources})
    except trimtab.TrimtabError as error:
        return [error.exit_status, str(error)]


def main():
    from trimtab.cluster import launch, waiting
    from trimtab.training.logger import MetricsLogger

    prepare()
    inside = connect()
    start_node(HEAD, "--head", "--port=6379")
    recipe = json.loads(Path("private/recipe.json").read_bytes())
    trimtab.train(recipe | {"run": recipe["run"] | {"dir": "alone"}})
    recipe["resources"] = {"ray_address": ADDRESS, "node_wait_minutes": 0}
    found = {"head alone": refusal(recipe), "plan": refusal(recipe, trimtab.plan), "has folder": Path("run").exists()}
    recipe["resources"] |= {"workers": 2, "sharding": True}
    found["wrong layout"] = refusal(recipe, workers=3, sequence_parallel=3)
    with patch.dict(os.environ, RAY_AUTH_TOKEN="another"):
        found["wrong token"] = refusal(recipe)

    # The second node joins only once a run has said that it waits.
    def join_late(*_, **__):
        joined.append(joined or in_background(lambda: start_node(OTHER, f"--address={ADDRESS}", inside=inside)))

    joined = []
    with patch.object(waiting.log, "info", join_late):
        found["not shared"] = refusal(recipe | {"run": {"dir": "private/run", "steps": 1}}, node_wait_minutes=3)
    found["too many"] = refusal(recipe, workers=3)

    show, sort_by_node = MetricsLogger.show, launch._sort_by_node

    def show_and_cut(logger, metrics, view):
        show(logger, metrics, view)
        if metrics["step"] == 3 and "before" not in found:
            while not Path("run/checkpoints/step-000002").exists():
                time.sleep(0.1)
            found["before"] = list(logger.memory.worker_peak_bytes)
            shell("ip link set near down")
        found["after"] = list(logger.memory.worker_peak_bytes)

    def other_node_first(bundles):
        import ray

        addresses = {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes()}
        return sorted(sort_by_node(bundles), key=lambda pair: addresses[pair[1]] != OTHER)

    MetricsLogger.show, launch._sort_by_node = show_and_cut, other_node_first
    trimtab.train(recipe)
    Path("found.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main()
