"""All of doctor's checks, and the verdict."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from trimtab.core.fast_paths import PathResult
from trimtab.doctor import problems
from trimtab.doctor.probe import ProbeResult, probe, probe_each
from trimtab.doctor.problems import MachineProblem
from trimtab.hardware.machine import Device, Machine
from trimtab.hardware.machine_spec import machine_to_json
from trimtab.hardware.selection import working_gpus
from trimtab.hardware.versions import torch_supports


@dataclass(frozen=True)
class Checkup:
    machine: Machine
    problems: tuple[MachineProblem, ...] = ()
    probes: Mapping[int, ProbeResult] = field(default_factory=dict)
    """By physical index, for the GPUs that were tried."""
    healthy: bool | None = None
    """None for a machine that is only described."""
    paths: tuple[PathResult, ...] = ()
    """The results of `doctor --full`."""

    def health_of(self, device: Device) -> str | None:
        """ok, busy or failed; None if it was not tried."""
        if any(fault.index == device.index for fault in self.machine.faults):
            return "failed"
        if problems.is_busy(device):
            return "busy"
        tried = self.probes.get(device.index)
        return None if tried is None else "failed" if tried.fault else "ok"

    def as_json(self) -> dict[str, Any]:
        report = machine_to_json(self.machine)
        for entry, device in zip(report["devices"], self.machine.devices, strict=True):
            entry["health"] = self.health_of(device)
        if self.paths:
            report["paths"] = [asdict(result) for result in self.paths]
        return report | {"healthy": self.healthy, "problems": [asdict(problem) for problem in self.problems]}


def examine(machine: Machine) -> Checkup:
    """The machine that this process runs on."""
    gpus = working_gpus(machine)
    has_torch = bool(machine.versions.get("torch"))
    idle = [gpu for gpu in gpus if has_torch and torch_supports(machine, gpu.backend) and not problems.is_busy(gpu)]
    probes = probe_each(idle)
    found = [
        *problems.failed_drivers(machine),
        *problems.wrong_build(machine, gpus),
        *problems.failed_devices(machine, gpus, probes),
        *problems.failed_cpu_probe(probe(None) if has_torch and not probes else ProbeResult()),
        *problems.busy(gpus),
        *problems.unusable(machine),
        *problems.little_disk(machine.host.free_disk_bytes),
        *problems.missing_packages(machine),
    ]
    # On Windows cuDNN is inside torch, and only torch knows its version.
    if cudnn := next((result.cudnn for result in probes.values() if result.cudnn), None):
        machine = replace(machine, versions={**machine.versions, "cudnn": cudnn})
    found.sort(key=lambda problem: not problem.fatal)
    return Checkup(machine, tuple(found), probes, healthy=not any(problem.fatal for problem in found))


def review(machine: Machine) -> Checkup:
    """A machine that is elsewhere: what its description alone shows."""
    gpus = working_gpus(machine)
    found = (
        *problems.failed_drivers(machine),
        *problems.wrong_build(machine, gpus),
        *problems.old_driver(machine, gpus),
        *problems.busy(gpus),
        *problems.unusable(machine),
        *problems.little_disk(machine.host.free_disk_bytes),
    )
    return Checkup(machine, found)
