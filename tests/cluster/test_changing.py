"""Plans for clusters of GPUs that are not up yet, or have lost nodes. The clusters are described, and not real."""

from dataclasses import replace

import pytest

import trimtab
from trimtab.cluster.resources import ClusterState
from trimtab.cluster.waiting import DeviceDemand
from trimtab.core.errors import DoesNotFitError
from trimtab.hardware.machine_spec import load_machine
from trimtab.job.pinned_layout import smallest_pinned_dims
from trimtab.recipe.resources import ResourcesConfig
from trimtab.training.resolve import job_to_plan
from trimtab.training.retry import plan_for_remaining_nodes


def cluster(name, *, has_worker_node=True, has_autoscaler=False):
    machine = load_machine(name)
    machine = replace(machine, versions={"torch": "2.13.0+cu128", "cuda": "12.8"})
    gpus = len(machine.devices) * machine.nodes
    return ClusterState(
        machine=machine, gpus=gpus, cpus=8, has_worker_node=has_worker_node, has_autoscaler=has_autoscaler
    )


@pytest.mark.parametrize(
    ("demand", "state", "is_met"),
    [
        (DeviceDemand(1, None), cluster("cpu-16gb", has_worker_node=False), False),
        (DeviceDemand(1, "CPU"), cluster("cpu-16gb", has_worker_node=False), True),
        (DeviceDemand(1, None), cluster("cpu-16gb"), True),
        (DeviceDemand(1, None), cluster("cpu-16gb", has_autoscaler=True), False),
        (DeviceDemand(1, "GPU"), cluster("cpu-16gb"), False),
        (DeviceDemand(4, None), cluster("2xh100"), False),
        (DeviceDemand(2, None), cluster("2xh100", has_worker_node=False), True),
    ],
)
def test_cpus_never_stand_in_for_gpus_that_may_be_late(demand, state, is_met):
    assert demand.is_met_by(state) == is_met


@pytest.mark.parametrize(
    ("keys", "devices"),
    [({}, 1), ({"workers": 6, "sampler_devices": 2}, 8), ({"tensor_parallel": 4, "sequence_parallel": 2}, 8)],
)
def test_pinned_keys_say_how_many_devices_to_ask_for(keys, devices):
    assert smallest_pinned_dims(ResourcesConfig(**keys)).devices == devices


@pytest.fixture
def after_loss(recipe, monkeypatch):
    def plan(left, **pinned):
        resources = {"ray_address": "head:6379", "device": None} | pinned
        job = job_to_plan(trimtab.Recipe(**recipe(resources=resources)), "2x2xh100")
        monkeypatch.setattr("trimtab.training.resolve.inspect_cluster", lambda _: cluster(left))
        return plan_for_remaining_nodes(job)[1].settings

    return plan


def test_a_run_on_gpus_does_not_go_on_with_the_cpus_that_remain(after_loss):
    with pytest.raises(DoesNotFitError, match=r"cannot hold the run\. No node has a GPU"):
        after_loss("cpu-16gb", workers=4)


@pytest.mark.slow
def test_only_the_pinned_keys_that_must_give_way_do(after_loss):
    settings = after_loss("2xh100", workers=3, sampler_devices=1, micro_batch_tokens=77)
    assert (settings.dims.workers, settings.dims.sampler_devices, settings.learner.micro_batch_tokens) == (1, 1, 77)
    assert after_loss("h100", workers=4, sequence_parallel=2).dims.devices == 1
    with pytest.raises(DoesNotFitError, match=r"(?s)cannot hold the run.*Add nodes"):
        after_loss("h100", workers=4, memory_limit="2MB")
