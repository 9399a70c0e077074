"""Asks Ray's autoscaler for devices, and reads what it is doing. Both work with its versions 1 and 2.

A request is a pending placement group, which Ray removes when the driver ends, even by `kill -9`. A call to
`request_resources` would outlive the driver, and would replace the requests of the cluster's other users.
"""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

log = logging.getLogger(__name__)

_UNMANAGED_TYPE_PREFIX = "node_"
"""Ray makes up a node type with this prefix for each node that was started by hand."""


@dataclass(frozen=True)
class AutoscalerStatus:
    """Whether an autoscaler manages the cluster, and the types of the nodes that it is trying to start."""

    is_active: bool = False
    starting: frozenset[str] = frozenset()
    failing: frozenset[str] = frozenset()


@contextmanager
def request_bundles(count: int, bundle: dict[str, float]) -> Iterator[Any]:
    """Yield a placement group of `count` bundles, which may still be pending, and remove it after the block."""
    import ray

    group = ray.util.placement_group([bundle] * count, strategy="PACK")
    try:
        yield group
    finally:
        ray.util.remove_placement_group(group)


def autoscaler_status() -> AutoscalerStatus:
    """Read what `ray status` shows. Ray has no public call for it, so any failure counts as an idle autoscaler."""
    try:
        from ray.autoscaler.v2.utils import is_autoscaler_v2

        return _status_v2() if is_autoscaler_v2(fetch_from_server=True) else _status_v1()
    except Exception as error:
        log.debug("The autoscaler's status could not be read: %r", error)
        return AutoscalerStatus(is_active=True)


def _status_v1() -> AutoscalerStatus:
    from ray._private.ray_constants import DEBUG_AUTOSCALING_STATUS
    from ray.experimental.internal_kv import _internal_kv_get

    report = json.loads(_internal_kv_get(DEBUG_AUTOSCALING_STATUS) or "{}").get("autoscaler_report")
    if not report:
        return AutoscalerStatus()
    node_types = [*report["active_nodes"], *(report["idle_nodes"] or ())]
    starting = [node_type for _, node_type, _ in report["pending_nodes"]]
    starting += [node_type for node_type, count in report["pending_launches"].items() if count]
    launches = report["node_availability_summary"]["node_availabilities"]
    return AutoscalerStatus(
        is_active=any(not name.startswith(_UNMANAGED_TYPE_PREFIX) for name in node_types),
        starting=frozenset(name for name in starting if not name.startswith(_UNMANAGED_TYPE_PREFIX)),
        failing=frozenset(name for name, launch in launches.items() if not launch["is_available"]),
    )


def _status_v2() -> AutoscalerStatus:
    import ray
    from ray.autoscaler.v2.sdk import get_cluster_status

    status = get_cluster_status(ray.get_runtime_context().gcs_address)
    node_types = [node.ray_node_type_name for node in (*status.active_nodes, *status.idle_nodes)]
    starting = [node.ray_node_type_name for node in status.pending_nodes]
    starting += [launch.ray_node_type_name for launch in status.pending_launches]
    return AutoscalerStatus(
        is_active=any(not name.startswith(_UNMANAGED_TYPE_PREFIX) for name in node_types),
        starting=frozenset(name for name in starting if not name.startswith(_UNMANAGED_TYPE_PREFIX)),
        failing=frozenset(launch.ray_node_type_name for launch in status.failed_launches),
    )
