"""A head alone under one of Ray's real autoscalers, which can add one node of CPUs. See `two_nodes.py`.

Its argument is the autoscaler's version. The autoscaler imports this file too, for `Provider`.
"""

import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

from ray.autoscaler.node_provider import NodeProvider
from two_nodes import ADDRESS, HEAD, OTHER, connect, node_command, prepare, start_node

TAGS = {"ray-node-type": "head", "ray-user-node-type": "head", "ray-node-status": "up-to-date"}


class Provider(NodeProvider):
    """A cloud that has no GPU left, and starts a node of CPUs in the other namespace."""

    def __init__(self, provider_config, cluster_name):
        super().__init__(provider_config, cluster_name)
        self.nodes = {HEAD: TAGS}

    def non_terminated_nodes(self, tag_filters):
        return [node for node, tags in self.nodes.copy().items() if tag_filters.items() <= tags.items()]

    def node_tags(self, node_id):
        return self.nodes[node_id]

    def set_node_tags(self, node_id, tags):
        self.nodes[node_id] = self.nodes[node_id] | tags

    def internal_ip(self, node_id):
        return node_id

    def is_running(self, node_id):
        return node_id in self.nodes

    def is_terminated(self, node_id):
        return node_id not in self.nodes

    def create_node(self, node_config, tags, count):
        if tags["ray-user-node-type"] == "gpus":
            from ray.autoscaler.node_launch_exception import NodeLaunchException

            raise NodeLaunchException("NoCapacity", "There is no GPU left.", None)
        self.nodes[OTHER] = tags | {"ray-node-status": "up-to-date"}
        names = {"RAY_CLOUD_INSTANCE_ID": OTHER, "RAY_NODE_TYPE_NAME": "cpus"}
        command = [*self.provider_config["inside"], *node_command(OTHER, f"--address={ADDRESS}", "--num-cpus=2")]
        threading.Thread(target=subprocess.run, args=[command], kwargs={"env": os.environ | names}).start()


def start_head(version):
    prepare()
    provider = {"type": "external", "module": "autoscaled.Provider", "inside": connect()}
    provider |= {"disable_node_updaters": True, "disable_launch_config_check": True, "use_internal_ips": True}
    sizes = {"head": ({"CPU": 1}, 0), "cpus": ({"CPU": 2}, 1), "gpus": ({"CPU": 1, "GPU": 8}, 1)}
    config = {
        "cluster_name": "test",
        "provider": provider,
        "auth": {},
        "max_workers": 2,
        "head_node_type": "head",
        "idle_timeout_minutes": 60,
        "upscaling_speed": 1,
        "file_mounts": {},
        "available_node_types": {
            name: {"resources": resources, "min_workers": 0, "max_workers": most, "node_config": {}}
            for name, (resources, most) in sizes.items()
        },
    }
    lists = "cluster_synced_files initialization_commands setup_commands head_setup_commands worker_setup_commands"
    config |= {name: [] for name in [*lists.split(), "head_start_ray_commands", "worker_start_ray_commands"]}
    Path("cluster.yaml").write_text(json.dumps(config))
    os.environ.update(RAY_enable_autoscaler_v2=str(int(version == "2")), AUTOSCALER_UPDATE_INTERVAL_S="1")
    os.environ.update(RAY_CLOUD_INSTANCE_ID=HEAD, RAY_NODE_TYPE_NAME="head")
    os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    start_node(HEAD, "--head", "--port=6379", f"--autoscaling-config={Path('cluster.yaml').absolute()}")
    os.environ.update(RAY_enable_autoscaler_v2="0")  # A driver has to find out the version from the cluster.


def pending_requests():
    import ray

    return sum(group["state"] == "PENDING" for group in ray.util.placement_group_table().values())


def main():
    from trimtab.cluster.connection import connect_to_cluster
    from trimtab.cluster.waiting import DeviceDemand, wait_for_machine
    from trimtab.core.errors import DevicesMissingError

    start_head(sys.argv[1])
    found = {}
    with connect_to_cluster(ADDRESS):
        found["nodes"] = wait_for_machine(ADDRESS, DeviceDemand(3, "CPU"), 120).nodes
        try:  # There is a worker with CPUs now, but the autoscaler is trying to get a GPU.
            wait_for_machine(ADDRESS, DeviceDemand(2, None), 8)
        except DevicesMissingError as error:
            found["no GPU"] = str(error)
        found["pending after giving up"] = pending_requests()
        wait = f"from trimtab.cluster.waiting import *; wait_for_machine('{ADDRESS}', DeviceDemand(1, 'GPU'), 200)"
        with subprocess.Popen([sys.executable, "-c", wait]) as driver:
            while not pending_requests() and driver.poll() is None:
                time.sleep(0.2)
            driver.kill()
        found["killed"], deadline = driver.returncode, time.monotonic() + 60
        while pending_requests() and time.monotonic() < deadline:
            time.sleep(0.2)
        found["pending after a kill"] = pending_requests()
    Path("found.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main()
