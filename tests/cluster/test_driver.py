"""What the driver and a worker decide for themselves. No Ray is started."""

import asyncio
import os
import pickle
import socket
import sys
from collections import Counter
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest

import trimtab
from tests.runs_support import checkpoints, is_dry_run, lines, summary
from trimtab import InputError, TrimtabError
from trimtab.cluster import affinity
from trimtab.cluster.connection import start_local_ray
from trimtab.cluster.remote_errors import RemoteError
from trimtab.cluster.resources import common_machine, inspect_cluster
from trimtab.core.errors import DoesNotFitError, WorkerLostError
from trimtab.core.records import GenerationRequest, SamplingParams
from trimtab.core.settings import ParallelDims
from trimtab.hardware.machine_spec import load_machine
from trimtab.learner.learner import LocalLearner

ray = pytest.importorskip("ray")


@pytest.mark.slow
def test_restarts_are_counted_from_the_last_checkpoint_and_end(recipe, monkeypatch):
    """The second step fails twice, and the third forever."""
    step, losses = LocalLearner.step, Counter()

    def losing(learner, *arguments):
        number = 0 if is_dry_run() else len(lines("metrics")) + 1
        if number == 3 or (number == 2 and losses[2] < 2):
            losses[number] += 1
            raise WorkerLostError("worker 1 has died")
        return step(learner, *arguments)

    monkeypatch.setattr(LocalLearner, "step", losing)
    with pytest.raises(TrimtabError, match="after 3 restarts that reached no new checkpoint: worker 1 has died"):
        trimtab.train(recipe(run={"steps": 4}))
    assert losses == {2: 2, 3: 4}
    assert (summary()["status"], checkpoints()[-1], [line["step"] for line in lines("metrics")]) == (
        "failed",
        2,
        [1, 2],
    )


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("127.0.0.1:{port}", "refused"),
        ("127.0.0.1", "not HOST:PORT"),
        ("127.0.0.1:port", "integer"),
        ("ray://127.0.0.1:{port}", "Ray Client"),
        ("http://127.0.0.1:{port}", "dashboard"),
    ],
)
def test_an_address_that_is_no_clusters_is_refused(address, cause):
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match=f"resources.ray_address: could not join.*{cause}"):
            inspect_cluster(address.format(port=taken.getsockname()[1]))


@pytest.mark.slow
def test_a_server_that_never_answers_is_given_up():
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(InputError, match="could not join"):
        inspect_cluster(f"127.0.0.1:{silent.getsockname()[1]}")


@pytest.mark.parametrize("resources", [{"workers": 2}, {"ray_address": "auto"}])
def test_without_ray_the_error_says_how_to_install_it(recipe, monkeypatch, resources):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(InputError, match=r"needs ray\. Install it"):
        trimtab.train(recipe(resources=resources))
    assert not Path("run").exists()


def test_a_parallel_size_that_does_not_divide_the_heads_is_refused_before_ray_starts(recipe, monkeypatch):
    monkeypatch.setattr("trimtab.cluster.launch.start_local_ray", lambda: pytest.fail("Ray was started."))
    with pytest.raises(InputError, match="sequence_parallel: 3 does not divide"):
        trimtab.train(recipe(resources={"sequence_parallel": 3}))


def test_nodes_that_differ_are_planned_as_the_smallest():
    nodes = [(load_machine("8xh100"), {"GPU": 8, "CPU": 64}), (load_machine("4xt4"), {"GPU": 2, "CPU": 8})]
    machine = common_machine(nodes)
    assert (machine.nodes, machine.host.threads, machine.devices) == (2, 8, nodes[1][0].devices[:2])


@pytest.mark.parametrize(
    ("masks", "visible", "assigned", "physical"),
    [
        ({}, [0, 1, 2, 3], "2", 2),
        ({"CUDA_VISIBLE_DEVICES": "3,1"}, [3, 1], "1", 1),
        ({"CUDA_VISIBLE_DEVICES": "3,1"}, [3, 1], "3", 3),
        ({"CUDA_VISIBLE_DEVICES": "GPU-c,GPU-a"}, [2, 0], "GPU-a", 0),
        ({"ROCR_VISIBLE_DEVICES": "2,3"}, [2, 3], "1", 3),
        ({"ROCR_VISIBLE_DEVICES": "2,3", "HIP_VISIBLE_DEVICES": "1"}, [3], "1", 3),
    ],
)
def test_a_worker_takes_the_gpu_that_ray_meant_under_any_mask(masks, visible, assigned, physical):
    machine = load_machine("4xh100")
    devices = tuple(replace(machine.devices[index], position=place) for place, index in enumerate(visible))
    masked = replace(machine, devices=devices, masks=masks)
    assert affinity.assigned_device(masked, assigned).index == physical
    with pytest.raises(DoesNotFitError, match="the GPU 7"):
        affinity.assigned_device(masked, "7")


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="Only Linux pins.")
@pytest.mark.parametrize(("node", "pinned"), [(1, {4, 5, 9}), (0, None), (None, None)])
def test_a_worker_is_pinned_to_those_of_its_processors_that_are_near_its_gpu(monkeypatch, node, pinned):
    for name, listed in {"node0": "0-3", "node1": "4-7,9"}.items():
        Path(name).mkdir()
        Path(name, "cpulist").write_text(f"{listed}\n")
    threads = {}
    monkeypatch.setattr(affinity, "_NUMA_NODES", Path())
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {4, 5, 8, 9})
    monkeypatch.setattr(os, "sched_setaffinity", threads.__setitem__)
    affinity.pin_to_numa_node(replace(load_machine("h100").devices[0], numa_node=node))
    assert threads.get(os.getpid()) == pinned


@pytest.mark.parametrize(
    ("groups", "num_workers", "groups_per_worker"), [(4, 2, [2, 2]), (1, 4, [1] * 4), (3, 2, [2, 2])]
)
def test_requests_are_balanced_and_groups_are_split_no_more_than_that_needs(groups, num_workers, groups_per_worker):
    from trimtab.cluster.remote import RemoteSampler

    class Echo(list):
        async def call_async(self, function, seconds):
            return function(self)

        def sample(self, requests, ended_episodes, multi_turn):
            self.extend(request.rng_key[2] for request in requests.values())
            return {number: request.rng_key for number, request in requests.items()}

    async def ask():
        return await asyncio.gather(
            *(sampler.generate(GenerationRequest(np.zeros(1), SamplingParams(1), key)) for key in keys)
        )

    workers = [Echo() for _ in range(num_workers)]
    sampler = RemoteSampler(workers, timedelta(1))
    keys = [(0, 1, group, index, 0) for group in range(groups) for index in range(8)]
    assert asyncio.run(ask()) == keys
    assert [len(worker) for worker in workers] == [groups * 8 // num_workers] * num_workers
    assert [len(set(worker)) for worker in workers] == groups_per_worker


def test_each_vllm_engine_has_its_own_devices_and_only_its_first_worker_gets_weights():
    from trimtab.cluster.launch import assign_roles
    from trimtab.cluster.rpc import WorkerHandle

    dims = ParallelDims(workers=2, sampler_devices=4, sampler_parallel=2)
    workers = [WorkerHandle(None, node, "") for node in "aaaabb"]
    roles = assign_roles(workers, "uvwxyz", dims, samples=True).values()
    assert [(role.rank, role.sync_rank, "".join(role.engine_devices)) for role in roles] == [
        *[(0, 0, ""), (1, None, "")],
        *[(None, 1, "wx"), (None, None, ""), (None, 2, "yz"), (None, None, "")],
    ]
    with pytest.raises(InputError, match="groups of 2 on one node"):
        assign_roles([WorkerHandle(None, node, "") for node in "aaabbb"], "uvwxyz", dims, samples=True)


@pytest.mark.parametrize("error_type", [InputError, DoesNotFitError, TrimtabError])
def test_a_workers_error_reaches_the_driver_with_its_fields(error_type):
    sent = error_type("{this} is wrong.", key="tuning.rank", remedy="Lower it.", resumable=True)
    received = pickle.loads(pickle.dumps(RemoteError.of(sent))).to_exception("worker 1")
    assert (type(received), vars(received), str(received)) == (error_type, vars(sent), str(sent))


def test_a_private_ray_gets_its_settings_and_leaves_the_environment_as_it_was(monkeypatch):
    from ray._private import ray_constants

    seen = {}

    def init(address, **options):
        seen.update(
            os.environ, constants=(ray_constants.ENABLE_RAY_CLUSTER, ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV)
        )
        os.environ["SET_BY_RAY"] = "1"
        raise RuntimeError("no further")

    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(ray, "init", init)
    monkeypatch.setattr(ray, "shutdown", lambda **_: None)
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    before = dict(os.environ)
    with pytest.raises(TrimtabError, match="no further"), start_local_ray():
        pass
    assert (seen["constants"], seen["RAY_USAGE_STATS_ENABLED"]) == ((False, False), "0")
    assert seen["HOME"] != before.get("HOME") and seen["RAY_AUTH_TOKEN"]
    assert dict(os.environ) == before and ray_constants.ENABLE_RAY_CLUSTER is True

    monkeypatch.delattr(ray_constants, "ENABLE_RAY_CLUSTER")
    with pytest.raises(TrimtabError, match="has no ENABLE_RAY_CLUSTER"), start_local_ray():
        pass
