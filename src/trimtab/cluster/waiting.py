"""Waits until a joined cluster has the devices that a run needs, and says what it waits for. It imports no torch.

A recipe that names no device gets GPUs. It gets CPUs only if the cluster has a worker node beside its head, none of
its nodes has a GPU, and its autoscaler, if it has one, starts no node when it is asked for a GPU.
"""

import logging
import time
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Literal

from trimtab.cluster.autoscaler import AutoscalerStatus, autoscaler_status, request_bundles
from trimtab.cluster.connection import connect_to_cluster
from trimtab.cluster.resources import ClusterState, has_worker_node, inspect_cluster
from trimtab.core.errors import DevicesMissingError
from trimtab.core.text import format_seconds, plural
from trimtab.hardware.machine import Machine

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_SILENT_SECONDS = 3
"""A shorter wait is not mentioned, and a reservation always gets this long."""
_REMINDER_SECONDS = 60
_AUTOSCALER_SECONDS = 20
"""How long an autoscaler must start nothing before it counts as having no GPU to offer. It acts every 5 seconds."""
_KEY = "resources.node_wait_minutes"
_CPU_ADVICE = "To train on CPUs, set resources.device=cpu."


@dataclass(frozen=True)
class DeviceDemand:
    """The fewest devices that a run can use, and which of Ray's resources they are, if that is decided."""

    count: int
    resource: Literal["GPU", "CPU"] | None

    def is_met_by(self, cluster: ClusterState) -> bool:
        """Whether the run can be planned without asking the autoscaler."""
        has_only_cpus = not cluster.gpus and cluster.has_worker_node and not cluster.has_autoscaler
        if self.resource == "CPU" or (self.resource is None and has_only_cpus):
            return cluster.cpus >= self.count
        return cluster.gpus >= self.count


def machine_now(address: str, demand: DeviceDemand) -> Machine:
    """Return the cluster as it is, for a command that starts no nodes. Raise if a run would have to wait for some."""
    cluster = inspect_cluster(address)
    may_use_cpus = demand.resource is None and not cluster.gpus and cluster.has_worker_node
    resource, present = ("CPU", cluster.cpus) if demand.resource == "CPU" or may_use_cpus else ("GPU", cluster.gpus)
    if present < demand.count or cluster.machine is None:
        remedy = "A run would wait for more. To plan for nodes that are not up, name them, as in --machine 2x8xh100."
        raise DevicesMissingError(
            f"The run needs {plural(demand.count, resource)}, and the cluster has {present:,} now.",
            remedy=f"{remedy} {_CPU_ADVICE}"
            if demand.resource is None and resource == "GPU" and not present
            else remedy,
        )
    if may_use_cpus and cluster.has_autoscaler:
        log.warning(
            "The cluster has no GPU now, so this plan is for CPUs. A run would first ask its autoscaler for one."
        )
    return cluster.machine


def wait_for_machine(address: str, demand: DeviceDemand, seconds: float) -> Machine:
    """Return the cluster once it has the devices. Raise `DevicesMissingError` if it lacks them after `seconds`."""
    cluster = inspect_cluster(address)
    if not demand.is_met_by(cluster):
        with connect_to_cluster(address), ExitStack() as requests:
            _wait_for_devices(demand, _Wait(seconds), requests)
            cluster = inspect_cluster(address)
    if cluster.machine is None or (cluster.gpus < demand.count and demand.resource == "GPU"):
        raise DevicesMissingError("The cluster's nodes left as soon as they had joined.", resumable=True)
    if demand.resource is None and not cluster.gpus:
        log.warning("The cluster has no GPU, so its CPUs are used. To wait for GPUs, set resources.device=cuda.")
    return cluster.machine


def wait_for_reservation(group: Any, seconds: float) -> None:
    """Wait until a placement group has its devices. Raise `DevicesMissingError` if it lacks them after `seconds`."""
    import ray

    (resource,) = group.bundle_specs[0]
    wanted = plural(round(sum(bundle[resource] for bundle in group.bundle_specs)), resource)
    wait = _Wait(seconds)
    while not group.wait(1):  # Ray ignores Ctrl-C while it waits, so each wait is short.
        total, free = ray.cluster_resources().get(resource, 0), ray.available_resources().get(resource, 0)
        wait.go_on(wanted, f"the cluster has {total:g}, with {free:g} free", autoscaler_status())


def _wait_for_devices(demand: DeviceDemand, wait: "_Wait", requests: ExitStack) -> None:
    import ray

    if demand.resource != "CPU":
        # Version 2 of the autoscaler starts nothing for a group that exceeds its limits. The first GPU is a group of
        # its own, so that such a cluster is not taken for one without GPUs.
        for count in filter(None, (1, demand.count - 1)):
            requests.enter_context(request_bundles(count, {"GPU": 1}))
    has_asked_for_cpus, last_launch = False, time.monotonic()
    while True:
        totals, status = ray.cluster_resources(), autoscaler_status()
        if status.starting or status.failing:
            last_launch = time.monotonic()
        is_idle = not status.is_active or time.monotonic() - last_launch > _AUTOSCALER_SECONDS
        is_undecided = demand.resource is None and not totals.get("GPU")
        may_use_cpus = demand.resource == "CPU" or (is_undecided and is_idle)
        if may_use_cpus and not has_asked_for_cpus:
            requests.enter_context(request_bundles(demand.count, {"CPU": 1}))
            has_asked_for_cpus = True
        resource = "CPU" if may_use_cpus and (demand.resource == "CPU" or has_worker_node()) else "GPU"
        if (present := totals.get(resource, 0)) >= demand.count:
            return
        advice = _CPU_ADVICE if is_undecided and resource == "GPU" else ""
        wait.go_on(plural(demand.count, resource), f"the cluster has {present:g}", status, advice)
        time.sleep(_POLL_SECONDS)


class _Wait:
    """One wait's time limit and log. It logs each change, and otherwise a line a minute."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._began = seconds, time.monotonic()
        self._logged, self._logged_at = "", 0.0

    def go_on(self, wanted: str, present: str, status: AutoscalerStatus, advice: str = "") -> None:
        """Log what is still missing, or raise `DevicesMissingError` if the time is up."""
        waited = time.monotonic() - self._began
        if waited < _SILENT_SECONDS:
            return
        situation = f"{present}, and {_describe_autoscaler(status)}"
        if waited >= self._seconds:
            raise DevicesMissingError(
                f"Gave up waiting for {wanted} after {format_seconds(waited)}: {situation}.",
                remedy=f"Add nodes, ask for fewer devices, or raise {_KEY}. {advice}".rstrip(),
                resumable=True,
            )
        if self._logged != wanted + situation or waited - self._logged_at >= _REMINDER_SECONDS:
            limit = f"{format_seconds(self._seconds - waited)} left"
            text = f"Waiting for {wanted} ({limit}): {situation}. {'' if self._logged else advice}"
            log.info("%s", text.rstrip(), extra={"waiting": True})
            self._logged, self._logged_at = wanted + situation, waited


def _describe_autoscaler(status: AutoscalerStatus) -> str:
    if status.failing:
        return f"its autoscaler has failed to start a node of type {', '.join(sorted(status.failing))} (see ray status)"
    if status.starting:
        return f"its autoscaler is starting nodes of type {', '.join(sorted(status.starting))}"
    return "its autoscaler is starting no node" if status.is_active else "no autoscaler manages it"
